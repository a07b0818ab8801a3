"""The coordinator's connections to routers and replicas, their last reports, and the routing table."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from aviary.cluster import ray_private
from aviary.cluster.cpu_use import ProcessId
from aviary.cluster.nodes import connected_cluster, measure_on_its_node
from aviary.deployers.ray.table import POOLED_APP_PREFIX, Owner, Replicas, Route, RouterReport, RoutingTable
from aviary.deployers.ray.uplink import PULSE_PERIOD_S, REPORT_PERIOD_S, own_process
from aviary.remote.health import Cooldown, UpstreamReport, add_up
from aviary.service.accounts.usage import Spend
from aviary.service.core import Service
from aviary.service.history import MOST_LINES
from aviary.service.models.eviction import choose_replica_to_evict, may_scale_to_zero
from aviary.service.models.status import count_changes
from aviary.service.models.table import ModelTable
from aviary.service.periodic import repeat
from aviary.workers.channel import Channel
from aviary.workers.messages import IMPORT_SILENCE_S
from aviary.workers.reports import ReplicaReport
from aviary.workers.state import Room
from aviary.workers.watchdog import StallTimer

_ROUTER_SILENCE_S = 10
_SCRAPE_WAIT_S = 2


class Declaration(NamedTuple):
    build: str = ""  # The last build that was applied in full.
    models: frozenset[str] = frozenset()


@dataclass(slots=True)
class _Peer:
    channel: Channel
    report: Any
    silence: StallTimer
    busy_at: float = field(default_factory=time.monotonic)


_routed_by = attrgetter("state", "workers", "is_draining")


def _cooldowns(report: RouterReport) -> dict[str, Cooldown]:
    """Return, by deployment, a router's pauses in calling remote models whose servers have failed."""
    return {
        deployment: upstream.cooldown
        for deployment, upstream in report.upstreams.items()
        if upstream.cooldown
    }


class Registry:
    def __init__(self, service: Service) -> None:
        """Create the service's model table, with no routers or replicas connected yet."""
        self._service, self.models = service, ModelTable(self.replicas, self._upstream)
        self.declared: dict[Owner, Declaration] = {}
        self.delays: dict[Owner, str] = {}  # Why an app has yet to start.
        self.lines: deque[str] = deque(maxlen=MOST_LINES)  # The routers' unread request log lines.
        self.events = 0  # Counts log lines and state changes, which `aviary run` long-polls for.
        self.table = RoutingTable(revision=time.time_ns())  # Above any revision of an earlier coordinator.
        self.publishing = True
        self._has_published = False  # Until then, routers have an earlier coordinator's table.
        self._replicas: dict[Channel, _Peer] = {}
        self._routers: dict[Channel, _Peer] = {}
        self._by_app: dict[str | None, dict[Channel, _Peer]] = {}
        self._changed = asyncio.Event()
        self._spent: dict[str, Spend] = {}

    def replicas(self, app: str | None) -> list[ReplicaReport]:
        """Return the last report of each connected replica of an app."""
        return [peer.report for peer in self._by_app.get(app, {}).values()]

    def count_ready(self, app: str) -> int:
        """Count an app's replicas that are ready."""
        return sum(replica.state == "ready" for replica in self.replicas(app))

    def routers(self) -> list[RouterReport]:
        """Return the last report of each connected router."""
        return [peer.report for peer in self._routers.values()]

    def publish(self, *, always: bool = False) -> None:
        """Rebuild the routing table, send any changes to the routers, and wake the callers of `until`.

        With `always`, a new revision is sent even if nothing changed. Nothing is sent while `publishing` is
        off.
        """
        table = RoutingTable(
            revision=self.table.revision,
            routes={model: self._route(model) for model in self.models.entries},
            apps={app: self._list_replicas(app) for app in self.models.deployments},
            closing=self.models.is_closing,
            directory=self._service.directory,
            spent=self._spent,
            routers=max(len(self._routers), self._service.settings.routers) if self._spent else 1,
        )
        if self.publishing and (always or table != self.table):
            table.revision += 1
            change, self.table = self.table.change_to(table), table
            for channel in self._routers:
                channel.send(change if self._has_published else table.whole())
            self._has_published = True
        self._wake()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Wait until a condition holds, rechecking it at each report. Return False on a timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def announce(self) -> None:
        """Publish the routing table, and wait until every router has applied it."""
        self.publish()
        revision = self.table.revision
        await self.until(lambda: all(router.revision >= revision for router in self.routers()))

    async def hear_routers(self) -> None:
        """Force a fresh report from each router, and wait up to a few seconds for them.

        The counts then include every finished request.
        """
        self.publish(always=True)
        revision = self.table.revision
        await self.until(
            lambda: all(router.revision >= revision for router in self.routers()), _SCRAPE_WAIT_S
        )

    async def attend(self, channel: Channel) -> None:
        """Read a router's or a replica's reports until its connection closes."""
        process: ProcessId | None = None
        silence = StallTimer(lambda: measure_on_its_node(process))
        message: ProcessId | ReplicaReport | RouterReport
        async for message in channel:
            silence.reset()
            if isinstance(message, ProcessId):
                process = message
                channel.send(own_process())
            elif isinstance(message, RouterReport):
                self._hear_router(channel, message, silence)
            else:
                self._hear_replica(channel, message, silence)
            self._wake()
        self._drop(channel)

    async def watch(self) -> None:
        """For ever, kill frozen peers, evict idle replicas, and send routers the table and heartbeats."""
        chores = self._end_frozen_peers, self._share_room, self._leave_draining_nodes, self.count_spent
        await asyncio.gather(
            repeat(REPORT_PERIOD_S, *chores, self.publish), repeat(PULSE_PERIOD_S, self._send_pulse)
        )

    def count_spent(self) -> None:
        """Refresh each budgeted account's spending this month, which the routing table carries to routers."""
        if self._service.is_open:
            self._spent = self._service.accounts.spent_of_budgets()

    def _upstream(self, deployment: str) -> UpstreamReport:
        """Return a remote model's load and failure cooldown, combined from all routers' reports."""
        return add_up(each.upstreams[deployment] for each in self.routers() if deployment in each.upstreams)

    def _send_pulse(self) -> None:
        """Send each router a heartbeat, which shows that the coordinator is not frozen."""
        for channel in self._routers:
            channel.send(own_process())

    def _hear_router(self, channel: Channel, report: RouterReport, silence: StallTimer) -> None:
        """Record a router's report, with its metrics, log lines, usage and ended budget reservations.

        A newly connected router is sent the whole routing table.
        """
        if channel not in self._routers and self.publishing:
            channel.send(self.table.whole())
        before, self._routers[channel] = self._routers.get(channel), _Peer(channel, report, silence)
        if before and _cooldowns(before.report) != _cooldowns(report):
            self.publish()
        self._service.counters.merge(report.counts)
        self.lines += report.lines
        self.events += len(report.lines)
        self._service.history.add_requests(report.lines)
        for user, usage in report.usage.items():
            self._service.record_usage(user, usage)
        for claim_id in report.ended_claims:
            self._service.release_claim(claim_id)

    def _hear_replica(self, channel: Channel, report: ReplicaReport, silence: StallTimer) -> None:
        """Record a replica's report in the metrics and the log, and publish the table if routing changes."""
        if is_new := not (peer := self._replicas.get(channel)):
            peer = self._by_app.setdefault(report.app, {})[channel] = _Peer(channel, report, silence)
            self._replicas[channel] = peer
        assert peer
        before, peer.report = peer.report, report
        if report.requests:
            peer.busy_at = time.monotonic()
        if before != report and (version := self.models.deployments.get(report.app)):
            count_changes(self._service.counters, version.config.model_id, before, report)
        has_new_state = is_new or (before.state, before.detail) != (report.state, report.detail)
        if has_new_state and report.app in self.models.deployments:
            self.events += 1
            model = self.models.deployments[report.app].config.model_id
            self._service.history.add_state(model, report.id, report.state, report.detail)
        if is_new or _routed_by(before) != _routed_by(report):
            self.publish()

    def _drop(self, channel: Channel) -> None:
        """Forget the router or replica on a channel, and publish the table without it."""
        self._routers.pop(channel, None)
        if peer := self._replicas.pop(channel, None):
            del self._by_app[peer.report.app][channel]
            if not self._by_app[peer.report.app]:
                del self._by_app[peer.report.app]
        self.publish()

    def _wake(self) -> None:
        """Wake the callers of `until`, so that they check their conditions again."""
        self._changed.set()
        self._changed = asyncio.Event()

    def _list_replicas(self, app: str) -> Replicas:
        """Return an app's entry in the routing table: its replicas' addresses, and which are ready."""
        replicas = self.replicas(app)
        return Replicas(
            {replica.id: replica.address for replica in replicas if replica.address},
            frozenset(
                replica.id for replica in replicas if replica.state == "ready" and not replica.is_draining
            ),
        )

    def _route(self, model: str) -> Route:
        """Return a model's entry in the routing table."""
        version, app, _ = self.models.entries[model]
        return Route(self.models.card(model), app, version.config.deployment_config, version.upstream_key)

    def _end_frozen_peers(self) -> None:
        """Kill the routers and replicas that are silent and not merely slow.

        Serve would notice only after three long checks, and then wait for the replica to drain.
        """
        timeouts = [(peer, float(_ROUTER_SILENCE_S)) for peer in self._routers.values()]
        timeouts += [(peer, self._allowed_silence_s(peer.report)) for peer in self._replicas.values()]
        for peer, timeout_s in timeouts:
            if peer.silence.tick(REPORT_PERIOD_S, timeout_s):
                self._drop(peer.channel)
                peer.channel.close()
                ray_private.kill_replica(peer.report.actor_name)

    def _allowed_silence_s(self, report: ReplicaReport) -> float:
        """Return how long a replica may send no report. One that is not ready gets longer."""
        version = self.models.deployments.get(report.app)
        timeout_s = version.config.deployment_config.health_check_timeout_s if version else 0
        if not version or report.state != "ready":
            timeout_s = max(timeout_s, IMPORT_SILENCE_S)
        return timeout_s + REPORT_PERIOD_S

    def _leave_draining_nodes(self) -> None:
        """Evict workers from draining nodes. Serve moves only replicas, and knows nothing of workers."""
        away = [p for p in self._replicas.values() if {w.node for w in p.report.workers} - {p.report.node}]
        draining = ray_private.draining_nodes() if away else set()
        for peer in away:
            if peer.report.node not in draining and any(w.node in draining for w in peer.report.workers):
                peer.channel.send(Room(keep=False, reason="its workers' node is being drained"))

    def _share_room(self) -> None:
        """Evict an idle replica's workers if that makes room for a model that waits for cluster resources.

        Also restart the stopped workers of models that may not scale to zero. Models in the on-demand pool
        are left to that pool.
        """
        placed = (
            peer for peer in self._replicas.values() if not peer.report.app.startswith(POOLED_APP_PREFIX)
        )
        peers = sorted(placed, key=lambda peer: peer.busy_at)
        channels = {peer.report: peer.channel for peer in peers if peer.report.app in self.models.deployments}
        for report, channel in channels.items():
            if report.state == "parked" and not may_scale_to_zero(self.models.deployments[report.app]):
                channel.send(Room(keep=True))
        if any(report.state == "waiting" for report in channels):
            free, addable = ray_private.free_resources(), connected_cluster().addable
            if chosen := choose_replica_to_evict(list(channels), self.models.deployments, free, addable):
                channels[chosen].send(Room(keep=False))
