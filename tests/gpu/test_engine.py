"""What only a GPU can show: the engine with CUDA graphs, its memory, and NCCL."""

import gc
import json
import warnings

import pytest
import torch
import torch.distributed as dist

from aviary.engine.request import Constraint
from aviary.engine.sampling.grammar import grammar_for
from aviary.errors import SetupError
from aviary.kernels.batch import Chunk, make_batch
from aviary.kernels.interface import BatchLimits
from aviary.modeling.group import RankGroup
from tests.engine.test_beams import expected_beams, search
from tests.gpu.conftest import needs_gpu, triton_kernels
from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_tiny
from tests.support.engines import job, make_engine, reference_greedy, run
from tests.support.families import TOKENS

pytestmark = needs_gpu

FLOAT32, ON_CPU = {"init": {"dtype": "float32"}}, {"scaling": {"num_gpus_per_worker": 0}}


def busy_jobs(**common):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {7: 3.0}, "min_tokens": 5}
    listing = grammar_for(
        Constraint("json", {"type": "array", "items": {"type": "boolean"}, "maxItems": 4}, "")
    )
    return [
        *(job((TOKENS * 9)[seed : 40 * seed], 30, seed=seed, top_p=0.9, **common) for seed in range(1, 12)),
        job(TOKENS, 30, seed=0, top_k=20, watermark=True, **penalties, **common),
        job(TOKENS, 30, seed=0, grammar=listing, ignore_eos=False, **common),
    ]


def test_the_gpu_is_chosen_and_gives_the_cpus_answers(tiny, tmp_path):
    settings = FLOAT32 | {
        "lora_adapters": [{"model_id": "wren", "hf_model_id": str(make_adapter(tmp_path, tiny))}]
    }
    jobs = busy_jobs() + busy_jobs(adapter="wren", logprobs=2, prompt_logprobs=0)
    engine = make_engine(tiny, policy={"max_batch_total_tokens": 2048}, **settings)
    outputs, expected = run(engine, *jobs), run(make_engine(tiny, **ON_CPU, **settings), *jobs)
    assert (engine.kernels, engine.load().preemptions > 0) == ("triton", True)
    assert [each.tokens for each in outputs] == [each.tokens for each in expected]
    scores = [
        [entry.logprob for entry in each[-3].prompt_logprobs[1:] + each[-3].logprobs]
        for each in (outputs, expected)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert isinstance(json.loads(outputs[-1].text), list)


def test_beams_match_transformers(tiny):
    outputs = run(make_engine(tiny, **FLOAT32), *search(TOKENS[:30], 4))
    assert [each.tokens for each in outputs] == expected_beams(tiny, TOKENS[:30], 4)


def test_a_draft_model_changes_no_token(tiny):
    engine = make_engine(tiny, speculation={"method": "draft", "model_id": str(tiny)}, **FLOAT32)
    assert run(engine, job(TOKENS, 40, temperature=0))[0].tokens == reference_greedy(tiny, TOKENS, 40)
    assert engine.load().accepted_tokens > 10


def test_the_fallback_runs_on_it(tmp_path):
    folder = make_tiny(
        tmp_path, model_type="gptj", rotary_dim=8, num_key_value_heads=..., intermediate_size=...
    )
    outputs = run(make_engine(folder, **FLOAT32), job(TOKENS, 9, temperature=0), job([7], 9, temperature=0))
    assert [each.tokens for each in outputs] == [
        reference_greedy(folder, prompt, 9) for prompt in (TOKENS, [7])
    ]


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe"])
def test_a_step_waits_for_the_gpu_only_to_read_its_tokens(variant, name):
    engine = make_engine(variant(name), init={"quantize": "int8", "kv_cache_dtype": "int8"})
    for key, each in enumerate(busy_jobs()):
        engine.add(key, engine.prepare(each))
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            assert all(engine.step() for _ in range(10))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(each.message) for each in waits) == 10


def test_the_kv_cache_takes_most_of_what_is_free_in_the_workers_share(tmp_path):
    folder, share = make_tiny(tmp_path, head_dim=128, max_position_embeddings=32768), 0.05
    gc.collect()
    try:
        engine = make_engine(folder, scaling={"num_gpus_per_worker": share})
        assert 0.75 < torch.cuda.memory_reserved() / (share * torch.cuda.mem_get_info()[1]) < 1
        assert len(run(engine, job((TOKENS * 400)[:20_000], 5))[0].tokens) == 5
        with pytest.raises(SetupError, match="does not fit"):
            make_engine(
                folder, scaling={"num_gpus_per_worker": share}, policy={"max_batch_total_tokens": 2**22}
            )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_one_rank_nccl_group_works_inside_a_graph(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    group = RankGroup(store=dist.FileStore(str(tmp_path / "store"), 1), device="cuda")
    program, calls = triton_kernels(torch.bfloat16).new_program(BatchLimits(20, 20, 32)), []
    rows, gathered = program.buffer(64), program.buffer(64)

    def exchange(count):
        calls.append(count)
        group.total(rows[:count].mul_(2))
        gathered[:count] = group.gather(rows[:count])[0]

    try:
        program.call(exchange)
        program.compile()
        calls.clear()
        given = rows.normal_().clone()
        program.run(make_batch([Chunk([0] * 7, 0, [0], 0)]))
        assert (torch.equal(gathered[:7], 2 * given[:7]), calls) == (True, [])
    finally:
        del program  # NCCL waits for the graphs that use it.
        gc.collect()
        dist.destroy_process_group()
