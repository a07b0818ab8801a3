"""The cache keeps the conversations that are about to come back."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.bench.traces import read_traces
from aviary.config.schema import ModelConfig
from aviary.engine.core.scheduler import MAX_HELD_S
from aviary.engine.core.sequence import Sequence
from aviary.engine.inputs.processor import InputProcessor
from aviary.engine.limits import resolve_limits
from aviary.engine.request import Conversation, Request, Tools
from tests.support.engines import job, make_engine, model_file, run
from tests.support.paths import DATA
from tests.support.replay import fewest_recomputed, replay, working_set
from tests.support.script import TEMPLATE
from tests.support.simulation import Simulation

TRACES = DATA / "agent-traces/claude-code"
CALL = 6  # The tiny model's <tool_call>.


def take_turn(simulation, tokens, *, calls):
    """Run a prompt to its first token, and return how much of it was cached."""
    simulation.scheduler.add(sequence := Sequence(list(tokens)))
    while sequence not in simulation.step():
        pass
    if calls:
        simulation.cache.expect_next_turn(sequence, len(tokens))
    simulation.scheduler.remove(sequence)
    return sequence.cached_tokens


@pytest.mark.parametrize(("opener", "cached"), [("<tool_call>\n", 96), ("<other>", 48), (None, 48)])
def test_a_turn_that_ended_in_a_call_outlasts_a_later_one_that_did_not(tiny, opener, cached):
    engine = make_engine(tiny, policy={"max_total_tokens": 128, "max_batch_total_tokens": 256})
    calling = job([11] * 100, 5, logit_bias={CALL: 100}, stop_token_ids=(CALL,))
    run(engine, replace(calling, call_opener=opener))
    for other in (12, 13):
        run(engine, job([other] * 100, 1))
    assert engine.load().kv_tokens_in_use == 0
    assert run(engine, job([11] * 110, 1))[0].cached_tokens == cached


def test_a_job_knows_its_formats_opener_only_if_it_has_tools(tiny):
    config = ModelConfig.model_validate(model_file(tiny, generation={"chat_template": TEMPLATE}))
    processor, tools = (
        InputProcessor(config, tiny),
        Tools(functions=({"name": "a"},), mode="auto", allowed=("a",), parallel=True),
    )
    chats = [
        Conversation(messages=({"role": "user", "content": "Hi"},), tools=each) for each in (tools, None)
    ]
    prepared = [processor.prepare(Request(prompts=(chat,)), resolve_limits(config, 2048)) for chat in chats]
    assert [each.jobs[0].call_opener for each in prepared] == ["<tool_call>", None]


@pytest.mark.parametrize(("pause_s", "survivor"), [(10, 1), (1000, 2)])
def test_a_call_that_is_long_overdue_gives_way(pause_s, survivor):
    simulation = Simulation(num_blocks=10, max_sequences=4, prefill_tokens=256)
    take_turn(simulation, [1] * 65, calls=True)
    simulation.scheduler.set_time(pause_s)
    for token in (2, 3):
        take_turn(simulation, [token] * 65, calls=False)
    assert take_turn(simulation, [survivor] * 65, calls=False) == 64


@pytest.mark.parametrize(("tenant", "wait_s"), [("", MAX_HELD_S), ("another", 0)])
def test_a_large_new_prompt_waits_a_bounded_time_and_only_behind_its_own_keys_work(tenant, wait_s):
    simulation = Simulation(num_blocks=40, max_sequences=4, prefill_tokens=1024)
    take_turn(simulation, [1] * 400, calls=True)
    simulation.scheduler.add(Sequence([2]))
    simulation.scheduler.add(large := Sequence([3] * 400, tenant))
    for now in range(0, 200, 10):
        simulation.scheduler.set_time(now)
        if large in simulation.step():
            break
    assert now == wait_s


@settings(max_examples=60)
@given(
    turns=st.lists(
        st.tuples(st.integers(0, 3), st.integers(1, 90), st.booleans(), st.integers(0, 300)), max_size=25
    ),
    windows=st.sampled_from([(0,), (0, 20)]),
)
def test_pins_leak_no_block_and_starve_nobody(turns, windows):
    blocks = 12 * len(windows)
    simulation, live, now = Simulation(blocks, 3, 64, windows), {}, 0
    scheduler = simulation.scheduler
    for step in range(1000):
        if step < len(turns):
            family, length, calls, pause_s = turns[step]
            scheduler.set_time(now := now + pause_s)
            scheduler.add(sequence := Sequence([family] * length))
            live[sequence] = length, calls
            if pause_s % 7 == 0:  # It is cancelled in the queue.
                scheduler.remove(sequence)
                del live[sequence]
        for sequence in simulation.step():
            length, calls = live[sequence]
            if len(sequence.tokens) > length + 2:
                if calls:
                    simulation.cache.expect_next_turn(sequence, length)
                scheduler.remove(sequence)
                del live[sequence]
        if step >= len(turns) and not live:
            break
    assert not live
    assert len({simulation.cache.pool.take() for _ in range(blocks)}) == blocks


@pytest.mark.skipif(not TRACES.exists(), reason="needs agent-traces in TEST_DATA")
def test_recorded_agents_recompute_half_way_to_the_optimum_and_none_starves():
    conversations, scale = read_traces([TRACES]), 64
    whole = working_set(replay(conversations, 10**9, knows_calls=False, scale=scale).order, scale)
    for room in (whole // 2, whole // 4):
        by_age, ours = (replay(conversations, room, knows_calls=on, scale=scale) for on in (False, True))
        least = fewest_recomputed(by_age.order, room, scale)
        assert ours.recomputed <= (by_age.recomputed + least) / 2
        assert len(ours.waits_s) == sum(map(len, conversations))
        assert max(ours.waits_s) <= max(by_age.waits_s) + MAX_HELD_S
