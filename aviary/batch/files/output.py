"""Writes a finished job's output: each input row's columns, then its results."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

import pyarrow as pa
from pyarrow import parquet

from aviary.batch.files.arrow import infer_types, result_types, with_columns
from aviary.batch.files.layouts import Layout, Requests
from aviary.batch.files.location import Location
from aviary.batch.files.source import CHUNK_ROWS, Source
from aviary.errors import InvalidRequest
from aviary.rows.lines import Json, json_line

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".parquet": "parquet"}


def output_format(location: Location) -> str:
    """Return the output format that a file's suffix names."""
    if found := _FORMATS.get(Path(location.name).suffix.lower()):
        return found
    raise InvalidRequest(f"{location.given}: the output's name must end in .jsonl, .json or .parquet.")


def write_output(file: IO[bytes], kind: str, source: Source, layout: Layout, records: Iterator[str]) -> None:
    """Write a job's result `records` to `file` in the format `kind`: "jsonl", "json" or "parquet".

    For a table, each record is joined to its input row, so there must be one for every row, in order.
    """
    if kind == "parquet":
        _write_parquet(file, _tables(source, layout, map(json.loads, records)))
    else:
        lines = records if isinstance(layout, Requests) else _joined(source, records)
        file.writelines(
            piece.encode() for piece in (_as_json_array(lines) if kind == "json" else _as_jsonl(lines))
        )


def _joined(source: Source, records: Iterable[str]) -> Iterator[str]:
    """Yield each input row merged with its result record, as a line of JSON."""
    for entry, record in zip(source.entries(), records, strict=True):
        yield json_line(entry.value | json.loads(record))


def _as_jsonl(lines: Iterable[str]) -> Iterator[str]:
    """Yield each JSON text with a newline after it."""
    return (f"{line}\n" for line in lines)


def _as_json_array(lines: Iterable[str]) -> Iterator[str]:
    """Yield the pieces of a JSON array with one of these JSON texts on each line."""
    yield "["
    yield from (f"{',' if number else ''}\n{line}" for number, line in enumerate(lines))
    yield "\n]\n"


def _chunks(rows: Iterator[Json]) -> Iterator[list[Json]]:
    """Yield the rows in lists of CHUNK_ROWS."""
    return iter(lambda: list(islice(rows, CHUNK_ROWS)), [])


def _tables(source: Source, layout: Layout, results: Iterator[Json]) -> Iterator[pa.Table]:
    """Yield the output in chunks, as Arrow tables of one schema.

    They have the input's columns and then the results, or only the results for OpenAI's batch format.
    """
    types = result_types(layout.result_kinds())
    if isinstance(layout, Requests):
        yield from (with_columns(None, chunk, types) for chunk in _chunks(results))
    elif source.format == "parquet":  # Its columns keep their types.
        for batch in source.batches():
            yield with_columns(pa.table(batch), list(islice(results, len(batch))), types)
    else:
        input_types = infer_types(lambda: _chunks(entry.value for entry in source.entries()))
        for chunk in _chunks(
            entry.value | result for entry, result in zip(source.entries(), results, strict=True)
        ):
            yield with_columns(None, chunk, {**input_types, **types})


def _write_parquet(file: IO[bytes], tables: Iterator[pa.Table]) -> None:
    """Write tables of one schema as a single Parquet file."""
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
