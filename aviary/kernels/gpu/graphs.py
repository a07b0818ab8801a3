"""Runs a list of operations as one CUDA graph. There is a graph for each of some numbers of rows."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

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
        for size in self._sizes:
            self._launch(size)

    def _launch(self, rows: int) -> None:
        for operation in self.operations:
            operation(rows)

    @staticmethod
    def capture(segments: Sequence["Segment"]) -> None:
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for segment in filter(lambda each: each.operations, segments):
                segment.warm_up()
                for size in reversed(segment._sizes):  # The smaller ones then fit the largest one's memory.
                    graph = segment._graphs[size] = torch.cuda.CUDAGraph()
                    graph.capture_begin(
                        pool, capture_error_mode="thread_local"
                    )  # NCCL has threads of its own.
                    segment._launch(size)
                    graph.capture_end()
        torch.cuda.synchronize()
