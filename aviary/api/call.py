"""One HTTP request's access to the models, on behalf of its key."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO, Any

from aviary.api.backend import Backend, ModelCard, Run
from aviary.api.images import fetch_images
from aviary.api.notices import note_ignored, note_warnings
from aviary.api.records import annotate
from aviary.api.wire.bookmarks import MOST_JOBS, Bookmark, Progress
from aviary.config.service import ApiKey, ServiceConfig, owner_of
from aviary.engine.request import Conversation, Delta, Request
from aviary.errors import InvalidRequest, ModelNotFound


class RunOutput:
    """A run's deltas, and the usage that they add up to."""

    def __init__(self, run: Run, choices: int, progress: Progress | None = None) -> None:
        self.prepared, self.progress = run.prepared, progress
        self.completion_tokens = 0
        self._run, self._choices = run, choices
        self._cached: dict[int, int] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    async def __aiter__(self) -> AsyncIterator[tuple[int, Delta]]:
        deltas = self._run.deltas()
        async for index, delta in self.progress.follow(deltas) if self.progress else deltas:
            self.completion_tokens += len(delta.tokens)
            if index % self._choices == 0:
                self._cached.setdefault(index, delta.cached_tokens)
            yield index, delta

    async def whole(self) -> list[Delta]:
        """Wait for the end, and return one delta for each job."""
        wholes = [Delta() for _ in self.prepared.jobs]
        async for index, delta in self:
            wholes[index].extend(delta)
        return wholes


@dataclass
class Call:
    backend: Backend
    service: ServiceConfig
    key: ApiKey | None = None
    body: Any = None
    headers: dict[str, str] = field(default_factory=dict)  # For the response.
    cleanup: ExitStack = field(default_factory=ExitStack)  # Runs however the request ends.
    keeps_answers: bool = True  # A batch's rows have their own file.
    open_file: Callable[[str, str], IO[bytes]] | None = None
    bookmark: Bookmark | None = None  # From Last-Event-ID.
    _is_admitted: bool = field(default=False, init=False)

    @cached_property
    def answer_id(self) -> str:
        """It follows a protocol's prefix. A stream that goes on keeps its own."""
        return self.bookmark.stream if self.bookmark else f"{int(time.time()):08x}{secrets.token_hex(12)}"

    @property
    def created(self) -> int:
        return int(self.answer_id[:8], 16)

    def models(self) -> list[ModelCard]:
        allowed = self.key.models if self.key else None
        return [card for card in self.backend.models().values() if allowed is None or card.id in allowed]

    def model(self, name: str) -> ModelCard:
        """A model that the key may not use looks like one that does not exist."""
        cards, allowed = self.backend.models(), self.key.models if self.key else None
        for spelt in (name, name.replace("--", "/")):  # As Aviary 0.2 spells it.
            if spelt in cards and (allowed is None or spelt in allowed):
                return cards[spelt]
        listed = ", ".join(card.id for card in self.models())
        known = f"The models are: {listed}." if listed else "No model is deployed."
        raise ModelNotFound(f"The model {name[:200]!r} does not exist. {known}", param="model")

    def ignore(self, *names: str) -> None:
        note_ignored(self.headers, names)

    async def admit(self, model: str) -> ModelCard:
        """Call before any work. A request counts against its key's limits once."""
        card, key = self.model(model), self.key
        annotate(model=card.id)
        if key and (key.requests_per_minute or key.tokens_per_minute) and not self._is_admitted:
            self.headers |= await self.backend.admit(key)
        self._is_admitted = True
        return card

    async def with_images(self, conversation: Conversation, param: str = "messages") -> Conversation:
        open_file = self.open_file and partial(self.open_file, owner_of(self.key))
        return await fetch_images(conversation, self.service.image_hosts, open_file, param)

    async def start(self, model: str, request: Request, *, has_ids: bool = False) -> RunOutput:
        """With `has_ids`, the answer is a stream that its client may go on with."""
        card, key, mark = await self.admit(model), self.key, self.bookmark
        has_ids = has_ids and len(request.prompts) * request.choices <= MOST_JOBS
        if mark and not has_ids:
            raise InvalidRequest("Last-Event-ID needs the request whose stream had that id. Leave it out.")
        if mark:
            request = replace(request, seen=mark.seen, replica=mark.replica)
        if isinstance(first := request.prompts[0], Conversation):
            request = replace(request, prompts=(await self.with_images(first, request.param),))
        request = replace(request, tenant=key.tenant if key else "", stream=self.answer_id if has_ids else "")
        run = await self.backend.start(card.id, request)
        self.cleanup.callback(run.close)
        self.ignore(*run.prepared.ignored)
        note_warnings(self.headers, run.prepared.warnings)
        progress = Progress(self.answer_id, run.replica, run.prepared, mark) if has_ids else None
        output = RunOutput(run, request.choices, progress)
        if key and key.tokens_per_minute:
            self.backend.charge(key, run.prepared.prompt_tokens)
            self.cleanup.callback(lambda: self.backend.charge(key, output.completion_tokens))
        return output
