"""The `Engine` that delegates its jobs to a running vLLM server."""

import asyncio
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from aviary.config.schema import ModelConfig
from aviary.engine.interface import Load, within_context
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job, Sampling
from aviary.engine.sampling.grammar import GrammarCompiler
from aviary.engine.vllm.adapters import projection_shapes, refuse_misfit
from aviary.engine.vllm.client import Gauges, VllmClient, VllmLost
from aviary.engine.vllm.dispatch import Dispatcher, VllmJob
from aviary.engine.vllm.embedding import VllmEmbedder
from aviary.engine.vllm.generating import VllmGeneration
from aviary.engine.vllm.process import VllmProcess
from aviary.engine.vllm.requests import adapter_name
from aviary.engine.vllm.sizing import expected_limits, reported_limits, weight_bytes
from aviary.engine.vllm.support import refuse_unsupported
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError, SetupError, Unavailable, WeightsGone
from aviary.loop_thread import LoopThread
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec

_START_POLL_S, _POLL_S = 0.1, 0.5
_GAUGES_S = 5  # Metrics cost vLLM some milliseconds, so they are read seldom while tokens show its progress.
_EXIT_WAIT_S = 1  # How long to wait for a vLLM that has hung up to exit and say why.


class VllmEngine:
    """An engine backed by a vLLM server. Calls run on a thread, and `step` collects their output."""

    kernels = "vllm"

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        process: VllmProcess,
        on_loss: Callable[[str], None],
    ) -> None:
        """Start the event loop's thread, with a client for the socket of a vLLM `process`. Call `start` next.

        `on_loss` gets the reason if vLLM stops answering.
        """
        self._config, self._vocabulary, self._process, self._on_loss = config, vocabulary, process, on_loss
        self.limits: Limits = expected_limits(config, checkpoint)
        self.weight_bytes = weight_bytes(config, checkpoint)
        self.is_unanswered = False
        self._embedder: VllmEmbedder | None = None
        if not self.limits.kv_tokens:
            self._embedder = VllmEmbedder(
                self.limits.max_sequences, read_embedding_spec(checkpoint).dimensions
            )
        self._grammars, self._adapters = GrammarCompiler(vocabulary), {""}
        self._slots: dict[int, str] = {}  # The names of the on-demand adapters, by slot.
        self._shapes = projection_shapes(checkpoint) if config.engine_config.lora_source else None
        self._unfinished: set[Hashable] = set()
        self._arrivals: dict[Hashable, tuple[VllmJob, int]] = {}
        self._outputs: SimpleQueue[dict[Hashable, Delta]] = SimpleQueue()
        self._gauges, self._gauge_changes = Gauges(), 0
        self._losing: asyncio.Task[None] | None = None
        self._thread = LoopThread()
        self._thread.call(self._open())

    def start(self, adapters: dict[str, Path], check: Callable[[], None]) -> None:
        """Wait until vLLM is healthy, warm it up, load the `adapters`, and start watching its health.

        `check` is called during the wait, and may raise. Raise SetupError if vLLM fails.
        """
        while not self._thread.call(self._client.is_healthy()):
            check()
            with suppress(TimeoutError):
                raise SetupError(self._process.ended.result(_START_POLL_S))
        try:
            self._thread.call(self._warm_up())
            for name, folder in adapters.items():
                self.load_adapter(name, folder)
        except VllmLost:
            raise SetupError(self._thread.call(self._explain_loss())) from None
        except AviaryError as error:
            raise SetupError(str(error)) from None
        self._process.has_requests = True
        self._watching = self._thread.start(self._watch())

    def close(self) -> None:
        """Close the connection and its thread, without reporting a loss. The process is left running."""
        self._on_loss = lambda _: None
        self._thread.call(self._client.close())
        self._thread.stop()

    def load_adapter(self, name: str, folder: Path) -> None:
        """Serve a LoRA adapter from now on. Call it from any thread."""
        try:
            self._thread.call(self._client.load_adapter(adapter_name(name), folder))
        except AviaryError as error:
            raise SetupError(f"The adapter {name} cannot be loaded. {error}") from None
        self._adapters.add(name)

    def load_into_slot(self, slot: int, name: str, folder: Path) -> Callable[[], None]:
        """Validate an adapter, and load it into vLLM in place of the slot's last one, as an `AdapterLoader`.

        The callback that it returns does nothing.
        """
        refuse_misfit(folder, self._shapes)
        try:
            if evicted := self._slots.pop(slot, None):
                self._unload_adapter(evicted)
            self.load_adapter(name, folder)
        except VllmLost:
            raise Unavailable("Its worker was lost. Send the request again.") from None
        self._slots[slot] = name
        return lambda: None

    def _unload_adapter(self, name: str) -> None:
        self._adapters.remove(name)
        self._thread.call(self._client.unload_adapter(adapter_name(name)))

    def prepare(self, job: Job) -> VllmJob:
        """Check that vLLM can run a job, compile its grammar, and return it with its coroutine function."""
        if self._embedder:
            return VllmJob(job, partial(self._embedder.embed, job))
        if job.adapter not in self._adapters:
            raise WeightsGone(f"This worker does not have the adapter {job.adapter!r}.")
        refuse_unsupported(job, self._config)  # It may have begun on the native engine.
        job = within_context(job, self.limits)
        matcher = self._grammars.compile(job.sampling.grammar) if job.sampling.grammar else None
        speculates = bool(self._config.engine_config.speculation)
        return VllmJob(job, VllmGeneration(job, self._vocabulary, matcher, speculates=speculates).run)

    def add(self, key: Hashable, prepared: VllmJob, index: int = 0) -> None:
        """Queue a prepared job under `key`. The next `step` hands it to the dispatcher."""
        self._unfinished.add(key)
        self._arrivals[key] = prepared, index

    def abort(self, key: Hashable) -> None:
        """Drop a job, and cancel its call to vLLM."""
        self._unfinished.discard(key)
        if not self._arrivals.pop(key, None):
            self._thread.soon(self._dispatcher.remove, key)

    def step(self) -> list[tuple[Any, Delta]]:
        """Dispatch the new jobs, wait for output or `wake`, and return each job's key with its delta."""
        if self._arrivals:
            arrivals, self._arrivals = self._arrivals, {}
            self._thread.soon(self._dispatcher.add, arrivals)
        deltas: dict[Hashable, Delta] = {}
        must_wait = bool(self._unfinished)
        while must_wait or not self._outputs.empty():
            outputs, must_wait = self._outputs.get(), False
            for key, delta in outputs.items():
                if key in self._unfinished and (earlier := deltas.setdefault(key, delta)) is not delta:
                    earlier.extend(delta)
        self._unfinished -= {key for key, delta in deltas.items() if delta.is_last}
        return list(deltas.items())

    def wake(self) -> None:
        """Make a waiting `step` return now. Call it from any thread."""
        self._outputs.put({})

    def load(self) -> Load:
        """Return the job counts, with the cache use and the counters that vLLM last reported."""
        gauges, unfinished = self._gauges, len(self._unfinished)
        running = min(unfinished, self.limits.max_sequences)
        return Load(
            running=running,
            queued=unfinished - running,
            kv_tokens_in_use=round(gauges.kv_share_in_use * gauges.kv_tokens) if running else 0,
            preemptions=gauges.preemptions + self._dispatcher.preemptions,
            draft_tokens=gauges.draft_tokens,
            accepted_tokens=gauges.accepted_tokens,
        )

    def progress(self) -> int:
        """Return a counter that grows with each delta, and with each change in vLLM's metrics."""
        return self._dispatcher.deltas + self._gauge_changes

    async def _open(self) -> None:
        """Create the HTTP client and the dispatcher, on the event loop's thread."""
        self._client = VllmClient(self._process.socket)
        self._dispatcher = Dispatcher(self._client, self.limits.max_sequences, self._outputs.put, self._lose)

    async def _warm_up(self) -> None:
        """Read vLLM's limits, and run a job: vLLM compiles its sampler, and may fail, only at the first."""
        self._gauges = await self._client.gauges()
        self.limits = reported_limits(
            self._config, self.limits, await self._client.context(), self._gauges.kv_tokens
        )
        first = Job(prompt=(0,), sampling=Sampling(max_tokens=2, top_p=0.9, ignore_eos=True))
        await self.prepare(first).run(self._client, lambda _: None)

    async def _watch(self) -> None:
        """Poll vLLM's health and metrics until it is lost, and then report that.

        So the watchdog sees a freeze, and a long prompt's progress.
        """
        deltas, read_at = 0, 0.0
        while True:
            await asyncio.sleep(_POLL_S)
            is_quiet, deltas = deltas == self._dispatcher.deltas, self._dispatcher.deltas
            is_busy = self._dispatcher.sent > 0
            self.is_unanswered = True
            with suppress(VllmLost, AviaryError):  # The next health check finds out if vLLM has died.
                if is_busy and (is_quiet or time.monotonic() - read_at > _GAUGES_S):
                    gauges, read_at = await self._client.gauges(), time.monotonic()
                    self._gauge_changes += gauges != self._gauges
                    self._gauges = gauges
            if is_quiet and not await self._client.is_healthy():
                return self._lose()
            self.is_unanswered = False

    def _lose(self) -> None:
        """Report, once, that vLLM has gone, with the reason from its log."""

        async def report() -> None:
            """Wait for the reason for the loss, and pass it to `on_loss`."""
            reason = await self._explain_loss()
            self._on_loss(reason)

        self._losing = self._losing or asyncio.create_task(report())

    async def _explain_loss(self) -> str:
        """Return why vLLM stopped answering, after a short wait for it to exit."""
        ended = self._process.ended
        await asyncio.wait([asyncio.shield(asyncio.wrap_future(ended))], timeout=_EXIT_WAIT_S)
        return ended.result() if ended.done() else self._process.explain("vLLM's engine failed")
