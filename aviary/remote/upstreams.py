"""The servers behind a service's remote models, as one process sees them."""

import asyncio
from collections.abc import Callable, Collection

from aviary.config.schema import ModelConfig
from aviary.engine.request import Request
from aviary.errors import AviaryError, Unavailable
from aviary.remote.health import Cooldown, UpstreamReport
from aviary.remote.refusals import retry_header
from aviary.remote.run import RemoteRun
from aviary.remote.upstream import Upstream


class Upstreams:
    """Keeps an `Upstream` for each deployment of a remote model that this process has called."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """Create the registry. `on_change` is called when an upstream's cooldown starts or ends."""
        self._by_deployment: dict[str, Upstream] = {}
        self._on_change = on_change
        self._closing: set[asyncio.Task[None]] = set()

    async def start(
        self,
        deployment: str | None,
        config: ModelConfig,
        key: str,
        request: Request,
        known_cooldown: Cooldown | None = None,
    ) -> RemoteRun:
        """Send a request to a deployment's upstream, and return the run once its answer has begun.

        Raise at once if `deployment` is None, or during a Retry-After wait. `known_cooldown` is a cooldown
        that the service's other routers have reported.
        """
        if not deployment:
            raise Unavailable(
                f"{config.model_id} is being replaced. Try again shortly.", headers=retry_header(1)
            )
        if deployment not in self._by_deployment:
            self._by_deployment[deployment] = Upstream(config, key, self._on_change)
        upstream = self._by_deployment[deployment]
        upstream.refuse_if_paused(known_cooldown)
        run = RemoteRun(upstream, request)
        try:
            await run.begin()
        except BaseException:
            run.close()
            raise
        return run

    def report(self, deployment: str) -> UpstreamReport:
        """Return a deployment's request counts and cooldown, which are empty if it was never called."""
        upstream = self._by_deployment.get(deployment)
        return upstream.report() if upstream else UpstreamReport()

    def reports(self) -> dict[str, UpstreamReport]:
        """Return the non-empty reports, by deployment."""
        return {name: report for name in self._by_deployment if any(report := self.report(name))}

    async def await_runs(self, deployment: str, timeout_s: float) -> None:
        """Wait until a deployment has no unfinished run, for at most `timeout_s`."""
        if upstream := self._by_deployment.get(deployment):
            await upstream.await_runs(timeout_s)

    def keep_only(self, deployments: Collection[str], why: Callable[[str], AviaryError]) -> None:
        """Start closing the clients of all remote deployments but these, and abort their open requests.

        `why` gets a model's id, and returns the error for those requests.
        """
        for name in self._by_deployment.keys() - deployments:
            upstream = self._by_deployment.pop(name)
            self._closing.add(task := asyncio.create_task(upstream.close(why(upstream.config.model_id))))
            task.add_done_callback(self._closing.discard)

    async def await_closed(self) -> None:
        """Wait for the upstreams that `keep_only` has started to close."""
        await asyncio.gather(*self._closing)
