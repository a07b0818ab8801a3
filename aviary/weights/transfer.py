"""Downloads several files at once, and adds up their progress."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from aviary.weights.snapshot import Progress

_PARALLEL_FILES = 8

Advance = Callable[[int], None]


def download_all(
    sizes: Mapping[str, int], download: Callable[[str, Advance], None], progress: Progress
) -> None:
    total, done, lock = sum(sizes.values()), 0, threading.Lock()

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            progress(done, total)

    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        list(pool.map(lambda name: download(name, advance), sizes))
