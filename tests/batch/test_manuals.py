"""Runs the examples of docs/python.md and docs/batch.md."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.batches import parse, text_of
from tests.support.checkpoints import SMOL
from tests.support.engines import model_file
from tests.support.local import ThreadBackend, serving
from tests.support.nodes import Nodes
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


def examples(page):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"^```\w*\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run(folder, *command, env=None):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "AVIARY_CACHE": str(folder), "no_proxy": "127.0.0.1"} | (env or {})
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_python_page(tmp_path, smol):
    (tmp_path / "page.py").write_text("\n".join(examples("python.md")))
    printed = run(tmp_path, sys.executable, "page.py")
    assert "Name a bird. -> " in printed and "\ncount " in printed


def test_the_batch_page(tmp_path, smol):
    command, dataset, client = examples("batch.md")
    with Nodes() as nodes:
        nodes.add(num_cpus=2)
        env = nodes.env | {"RAY_ADDRESS": nodes.address}
        run(tmp_path, "bash", "-ec", command, env=env)
        assert run(tmp_path, sys.executable, "-c", dataset, env=env).count(" None\n") == 2
    heron, wren = parse((tmp_path / "answers.jsonl").read_text())
    assert (heron["id"], wren["id"]) == ("1", "2") and heron["generated_text"] and wren["generated_text"]
    with serving(ThreadBackend(model_file(smol, SMOL)), state=str(tmp_path)) as url:
        printed = run(tmp_path, sys.executable, "-c", client.replace("http://127.0.0.1:8000", url))
    assert text_of(parse(printed.strip())[0])
