import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.engines import model_file
from tests.support.nodes import Nodes
from tests.support.service import Service, eventually, free_port
from tests.support.wire import Api


@pytest.mark.slow
def test_a_serve_config_answers_at_its_routers_own_port_with_an_alias_and_on_demand(tmp_path, tiny):
    direct, model = free_port(), model_file(tiny, deployment={"on_demand": True}) | {"aliases": ["chat"]}
    with Nodes() as nodes:
        nodes.add(num_cpus=2)
        service = Service(tmp_path, nodes.env | {"RAY_ADDRESS": nodes.address}, nodes.address)
        app = {"import_path": "aviary.backend:router_application", "route_prefix": "/aviary"}
        app["args"] = {"models": [model], "direct_port": direct, "state": str(tmp_path / "state")}
        config = {"http_options": {"host": "127.0.0.1", "port": service.port}, "applications": [app]}
        (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
        command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", tmp_path / "serve.yaml"]
        subprocess.run(command, env=service.env, check=True, timeout=240, capture_output=True)
        eventually(lambda: is_listening(direct), 120)
        own = Api(f"http://127.0.0.1:{direct}", "chat").complete("owl", seed=1)
        behind_proxy = Api(f"{service.url}/aviary", "chat")
        eventually(lambda: behind_proxy.http.get("/health").is_success)
        proxied = behind_proxy.complete("owl", seed=1)
    assert (own["model"], own["choices"]) == ("tiny", proxied["choices"])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
