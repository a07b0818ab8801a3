"""Two pipeline stages over gloo, without Ray."""

import os
import random
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from aviary.config.schema import ModelConfig
from aviary.engine.loading import load_engine
from aviary.modeling.group import RankGroup
from aviary.modeling.sharding import Place
from tests.support.engines import job, make_engine, model_file, run, tokenizer_of
from tests.support.paths import ROOT

PROMPTS = [
    random.Random(seed).choices(range(10, 300), k=count) for seed, count in enumerate([90, 100, 30, 490])
]
JOBS = [job(prompt, 9, seed=1, logprobs=0) for prompt in [*PROMPTS[:3], PROMPTS[0][:80], PROMPTS[3]]]


def meet_in_the_middle(stage, rank, store):
    """Neither the first stage's second micro-batch nor the second stage's first can end until both have
    begun.
    """
    compute, calls = stage.layers.run, []

    def run_beside_the_other(batch):
        calls.append(batch)
        if len(calls) == 2 - rank:
            store.set(f"busy {rank}", "")
            store.wait([f"busy {1 - rank}"], timedelta(seconds=60))
        compute(batch)

    stage.layers.run = run_beside_the_other


def work(rank, model, folder):
    store, policy = torch.distributed.FileStore(str(folder / "store"), 2), {"max_batch_total_tokens": 512}
    file = model_file(
        model,
        scaling={"num_workers": 2, "pipeline_stages": 2},
        policy=policy,
        scheduler={"cache_tiers": {"host_gb": 1}},
    )
    group = RankGroup(Place(rank, 2, 2), store)
    engine = load_engine(
        ModelConfig.model_validate(file), model, tokenizer_of(model).vocabulary, threads=1, group=group
    )
    meet_in_the_middle(engine.runner._decoder._stage, rank, store)
    if rank:
        engine.runner.follow()
    answers = run(engine, *JOBS) + run(engine, *JOBS[:3])  # The longest prompt has evicted the others.
    torch.save(([each.logprobs for each in answers], engine.load()), folder / "results")
    os._exit(0)


@pytest.mark.parametrize("name", ["llama-tied", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_both_stages_work_at_once_and_give_one_workers_logits(variant, tmp_path, name):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.engine.test_pipeline"]
    ranks = [subprocess.Popen([*command, rank, variant(name), tmp_path], cwd=ROOT, env=env) for rank in "01"]
    try:
        assert ranks[0].wait(200) == 0
    finally:
        for rank in ranks:
            rank.kill()
    logprobs, load = torch.load(tmp_path / "results", weights_only=False)
    assert logprobs == [each.logprobs for each in run(make_engine(variant(name)), *JOBS, *JOBS[:3])]
    assert load.restored_blocks  # Each rank's part of a block found its way back.


if __name__ == "__main__":
    work(int(sys.argv[1]), *map(Path, sys.argv[2:]))
