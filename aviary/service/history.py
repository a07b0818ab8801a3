"""A service's latest log lines: in memory for `aviary logs`, and in files that outlast the service."""

import asyncio
import json
import logging
import re
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

MOST_LINES = 10_000
_FILE_BYTES, _OLDER_FILES = 20_000_000, 4
_FIELD = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')


class _LogFile(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop lines that cannot be written. A full disk shows in the status, and must not flood stderr."""


class History:
    def __init__(self) -> None:
        self._count = 0
        self._lines: deque[tuple[int, str]] = deque(maxlen=MOST_LINES)
        self._unsaved: deque[str] = deque(maxlen=10 * MOST_LINES)
        self._file: _LogFile | None = None

    def keep_in(self, folder: Path) -> None:
        """Load the last lines of the folder's log, and append to it from now on. This blocks."""
        path = folder / "service.log"
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._file = _LogFile(path, maxBytes=_FILE_BYTES, backupCount=_OLDER_FILES, encoding="utf-8")
            with path.open(encoding="utf-8", errors="replace") as earlier:
                self._remember(line.rstrip("\n") for line in deque(earlier, MOST_LINES))

    def add_requests(self, lines: Collection[str]) -> None:
        """Add log lines to the recent ones, and queue them for the log file."""
        self._remember(lines)
        self._unsaved += lines

    def add_state(self, model: str, replica: str, state: str, detail: str) -> None:
        """Log a change in a replica's state."""
        when = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = f"time={when} model={json.dumps(model)} replica={replica} state={state}"
        self.add_requests([f"{line} detail={json.dumps(detail)}" if detail else line])

    async def save(self) -> None:
        """Append the queued lines to the log file."""
        if self._file and self._unsaved:
            text = "\n".join(self._unsaved)
            self._unsaved.clear()
            await asyncio.to_thread(self._file.handle, logging.makeLogRecord({"msg": text}))

    def read(self, models: Collection[str], after: int, most: int) -> tuple[int, list[str]]:
        """Return the next cursor, and the models' latest `most` lines after the cursor `after`, in order."""
        found: list[str] = []
        spellings = [json.dumps(model)[1:-1] for model in models]
        for number, line in reversed(self._lines):
            if number <= after <= self._count or len(found) == most:
                break
            if any(spelling in line for spelling in spellings) and _model_of(line) in models:
                found.append(line)
        return self._count, found[::-1]

    def _remember(self, lines: Iterable[str]) -> None:
        """Number the lines, and add them to those held in memory."""
        for line in lines:
            self._count += 1
            self._lines.append((self._count, line))


def _model_of(line: str) -> object:
    """Return the `model` field of a text or JSON log line, or "" or None if it has none or is cut."""
    with suppress(ValueError):  # A line of an earlier run may be cut.
        if line.startswith("{"):
            return json.loads(line).get("model")
        value = dict(_FIELD.findall(line)).get("model", "")
        return json.loads(value) if value.startswith('"') else value
    return None
