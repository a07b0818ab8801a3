import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.queue import STEPS_PER_PRIORITY
from aviary.engine.core.scheduler import Scheduler
from aviary.engine.core.sequence import Sequence
from aviary.modeling.cache_layout import CacheSpec
from tests.support.simulation import Simulation

requests = st.fixed_dictionaries(
    {
        "arrives": st.integers(0, 30),
        "family": st.integers(0, 2),  # Prompts of one family share their first tokens.
        "shared": st.integers(0, 50),
        "own": st.integers(1, 20),
        "output": st.integers(1, 25),
        "tenant": st.sampled_from("abc"),
        "priority": st.integers(-1, 1),
        "background": st.booleans(),
        "forks_at": st.none() | st.integers(1, 20),
        "cancelled_after": st.none() | st.integers(0, 20),
    }
)


@settings(max_examples=200)
@given(
    arrivals=st.lists(requests, min_size=1, max_size=12),
    columns=st.integers(7, 24),
    max_sequences=st.integers(1, 6),
    prefill_tokens=st.integers(3, 64),
    windows=st.sampled_from([(0,), (0, 20), (0, 5, 33), (16,)]),
    drafts=st.integers(0, 4),
)
def test_no_block_leaks_or_is_shared_wrongly_no_quota_is_broken_and_nobody_starves(
    arrivals, columns, max_sequences, prefill_tokens, windows, drafts
):
    num_blocks = columns * len(windows)
    simulation = Simulation(num_blocks, max_sequences, prefill_tokens, windows)
    scheduler, live, forks = simulation.scheduler, {}, {}
    for step in range(5000):
        for number, request in enumerate(arrivals):
            if request["arrives"] == step:
                tokens = [request["family"]] * request["shared"] + [10 + number] * request["own"]
                owner = request["tenant"], request["tenant"], request["priority"], request["background"]
                scheduler.add(sequence := Sequence(tokens, *owner))
                live[sequence] = len(tokens) + request["output"], step + (request["cancelled_after"] or 10**6)
                forks[sequence] = len(tokens) + (request["forks_at"] or 10**6)
        for sequence in simulation.step(drafts, accepted=step % 5):
            if len(sequence.tokens) >= forks.get(sequence, 10**6):
                del forks[sequence]
                live[simulation.fork(sequence, 99)] = live[sequence]
        for sequence, (length, cancelled_at) in list(live.items()):
            if len(sequence.tokens) >= length or step >= cancelled_at:
                scheduler.remove(sequence)
                del live[sequence]
        if step > 30 and not live:
            break
    assert not live
    assert (scheduler.size, simulation.cache.pool.free) == (0, num_blocks)
    assert len({simulation.cache.pool.take() for _ in range(num_blocks)}) == num_blocks


def test_requests_that_arrive_together_share_their_prefix():
    simulation = Simulation(num_blocks=100, max_sequences=8, prefill_tokens=256)
    sequences = [Sequence([1] * 64 + [own]) for own in range(8)]
    for sequence in sequences:
        simulation.scheduler.add(sequence)
    assert simulation.step() == sequences
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [64] * 7
    assert simulation.cache.pool.in_use == 4 + 8


def test_a_key_is_served_at_once_while_another_floods_the_queue():
    simulation = Simulation(num_blocks=16, max_sequences=4, prefill_tokens=32)
    for number in range(500):
        simulation.scheduler.add(Sequence([number] * 30, "flood", priority=-100))
    for _ in range(10):
        simulation.step()
    simulation.scheduler.add(polite := Sequence([1] * 30, "polite"))
    assert any(polite in simulation.step() for _ in range(2))


def test_priority_goes_first_but_a_low_one_is_served_under_endless_arrivals():
    scheduler = Simulation(num_blocks=4, max_sequences=1, prefill_tokens=16).scheduler
    scheduler.add(patient := Sequence([1], priority=1))
    served = []
    while patient not in served:
        scheduler.add(Sequence([2]))
        served += [sequence for sequence, _, _ in scheduler.schedule()]
        scheduler.remove(served[-1])
        assert len(served) <= STEPS_PER_PRIORITY + 1
    assert len(served) > 1


def test_background_work_takes_only_what_live_requests_leave():
    simulation = Simulation(num_blocks=12, max_sequences=4, prefill_tokens=256)
    scheduler = simulation.scheduler
    for number in range(9):
        scheduler.add(Sequence([number] * 40, "batch", priority=-100, background=True))
    for _ in range(8):
        simulation.step()
    scheduler.add(live := Sequence([20] * 100, "batch"))
    assert simulation.step() == [live]  # It has the step, and as many blocks as it needs, to itself.
    assert live in (caught_up := simulation.step()) and len(caught_up) > 1
    scheduler.remove(live)
    assert sum(stop - start for _, start, stop in scheduler.schedule()) == 32


@pytest.mark.parametrize("owner", ["a", "b", "c"])
def test_nothing_is_preempted_for_a_prompt_that_still_cannot_fit(owner):
    simulation = Simulation(num_blocks=100, max_sequences=16, prefill_tokens=2048)
    running = [Sequence([1] * 900, "a"), *(Sequence([2 + n] * 60, "b") for n in range(5))]
    for sequence in running:
        simulation.scheduler.add(sequence)
    simulation.step()
    simulation.scheduler.add(Sequence([9] * (800 if owner == "a" else 1500), owner))
    for _ in range(30):
        assert set(simulation.step()) == set(running)
    assert simulation.scheduler.preemptions == 0


@pytest.mark.parametrize("owner", ["a", "b"])
def test_a_short_prompt_passes_a_long_one(owner):
    simulation = Simulation(num_blocks=600, max_sequences=16, prefill_tokens=256)
    simulation.scheduler.add(Sequence([1] * 8000, "a"))
    simulation.step()
    simulation.scheduler.add(short := Sequence([2] * 10, owner))
    assert simulation.step() == [short]


def test_two_keys_share_the_prefill_equally():
    scheduler = Simulation(num_blocks=1100, max_sequences=16, prefill_tokens=256).scheduler
    scheduler.add(Sequence([1] * 8000, "a"))
    scheduler.schedule()
    scheduler.add(Sequence([2] * 8000, "b"))
    assert [stop - start for _, start, stop in scheduler.schedule()] == [128, 128]


def test_a_small_request_does_not_wait_for_all_of_a_large_one_of_its_key():
    simulation = Simulation(num_blocks=100, max_sequences=16, prefill_tokens=256)
    for index in range(384):
        simulation.scheduler.add(Sequence([index] * 5), index)
    simulation.step()
    simulation.scheduler.add(small := Sequence([1000] * 5))
    assert small in simulation.step()


def test_a_prompt_takes_smaller_steps_while_a_stream_waits_for_them():
    scheduler = Scheduler(
        KVCacheManager(100, (CacheSpec(0),)), max_sequences=4, prefill_tokens=256, shared_prefill_tokens=64
    )

    def step():
        scheduled = scheduler.schedule()
        for sequence, _, stop in scheduled:
            if stop == len(sequence.tokens):
                sequence.tokens.append(1)
                sequence.generating = True
        return sorted(stop - start for _, start, stop in scheduled)

    scheduler.add(stream := Sequence([2] * 300, "a", "a", 0, False))
    assert [step(), step()] == [[256], [44]]
    scheduler.add(Sequence([3] * 500, "a", "a", 0, False))
    assert [step(), step()] == [[1, 64], [1, 64]]
    scheduler.remove(stream)
    assert step() == [256]
