"""Models on demand share one machine's memory. The idle one that was used longest ago gives way."""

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

_USUAL_SHARE = 0.8
_FIRST_REQUEST_S = 1  # The requests that woke a model have so long to reach it.
_POLL_S, _TIDY_S = 0.02, 2


class _Lease:
    client: EngineClient

    def __init__(self, pool: "Pool", version: ModelVersion) -> None:
        self._pool, self.config = pool, version.config
        needs = total(worker_bundles(version.config, version.footprint))
        self.least_bytes, self.gpus = needs["memory"], needs.get("GPU", 0)

    @property
    def bytes(self) -> float:
        """Its KV cache grows as it is used."""
        held = 0
        with suppress(psutil.Error):
            sizes = [psutil.Process(worker.pid).memory_info() for worker in self.client.workers]
            held = sum(size.rss for size in sizes)
        return max(self.least_bytes, held)

    @property
    def is_idle(self) -> bool:
        client = self.client
        has_had_turn = (
            client.last_used > client.ready_since or time.monotonic() - client.ready_since > _FIRST_REQUEST_S
        )
        return client.state == "ready" and not client.is_busy and has_had_turn

    async def acquire(self, on_wait: Callable[[str], None]) -> None:
        await self._pool.admit(self, on_wait)

    def release(self) -> None:
        self._pool.awake.discard(self)


class Pool:
    """Use it from one event loop."""

    def __init__(self) -> None:
        self.awake: set[_Lease] = set()
        self._bytes = available_memory() * _USUAL_SHARE
        self._line, self._warmth = asyncio.Lock(), ExitStack()
        self._tidying: asyncio.Task[None] | None = None

    def limit(self, gigabytes: float | None) -> None:
        self._bytes = gigabytes * 1e9 if gigabytes else self._bytes

    def new_client(self, version: ModelVersion, **options: Any) -> EngineClient:
        lease = _Lease(self, version)
        lease.client = EngineClient(version, ProcessLauncher, lease=lease, **options)
        self.warm_up()
        return lease.client

    def warm_up(self) -> None:
        if not self._tidying:
            self._tidying = asyncio.create_task(self._keep_tidy())

    def close(self) -> None:
        if self._tidying:
            self._tidying.cancel()
        self._warmth.close()

    async def admit(self, lease: _Lease, on_wait: Callable[[str], None]) -> None:
        """Models get room in the order that they asked. A busy one never gives way."""
        if lease in self.awake:
            return
        if lease.least_bytes > self._bytes:
            raise SetupError(
                f"It needs {format_bytes(lease.least_bytes)}, and models on demand may hold "
                f"{format_bytes(self._bytes)}. Raise --on-demand-gb, or set model_init_kwargs.quantize."
            )
        gpus = len(await asyncio.to_thread(visible_gpus)) if lease.gpus else None
        waiting = asyncio.get_running_loop().call_later(
            1, on_wait, "waiting for another model to become idle"
        )
        try:
            async with self._line:
                while not self._fits([*self.awake, lease], gpus):
                    self._make_room([lease], gpus)
                    await asyncio.sleep(_POLL_S)
                self.awake.add(lease)
        finally:
            waiting.cancel()

    def _fits(self, leases: Iterable[_Lease], gpus: int | None = None) -> bool:
        needs = [(lease.bytes, lease.gpus) for lease in leases]
        has_gpus = gpus is None or round(sum(share for _, share in needs), 6) <= gpus
        return has_gpus and sum(size for size, _ in needs) <= self._bytes

    def _make_room(self, newcomers: list[_Lease], gpus: int | None = None) -> None:
        """Park idle models, if that lets the newcomers in. With none, park them until the rest fit."""
        staying = {lease for lease in self.awake if lease.client.state != "parked"}
        idle = sorted((lease for lease in staying if lease.is_idle), key=lambda lease: lease.client.last_used)
        chosen = choose_evictions(
            idle, lambda gone: self._fits([*staying.difference(gone), *newcomers], gpus)
        )
        if chosen is None:
            chosen = [] if newcomers else idle
        for lease in chosen:
            lease.client.park("another model needed the room")

    async def _keep_tidy(self) -> None:
        was_awake: set[_Lease] = set()
        self._warmth.enter_context(shared_forker(await asyncio.to_thread(environment_of, {})))
        await asyncio.to_thread(import_input_processor, owns_process=True)
        while True:
            await asyncio.sleep(_TIDY_S)
            self._make_room([])
            for lease in self.awake:
                client, most_s = lease.client, lease.config.autoscaling.idle_delay_s
                delay_s = most_s if client.keep_alive_s is None else min(client.keep_alive_s, most_s)
                idle_s = time.monotonic() - max(client.last_used, client.ready_since)
                if lease.is_idle and idle_s > delay_s:
                    client.park("it was idle")
            if was_awake - self.awake:
                release_freed_memory()  # Their tokenizers.
            was_awake = set(self.awake)
