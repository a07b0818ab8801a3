"""Nodes whose head has Ray's dashboard, which is what answers Serve's REST API."""

import json
import os
import subprocess
import sys

import httpx
from huggingface_hub.constants import HF_HOME

from tests.support.nodes import Nodes
from tests.support.service import eventually, free_port


class RestNodes(Nodes):
    def __init__(self, env):
        super().__init__()
        # Without this file in its home, the dashboard asks cloud metadata services where it is.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env |= {"HOME": str(self._folder), "HF_HOME": HF_HOME, "no_proxy": "127.0.0.1"}
        self._node_env, self._port = env, free_port()
        self._rest = httpx.Client(
            base_url=f"http://127.0.0.1:{self._port}",
            headers={"authorization": f"Bearer {(self._folder / 'token').read_text()}"},
            timeout=120,
            trust_env=False,
        )

    def __enter__(self):
        command, pipe = [sys.executable, "-m", __spec__.name, str(self._port)], subprocess.PIPE
        env = os.environ | self.env | self._node_env
        self._owner = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
        return self

    def rest(self, method, body=None):
        response = self._rest.request(method, "/api/serve/applications/", json=body)
        assert response.status_code == 200, response.text
        return response

    def applications(self):
        return self.rest("GET").json()["applications"]

    def outcome(self, name, timeout_s=240):
        """Wait until an app is no longer being deployed, and return its details."""

        def settled():
            app = self.applications()[name]
            return app["status"] in ("RUNNING", "DEPLOY_FAILED") and app

        return eventually(settled, timeout_s)


def _obey(port):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    head = {"include_dashboard": True, "dashboard_port": port, "no_monitor": True}
    for line in sys.stdin:
        arguments = json.loads(line)[1] | ({} if cluster.head_node else head)
        node = cluster.add_node(include_log_monitor=False, dashboard_agent_listen_port=0, **arguments)
        answer = [node.node_id, cluster.address, node.all_processes["raylet"][0].process.pid]
        print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    _obey(int(sys.argv[1]))
