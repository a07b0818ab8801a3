"""Runs a printed manifest's pods as processes, started as KubeRay starts them.

`ray start` joins a cluster only on a real address, so they get a network namespace that leads nowhere.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

from tests.support.engines import model_file
from tests.support.manifests import print_manifest, ray_service
from tests.support.paths import ROOT
from tests.support.rest_nodes import RestNodes
from tests.support.service import AVIARY, eventually, free_port, with_faults
from tests.support.streams import stream

NETWORK = "ip link set lo up && ip address add 10.0.0.1 dev lo && ip route add default dev lo src 10.0.0.1"
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{NETWORK} && exec "$@"', "isolated"]
SETTINGS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "1"}


class Pods(RestNodes):
    """Pods would have an address each. Here they have a port each."""

    def __enter__(self):
        self._pods = []
        (self._folder / "keys.yaml").write_text("keys: [sk-test]")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = os.environ | self.env | self._node_env | {"no_proxy": "*"}
        self.env |= {"PATH": path, "RAY_ADDRESS": "10.0.0.1:6379"}
        return self

    def __exit__(self, *_):
        for pod in self._pods:
            if pod.poll() is None:
                for process in [pod, *psutil.Process(pod.pid).children(recursive=True)]:
                    with suppress(psutil.Error):
                        process.kill()
                pod.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self, group):
        """Return once the pod's startup probe passes."""
        (container,), agent = group["template"]["spec"]["containers"], free_port()
        env = self.env | {each["name"]: each["value"] for each in container["env"]}
        flags = {"dashboard-agent-listen-port": agent, "min-worker-port": 0, "max-worker-port": 0}
        if "groupName" in group:
            size = container["resources"]["limits"]
            role = f"--address={env['RAY_ADDRESS']}"
            flags |= {"num-cpus": size["cpu"], "memory": int(size["memory"].removesuffix("Gi")) << 30}
        else:
            role = f"--head --no-monitor --dashboard-port={self._port}"
            env["AVIARY_STATE"] = str(self._folder / "state")
            env["AVIARY_API_KEYS_FILE"] = str(self._folder / Path(env["AVIARY_API_KEYS_FILE"]).name)
        words = " ".join(f"--{name}={value}" for name, value in (flags | group["rayStartParams"]).items())
        pod = subprocess.Popen(["bash", "-c", f"ulimit -n 65536; ray start {role} --block {words}"], env=env)
        self._pods.append(pod)
        eventually(lambda: pod.poll() is not None or passes(container["startupProbe"], agent), 180)
        assert pod.poll() is None
        return pod

    def pod_of_worker(self):
        output = subprocess.check_output([AVIARY, "status", "--json"], env=self.env, timeout=120)
        (replica,) = json.loads(output)["models"]["tiny"]["replicas"]
        parents = [parent.pid for parent in psutil.Process(replica["workers"][0]["pid"]).parents()]
        return next(pod for pod in self._pods if pod.pid in parents)


def passes(probe, port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://10.0.0.1:{port}{probe['httpGet']['path']}", trust_env=False).is_success


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_pods_serve_and_a_deleted_one_finishes_its_stream(tiny):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs `ip`, and permission to make a network namespace")
    subprocess.run([*ISOLATED, sys.executable, "-m", "tests.deploy.test_pods", tiny], cwd=ROOT, check=True)


def serve_and_delete_a_pod(tiny):
    file = model_file(tiny, runtime_env=with_faults(step_delay_s=0.05))
    service = ray_service(print_manifest(file, flags=["--cpus=1"]).stdout)
    (group,), config = (
        service["rayClusterConfig"]["workerGroupSpecs"],
        yaml.safe_load(service["serveConfigV2"]),
    )
    port = config["http_options"]["port"]
    with Pods(SETTINGS) as pods:
        pods.start(service["rayClusterConfig"]["headGroupSpec"])
        pods.rest("PUT", config)  # KubeRay does not wait for the workers.
        first = pods.start(group)
        assert (outcome := pods.outcome("aviary"))["status"] == "RUNNING", outcome["message"]
        eventually(lambda: passes(group["template"]["spec"]["containers"][0]["readinessProbe"], port))
        client = openai.OpenAI(
            base_url=f"http://10.0.0.1:{port}/v1", api_key="sk-test", max_retries=0, timeout=240
        )
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        assert pods.pod_of_worker() is first

        second = pods.start(group)
        drained = stream(client, max_tokens=150, disturb=lambda: first.send_signal(signal.SIGTERM))
        first.wait(group["template"]["spec"]["terminationGracePeriodSeconds"] / 4)  # It leaves once idle.
        assert stream(client, max_tokens=150).same_answer(drained)
        assert pods.pod_of_worker() is second


if __name__ == "__main__":
    os.environ["no_proxy"] = "*"
    serve_and_delete_a_pod(sys.argv[1])
