"""Reads the 4-bit matrices of AWQ and GPTQ checkpoints."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch

from aviary.errors import SetupError
from aviary.kernels.quantize import GROUP, Grouped
from aviary.modeling.tensors import OutputRows, TensorStore

_LARGEST_GROUP = 128


class GroupLayout(Protocol):
    """How an AWQ or GPTQ checkpoint packs its 4-bit codes. See `FourBitGroups`."""

    nibbles: ClassVar[tuple[int, ...] | None]
    packs_inputs: ClassVar[bool]

    @property
    def group(self) -> int:
        """The number of inputs that share a scale, or 0 for all of them."""

    @property
    def zero_offset(self) -> int:
        """The amount to add to each stored zero point."""


def split_words(words: torch.Tensor) -> torch.Tensor:
    """View each row of int32 words as bytes."""
    # A single column counts as contiguous with any stride, so it is flattened first.
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def split_octets(octets: torch.Tensor) -> torch.Tensor:
    """Split each byte into two 4-bit codes, the low one first."""
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)


def read_grouped(
    tensors: TensorStore,
    how: GroupLayout,
    parts: Sequence[OutputRows],
    inputs: int,
    held: range,
    device: str,
) -> tuple[Grouped, torch.Tensor | None]:
    """Read the fused AWQ or GPTQ projections `parts`, keeping only the input columns `held`.

    Also return the permutation that the inputs need, or None.
    """
    size = how.group or inputs
    groups = [torch.arange(held.start, held.stop) // size] * len(parts)
    if how.packs_inputs and f"{parts[0].module}.g_idx" in tensors:
        groups = [tensors.read(f"{part.module}.g_idx", (inputs,), held).long() for part in parts]
    if not all(torch.equal(other, groups[0]) for other in groups):
        raise SetupError(f"{tensors.folder}: {parts[0].module} and {parts[-1].module} differ in g_idx.")
    return join_grouped([_read_part(tensors, how, part, inputs, held, device) for part in parts], groups[0])


def join_grouped(parts: Sequence[Grouped], groups: torch.Tensor) -> tuple[Grouped, torch.Tensor | None]:
    """Stack 4-bit matrices, and reorder their columns so that each quantization group's are adjacent.

    `groups` gives each input's group. Also return the inputs' permutation, in which -1 is padding, or None if
    none is needed.
    """
    order, owners = _line_up(groups)
    codes, steps, zeros = (torch.cat(field) for field in zip(*parts, strict=True))
    is_lined_up, owners = torch.equal(order, torch.arange(len(groups))), owners.to(codes.device)
    codes = codes.contiguous() if is_lined_up else codes[:, order.to(codes.device)]
    return Grouped(codes, steps[:, owners], zeros[:, owners]), None if is_lined_up else order


def _line_up(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sort a weight's input columns by quantization group, given each one's group (GPTQ's g_idx).

    Return the permutation, with -1 as padding, and the group of each run of the sorted columns. The runs are
    equally long, up to 128 columns.
    """
    present, counts = groups.unique(return_counts=True)
    padded_counts = counts + -counts % GROUP
    gaps = ((padded_counts - counts).cumsum(0) - (padded_counts - counts)).repeat_interleave(counts)
    order = torch.full((int(padded_counts.sum()),), -1)
    order[torch.arange(len(groups)) + gaps] = groups.argsort(stable=True)
    run = _LARGEST_GROUP
    while (padded_counts % run).any():
        run //= 2
    return order, present.repeat_interleave(padded_counts // run)


def _read_part(
    tensors: TensorStore, how: GroupLayout, part: OutputRows, inputs: int, held: range, device: str
) -> Grouped:
    """Read one AWQ or GPTQ projection's selected rows, as unpacked 4-bit codes, scales and zero points.

    The codes are for the input columns `held`, and the scales and zeros for all groups.
    """
    groups, words = -(-inputs // (how.group or inputs)), range(part.span.start // 8, -(-part.span.stop // 8))
    outputs = range(8 * words.start, 8 * words.stop)

    def read(name: str, shape: tuple[int, int], *spans: range) -> torch.Tensor:
        """Read a slice of one of the module's tensors, such as its qweight, onto the device."""
        return tensors.read(f"{part.module}.{name}", shape, *spans).to(device)

    def unpack(packed: torch.Tensor) -> torch.Tensor:
        """Split int32 words into their eight 4-bit codes, in logical order."""
        nibbles: torch.Tensor = split_octets(split_words(packed)).unflatten(1, (-1, 8))
        return (nibbles[..., how.nibbles] if how.nibbles else nibbles).flatten(1)

    steps = read("scales", (groups, part.outputs), range(groups), outputs).T
    zeros = unpack(read("qzeros", (groups, part.outputs // 8), range(groups), words)).T
    zeros = zeros + how.zero_offset & 15
    if not how.packs_inputs:
        codes = unpack(read("qweight", (inputs, part.outputs // 8), held, words)).T
    else:
        packed = read(
            "qweight", (inputs // 8, part.outputs), range(held.start // 8, -(-held.stop // 8)), outputs
        )
        codes = unpack(packed.T).narrow(1, held.start % 8, len(held))
    return Grouped(*(part.pick(field, outputs.start) for field in (codes, steps.float(), zeros.float())))
