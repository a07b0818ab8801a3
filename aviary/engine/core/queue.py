"""The order in which work is served, by generating and embedding engines alike. Pure."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Hashable
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

# Each level of priority counts as arriving this many steps later, so low priority waits but never starves.
STEPS_PER_PRIORITY = 1000
_WAVES_A_BATCH = 4

Item = TypeVar("Item", bound=Hashable)


class _Entry(NamedTuple):
    """An item's place in its tenant's queue. It sorts by arrival step, and then by serial number."""

    arrival: int
    number: int
    tenant: str
    background: bool


class FairQueue(Generic[Item]):
    """Orders work: live before background, tenants in turn, and by arrival within each tenant.

    A large request joins in waves of a quarter of a batch, each a priority behind the one before. So a small
    request does not wait for all of it.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._entries: dict[Item, _Entry] = {}
        # The queues of live work and of background work. In each, the tenant unserved longest comes first.
        self._queues: tuple[dict[str, list[Item]], ...] = ({}, {})
        self._steps = 0
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def has_live_work(self) -> bool:
        """Whether any queued item is not background work."""
        return bool(self._queues[0])

    def add(self, item: Item, tenant: str, priority: int, background: bool, index: int) -> None:
        """Queue an item. A lower `priority` goes first, and `index` is its place among its request's jobs."""
        wave = index // max(self._batch_size // _WAVES_A_BATCH, 1)
        arrival = self._steps + (priority + wave) * STEPS_PER_PRIORITY
        self._insert(item, _Entry(arrival, next(self._numbers), tenant, background))

    def add_beside(self, item: Item, other: Item) -> None:
        """Queue `item` at the place of `other`, which is queued already, as for a beam's child."""
        self._insert(item, self._entries[other]._replace(number=next(self._numbers)))

    def remove(self, item: Item, *, had_turn: bool) -> None:
        """Remove an item. If it was served (`had_turn`), its tenant goes to the back of the round robin."""
        entry = self._entries[item]
        queues = self._queues[entry.background]
        queue = queues[entry.tenant]
        del queue[bisect_left(queue, entry, key=self._entries.__getitem__)], self._entries[item]
        if not queue:
            del queues[entry.tenant]
        elif had_turn:
            queues[entry.tenant] = queues.pop(entry.tenant)

    def next_batch(self) -> list[Item]:
        """Return up to a batch of items in serving order, without removing them. Call it once a step.

        Background work comes last, and tenants take turns. Each call ages the queue, so low priorities never
        starve.
        """
        self._steps += 1
        ranked: list[Item] = []
        for queues in self._queues:
            turns = deque(map(iter, islice(queues.values(), self._batch_size)))
            while len(turns) > 1 and len(ranked) < self._batch_size:
                if (item := next(turn := turns.popleft(), None)) is not None:
                    ranked.append(item)
                    turns.append(turn)
            ranked += islice(turns[0], self._batch_size - len(ranked)) if turns else ()
        return ranked

    def _insert(self, item: Item, entry: _Entry) -> None:
        """Put an item into its tenant's queue, in sorted order."""
        self._entries[item] = entry
        queue = self._queues[entry.background].setdefault(entry.tenant, [])
        insort(queue, item, key=self._entries.__getitem__)
