"""Child processes. They are paused between their turns, so that each turn has the whole machine."""

import json
import os
import select
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from benchmarks.features.run_setup import Unavailable
from tests.support.paths import ROOT

TIMEOUT_S = 400
_STOP_S, _POLL_S = 10, 0.025
_SETTLE_S = 0.05  # For the timers that came due during a pause.
_NO_TELEMETRY = dict.fromkeys(("VLLM_NO_USAGE_STATS", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_OFFLINE"), "1")


class Process:
    """A program and its descendants, which end with the `with` block. Its output goes to a log."""

    def __init__(self, setup, name, command, env=None, *, is_piped=False):
        self._log = setup.folder / f"logs/{name}.log"
        self._log.parent.mkdir(exist_ok=True)
        own = {"PYTHONPATH": str(ROOT), "AVIARY_CACHE": str(setup.folder / "cache"), "no_proxy": "127.0.0.1"}
        with self._log.open("w") as log:
            self._child = psutil.Popen(
                list(map(str, command)),
                env=os.environ | _NO_TELEMETRY | own | (env or {}),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if is_piped else log,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._paused = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._resume()
        members = self._members()
        with suppress(psutil.Error):
            self._child.terminate()
            self._child.wait(_STOP_S)
        _call_each(members, psutil.Process.kill)

    def _members(self):
        with suppress(psutil.Error):
            return [self._child, *self._child.children(recursive=True)]
        return []

    def pause(self):
        self._paused = self._members()
        _call_each(self._paused, psutil.Process.suspend)

    def _resume(self):
        _call_each(self._paused, psutil.Process.resume)

    @contextmanager
    def turn(self):
        self._resume()
        time.sleep(_SETTLE_S)
        try:
            yield
        finally:
            self.pause()

    def _failure(self, what):
        return Unavailable(f"{what}, see logs/{self._log.name}")

    def wait_until(self, is_ready):
        deadline = time.monotonic() + TIMEOUT_S
        while not is_ready():
            if self._child.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise self._failure("did not start")
            time.sleep(_POLL_S)

    def finish(self):
        """Wait for the program's end, and raise Unavailable if it failed."""
        if status := self._child.wait(TIMEOUT_S):
            raise self._failure(f"exit status {status}")

    def receive(self):
        """Return the next message of a program that runs hosted/__main__.py."""
        has_spoken = select.select([self._child.stdout], [], [], TIMEOUT_S)[0]
        if not (line := has_spoken and self._child.stdout.readline()):
            self.stop()  # A late answer would be taken for the next one.
            raise self._failure("no answer")
        if "error" in (message := json.loads(line)):
            raise self._failure(message["error"][:100])
        return message["result"]

    def call(self, function, *arguments):
        """Call one of the functions of a program that runs hosted/__main__.py, and return its result."""
        print(json.dumps([function, arguments]), file=self._child.stdin, flush=True)
        return self.receive()


def _call_each(processes, method):
    for process in processes:
        with suppress(psutil.Error):
            method(process)


def run_command(setup, name, command, env=None):
    with Process(setup, name, command, env) as process:
        process.finish()
