"""What a request does to a running service."""

import re
import socket
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

from tests.support.service import eventually


def _megabytes(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


@contextmanager
def peak_growth(service):
    """Afterwards, `megabytes` is the sum of how far each process rose."""
    growth, before = SimpleNamespace(), {}
    for process in service.processes():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
        before[process.pid] = _megabytes(process.pid, "VmRSS")
    yield growth
    growth.megabytes = sum(_megabytes(pid, "VmHWM") - size for pid, size in before.items())


@contextmanager
def leaving(service, path, **content):
    """Send a request, and hang up at the end of the block."""
    request = httpx.Request("POST", service.url + path, **content)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        yield connection


@contextmanager
def leaving_at_work(service, model, path, **content):
    """Send a request, wait until the model works on it, and hang up at the end of the block."""
    eventually(lambda: is_idle(service, model))  # Or an earlier request's load would be taken for this one's.
    with leaving(service, path, **content) as connection:
        eventually(lambda: not is_idle(service, model))
        yield connection


def is_idle(service, model):
    """It goes by the worker's last heartbeat, which may be half a second old."""
    load = service.replicas(model)[0]["load"]
    return not (load["running"] or load["queued"])
