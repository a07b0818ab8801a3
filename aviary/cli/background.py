"""Leaves a private cluster's owner running after the command has returned."""

import os
import signal
import sys
import tempfile
import time
from contextlib import suppress

from aviary.cli.console import note

_ready_pipe: int | None = None


def continue_in_background() -> None:
    """Fork, and return only in the child, which is detached and writes its output to a log file.

    The parent shows that output until the child calls `announce_ready` or fails, and then exits.
    """
    global _ready_pipe
    log, log_path = tempfile.mkstemp(prefix="aviary-", suffix=".log")
    readable, writable = os.pipe()
    if (child := os.fork()) == 0:
        os.setsid()
        os.close(readable)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        _ready_pipe = writable
        return
    os.close(writable)
    os.set_blocking(readable, False)
    verdict, shown = None, 0
    try:
        while verdict is None:
            time.sleep(0.2)
            with suppress(BlockingIOError):
                verdict = os.read(readable, 1)
            shown += sys.stderr.buffer.write(os.pread(log, 1 << 20, shown))
            sys.stderr.flush()
    except KeyboardInterrupt:
        os.kill(child, signal.SIGTERM)
    if not verdict:
        os.waitpid(child, 0)
        raise SystemExit(1)
    note(f"It runs as process {child}, with its output in {log_path}. Stop it with `aviary shutdown`.")
    raise SystemExit(0)


def announce_ready() -> None:
    """Tell the waiting parent, if there is one, that the service is ready."""
    if _ready_pipe is not None:
        os.write(_ready_pipe, b"!")
