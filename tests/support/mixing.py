"""Small programs for the operations of recent families. Each backend must match the reference."""

import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import Attention, BatchLimits, Heads, Latents, Norm, Recurrence, Routing, Swiglu
from tests.support.tensors import rounded

_FIRST, _SECOND = [5, 1, 3, 7, 8], [2, 6]
STEPS = [
    [Chunk([0] * 37, 0, _FIRST, 0), Chunk([0] * 3, 0, _SECOND, 0, state=1)],
    [Chunk([0], 3, _SECOND, 0, state=1), Chunk([0] * 30, 37, _FIRST, 0)],
    [Chunk([0], 67, _FIRST, 0)],
]


def _recurrence(kernels, program, is_mamba):
    how = Recurrence(
        2, 4, 12, 40, rounded(5, 208), -torch.rand(4), rounded(4), rounded(4) if is_mamba else None
    )
    x, rates, out = (
        program.buffer(208),
        program.buffer(4 if is_mamba else 8, precise=True),
        program.buffer(160),
    )
    program.recur(x, rates, kernels.reserve(2, 4 * how.state_floats), how, out)
    return [x, rates], out


def _latents(kernels, program, is_sparse):
    inputs = [program.buffer(width) for width in (20 * 24, 20 * 8, 32)]
    if is_sparse:
        inputs += [program.buffer(18 * 16), program.buffer(16), program.buffer(18, precise=True)]
        program.select(*inputs[3:], kernels.reserve(9, kernels.latent_bytes(16)), 21, 0)
    cache = kernels.reserve(9, 2 * kernels.latent_bytes(32))[:, kernels.latent_bytes(32) :]
    program.latent_attention(
        *inputs[:3], cache, Latents(20, 0.3, sparse=is_sparse), out := program.buffer(20 * 24)
    )
    return inputs, out


def _attention(kernels, program, int8_cache, **style):
    heads, out = Heads(4, 2, 16, int8_cache), program.buffer(64)
    first, second = program.buffer(128), program.buffer(128)
    style = Attention(torch.empty(80, 0), 0.25, sinks=rounded(4), gains=1 + torch.rand(80), **style)
    cache = kernels.reserve(9, 2 * kernels.block_bytes(heads))[:, : kernels.block_bytes(heads)]
    program.attention(first, cache, heads, style, out)
    program.attention(second, cache, heads, style._replace(borrows=True), out)
    return [first, second], out


def _experts(kernels, program, activation, **routing):
    x, scores, out = program.buffer(32), program.buffer(8, precise=True), program.buffer(32)
    experts = [
        (
            kernels.pack(rounded(48, 32) / 4, rounded(48), gated=True),
            kernels.pack(rounded(32, 24) / 4, rounded(32)),
        )
        for _ in range(8 - routing.get("first", 0))
    ]
    routing |= {name: rounded(8) for name in ("biases", "gains") if name in routing}
    program.mixture(x, experts, out, activation=activation, routing=Routing(scores, 3, **routing))
    return [x, scores], out


def _rowwise(kernels, program):
    x, gates, one, out = map(program.buffer, (60, 60, 1, 36))
    program.normalize(x[:, 12:], Norm(rounded(48), 1e-5), 12)
    program.normalize(gates, Norm(rounded(60), 1e-5, rounded(60)), 60)
    program.rotate(x[:, 20:], rounded(80, 8), 20)
    program.gate(x, gates, "silu")
    program.gate(x, one, "sigmoid")
    program.add(gates, x, factor=0.7)
    program.linear_by_head(x, kernels.pack_heads(rounded(3, 12, 20)), out)
    return [x, gates, one], out


CASES = {
    "delta rule": lambda *given: _recurrence(*given, False),
    "mamba": lambda *given: _recurrence(*given, True),
    "latents": lambda *given: _latents(*given, False),
    "selected latents": lambda *given: _latents(*given, True),
    "sinks in chunks": lambda *given: _attention(*given, False, window=24, chunked=True),
    "sinks in int8": lambda *given: _attention(*given, True),
    "groups": lambda *given: _experts(
        *given, "silu", normalize=True, sigmoid=True, biases=..., groups=4, kept_groups=2
    ),
    "weighed inputs": lambda *given: _experts(
        *given, "relu2", normalize=False, sigmoid=True, weighs_inputs=True
    ),
    "dealt experts": lambda *given: _experts(*given, Swiglu(1.7, 0.8), normalize=True, first=2),
    "gains": lambda *given: _experts(*given, "gelu", normalize=False, gains=...),
    "rowwise": _rowwise,
}


def run_case(kernels, name):
    torch.manual_seed(0)
    program, results = kernels.new_program(BatchLimits(48, 2, 80)), []
    inputs, out = CASES[name](kernels, program)
    program.compile()
    for batch in map(make_batch, STEPS):
        for buffer in inputs:
            buffer.copy_(torch.randn(buffer.shape) if buffer.shape[1] == 8 else rounded(*buffer.shape))
        program.run(batch)
        results.append(out[: len(batch.tokens)].to("cpu", torch.float32, copy=True))
    return torch.cat(results)
