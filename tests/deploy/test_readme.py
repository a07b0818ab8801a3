"""Runs the README's and the guides' commands, as a reader would. Blocks of output there need a language."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.markdown import steps
from tests.support.paths import ROOT
from tests.support.service import eventually

SETS_STATE = re.compile(r"(source|\.|export) |\w+=\S*$")
SERVES = re.compile(r"(\w+=\S+ )?(make|aviary) run\b")
PORTS = ("8000", "8001")  # The default, and a second service's.


class Reader:
    """Works in a folder of links to the checkout, so that what the commands write is left there."""

    def __init__(self, folder):
        self._folder, self._preamble = folder, []
        self._services = {port: ExitStack() for port in PORTS}
        for entry in ROOT.iterdir():
            (folder / entry.name).symlink_to(entry)
        own = str(Path(sys.executable).parent)
        path = os.pathsep.join(each for each in os.environ["PATH"].split(os.pathsep) if each != own)
        private = {name: str(folder / "private") for name in ("AVIARY_CACHE", "XDG_DATA_HOME")}
        self._env = os.environ | private | {"PATH": path, "no_proxy": "127.0.0.1,localhost"}

    def follow(self, command):
        """Return what it printed."""
        if SETS_STATE.match(command):
            self._preamble.append(command)
            return ""
        if command.startswith("make ") and not SERVES.match(command):  # This is one of the tests.
            command = command.replace("make ", "make --dry-run ", 1)
        port = found[1] if (found := re.search(r"--port (\d+)", command)) else PORTS[0]
        if SERVES.match(command):
            self._services[port].close()
        output = self._folder / f"output-{len(list(self._folder.iterdir()))}"
        with output.open("w") as file:
            process = subprocess.Popen(
                ["bash", "-eo", "pipefail", "-c", "\n".join([*self._preamble, command])],
                cwd=self._folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._services[port].callback(_interrupt, process)
        if "--no-blocking" in command:
            shutdown = [ROOT / ".venv/bin/aviary", "shutdown", "--address", f"http://127.0.0.1:{port}"]
            self._services[port].callback(
                subprocess.run, shutdown, env=self._env, capture_output=True, timeout=120
            )
        stays = SERVES.match(command) and "--no-blocking" not in command
        eventually(lambda: process.poll() is not None or (stays and "is ready at" in output.read_text()), 600)
        assert process.poll() == (None if stays else 0), f"{command}\n{output.read_text()}"
        return output.read_text()

    def stop_services(self):
        for service in self._services.values():
            service.close()


def _interrupt(process):
    if process.poll() is None:
        everything = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        process.wait(60)
        for left in psutil.wait_procs(everything, timeout=60)[1]:
            with suppress(psutil.Error):
                left.kill()


def follow_all(commands, folder):
    uses_make = any(command.startswith("make run") for command in commands)
    if uses_make and subprocess.run(["make", "--question", "install"], cwd=ROOT).returncode:
        pytest.skip("`make run` would install again; run `make install` first")
    try:
        for port in PORTS:
            socket.create_server(("127.0.0.1", int(port))).close()
    except OSError:
        pytest.skip(f"the manual's port, {port}, is in use")
    reader = Reader(folder)
    try:
        return [(command, reader.follow(command)) for command in commands]
    finally:
        reader.stop_services()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_readmes_commands_work(tmp_path, smol):
    printed = follow_all(list(steps(ROOT / "README.md")), tmp_path)
    assert printed[0][0].startswith("make run")
    answers = [text for command, text in printed if command.startswith("curl")]
    assert answers[0].count('"chat.completion.chunk"') > 2 and "data: [DONE]" in answers[0]
    assert not any('"error"' in answer for answer in answers), answers


GUIDES = {
    "serve-a-model": ["Paris", "rolled over"],
    "connect-an-agent": ["weather", "Paris"],
    "rag": ["Answer:", "Thursday"],
    "many-models": ["idle", "SmolLM2-135M-Instruct", "search-team"],
    "gateway": [
        '"type":"message"',
        '"model":"big"',
        '"model":"HuggingFaceTB/SmolLM2-135M-Instruct"',
        "support",
    ],
}


def test_every_guide_is_followed():
    """The other two need a cluster or a GPU. test_kubernetes.py and test_manual.py validate them."""
    assert {path.stem for path in (ROOT / "docs/guides").iterdir()} == {*GUIDES, "kubernetes", "gpu-server"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_can_be_followed(tmp_path, smol, guide):
    commands = ["source .venv/bin/activate", *steps(ROOT / f"docs/guides/{guide}.md")]
    printed = "".join(text for _, text in follow_all(commands, tmp_path))
    assert [word for word in GUIDES[guide] if word not in printed] == [] and '"error"' not in printed, printed
