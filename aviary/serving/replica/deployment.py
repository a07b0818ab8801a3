"""One replica of a model's Serve deployment: an engine client, with a line from each router."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

import ray
from ray import serve

from aviary.cluster import ray_private
from aviary.cluster.environment import adopt_credentials, prepare_process
from aviary.cluster.version import ModelVersion
from aviary.engine.request import Delta, Prepared
from aviary.errors import AviaryError, SetupError
from aviary.serving.health import HeldHealthCheck
from aviary.serving.replica.autoscaling import METRIC, Occupancy
from aviary.serving.replica.outbox import Outbox
from aviary.serving.uplink import Uplink
from aviary.workers.channel import Channel, listen
from aviary.workers.client import EngineClient
from aviary.workers.launchers.actors import ActorLauncher
from aviary.workers.messages import Accepted, Cancel, Work, fold
from aviary.workers.reports import ReplicaReport

logger = logging.getLogger(__name__)


class _ToRouter:
    def __init__(self, outbox: Outbox, ticket: str) -> None:
        self._outbox, self._ticket = outbox, ticket
        self._started: set[int] = set()

    def accept(self, weights: str, prepared: Prepared | None) -> None:
        jobs = fold(dict(enumerate(prepared.jobs))) if prepared else []
        self._outbox.channel.send(
            Accepted(self._ticket, weights, prepared and replace(prepared, jobs=()), jobs)
        )

    def receive(self, index: int, delta: Delta) -> None:
        self._outbox.add((self._ticket, index), delta, first=index not in self._started)
        self._started.add(index)


class ModelReplica(HeldHealthCheck):
    async def __init__(self, version: ModelVersion) -> None:  # type: ignore[misc]
        """Never raises: Serve would retry and give up, where a failed replica can tell callers the cause."""
        prepare_process()
        adopt_credentials(version.credentials)
        ray_private.keep_replica_on_node_address()
        logging.getLogger("aviary").handlers = logging.getLogger("ray.serve").handlers
        self._context = serve.get_replica_context()
        self._id = self._context.replica_id.unique_id
        runtime = ray.get_runtime_context()
        self._actor_name, self._node = str(runtime.get_actor_name()), runtime.get_node_id()
        self._outboxes: set[Outbox] = set()
        self._occupancy, self._is_draining = Occupancy(), False
        self._server, self._address = await listen(ray.util.get_node_ip_address(), self._attend)
        self._uplink = Uplink(self._describe, lambda room: self._client.supervisor.obey(room))
        self._client: EngineClient = EngineClient(
            version, ActorLauncher, on_change=self._uplink.report, on_step=self._end_step
        )
        await self._client.supervisor.settle()

    async def __del__(self) -> None:
        """Serve waits for this, up to the model's graceful_shutdown_timeout_s."""
        self._is_draining = True
        self._uplink.report()
        while attempts := [task for outbox in self._outboxes for task in outbox.attempts.values()]:
            await asyncio.wait(attempts)
        self._client.stop()

    async def __call__(self) -> SetupError | None:
        """Routers call while no replica is ready. That wakes one, and shows Serve who waits."""
        try:
            await self._client.hold()
        except SetupError as error:
            return error  # Serve would log a raised one.
        return None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {METRIC: self._occupancy.take_mean()}

    async def _attend(self, channel: Channel) -> None:
        self._outboxes.add(outbox := Outbox(channel))
        message: tuple[str, Work] | Cancel
        try:
            async for message in channel:
                if not isinstance(message, Cancel):
                    task = outbox.attempts[message[0]] = asyncio.create_task(self._attempt(outbox, *message))
                    task.add_done_callback(partial(self._forget, outbox, message[0]))
                    self._occupancy.add(1)
                elif message.ticket in outbox.attempts:
                    outbox.attempts[message.ticket].cancel()
        finally:
            self._outboxes.remove(outbox)
            for task in outbox.attempts.values():
                task.cancel()

    async def _attempt(self, outbox: Outbox, ticket: str, work: Work) -> None:
        try:
            outcome = await self._client.submit(ticket, work, _ToRouter(outbox, ticket))
        except Exception:
            logger.exception("A request failed unexpectedly.")
            outcome = AviaryError("The model failed on this request. Its replica's log has the cause.")
        if outcome is not None:  # Otherwise its last deltas have said all.
            outbox.channel.send((ticket, outcome))

    def _forget(self, outbox: Outbox, ticket: str, _: object) -> None:
        del outbox.attempts[ticket]
        self._occupancy.add(-1)

    def _end_step(self) -> None:
        for outbox in self._outboxes:
            outbox.end_step()

    def _describe(self) -> ReplicaReport:
        return self._client.report(self._id, self._node)._replace(
            app=self._context.app_name,
            actor_name=self._actor_name,
            address=self._address,
            is_draining=self._is_draining,
        )
