"""Records as Arrow columns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from aviary.rows.lines import Json, json_line

_ERROR = pa.struct({"code": pa.string(), "message": pa.string(), "param": pa.string(), "line": pa.int64()})
_TYPES = {
    "text": pa.string(),
    "texts": pa.list_(pa.string()),
    "count": pa.int64(),
    "vector": pa.list_(pa.float32()),
    "error": _ERROR,
    "json": None,
}
_MISFITS = (pa.ArrowException, OverflowError, TypeError)

Types = Mapping[str, pa.DataType | None]  # None stands for JSON text.


def result_types(kinds: Mapping[str, str]) -> Types:
    """Map each column's kind, such as "text" or "vector", to its Arrow type. None means JSON text."""
    return {name: _TYPES[kind] for name, kind in kinds.items()}


def with_columns(table: pa.Table | None, rows: Sequence[Json], types: Types) -> pa.Table:
    """Return `table` with a column added for each name in `types`, whose values come from `rows`.

    If `table` is None, the result has only those columns.
    """
    columns = {name: _array([row.get(name) for row in rows], kind) for name, kind in types.items()}
    if table is None:
        return pa.table(columns)
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table


def _array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    """Return the values as an Arrow array of the type `kind`, or as JSON text if that is None."""
    if kind is None:
        values = [value if value is None else json_line(value) for value in values]
    return pa.array(values, pa.string() if kind is None else kind)


def infer_types(chunks: Callable[[], Iterable[Sequence[Json]]]) -> Types:
    """Return each column's Arrow type, or None for one that has no single type that Parquet can hold.

    Such a column is written as JSON text. `chunks` is called twice, and must give all the rows each time.
    """
    types: dict[str, pa.DataType | None] = {}
    for check in (_widened, _confirmed):
        for rows in chunks():
            for name in dict.fromkeys(name for row in rows for name in row):
                kind, types[name] = types.get(name, pa.null()), None
                if kind is not None:
                    with suppress(*_MISFITS):
                        types[name] = check(kind, [row.get(name) for row in rows])
    return types


def _widened(kind: pa.DataType, values: list[Any]) -> pa.DataType:
    """Return a type that holds both `kind` and these values, or raise if there is none."""
    if len({type(value) is bool for value in values if value is not None}) > 1:
        raise TypeError("Arrow would turn true into 1.0.")
    schemas = [pa.schema({"column": each}) for each in (kind, pa.array(values).type)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _confirmed(kind: pa.DataType, values: list[Any]) -> pa.DataType:
    """Return `kind` if these values can be written to Parquet as that type, or else raise."""
    parquet.write_table(pa.table({"column": pa.array(values, kind)}), pa.MockOutputStream())
    return kind
