"""What can be checked with no Docker engine. tests/install runs the build's scripts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aviary.engine.vllm.installation import TESTED_VERSION
from tests.support.manifests import find_all, print_manifest, ray_service
from tests.support.paths import ROOT


def run(tool, *arguments, env=None):
    if not (path := shutil.which(tool, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")):
        pytest.skip(f"needs {tool}")
    return subprocess.run([path, *arguments], cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)


def test_hadolint_accepts_the_dockerfile():
    result = run("hadolint", "--failure-threshold", "style", "docker/Dockerfile")
    assert result.returncode == 0, result.stdout + result.stderr


def test_shellcheck_accepts_the_scripts():
    patterns = ".ci/*", "benchmarks/install-peers", "docker/*.sh", "tests/install/*.sh"
    result = run("shellcheck", *(path for pattern in patterns for path in ROOT.glob(pattern)))
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("files", "target"), [(["compose"], "cpu"), (["compose", "compose.cuda"], "cuda")])
def test_compose_accepts_its_files(files, target):
    arguments = [*(f"--file=docker/{name}.yaml" for name in files), "config", "--format=json"]
    result = run("docker-compose", *arguments, env={"AVIARY_API_KEY": "a", "GRAFANA_PASSWORD": "b"})
    assert result.returncode == 0, result.stderr
    services = json.loads(result.stdout)["services"]
    assert services["aviary"]["build"]["target"] == target
    assert set(find_all(services, "host_ip")) == {"127.0.0.1"}
    mounts = [mount for each in find_all(services, "volumes") for mount in each if mount["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)
    assert "AVIARY_API_KEY" in run("docker-compose", *arguments, env={"GRAFANA_PASSWORD": "b"}).stderr


def test_the_image_the_manual_and_the_tests_have_one_version_of_vllm():
    pages = ("docs/runners.md", "docs/guides/gpu-server.md")
    for name in ("docker/Dockerfile", *pages, "tests/vllm_runner/requirements.txt"):
        assert set(re.findall(r"vllm(?:.cpu)?==([\d.]+)", (ROOT / name).read_text())) == {TESTED_VERSION}


def test_the_pods_have_the_images_user_and_volume():
    lines = (ROOT / "docker/Dockerfile").read_text().splitlines()
    service = ray_service(print_manifest(ROOT / "deploy/kuberay/models/gpu.yaml").stdout)
    (user,) = set(find_all(service, "runAsUser"))
    assert [line for line in lines if line.startswith("USER")][-1] == f"USER {user}"
    assert any(f"VOLUME {path}" in lines for path in find_all(service, "mountPath"))
