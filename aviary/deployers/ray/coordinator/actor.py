"""The one actor that manages the service. Requests do not pass through it, and outlive its restart."""

import asyncio
import json
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from aviary.cluster import ray_private
from aviary.cluster.version import ModelVersion
from aviary.config.service import ApiKey, ServiceConfig
from aviary.deployers.ray.coordinator import apps, saved
from aviary.deployers.ray.coordinator.declarations import Declarations
from aviary.deployers.ray.coordinator.periodic import repeat
from aviary.deployers.ray.coordinator.registry import Registry
from aviary.deployers.ray.coordinator.rollout import Rollouts
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import Owner
from aviary.deployers.ray.uplink import REPORT_PERIOD_S, find_coordinator
from aviary.errors import AviaryError, SetupError
from aviary.service.held_answers import HeldAnswers
from aviary.service.metrics import Series
from aviary.service.rate_limits import RateLimiter
from aviary.workers.channel import Address, listen

_FOLLOW_PERIOD_S, _LONG_POLL_S = 2, 20

Result = TypeVar("Result")


async def _or_error(work: Awaitable[Result]) -> Result | AviaryError:
    """Ray would wrap a raised error in a traceback."""
    try:
        return await work
    except AviaryError as error:
        return error


class Coordinator:
    async def __init__(self, url: str, trace_folder: Path | None) -> None:  # type: ignore[misc]
        self._url, self._trace_folder = url, trace_folder
        self._limiter, self._memory = RateLimiter(), HeldAnswers()
        self._registry = Registry()
        self._saving: asyncio.Handle | None = None
        self._rollouts = Rollouts(self._registry, self._save)
        self._declarations = Declarations(self._registry, self._rollouts, self._save)
        self._server, self._address = await listen(ray.util.get_node_ip_address(), self._registry.attend)
        watches = self._registry.watch(), repeat(_FOLLOW_PERIOD_S, self._follow_applications)
        self._tasks = [asyncio.create_task(watch) for watch in watches]
        content = ray_private.load_from_cluster(saved.KEY) or ray_private.load_from_cluster(saved.OLDER_KEY)
        if content and ray.get_runtime_context().was_current_actor_reconstructed:
            self._registry.models, self._registry.apps, self._registry.declared = saved.load_models(content)
            self._registry.publishing = False
            self._tasks.append(asyncio.create_task(self._recover()))
        else:
            ray_private.save_in_cluster(saved.STATE_KEY, None)
            self._save()

    async def address(self) -> Address:
        return self._address

    async def open_state(
        self, location: str, keeps_models: bool, pool_gb: float | None
    ) -> AviaryError | None:
        """A router calls this before it takes a request, since the state may hold keys."""
        error = await _or_error(self._registry.administration.open(location, keeps_models=keeps_models))
        self._rollouts.pool.gigabytes = self._rollouts.pool.gigabytes or pool_gb
        if not error and not ray_private.load_from_cluster(saved.STATE_KEY):
            ray_private.save_in_cluster(
                saved.STATE_KEY, json.dumps([location, keeps_models, pool_gb]).encode()
            )
        return error

    async def administer(self, command: str, *arguments: Any) -> Any:
        if command == "usage":
            await self._registry.hear_routers()
        result = await _or_error(self._registry.administration.obey(command, *arguments))
        await self._registry.announce()
        return result

    async def start_routers(
        self, service: ServiceConfig, listener: SharedListener | None
    ) -> AviaryError | None:
        return await _or_error(self._rollouts.start_routers(service, listener))

    async def begin(self, versions: list[ModelVersion]) -> AviaryError | None:
        """Start a service's first models."""
        traced = (replace(version, trace_folder=self._trace_folder) for version in versions)
        outcome = await _or_error(
            asyncio.gather(*(self._rollouts.apply(each, force=False) for each in traced))
        )
        return outcome if isinstance(outcome, AviaryError) else None

    async def apply(self, version: ModelVersion, force: bool) -> str | AviaryError:
        outcome = await _or_error(
            self._rollouts.apply(replace(version, trace_folder=self._trace_folder), force=force)
        )
        if isinstance(outcome, str):
            await self._registry.administration.note_model(version.config.model_id, version.config)
        return outcome

    async def enter(self, owner: Owner, build: str, has_keys: bool) -> list[ModelVersion] | None:
        await asyncio.to_thread(ray_private.end_with_serve, find_coordinator())
        return self._declarations.enter(owner, build, has_keys=has_keys)

    async def declare(
        self, owner: Owner, build: str, versions: list[ModelVersion], has_keys: bool
    ) -> AviaryError | None:
        if not (
            error := await _or_error(self._declarations.declare(owner, build, versions, has_keys=has_keys))
        ):
            for version in versions:
                await self._registry.administration.note_model(version.config.model_id, version.config)
        return error

    async def defer_start(self, owner: Owner, cause: str) -> bool:
        return self._declarations.defer_start(owner, cause)

    async def wake(self, app: str) -> SetupError | None:
        version = self._registry.apps.get(app)
        return await self._rollouts.pool.wake(app, version) if version else None

    async def remove(self, model: str) -> AviaryError | None:
        if not (error := await _or_error(self._rollouts.remove(model))):
            await self._registry.administration.note_model(model, None)
        return error

    async def versions(self) -> list[ModelVersion]:
        """Without their credentials."""
        entries = self._registry.models.values()
        return [
            ModelVersion(config=entry.version.config, footprint=entry.version.footprint) for entry in entries
        ]

    async def status(self) -> dict[str, Any]:
        return {
            "url": self._url,
            "routers": len(self._registry.routers()),
            "models": self._registry.describe(),
            "delays": {owner.app: cause for owner, cause in self._declarations.delays.items()},
        }

    async def totals(self) -> dict[Series, float]:
        return await self._registry.totals()

    async def await_events(self, seen: int) -> int:
        await self._registry.until(lambda: self._registry.events != seen, _LONG_POLL_S)
        return self._registry.events

    async def take_lines(self) -> list[str]:
        lines = self._registry.lines
        return [lines.popleft() for _ in range(len(lines))]

    async def admit(self, key: ApiKey) -> dict[str, str] | AviaryError:
        try:
            self._registry.administration.check_budget(key)
            return self._limiter.admit(key, time.monotonic())
        except AviaryError as error:
            return error

    async def charge(self, key: ApiKey, tokens: int) -> None:
        self._limiter.charge(key, tokens, time.monotonic())

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        self._memory.put(owner, name, content, time.monotonic())

    async def recall(self, owner: str, name: str) -> bytes | None:
        return self._memory.get(owner, name, time.monotonic())

    async def drain(self, timeout_s: float | None) -> None:
        """Refuse new requests, and wait for the others."""
        self._registry.closing = True
        await self._registry.announce()
        await asyncio.gather(*(self._rollouts.drain(app, timeout_s) for app in list(self._registry.apps)))
        await self._registry.hear_routers()
        await self._registry.administration.save_usage()

    async def delete_apps(self) -> None:
        await self._rollouts.delete_all()
        for key in (saved.KEY, saved.OLDER_KEY, saved.STATE_KEY):
            ray_private.save_in_cluster(key, None)

    def _save(self) -> None:
        """Changes that come together, such as a hundred new models, are saved once."""
        self._saving = self._saving or asyncio.get_running_loop().call_soon(self._save_now)

    def _save_now(self) -> None:
        registry, self._saving = self._registry, None
        state = registry.models, registry.apps, registry.declared
        ray_private.save_in_cluster(saved.KEY, saved.dump_models(state))

    async def _follow_applications(self) -> None:
        """Take away the models of a deleted Serve app, and after the last one, everything."""
        registry = self._registry
        if registry.closing or not (owners := registry.declared.keys() - {apps.OWN_ROUTERS}):
            return
        with suppress(RayError, RayServeException):  # Serve's controller may be restarting.
            await asyncio.to_thread(ray_private.end_with_serve, find_coordinator())
            if pool := self._rollouts.pool.actor:
                await asyncio.to_thread(ray_private.end_with_serve, pool)
            for owner in await asyncio.to_thread(apps.deleted, owners):
                await self._declarations.withdraw(owner)
            if not registry.declared:
                await self.delete_apps()
                ray.kill(find_coordinator())

    async def _recover(self) -> None:
        """Undo or finish what an earlier coordinator was in the middle of."""
        registry = self._registry
        strays = {*await asyncio.to_thread(apps.own_apps), *registry.apps}
        strays -= {entry.app for entry in registry.models.values()}
        await asyncio.sleep(3 * REPORT_PERIOD_S)  # A table made before the replicas report would have none.
        while (state := ray_private.load_from_cluster(saved.STATE_KEY)) and await self.open_state(
            *json.loads(state)
        ):
            await asyncio.sleep(_FOLLOW_PERIOD_S)  # Nor may it lack the keys.
        registry.publishing = True
        await registry.announce()
        await asyncio.gather(*(self._rollouts.retire(app) for app in strays))
        for entry in list(registry.models.values()):
            if entry.app is None:
                scaling = entry.version.config.autoscaling
                await self._rollouts.restore(entry, scaling.first_replicas)
