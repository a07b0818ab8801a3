"""The coordinator's picture of the service: which app serves each model, and what everyone last reported."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from aviary.api.observability.metrics import Series, Tally
from aviary.cluster import ray_private
from aviary.cluster.nodes import connected_cluster
from aviary.cluster.version import ModelVersion
from aviary.serving.control.periodic import repeat
from aviary.serving.control.sharing import choose_who_gives_way, is_optional
from aviary.serving.router.request_log import MOST_UNREAD_LINES
from aviary.serving.table import Owner, Route, RouterReport, RoutingTable
from aviary.serving.uplink import REPORT_PERIOD_S
from aviary.workers.channel import Channel
from aviary.workers.messages import IMPORT_SILENCE_S
from aviary.workers.reports import ReplicaReport, add_gauges, count_changes, describe_model, model_card
from aviary.workers.state import Room

_ROUTER_SILENCE_S = 30
_SCRAPE_WAIT_S = 2


class ModelEntry(NamedTuple):
    version: ModelVersion
    app: str | None  # None while one version makes room for the next.
    created: int


class Declaration(NamedTuple):
    build: str = ""  # The last that was applied in full.
    models: frozenset[str] = frozenset()
    has_keys: bool = False


@dataclass(slots=True)
class _Peer:
    channel: Channel
    report: Any
    silent_s: float = 0
    busy_at: float = field(default_factory=time.monotonic)


class Registry:
    def __init__(self) -> None:
        self.models: dict[str, ModelEntry] = {}
        self.apps: dict[str, ModelVersion] = {}  # Those that are starting or draining too.
        self.declared: dict[Owner, Declaration] = {}
        self.tally = Tally()
        self.lines: deque[str] = deque(maxlen=MOST_UNREAD_LINES)  # Of the routers' request logs.
        self.closing = False
        self.table = RoutingTable(revision=time.time_ns())  # Above any revision of an earlier coordinator.
        self.publishing = True
        self._replicas: dict[Channel, _Peer] = {}
        self._routers: dict[Channel, _Peer] = {}
        self._changed = asyncio.Event()

    def replicas(self, app: str | None) -> list[ReplicaReport]:
        return [peer.report for peer in self._replicas.values() if peer.report.app == app]

    def count_ready(self, app: str) -> int:
        return sum(replica.state == "ready" for replica in self.replicas(app))

    def routers(self) -> list[RouterReport]:
        return [peer.report for peer in self._routers.values() if peer.silent_s < _ROUTER_SILENCE_S]

    def state_of(self, model: str) -> str:
        version, app, _ = self.models[model]
        if self.closing or app is None:
            return "stopping" if self.closing else "swapping"
        states = {replica.state for replica in self.replicas(app)}
        for state in ("ready", "recovering", "starting", "waiting", "failed"):
            if state in states:
                return state
        return "idle" if is_optional(version) else "starting"

    def describe(self, model: str) -> dict[str, Any]:
        own = self.models[model].app
        others = [
            app for app, version in self.apps.items() if version.config.model_id == model and app != own
        ]
        passing = [replica for app in others for replica in self.replicas(app)]
        return describe_model(self.state_of(model), self.replicas(own), passing)

    def publish(self, *, always: bool = False) -> None:
        """Tell the routers, if anything that they act on has changed."""
        table = RoutingTable(
            revision=self.table.revision,
            routes={model: self._route(model) for model in self.models},
            ready={
                app: frozenset(r.id for r in self.replicas(app) if r.state == "ready") for app in self.apps
            },
            closing=self.closing,
            guarded=frozenset(owner.app for owner, each in self.declared.items() if each.has_keys),
        )
        if self.publishing and (always or table != self.table):
            self.table = replace(table, revision=table.revision + 1)
            for channel in self._routers:
                channel.send(self.table)
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()
        return bool(condition())

    async def announce(self) -> None:
        """Publish, and wait until every router acts on it."""
        self.publish()
        revision = self.table.revision
        await self.until(lambda: all(router.revision >= revision for router in self.routers()))

    async def totals(self) -> dict[Series, float]:
        """Routers answer a table with a report, so this has every request that has ended."""
        self.publish(always=True)
        revision = self.table.revision
        await self.until(lambda: all(each.revision >= revision for each in self.routers()), _SCRAPE_WAIT_S)
        totals = Tally()
        totals.merge(self.tally.values)
        for model in self.models:
            apps = [app for app, version in self.apps.items() if version.config.model_id == model]
            replicas = (replica for app in apps for replica in self.replicas(app))
            add_gauges(totals, model, replicas, healthy=self._route(model).card.healthy)
        return totals.take()

    async def attend(self, channel: Channel) -> None:
        report: ReplicaReport | RouterReport
        async for report in channel:
            peers = self._routers if isinstance(report, RouterReport) else self._replicas
            if peers is self._routers and channel not in peers and self.publishing:
                channel.send(self.table)
            peer = peers.setdefault(channel, _Peer(channel, report))
            if isinstance(report, RouterReport):
                self.tally.merge(report.counts)
                self.lines += report.lines
            elif version := self.apps.get(report.app):
                count_changes(self.tally, version.config.model_id, peer.report, report)
            peer.report, peer.silent_s = report, 0
            if report.requests:
                peer.busy_at = time.monotonic()
            self.publish()
        self._routers.pop(channel, None)
        self._replicas.pop(channel, None)
        self.publish()

    async def watch(self) -> None:
        chores = self._end_frozen_replicas, self._share_room, self._leave_draining_nodes, self.publish
        await repeat(REPORT_PERIOD_S, self._count_silence, *chores)

    def _count_silence(self) -> None:
        for peer in (*self._routers.values(), *self._replicas.values()):
            peer.silent_s += REPORT_PERIOD_S

    def _route(self, model: str) -> Route:
        version, app, created = self.models[model]
        state = self.state_of(model)
        loaded = [worker.limits for replica in self.replicas(app) for worker in replica.workers]
        wakes_on_demand = is_optional(version) and state not in ("failed", "stopping")
        card = model_card(version, created, state, loaded, healthy=state == "ready" or wakes_on_demand)
        return Route(card, app, version.config.deployment_config)

    def _end_frozen_replicas(self) -> None:
        """Serve would notice only after three long checks, and then wait for the replica to drain."""
        for channel, peer in list(self._replicas.items()):
            version = self.apps.get(peer.report.app)
            timeout = version.config.deployment_config.health_check_timeout_s if version else 0
            if not version or peer.report.state != "ready":
                timeout = max(timeout, IMPORT_SILENCE_S)
            if peer.silent_s > timeout + REPORT_PERIOD_S:
                del self._replicas[channel]
                channel.close()
                ray_private.kill_replica(peer.report.actor_name)

    def _leave_draining_nodes(self) -> None:
        """Serve moves a replica off such a node, but knows nothing of its workers."""
        away = [p for p in self._replicas.values() if {w.node for w in p.report.workers} - {p.report.node}]
        draining = ray_private.draining_nodes() if away else set()
        for peer in away:
            if peer.report.node not in draining and any(w.node in draining for w in peer.report.workers):
                peer.channel.send(Room(keep=False, reason="its workers' node is being drained"))

    def _share_room(self) -> None:
        peers = sorted(self._replicas.values(), key=lambda peer: peer.busy_at)
        channels = {peer.report: peer.channel for peer in peers if peer.report.app in self.apps}
        for report, channel in channels.items():
            if report.state == "parked" and not is_optional(self.apps[report.app]):
                channel.send(Room(keep=True))
        if any(report.state == "waiting" for report in channels):
            free, addable = ray_private.free_resources(), connected_cluster().addable
            if chosen := choose_who_gives_way(list(channels), self.apps, free, addable):
                channels[chosen].send(Room(keep=False))
