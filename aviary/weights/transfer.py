"""What downloads from the Hub and from S3 share: their progress, and the check that a file is unchanged."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aviary.weights.snapshot import Progress

Advance = Callable[[int], None]


def progress_counter(total: int, progress: Progress) -> Advance:
    """Return a thread-safe function that adds to a count of bytes, and calls `progress(done, total)`."""
    done, lock = 0, threading.Lock()

    def advance(count: int) -> None:
        """Add `count` bytes to the total done, and report it."""
        nonlocal done
        with lock:
            done += count
            progress(done, total)

    return advance


def is_unchanged_since_download(path: Path, receipt: Path, has_its_hash: Callable[[], bool]) -> bool:
    """Return whether a file is unchanged since `receipt`, a file or link made when its download ended.

    Hashing takes minutes, so `has_its_hash` is called only if the file's ctime is later, and a match touches
    the receipt. In a read-only folder, where that cannot be recorded, the file is trusted.
    """
    if path.stat().st_ctime_ns <= receipt.lstat().st_ctime_ns or not os.access(receipt.parent, os.W_OK):
        return True
    if not has_its_hash():
        return False
    with suppress(OSError):
        os.utime(receipt, follow_symlinks=False)
    return True
