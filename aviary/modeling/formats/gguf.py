"""Reads the tensors of a GGUF file, through the index that aviary/weights/gguf makes for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import gguf
import numpy as np
import torch

from aviary.kernels.blocks import Blocks, stack
from aviary.modeling.formats.gguf_view import View
from aviary.modeling.tensors import OutputRows, TensorStore
from aviary.weights.snapshot import GGUF_INDEX, read_json

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DECODED = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4")


class GgufStore(TensorStore):
    """A `TensorStore` that reads a GGUF file's tensors under a safetensors checkpoint's names."""

    def __init__(
        self, folder: Path, find_views: Callable[[Mapping[str, tuple[int, ...]]], dict[str, View]]
    ) -> None:
        """Read the folder's GGUF tensor index. No tensor's contents are read yet.

        `find_views` takes the shapes by GGUF name, and maps each Hugging Face name to its rows in the file.
        """
        index = read_json(folder / GGUF_INDEX)
        self.folder, self.used, self._entries = folder, set(), index["tensors"]
        self._files = {name: folder / file for name, file in index["weight_map"].items()}
        self._views = find_views({name: tuple(entry["shape"]) for name, entry in self._entries.items()})
        self._stored_names = {name: view.source for name, view in self._views.items()}
        self.shapes = {
            name: (view.shape[0] + (view.below.shape[0] if view.below else 0), *view.shape[1:])
            for name, view in self._views.items()
        }

    def rows(self, name: str, rows: torch.Tensor) -> torch.Tensor | Blocks:
        """Read some rows of a tensor, still quantized where possible, and mark it as used.

        A vector has a row for each value.
        """
        view = self._views[name]
        self.used.add(name)
        if view.latent_keys:
            keys = self._read_whole(view.latent_keys).mT
            values = self._read_whole(View(view.source, tuple(self._entries[view.source]["shape"])))
            return torch.cat([keys, values], dim=1).flatten(0, 1)[rows]
        if not view.below:
            return self._read_rows(view, rows)
        is_above = rows < view.shape[0]  # Callers ask for the gate's rows before the up projection's.
        return stack(
            [
                self._read_rows(view, rows[is_above]),
                self._read_rows(view.below, rows[~is_above] - view.shape[0]),
            ]
        )

    def _read_rows(self, view: View, rows: torch.Tensor) -> torch.Tensor | Blocks:
        """Read `rows` of the GGUF tensor that `view` locates, undoing llama.cpp's changes to their layout.

        Quantized rows stay quantized, as `Blocks`. Types that `decode` lacks are requantized to Q8_0.
        """
        entry, inputs = self._entries[view.source], math.prod(view.shape[1:])
        kind = gguf.GGMLQuantizationType[entry["type"]]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        stored = (math.prod(entry["shape"]) // inputs, inputs // weights * size)
        places = view.first + rows.numpy() if view.rows is None else view.rows[rows.numpy()]
        raw = np.memmap(self._files[view.source], np.uint8, "r", entry["offset"], stored)[places]
        if kind.name in _PLAIN:
            plain = torch.from_numpy(raw).view(_PLAIN[kind.name])
            plain = plain if view.columns is None else plain[:, view.columns]
            if view.change:
                return plain.float() - 1 if view.change == "add one" else (-plain.float()).log()
            return plain
        if kind.name not in _DECODED:
            raw = gguf.quantize(gguf.dequantize(raw, kind), kind := gguf.GGMLQuantizationType.Q8_0)
        blocks = decode(kind.name, torch.from_numpy(raw).view(len(rows), -1, gguf.GGML_QUANT_SIZES[kind][1]))
        return blocks if view.columns is None else _reorder_columns(blocks, torch.from_numpy(view.columns))

    def _read_whole(self, view: View) -> torch.Tensor:
        """Read all of the GGUF tensor that `view` locates, dequantized to float32."""
        return _as_plain(self._read_rows(view, torch.arange(view.shape[0]))).float().view(view.shape)

    def _read(self, name: str, slices: tuple[slice, ...]) -> torch.Tensor:
        """Read a slice of a tensor, dequantized, with no check of its shape."""
        (count, *rest), (first, *others) = self.shapes[name], slices or (slice(None),)
        return _as_plain(self.rows(name, torch.arange(count)[first])).view(-1, *rest)[:, *others]


def _as_plain(rows: torch.Tensor | Blocks) -> torch.Tensor:
    """Dequantize `Blocks` to float32, and return a plain tensor as it is."""
    return rows.restore() if isinstance(rows, Blocks) else rows


def _reorder_columns(blocks: Blocks, columns: torch.Tensor) -> torch.Tensor | Blocks:
    """Permute a quantized matrix's columns. It is dequantized unless whole groups move together."""
    owners = (columns // blocks.group).view(-1, blocks.group)
    if (owners != owners[:, :1]).any():
        return blocks.restore()[:, columns]
    return blocks.map_groups(lambda field: field[:, owners[:, 0]])._replace(codes=blocks.codes[:, columns])


def read_gguf(
    tensors: TensorStore, parts: Sequence[OutputRows], inputs: int, held: range
) -> torch.Tensor | Blocks:
    """Read the fused projections `parts` from a GGUF file, keeping only the input columns `held`."""
    assert isinstance(tensors, GgufStore)
    pieces = []
    for part in parts:
        tensors.check(part.name(), (part.outputs, inputs))
        rows = tensors.rows(part.name(), part.rows)
        pieces.append(rows.columns(held) if isinstance(rows, Blocks) else rows[:, held.start : held.stop])
    return stack(pieces)


def _fields(octets: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Split bytes into unsigned values of `bits` bits each, in GGML's order.

    Each `run` of bytes gives all its lowest values first, then the next higher ones.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    fields: torch.Tensor = octets.unflatten(2, (-1, 1, run)) >> shifts & (1 << bits) - 1
    return fields.flatten(2)


def _float(octets: torch.Tensor) -> torch.Tensor:
    """Reinterpret each pair of bytes as a float16, and return them as float32."""
    return octets.contiguous().view(torch.float16).float()


def decode(kind: str, raw: torch.Tensor) -> Blocks:
    """Unpack raw GGML blocks of the type `kind` into integer codes, scales and offsets. Do not dequantize.

    `raw` is [row, block, byte]. `kind` must be one of `_DECODED`: any other is read as Q6_K.
    """
    lows = None  # The code in the middle stands for zero.
    units = None
    match kind:
        case "MXFP4":
            steps, codes = (raw[..., 0].float() - 127).exp2(), _fields(raw[..., 1:], 4, 16).flatten(1)
            return Blocks(codes, steps, None, torch.ones(len(raw)), "fp4", 4, 32)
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
            units = _float(raw[..., 108:])
            steps = units * (sizes - 32.0)
        case "Q4_K" | "Q5_K":
            bits, codes, early = int(kind[1]), _fields(raw[..., -128:], 4, 32), raw[..., 4:12]
            codes = codes | _fields(raw[..., 16:48], 1, 32) << 4 if bits == 5 else codes
            late = _fields(raw[..., 12:16], 4, 4) | early >> 6 << 4
            sizes, depths = (
                torch.cat([early[..., at : at + 4] & 63, late[..., at : at + 4]], 2) for at in (0, 4)
            )
            units = _float(raw[..., :4]) * torch.tensor([1, -1])
            steps, lows = units[..., :1] * sizes, units[..., 1:] * depths
        case _:
            bits, codes = 6, _fields(raw[..., :128], 4, 64) | _fields(raw[..., 128:192], 2, 32) << 4
            units = _float(raw[..., 208:])
            steps = units * raw[..., 192:208].view(torch.int8)
    offsets = None if lows is None else (lows + steps * (1 << bits - 1)).flatten(1)
    group = codes.shape[2] // steps.shape[2]
    units = None if units is None else units.repeat_interleave(steps.shape[2], dim=1)
    scales = torch.ones(len(raw))
    return Blocks(codes.flatten(1), steps.flatten(1), offsets, scales, "integer", bits, group, units)
