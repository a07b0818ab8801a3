"""The rows that a job has yet to run, in a local file from which Ray Data reads a block at a time."""

import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from aviary.api.batches.rows import Row

_MOST_BLOCK_BYTES = 32 << 20


class _Span(NamedTuple):
    start: int
    size: int
    rows: int


class Blocks(Datasource):
    def __init__(self, path: Path, rows: Iterator[Row], block_rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._path, self.spans = path, list[_Span]()
        with path.open("wb") as file:
            start = count = 0
            for row in rows:
                pickle.dump(row, file)
                if (count := count + 1) == block_rows or file.tell() - start > _MOST_BLOCK_BYTES:
                    self.spans.append(_Span(start, file.tell() - start, count))
                    start, count = file.tell(), 0
            self.spans += [_Span(start, file.tell() - start, count)] if count else []

    def estimate_inmemory_data_size(self) -> int:
        return sum(span.size for span in self.spans)

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        return [
            ReadTask(partial(_read, self._path, span), BlockMetadata(span.rows, span.size, None, None))
            for span in self.spans
        ]


def _read(path: Path, span: _Span) -> list[pa.Table]:
    with path.open("rb") as file:
        file.seek(span.start)
        return [pa.table({"row": [pickle.dumps(pickle.load(file)) for _ in range(span.rows)]})]


def rows_of(block: pa.Table) -> list[Row]:
    return [pickle.loads(row) for row in block["row"].to_pylist()]
