from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from aviary.engine.core.scheduler import STEPS_PER_PRIORITY, Scheduler, Sequence
from aviary.kernels.batch import BLOCK_TOKENS

requests = st.fixed_dictionaries(
    {
        "arrives": st.integers(0, 30),
        "family": st.integers(0, 2),  # Prompts of one family share their first tokens.
        "shared": st.integers(0, 50),
        "own": st.integers(1, 20),
        "output": st.integers(1, 25),
        "tenant": st.sampled_from("abc"),
        "priority": st.integers(-1, 1),
        "cancelled_after": st.none() | st.integers(0, 20),
    }
)


class Simulation:
    """Stands in for the KV cache: each slot remembers the scope and the tokens that produced it."""

    def __init__(self, **limits):
        self.scheduler, self.limits, self.slots = Scheduler(**limits), limits, {}

    def step(self):
        grants = self.scheduler.schedule()
        prefill = [g.stop - g.start for g in grants if not (g.sequence.generating and g.stop - g.start == 1)]
        assert sum(prefill) <= self.limits["prefill_tokens"]
        assert len(grants) <= len(self.scheduler.running) <= self.limits["max_sequences"]
        written = Counter(self._slot(g.sequence, at) for g in grants for at in range(g.start, g.stop))
        assert set(written.values()) <= {1}
        for sequence, start, stop in grants:
            self.slots |= {self._slot(sequence, at): self._content(sequence, at) for at in range(start, stop)}
        for sequence in self.scheduler.running:
            assert all(
                self.slots[self._slot(sequence, at)] == self._content(sequence, at)
                for at in range(sequence.computed)
            )
        held = {block for sequence in self.scheduler.running for block in sequence.blocks}
        assert len(held) == self.scheduler.pool.in_use
        assert held <= set(range(self.limits["num_blocks"]))
        caught_up = [sequence for sequence, _, stop in grants if stop == len(sequence.tokens)]
        for sequence in caught_up:
            sequence.tokens.append(len(sequence.tokens) % 7)
            sequence.generating = True
        return caught_up

    @staticmethod
    def _slot(sequence, at):
        return sequence.blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS

    @staticmethod
    def _content(sequence, at):
        return sequence.cache_scope, sequence.tokens[: at + 1]


@settings(max_examples=150)
@given(st.lists(requests, min_size=1, max_size=12), st.integers(6, 24), st.integers(1, 6), st.integers(3, 64))
def test_no_block_leaks_or_is_shared_wrongly_no_quota_is_broken_and_nobody_starves(
    arrivals, num_blocks, max_sequences, prefill_tokens
):
    simulation = Simulation(num_blocks=num_blocks, max_sequences=max_sequences, prefill_tokens=prefill_tokens)
    scheduler, live = simulation.scheduler, {}
    for step in range(2000):
        for number, request in enumerate(arrivals):
            if request["arrives"] == step:
                tokens = [request["family"]] * request["shared"] + [10 + number] * request["own"]
                sequence = Sequence(tokens, request["tenant"], request["tenant"], request["priority"])
                live[sequence] = len(tokens) + request["output"], step + (request["cancelled_after"] or 10**6)
                scheduler.add(sequence)
        simulation.step()
        for sequence, (length, cancelled_at) in list(live.items()):
            if len(sequence.tokens) >= length or step >= cancelled_at:
                scheduler.remove(sequence)
                del live[sequence]
        if step > 30 and not live:
            break
    assert not live
    assert (scheduler.size, scheduler.pool.free) == (0, num_blocks)
    assert len({scheduler.pool.take() for _ in range(num_blocks)}) == num_blocks


def test_requests_that_arrive_together_share_their_prefix():
    simulation = Simulation(num_blocks=100, max_sequences=8, prefill_tokens=256)
    sequences = [Sequence([1] * 64 + [own]) for own in range(8)]
    for sequence in sequences:
        simulation.scheduler.add(sequence)
    assert simulation.step() == sequences
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [64] * 7
    assert simulation.scheduler.pool.in_use == 4 + 8


def test_a_key_is_served_at_once_while_another_floods_the_queue():
    simulation = Simulation(num_blocks=16, max_sequences=4, prefill_tokens=32)
    for number in range(500):
        simulation.scheduler.add(Sequence([number] * 30, "flood", priority=-100))
    for _ in range(10):
        simulation.step()
    simulation.scheduler.add(polite := Sequence([1] * 30, "polite"))
    assert any(polite in simulation.step() for _ in range(2))


def test_priority_goes_first_but_a_low_one_is_served_under_endless_arrivals():
    scheduler = Scheduler(num_blocks=4, max_sequences=1, prefill_tokens=16)
    scheduler.add(patient := Sequence([1], priority=1))
    served = []
    while patient not in served:
        scheduler.add(Sequence([2]))
        served += [grant.sequence for grant in scheduler.schedule()]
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
