"""Assigns on-demand adapters to an engine's LoRA slots. A request waits here until its own is loaded."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from aviary.engine.interface import AdapterLoader
from aviary.errors import AviaryError
from aviary.workers.adapter_catalog import AdapterCatalog

Chore = Callable[[], None]

# Once a request has waited this long, a busy slot takes no new requests, so that it drains.
_DRAIN_AFTER_S = 2


class OnDemand(NamedTuple):
    """Where an engine's adapters on demand come from, and how it loads them."""

    catalog: AdapterCatalog
    load: AdapterLoader
    slots: int


class _Waiter(NamedTuple):
    adapter: str
    start: Chore
    fail: Callable[[AviaryError], None]
    since: float


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    adapter: str = ""
    is_loading: bool = False
    tickets: set[str] = field(default_factory=set)  # The requests that are running on this slot.
    loaded_at: float = 0
    used_at: float = 0


class AdapterSlots:
    """An LRU cache of adapters in LoRA slots. Use it on the engine's thread, between steps.

    `post` schedules a callback on that thread.
    """

    def __init__(self, adapters: OnDemand, post: Callable[[Chore], None]) -> None:
        self._slots = list(map(_Slot, range(adapters.slots)))
        self.catalog, self._load, self._post = adapters.catalog, adapters.load, post
        self._waiting: dict[str, _Waiter] = {}  # By ticket, in their order of arrival.
        self._running: dict[str, _Slot] = {}  # By ticket.
        # More threads would slow down the running streams.
        self._loader = ThreadPoolExecutor(1, "adapter-load")

    @property
    def waiting(self) -> int:
        """The number of requests that wait for their adapter's slot."""
        return len(self._waiting)

    def acquire(self, ticket: str, adapter: str, start: Chore, fail: Callable[[AviaryError], None]) -> None:
        """Queue the request `ticket` for a LoRA slot that holds `adapter`, loading that if necessary.

        Call `start` once it is loaded, or `fail` with the error. The adapter then stays loaded until
        `release`.
        """
        self._waiting[ticket] = _Waiter(adapter, start, fail, time.monotonic())
        self._assign()

    def release(self, ticket: str) -> None:
        """End a request's hold on its slot, or its wait for one, and let waiting requests proceed."""
        if slot := self._running.pop(ticket, None):
            slot.tickets.remove(ticket)
            slot.used_at = time.monotonic()
        if slot or self._waiting.pop(ticket, None):
            self._assign()

    def close(self) -> None:
        self._loader.shutdown(wait=False, cancel_futures=True)
        self.catalog.close()

    def _assign(self) -> None:
        """Start the waiting requests whose adapters are loaded, and load the others' into idle slots.

        The least recently used slot is evicted first. If a request has waited too long and none is idle, a
        busy slot takes no new requests, so that it drains.
        """
        now, holders = time.monotonic(), {slot.adapter: slot for slot in self._slots}
        wanted = {waiter.adapter for waiter in self._waiting.values()}
        draining: dict[str, _Slot] = {}  # By the adapter that is to get each.
        for ticket, waiter in list(self._waiting.items()):
            if slot := holders.get(waiter.adapter):
                if not (slot.is_loading or slot in draining.values()):
                    self._start(ticket, slot)
            elif waiter.adapter not in draining:
                is_overdue = now - waiter.since > _DRAIN_AFTER_S
                others = [
                    other for other in self._slots if not (other.is_loading or other in draining.values())
                ]
                idle = [
                    other
                    for other in others
                    if not other.tickets and (is_overdue or other.adapter not in wanted)
                ]
                if idle:
                    slot = min(idle, key=lambda other: (other.adapter in wanted, other.used_at))
                    holders.pop(slot.adapter, None)
                    holders[waiter.adapter] = slot
                    self._begin_loading(slot, waiter.adapter)
                elif is_overdue and others:
                    draining[waiter.adapter] = min(others, key=lambda other: other.loaded_at)

    def _start(self, ticket: str, slot: _Slot) -> None:
        """Mark a waiting request as using a LoRA slot, which prevents its eviction, and start the request."""
        slot.tickets.add(ticket)
        self._running[ticket] = slot
        self._waiting.pop(ticket).start()

    def _begin_loading(self, slot: _Slot, adapter: str) -> None:
        """Claim a slot for an adapter, and read its weights on the loader thread."""
        slot.adapter, slot.is_loading = adapter, True
        loading = self._loader.submit(self.catalog.read, adapter, partial(self._load, slot.number, adapter))
        loading.add_done_callback(lambda _: self._post(partial(self._end_loading, slot, loading)))

    def _end_loading(self, slot: _Slot, loading: Future[Chore]) -> None:
        """Install a loaded adapter in its slot and start its requests, or fail them if the load failed."""
        slot.is_loading = False
        tickets = [ticket for ticket, waiter in self._waiting.items() if waiter.adapter == slot.adapter]
        if isinstance(error := loading.exception(), AviaryError):
            slot.adapter, slot.used_at = "", 0
            for ticket in tickets:
                self._waiting.pop(ticket).fail(error)
        else:
            loading.result()()
            slot.loaded_at = slot.used_at = time.monotonic()
            for ticket in tickets:
                self._start(ticket, slot)
        self._assign()
