"""Reads a GGUF file's settings and its table of tensors.

The gguf package's reader makes an array for every token and merge, which takes half a minute for Gemma's.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

_NUMBERS = {
    GGUFValueType[name]: code
    for name, code in {
        "UINT8": "B",
        "INT8": "b",
        "UINT16": "H",
        "INT16": "h",
        "UINT32": "I",
        "INT32": "i",
        "UINT64": "Q",
        "INT64": "q",
        "FLOAT32": "f",
        "FLOAT64": "d",
        "BOOL": "?",
    }.items()
}


class Tensor(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # In torch's order.
    offset: int
    content: memoryview  # Memory-mapped, so it is read only when it is used.


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def read_header(path: Path) -> Header:
    """Parse a GGUF header. Raise ValueError if the file is cut short, damaged or of another format."""
    with path.open("rb") as file:
        cursor = _Cursor(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    try:
        magic, version, tensor_count, field_count = cursor.numbers("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is not little-endian GGUF of version 2 or 3")
        fields = {cursor.text(): cursor.value(*cursor.numbers("I")) for _ in range(field_count)}
        table = [cursor.tensor_entry() for _ in range(tensor_count)]
        start = cursor.at + -cursor.at % fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    except (struct.error, OverflowError, RecursionError, TypeError, ZeroDivisionError):
        raise ValueError("its header cannot be read") from None
    tensors = {}
    for name, shape, kind, offset in table:
        weights, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // weights * block_bytes
        tensors[name] = Tensor(kind.name, shape, start + offset, cursor.content[start + offset :][:size])
        if len(tensors[name].content) < size:
            raise ValueError(f"it ends before {name} does")
    return Header(fields, tensors)


class _Cursor:
    """Reads little-endian GGUF values from a buffer, and advances past each."""

    def __init__(self, content: memoryview) -> None:
        self.content, self.at = content, 0

    def numbers(self, codes: str) -> tuple[Any, ...]:
        """Read the values that the `struct` format `codes` describes."""
        values = struct.unpack_from(f"<{codes}", self.content, self.at)
        self.at += struct.calcsize(f"<{codes}")
        return values

    def text(self) -> str:
        """Read a length-prefixed UTF-8 string."""
        [length] = self.numbers("Q")
        [raw] = self.numbers(f"{length}s")
        return str(raw, "utf-8")

    def value(self, kind: int) -> Any:
        """Read a metadata value of the GGUF type `kind`: a string, a number or an array."""
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            return self.numbers(_NUMBERS[GGUFValueType(kind)])[0]
        kind, count = self.numbers("IQ")
        if code := _NUMBERS.get(GGUFValueType(kind)):
            return list(self.numbers(f"{count}{code}"))
        return [self.value(kind) for _ in range(count)]

    def tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        """Read a tensor's name, shape (in torch's order), quantization type and data offset."""
        name, [dimensions] = self.text(), self.numbers("I")
        *shape, kind, offset = self.numbers(f"{dimensions}QIQ")
        return name, tuple(shape[::-1]), GGMLQuantizationType(kind), offset
