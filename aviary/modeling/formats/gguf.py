"""Reads the tensors of a GGUF file, through the index that aviary/weights/gguf makes for it."""

from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
import torch

from aviary.kernels.blocks import Blocks, stack
from aviary.modeling.rope import halves_first
from aviary.modeling.tensors import OutputRows, TensorStore
from aviary.weights.snapshot import GGUF_INDEX, read_json

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DECODED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


class GgufStore(TensorStore):
    def __init__(self, folder: Path) -> None:
        index = read_json(folder / GGUF_INDEX)
        self.folder, self.used, self._entries = folder, set(), index["tensors"]
        self._stored_names = {}
        self._files = {name: folder / file for name, file in index["weight_map"].items()}
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}

    def rows(self, name: str, rows: torch.Tensor) -> torch.Tensor | Blocks:
        """A vector has a row for each value."""
        entry, (count, inputs, *_) = self._entries[name], (*self.shapes[name], 1)
        self.used.add(name)
        kind = gguf.GGMLQuantizationType[entry["type"]]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        if dim := entry.get("interleaved"):
            rows = rows // dim * dim + halves_first(dim)[rows % dim]
        raw = np.memmap(self._files[name], np.uint8, "r", entry["offset"], (count, inputs // weights * size))[
            rows.numpy()
        ]
        if kind.name in _PLAIN:
            plain = torch.from_numpy(raw).view(_PLAIN[kind.name])
            return plain - entry["added"] if "added" in entry else plain
        if kind.name not in _DECODED:
            raw = gguf.quantize(gguf.dequantize(raw, kind), kind := gguf.GGMLQuantizationType.Q8_0)
        return decode(kind.name, torch.from_numpy(raw).view(len(rows), -1, gguf.GGML_QUANT_SIZES[kind][1]))

    def _read(self, name: str, slices: tuple[slice, ...]) -> torch.Tensor:
        whole = self.rows(name, torch.arange(self.shapes[name][0]))
        return (whole.restore() if isinstance(whole, Blocks) else whole).view(self.shapes[name])[slices]


def read_gguf(
    tensors: TensorStore, parts: Sequence[OutputRows], inputs: int, held: range
) -> torch.Tensor | Blocks:
    assert isinstance(tensors, GgufStore)
    pieces = []
    for part in parts:
        tensors.check(part.name(), (part.outputs, inputs))
        rows = tensors.rows(part.name(), part.rows)
        pieces.append(rows.columns(held) if isinstance(rows, Blocks) else rows[:, held.start : held.stop])
    return stack(pieces)


def _fields(octets: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each run of bytes gives its lowest fields first, then its next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: torch.Tensor = octets.unflatten(2, (-1, 1, run)) >> shifts & (1 << bits) - 1
    return fields.flatten(2)


def _float(octets: torch.Tensor) -> torch.Tensor:
    return octets.contiguous().view(torch.float16).float()


def decode(kind: str, raw: torch.Tensor) -> Blocks:
    """`raw` is [row, block, byte]. A weight is its code times a step, plus what the code 0 stands for."""
    lows = None  # The code in the middle stands for zero.
    match kind:
        case "Q8_0":
            bits, codes, steps = 8, raw[..., 2:] ^ 128, _float(raw[..., :2])
        case "Q4_0" | "Q4_1" | "Q5_0" | "Q5_1":
            bits, codes, steps = int(kind[1]), _fields(raw[..., -16:], 4, 16), _float(raw[..., :2])
            codes = codes | _fields(raw[..., -20:-16], 1, 1) << 4 if bits == 5 else codes
            lows = _float(raw[..., 2:4]) if kind.endswith("1") else None
        case "Q2_K":
            bits, codes, steps = (
                4,
                _fields(raw[..., 16:80], 2, 32),
                _float(raw[..., 80:82]) * (raw[..., :16] & 15),
            )
            lows = -_float(raw[..., 82:]) * (raw[..., :16] >> 4) - 6 * steps
            codes = codes + 6
        case "Q3_K":
            bits, codes = 4, (_fields(raw[..., 32:96], 2, 32) | _fields(raw[..., :32], 1, 32) << 2) + 4
            sizes = _fields(raw[..., 96:104], 4, 8) | _fields(raw[..., 104:108], 2, 4) << 4
            steps = _float(raw[..., 108:]) * (sizes - 32.0)
        case "Q4_K" | "Q5_K":
            bits, codes, early = int(kind[1]), _fields(raw[..., -128:], 4, 32), raw[..., 4:12]
            codes = codes | _fields(raw[..., 16:48], 1, 32) << 4 if bits == 5 else codes
            late = _fields(raw[..., 12:16], 4, 4) | early >> 6 << 4
            sizes, depths = (
                torch.cat([early[..., at : at + 4] & 63, late[..., at : at + 4]], 2) for at in (0, 4)
            )
            steps, lows = _float(raw[..., :2]) * sizes, -_float(raw[..., 2:4]) * depths
        case _:
            bits, codes = 6, _fields(raw[..., :128], 4, 64) | _fields(raw[..., 128:192], 2, 32) << 4
            steps = _float(raw[..., 208:]) * raw[..., 192:208].view(torch.int8)
    offsets = None if lows is None else (lows + steps * (1 << bits - 1)).flatten(1)
    group = codes.shape[2] // steps.shape[2]
    return Blocks(codes.flatten(1), steps.flatten(1), offsets, torch.ones(len(raw)), "integer", bits, group)
