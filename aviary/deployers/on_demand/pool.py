"""Shares one machine's memory among on-demand models, evicting the least recently used idle one."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from aviary.cluster.capacity import visible_gpus
from aviary.cluster.placement import total, worker_bundles
from aviary.cluster.version import ModelVersion
from aviary.errors import SetupError
from aviary.machine import available_memory, format_bytes, release_freed_memory
from aviary.service.models.eviction import choose_evictions
from aviary.workers.client import EngineClient
from aviary.workers.launchers.processes import ProcessLauncher, environment_of, shared_forker
from aviary.workers.tokenizing import import_input_processor

_DEFAULT_MEMORY_SHARE = 0.8
_FIRST_REQUEST_S = 1  # Time for the requests that woke a model to reach it.
_POLL_S, _PARK_CHECK_S = 0.02, 2


class _Lease:
    """One on-demand model's claim on the pool's memory and GPUs."""

    client: EngineClient

    def __init__(self, pool: "Pool", version: ModelVersion) -> None:
        self._pool, self.config = pool, version.config
        needs = total(worker_bundles(version.config, version.footprint))
        self.min_bytes, self.gpus = needs["memory"], needs.get("GPU", 0)

    @property
    def bytes(self) -> float:
        """The model's memory now: its workers' RSS, which grows with the KV cache, or its minimum."""
        held = 0
        with suppress(psutil.Error):
            sizes = [psutil.Process(worker.pid).memory_info() for worker in self.client.workers]
            held = sum(size.rss for size in sizes)
        return max(self.min_bytes, held)

    @property
    def is_idle(self) -> bool:
        """Whether the model may be evicted: it is ready, has no requests, and has had time to get some."""
        client = self.client
        has_had_turn = (
            client.last_used > client.ready_since or time.monotonic() - client.ready_since > _FIRST_REQUEST_S
        )
        return client.state == "ready" and not client.is_busy and has_had_turn

    async def acquire(self, on_wait: Callable[[str], None]) -> None:
        """Wait until the on-demand pool has room for this model, evicting idle ones.

        After a second of waiting, `on_wait` is called with the reason.
        """
        await self._pool.admit(self, on_wait)

    def release(self) -> None:
        """Give the model's memory and GPUs back to the pool."""
        self._pool.awake.discard(self)


class Pool:
    """The memory budget that on-demand models share. Use it from one event loop."""

    def __init__(self) -> None:
        self.awake: set[_Lease] = set()
        self._bytes = available_memory() * _DEFAULT_MEMORY_SHARE
        self._admission_lock, self._warmth = asyncio.Lock(), ExitStack()
        self._parking_task: asyncio.Task[None] | None = None

    def limit(self, gigabytes: float | None) -> None:
        """Set the pool's memory budget in GB. None keeps the present one."""
        self._bytes = gigabytes * 1e9 if gigabytes else self._bytes

    def new_client(self, version: ModelVersion, **options: Any) -> EngineClient:
        """Create an engine client whose workers start at its first request, within this pool's memory."""
        lease = _Lease(self, version)
        lease.client = EngineClient(version, ProcessLauncher, lease=lease, **options)
        self.warm_up()
        return lease.client

    def warm_up(self) -> None:
        """Start, once, the background task that preloads workers' imports and unloads idle models."""
        if not self._parking_task:
            self._parking_task = asyncio.create_task(self._park_idle_loop())

    def close(self) -> None:
        if self._parking_task:
            self._parking_task.cancel()
        self._warmth.close()

    async def admit(self, lease: _Lease, on_wait: Callable[[str], None]) -> None:
        """Wait until a model fits the pool's memory and GPUs, unloading idle ones, and then count it as in.

        Models are admitted in order of arrival, and busy ones are never evicted. After a second, `on_wait`
        gets the reason for the wait. Raise SetupError if the model is larger than the whole pool.
        """
        if lease in self.awake:
            return
        if lease.min_bytes > self._bytes:
            raise SetupError(
                f"It needs {format_bytes(lease.min_bytes)}, and models on demand may hold "
                f"{format_bytes(self._bytes)}. Raise --on-demand-gb, or set model_init_kwargs.quantize."
            )
        gpus = len(await asyncio.to_thread(visible_gpus)) if lease.gpus else None
        waiting = asyncio.get_running_loop().call_later(
            1, on_wait, "waiting for another model to become idle"
        )
        try:
            async with self._admission_lock:
                while not self._fits([*self.awake, lease], gpus):
                    self._make_room([lease], gpus)
                    await asyncio.sleep(_POLL_S)
                self.awake.add(lease)
        finally:
            waiting.cancel()

    def _fits(self, leases: Iterable[_Lease], gpus: int | None = None) -> bool:
        """Return whether these models together fit the pool's memory, and `gpus` GPUs if that is given."""
        needs = [(lease.bytes, lease.gpus) for lease in leases]
        has_gpus = gpus is None or round(sum(share for _, share in needs), 6) <= gpus
        return has_gpus and sum(size for size, _ in needs) <= self._bytes

    def _make_room(self, newcomers: list[_Lease], gpus: int | None = None) -> None:
        """Unload the least recently used idle models until `newcomers` fit, or none if that is not enough.

        With no newcomers, unload idle models until the pool is within its budget, or none is left. `gpus` is
        the number of GPUs to fit into, if they matter.
        """
        staying = {lease for lease in self.awake if lease.client.state != "parked"}
        idle = sorted((lease for lease in staying if lease.is_idle), key=lambda lease: lease.client.last_used)
        chosen = choose_evictions(
            idle, lambda gone: self._fits([*staying.difference(gone), *newcomers], gpus)
        )
        if chosen is None:
            chosen = [] if newcomers else idle
        for lease in chosen:
            lease.client.park("another model needed the room")

    async def _park_idle_loop(self) -> None:
        """Preload workers' imports, then keep unloading idle models that time out or exceed the budget."""
        was_awake: set[_Lease] = set()
        self._warmth.enter_context(shared_forker(await asyncio.to_thread(environment_of, {})))
        await asyncio.to_thread(import_input_processor, owns_process=True)
        while True:
            await asyncio.sleep(_PARK_CHECK_S)
            self._make_room([])
            for lease in self.awake:
                client, max_s = lease.client, lease.config.autoscaling.idle_delay_s
                delay_s = max_s if client.keep_alive_s is None else min(client.keep_alive_s, max_s)
                idle_s = time.monotonic() - max(client.last_used, client.ready_since)
                if lease.is_idle and idle_s > delay_s:
                    client.park("it was idle")
            if was_awake - self.awake:
                release_freed_memory()  # The parked models' tokenizers have been freed.
            was_awake = set(self.awake)
