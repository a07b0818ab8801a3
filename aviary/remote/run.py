"""Runs one request against an upstream, from its first attempt to its last delta."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import msgspec

from aviary.engine.inputs.allowance import BUDGET_WARNING
from aviary.engine.request import Delta, Job, Prepared, Request, Sampling, TokenCounts
from aviary.errors import AviaryError, UpstreamBusy, UpstreamFailed, UpstreamTimeout
from aviary.remote import refusals
from aviary.remote.answers import AnswerReader, ProtocolViolation, ReportedError
from aviary.remote.connection import Broken, EventSplitter, read_all, read_some
from aviary.remote.estimates import UPSTREAM_ANSWER_TOKENS, measure_prompts
from aviary.remote.outgoing import Workaround
from aviary.remote.upstream import Upstream

if TYPE_CHECKING:
    import aiohttp

_MAX_BYTES, _MAX_BYTES_PER_JOB = 32_000_000, 100_000  # For a whole answer, or for one event.
_MAX_ERROR_BYTES = 16_000_000  # A refusal may quote the whole request.
# How long to wait for usage after the last finish reason, and for the stream's end after its last event.
_USAGE_WAIT_S, _CLOSING_WAIT_S = 5, 0.25
_FIRST_RETRY_S, _MAX_RETRY_S = 0.25, 8
_NOT_RETRIED = range(300, 408)
_ESTIMATE_WARNING = "The model's server reported no usage, so it is an estimate."
_SHOWN_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class RemoteRun:
    """A request to a remote model. Call `begin`, read `deltas`, and then `close`."""

    prepared: Prepared
    replica = ""
    _reader: AnswerReader
    _events: EventSplitter | None

    def __init__(self, upstream: Upstream, request: Request) -> None:
        """Convert the request to the upstream's protocol, or raise if it cannot be. Nothing is sent yet."""
        self.counts: TokenCounts = TokenCounts()
        self.cleanup = ExitStack()
        self._upstream, self._request, self._outgoing = upstream, request, upstream.write(request)
        self._model, self._jobs = upstream.config.model_id, len(request.prompts) * request.choices
        self._wait_s = upstream.remote.longest_wait_s(is_stream=request.is_streamed)
        self._response: aiohttp.ClientResponse | None = None
        self._deltas: list[tuple[int, Delta]] = []
        self._is_over = False
        self._is_worth_retrying = True
        self._deadline = 0.0
        self._interruption: AviaryError | None = None
        self._waiting: asyncio.Timeout | None = None

    async def begin(self) -> None:
        """Wait for a concurrency slot, send the request with retries, and wait for the first output.

        This sets `prepared`, with the prompt's token count and any warnings. If it raises, nothing has
        reached the client, so a fallback model can still answer.
        """
        self._upstream.add_run(self.interrupt, self.cleanup)
        try:
            async with asyncio.timeout(None) as self._waiting:
                await self._upstream.take_place(self._request, self.cleanup)
                await self._attempt_with_retries()
        except TimeoutError:
            assert self._interruption
            raise self._interruption from None
        finally:
            self._waiting = None
        body = self._outgoing.body
        sampling = Sampling(max_tokens=0, **{name: body[name] for name in _SHOWN_SAMPLING if name in body})
        wanted, affordable = self._request.sampling.max_tokens, self._request.affordable_tokens
        warnings = {
            _ESTIMATE_WARNING: self._is_over and not self.counts.is_reported,
            BUDGET_WARNING: affordable is not None and affordable < (wanted or UPSTREAM_ANSWER_TOKENS),
        }
        self.prepared = Prepared(
            jobs=(Job(prompt=(), sampling=sampling),) * self._jobs,
            prompt_tokens=self.counts.prompt,
            ignored=tuple(self._outgoing.ignored),
            warnings=tuple(warning for warning, applies in warnings.items() if applies),
            is_remote=True,
        )

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield (choice index, delta) as the upstream's output arrives. Its failures raise an AviaryError."""
        while True:
            for delta in self._deltas:
                yield delta
            if self._is_over:
                return
            self._deadline = asyncio.get_running_loop().time() + self._wait_s
            try:
                await self._read_deltas()
            except Exception as failure:
                error = self._translate_failure(failure)
                for delta in self._reader.take_deltas():  # They came in the same packet as the failure.
                    yield delta
                raise error from None

    def interrupt(self, error: AviaryError) -> None:
        """End the run with an error, from outside its own task."""
        self._interruption = error
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)
        elif self._response:
            self._response.close()

    def close(self) -> None:
        """Close the response, and release the run's concurrency slot."""
        self._hang_up()
        self.cleanup.close()

    async def _attempt_with_retries(self) -> None:
        """Send the request, retrying transient failures with backoff and any short Retry-After."""
        for retry in range(self._upstream.remote.retries):
            try:
                return await self._attempt()
            except (UpstreamFailed, UpstreamBusy):
                cooldown = self._upstream.health.cooldown
                asked_s = cooldown.seconds_left if cooldown and cooldown.is_asked else 0
                if not self._is_worth_retrying or asked_s > _MAX_RETRY_S:
                    raise
            backoff_s = min(_FIRST_RETRY_S * 2**retry, _MAX_RETRY_S)
            await asyncio.sleep(asked_s + random.uniform(0.5, 1) * backoff_s)
        return await self._attempt()

    async def _attempt(self) -> None:
        """Make one attempt, and read until its first output, or a stream's `first_token_wait_s` ends."""
        upstream, loop = self._upstream, asyncio.get_running_loop()
        upstream.health.note_attempt()
        self._deadline = loop.time() + self._wait_s
        self.counts = TokenCounts(prompt=measure_prompts(self._request).likely)
        self._reader = upstream.new_reader(self._request, self._outgoing, self.counts)
        with self._translating_failures():
            kind = (await self._post()).content_type
            is_stream = kind == "text/event-stream" or (
                self._request.is_streamed and not kind.endswith("json")
            )
            self._events = EventSplitter(self._max_response_bytes) if is_stream else None
            patience = asyncio.timeout(self._request.first_token_wait_s if is_stream else None)
            try:
                async with patience:
                    await self._read_deltas()
            except TimeoutError:
                if not patience.expired():
                    raise

    async def _post(self) -> "aiohttp.ClientResponse":
        """POST the request, and return the 200 response, or raise the AviaryError that the client should see.

        If the upstream rejects a field that has a workaround, such as dropping it, the body is edited and
        sent again. An edit that helped is applied up front to later requests.
        """
        upstream, outgoing = self._upstream, self._outgoing
        for known in [each for each in outgoing.workarounds if each.memo in upstream.needed_workarounds]:
            self._apply_workaround(known)
        last: Workaround | None = None
        while True:
            async with asyncio.timeout_at(self._deadline):
                self._response = response = await upstream.post(outgoing)
            if response.status not in refusals.CALLERS_MISTAKES:
                break
            error = refusals.read_error(await read_all(response, self._deadline, _MAX_ERROR_BYTES))
            if not (last := _find_workaround(outgoing.workarounds, error)):
                raise refusals.as_callers_mistake(self._model, error, upstream.key)
            self._apply_workaround(last)
        if response.status != 200:
            raise self._note_refusal(response)
        if last and last.memo:  # Only the last one is known to have made the difference.
            upstream.needed_workarounds[last.memo] = True
        return response

    def _apply_workaround(self, workaround: Workaround) -> None:
        """Apply one edit to the request's body for an upstream that rejects it as it is.

        The edit is not tried again, and the parameters that it drops are listed as ignored.
        """
        workaround.change()
        self._outgoing.workarounds.remove(workaround)
        self._outgoing.ignored += workaround.ignored

    def _note_refusal(self, response: "aiohttp.ClientResponse") -> AviaryError:
        """Record an HTTP error response as an upstream failure, and return the error for the client.

        It also sets whether that status is worth a retry.
        """
        asked_s = refusals.retry_after_s(response.headers)
        error = refusals.as_failure(self._model, response.status, asked_s)
        self._upstream.health.note_failure(str(error), asked_s, is_busy=response.status == 429)
        self._is_worth_retrying = response.status not in _NOT_RETRIED
        return error

    @property
    def _max_response_bytes(self) -> int:
        """The size limit of a whole response or of one stream event, which grows with the choices."""
        return _MAX_BYTES + self._jobs * _MAX_BYTES_PER_JOB

    async def _read_deltas(self) -> None:
        """Read the response until there are new deltas, and put them in `_deltas`.

        The last ones come once the response has ended, which sets `_is_over` and counts as a success.
        """
        assert self._response
        reader, self._deltas = self._reader, []
        if not self._events:
            reader.read_body(await read_all(self._response, self._deadline, self._max_response_bytes))
            if not reader.has_finished:
                raise ProtocolViolation("it lacks a choice or an embedding that was asked for")
        while self._events and not (reader.is_done or reader.has_finished):
            progress = reader.progress
            if not await self._read_events():
                break
            if not reader.has_finished and (deltas := reader.take_deltas()):
                self._deltas = deltas
                return self._upstream.health.note_answer()
            if reader.progress != progress:
                self._deadline = asyncio.get_running_loop().time() + self._wait_s
        if not reader.has_finished:
            raise Broken("ended its stream before the answer was whole")
        await self._read_ending()
        reader.end()
        self._deltas, self._is_over = reader.take_deltas(), True
        return self._upstream.note_success(reader.server)

    async def _read_events(self) -> bool:
        """Feed the stream's next bytes to the reader as events, and return False at the stream's end."""
        assert self._response and self._events
        content = await read_some(self._response, self._deadline)
        for data in self._events.push(content or b"\n\n"):
            self._reader.read_event(data)
        return bool(content)

    async def _read_ending(self) -> None:
        """After the answer is complete, read the usage and drain the response to free its connection."""
        now = asyncio.get_running_loop().time
        self._deadline = now() + min(self._wait_s, _USAGE_WAIT_S)
        with suppress(Broken, TimeoutError, ReportedError, ValueError):
            while self._events and now() < self._deadline:
                if self._reader.is_done:
                    self._deadline = min(self._deadline, now() + _CLOSING_WAIT_S)
                if not await self._read_events():
                    break

    @contextmanager
    def _translating_failures(self) -> Iterator[None]:
        """Turn a timeout, broken connection or bad response in the block into an error for the client.

        The response is closed, and the failure counts against the upstream's health.
        """
        try:
            yield
        except Exception as failure:
            raise self._translate_failure(failure) from None

    def _translate_failure(self, failure: Exception) -> Exception:
        """Close the response, and return the exception to raise to the client in place of `failure`.

        A timeout, broken connection or bad response becomes UpstreamFailed, and counts against the upstream's
        health. After `interrupt`, its error is returned instead. Any other exception comes back unchanged.
        """
        self._hang_up()
        kind, words = UpstreamFailed, ""
        match failure:
            case _ if self._interruption:
                return self._interruption
            case TimeoutError():
                kind, cause = UpstreamTimeout, f"sent no more of its answer within {self._wait_s:g} s"
            case Broken():
                cause = str(failure)
            case ReportedError():
                cause = "reported an error"
                words = f" It says: {refusals.describe_error(failure.error, self._upstream.key)}"
            case ProtocolViolation() | msgspec.DecodeError() | UnicodeDecodeError() | RecursionError():
                what = (
                    failure
                    if isinstance(failure, ProtocolViolation)
                    else "it is not the JSON that was expected"
                )
                cause = f"did not answer in the {self._upstream.remote.protocol} protocol: {what}"
            case _:
                return failure
        self._upstream.health.note_failure(message := f"The server behind {self._model} {cause}.")
        return kind(message + words)

    def _hang_up(self) -> None:
        """Close the response.

        That stops an unfinished one upstream, and frees a finished one's connection.
        """
        if self._response:
            self._response.close()


def _find_workaround(workarounds: list[Workaround], error: Any) -> Workaround | None:
    """Return the first workaround whose pattern matches the upstream's error, or None."""
    words = str(error)[:10_000]
    return next((each for each in workarounds if re.search(each.error_pattern, words, re.IGNORECASE)), None)
