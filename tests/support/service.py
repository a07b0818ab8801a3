"""Runs the real `aviary` command."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path

import httpx
import openai
import psutil
import yaml

from aviary.cluster.records import ServiceRecord
from aviary.deployers.embedded.control import SocketControl
from aviary.service.control import GetStatus
from tests.support.wire import Api

AVIARY = str(Path(sys.executable).with_name("aviary"))


# The system lends ports from 32768 up to whoever asks, and Ray's workers take theirs below 20000.
_FIRST_PORT = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 12)
_PORTS = range(_FIRST_PORT, _FIRST_PORT + 1000)
_next_ports = islice(cycle(_PORTS), os.getpid() % len(_PORTS), None)


def free_port():
    """It stays free until the caller's server gets round to it: each test process has its own."""
    for port in islice(_next_ports, len(_PORTS)):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port is free in {_PORTS}.")


def eventually(condition, timeout_s=60, period_s=0.1):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(period_s)
    return result


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def stopped(pid):
    """Keep a process stopped for the length of the block."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def kill_all(processes):
    """Kill processes and wait for their end. The death of one may end others before their turn."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    eventually(lambda: not any(is_running(process.pid) for process in processes), period_s=0.01)


def with_faults(step_delay_s=0.01, hurry_file=""):
    """A runtime_env that lets certain seeds break a worker, and slows its steps unless a file exists."""
    variables = {"PYTHONPATH": str(Path(__file__).with_name("faults")), "STEP_DELAY_S": str(step_delay_s)}
    return {"env_vars": variables | {"HURRY_FILE": str(hurry_file)}}


class Service:
    """`start` runs it, and leaving the `with` block stops it."""

    def __init__(self, folder, env=None, address=None):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = (
            os.environ
            | {"AVIARY_CACHE": str(folder / "cache"), "RAY_TMPDIR": str(folder), "no_proxy": "127.0.0.1"}
            | {"XDG_DATA_HOME": str(folder / "data")}
            | (env or {})
        )
        self.process = self._probe = None
        self._address = address or self.url
        self._files, self._is_embedded = 0, False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close_probe()
        if self.process and self.process.poll() is None:
            processes = self.processes()
            self.process.send_signal(2)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()

    def model_arguments(self, *models):
        arguments = []
        for model in models:
            if isinstance(model, dict):
                self._files += 1
                path = self.folder / f"model-{self._files}.yaml"
                path.write_text(yaml.safe_dump(model))
                model = path
            arguments += ["--model", str(model)]
        return arguments

    def start(self, *models, flags=(), wrapper=()):
        command = [*wrapper, AVIARY, "run", *self.model_arguments(*models), "--port", str(self.port), *flags]
        self._is_embedded = "--embedded" in flags
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                command, env=self.env, stdout=output, stderr=output, start_new_session=True
            )
        eventually(lambda: "Aviary is ready" in self.output or self.process.poll() is not None, 240)
        assert "Aviary is ready" in self.output, self.output
        return self

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def processes(self):
        owner = psutil.Process(self.process.pid)
        return [owner, *owner.children(recursive=True)]

    def command(self, *arguments, status=0):
        """Return all that it printed."""
        result = subprocess.run(
            [AVIARY, *arguments], env=self.env, capture_output=True, text=True, timeout=240
        )
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result.stdout + result.stderr

    def report(self, *arguments):
        """Return what a command prints as JSON. Ray's alerts may come beside it, on standard error."""
        return json.loads(subprocess.check_output([AVIARY, *arguments, "--json"], env=self.env, timeout=240))

    def apply(self, *models, flags=(), status=0):
        return self.command("apply", *self.model_arguments(*models), *flags, status=status)

    def status(self):
        if self._is_embedded:
            [record] = (self.folder / "cache/services-v1").iterdir()
            return SocketControl(ServiceRecord(**json.loads(record.read_text()))).run(GetStatus())
        if not self._probe:
            command = [sys.executable, str(Path(__file__).with_name("probe.py")), self._address]
            pipe = subprocess.PIPE
            self._probe = subprocess.Popen(command, env=self.env, stdin=pipe, stdout=pipe, text=True)
        print(file=self._probe.stdin, flush=True)
        return json.loads(next(line for line in self._probe.stdout if line.startswith("status "))[7:])

    def close_probe(self):
        if self._probe:
            self._probe.communicate(timeout=30)
            self._probe = None

    def model(self, model):
        return self.status()["models"][model]

    def replicas(self, model, count=1):
        """Wait until exactly so many exist, all of them ready."""

        def ready():
            replicas = self.model(model)["replicas"]
            return len(replicas) == count and all(each["state"] == "ready" for each in replicas) and replicas

        return eventually(ready, 90)

    def logs(self):
        folder = Path(self.report("status")["logs"])
        return self.output + "".join(
            path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()
        )

    def api(self, model=None, key=None):
        return Api(self.url, model, key)

    def admin(self, key=None):
        """Return a client of the admin routes."""
        headers = {"authorization": f"Bearer {key or self.env['AVIARY_ADMIN_KEY']}"}
        return httpx.Client(base_url=f"{self.url}/admin/v1", headers=headers, timeout=240, trust_env=False)

    def client(self, key="none", kind=openai.OpenAI):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)
