"""One rank of a worker group. It loads its shard, and works until its channel closes."""

import os
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from aviary.cluster.cpu_use import this_process
from aviary.cluster.environment import (
    adopt_credentials,
    collective_variables,
    credentials_among,
    foreign_environment,
    overridden,
    prepare_process,
    set_defaults,
)
from aviary.cluster.version import ModelVersion
from aviary.config.schema import ModelConfig
from aviary.engine.identity import identify_weights
from aviary.engine.interface import AdapterLoader, Engine, Follower, Load
from aviary.engine.vllm.command import ModelFiles, NodeRole
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.machine import format_bytes, pin_to_numa_node, usable_cores
from aviary.modeling.sharding import Place
from aviary.weights.fetch import fetch, fetch_adapters, fetch_draft
from aviary.workers.adapter_catalog import AdapterCatalog
from aviary.workers.adapter_slots import OnDemand
from aviary.workers.channel import Address, BlockingChannel, BlockingSocketChannel
from aviary.workers.engine_loop import EngineLoop
from aviary.workers.messages import HEARTBEAT_S, Failed, Heartbeat, Hello, WorkerInfo

if TYPE_CHECKING:
    from aviary.engine.vllm.engine import VllmEngine
    from aviary.engine.vllm.loading import VllmRank

_DOWNLOAD_TIMEOUT = timedelta(days=1)  # How long a rank waits for the others.


class Assignment(NamedTuple):
    """What a worker is told at its start: its model, its rank, and where the ranks meet."""

    version: ModelVersion
    place: Place = Place()
    store: tuple[str, int] | str | None = None  # Where several ranks meet: a port, or on one node a file.
    neighbours: int = 1  # The group's workers on this node, this one included.
    place_on_node: int = 0
    node_rank: int = 0  # Its node's place among the group's nodes.
    nodes: int = 1


class Site(NamedTuple):
    """The node and the address at which a worker runs."""

    node: str = "local"
    host: str = "127.0.0.1"
    store_socket: socket.socket | None = None  # Rank 0's, if the ranks meet at a port.


def count_threads(config: ModelConfig, neighbours: int = 1) -> int:
    """Return a worker's number of compute threads: its reserved CPUs, or else all usable cores.

    It is capped at an equal share among `neighbours`, the group's workers on this node.
    """
    reserved = config.scaling_config.num_cpus_per_worker
    return max(1, min(int(reserved or usable_cores()), usable_cores() // neighbours))


def work_in_this_process(assignment: Assignment, group: Address, site: Site) -> None:
    """Run one rank's worker, connected to its group at `group`, and exit the process when that hangs up.

    It exits at once, since the main thread may be blocked in a collective.
    """
    prepare_process()
    adopt_credentials(assignment.version.credentials)
    adopt_credentials(credentials_among(assignment.version.config.engine_config.env_vars))
    Worker(assignment, BlockingSocketChannel(group), site, lambda: os._exit(0)).run()


class Worker:
    def __init__(
        self, assignment: Assignment, channel: BlockingChannel, site: Site, on_hang_up: Callable[[], None]
    ) -> None:
        """Store the rank's assignment and channel. Nothing is loaded until `run`.

        `on_hang_up` is called when `channel` closes.
        """
        self._assignment, self._channel, self._site, self._on_hang_up = assignment, channel, site, on_hang_up
        self._activity, self._has_files = "starting workers", False
        self._engine: Engine | None = None
        self._loop: EngineLoop | None = None
        self._vocabulary: SimpleQueue[Vocabulary | None] = SimpleQueue()
        self._hung_up = threading.Event()

    def run(self, variables: dict[str, str] | None = None) -> None:
        """Load the model, and serve until the channel closes. `variables` are set while it loads.

        Heartbeats are sent throughout. An exception is not raised, but sent to the group as `Failed`.
        """
        rank = self._assignment.place.rank
        self._channel.send(Hello(rank, this_process()))
        helpers = [threading.Thread(target=job, daemon=True) for job in (self._send_heartbeats, self._read)]
        for helper in helpers:
            helper.start()
        try:
            with ExitStack() as cleanup:
                with overridden(variables or {}):
                    self._load(cleanup)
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

    def _load(self, cleanup: ExitStack) -> None:
        """Download the model's files, start its engine, and report the loaded worker to the group."""
        config, rank = self._assignment.version.config, self._assignment.place.rank
        settings, show = config.engine_config, self._show_download
        files = ModelFiles(
            fetch(settings, weights=True, progress=show), fetch_adapters(settings, weights=True)
        )
        if settings.draft and (rank == 0 or settings.runner == "vllm"):
            files = files._replace(draft=fetch_draft(settings, weights=True, progress=show))
        vocabulary = self._vocabulary.get()
        self._has_files = True
        self._show("loading")
        assert vocabulary
        engine: Engine | None
        if settings.runner == "vllm":
            pid, limits, weight_bytes, engine = self._start_vllm(files, vocabulary, cleanup)
        else:
            engine = self._load_native(files, vocabulary)
            pid, limits, weight_bytes = os.getpid(), engine.limits, engine.weight_bytes
        self._engine, self._loop = engine, EngineLoop(engine, self._channel.send) if engine else None
        if engine and self._loop and settings.lora_source and rank == 0:
            self._loop.serve_adapters(self._open_lora_source(engine))
        self._show("loaded")
        weights, kernels = (
            identify_weights(config, files.checkpoint, files.adapters),
            engine.kernels if engine else "vllm",
        )
        self._channel.send(WorkerInfo(pid, self._site.node, kernels, weight_bytes, weights, limits))

    def _open_lora_source(self, engine: Engine) -> OnDemand:
        """Return the catalog, the loader and the slot count for the engine's on-demand adapters."""
        settings = self._assignment.version.config.engine_config
        load: AdapterLoader
        if settings.runner == "vllm":
            load = cast("VllmEngine", engine).load_into_slot
        else:
            from aviary.engine.loading import adapter_loader

            load = adapter_loader(engine)
        return OnDemand(AdapterCatalog(settings), load, settings.max_loras)

    def _load_native(self, files: ModelFiles, vocabulary: Vocabulary) -> Engine:
        """Load this rank's shard into Aviary's own engine, and join the other ranks."""
        # A group's owner imports this module, and needs no torch.
        from aviary.engine.devices import pick_device
        from aviary.engine.loading import load_engine
        from aviary.modeling.group import RankGroup

        assignment, config = self._assignment, self._assignment.version.config
        threads, device = count_threads(config, assignment.neighbours), pick_device(config)
        if device == "cpu":
            pin_to_numa_node(assignment.place_on_node, assignment.neighbours)
        return load_engine(
            config,
            files.checkpoint,
            vocabulary,
            threads=threads,
            adapters=files.adapters,
            group=RankGroup(assignment.place, self._join_store(), device, self._site.host),
            progress=lambda done, total: self._show(f"loading: layer {done} of {total}"),
            trace_folder=assignment.version.trace_folder,
        )

    def _start_vllm(self, files: ModelFiles, vocabulary: Vocabulary, cleanup: ExitStack) -> "VllmRank":
        """Start vLLM if this is its node's first rank. Other ranks only hold their resources.

        Return the rank's pid, limits, weight bytes and engine. Only rank 0 has an engine.
        """
        from aviary.engine.vllm.loading import Host, start_rank  # Its HTTP client is slow to import.

        assignment, config, site = self._assignment, self._assignment.version.config, self._site
        if site.store_socket:  # It has kept the port at which vLLM's nodes meet.
            site.store_socket.close()
        meeting = assignment.store if isinstance(assignment.store, tuple) else None
        role = NodeRole(assignment.node_rank, assignment.nodes, site.host, meeting)
        variables = config.engine_config.env_vars
        environment = collective_variables(site.host) | foreign_environment(variables)
        if site.node != Site().node and "OMP_NUM_THREADS" not in variables:
            environment.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1 for an actor that reserves no CPU.
        host = Host(
            environment,
            count_threads(config, assignment.neighbours),
            cleanup,
            self._show,
            lambda reason: self._channel.send(Failed(reason, crashed=False)),
        )
        return start_rank(config, files, vocabulary, None if assignment.place_on_node else role, host)

    def _serve(self) -> None:
        """Run until the group hangs up: rank 0 runs the engine loop, and the other ranks follow it."""
        if not self._loop:  # vLLM does this rank's work.
            self._hung_up.wait()
        elif self._assignment.place.rank == 0:
            self._loop.run()
        else:
            assert isinstance(self._engine, Follower)
            self._engine.follow()

    def _join_store(self) -> Any:
        """Open the torch.distributed store at which the ranks meet, or return None for a lone rank."""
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
        """Report the bytes downloaded as the worker's activity."""
        self._show(f"downloading: {format_bytes(done)}" + (f" of {format_bytes(total)}" if total else ""))

    def _show(self, activity: str) -> None:
        """Set the activity that heartbeats report. Raise if the group has hung up, to stop the load."""
        if self._hung_up.is_set():
            raise AviaryError("Nobody waits for this worker any more.")
        self._activity = activity

    def _send_heartbeats(self) -> None:
        while not self._hung_up.is_set():
            progress = self._engine.progress() if self._engine else 0
            load, is_stepping = (self._loop.load, self._loop.is_stepping) if self._loop else (Load(), False)
            self._channel.send(Heartbeat(self._activity, progress, load, is_stepping, self._has_files))
            self._hung_up.wait(HEARTBEAT_S)

    def _read(self) -> None:
        """Pass the channel's messages to the engine loop, or the vocabulary to the loader, until it closes.

        Then stop the worker.
        """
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
