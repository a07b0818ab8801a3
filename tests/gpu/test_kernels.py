"""Each Triton operation against the torch reference."""

import random

import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import Attention, BatchLimits, Draw, Heads, Norm, Routing
from aviary.kernels.quantize import Grouped
from aviary.kernels.reference.kernels import ReferenceKernels
from tests.gpu.conftest import HAS_GPU, assert_near, triton_kernels
from tests.support.tensors import rounded

SCALE = 8 if HAS_GPU else 1  # A GPU has time for sizes that span many tiles.


def compare(dtype, record, steps, slack=1):
    """`record` returns the buffers to fill with noise before each step. The last is the result."""
    results, most = [], max(sum(len(chunk.tokens) for chunk in chunks) for chunks in steps)
    # The reference is on the same device, since quantizing breaks ties as the device rounds.
    for kernels in (tested := triton_kernels(dtype), ReferenceKernels(torch.float32, tested.device)):
        torch.manual_seed(0)
        program = kernels.new_program(BatchLimits(most, most, 1024 * SCALE))
        buffers, outputs = record(kernels, program), []
        program.compile()
        for batch in map(make_batch, steps):
            for buffer in buffers:
                buffer.copy_(rounded(*buffer.shape))
            program.run(batch)
            outputs.append(buffers[-1][: len(batch.tokens)].to("cpu", copy=True))
        results.append(torch.cat(outputs))
    assert_near(*results, dtype, slack)


def rows(*counts):
    return [[Chunk([0] * count, 0, range(count), 0)] for count in counts]


def matrix(kernels, kind, outputs, inputs, bias=None, gated=False):
    if kind == "awq":
        groups = (outputs, inputs // 64)
        steps, zeros = (0.01 + torch.rand(groups) / 50).half().float(), torch.randint(6, 10, groups).float()
        return kernels.pack(
            Grouped(torch.randint(16, (outputs, inputs)).byte(), steps, zeros), bias, gated=gated
        )
    return kernels.pack(rounded(outputs, inputs) / 16, bias, gated=gated, bits=kind)


@pytest.mark.parametrize("kind", [16, 8, 4, "awq"])
@pytest.mark.parametrize(
    "finish", ["add", "biased-add", "rms-silu-gated", "layer-gelu", "extra-gelu_tanh-gated", "logits"]
)
def test_linear(dtype, kind, finish):
    outputs, inputs, words = 70 * SCALE, 576 if kind == "awq" else 531, finish.split("-")

    def record(kernels, program):
        gated, bias = "gated" in words, rounded(outputs) if {"biased", "layer"} & {*words} else None
        x, extra = program.buffer(inputs), program.buffer(outputs)
        out = program.buffer(outputs >> gated, logits="logits" in words)
        shifts = rounded(inputs) if "layer" in words else None
        if "logits" in words:
            program.keep_output_rows()
        program.linear(
            x,
            matrix(kernels, kind, outputs, inputs, bias, gated),
            out,
            norm=Norm(rounded(inputs), 1e-5, shifts) if {"rms", "layer"} & {*words} else None,
            extra=extra if "extra" in words else None,
            activation=next((word for word in words if word.startswith(("silu", "gelu"))), None),
            add="add" in words,
        )
        return x, extra, out

    compare(
        dtype,
        record,
        [[Chunk([0] * count, 0, range(count), count)] for count in (200 * SCALE, 3, 40, 70)],
        slack=2,
    )


@pytest.mark.parametrize("kind", [16, 8, "awq"])
def test_experts(dtype, kind):
    def record(kernels, program):
        x, scores, out = program.buffer(256), program.buffer(5), program.buffer(256)
        # Equal scores would leave the choice open.
        unequal = torch.rand(len(scores), 5).argsort(1).to(scores)
        program.call(lambda _: scores.copy_(unequal))
        experts = [
            (matrix(kernels, kind, 128, 256, gated=True), matrix(kernels, kind, 256, 64)) for _ in range(5)
        ]
        routing = Routing(scores, 2, normalize=kind == 16)
        program.mixture(x, experts, out, norm=Norm(rounded(256), 1e-5), activation="silu", routing=routing)
        return x, out

    compare(dtype, record, rows(50 * SCALE, 3), slack=2)


def test_adapters(dtype):
    def record(kernels, program):
        x, out = program.buffer(600), program.buffer(70)
        program.mixture(
            x, [(matrix(kernels, 16, 16, 600), matrix(kernels, 16, 70, 16)) for _ in range(3)], out
        )
        return x, out

    sizes = {2: 1, -1: 3, 0: 20}
    compare(
        dtype,
        record,
        [[Chunk([0] * size, 0, [0, 1], 0, adapter) for adapter, size in sizes.items()], *rows(2)],
    )


@pytest.mark.parametrize("bits", [16, 8])
def test_embedding_reordering_and_adding(dtype, bits):
    def record(kernels, program):
        embedded, reordered, out = program.buffer(50), program.buffer(60), program.buffer(60)
        program.embed(
            matrix(kernels, bits, 100, 50), range(10, 110), embedded, scale=9.0, positions=rounded(9, 50)
        )
        program.reorder(embedded, torch.randperm(60).sub(10), reordered)
        program.add(reordered, out)
        program.add(reordered, out, norm=Norm(rounded(60), 1e-5))
        return embedded, reordered, out

    compare(dtype, record, [[Chunk([10, 109, 9, 110, 50], 3, [0], 0)]])


@pytest.mark.parametrize(
    ("heads", "style"),
    [
        (Heads(4, 1, 128), {}),
        (Heads(14, 2, 64, int8_cache=True), {}),
        (Heads(2, 2, 80), {"rotated": 20, "window": 150}),
        (Heads(2, 1, 256), {"window": 21, "softcap": 2.0, "norms": True}),
        (Heads(1, 1, 8), {"rotated": 0}),
    ],
    ids=str,
)
def test_paged_attention(dtype, heads, style):
    long = 270 * SCALE
    blocks = random.Random(0).sample(range(long // 16 + 9), long // 16 + 9)
    first, second = blocks[:-2], blocks[:2] + blocks[-2:]  # They share two blocks.
    steps = [
        [Chunk([0] * 37, 0, first, 0), Chunk([0] * 3, 32, second, 0)],
        [Chunk([0] * long, 37, first, 0), Chunk([0], 35, second, 0)],
        [Chunk([0] * 12, 36, second, 0), Chunk([0] * 2, 37 + long, first, 0)],  # The keys are split.
        [Chunk([0], 39 + long, first, 0)],
    ]

    def record(kernels, program):
        angles = torch.randn(long + 50, style.get("rotated", heads.dim) // 2)
        norms = tuple(Norm(rounded(heads.dim), 1e-5) for _ in "qk") if "norms" in style else None
        settings = Attention(torch.cat([angles.cos(), angles.sin()], dim=1), heads.dim**-0.5, norms=norms)
        settings = settings._replace(window=style.get("window", 0), softcap=style.get("softcap", 0))
        qkv, out = (
            program.buffer((heads.query + 2 * heads.kv) * heads.dim),
            program.buffer(heads.query * heads.dim),
        )
        cache = kernels.new_cache(len(blocks), heads)
        cache.view(torch.int8).fill_(-1)  # NaNs, wherever nothing has been written.
        program.attention(qkv, cache, heads, settings, out)
        return qkv, out

    compare(dtype, record, steps, slack=10 if heads.int8_cache and dtype == torch.float32 else 3)


def draws(count, **settings):
    fields, keys = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0} | settings, random.Random(0)
    return [Draw(row=index % 3, key=keys.getrandbits(64), **fields) for index in range(count)]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.0},
        {"temperature": 1.0},
        {"temperature": 1e30, "top_p": 0.0},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 1.5, "top_k": 12},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.0, "typical_p": 0.6},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.9},
    ],
    ids=str,
)
def test_the_sampler_draws_the_references_tokens(settings):
    kernels, size = triton_kernels(torch.float16), 50_257 if HAS_GPU else 101
    logits = 3 * torch.randn((3, size + 7), generator=torch.Generator().manual_seed(0))[:, :size]
    logits[2, 5:-5] = -torch.inf
    wanted = draws(9 * SCALE, **settings)
    expected = logits.argmax(1)[[draw.row for draw in wanted]] if settings.get("top_p") == 0 else None
    expected = ReferenceKernels(torch.float32).sample(logits, wanted) if expected is None else expected
    assert kernels.sample(logits.to(kernels.device), wanted).tolist() == expected.tolist()


def test_broken_logits_still_give_a_token_of_the_vocabulary():
    kernels = triton_kernels(torch.float16)
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=kernels.device)[:, None].repeat(1, 33)
    assert all(0 <= token < 33 for token in kernels.sample(logits, draws(3, temperature=1.0, top_p=0.5)))
