"""Stalls a process in the way that the file STALL_FILE names, once, with no sign of progress."""

import ctypes
import os
import threading
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from aviary.engine.runners.decoder import DecoderRunner

BUSY_S = 4


def _compute():
    end = time.monotonic() + BUSY_S
    while time.monotonic() < end:
        pass


def _compute_holding_the_interpreter():
    """No bytecode runs, so no other thread does, and the heartbeats stop."""
    max(takewhile((time.monotonic() + BUSY_S).__gt__, iter(time.monotonic, None)))


STALLS = {
    "computes": _compute,
    "computes silently": _compute_holding_the_interpreter,
    "deadlocks": threading.Event().wait,
    "deadlocks silently": lambda: ctypes.PyDLL(None).sleep(3600),
}


_forward = DecoderRunner._forward


def _stall_and_forward(runner, *arguments):
    with suppress(FileNotFoundError):
        order = Path(os.environ["STALL_FILE"])
        who, how = order.read_text().split(": ")
        if who == f"rank {runner._group.place.rank}":
            order.unlink()
            STALLS[how]()
    _forward(runner, *arguments)


DecoderRunner._forward = _stall_and_forward
