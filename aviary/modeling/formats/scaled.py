"""Reads FP8, MXFP4, NVFP4 and integer matrices, which the tools store in much the same way."""

from collections.abc import Sequence

import torch

from aviary.errors import SetupError
from aviary.kernels.blocks import Blocks, Kind, stack
from aviary.kernels.interface import Weight
from aviary.kernels.quantize import Grouped
from aviary.modeling.formats.grouped import join_grouped, split_octets, split_words
from aviary.modeling.tensors import OutputRows, TensorStore


def read_scaled(
    tensors: TensorStore,
    block: tuple[int, int] | None,
    parts: Sequence[OutputRows],
    inputs: int,
    held: range,
    device: str,
) -> tuple[Weight, torch.Tensor | None]:
    """Read and stack FP8, FP4 or integer projections with their scales, for the input columns `held`.

    `block` is the outputs and inputs that share a scale, if the config says. Also return the permutation that
    the inputs need (for actorder), or None.
    """
    read = [_read_part(tensors, block, part, inputs, device) for part in parts]
    groups = [tensors.field(part, "weight_g_idx") for part in parts]
    if groups[0] is None or (groups[0] < 0).any():
        pairs = zip(parts, read, strict=True)
        return stack(
            [
                own.columns(held) if own else tensors.matrix(part, inputs, held).to(device)
                for part, own in pairs
            ]
        ), None
    reordered = []
    for own, other in zip(read, groups, strict=True):
        if not own or own.bits != 4 or other is None or not torch.equal(other, groups[0]):
            raise SetupError(
                f"{tensors.folder}: {parts[0].module} has an actorder that cannot be run. "
                "Quantize with actorder=weight."
            )
        zeros = torch.full_like(own.steps, 8) - (
            0 if own.offsets is None else (own.offsets / own.steps).nan_to_num()
        )
        reordered.append(Grouped(own.codes[:, held.start : held.stop], own.steps, zeros))
    return join_grouped(reordered, groups[0][held.start : held.stop].long())


def _unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Split int32 words into their codes of 4 or 8 bits, one to a byte."""
    octets = split_words(words)
    return split_octets(octets) if bits == 4 else octets


def _read_part(
    tensors: TensorStore, block: tuple[int, int] | None, part: OutputRows, inputs: int, device: str
) -> Blocks | None:
    """Read one module's selected rows as unpacked codes and scales, or return None if it is not quantized."""

    def first(*fields: str) -> torch.Tensor | None:
        """Read the first of these tensors, such as "weight_scale", that the layer has, or return None."""
        return next(
            (own.to(device) for field in fields if (own := tensors.field(part, field)) is not None), None
        )

    if (steps := first("weight_scale", "weight_scale_inv", "scales")) is None:
        return None
    if (stored := first("weight_packed", "blocks", "weight")) is None:
        raise SetupError(f"{tensors.folder}: the weights have no tensor {part.name()}.")
    first("weight_shape")
    if stored.ndim < 2 or len(stored) != part.outputs:
        raise _misshapen(tensors, part, inputs)
    stored = stored.flatten(1)
    if stored.dtype != torch.float8_e4m3fn:
        stored = part.pick(stored, 0)
    else:
        stored = part.pick(stored.view(torch.uint8), 0).view(stored.dtype)
    kind: Kind
    match stored.dtype:
        case torch.float8_e4m3fn:
            kind, bits, codes = "fp8", 8, stored.view(torch.uint8)
        case torch.uint8:
            kind, bits, codes = "fp4", 4, split_octets(stored)
        case torch.int8:
            kind, bits, codes = "integer", 8, stored.view(torch.uint8) ^ 128
        case torch.int32:
            bits = 4 if stored.shape[1] == -(-inputs // 8) else 8
            kind, codes = "integer", _unpack(stored, bits)
        case _:
            raise SetupError(f"{tensors.folder}: {part.module} has scales, but is stored as {stored.dtype}.")
    if not 0 <= codes.shape[1] - inputs < 8:
        raise _misshapen(tensors, part, inputs)
    steps = (steps.float() - 127).exp2() if steps.dtype == torch.uint8 else steps.float()
    steps = steps.reshape(len(steps) if steps.ndim else 1, -1)
    # A block of `height` outputs and `group` inputs shares one step.
    height, group = (
        _block_size(size, count, given)
        for size, count, given in zip((part.outputs, inputs), steps.shape, block or (0, 0), strict=True)
    )
    if not height or not group:
        raise SetupError(
            f"{tensors.folder}: {part.module} has {list(steps.shape)} scales for {part.outputs} x {inputs} "
            "weights, and the config does not say how they are shared."
        )
    offsets, owners = None, part.rows // height
    if (zeros := first("weight_zero_point")) is not None:
        if zeros.dtype == torch.int32:  # These are packed along the outputs.
            zeros = _unpack(zeros.T, bits).T[: len(steps)].float() - (1 << bits - 1)
        offsets = -(zeros.float().reshape(steps.shape) * steps)[owners] if zeros.float().any() else None
    scale = torch.ones((), device=device)
    if (factor := first("weight_scale_2")) is not None:
        scale = factor.float().reshape(())
    elif (divisor := first("weight_global_scale")) is not None:
        scale = 1 / divisor.float().reshape(())
    return Blocks(codes[:, :inputs], steps[owners], offsets, scale.repeat(len(codes)), kind, bits, group)


def _block_size(size: int, count: int, given: int) -> int:
    """Infer a quantization block's size along a dimension of `size` with `count` scales, or return 0.

    `given`, the config's block size or 0, is used if it fits.
    """
    if given and count == -(-size // given):
        return given
    if not size % count:
        return size // count
    # The last block is short, and blocks are powers of two.
    whole = 1 << (-(-size // count) - 1).bit_length()
    return whole if count == -(-size // whole) else 0


def _misshapen(tensors: TensorStore, part: OutputRows, inputs: int) -> SetupError:
    """Return the error for a quantized matrix whose shape is not the config's."""
    return SetupError(
        f"{tensors.folder}: {part.module} does not hold the {part.outputs} x {inputs} weights "
        "that the model's config.json implies."
    )
