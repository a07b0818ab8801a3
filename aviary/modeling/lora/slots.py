"""Preallocated LoRA slots in a rank's projections, for adapters that are loaded at run time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from aviary.errors import SetupError
from aviary.kernels.interface import Kernels
from aviary.modeling.lora.adapter import Adapter, padded
from aviary.modeling.shapes import ModelSpec
from aviary.modeling.tensors import OutputRows

# For each of a rank's projections, the two matrices of one adapter. None where it leaves that one alone.
Matrices = list[tuple[torch.Tensor, torch.Tensor] | None]


class Share(NamedTuple):
    """One rank's shard of a projection."""

    parts: Sequence[OutputRows]
    inputs: int
    held: range
    rank: int  # The LoRA rank of its slots' matrices.


class LoraSlots:
    """The slots' matrices. The recorded program points at them, so loading overwrites them in place."""

    def __init__(self, kernels: Kernels[Any], first: int, count: int, highest_rank: int) -> None:
        """Set up `count` slots for LoRA adapters loaded at run time, with adapter indices from `first` on.

        Their matrices are allocated later, by `add`.
        """
        self._kernels, self.first, self.count, self.highest_rank = kernels, first, count, highest_rank
        self.shares: list[Share] = []
        self._matrices: list[list[tuple[Any, Any]]] = []  # By share, and then by slot.

    def add(self, share: Share) -> list[tuple[Any, Any]]:
        """Allocate and return an (A, B) pair of LoRA matrices per slot, for a rank's `share` of a layer."""
        new, outputs = self._kernels.new_slot, sum(len(part.rows) for part in share.parts)
        pairs = [(new(share.rank, len(share.held)), new(outputs, share.rank)) for _ in range(self.count)]
        self.shares.append(share)
        self._matrices.append(pairs)
        return pairs

    def lay_out(self, matrices: Matrices) -> Matrices:
        """Return an adapter's matrices in the kernels' layout, ready for `fill`. Any thread may call it."""
        lay_out = self._kernels.lay_out_slot
        return [pair and (lay_out(pair[0]), lay_out(pair[1])) for pair in matrices]

    def fill(self, slot: int, laid_out: Matrices) -> None:
        """Copy an adapter's matrices from `lay_out` into a slot, and zero those that it lacks.

        Call it only between steps.
        """
        for by_slot, pair in zip(self._matrices, laid_out, strict=True):
            for matrix, content in zip(by_slot[slot], pair or (None, None), strict=True):
                self._kernels.fill_slot(matrix, content)


def read_for_ranks(
    folder: Path, spec: ModelSpec, ranks: Sequence[Sequence[Share]], dtype: torch.dtype
) -> list[Matrices]:
    """Read a LoRA adapter, and return each worker's shards of its (A, B) matrices, padded to the slots' rank.

    `ranks` lists each worker's shards of the linear layers. Raise SetupError if the LoRA rank is too high, a
    weight is not finite, or a tensor matches no layer.
    """
    adapter = Adapter(folder, spec)

    def read(share: Share) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Return the padded LoRA (A, B) for one shard of a linear layer, or None if it is not adapted."""
        first, second = adapter.read(share.parts, share.inputs, share.held)
        if len(first) > share.rank:
            raise SetupError("Its matrices have a higher rank than engine_config.max_lora_rank.")
        first, second = first.to(dtype), second.to(dtype)
        if not (first.sum(dtype=torch.float32) + second.sum(dtype=torch.float32)).isfinite():
            raise SetupError("Some of its weights are not finite.")
        return padded(first, second, share.rank) if len(first) else None

    matrices = [list(map(read, shares)) for shares in ranks]
    adapter.refuse_unread(lambda _: True)
    return matrices
