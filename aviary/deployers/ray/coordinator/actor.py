"""The coordinator actor, which holds the service. Requests bypass it, and survive its restart."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from aviary.cluster import ray_private
from aviary.cluster.version import ModelVersion
from aviary.config.service import ApiKey, Directory, ServiceConfig
from aviary.deployers.ray.coordinator import apps, saved
from aviary.deployers.ray.coordinator.declarations import Declarations
from aviary.deployers.ray.coordinator.deployer import GUARD_KEY, RayDeployer
from aviary.deployers.ray.routers import require_state
from aviary.deployers.ray.shared_listener import SharedListener
from aviary.deployers.ray.table import Owner
from aviary.deployers.ray.uplink import REPORT_PERIOD_S, find_coordinator
from aviary.errors import AviaryError, SetupError
from aviary.service.accounts.budgets import Claim, Grant
from aviary.service.control import Command, Result
from aviary.service.core import Service
from aviary.service.metrics import Series
from aviary.service.periodic import repeat
from aviary.workers.channel import Address, listen

_FOLLOW_PERIOD_S, _LONG_POLL_S = 2, 20
_LATE_REPORT_S = 5  # After a new head has come, nodes find it at different times.


async def _or_error(work: Awaitable[Result]) -> Result | AviaryError:
    """Await `work`, and return its result or the AviaryError that it raised.

    Ray would wrap a raised one in a traceback.
    """
    try:
        return await work
    except AviaryError as error:
        return error


class Coordinator:
    async def __init__(self, url: str, trace_folder: Path | None) -> None:  # type: ignore[misc]
        """Create the service and listen for reports. After a restart, recover the saved models."""
        self._service = service = Service(url, trace_folder)
        self._deployer = RayDeployer(service)
        self._registry = registry = self._deployer.registry
        self._declarations = Declarations(service, registry)
        self._settings: dict[str, ServiceConfig] = {}  # By the app whose routers have them.
        self._recovered = asyncio.Event()
        self._server, self._address = await listen(ray.util.get_node_ip_address(), registry.attend)
        watches = registry.watch(), repeat(_FOLLOW_PERIOD_S, self._follow_applications)
        self._tasks = [asyncio.create_task(watch) for watch in watches]
        content = ray_private.load_from_cluster(saved.KEY) or ray_private.load_from_cluster(saved.OLDER_KEY)
        if content and ray.get_runtime_context().was_current_actor_reconstructed:
            service.table.entries, service.table.deployments, registry.declared = saved.load_models(content)
            registry.publishing = False
            # A new head may have come without the state. The service must not open for that.
            service.directory = Directory(is_guarded=bool(ray_private.load_from_cluster(GUARD_KEY)))
            self._tasks.append(asyncio.create_task(self._recover()))
        else:
            saved.forget_all()
            self._deployer.publish()
            self._recovered.set()

    async def address(self) -> Address:
        """Return where routers and replicas connect to send their reports."""
        return self._address

    async def open_state(self, settings: ServiceConfig, owner: str | None) -> AviaryError | None:
        """Load the service's stored keys, aliases and usage, if not yet done. Return the error, if any.

        Each router calls this before serving, with its Serve app's name as `owner`, which also activates the
        API keys in `settings`.
        """
        await self._recovered.wait()
        return await self._open_state(settings, owner)

    async def run(self, command: Command[Result], actor: str) -> Result | AviaryError:
        """Run an admin command, and return its result or its error. `actor` is who asked, for auditing.

        After a restart, commands that change anything wait until the coordinator has recovered.
        """
        if not command.IS_QUERY:
            await self._recovered.wait()
        return await _or_error(command.send_to(self._service, actor))

    async def start_routers(
        self, settings: ServiceConfig, listener: SharedListener | None
    ) -> str | AviaryError:
        """Start the routers of `aviary run`. Return a note for the operator, or the error."""
        return await _or_error(self._deployer.start_routers(settings, listener))

    async def check_router_node(self, settings: ServiceConfig, node_id: str) -> AviaryError | None:
        """Return an error if a router on this node would not see the head's state folder, or else None."""
        if node_id == ray.get_runtime_context().get_node_id() or settings.state_location.startswith("s3://"):
            return None
        return await _or_error(require_state(settings, [node_id]))

    async def enter(self, owner: Owner, build: str) -> list[ModelVersion] | None:
        """Register a router's Serve app, and return the running models that stay whatever that app lists.

        Return None if the app's revision `build` has been applied already. This also makes `serve shutdown`
        end the coordinator.
        """
        await asyncio.to_thread(ray_private.end_with_serve, find_coordinator())
        return self._declarations.enter(owner, build)

    async def declare(self, owner: Owner, build: str, versions: list[ModelVersion]) -> AviaryError | None:
        """Deploy the models that a Serve app lists, and remove those it dropped. Return the error, if any.

        `build` identifies the app's revision, which is applied only once.
        """
        return await _or_error(self._declarations.declare(owner, build, versions))

    async def defer_start(self, owner: Owner, cause: str) -> bool:
        """Record, for the status, why the Serve app `owner` failed to start. Return whether to retry."""
        return self._declarations.defer_start(owner, cause)

    async def wake(self, app: str) -> SetupError | None:
        """Begin to load the on-demand deployment `app` in the pool actor. Return the error if it fails.

        None does not mean that it is ready.
        """
        version = self._service.table.deployments.get(app)
        return await self._deployer.pool.wake(app, version) if version else None

    async def totals(self) -> dict[Series, float]:
        """Return the whole service's metrics."""
        return await self._service.totals()

    async def await_events(self, seen: int) -> int:
        """Wait until the count of log lines and state changes differs from `seen`, and return the count.

        It returns anyway after the long poll's timeout.
        """
        await self._registry.until(lambda: self._registry.events != seen, _LONG_POLL_S)
        return self._registry.events

    async def take_lines(self) -> list[str]:
        """Return and clear the routers' request log lines."""
        lines = self._registry.lines
        return [lines.popleft() for _ in range(len(lines))]

    async def admit(self, key: ApiKey) -> dict[str, str] | AviaryError:
        """Count a request against a key's limits. Return the rate limit headers, or the refusal."""
        await self._recovered.wait()
        try:
            return self._service.accounts.admit(key)
        except AviaryError as error:
            return error

    async def reserve(self, key: ApiKey, claim: Claim) -> Grant | AviaryError:
        """Reserve tokens and cost from a key's monthly budgets. Return what was granted, or the refusal."""
        await self._recovered.wait()
        try:
            return self._service.accounts.budgets.reserve(key, claim)
        except AviaryError as error:
            return error

    async def charge(self, key: ApiKey, tokens: int) -> None:
        """Count tokens against a key's rate limits."""
        await self._recovered.wait()
        self._service.accounts.rate_limiter.charge(key, tokens, time.monotonic())

    async def remember(self, owner: str, name: str, content: bytes | None) -> None:
        """Cache API response data under `name` in the caller `owner`'s namespace, in memory for an hour.

        A `content` of None deletes the entry.
        """
        self._service.held_answers.put(owner, name, content, time.monotonic())

    async def recall(self, owner: str, name: str) -> bytes | None:
        """Return the API response data cached for `owner` under `name`, or None if missing or expired."""
        return self._service.held_answers.get(owner, name, time.monotonic())

    async def delete_apps(self) -> None:
        """Delete all of Aviary's Serve apps, close the service, and forget its saved models."""
        await self._deployer.delete_all()

    async def _open_state(self, settings: ServiceConfig, owner: str | None) -> AviaryError | None:
        """Load the service's stored state, and activate the API keys of the Serve app `owner`, if given.

        That app's settings are saved for a restart of the coordinator. Return the error, if any.
        """
        if error := await _or_error(self._service.open(settings, owner)):
            return error
        self._deployer.pool.gigabytes = self._deployer.pool.gigabytes or settings.on_demand_gb
        if owner is not None:
            self._settings[owner] = settings
            self._save_settings()
        return None

    def _save_settings(self) -> None:
        """Save each app's settings in Ray's KV store, for the next coordinator."""
        ray_private.save_in_cluster(saved.SETTINGS_KEY, saved.dump_settings(self._settings))

    async def _follow_applications(self) -> None:
        """Check once for deleted Serve apps, remove their models and API keys, and end if none is left.

        It also ties the coordinator and the worker pool to Serve, so that they end when it does.
        """
        registry = self._registry
        owners = registry.declared.keys() - {apps.OWN_ROUTERS}
        if self._service.table.is_closing or not (owners and self._recovered.is_set()):
            return
        with suppress(RayError, RayServeException):  # Serve's controller may be restarting.
            await asyncio.to_thread(ray_private.end_with_serve, find_coordinator())
            if pool := self._deployer.pool.actor:
                await asyncio.to_thread(ray_private.end_with_serve, pool)
            for owner in await asyncio.to_thread(apps.deleted, owners):
                await self._declarations.withdraw(owner)
                if owner not in registry.declared and owner.app in self._settings:
                    del self._settings[owner.app]
                    self._service.accounts.keys.detach(owner.app)
                    self._save_settings()
            if not registry.declared:
                await self.delete_apps()
                ray.kill(find_coordinator())

    async def _recover(self) -> None:
        """After a restart, reopen the state, and undo or finish the previous coordinator's rollouts."""
        deployments = {*await asyncio.to_thread(apps.own_apps), *self._service.table.deployments}
        reporting = asyncio.create_task(self._await_replicas())
        load = ray_private.load_from_cluster
        content = load(saved.SETTINGS_KEY) or load(saved.OLDER_SETTINGS_KEY)
        for owner, settings in saved.load_settings(content).items() if content else ():
            # Keep trying, since no table may be published without the keys.
            while await self._open_state(settings, owner):
                await asyncio.sleep(_FOLLOW_PERIOD_S)
        await reporting
        self._registry.count_spent()
        self._registry.publishing = True
        strays = deployments - {entry.deployment for entry in self._service.table.entries.values()}
        self._recovered.set()
        await self._registry.announce()
        await self._service.rollouts.recover(strays)

    async def _await_replicas(self) -> None:
        """Wait a few seconds, after a restart, for each deployment's replicas to report again.

        Routers would drop the streams of a replica that the first table lacked.
        """
        registry = self._registry

        def have_reported() -> bool:
            """Return whether each deployment has reports from its minimum number of replicas."""
            return all(
                len(registry.replicas(app)) >= version.config.autoscaling.min_replicas
                for app, version in self._service.table.deployments.items()
            )

        await asyncio.sleep(3 * REPORT_PERIOD_S)
        await registry.until(have_reported, _LATE_REPORT_S)
