"""Runs `vllm serve` so that it cannot outlive its worker, and reads its log."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from aviary.errors import SetupError

_LONGEST_FOLDER = 40  # A socket's path may have 107 characters, and vLLM's own have long names.
_LAST_LINES_S = 2
# This shell waits for its input to close, as it does if the worker dies, and then kills the process group.
_GUARD = "trap '' HUP INT TERM; read -r _; \"$@\"; kill -9 0"
_LINE = re.compile(
    r"(?:\([^()]* pid=\d+\) )?"
    r"(?:(?P<level>[A-Z]+)(?: [-\d]+ [:\d]+ \[(?P<file>[^]:]*)\S* ?|: +))?(?P<text>.*)"
)
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: .*)?$|vllm( serve)?: error: ")
# These files' messages quote a request's grammar or its answer.
_PRIVATE_FILES = ("dump_input.py", "backend_guidance.py")


class VllmProcess:
    """A `vllm serve` process. Make it, put its `socket` and `folder` in the arguments, and `start` it."""

    def __init__(self) -> None:
        """Create the private folder, and start the guard that kills vLLM when this worker ends."""
        parent = None if len(tempfile.gettempdir()) < _LONGEST_FOLDER else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="aviary-vllm-", dir=parent))  # Only its owner can open it.
        self.socket = self.folder / "http"
        self.pid = 0
        self.ended = Future[str]()  # Resolves to the reason when vLLM exits.
        self.has_requests = False  # Once true, an exception's text could quote a request, so it is withheld.
        self._cause, self._last_line = "", ""
        cleanup = [sys.executable, "-P", "-m", f"{__package__}.guard", str(self.folder)]
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "aviary-vllm-guard", *cleanup], stdin=subprocess.PIPE, process_group=0
        )

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Launch vLLM in the guard's process group, and watch its log and its exit on threads."""
        try:
            process = subprocess.Popen(
                command,
                env={"VLLM_RPC_BASE_PATH": str(self.folder), **environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=self._guard.pid,
            )
        except OSError as error:
            raise SetupError(f"{command[0]} cannot be run: {error.strerror}.") from None
        self.pid = process.pid
        is_verbose = "VLLM_LOGGING_LEVEL" in environment
        threading.Thread(
            target=self._wait_for_exit, args=[process, is_verbose], name="vllm", daemon=True
        ).start()

    def close(self) -> None:
        """Kill all of vLLM's processes, delete its folder, and wait for both."""
        self._guard.communicate()

    def explain(self, symptom: str) -> str:
        """Return `symptom` with the first exception in vLLM's log, or else with its last line of errors.

        Once vLLM has had requests, only the exception's type is given, since its text could quote one.
        """
        if self.has_requests:
            return f"{symptom}: {self._cause.partition(':')[0]}." if self._cause else f"{symptom}."
        return f"{symptom}: {self._cause or self._last_line or 'it printed nothing.'}"

    def _wait_for_exit(self, process: "subprocess.Popen[str]", is_verbose: bool) -> None:
        """Forward the log until vLLM exits, and then resolve `ended` with the reason."""
        reader = threading.Thread(target=self._read_log, args=[process, is_verbose], daemon=True)
        reader.start()
        code = process.wait()
        if code >= 0:  # The children of a killed one live on, and hold its log open.
            reader.join(_LAST_LINES_S)
            self.ended.set_result(self.explain("vLLM failed"))
        else:
            advice = " If that happens again, check whether its node runs out of memory." * (
                code == -signal.SIGKILL
            )
            self.ended.set_result(f"vLLM was ended by {signal.Signals(-code).name}.{advice}")

    def _read_log(self, process: "subprocess.Popen[str]", is_verbose: bool) -> None:
        """Pass vLLM's warnings and errors on to this worker's log, and keep the cause of a failure."""
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                parts = _LINE.match(line)
                assert parts
                level, text = parts["level"], parts["text"].rstrip()
                is_chatter = level in ("DEBUG", "INFO")
                if parts["file"] not in _PRIVATE_FILES and (is_verbose or not is_chatter) and text:
                    with suppress(OSError):
                        os.write(2, line.encode())
                if text and not is_chatter and level != "WARNING":
                    self._note(text)

    def _note(self, text: str) -> None:
        """Remember a line of error output, and make it the cause if it is the first exception."""
        self._last_line = text
        if not self._cause and _EXCEPTION.match(text):
            self._cause = text
        elif re.search(r"validation errors? for \w+$", self._cause) and text.startswith("  "):
            self._cause += ": " + text.strip().partition(" [type=")[0]  # pydantic's reason follows its title.
