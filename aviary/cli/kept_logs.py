"""Keeps the end of a private cluster's logs, which are deleted with the cluster."""

import shutil
from contextlib import suppress
from pathlib import Path

_FILE_BYTES, _TOTAL_BYTES = 2_000_000, 50_000_000


def keep_ray_logs(logs: Path, target: Path) -> None:
    """Copy the last 2 MB of each Ray log in `logs` to `target`, newest first, up to 50 MB in all.

    It replaces the folder `target`. File errors are ignored.
    """
    with suppress(OSError):
        files = [path for path in logs.rglob("*") if path.is_file() and path.stat().st_size]
        shutil.rmtree(target, ignore_errors=True)
        bytes_left = _TOTAL_BYTES
        for path in sorted(files, key=lambda path: -path.stat().st_mtime):
            if bytes_left < _FILE_BYTES:
                break
            copy = target / path.relative_to(logs)
            copy.parent.mkdir(0o700, parents=True, exist_ok=True)
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - _FILE_BYTES, 0))
                bytes_left -= copy.write_bytes(file.read(_FILE_BYTES))
