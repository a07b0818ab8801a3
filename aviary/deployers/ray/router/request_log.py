"""Where a router's request lines go: to a file among Ray's logs, and to whoever attends the service."""

import logging
from collections import deque
from logging.handlers import RotatingFileHandler
from pathlib import Path

from aviary.service.history import MOST_LINES

_FILE_BYTES = 100_000_000


class RequestLog:
    def __init__(self, path: Path) -> None:
        self._file = RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=2, delay=True)
        self._unread: deque[str] = deque(maxlen=MOST_LINES)

    def write(self, line: str) -> None:
        """Append a line to the log file, and hold it for the next report."""
        self._file.handle(logging.makeLogRecord({"msg": line}))
        self._unread.append(line)

    def take(self) -> list[str]:
        """Return and clear the lines written since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]
