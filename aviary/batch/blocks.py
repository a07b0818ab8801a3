"""The rows that a job has yet to run, in a local file. Ray Data hands out their spans, a block at a time."""

import pickle
from collections.abc import Iterator
from pathlib import Path

from aviary.api.batches.rows import Row

_MOST_BLOCK_BYTES = 32 << 20


def write_blocks(path: Path, rows: Iterator[Row], block_rows: int) -> list[dict[str, int]]:
    """Return each block's `start` and `count`."""
    spans: list[dict[str, int]] = []
    with path.open("wb") as file:
        for row in rows:
            if (
                not spans
                or spans[-1]["count"] == block_rows
                or file.tell() - spans[-1]["start"] > _MOST_BLOCK_BYTES
            ):
                spans.append({"start": file.tell(), "count": 0})
            pickle.dump(row, file)
            spans[-1]["count"] += 1
    return spans


def read_block(path: Path, start: int, count: int) -> list[Row]:
    with path.open("rb") as file:
        file.seek(start)
        return [pickle.load(file) for _ in range(count)]
