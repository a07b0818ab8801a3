"""Runs responses that outlive their request, and lets any router follow or cancel them.

The routers communicate through the service's memory:

    ID.pulse       a heartbeat: when its router last wrote, and how many batches of events there are
    ID.events.N    a batch of its events, if its request had `stream`
    ID.cancel      asks it to stop
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

from aviary.api.archive import Archive
from aviary.api.call import Call
from aviary.api.failures import as_known_error
from aviary.api.responses.events import ResponseBuilder, as_failed, error_event
from aviary.api.wire.encoding import Json, encode_whole
from aviary.config.service import owner_of
from aviary.errors import AviaryError, InvalidRequest, Unavailable

logger = logging.getLogger(__name__)

SILENT_S = 60  # A router that has not written for so long is gone.
_HEARTBEAT_S, _BATCH_S = 1, 0.1
_SAVE_AGAIN_S = 1800  # A running response is saved again, since the memory holds it for only an hour.
_STOPPED = "The service stopped before this response was finished. Send its request again."
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")

_running: set[asyncio.Task[None]] = set()  # The event loop does not keep a task alive.

Save = Callable[[Json], Awaitable[None]]


class _Heartbeat(NamedTuple):
    time: float
    batches: int | None  # None if its events are not kept.
    has_ended: bool = False


class _SharedState:
    """One background response's entries in the service's memory, which all routers can read."""

    def __init__(self, call: Call, name: str) -> None:
        """Open the background response `name`'s data in the memory that all API servers share."""
        self._backend, self._owner, self._name = call.backend, owner_of(call.key), name

    async def put(self, entry: str, content: bytes | None) -> None:
        """Write a background response's `entry` ("pulse", "cancel" or "events.N"), or with None delete it."""
        await self._backend.remember(self._owner, f"{self._name}.{entry}", content)

    async def get(self, entry: str) -> bytes | None:
        """Return a background response's `entry` ("pulse", "cancel" or "events.N"), or None if missing."""
        return await self._backend.recall(self._owner, f"{self._name}.{entry}")

    async def heartbeat(self) -> _Heartbeat | None:
        """Return the last heartbeat of the router that runs the response, or None."""
        return _Heartbeat(*json.loads(held)) if (held := await self.get("pulse")) else None

    async def is_abandoned(self) -> bool:
        """Return whether no process is generating this response: its heartbeat is final, stale or missing.

        A missing heartbeat is read again after three seconds.
        """
        if not (heartbeat := await self.heartbeat()):
            await asyncio.sleep(3 * _HEARTBEAT_S)  # The memory may have just been restarted.
            heartbeat = await self.heartbeat()
        return not heartbeat or heartbeat.has_ended or time.time() > heartbeat.time + SILENT_S


class _Run:
    """Generates one background response, and publishes its progress to the other routers."""

    def __init__(
        self, shared: _SharedState, builder: ResponseBuilder, save: Save, *, keeps_events: bool
    ) -> None:
        """Prepare a background response. `save` stores it, and `keeps_events` lets it be streamed later."""
        self._shared, self._builder, self._save = shared, builder, save
        self._batches = 0 if keeps_events else None
        self._unsent: list[bytes] = []

    async def report(self, *, has_ended: bool = False) -> None:
        """Write the response's new stream events and a heartbeat to the memory that API servers share."""
        if self._batches is not None and (sent := len(self._unsent)):
            await self._shared.put(f"events.{self._batches}", b"[%s]" % b",".join(self._unsent))
            del self._unsent[:sent]
            self._batches += 1
        await self._shared.put(
            "pulse", json.dumps(_Heartbeat(time.time(), self._batches, has_ended)).encode()
        )

    async def run(self, cleanup: ExitStack) -> None:
        """Generate a background response until it ends or is cancelled, then save it and its last events.

        `cleanup` holds the model request, and is closed when generation stops.
        """
        generating = asyncio.create_task(self._generate())
        with cleanup:
            try:
                await self._watch(generating)
            finally:
                generating.cancel()
        last_events: list[Json]
        if not generating.done():
            response = self._builder.stopped() | {"status": "cancelled"}
            last_events = [error_event(InvalidRequest("The response was cancelled."))]
        elif isinstance(failure := generating.exception(), Exception):
            error = as_known_error(failure)
            last_events = [error_event(error), failed := self._builder.failed_event(error)]
            response = failed["response"]
        else:
            last_events, response = [generating.result()], self._builder.response
        try:
            await self._save(response)
            self._unsent += [await encode_whole(event) for event in last_events]
            await self.report(has_ended=True)
        except AviaryError as error:  # Its readers will find it abandoned.
            logger.error("A background response could not be saved: %s", error)

    async def _generate(self) -> Json:
        """Generate the response, queueing its stream events for `report`, and return the final event.

        That one is not queued, since it must not be seen before the response is saved.
        """
        async for event in self._builder.events():
            if event["type"] not in _LAST_EVENTS and self._batches is not None:
                self._unsent.append(await encode_whole(event))
        return event

    async def _watch(self, generating: asyncio.Task[Json]) -> None:
        """Publish events and heartbeats until the task `generating` ends or a client cancels the response.

        The response is also saved again every half hour, since memory holds it for only an hour.
        """
        reported = saved = time.monotonic()
        while not (await asyncio.wait([generating], timeout=_BATCH_S))[0]:
            now = time.monotonic()
            try:
                if is_due := now > reported + _HEARTBEAT_S:
                    reported = now
                    if await self._shared.get("cancel"):
                        return
                if is_due or self._unsent:
                    await self.report()
                if now > saved + _SAVE_AGAIN_S:
                    saved = now
                    await self._save(self._builder.response | {"output": []})
            except AviaryError as error:
                logger.warning("A background response could not report, and goes on: %s", error)


async def start(call: Call, builder: ResponseBuilder, save: Save, *, keeps_events: bool) -> Json:
    """Let a started generation go on after its HTTP request ends, and return the in-progress response.

    `save` stores the response now and at its end. `keeps_events` lets its events be streamed later.
    """
    response: Json = builder.response | {"output": []}
    run = _Run(_SharedState(call, response["id"]), builder, save, keeps_events=keeps_events)
    await run.report()
    await save(response)
    _running.add(task := asyncio.create_task(run.run(call.cleanup.pop_all())))
    task.add_done_callback(_running.discard)
    return response


async def load(call: Call, archive: Archive, name: str) -> Json:
    """Return a saved response, shown as failed if the router that ran it has gone. Raise NotFound."""
    response = await archive.load(name)
    if response["status"] != "in_progress" or not await _SharedState(call, name).is_abandoned():
        return response
    response = await archive.load(name)  # It may have ended meanwhile.
    return as_failed(response, _STOPPED) if response["status"] == "in_progress" else response


async def cancel(call: Call, archive: Archive, name: str) -> Json:
    """Ask a running response to stop, wait until it has ended, and return it."""
    while (response := await load(call, archive, name))["status"] == "in_progress":
        await _SharedState(call, name).put("cancel", b"1")
        await asyncio.sleep(2 * _BATCH_S)
    return response


async def delete_events(call: Call, name: str) -> None:
    """Delete a background response's events, heartbeat and cancel flag from the service's memory."""
    shared = _SharedState(call, name)
    if heartbeat := await shared.heartbeat():
        for entry in (*(f"events.{number}" for number in range(heartbeat.batches or 0)), "pulse", "cancel"):
            await shared.put(entry, None)


async def follow(call: Call, name: str, skipped: int) -> AsyncIterator[Json]:
    """Return an iterator over a background response's past and future events, after the first `skipped`.

    Raise InvalidRequest if its events are not kept.
    """
    shared = _SharedState(call, name)
    if not (heartbeat := await shared.heartbeat()) or heartbeat.batches is None:
        raise InvalidRequest(
            "Only a response whose request had background and stream can be streamed again, and for an "
            "hour. Leave out stream.",
            param="stream",
        )

    async def events() -> AsyncIterator[Json]:
        """Yield the events batch by batch as they are published, leaving out the first `skipped`."""
        seen = 0
        for number in count():
            if (batch := await _next_batch(shared, number)) is None:
                return
            for event in batch[max(skipped - seen, 0) :]:
                yield event
            seen += len(batch)

    return events()


async def _next_batch(shared: _SharedState, number: int) -> list[Json] | None:
    """Wait for a background response's group of events `number`. Return None if it ended before that.

    Raise Unavailable if the process that ran it has gone, or the events are no longer held.
    """
    while (heartbeat := await shared.heartbeat()) and number >= (heartbeat.batches or 0):
        if heartbeat.has_ended:
            return None
        if time.time() > heartbeat.time + SILENT_S:
            raise Unavailable(_STOPPED)
        await asyncio.sleep(_BATCH_S)
    if not (held := await shared.get(f"events.{number}")):
        raise Unavailable("The response's events are no longer held. Fetch it without stream.")
    return list(json.loads(held))
