"""Loads one rank's share of a checkpoint's tensors into the kernels' layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from aviary.kernels.interface import Kernels, Norm, Weight
from aviary.kernels.quantize import Grouped
from aviary.modeling.lora.adapter import Adapter, padded
from aviary.modeling.lora.slots import LoraSlots, Share
from aviary.modeling.shapes import ModelSpec
from aviary.modeling.sharding import Shard
from aviary.modeling.tensors import OutputRows, TensorStore


class Projection(NamedTuple):
    """A packed linear layer, with its LoRA matrices."""

    weight: Any
    outputs: int  # The number of output rows, before any gating halves it.
    order: torch.Tensor | None  # The order in which it needs its inputs, if not their own.
    adapters: list[tuple[Any, Any]]  # Each adapter's A and B matrices. It is empty if no adapter touches it.
    # With DoRA, what each adapter multiplies the outputs by, and then adds. Gating is then left to be done.
    magnitudes: tuple[torch.Tensor, torch.Tensor] | None = None


def rows_of(span: range, width: int = 1) -> torch.Tensor:
    """Return the row indices of a span of heads or other units, each `width` rows tall."""
    return torch.arange(span.start * width, span.stop * width)


def whole(module: str, outputs: int) -> OutputRows:
    """Return a selection of all `outputs` rows of the linear layer named `module`, for loading unsharded."""
    return OutputRows(module, outputs, torch.arange(outputs))


def side_by_side(
    names: Sequence[str], sizes: Sequence[int], rows: Sequence[torch.Tensor]
) -> list[OutputRows]:
    """Return which `rows` to load of projections such as Q, K and V, which have `sizes` rows in all.

    `names` has a module for each projection, or one module if the checkpoint fuses them, in which case the
    result is one selection.
    """
    if len(names) == len(sizes):
        return list(map(OutputRows, names, sizes, rows))
    return [
        OutputRows(names[0], sum(sizes), torch.cat([own + sum(sizes[:at]) for at, own in enumerate(rows)]))
    ]


class Reader:
    """Reads one rank's shard of each weight, and packs it for the kernels."""

    def __init__(
        self,
        tensors: TensorStore,
        adapters: Sequence[Adapter],
        spec: ModelSpec,
        shard: Shard,
        kernels: Kernels[Any],
        bits: int,
        *,
        fp8: bool = False,
        slots: LoraSlots | None = None,
    ) -> None:
        """Set up the loading of one rank's `shard` of a checkpoint and its LoRA `adapters`. Read nothing yet.

        Unquantized weights will be quantized to `bits`. With `fp8`, projections become FP8, and embeddings
        and experts int8.
        """
        self._is_fp8, self._slots = fp8, slots
        self.adapter_count = len(adapters) + (slots.count if slots else 0)
        self.tensors, self.adapters, self.spec, self.shard = tensors, adapters, spec, shard
        self.kernels, self.bits = kernels, bits
        self.left_to_others: set[str] = set()  # Experts that other ranks read.

    def is_left_to_others(self, name: str) -> bool:
        """Return whether a tensor belongs to an expert that another rank holds."""
        return name.rsplit(".", 2)[0] in self.left_to_others

    def vector(self, name: str, *shape: int) -> torch.Tensor:
        """Load a whole, unquantized tensor as float32."""
        return self.tensors.read(name, shape).to(torch.float32, copy=True)

    def norm(self, name: str, size: int = 0) -> Norm:
        """Load a norm's scales and any bias, for `size` values or by default the hidden size.

        The family's offset, such as Gemma's 1, is added to the scales.
        """
        spec, length = self.spec, size or self.spec.hidden_size
        shifts = self.vector(f"{name}.bias", length) if f"{name}.bias" in self.tensors else None
        epsilon = spec.norm_epsilon * (1 if size else spec.hidden_scale**2)
        return Norm(self.vector(f"{name}.weight", length) + spec.family.norm_offset, epsilon, shifts)

    def taps(self, name: str, channels: int, count: int, order: torch.Tensor) -> torch.Tensor:
        """Load the channels `order` of a depthwise convolution whose kernel size is `count`.

        Return [count + 1, channel]: the weights, and then the bias or zeros.
        """
        taps = self.vector(f"{name}.weight", channels, 1, count)[order, 0].T
        bias = self.bias([OutputRows(name, channels, order)])
        return torch.cat([taps, torch.zeros(1, len(order)) if bias is None else bias[None]])

    def plain_norm(self, size: int) -> Norm:
        """Return an RMS norm with no learned weights."""
        return Norm(torch.ones(size), self.spec.norm_epsilon)

    def table(self, name: str, width: int) -> Any:
        """Load and pack this rank's vocabulary rows of an embedding or an output head, in at least 8 bits."""
        part = OutputRows(name, self.spec.vocab_size, rows_of(self.shard.vocab))
        table, order = self.matrix([part], width, range(width))
        if isinstance(table, Grouped):
            table = _restore(table, order)
        # At least 8 bits: four in these tables cost more accuracy than four in all the layers.
        return self.kernels.pack(table, bits=max(self.bits, 8))

    def column_parallel(self, *parts: OutputRows, inputs: int = 0, gated: bool = False) -> Projection:
        """Load the output rows that `parts` select as one fused column-parallel linear layer.

        `inputs` is its input size, by default the hidden size. `gated` marks an MLP's gate and up pair.
        """
        inputs = inputs or self.spec.hidden_size
        return self.projection(parts, inputs, range(inputs), gated=gated)

    def row_parallel(self, name: str, inputs: int, held: range) -> Projection:
        """Load a row-parallel projection to the hidden state, from the input columns `held`.

        The ranks' results must be summed.
        """
        return self.projection([whole(name, self.spec.hidden_size)], inputs, held)

    def projection(
        self, parts: Sequence[OutputRows], inputs: int, held: range, *, gated: bool = False
    ) -> Projection:
        """Load the rows that `parts` select as one fused linear layer, with its bias and LoRA matrices.

        Of its `inputs` columns, this rank keeps `held`. `gated` marks an MLP's gate and up pair.
        """
        if self.spec.family.transposed:
            parts = [part._replace(transposed=True) for part in parts]
        (matrix, order), pack = self.matrix(parts, inputs, held), self.kernels.pack
        # Only the first rank adds it.
        bias = None if (own := self.bias(parts)) is None or held.start else own
        pairs = [adapter.read(parts, inputs, held) for adapter in self.adapters]
        rank = max((len(first) for first, _ in pairs), default=0)
        rank = max(rank, self._slots.highest_rank * len(parts) if self._slots else 0)
        rank += -rank % 16
        adapters = [
            (pack(first), pack(second)) for first, second in (padded(*pair, rank) for pair in pairs if rank)
        ]
        if self._slots:
            adapters += self._slots.add(Share(parts, inputs, held, rank))
        magnitudes = None
        if rank and any(adapter.has_magnitudes for adapter in self.adapters):
            gains = [adapter.gains(parts, self.plain(parts, inputs)) for adapter in self.adapters]
            ones = torch.ones(matrix.shape[0])
            table = torch.stack([ones, *gains, *[ones] * (self.adapter_count - len(gains))])
            magnitudes, gated = (table, (1 - table) * (0 if bias is None else bias)), False
        if self._is_fp8 and isinstance(matrix, torch.Tensor):
            packed = self.kernels.pack_fp8(matrix, bias, gated=gated)
        else:
            packed = pack(matrix, bias, gated=gated, bits=self.bits)
        return Projection(packed, matrix.shape[0], order, adapters, magnitudes)

    def bias(self, parts: Sequence[OutputRows]) -> torch.Tensor | None:
        """Return the concatenated biases of the rows that `parts` select, or None if no part has a bias."""
        biases = [self.tensors.field(part, "bias") for part in parts]
        if all(bias is None for bias in biases):
            return None
        for part, bias in zip(parts, biases, strict=True):
            if bias is not None and part.expert is None:
                self.tensors.check(part.name("bias"), (part.outputs,))
        pairs = zip(parts, biases, strict=True)
        return torch.cat(
            [torch.zeros(len(part.rows)) if own is None else own[part.rows] for part, own in pairs]
        )

    def plain(self, parts: Sequence[OutputRows], inputs: int) -> torch.Tensor:
        """Return the weight rows that `parts` select, concatenated and dequantized, as [row, inputs]."""
        return _restore(*self.matrix(parts, inputs, range(inputs)))

    def matrix(
        self, parts: Sequence[OutputRows], inputs: int, held: range
    ) -> tuple[Weight, torch.Tensor | None]:
        """Concatenate the weight rows that `parts` select, for the input columns `held`, still quantized.

        Also return the permutation to apply to the activations first (GPTQ's act-order), or None.
        """
        tensors, how, device = self.tensors, self.spec.weight_format, self.kernels.device
        if how and any(how.holds(tensors, part) for part in parts):
            return how.read(tensors, parts, inputs, held, device)
        pieces = [tensors.matrix(part, inputs, held).to(device) for part in parts]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0], None


def _restore(matrix: Weight, order: torch.Tensor | None) -> torch.Tensor:
    """Dequantize a matrix, and undo any permutation of its inputs."""
    plain = matrix if isinstance(matrix, torch.Tensor) else matrix.restore()
    return plain if order is None else plain[:, order.argsort()[int((order < 0).sum()) :]]
