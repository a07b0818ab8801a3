"""Runs the layers of a transformers vision tower on the CPU kernels. The rest of the tower stays as it is."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aviary.kernels.batch import blocks_for, pack_texts
from aviary.kernels.interface import Attention, BatchLimits, Heads, Kernels, Norm
from aviary.modeling.spec import ACTIVATIONS
from aviary.modeling.sublayers import AttentionSublayer, Buffers, Linear, MlpSublayer, pack_linears

_BATCH_ROWS = 1024  # Short sequences are run together up to this many rows.
_QUICK_GELU = 1.702  # quick_gelu(x) is silu(1.702 x) / 1.702.


class _Parts(NamedTuple):
    """Where a layer keeps its modules. The projections are under `attention` and `mlp`."""

    norms: tuple[str, str]
    attention: str
    qkv: tuple[str, ...]
    output: str
    mlp: str
    up: tuple[str, ...]  # With two, the first is the gate.
    down: str


_SEPARATE, _GATED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_SIGLIP = _Parts(("layer_norm1", "layer_norm2"), "self_attn", _SEPARATE, "out_proj", "mlp", ("fc1",), "fc2")
_QWEN = _Parts(("norm1", "norm2"), "attn", ("qkv",), "proj", "mlp", ("fc1",), "fc2")
_LAYERS = {  # By transformers' class.
    **dict.fromkeys(("SiglipEncoderLayer", "Idefics3EncoderLayer", "SmolVLMEncoderLayer"), _SIGLIP),
    "Qwen2VLVisionBlock": _QWEN,
    "Qwen2_5_VLVisionBlock": _QWEN._replace(up=_GATED, down="down_proj"),
    **dict.fromkeys(
        ("Qwen3VLVisionBlock", "Qwen3VLMoeVisionBlock", "Qwen3_5VisionBlock", "Qwen3_5MoeVisionBlock"),
        _QWEN._replace(up=("linear_fc1",), down="linear_fc2"),
    ),
    "PixtralAttentionLayer": _Parts(
        ("attention_norm", "ffn_norm"), "attention", _SEPARATE, "o_proj", "feed_forward", _GATED, "down_proj"
    ),
}


def move_to_kernels(layer: Any, activation: str, kernels: Kernels[Any]) -> bool:
    """Make a transformers vision layer run on Aviary's kernels, in place, and return whether that worked.

    Its `forward` is replaced and its submodules are deleted, but its hooks stay. A layer or an activation of
    an unknown kind is left as it is.
    """
    if not (parts := _LAYERS.get(type(layer).__name__)) or activation not in (*ACTIVATIONS, "quick_gelu"):
        return False
    layer.forward = _KernelLayer(layer, parts, activation, kernels)
    for name, _ in list(layer.named_children()):
        delattr(layer, name)
    return True


class _KernelLayer:
    """A vision layer's `forward`, on Aviary's kernels."""

    def __init__(self, layer: Any, parts: _Parts, activation: str, kernels: Kernels[Any]) -> None:
        """Copy a transformers vision `layer`'s weights to the kernels' layout. `parts` names its modules."""
        attention, mlp = getattr(layer, parts.attention), getattr(layer, parts.mlp)
        first_norm, second_norm = (_read_norm(getattr(layer, name)) for name in parts.norms)
        qkv, output = _read_linears(attention, parts.qkv), _read_linears(attention, [parts.output])
        up, down = _read_linears(mlp, parts.up), _read_linears(mlp, [parts.down])
        if activation == "quick_gelu":
            activation, [(weight, bias)], [(down_weight, down_bias)] = "silu", up[:1], down
            up[0] = weight * _QUICK_GELU, None if bias is None else bias * _QUICK_GELU
            down[0] = down_weight / _QUICK_GELU, down_bias
        self._kernels, (width, self._mlp_width) = kernels, down[0][0].shape
        heads = Heads(attention.num_heads, attention.num_heads, width // attention.num_heads)
        self._attention = AttentionSublayer(
            first_norm, heads, pack_linears(kernels, qkv), pack_linears(kernels, output)
        )
        matrices = pack_linears(kernels, up, gated=len(up) == 2), pack_linears(kernels, down)
        self._mlp = MlpSublayer(second_norm, ACTIVATIONS[activation], *matrices)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        attention_mask: object = None,  # A single image has no padding to hide.
        *,
        cu_seqlens: torch.Tensor | None = None,
        position_embeddings: tuple[torch.Tensor, torch.Tensor] | None = None,
        **_: object,
    ) -> torch.Tensor:
        """Run a vision transformer layer on Aviary's kernels, and return the new hidden states.

        Each tile, or each segment of `cu_seqlens`, attends only to itself.
        """
        # Copies go through numpy, since torch's threads would then spin on the kernels' cores.
        states = hidden_states.numpy().reshape(-1, hidden_states.shape[-1])
        tiles, tile_rows = hidden_states.shape[:-2].numel(), hidden_states.shape[-2]
        lengths = [tile_rows] * tiles if cu_seqlens is None else cu_seqlens.diff().tolist()
        rows, heads = max(_BATCH_ROWS, *lengths), self._attention.heads
        halves = [
            part.numpy().reshape(len(states), -1)[:, : heads.dim // 2] for part in position_embeddings or ()
        ]
        rotations = (
            torch.from_numpy(np.concatenate(halves, axis=1)) if halves else torch.empty(len(states), 0)
        )
        program = self._kernels.new_program(BatchLimits(rows, len(lengths), rows))
        buffers = Buffers.allocate(program, states.shape[1], self._mlp_width)
        cache = self._kernels.new_cache(blocks_for(rows) + len(lengths), heads)
        self._attention.record(
            program, buffers, cache, Attention(rotations, heads.dim**-0.5, sees_ahead=True)
        )
        self._mlp.record(program, buffers)
        program.compile()
        results, start = np.empty(states.shape, np.float32), 0
        for group in _group(lengths, rows):
            stop, live = start + sum(group), buffers.hidden[: sum(group)].numpy()
            batch = pack_texts([[0] * length for length in group], sees_ahead=True)
            live[:] = states[start:stop]
            program.run(batch._replace(turns=np.arange(start, stop, dtype=np.int32)))
            results[start:stop], start = live, stop
        return torch.from_numpy(results).view(hidden_states.shape)


def _group(lengths: Sequence[int], rows: int) -> Iterator[list[int]]:
    """Split sequence `lengths` into consecutive batches whose sum is at most `rows`, and yield each."""
    group: list[int] = []
    for length in lengths:
        if sum(group) + length > rows:
            yield group
            group = []
        group.append(length)
    yield group


def _read_linears(module: Any, names: Sequence[str]) -> list[Linear]:
    """Return the weight and bias of each named child of a torch module."""
    return [(linear.weight, linear.bias) for linear in (getattr(module, name) for name in names)]


def _read_norm(module: Any) -> Norm:
    """Convert a torch LayerNorm or RMS norm to the kernels' `Norm`."""
    if isinstance(module, torch.nn.LayerNorm):
        return Norm(module.weight, module.eps, module.bias)
    return Norm(module.weight, module.variance_epsilon)
