"""The server behind a remote model: its queue, its health and its connections."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import msgspec
from cachetools import TTLCache

from aviary.config.schema import ModelConfig
from aviary.engine.request import Conversation, Request, TokenCounts
from aviary.engine.tasks import ROUTES
from aviary.errors import AviaryError, InvalidRequest, UpstreamBusy, UpstreamFailed
from aviary.remote import anthropic_requests, openai_requests
from aviary.remote.answers import AnswerReader
from aviary.remote.anthropic_answers import MessageReader
from aviary.remote.connection import Connection
from aviary.remote.health import Cooldown, Health, UpstreamReport
from aviary.remote.openai_answers import EmbeddingReader, GenerationReader
from aviary.remote.outgoing import Outgoing, unsupported
from aviary.remote.refusals import retry_header
from aviary.workers.admission import Admission

if TYPE_CHECKING:
    import aiohttp

_REMEMBERED_WORKAROUNDS, _WORKAROUND_TTL_S = 256, 600
# Fingerprint prefixes of the servers that can report usage in every chunk.
_REPORT_RUNNING_USAGE = ("vllm", "aviary")
_LAST_EVENTS_S = 2

Interrupt = Callable[[AviaryError], None]


class Upstream:
    """One router's client of a remote model's server, with its concurrency limit and health."""

    def __init__(self, config: ModelConfig, key: str, on_change: Callable[[], None]) -> None:
        """Create one router's client for a remote model's server, with the API key `key`.

        `on_change` is called when a cooldown, the pause after repeated failures or Retry-After, starts or
        ends.
        """
        self.config, self.remote, self.key = config, config.remote, key
        self.health = Health(self.remote, on_change)
        self.needed_workarounds = TTLCache[Hashable, bool](_REMEMBERED_WORKAROUNDS, _WORKAROUND_TTL_S)
        self._runs: set[Interrupt] = set()
        self._connection = Connection(self.remote, key)
        self._admission = Admission()
        self._slots = asyncio.Semaphore(config.deployment_config.max_ongoing_requests)
        self._running, self._is_idle = 0, asyncio.Event()
        self._reports_running_usage = False

    def refuse_if_paused(self, known_cooldown: Cooldown | None) -> None:
        """Raise UpstreamBusy or UpstreamFailed while a Retry-After wait from the upstream is running.

        `known_cooldown` is the wait, if any, that other routers have reported.
        """
        for cooldown in (self.health.cooldown, known_cooldown):
            if cooldown and cooldown.is_asked and cooldown.seconds_left > 0:
                kind = UpstreamBusy if cooldown.is_busy else UpstreamFailed
                raise kind(cooldown.cause, headers=retry_header(cooldown.seconds_left))

    def add_run(self, interrupt: Interrupt, cleanup: ExitStack) -> None:
        """Track a request as in flight until `cleanup` closes. `close` calls `interrupt` to abort it."""
        self._runs.add(interrupt)
        cleanup.callback(self._forget, interrupt)

    async def take_place(self, request: Request, cleanup: ExitStack) -> None:
        """Wait for a concurrency slot, or raise if the queue is full. Closing `cleanup` releases it."""
        cleanup.enter_context(self._admission.hold(request.tenant, 1, self.config.deployment_config))
        await self._slots.acquire()
        self._running += 1
        cleanup.callback(self._release_slot)

    def report(self) -> UpstreamReport:
        """Return this router's counts of running and queued requests, and the cooldown."""
        return UpstreamReport(self._running, len(self._runs) - self._running, self.health.cooldown)

    async def post(self, outgoing: Outgoing) -> "aiohttp.ClientResponse":
        """POST a request, adding the upstream's model name and the model file's `extra_body`."""
        body = {"model": self.config.engine_config.checkpoint} | outgoing.body
        if extra := self.remote.extra_body:  # A request's own field wins, but a null removes even that.
            body = {
                name: value for name, value in (extra | body).items() if extra.get(name, True) is not None
            }
        return await self._connection.post(outgoing.path, msgspec.json.encode(body))

    def new_reader(self, request: Request, outgoing: Outgoing, counts: TokenCounts) -> AnswerReader:
        """Return a response parser for the upstream's protocol and the request's task."""
        kind = EmbeddingReader if request.task == "embed" else GenerationReader
        reader: type[AnswerReader] = MessageReader if self.remote.protocol == "anthropic" else kind
        return reader(outgoing, len(request.prompts) * request.choices, counts)

    def note_success(self, server: str) -> None:
        """Reset the failure count, and end a cooldown that failures caused.

        The system fingerprint `server` decides whether later streams ask for usage in every chunk.
        """
        self._reports_running_usage = server.startswith(_REPORT_RUNNING_USAGE)
        self.health.note_answer()
        self.health.note_success()

    async def await_runs(self, timeout_s: float) -> None:
        """Wait until no run is unfinished, for at most `timeout_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._runs:
                    self._is_idle.clear()
                    await self._is_idle.wait()

    async def close(self, error: AviaryError) -> None:
        """End the unfinished runs with an error, and close the connections."""
        for interrupt in self._runs:
            interrupt(error)
        await self.await_runs(_LAST_EVENTS_S)
        await self._connection.close()

    def _release_slot(self) -> None:
        """Count one running request less, and let a queued one start."""
        self._running -= 1
        self._slots.release()

    def _forget(self, interrupt: Interrupt) -> None:
        """Stop tracking the request that has this `interrupt`, and wake `await_runs` if it was the last."""
        self._runs.discard(interrupt)
        if not self._runs:
            self._is_idle.set()

    def write(self, request: Request) -> Outgoing:
        """Return a request in the upstream's protocol, without sending it. Raise if it is unsupported."""
        config, task = self.config, self.config.engine_config.task
        if request.task not in ([task] if task else ["generate", "embed"]):
            advice = f" Use it with {ROUTES[task]}." if task else ""
            raise InvalidRequest(f"{config.model_id} cannot {request.task}.{advice}", param="model")
        if request.beam_width > 1 or request.prompt_logprobs is not None:
            raise unsupported("beam_width" if request.beam_width > 1 else "prompt_logprobs", config)
        if self.remote.protocol == "anthropic":
            outgoing = anthropic_requests.write_request(request, config)
            outgoing.body |= {"stream": True} if request.is_streamed else {}
        else:
            outgoing = openai_requests.write_request(request, config)
            if request.is_streamed:  # With running counts, a stream that is cut off is counted exactly.
                openai_requests.ask_for_stream(outgoing, with_running_usage=self._reports_running_usage)
        may_truncate = isinstance(chat := request.prompts[0], Conversation) and chat.may_truncate
        outgoing.ignored += ["priority"] * bool(request.priority) + ["truncation"] * may_truncate
        outgoing.ignored += ["prediction"] * bool(request.prediction)
        return outgoing
