"""Quantized weights and caches on two ranks, over gloo and without Ray."""

import json
import random
import subprocess
import sys

import torch

from aviary.config.schema import ModelInit
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.native import NativeKernels
from aviary.kernels.reference import ReferenceKernels
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import Group
from aviary.modeling.sharding import Place
from tests.support.engines import NATIVE, QUANTIZED

TOKENS = random.Random(0).choices(range(300), k=40)
KERNELS = [*NATIVE, "avx512_emulated"]


def logits_in_chunks(folder, kernels, precision, group, size):
    decoder = Decoder(folder, kernels, ModelInit(**QUANTIZED[precision]), group)
    decoder.allocate(num_blocks=3, max_rows=40, max_positions=40)
    chunks = [Chunk(TOKENS[at : at + size], at, range(3), size) for at in range(0, 40, size)]
    return torch.cat([decoder.forward(make_batch([chunk])).clone() for chunk in chunks])


def compare_on_this_rank(folder, store, rank):
    group, report = Group(Place(rank, 2, 1), torch.distributed.FileStore(store, 2)), {}
    for precision in QUANTIZED:
        expected = logits_in_chunks(folder, ReferenceKernels(torch.float32), precision, group, 40)
        for name in KERNELS:
            whole, pieces = (
                logits_in_chunks(folder, NativeKernels(name, 1), precision, group, n) for n in (40, 2)
            )
            report[f"{precision} {name}"] = [
                float((whole - expected).abs().mean()),
                torch.equal(whole, pieces),
            ]
    print(json.dumps(report))


def test_two_ranks_match_the_torch_reference_and_ignore_chunking(tiny, tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-m", "tests.engine.test_ranks", str(tiny), str(tmp_path / "store")]
    ranks = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) for rank in "01"
    ]
    try:
        report = json.loads(ranks[0].communicate(timeout=120)[0].splitlines()[-1])
    finally:
        for rank in ranks:
            rank.kill()
    assert len(report) == 3 * len(KERNELS)
    assert {case for case, (error, invariant) in report.items() if error > 0.01 or not invariant} == set()


if __name__ == "__main__":
    from pathlib import Path

    compare_on_this_rank(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
