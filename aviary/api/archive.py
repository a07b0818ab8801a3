"""Keeps answers for their key to fetch again: in the state if it asked for that, and otherwise in memory."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache

from pydantic_core import from_json, to_json

from aviary.api.answer_files import (
    RETENTION_S,
    AnswerFiles,
    Base,
    SavedAnswer,
    SavedInput,
    age_s,
    delete_expired,
)
from aviary.api.call import Call
from aviary.api.wire.encoding import Json, encode_whole
from aviary.api.wire.positions import Progress, replay_mismatch_error
from aviary.config.service import ServiceConfig, owner_of
from aviary.errors import InvalidRequest, NotFound
from aviary.storage.store import StorageError
from aviary.storage.stores import open_store

logger = logging.getLogger(__name__)

_SWEEP_S = 3600

_open_cached_store = lru_cache(16)(open_store)


class Archive:
    """Saves and loads one key's answers of one kind. Another key's answer is reported as missing."""

    def __init__(self, call: Call, prefix: str) -> None:
        """Open the stored responses of the request's API key whose ids begin with `prefix`, as "resp_"."""
        self._call, self._prefix, self._owner = call, prefix, owner_of(call.key)

    async def refuse_deleted(self) -> None:
        """Raise InvalidRequest if the call resumes a stream whose stored answer has been deleted."""
        if self._call.position:
            await self._find_undeleted(self._prefix + self._call.answer_id)

    async def save(
        self, body: Json, given: SavedInput | None, progress: Progress | None, *, is_lasting: bool
    ) -> None:
        """Save a response and its input `given`: on disk or S3 if `is_lasting`, else in memory for an hour.

        `progress` is given for a resumable stream. If that was saved before, the first copy stays, and
        Unavailable is raised if the tokens differ.
        """
        name, answer = body["id"], SavedAnswer(body, progress.checksum if progress else None)
        if progress and (first := await self._find_undeleted(name)):
            if first.checksum not in ("", answer.checksum):
                raise replay_mismatch_error()
        elif is_lasting:
            await asyncio.to_thread(lambda: self._files.write(name, answer, given or SavedInput([])))
        else:
            if given:
                # A line for each item, since the memory keeps a common beginning only once.
                lines = map(to_json, [*given.items, given.bases])
                await self._call.backend.remember(self._owner, f"{name}.input", b"\n".join(lines))
            await self._call.backend.remember(self._owner, name, await encode_whole(answer._asdict()))

    async def load(self, name: str, param: str | None = None) -> Json:
        """Return the saved response with the id `name`, or raise NotFound for the request field `param`."""
        answer = await self._find(name)
        if not (answer and answer.body):
            raise _not_stored_error(name, param)
        return answer.body

    async def load_input(self, name: str, param: str | None = None) -> SavedInput:
        """Return the input items of a saved answer, or raise NotFound."""
        if self._may_exist(name):
            if stored := await asyncio.to_thread(lambda: self._files.read_input(name)):
                return stored
            if held := await self._call.backend.recall(self._owner, f"{name}.input"):
                *items, bases = map(from_json, held.split(b"\n"))
                return SavedInput(items, tuple(map(Base._make, bases)))
        raise _not_stored_error(name, param)

    async def delete(self, name: str) -> None:
        """Delete a saved response and its input from storage and from memory, or raise NotFound."""
        answer = await self._find(name)
        if not (answer and answer.body):
            raise _not_stored_error(name, None)
        await asyncio.to_thread(lambda: self._files.delete(name, answer.checksum))
        for entry in (name, f"{name}.input"):
            await self._call.backend.remember(self._owner, entry, None)

    async def _find(self, name: str) -> SavedAnswer | None:
        """Return a saved response from storage or else memory, or None. A deleted one's body is None."""
        if not self._may_exist(name):
            return None
        if stored := await asyncio.to_thread(lambda: self._files.read_answer(name)):
            return stored
        held = await self._call.backend.recall(self._owner, name)
        return SavedAnswer(**json.loads(held)) if held else None

    async def _find_undeleted(self, name: str) -> SavedAnswer | None:
        """Return a saved answer, or None if there is none. Raise InvalidRequest if it was deleted."""
        if (answer := await self._find(name)) and not answer.body:
            raise InvalidRequest(
                "This stream's answer has been deleted. Leave out Last-Event-ID, for a new one."
            )
        return answer

    def _may_exist(self, name: str) -> bool:
        """Return whether an id has this archive's prefix and has not expired."""
        return name.startswith(self._prefix) and age_s(name) < RETENTION_S

    @property
    def _files(self) -> AnswerFiles:
        """The owner's stored files. Use this on a thread, since a bucket's first use imports boto3."""
        return AnswerFiles(_open_cached_store(self._call.service.state_location), self._owner)


def _not_stored_error(name: str, param: str | None) -> NotFound:
    return NotFound(
        f"Nothing is stored as {name[:100]!r}. An answer lasts 30 days if its request had "
        "store: true, and a response at most an hour if store was left out.",
        param=param,
    )


@asynccontextmanager
async def sweeping(service: ServiceConfig, _: object) -> AsyncIterator[None]:
    """Delete expired answers every hour, for as long as the application runs."""

    async def sweep() -> None:
        """Delete expired answers every hour, and log storage errors."""
        while True:
            try:
                await asyncio.to_thread(lambda: delete_expired(_open_cached_store(service.state_location)))
            except StorageError as error:
                logger.error("Expired responses could not be deleted: %s", error)
            await asyncio.sleep(_SWEEP_S)

    task = asyncio.create_task(sweep())
    yield
    task.cancel()
