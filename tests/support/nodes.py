"""A Ray cluster of several nodes on loopback, with Serve's default settings.

It lives in a process of its own, since Ray reads its settings at import.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil


class Nodes:
    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))
        (self._folder / "token").write_text(secrets.token_hex())
        self._raylets = {}
        self.env = {
            "RAY_TMPDIR": str(self._folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._folder / "token"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_preload_python_modules": "aviary.cluster.preload",
            # Serve kills a proxy that is not ready in three of these, and here all start on the same cores.
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",
            # Real nodes have a port each. Here only the head's proxy can have the service's.
            "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": "0",
        }

    def __enter__(self):

        pipe = subprocess.PIPE
        self._owner = subprocess.Popen(
            [sys.executable, __file__], env=os.environ | self.env, stdin=pipe, stdout=pipe, text=True
        )
        return self

    def __exit__(self, *_):
        for process in [*psutil.Process(self._owner.pid).children(recursive=True), self._owner]:
            with suppress(psutil.Error):
                process.kill()
        self._owner.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, action, **arguments):
        print(json.dumps([action, arguments]), file=self._owner.stdin, flush=True)
        return json.loads(next(line for line in self._owner.stdout if line.startswith("answer "))[7:])

    def add(self, **resources):
        """Return the node's id. The first is the head."""
        node, self.address, raylet = self._ask("add", **resources)
        self._raylets[node] = raylet
        return node

    def signal(self, node, number):
        raylet = psutil.Process(self._raylets[node])
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.Error):
                process.send_signal(number)

    def is_on_head(self, pid):
        return psutil.Process(pid).ppid() == next(iter(self._raylets.values()))

    def is_alive(self, node):
        """As the cluster sees it."""
        return node in self._ask("list")

    def offer(self, **resources):
        """Tell the cluster, as an autoscaler does, that it may have nodes like this."""
        self._ask("offer", **resources)


def _obey():
    from ray._raylet import GcsClient
    from ray.cluster_utils import Cluster
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    from aviary.cluster.ray_private import without_dashboard

    cluster = Cluster()
    for line in sys.stdin:
        action, arguments = json.loads(line)
        answer = None
        if action == "add":
            with without_dashboard():
                node = cluster.add_node(include_dashboard=False, **arguments)
            answer = [node.node_id, cluster.address, node.all_processes["raylet"][0].process.pid]
        elif action == "list":
            nodes = GcsClient(address=cluster.address).get_all_node_info()
            answer = [node.hex() for node, info in nodes.items() if info.state == info.ALIVE]
        else:
            config = ClusterConfig(
                node_group_configs=[NodeGroupConfig(name="more", resources=arguments, max_count=2)]
            )
            GcsClient(address=cluster.address).report_cluster_config(config.SerializeToString())
        print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    _obey()
