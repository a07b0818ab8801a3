"""Records each private cluster or embedded service in a file, so that the managing commands find it."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from aviary.errors import SetupError
from aviary.machine import cache_folder

EMBEDDED = "embedded:"  # With its control port, this is the address of a service that has no Ray.


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceRecord:
    pid: int
    started: float  # Tells the owner from a later process with its pid.
    url: str
    address: str
    token_path: str
    logs: str

    @property
    def is_embedded(self) -> bool:
        return self.address.startswith(EMBEDDED)

    def is_alive(self) -> bool:
        """Return whether the recorded process still runs, and its pid has not been reused."""
        with suppress(psutil.Error):
            owner = psutil.Process(self.pid)
            return abs(owner.create_time() - self.started) < 2 and is_running(owner)
        return False


def is_running(process: psutil.Process) -> bool:
    """Return whether a process exists and is not a zombie."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def forget_record(pid: int) -> None:
    """Delete the file through which `aviary` commands find the local service run by process `pid`."""
    (_folder() / f"{pid}.json").unlink(missing_ok=True)


def _folder() -> Path:
    """Return the folder of this user's service records."""
    return cache_folder() / "services-v1"


@contextmanager
def recorded(*, url: str, address: str, token_path: str, logs: str) -> Iterator[None]:
    """Keep a file, during the block, through which other `aviary` commands find this process's service.

    It has the API's `url`, the Ray or control `address`, and the paths of the auth token and the logs. Dead
    services' files are deleted first. Raise SetupError if another service is starting at the same URL.
    """
    pid, started = os.getpid(), psutil.Process().create_time()
    record = ServiceRecord(
        pid=pid, started=started, url=url, address=address, token_path=token_path, logs=logs
    )
    path = _folder() / f"{pid}.json"
    _clear_leftovers()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(record)))
    except OSError as error:
        raise SetupError(
            f"{path}: {error.strerror}. Set AVIARY_CACHE to a folder that you can write."
        ) from None
    try:
        # Two services that start together both find the port free. The lower pid wins.
        if any(other.url == url and other.pid < pid for other in _live_records()):
            raise SetupError(f"Another Aviary is starting at {url}. Choose another --port.")
        yield
    finally:
        forget_record(pid)


def _records() -> list[ServiceRecord]:
    """Read all service records, those of dead processes included, and skip unreadable ones."""
    records = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, TypeError):
            records.append(ServiceRecord(**json.loads(path.read_text())))
    return records


def _live_records() -> list[ServiceRecord]:
    return [record for record in _records() if record.is_alive()]


def _clear_leftovers() -> None:
    """Delete the records of killed services, and their temporary folders, which hold tokens."""
    for record in _records():
        if not record.is_alive():
            token = Path(record.token_path)
            if token.name == "token" and token.parent.name.startswith("aviary-"):
                shutil.rmtree(token.parent, ignore_errors=True)
            with suppress(OSError):
                forget_record(record.pid)


def find_record(address: str | None) -> ServiceRecord | None:
    """Return the record of the live local service with this Ray address or URL, or None.

    Without an address, return the only one, or None. Raise SetupError if there are several.
    """
    records = _live_records()
    if address:
        return next(
            (record for record in records if address.rstrip("/") in (record.address, record.url)), None
        )
    if len(records) > 1:
        choices = " or ".join(f"--address {record.url}" for record in records)
        raise SetupError(f"Several services are running on this machine. Choose one with {choices}.")
    return records[0] if records else None
