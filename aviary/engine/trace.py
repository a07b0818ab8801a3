"""A trace of engine steps, for Perfetto or chrome://tracing. It has no text or tokens."""

import json
import os
import re
import time
from pathlib import Path

from aviary.errors import SetupError

MAX_TRACE_BYTES = 100_000_000  # Recording stops once the file is this large.


class Trace:
    """Records the phases of engine steps to a file, or with no folder records nothing."""

    def __init__(self, folder: Path | None = None, model: str = "") -> None:
        """Open a trace file in `folder`, named after the model and this process. With None, do nothing."""
        self._file = None
        self._began = 0.0
        if folder:
            name = re.sub(r"[^\w.-]", "_", model)[:100]
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self._file = (folder / f"{name}-{os.getpid()}.json").open("wb", buffering=0)
            except OSError as error:
                raise SetupError(f"--profile: {folder}: {error.strerror}") from None
            title = {"name": "process_name", "ph": "M", "pid": 0, "args": {"name": model}}
            self._file.write(json.dumps([title]).encode())

    def __bool__(self) -> bool:
        """Return whether the trace is recording."""
        return self._file is not None

    def begin(self) -> None:
        """Start timing a step's first phase."""
        self._began = time.perf_counter()

    def end(self, phase: str, **details: float) -> None:
        """Write the phase that has just ended to the file, with its `details`, and start timing the next."""
        if not self._file:
            return
        span = {"ts": round(self._began * 1e6), "dur": round((time.perf_counter() - self._began) * 1e6)}
        event = json.dumps({"name": phase, "ph": "X", "pid": 0, "tid": 0, "args": details} | span)
        # Overwrite the closing bracket, so that the file is valid JSON whenever the worker is killed.
        self._file.seek(-1, os.SEEK_END)
        self._file.write(f",\n{event}]".encode())
        if self._file.tell() > MAX_TRACE_BYTES:
            self._file.close()
            self._file = None
        self.begin()
