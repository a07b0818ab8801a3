"""A Ray cluster of several nodes on loopback, with Serve's default settings.

It lives in a process of its own, since Ray reads its settings at import.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import chain
from pathlib import Path

import psutil

from tests.support.paths import ROOT
from tests.support.service import free_port


class Nodes:
    def __init__(self, *, has_redis=False):
        """With Redis, the cluster outlives its head: `kill_head`, and `add` another."""
        self._folder = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))
        (self._folder / "token").write_text(secrets.token_hex())
        self._raylets, self._seen, self._redis = {}, {}, None
        self._redis_port, self._gcs_port = (free_port(), free_port()) if has_redis else (None, None)
        self.head = None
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
        env, pipe = os.environ | self.env, subprocess.PIPE
        if self._redis_port:
            flags = f"--bind 127.0.0.1 --port {self._redis_port} --logfile redis".split()
            self._redis = subprocess.Popen(["redis-server", *flags, "--save", ""], cwd=self._folder)
            env |= {"RAY_REDIS_ADDRESS": f"127.0.0.1:{self._redis_port}"}
            env |= {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}  # As KubeRay sets it.
        self._owner = subprocess.Popen(
            [sys.executable, "-m", __spec__.name], cwd=ROOT, env=env, stdin=pipe, stdout=pipe, text=True
        )
        return self

    def __exit__(self, *_):
        children = psutil.Process(self._owner.pid).children(recursive=True)
        for process in [*children, *chain(*self._seen.values()), self._owner]:
            with suppress(psutil.Error):
                process.kill()
        if self._redis:
            self._redis.kill()
            self._redis.wait()
        self._owner.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ask(self, action, **arguments):
        print(json.dumps([action, arguments]), file=self._owner.stdin, flush=True)
        return json.loads(next(line for line in self._owner.stdout if line.startswith("answer "))[7:])

    def add(self, **resources):
        """Return the node's id. While there is no head, it is the head."""
        if self._gcs_port and not self.head:
            resources |= {"gcs_server_port": self._gcs_port, "is_head": True}
        node, self.address, raylet, *others = self._ask("add", **resources)
        self._raylets[node] = raylet
        if not self.head:
            self.head, self._head_daemons = node, others
        return node

    def processes(self, node):
        """Return a node's processes, with those seen before: Ray's proxy may outlive its raylet."""
        daemons = [self._raylets[node], *(self._head_daemons if node == self.head else ())]
        found = [process for process in self._seen.get(node, ()) if process.is_running()]
        for pid in daemons:
            with suppress(psutil.Error):
                found += [daemon := psutil.Process(pid), *daemon.children(recursive=True)]
        self._seen[node] = list(dict.fromkeys(found))
        return self._seen[node]

    def signal(self, node, number):
        for process in self.processes(node):
            with suppress(psutil.Error):
                process.send_signal(number)

    def kill_head(self):
        self.forget(self.head)
        self.head = None

    def forget(self, node):
        """Kill what is left of a node, as the end of its pod would."""
        self.signal(node, signal.SIGKILL)
        del self._raylets[node]

    def find_dead(self):
        """Return the nodes that the cluster has given up on, and that have not been forgotten."""
        for node in self._raylets:
            self.processes(node)  # They can be found only while the raylet lives.
        return self._raylets.keys() - set(self._ask("list"))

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
            if arguments.pop("is_head", False):
                cluster.head_node = None
            with without_dashboard():
                node = cluster.add_node(include_dashboard=False, **arguments)
            daemons = [
                node.all_processes[name] for name in ("raylet", "gcs_server") if name in node.all_processes
            ]
            answer = [node.node_id, cluster.address, *(daemon.process.pid for [daemon] in daemons)]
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
