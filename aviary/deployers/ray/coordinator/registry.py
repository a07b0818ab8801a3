"""The coordinator's picture of the service: which app serves each model, and what everyone last reported."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from aviary.cluster import ray_private
from aviary.cluster.cpu_use import ProcessId
from aviary.cluster.nodes import connected_cluster, measure_on_its_node
from aviary.cluster.version import ModelVersion
from aviary.deployers.ray.coordinator.periodic import repeat
from aviary.deployers.ray.coordinator.sharing import choose_who_gives_way, is_optional
from aviary.deployers.ray.router.request_log import MOST_UNREAD_LINES
from aviary.deployers.ray.table import POOLED_APP_PREFIX, Owner, Replicas, Route, RouterReport, RoutingTable
from aviary.deployers.ray.uplink import PULSE_PERIOD_S, REPORT_PERIOD_S, own_process
from aviary.service.administration import Administration
from aviary.service.metrics import Counters, Series
from aviary.service.status import (
    add_gauges,
    count_changes,
    describe_model,
    is_healthy,
    model_card,
)
from aviary.workers.channel import Channel
from aviary.workers.messages import IMPORT_SILENCE_S
from aviary.workers.reports import ReplicaReport
from aviary.workers.state import Room
from aviary.workers.watchdog import StallTimer

_ROUTER_SILENCE_S = 10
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
    silence: StallTimer
    busy_at: float = field(default_factory=time.monotonic)


_routed_by = attrgetter("state", "workers", "is_draining")


class Registry:
    def __init__(self) -> None:
        self.models: dict[str, ModelEntry] = {}
        self.apps: dict[str, ModelVersion] = {}  # Those that are starting or draining too.
        self.declared: dict[Owner, Declaration] = {}
        self.administration = Administration(
            lambda: [each.version.config for each in self.models.values()], self.publish
        )
        self.counters = Counters()
        self.lines: deque[str] = deque(maxlen=MOST_UNREAD_LINES)  # Of the routers' request logs.
        self.events = 0  # Counts what whoever attends the service would be shown.
        self.closing = False
        self.table = RoutingTable(revision=time.time_ns())  # Above any revision of an earlier coordinator.
        self.publishing = True
        self._has_published = False  # Until then, routers have an earlier coordinator's table.
        self._replicas: dict[Channel, _Peer] = {}
        self._routers: dict[Channel, _Peer] = {}
        self._by_app: dict[str | None, dict[Channel, _Peer]] = {}
        self._changed = asyncio.Event()

    def replicas(self, app: str | None) -> list[ReplicaReport]:
        return [peer.report for peer in self._by_app.get(app, {}).values()]

    def count_ready(self, app: str) -> int:
        return sum(replica.state == "ready" for replica in self.replicas(app))

    def routers(self) -> list[RouterReport]:
        return [peer.report for peer in self._routers.values()]

    def state_of(self, model: str) -> str:
        version, app, _ = self.models[model]
        if self.closing or app is None:
            return "stopping" if self.closing else "swapping"
        states = {replica.state for replica in self.replicas(app)}
        for state in ("ready", "recovering", "starting", "waiting", "failed"):
            if state in states:
                return state
        return "idle" if is_optional(version) else "starting"

    def describe(self) -> dict[str, Any]:
        passing = self._passing_replicas()
        return {
            model: describe_model(
                entry.version,
                self.state_of(model),
                self.replicas(entry.app),
                passing[model],
                sum(router.waiting.get(model, 0) for router in self.routers()),
            )
            for model, entry in self.models.items()
        }

    def publish(self, *, always: bool = False) -> None:
        """Tell the routers what has changed, of the things that they act on."""
        table = RoutingTable(
            revision=self.table.revision,
            routes={model: self._route(model) for model in self.models},
            apps={app: self._list_replicas(app) for app in self.apps},
            closing=self.closing,
            guarded=frozenset(owner.app for owner, each in self.declared.items() if each.has_keys),
            directory=self.administration.directory,
        )
        if self.publishing and (always or table != self.table):
            table.revision += 1
            change, self.table = self.table.change_to(table), table
            for channel in self._routers:
                channel.send(change if self._has_published else table.whole())
            self._has_published = True
        self._wake()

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

    async def hear_routers(self) -> None:
        """They answer a table with a report, which counts every request that has ended."""
        self.publish(always=True)
        revision = self.table.revision
        await self.until(lambda: all(each.revision >= revision for each in self.routers()), _SCRAPE_WAIT_S)

    async def totals(self) -> dict[Series, float]:
        await self.hear_routers()
        totals = Counters()
        totals.merge(self.counters.values)
        passing = self._passing_replicas()
        for model, entry in self.models.items():
            replicas = self.replicas(entry.app) + passing[model]
            add_gauges(totals, model, replicas, healthy=self._route(model).card.healthy)
        return totals.take()

    async def attend(self, channel: Channel) -> None:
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
        chores = self._end_frozen_peers, self._share_room, self._leave_draining_nodes, self.publish
        await asyncio.gather(repeat(REPORT_PERIOD_S, *chores), repeat(PULSE_PERIOD_S, self._send_pulse))

    def _send_pulse(self) -> None:
        for channel in self._routers:
            channel.send(own_process())

    def _hear_router(self, channel: Channel, report: RouterReport, silence: StallTimer) -> None:
        if channel not in self._routers and self.publishing:
            channel.send(self.table.whole())
        self._routers[channel] = _Peer(channel, report, silence)
        self.counters.merge(report.counts)
        self.lines += report.lines
        self.events += len(report.lines)
        self.administration.history.add_requests(report.lines)
        self.administration.add_usage(report.usage)

    def _hear_replica(self, channel: Channel, report: ReplicaReport, silence: StallTimer) -> None:
        """Most reports change only the load, which is not in the table."""
        if is_new := not (peer := self._replicas.get(channel)):
            peer = self._by_app.setdefault(report.app, {})[channel] = _Peer(channel, report, silence)
            self._replicas[channel] = peer
        assert peer
        before, peer.report = peer.report, report
        if report.requests:
            peer.busy_at = time.monotonic()
        if before != report and (version := self.apps.get(report.app)):
            count_changes(self.counters, version.config.model_id, before, report)
        if (
            is_new or (before.state, before.detail) != (report.state, report.detail)
        ) and report.app in self.apps:
            self.events += 1
            model = self.apps[report.app].config.model_id
            self.administration.history.add_state(model, report.id, report.state, report.detail)
        if is_new or _routed_by(before) != _routed_by(report):
            self.publish()

    def _drop(self, channel: Channel) -> None:
        self._routers.pop(channel, None)
        if peer := self._replicas.pop(channel, None):
            del self._by_app[peer.report.app][channel]
            if not self._by_app[peer.report.app]:
                del self._by_app[peer.report.app]
        self.publish()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _passing_replicas(self) -> defaultdict[str, list[ReplicaReport]]:
        """By model, those of the versions that are starting or draining."""
        passing: defaultdict[str, list[ReplicaReport]] = defaultdict(list)
        for app in self._by_app.keys() - {entry.app for entry in self.models.values()}:
            if version := self.apps.get(str(app)):
                passing[version.config.model_id] += self.replicas(app)
        return passing

    def _list_replicas(self, app: str) -> Replicas:
        replicas = self.replicas(app)
        return Replicas(
            {each.id: each.address for each in replicas if each.address},
            frozenset(each.id for each in replicas if each.state == "ready" and not each.is_draining),
        )

    def _route(self, model: str) -> Route:
        version, app, created = self.models[model]
        state = self.state_of(model)
        loaded = [worker.limits for replica in self.replicas(app) for worker in replica.workers]
        card = model_card(version, created, state, loaded, healthy=is_healthy(version, state))
        return Route(card, app, version.config.deployment_config)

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
        version = self.apps.get(report.app)
        timeout_s = version.config.deployment_config.health_check_timeout_s if version else 0
        if not version or report.state != "ready":
            timeout_s = max(timeout_s, IMPORT_SILENCE_S)
        return timeout_s + REPORT_PERIOD_S

    def _leave_draining_nodes(self) -> None:
        """Serve moves a replica off such a node, but knows nothing of its workers."""
        away = [p for p in self._replicas.values() if {w.node for w in p.report.workers} - {p.report.node}]
        draining = ray_private.draining_nodes() if away else set()
        for peer in away:
            if peer.report.node not in draining and any(w.node in draining for w in peer.report.workers):
                peer.channel.send(Room(keep=False, reason="its workers' node is being drained"))

    def _share_room(self) -> None:
        placed = (
            peer for peer in self._replicas.values() if not peer.report.app.startswith(POOLED_APP_PREFIX)
        )
        peers = sorted(placed, key=lambda peer: peer.busy_at)
        channels = {peer.report: peer.channel for peer in peers if peer.report.app in self.apps}
        for report, channel in channels.items():
            if report.state == "parked" and not is_optional(self.apps[report.app]):
                channel.send(Room(keep=True))
        if any(report.state == "waiting" for report in channels):
            free, addable = ray_private.free_resources(), connected_cluster().addable
            if chosen := choose_who_gives_way(list(channels), self.apps, free, addable):
                channels[chosen].send(Room(keep=False))
