"""One rank of a worker group: a Ray actor that loads its shard and then never returns to Ray."""

import os
import secrets
import threading
import time
import traceback
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil
import ray

from aviary.addresses import listening_socket
from aviary.cluster import ray_private
from aviary.cluster.environment import adopt_credentials, prepare_process, set_defaults
from aviary.cluster.version import ModelVersion
from aviary.engine.interface import Engine, Load
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.machine import format_bytes
from aviary.modeling.sharding import Place
from aviary.weights.fetch import fetch, fetch_adapters
from aviary.workers.channel import Address, BlockingChannel
from aviary.workers.engine_loop import EngineLoop
from aviary.workers.messages import Failed, Heartbeat, WorkerInfo

HEARTBEAT_S = 0.5
_DOWNLOAD_TIMEOUT = timedelta(days=1)  # How long a rank waits for the others.


class Assignment(NamedTuple):
    release: ModelVersion
    place: Place
    replica: Address
    store: tuple[str, int] | str | None  # Where several ranks meet: a port, or on one node a file.
    neighbours: int  # The group's workers on this node, this one included.


class Worker:
    def __init__(self) -> None:
        self._host = ray.util.get_node_ip_address()
        self._activity = "starting workers"
        self._engine: Engine | None = None
        self._loop: EngineLoop | None = None
        self._vocabulary: SimpleQueue[Vocabulary] = SimpleQueue()

    def open_store(self, *, one_node: bool) -> tuple[str, int] | str:
        if one_node:  # torch's TCP store asks DNS for its peers' names, even on loopback.
            return str(ray_private.session_folder() / f"aviary-group-{secrets.token_hex(8)}")
        # Left to itself, it would listen on every interface.
        self._store_socket = listening_socket(self._host, 0)
        return self._host, self._store_socket.getsockname()[1]

    def run(self, assignment: Assignment) -> None:
        prepare_process()
        adopt_credentials(assignment.release.credentials)
        self._channel = BlockingChannel(assignment.replica)
        self._channel.send(assignment.place.rank)
        for job in (self._beat, self._read):
            threading.Thread(target=job, daemon=True).start()
        try:
            self._serve(assignment)
        except AviaryError as error:
            self._channel.send(Failed(str(error)))
        except Exception as error:
            # Once requests run, an exception's text could quote one.
            summary = type(error).__name__ if self._engine else f"{type(error).__name__}: {error}"
            print("".join(traceback.format_tb(error.__traceback__)) + summary, flush=True)
            self._channel.send(Failed(f"Worker {assignment.place.rank} raised {summary}"))

    def _serve(self, assignment: Assignment) -> None:
        # Replicas import this module, and need no torch.
        from aviary.engine.core.engine import GenerationEngine
        from aviary.engine.devices import count_threads, pick_device
        from aviary.engine.loading import identify_weights, load_engine
        from aviary.engine.runners.decoder import DecoderRunner
        from aviary.modeling.group import RankGroup

        config, place = assignment.release.config, assignment.place
        folder = fetch(config.engine_config, weights=True, progress=self._show_download)
        adapters = fetch_adapters(config.engine_config, weights=True)
        self._activity = "loading"
        engine = load_engine(
            config,
            folder,
            self._vocabulary.get(),
            threads=count_threads(config, assignment.neighbours),
            adapters=adapters,
            group=RankGroup(place, self._join_store(assignment), pick_device(config)),
            progress=self._show_loading,
            trace_folder=assignment.release.trace_folder,
        )
        self._engine, self._loop = engine, EngineLoop(engine, self._channel.send)
        weights = identify_weights(config, folder, adapters)
        node = ray.get_runtime_context().get_node_id()
        self._channel.send(
            WorkerInfo(os.getpid(), node, engine.kernels, engine.weight_bytes, weights, engine.limits)
        )
        if place.rank == 0:
            self._loop.run()
        assert isinstance(engine, GenerationEngine) and isinstance(engine.runner, DecoderRunner)
        engine.runner.follow()

    def _join_store(self, assignment: Assignment) -> Any:
        if not assignment.store:
            return None
        import torch.distributed

        # Gloo would pick the interface by the host's name, which may not be the one that Ray uses.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == self._host for address in addresses):
                set_defaults({"GLOO_SOCKET_IFNAME": interface})
        place = assignment.place
        if isinstance(assignment.store, str):
            store = torch.distributed.FileStore(assignment.store, place.workers)  # type: ignore[attr-defined]
            store.set_timeout(_DOWNLOAD_TIMEOUT)
            return store
        return torch.distributed.TCPStore(  # type: ignore[attr-defined]
            *assignment.store,
            world_size=place.workers,
            is_master=place.rank == 0,
            timeout=_DOWNLOAD_TIMEOUT,
            master_listen_fd=self._store_socket.detach() if place.rank == 0 else None,
        )

    def _show_download(self, done: int, total: int) -> None:
        self._activity = f"downloading: {format_bytes(done)}" + (
            f" of {format_bytes(total)}" if total else ""
        )

    def _show_loading(self, done: int, total: int) -> None:
        self._activity = f"loading: layer {done} of {total}"

    def _beat(self) -> None:
        while True:
            progress = self._engine.progress() if self._engine else 0
            self._channel.send(Heartbeat(self._activity, progress, self._loop.load if self._loop else Load()))
            time.sleep(HEARTBEAT_S)

    def _read(self) -> None:
        try:
            for message in self._channel:
                if isinstance(message, Vocabulary):
                    self._vocabulary.put(message)
                elif self._loop:
                    self._loop.receive(message)
        finally:
            os._exit(0)  # The replica is gone or done with us, and the main thread may be in a collective.
