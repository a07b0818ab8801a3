"""Blocks and states that leave the cache and come back: from host memory, the disk, and a prefill engine."""

import random
import stat
from dataclasses import replace

import pytest

from aviary.engine.tiers.disk import tier_root
from tests.support.engines import job, make_engine, run

FAMILIES = ["llama-tied", "gemma3", "qwen3_5", "deepseek_v3"]  # All keys, windows, states and latents.
PROMPTS = [random.Random(seed).choices(range(10, 300), k=300) for seed in range(40)]
SMALL = {"max_batch_total_tokens": 400, "max_total_tokens": 400}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AVIARY_CACHE", str(tmp_path))


def tiered(folder, policy=SMALL, **tiers):
    return make_engine(folder, policy=policy, scheduler={"cache_tiers": tiers})


def answer(engine, prompt=PROMPTS[0], **changes):
    [whole] = run(engine, replace(job(prompt, 12, seed=1, logprobs=1), **changes))
    if (store := engine.mover.store) and store.disk:
        store.disk.wait()
    return whole


def files():
    return sorted(tier_root().glob("*/*"))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("tiers", [{"host_gb": 1}, {"disk_gb": 1}], ids=str)
def test_an_evicted_prompt_comes_back_with_the_same_logits(variant, name, tiers):
    engine = make_engine(
        variant(name), policy=SMALL, scheduler={"cache_tiers": tiers}, deployment={"max_ongoing_requests": 2}
    )
    first = answer(engine)
    for prompt in PROMPTS[1:]:
        answer(engine, prompt)
    again = answer(engine)
    assert (first.cached_tokens, again.cached_tokens, again.logprobs) == (0, 288, first.logprobs)
    assert engine.load().restored_blocks > 0 == engine.load().kv_tokens_in_use


@pytest.mark.parametrize("name", FAMILIES)
def test_a_crowd_with_tiers_answers_as_one_without(variant, name):
    rng = random.Random(0)
    jobs = [job(rng.choice(PROMPTS[:6])[: rng.randrange(20, 300)], 20, seed=seed) for seed in range(40)]
    jobs += [job(PROMPTS[0][:100], 9, beam_width=3)]
    engine, expected = (
        tiered(variant(name), host_gb=0.0005, disk_gb=1),
        run(make_engine(variant(name)), *jobs),
    )
    assert [each.tokens for each in run(engine, *jobs)] == [each.tokens for each in expected]
    assert engine.load().restored_blocks


def test_the_disk_outlasts_a_restart_and_is_private_to_its_owner_its_key_and_its_weights(tiny, other_tiny):
    first = answer(tiered(tiny, disk_gb=1), cache_scope="a")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tier_root(), files()[0].parent)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {0o600}
    assert answer(tiered(tiny, disk_gb=1), cache_scope="b").cached_tokens == 0
    assert answer(tiered(other_tiny, disk_gb=1), cache_scope="a").cached_tokens == 0
    again = answer(tiered(tiny, disk_gb=1), cache_scope="a")
    assert (again.cached_tokens, again.logprobs) == (288, first.logprobs)


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "swapped"])
def test_a_damaged_file_is_a_miss(tiny, damage):
    first = answer(tiered(tiny, disk_gb=1))
    contents = [path.read_bytes() for path in files()]
    for path, own, other in zip(files()[::4], contents[::4], contents[1::4], strict=False):
        flipped = own[:999] + bytes([own[999] ^ 1]) + own[1000:]
        path.write_bytes({"flipped": flipped, "cut": own[:-1], "empty": b"", "swapped": other}[damage])
    again = answer(tiered(tiny, disk_gb=1))
    assert again.cached_tokens < 288 and again.logprobs == first.logprobs


def test_each_tier_keeps_to_its_size(tiny):
    engine = tiered(tiny, host_gb=0.0003, disk_gb=0.0006)
    for prompt in PROMPTS[:8]:
        answer(engine, prompt)
        assert 0 < sum(path.stat().st_size for path in files()) <= 600_000
    assert 200_000 < sum(map(len, engine.mover.store._host.values())) <= 300_000
    assert answer(engine).cached_tokens == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prefill_engine_sends_what_the_decoder_lacks_as_it_goes(variant, name):
    prefill, decoder = (
        make_engine(variant(name), policy={"max_batch_prefill_tokens": 50}),
        make_engine(variant(name)),
    )
    assert (
        prefill.kv_identity
        == decoder.kv_identity
        != make_engine(variant(name), init={"quantize": "int8"}).kv_identity
    )
    for length in (97, 300):
        cached = decoder.count_cached(job(PROMPTS[0][:length]))
        run(prefill, replace(job(PROMPTS[0][: (length - 1) // 16 * 16], 0), exports_from=cached))
        exports = prefill.take_exports()
        assert len(exports) > 1
        for _, moved in exports:
            decoder.mover.receive(moved)
    whole = answer(decoder)
    assert (cached, whole.cached_tokens, whole.logprobs) == (
        6,
        288,
        answer(make_engine(variant(name))).logprobs,
    )
