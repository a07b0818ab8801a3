"""Captures a list of operations as CUDA graphs, one for each padded batch size."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aviary.garbage import gc_paused

Operation = Callable[[int], object]  # Takes the number of rows.


def padded_sizes(most: int) -> list[int]:
    """Return the batch sizes for which graphs are captured.

    Up to 128 rows a step is bound by reading the weights, so padding is cheap. Beyond that, it adds at most a
    quarter.
    """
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
    """A list of operations, run as a CUDA graph once captured, and eagerly until then."""

    def __init__(self, most_rows: int) -> None:
        self.operations: list[Operation] = []
        self._sizes = padded_sizes(most_rows)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def run(self, rows: int) -> None:
        """Run the operations on `rows` rows, padded to the next of the fixed sizes.

        It replays that size's CUDA graph, or runs eagerly if none was captured.
        """
        if rows and self.operations:
            size = self._sizes[bisect_left(self._sizes, rows)]
            if self._graphs:
                self._graphs[size].replay()
            else:
                self._launch(size)

    def warm_up(self) -> None:
        """Run the operations eagerly at each padded size, so that every kernel is compiled."""
        for size in reversed(self._sizes):  # The smaller ones then fit the largest one's memory.
            self._launch(size)

    def _launch(self, rows: int) -> None:
        """Run the operations eagerly on `rows` rows."""
        for operation in self.operations:
            operation(rows)

    def _capture(self, pool: Any) -> None:
        """Capture a CUDA graph for each padded size, largest first, in the memory `pool`."""
        for size in reversed(self._sizes) if self.operations else ():
            graph = self._graphs[size] = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL has threads of its own.
            try:
                self._launch(size)
            finally:
                graph.capture_end()

    @staticmethod
    def capture(segments: Sequence["Segment"]) -> None:
        """Warm up the segments, and capture all their graphs in one shared memory pool."""
        torch.cuda.synchronize()
        gc.collect()  # Freeing an old graph during the capture would break it.
        with torch.cuda.stream(torch.cuda.Stream()), gc_paused():
            for segment in segments:
                segment.warm_up()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # Graphs cannot use the blocks that the warm-up left.
            pool = torch.cuda.graph_pool_handle()
            for segment in segments:
                segment._capture(pool)
