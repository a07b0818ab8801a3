"""The scheduler and the KV cache manager, over a cache whose slots remember what was written to them."""

from collections import Counter

from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.scheduler import Scheduler
from aviary.kernels.batch import BLOCK_TOKENS
from aviary.modeling.cache_layout import CacheSpec


class Simulation:
    """Like a rank, it learns the block tables from the changes alone. Each step checks every promise."""

    def __init__(self, num_blocks, max_sequences, prefill_tokens, windows=(0,), state_slots=0):
        self.cache = KVCacheManager(num_blocks, tuple(map(CacheSpec, windows)), state_slots=state_slots)
        self.scheduler = Scheduler(self.cache, max_sequences=max_sequences, prefill_tokens=prefill_tokens)
        self._max_sequences, self._prefill_tokens = max_sequences, prefill_tokens
        self._tables, self._slots, self._states = {}, {}, {}

    def step(self, drafts=0, accepted=0):
        """Return the sequences that got a token. Each is offered `drafts`, of which the first are right."""
        scheduled = self.scheduler.schedule()
        prefill = [stop - start for each, start, stop in scheduled if not each.generating or stop - start > 1]
        assert sum(prefill) <= self._prefill_tokens
        assert len(scheduled) <= len(self.scheduler.running) <= self._max_sequences
        caught_up = [sequence for sequence, _, stop in scheduled if stop == len(sequence.tokens)]
        room = {each: self.cache.allocate_for_drafts(each, drafts) for each in caught_up if each.generating}
        self._apply(self.cache.take_changes())
        runs = []
        for sequence, start, stop in scheduled:
            drafted = range(stop, stop + room.get(sequence, 0))
            tokens = sequence.tokens + [at % 7 if at < stop + accepted else -1 for at in drafted]
            runs.append((sequence, tokens, start, drafted.stop))
        self._compute(runs)
        if self.cache.states:
            self._recur(runs)
        for sequence in caught_up:
            kept = min(accepted, room.get(sequence, 0))
            sequence.tokens += [at % 7 for at in range(sequence.computed, sequence.computed + kept + 1)]
            sequence.computed += kept
            sequence.generating = True
        self._check_blocks()
        return caught_up

    @property
    def written_states(self):
        """How many of the slots for states have ever been written."""
        return len(self._states)

    def fork(self, parent, token):
        """As a beam does, with another last token."""
        child = parent.fork()
        child.tokens[-1] = token
        self.scheduler.fork(parent, child, beside=parent)
        return child

    def _apply(self, changes):
        for sequence, group, first, blocks in changes.tables:
            self._tables.setdefault(sequence, {}).update(
                {(group, at): b for at, b in enumerate(blocks, first)}
            )
        for target, source in changes.copies.items():
            self._slots |= {(target, at): self._slots.get((source, at)) for at in range(BLOCK_TOKENS)}
        for sequence in changes.released:
            del self._tables[sequence]
        assert self._tables.keys() == {sequence.id for sequence in self.scheduler.running}

    def _compute(self, runs):
        def cells(sequence, tokens, group, first, stop):
            for at in range(first, stop):
                slot = self._tables[sequence.id][group, at // BLOCK_TOKENS], at % BLOCK_TOKENS
                yield slot, (group, sequence.cache_scope, tokens[: at + 1])

        groups = list(enumerate(self.cache.groups))
        written = [
            cell for *run, start, stop in runs for g, _ in groups for cell in cells(*run, g, start, stop)
        ]
        assert set(Counter(slot for slot, _ in written).values()) <= {1}
        self._slots.update(written)
        for sequence, tokens, start, stop in runs:
            for group, spec in groups:
                first = max(start + 1 - spec.window, 0) if spec.window else 0
                for slot, content in cells(sequence, tokens, group, first, stop):
                    assert self._slots[slot] == content

    def _recur(self, runs):
        """Sequences run side by side, so none may write what another reads."""
        sources, targets = self.cache.states.place(
            (each, start, stop - start) for each, _, start, stop in runs
        ).tolist()
        written, row = [slot for slot in targets if slot >= 0], 0
        assert len(written) == len(set(written))
        for _, tokens, start, stop in runs:
            own = targets[row : row + stop - start]
            assert self._states.get(sources[row], []) == tokens[:start]
            assert sources[row] not in written or (sources[row] in own and sources.count(sources[row]) == 1)
            self._states |= {slot: tokens[:at] for at, slot in enumerate(own, start + 1) if slot >= 0}
            row += stop - start

    def _check_blocks(self):
        held = {
            block
            for sequence in self.scheduler.running
            for table, passed in zip(sequence.tables, sequence.passed, strict=True)
            for block in table[passed:]
        }
        assert len(held) == self.cache.pool.in_use
        assert held <= set(range(self.cache.pool.size))
