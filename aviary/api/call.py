"""One HTTP request's access to the models, on behalf of its key."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO, Any

from aviary.api.affinity import conversation_of
from aviary.api.images import fetch_images
from aviary.api.names import choose, list_aliases, rank
from aviary.api.notices import note_ignored, note_warnings
from aviary.api.records import annotate
from aviary.api.wire.positions import MAX_ID_JOBS, Progress, StreamPosition
from aviary.config.adapter_names import any_adapter_of
from aviary.config.service import ApiKey, ServiceConfig, owner_of
from aviary.engine.request import Conversation, Delta, Request
from aviary.errors import InvalidRequest, ModelNotFound, Overloaded, Unavailable, WeightsGone
from aviary.remote.estimates import measure_prompt
from aviary.service.backend import Backend, ModelCard, Run
from aviary.service.meter import Meter, new_meter
from aviary.service.metrics import FALLBACKS

_COUNT_IS_ESTIMATE = "The model is on another server, so this count is an estimate."


class RunOutput:
    """Iterates over a run's deltas, metering each one and adding up the usage."""

    def __init__(self, run: Run, meter: Meter, progress: Progress | None = None) -> None:
        """Wrap a started model request. `meter` charges its tokens, and `progress` makes its event ids."""
        self.prepared, self.progress, self.counts = run.prepared, progress, run.counts
        self.completion_tokens = 0
        self._run, self._meter = run, meter

    @property
    def cached_tokens(self) -> int:
        """The number of prompt tokens that came from the prefix cache."""
        return self._meter.cached_tokens

    async def __aiter__(self) -> AsyncIterator[tuple[int, Delta]]:
        """Yield each sequence's index and its new output, after charging the tokens to the API key."""
        deltas = self._run.deltas()
        async for index, delta in self.progress.follow(deltas) if self.progress else deltas:
            await self._meter.count(index, delta)
            self.completion_tokens += len(delta.tokens)
            yield index, delta

    async def whole(self) -> list[Delta]:
        """Wait for the request to finish, and return each sequence's whole output as one delta."""
        wholes = [Delta() for _ in self.prepared.jobs]
        async for index, delta in self:
            wholes[index].extend(delta)
        return wholes


@dataclass
class Call:
    """The context of one API request: its key, its response headers, and its access to the models."""

    backend: Backend
    service: ServiceConfig
    key: ApiKey | None = None
    body: Any = None
    headers: dict[str, str] = field(default_factory=dict)  # Added to the response.
    cleanup: ExitStack = field(default_factory=ExitStack)  # Runs however the request ends.
    keeps_answers: bool = True  # False for a batch's rows, whose answers go to its output file.
    open_file: Callable[[str, str], IO[bytes]] | None = None  # Opens an upload, by its owner and id.
    wants_ids: bool = False  # Whether the client asked for event ids, so that it can resume the stream.
    position: StreamPosition | None = None  # Where to resume, parsed from Last-Event-ID.
    served: str = field(default="", init=False)  # The model that `start` found, for the answer to name.
    _behind_aliases: set[str] = field(default_factory=set, init=False)  # A key may use what its aliases name.
    _is_admitted: bool = field(default=False, init=False)

    @cached_property
    def answer_id(self) -> str:
        """The response's id, without the protocol's prefix. A resumed stream keeps its original id."""
        return self.position.stream if self.position else f"{int(time.time()):08x}{secrets.token_hex(12)}"

    @property
    def created(self) -> int:
        """The response's creation time in Unix seconds, read from the start of its id."""
        return int(self.answer_id[:8], 16)

    def may_use(self, name: str) -> bool:
        """Return whether the request's API key may use this model, adapter or alias."""
        allowlists = self.key.allowlists if self.key else []
        if not allowlists or name in self._behind_aliases:
            return True
        card = self.backend.models().get(name)
        wildcard = any_adapter_of(str(card.parent)) if card and card.is_from_source else None
        return all(name in allowed or wildcard in allowed for allowed in allowlists)

    def models(self) -> list[ModelCard]:
        """Return the cards of the models and adapters that the request's API key may use."""
        return [card for card in self.backend.models().values() if self.may_use(card.id)]

    def aliases(self) -> dict[str, dict[str, float]]:
        """Return the aliases that the API key may use, as {alias: {model id: traffic share}}."""
        return {name: shares for name, shares in list_aliases(self.backend).items() if self.may_use(name)}

    def model(self, name: str, request: Request | None = None) -> ModelCard:
        """Return the card of a model or adapter id, or of the model that an alias picks for `request`.

        Raise ModelNotFound if there is none, or if the key may not use it.
        """
        cards = self.backend.models()
        spellings = name, name.replace("--", "/")  # As Aviary 0.2 spells it.
        card = next(
            (cards[spelling] for spelling in spellings if spelling in cards and self.may_use(spelling)), None
        )
        if card and not card.is_from_source:
            return card
        if shares := (aliases := self.aliases()).get(name):
            self._behind_aliases.update(shares)
            return cards[choose(shares, self._routing_key(request))]
        if card:
            return card
        listed = ", ".join([*(card.id for card in self.models()), *aliases])
        known = f"The models are: {listed}." if listed else "No model is deployed."
        raise ModelNotFound(f"The model {name[:200]!r} does not exist. {known}", param="model")

    def fallbacks(self, card: ModelCard, request: Request | None = None) -> list[ModelCard]:
        """Return the cards of a model's fallbacks that the key may use, in order. An adapter has none.

        An alias among them expands to all of its models.
        """
        if card.parent or not card.config.fallbacks:  # Another model would not answer as an adapter does.
            return []
        cards, aliases, names = self.backend.models(), list_aliases(self.backend), list[str]()
        for name in card.config.fallbacks:
            members = rank(aliases[name], self._routing_key(request)) if name in aliases else [name]
            names += [member for member in members if self.may_use(name) or self.may_use(member)]
        return [cards[name] for name in dict.fromkeys(names) if name in cards and name != card.id]

    def _routing_key(self, request: Request | None) -> bytes:
        """Return the bytes that pick one of an alias's models: the conversation's hash or the response id."""
        return (conversation_of(request) if request else None) or self.answer_id.encode()

    def ignore(self, *names: str) -> None:
        """List these request parameters in the x-aviary-ignored response header."""
        note_ignored(self.headers, names)

    async def admit(self, model: str, request: Request | None = None) -> ModelCard:
        """Resolve a model name to its card, and check the API key's rate limits and budget.

        Raise if the model is unknown or a limit is reached. Only an HTTP request's first call is counted, and
        adds the rate limit headers. Call this before any work.
        """
        card = self.model(model, request)
        annotate(model=card.id)
        if self.key and self.key.is_limited and not self._is_admitted:
            self.headers |= await self.backend.admit(self.key)
        self._is_admitted = True
        return card

    async def check_budget(self) -> None:
        """Raise if the key's budget is spent, without counting against its rate limits.

        It is for routes that store something and use no model.
        """
        if self.key and self.key.is_budgeted:
            await self.backend.admit(self.key.without_rate_limits())

    async def with_images(self, conversation: Conversation, param: str = "messages") -> Conversation:
        """Return the conversation with its linked and uploaded images fetched."""
        open_file = self.open_file and partial(self.open_file, owner_of(self.key))
        return await fetch_images(conversation, self.service.image_hosts, open_file, param)

    async def count_tokens(self, card: ModelCard, conversation: Conversation, param: str) -> int:
        """Return a chat prompt's token count. A remote model's is an estimate, with a warning header."""
        conversation = await self.with_images(conversation, param)
        if card.config.is_remote:
            note_warnings(self.headers, [_COUNT_IS_ESTIMATE])
            return measure_prompt(conversation).likely
        return len(await self.backend.tokenize(card.id, conversation, True))

    async def start(self, model: str, request: Request, *, is_stream: bool = False) -> RunOutput:
        """Check the API key's limits, start a request on its model or a fallback, and return its output.

        This fetches the images, resumes a stream from Last-Event-ID, adds response headers, and sets `served`
        to the model name that the response should give.
        """
        card, key, position = await self.admit(model, request), self.key, self.position
        has_ids = is_stream and self.wants_ids and len(request.prompts) * request.choices <= MAX_ID_JOBS
        candidates = [card, *self.fallbacks(card, request)]
        if position:  # Another server cannot repeat its tokens, so its streams have no ids.
            candidates = [candidate for candidate in candidates if not candidate.config.is_remote]
        if position and not (has_ids and candidates):
            raise InvalidRequest("Last-Event-ID needs the request whose stream had that id. Leave it out.")
        if position:
            request = replace(request, seen=position.seen, replica=position.replica)
        if isinstance(first := request.prompts[0], Conversation):
            request = replace(request, prompts=(await self.with_images(first, request.param),))
        request = replace(
            request,
            tenant=key.tenant if key else "",
            stream=self.answer_id if has_ids else "",
            is_streamed=is_stream or request.is_streamed,
        )
        asked = card
        card, run, meter = await self._start_or_fall_back(candidates, request)
        if card.id != asked.id:
            self.backend.counters.add(FALLBACKS, asked.id, label=card.id)
        self.served = model if model.replace("--", "/") == card.id else card.id
        self.ignore(*run.prepared.ignored)
        note_warnings(self.headers, run.prepared.warnings)
        has_ids = has_ids and not run.prepared.is_remote
        progress = (
            Progress(self.answer_id, run.replica, run.prepared, self.body, position) if has_ids else None
        )
        return RunOutput(run, meter, progress)

    async def _start_or_fall_back(
        self, candidates: list[ModelCard], request: Request
    ) -> tuple[ModelCard, Run, Meter]:
        """Start on the first healthy model that accepts, and return its card, the run and its usage meter.

        If none is healthy, wait for the first.
        """
        *others, last = [candidate for candidate in candidates if candidate.healthy] or candidates[:1]
        for candidate in others:
            with suppress(Overloaded, Unavailable):
                return await self._start_on(candidate, request)
        if last.config.is_remote and request.is_streamed:  # No other is left, so keep-alives may begin.
            request = replace(request, first_token_wait_s=self.service.keep_alive_s)
        try:
            return await self._start_on(last, request)
        except WeightsGone:  # While the request waited, its model may have been rolled over to a remote one.
            if self.position or not (now := self.backend.models().get(last.id)) or not now.config.is_remote:
                raise
            return await self._start_on(now, request)

    async def _start_on(self, card: ModelCard, request: Request) -> tuple[ModelCard, Run, Meter]:
        """Start a request on one model and charge for its prompt. Return the card, run and usage meter.

        The run and the meter are closed when the HTTP request ends.
        """
        meter = new_meter(self.backend, self.key, card, request)
        with ExitStack() as cleanup:
            cleanup.callback(meter.close)
            request = await meter.open()
            try:
                run = await self.backend.start(card.id, request)
            except asyncio.CancelledError:
                meter.count_abandoned()
                raise
            cleanup.callback(run.close)
            await meter.count_prompt(run)
            self.cleanup.push(cleanup.pop_all())
        return card, run, meter
