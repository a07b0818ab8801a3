"""Copies a batch's metadata to the GPU at once, to the fixed addresses that CUDA graphs need.

It also plans attention, as items of (first row, rows, place in the block tables, split, splits). A long
chunk's rows go in tiles. A short chunk's go one by one, with their keys split into pieces that are merged
afterwards, so that a few long sequences still fill the GPU.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aviary.kernels.batch import BLOCK_TOKENS, Batch
from aviary.kernels.interface import BatchLimits

SHORT_CHUNK = 8
MOST_SPLITS = 64
_LEAST_PIECE_TOKENS = 128
_ITEM_KINDS = ("tiles", "pieces", "merges")

Ints = NDArray[np.integer]


class Shape(NamedTuple):
    """How a layer's attention is split into work items. Layers with the same shape share a plan."""

    tile_tokens: int
    # How many split-KV pieces fill the GPU. At most so many rows are split, into at most twice as many
    # pieces.
    pieces: int


def _spread(counts: Ints) -> tuple[Ints, Ints]:
    """Return each item's group and its index in that group, for groups of the sizes `counts`.

    For [2, 1] that is ([0, 0, 1], [0, 1, 0]).
    """
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def plan_attention(batch: Batch, shape: Shape) -> tuple[Ints, Ints, Ints]:
    """Split a batch's attention into work items, with the longest contexts first.

    Return long chunks' query tiles and short chunks' split-KV pieces, both as (first row, rows, place in the
    block tables, split, splits), and the pieces' merges as (row, first piece, pieces).
    """
    sizes, stride = np.diff(batch.starts), batch.block_tables.shape[2]
    is_short = sizes <= SHORT_CHUNK
    tiles = np.empty((0, 5), np.int32)
    if not is_short.all():
        owners, numbers = _spread(np.where(is_short, 0, -(-sizes // shape.tile_tokens)))
        rows = batch.starts[owners] + numbers * shape.tile_tokens
        counts, zeros = np.minimum(batch.starts[owners + 1] - rows, shape.tile_tokens), np.zeros_like(rows)
        tiles = np.array([rows, counts, owners * stride, zeros, zeros + 1]).T[
            np.argsort(-batch.positions[rows])
        ]
    owners, numbers = _spread(sizes * is_short)
    rows = batch.starts[owners] + numbers
    order = np.argsort(-batch.positions[rows])
    rows, owners = rows[order], owners[order]
    lengths = batch.positions[rows] + 1
    span = max(-(-int(lengths.sum()) // shape.pieces), _LEAST_PIECE_TOKENS)
    splits = np.clip(lengths // span, 1, MOST_SPLITS)
    parents, numbers = _spread(splits)
    pieces = np.array(
        [rows[parents], np.ones_like(parents), owners[parents] * stride, numbers, splits[parents]]
    ).T
    return tiles, pieces, np.array([rows, splits.cumsum() - splits, splits]).T[splits > 1]


class Staging:
    """The batch's input tensors on the device, by name. Before the first batch, all rows are padding."""

    def __init__(
        self,
        capacity: BatchLimits,
        shapes: Sequence[Shape],
        cache_groups: int,
        device: str,
        *,
        selects: bool,
        states: bool,
    ) -> None:
        """Allocate one pinned host buffer and one device buffer for all inputs of the largest batch.

        `selects` adds the inputs of sparse attention, and `states` those of recurrent layers.
        """
        self._shapes, self._groups = shapes, range(cache_groups)
        rows, outputs = capacity.rows, capacity.outputs
        sizes = dict.fromkeys(("row_count", "output_count"), 1)
        sizes |= dict.fromkeys(("tokens", "positions", "turns", "sights", "adapters"), rows)
        self._extras = {"owners": rows} if selects else {}  # Each row's place in the block tables.
        if states:
            self._extras |= {"sequence_count": 1, "starts": rows + 1, "sources": rows, "targets": rows}
        sizes |= self._extras
        sizes |= {f"slots{group}": rows for group in self._groups}
        sizes |= {"output_rows": outputs, "output_adapters": outputs}
        for plan, shape in enumerate(shapes):
            tiles = rows // min(shape.tile_tokens, SHORT_CHUNK) * 2
            lengths = (5 * tiles, 5 * (rows + shape.pieces), 3 * shape.pieces)
            for kind, length in zip(_ITEM_KINDS, lengths, strict=True):
                sizes |= {f"{kind}{plan}": length, f"{kind}_count{plan}": 1}
        table = outputs * (capacity.positions // BLOCK_TOKENS + 2)
        sizes |= {f"tables{group}": table for group in self._groups}
        aligned = [size + -size % 16 for size in sizes.values()]
        self._host = torch.zeros(sum(aligned), dtype=torch.int32, pin_memory=device != "cpu")
        self._device = torch.empty_like(self._host, device=device)
        self._arrays = {
            name: part.numpy() for name, part in zip(sizes, self._host.split(aligned), strict=True)
        }
        self._tensors: dict[str, torch.Tensor] = dict(zip(sizes, self._device.split(aligned), strict=True))
        self._table_starts = [sum(aligned[: group - cache_groups]) for group in self._groups]
        self._copied = None if device == "cpu" else torch.cuda.Event()
        for name in ("adapters", "output_adapters", *(f"slots{group}" for group in self._groups)):
            self._arrays[name][:] = -1
        self._device.copy_(self._host)

    def __getitem__(self, name: str) -> torch.Tensor:
        """Return the device tensor of one of the batch's inputs, such as "tokens" or "positions"."""
        return self._tensors[name]

    def planned(self, shape: Shape, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the device tensors of one kind of attention work item, and of their count.

        `kind` is "tiles" (prefill), "pieces" (split-KV) or "merges", planned for the layers tiled as `shape`.
        """
        plan = self._shapes.index(shape)
        return self[f"{kind}{plan}"], self[f"{kind}_count{plan}"]

    def load(self, batch: Batch) -> None:
        """Plan a batch's attention, and copy all its inputs to the device asynchronously."""
        plans = [
            (f"{kind}{plan}", items, f"{kind}_count{plan}")
            for plan, shape in enumerate(self._shapes)
            for kind, items in zip(_ITEM_KINDS, plan_attention(batch, shape), strict=True)
        ]
        if self._copied:
            self._copied.synchronize()  # Waits only if we are a whole step ahead, as a following rank may be.
        for name, values, count in (
            ("tokens", batch.tokens, "row_count"),
            ("positions", batch.positions, None),
            ("turns", batch.positions if batch.turns is None else batch.turns, None),
            ("sights", batch.positions + 1 if batch.sights is None else batch.sights, None),
            ("output_rows", batch.output_rows, "output_count"),
            *plans,
            *self._list_extras(batch),
            *((f"tables{group}", batch.block_tables[group], None) for group in self._groups),
        ):
            self._arrays[name][: values.size] = values.ravel()
            if count:
                self._arrays[count][0] = len(values)
        for name, values in (
            *((f"slots{group}", batch.slots[group]) for group in self._groups),
            ("adapters", batch.adapters),
            ("output_adapters", batch.adapters[batch.output_rows]),
        ):
            self._arrays[name][: len(values)] = values
            self._arrays[name][len(values) :] = -1
        for group, start in enumerate(self._table_starts):  # The first copy brings the other sections too.
            used = slice(start if group else 0, start + batch.block_tables[group].size)
            self._device[used].copy_(self._host[used], non_blocking=True)
        if self._copied:
            self._copied.record()

    def _list_extras(self, batch: Batch) -> Iterator[tuple[str, Ints, None]]:
        """Yield (name, values, None) for each input that only sparse attention or recurrent layers need.

        The None tells `load` that the input's length is not stored.
        """
        if "owners" in self._extras:
            yield "owners", _spread(np.diff(batch.starts))[0] * batch.block_tables.shape[2], None
        if "starts" in self._extras and batch.states is not None:
            yield "sequence_count", np.array([len(batch.starts) - 1]), None
            yield from zip(
                ("starts", "sources", "targets"), (batch.starts, *batch.states), [None] * 3, strict=True
            )
