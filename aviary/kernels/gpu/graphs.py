"""Runs a list of operations as one CUDA graph. There is a graph for each of some numbers of rows."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Operation = Callable[[int], object]  # Takes the number of rows.


def padded_sizes(most: int) -> list[int]:
    """Up to 128 rows, reading the weights takes the time. Beyond, padding adds at most a quarter."""
    sizes = [
        1,
        2,
        4,
        8,
        *range(16, 128, 16),
        *range(128, 512, 32),
        *range(512, 1024, 64),
        *range(1024, most, 128),
    ]
    return [size for size in sizes if size < most] + [most]


class Segment:
    def __init__(self, most_rows: int) -> None:
        self.operations: list[Operation] = []
        self._sizes = padded_sizes(most_rows)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, rows: int) -> None:
        if rows and self.operations:
            size = self._sizes[bisect_left(self._sizes, rows)]
            self._graphs[size].replay() if self._graphs else self._launch(size)

    def warm_up(self) -> None:
        """Compile every kernel that a batch could need."""
        for size in reversed(self._sizes):  # The smaller ones then fit the largest one's memory.
            self._launch(size)

    def _launch(self, rows: int) -> None:
        for operation in self.operations:
            operation(rows)

    def _capture(self, pool: Any) -> None:
        for size in reversed(self._sizes) if self.operations else ():
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL has threads of its own.
            try:
                self._launch(size)
            finally:
                graph.capture_end()

    @staticmethod
    def capture(segments: Sequence["Segment"]) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), _garbage_held_back():
            for segment in segments:
                segment.warm_up()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # Graphs cannot use the blocks that the warm-up left.
            pool = torch.cuda.graph_pool_handle()
            for segment in segments:
                segment._capture(pool)


@contextmanager
def _garbage_held_back() -> Iterator[None]:
    """Freeing an old graph would spoil the one being captured."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
