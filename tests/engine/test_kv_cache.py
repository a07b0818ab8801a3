"""What windows save, and how much memory the cache may take."""

import random
from dataclasses import replace

import pytest

from aviary.config.schema import ModelConfig
from aviary.engine import kv_budget
from aviary.engine.kv_budget import KVBudget
from aviary.modeling.cache_layout import CacheLayout, CacheSpec
from aviary.modeling.decoder import Decoder
from tests.support.checkpoints import make_tiny
from tests.support.engines import job, make_engine, model_file, reference_greedy, run
from tests.support.families import TOKENS, VARIANTS

CONTEXT = 32_768


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Gemma 3's layers and window, at the least width."""
    shape = {"num_hidden_layers": 6, "sliding_window": 1024, "sliding_window_pattern": 6, "head_dim": 16}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32}
    folder = tmp_path_factory.mktemp("gemma")
    return make_tiny(folder, model_type="gemma3_text", max_position_embeddings=CONTEXT, **shape, **heads)


def test_a_gemma_shape_holds_four_long_sequences_where_one_fitted(gemma, monkeypatch):
    def run_together(engine, jobs):
        """Return the most that were past their prompts at once, and each job's log-probabilities."""
        logprobs, most = [[] for _ in jobs], 0
        for key, each in enumerate(jobs):
            engine.add(key, engine.prepare(each))
        while engine.load().running or engine.load().queued:
            most = max(most, len(deltas := engine.step()))
            for key, delta in deltas:
                logprobs[key] += delta.logprobs
        return most, logprobs

    def long_job(seed):
        prompt = random.Random(seed).choices(range(10, 380), k=CONTEXT - 24)
        return job(prompt, 24, seed=seed, logprobs=20)

    jobs = [replace(long_job(seed), tenant=str(seed)) for seed in range(4)]
    policy = {"max_batch_total_tokens": CONTEXT}  # The memory in which every layer keeps one sequence.
    engine = make_engine(gemma, policy=policy)
    most, logprobs = run_together(engine, jobs)
    assert (most, engine.load().preemptions) == (4, 0)
    [again] = run(engine, jobs[3])
    assert (again.cached_tokens, again.logprobs) == (CONTEXT - 32, logprobs[3])

    monkeypatch.setattr(Decoder, "free_passed_windows", lambda *_: None)
    assert run_together(make_engine(gemma, policy=policy), jobs[:2]) == (1, logprobs[:2])


@pytest.mark.parametrize("scale", [1, 3])
def test_a_window_costs_a_window_so_the_context_is_as_long_as_the_memory_allows(variant, monkeypatch, scale):
    folder, policy = variant("gemma3"), {"max_batch_prefill_tokens": 40}
    block_bytes = make_engine(folder).runner._decoder.block_bytes
    with monkeypatch.context() as patch:
        patch.setattr(
            KVBudget,
            "__init__",
            lambda self, *_: vars(self).update(bytes=30 * scale * block_bytes, _claim=None),
        )
        engine = make_engine(folder, policy=policy)
    # One full layer has all blocks but the six that each of two windowed layers needs.
    context = engine.limits.context
    assert (engine.limits.kv_tokens, context) == (160 * scale, 16 * (30 * scale - 12))
    jobs = [
        job(random.Random(seed).choices(range(300), k=context - 30 * seed - 5), 99, seed=1)
        for seed in range(3)
    ]
    roomy = make_engine(folder, policy={"max_total_tokens": context})
    assert [each.tokens for each in run(engine, *jobs)] == [each.tokens for each in run(roomy, *jobs)]


def test_layers_with_smaller_keys_share_a_part_of_a_block(tmp_path):
    layout = CacheLayout.of([CacheSpec(1024)] * 5 * 10 + [CacheSpec()] * 10, [16] * 50 + [8] * 10)
    starts, parts = layout.pack(range(60), [16] * 50 + [8] * 10)
    assert (sum(parts), starts[50:]) == (128, [0, 8] * 5)
    folder = make_tiny(tmp_path, **VARIANTS["gemma4_shared"] | {"num_kv_shared_layers": 0})
    engine = make_engine(folder, init={"dtype": "float32"})
    assert max(engine.runner._decoder.layout.sharing) == 2
    assert run(engine, job(TOKENS, 8, temperature=0))[0].tokens == reference_greedy(folder, TOKENS, 8)


@pytest.mark.parametrize(("layers", "period"), [(26, 6), (62, 6), (42, 2), (36, 4), (48, 48)])
def test_layers_are_dealt_into_few_groups_of_one_kind_and_about_one_size(layers, period):
    specs = [CacheSpec(1024 if (layer + 1) % period else 0) for layer in range(layers)]
    layout = CacheLayout.of(specs)
    assert [layout.groups[group] for group in layout.layer_groups] == specs
    assert len(layout.groups) <= 8
    places = layout.places(range(layers))
    assert len(set(zip(layout.layer_groups, places, strict=True))) == layers
    assert (max(places) + 1) * len(layout.groups) <= 1.2 * layers


def test_budgets_that_are_made_together_add_up_to_what_the_machine_has(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(kv_budget, "available_memory", lambda: 1600)
    config = ModelConfig.model_validate(model_file(tiny))
    budgets = [KVBudget(config, "cpu") for _ in range(12)]
    assert [budget.bytes for budget in budgets[:3]] == [400, 300, 225]
    assert sum(budget.bytes for budget in budgets) <= 1600
    budgets.clear()
    assert KVBudget(config, "cpu").bytes == 400


def test_a_small_model_starts_when_free_memory_has_fallen_below_the_promises(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    free = iter([8000, 1600, 1600])
    monkeypatch.setattr(kv_budget, "available_memory", lambda: next(free))
    config = ModelConfig.model_validate(model_file(tiny))
    budgets = [KVBudget(config, "cpu", one_context) for one_context in (0, 10, 500)]
    assert [budget.bytes for budget in budgets] == [2000, 10, 16]
