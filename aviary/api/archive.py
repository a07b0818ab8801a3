"""Answers that a key can fetch again: in the state folder or bucket if it asked, and otherwise in memory.

responses-v1/ID.OWNER is one JSON object. An id begins with its time, by which it expires.
"""

import asyncio
import json
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

from aviary.api.call import Call
from aviary.api.wire.encoding import encode_whole
from aviary.config.service import ServiceConfig, owner_of
from aviary.errors import NotFound
from aviary.storage.store import StorageError, Store
from aviary.storage.stores import open_store

logger = logging.getLogger(__name__)

KEPT_S = 30 * 86400
_FOLDER = "responses-v1"
_SWEEP_S = 3600
_ID = re.compile(r"[a-z]+[_-](?P<time>[0-9a-f]{8})[0-9a-f]{24}")

_open = lru_cache(16)(open_store)


def new_id(prefix: str) -> str:
    return f"{prefix}{int(time.time()):08x}{secrets.token_hex(12)}"


def _is_current(name: str) -> bool:
    found = _ID.fullmatch(name)
    return found is not None and time.time() < int(found["time"], 16) + KEPT_S


class Archive:
    """One key's part. Another key's answer looks like one that does not exist."""

    def __init__(self, call: Call) -> None:
        self._backend, self._owner, self._location = (
            call.backend,
            owner_of(call.key),
            call.service.state_location,
        )

    async def save(self, name: str, record: dict[str, Any], *, is_lasting: bool) -> None:
        content = await encode_whole(record)
        if is_lasting:
            await asyncio.to_thread(lambda: self._store.write(self._path(name), content))
        else:
            await self._backend.remember(self._owner, name, content)

    async def load(self, name: str, prefix: str, param: str | None = None) -> dict[str, Any]:
        content = None
        if name.startswith(prefix) and _is_current(name):
            content = await asyncio.to_thread(lambda: self._store.read(self._path(name)))
            content = content or await self._backend.recall(self._owner, name)
        if not content:
            raise NotFound(
                f"Nothing is stored as {name[:100]!r}. An answer lasts 30 days if its request had "
                "store: true, and a response at most an hour if store was left out.",
                param=param,
            )
        return dict(json.loads(content))

    async def delete(self, name: str, prefix: str) -> None:
        await self.load(name, prefix)
        await self._backend.remember(self._owner, name, None)
        await asyncio.to_thread(lambda: self._store.delete(self._path(name)))

    @property
    def _store(self) -> Store:
        return _open(self._location)

    def _path(self, name: str) -> str:
        return f"{_FOLDER}/{name}.{self._owner}"


def delete_expired(location: str) -> None:
    store = _open(location)
    for name in store.names(_FOLDER):
        if _ID.fullmatch(answer := name.partition(".")[0]) and not _is_current(answer):
            store.delete(f"{_FOLDER}/{name}")


@asynccontextmanager
async def sweeping(service: ServiceConfig, _: object) -> AsyncIterator[None]:
    async def sweep() -> None:
        while True:
            try:
                await asyncio.to_thread(delete_expired, service.state_location)
            except StorageError as error:
                logger.error("Expired responses could not be deleted: %s", error)
            await asyncio.sleep(_SWEEP_S)

    task = asyncio.create_task(sweep())
    yield
    task.cancel()
