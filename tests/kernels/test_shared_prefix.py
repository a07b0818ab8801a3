"""Attention reads a prefix once for the sequences that share it."""

import pytest
import torch

from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import Attention, BatchLimits, Heads
from aviary.kernels.native import NativeKernels


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize(("dim", "int8_cache"), [(40, True), (64, False)])
def test_sequences_that_share_a_prefix_get_what_they_would_alone(native, window, dim, int8_cache):
    torch.manual_seed(0)
    heads, blocks = Heads(4, 2, dim, int8_cache), list(range(200))
    cache, style = native.new_cache(len(blocks), heads), Attention(torch.empty(3200, 0), 0.3, window)

    def run(threads, chunks, rows):
        program = NativeKernels(native.name, threads).new_program(BatchLimits(len(rows), 1, 128))
        qkv, out = program.buffer(8 * dim), program.buffer(4 * dim)
        program.attention(qkv, cache, heads, style, out)
        qkv[:] = rows
        program.run(make_batch(chunks))
        return out.clone()

    pages = [Chunk([0] * 16, 0, [block], 0) for block in blocks]
    run(2, pages, torch.randn(3200, 8 * dim))
    chunks = [
        Chunk([0], 1100, blocks[:69], 0),
        Chunk([0] * 3, 800, blocks[:50] + blocks[70:71], 0),  # It parts within a span.
        Chunk([0] * 5, 766, blocks[:32] + blocks[80:97], 0),  # Its rows end on both sides of a span's end.
        Chunk([0], 770, blocks[:32] + blocks[80:96] + blocks[97:98], 0),  # It reads what those rows write.
        Chunk([0], 40, blocks[100:103], 0),
        Chunk([0] * 2, 256, blocks[:16] + blocks[110:111], 0),
        *(Chunk([0] * 4, 512, [*blocks[:32], own], 0) for own in blocks[120:126]),  # Too many for one task.
    ]
    inputs = [torch.randn(len(chunk.tokens), 8 * dim) for chunk in chunks]
    alone = torch.cat([run(1, [chunk], rows) for chunk, rows in zip(chunks, inputs, strict=True)])
    for threads in (1, 2, 5):
        assert torch.equal(run(threads, chunks, torch.cat(inputs)), alone)
