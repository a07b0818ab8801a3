"""One rank of a worker group. It loads its shard, and works until its channel closes."""

import os
import socket
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple

from aviary.cluster.cpu_use import this_process
from aviary.cluster.environment import (
    adopt_credentials,
    collective_variables,
    overridden,
    prepare_process,
    set_defaults,
)
from aviary.cluster.version import ModelVersion
from aviary.engine.identity import identify_weights
from aviary.engine.interface import Engine, Load
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.machine import format_bytes, keep_to_numa_node
from aviary.modeling.sharding import Place
from aviary.weights.fetch import fetch, fetch_adapters, fetch_draft
from aviary.workers.channel import Address, BlockingChannel, BlockingSocketChannel
from aviary.workers.engine_loop import EngineLoop
from aviary.workers.messages import HEARTBEAT_S, Failed, Heartbeat, Hello, WorkerInfo

_DOWNLOAD_TIMEOUT = timedelta(days=1)  # How long a rank waits for the others.


class Assignment(NamedTuple):
    version: ModelVersion
    place: Place = Place()
    store: tuple[str, int] | str | None = None  # Where several ranks meet: a port, or on one node a file.
    neighbours: int = 1  # The group's workers on this node, this one included.
    place_on_node: int = 0


class Site(NamedTuple):
    """Where a worker finds itself."""

    node: str = "local"
    host: str = "127.0.0.1"
    store_socket: socket.socket | None = None  # Rank 0's, if the ranks meet at a port.


def work_in_this_process(assignment: Assignment, group: Address, site: Site) -> None:
    """The process ends when the group hangs up, since the main thread may be in a collective."""
    prepare_process()
    adopt_credentials(assignment.version.credentials)
    Worker(assignment, BlockingSocketChannel(group), site, lambda: os._exit(0)).run()


class Worker:
    def __init__(
        self, assignment: Assignment, channel: BlockingChannel, site: Site, on_hang_up: Callable[[], None]
    ) -> None:
        self._assignment, self._channel, self._site, self._on_hang_up = assignment, channel, site, on_hang_up
        self._activity, self._has_files = "starting workers", False
        self._engine: Engine | None = None
        self._loop: EngineLoop | None = None
        self._vocabulary: SimpleQueue[Vocabulary | None] = SimpleQueue()
        self._hung_up = threading.Event()

    def run(self, variables: dict[str, str] | None = None) -> None:
        """`variables` are in the environment while the model loads."""
        rank = self._assignment.place.rank
        self._channel.send(Hello(rank, this_process()))
        helpers = [threading.Thread(target=job, daemon=True) for job in (self._beat, self._read)]
        for helper in helpers:
            helper.start()
        try:
            with overridden(variables or {}):
                self._load()
            self._serve()
        except AviaryError as error:
            self._channel.send(Failed(str(error)))
        except Exception as error:
            # Once requests run, an exception's text could quote one.
            summary = type(error).__name__ if self._engine else f"{type(error).__name__}: {error}"
            os.write(2, f"{''.join(traceback.format_tb(error.__traceback__))}{summary}\n".encode())
            self._channel.send(Failed(f"Worker {rank} raised {summary}"))
        for helper in helpers:
            helper.join()

    def _load(self) -> None:
        # A group's owner imports this module, and needs no torch.
        from aviary.engine.devices import count_threads, pick_device
        from aviary.engine.loading import load_engine
        from aviary.modeling.group import RankGroup

        version, place, _, neighbours, place_on_node = self._assignment
        config = version.config
        folder = fetch(config.engine_config, weights=True, progress=self._show_download)
        adapters = fetch_adapters(config.engine_config, weights=True)
        if config.engine_config.draft and place.rank == 0:
            fetch_draft(config.engine_config, weights=True, progress=self._show_download)
        vocabulary = self._vocabulary.get()
        self._has_files = True
        self._show("loading")
        assert vocabulary
        threads, device = count_threads(config, neighbours), pick_device(config)
        if device == "cpu":
            keep_to_numa_node(place_on_node, neighbours)
        engine = load_engine(
            config,
            folder,
            vocabulary,
            threads=threads,
            adapters=adapters,
            group=RankGroup(place, self._join_store(), device, self._site.host),
            progress=lambda done, total: self._show(f"loading: layer {done} of {total}"),
            trace_folder=version.trace_folder,
        )
        self._engine, self._loop = engine, EngineLoop(engine, self._channel.send)
        self._show("loaded")
        weights, node = identify_weights(config, folder, adapters), self._site.node
        self._channel.send(
            WorkerInfo(os.getpid(), node, engine.kernels, engine.weight_bytes, weights, engine.limits)
        )

    def _serve(self) -> None:
        from aviary.engine.core.engine import GenerationEngine
        from aviary.engine.runners.decoder import DecoderRunner

        if self._loop and self._assignment.place.rank == 0:
            self._loop.run()
        else:
            assert isinstance(self._engine, GenerationEngine) and isinstance(
                self._engine.runner, DecoderRunner
            )
            self._engine.runner.follow()

    def _join_store(self) -> Any:
        place, meeting = self._assignment.place, self._assignment.store
        if not meeting:
            return None
        import torch.distributed

        set_defaults(collective_variables(self._site.host))
        if isinstance(meeting, str):
            store = torch.distributed.FileStore(meeting, place.workers)  # type: ignore[attr-defined]
            store.set_timeout(_DOWNLOAD_TIMEOUT)
            return store
        return torch.distributed.TCPStore(  # type: ignore[attr-defined]
            *meeting,
            world_size=place.workers,
            is_master=place.rank == 0,
            timeout=_DOWNLOAD_TIMEOUT,
            master_listen_fd=self._site.store_socket.detach() if self._site.store_socket else None,
        )

    def _show_download(self, done: int, total: int) -> None:
        self._show(f"downloading: {format_bytes(done)}" + (f" of {format_bytes(total)}" if total else ""))

    def _show(self, activity: str) -> None:
        if self._hung_up.is_set():
            raise AviaryError("Nobody waits for this worker any more.")
        self._activity = activity

    def _beat(self) -> None:
        while not self._hung_up.is_set():
            progress = self._engine.progress() if self._engine else 0
            load, is_stepping = (self._loop.load, self._loop.is_stepping) if self._loop else (Load(), False)
            self._channel.send(Heartbeat(self._activity, progress, load, is_stepping, self._has_files))
            self._hung_up.wait(HEARTBEAT_S)

    def _read(self) -> None:
        try:
            for message in self._channel:
                if isinstance(message, Vocabulary):
                    self._vocabulary.put(message)
                elif self._loop:
                    self._loop.receive(message)
        finally:
            self._on_hang_up()
            self._hung_up.set()
            self._vocabulary.put(None)
            if self._loop:
                self._loop.stop()
