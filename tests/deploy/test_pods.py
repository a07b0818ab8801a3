"""Runs a printed manifest's pods as processes, started as KubeRay starts them."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from huggingface_hub.constants import HF_HOME

from tests.support.engines import model_file
from tests.support.manifests import print_manifest, ray_service
from tests.support.service import AVIARY, eventually, free_port, with_faults
from tests.support.streams import stream

pytestmark = pytest.mark.slow


class Cluster:
    """Pods would have an address each. Here they have a port each, on loopback."""

    def __init__(self, cleanup):
        self._cleanup, self.folder = cleanup, Path(tempfile.mkdtemp(prefix="pods-", dir="/tmp"))
        cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # As in the image.
        (self.folder / "keys.yaml").write_text("keys: [sk-test]")
        self.port, self.dashboard, self.token = free_port(), free_port(), secrets.token_hex()
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "HF_HOME": HF_HOME,
            "RAY_TMPDIR": str(self.folder),
            "RAY_ADDRESS": f"127.0.0.1:{self.port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": "0",
            "no_proxy": "*",
        }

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
            role = "--head --no-monitor"
            flags |= {
                "port": self.port,
                "dashboard-port": self.dashboard,
                "ray-client-server-port": free_port(),
            }
            env["AVIARY_API_KEYS_FILE"] = str(self.folder / Path(env["AVIARY_API_KEYS_FILE"]).name)
        words = " ".join(f"--{name}={value}" for name, value in (flags | group["rayStartParams"]).items())
        pod = subprocess.Popen(["bash", "-c", f"exec ray start {role} --block {words}"], env=env)
        self._cleanup.callback(_kill, pod)
        probe = f"http://127.0.0.1:{agent}{container['startupProbe']['httpGet']['path']}"
        eventually(lambda: pod.poll() is not None or passes(probe), 180)
        assert pod.poll() is None
        return pod

    def serve_api(self, method, body=None):
        url = f"http://127.0.0.1:{self.dashboard}/api/serve/applications/"
        headers = {"authorization": f"Bearer {self.token}"}
        return httpx.request(method, url, json=body, headers=headers, timeout=120, trust_env=False)


def passes(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


def _kill(pod):
    if pod.poll() is None:
        for process in [pod, *psutil.Process(pod.pid).children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    pod.wait()


@pytest.mark.timeout(900)
def test_the_pods_serve_and_a_stream_outlives_a_deleted_one(tiny):
    drain = {"graceful_shutdown_timeout_s": 2}
    file = model_file(tiny, runtime_env=with_faults(step_delay_s=0.05), deployment=drain)
    service = ray_service(print_manifest(file, flags=["--cpus=1"]).stdout)
    (group,), config = (
        service["rayClusterConfig"]["workerGroupSpecs"],
        yaml.safe_load(service["serveConfigV2"]),
    )
    config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
    url = f"http://127.0.0.1:{config['http_options']['port']}"
    with ExitStack() as cleanup:
        cluster = Cluster(cleanup)
        cluster.start(service["rayClusterConfig"]["headGroupSpec"])
        first = cluster.start(group)
        cluster.serve_api("PUT", config).raise_for_status()

        def outcome():
            state = cluster.serve_api("GET").json()["applications"]["aviary"]
            return state["status"] in ("RUNNING", "DEPLOY_FAILED") and state

        assert (state := eventually(outcome, 300))["status"] == "RUNNING", state["message"]
        readiness = group["template"]["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
        eventually(lambda: passes(url + readiness))
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="sk-test", max_retries=0, timeout=240)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()

        status = json.loads(
            subprocess.check_output([AVIARY, "status", "--json"], env=cluster.env, timeout=120)
        )
        (replica,) = status["models"]["tiny"]["replicas"]
        assert first.pid in [each.pid for each in psutil.Process(replica["workers"][0]["pid"]).parents()]

        cluster.start(group)
        undisturbed = stream(client, max_tokens=150)
        disturbed = stream(client, max_tokens=150, disturb=lambda: first.send_signal(signal.SIGTERM))
        assert disturbed.same_answer(undisturbed)
        first.wait(group["template"]["spec"]["terminationGracePeriodSeconds"])
