"""How the managing commands find a private cluster or an embedded service: it leaves a record."""

import json
import os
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
        with suppress(psutil.Error):
            owner = psutil.Process(self.pid)
            return abs(owner.create_time() - self.started) < 2 and owner.status() != psutil.STATUS_ZOMBIE
        return False


def _folder() -> Path:
    return cache_folder() / "services-v1"


@contextmanager
def recorded(*, url: str, address: str, token_path: str, logs: str) -> Iterator[None]:
    pid, started = os.getpid(), psutil.Process().create_time()
    record = ServiceRecord(
        pid=pid, started=started, url=url, address=address, token_path=token_path, logs=logs
    )
    path = _folder() / f"{pid}.json"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(record)))
    except OSError as error:
        raise SetupError(
            f"{path}: {error.strerror}. Set AVIARY_CACHE to a folder that you can write."
        ) from None
    try:
        # Serve shares its port with any later Serve, and two that start together both find it free.
        if any(other.url == url and other.pid < pid for other in _live_records()):
            raise SetupError(f"Another Aviary is starting at {url}. Choose another --port.")
        yield
    finally:
        path.unlink(missing_ok=True)


def _live_records() -> list[ServiceRecord]:
    records = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, TypeError):
            if (record := ServiceRecord(**json.loads(path.read_text()))).is_alive():
                records.append(record)
    return records


def find_record(address: str | None) -> ServiceRecord | None:
    """Find the private service with this Ray address or URL; without one, the only one there is."""
    records = _live_records()
    if address:
        return next(
            (record for record in records if address.rstrip("/") in (record.address, record.url)), None
        )
    if len(records) > 1:
        choices = " or ".join(f"--address {record.url}" for record in records)
        raise SetupError(f"Several services are running on this machine. Choose one with {choices}.")
    return records[0] if records else None
