"""Event ids, which let a client go on with a stream from any router.

An id says how far each job had come, with a checksum of its tokens. The repeated request yields the same
tokens again, and the protocol writes the same events for them. Those that the client has had are left out.
"""

import json
import math
import re
import time
import zlib
from array import array
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import reduce
from operator import xor
from typing import Any, NamedTuple

from aviary.engine.request import Delta, Prepared
from aviary.errors import InvalidRequest, Unavailable

MAX_ID_JOBS = 16  # An id grows with them, so a stream of more has none.
ID_LASTS_S, _CLOCK_SKEW_S = 86400, 600
_PLACE = r"\d{1,9}-\d{1,9}e?"
_ID = re.compile(
    r"av1\.(?P<stream>[0-9a-f]{32})\.(?P<prompts>[0-9a-f]{1,4})(?:-(?P<body>[0-9a-f]{8}))?"
    r"\.(?P<replica>\w{0,32})\.(?P<checksum>[0-9a-f]{1,8})"
    rf"\.(?P<job>\d{{1,2}})\.(?P<before>{_PLACE})\.(?P<places>{_PLACE}(?:_{_PLACE}){{0,{MAX_ID_JOBS - 1}}})"
    r"\.(?P<events>\d{1,9})\.(?P<total>\d{1,9})",
    re.ASCII,
)


class Place(NamedTuple):
    """A point in one job's output."""

    tokens: int = 0
    characters: int = 0
    has_ended: bool = False

    @classmethod
    def parse(cls, text: str) -> "Place":
        """Parse one sequence's offset in an SSE event id: `TOKENS-CHARACTERS`, then `e` if it finished."""
        tokens, characters = map(int, text.removesuffix("e").split("-"))
        return cls(tokens, characters, text.endswith("e"))

    def is_within(self, whole: Delta) -> bool:
        """Return whether `whole`, a sequence's output so far, reaches this token and character offset.

        If this offset marks the sequence's end, `whole` must have finished too.
        """
        has_text = self.tokens <= len(whole.tokens) and self.characters <= len(whole.text)
        return has_text and (whole.finish is not None or not self.has_ended)


class StreamPosition(NamedTuple):
    """A parsed event id: where in its stream the client has got to."""

    stream: str  # Eight hex digits of the time, and 24 random ones.
    prompts: str  # The checksum of the prompts' tokens.
    body: str | None  # The checksum of the request. Ids of the first format have none.
    replica: str
    checksum: int
    job: int  # The job that the last delta belongs to.
    before: Place  # Where that delta began.
    places: list[Place]
    events: int  # How many of that delta's events the client has had.
    total: int  # How many events it has had in all.

    @classmethod
    def parse(cls, text: str) -> "StreamPosition":
        """Parse a Last-Event-ID header. Raise InvalidRequest if it is malformed or over a day old."""
        if not (found := _ID.fullmatch(text)):
            raise InvalidRequest("Last-Event-ID is not the id of one of this service's events. Leave it out.")
        if not -_CLOCK_SKEW_S < time.time() - int(found["stream"][:8], 16) < ID_LASTS_S:
            raise InvalidRequest("Last-Event-ID is over a day old. Leave it out, to get a new answer.")
        return cls(
            *(found["stream"], found["prompts"], found["body"], found["replica"]),
            *(int(found["checksum"], 16), int(found["job"])),
            *(Place.parse(found["before"]), list(map(Place.parse, found["places"].split("_")))),
            *(int(found["events"]), int(found["total"])),
        )  # fmt: skip

    def belongs_to(self, prompts: str, body: str, jobs: int) -> bool:
        """Return whether this event id is from a request with these checksums and `jobs` sequences."""
        return self.prompts == prompts and self.body in (None, body) and self.job < len(self.places) == jobs

    @property
    def seen(self) -> tuple[int, ...]:
        """How many tokens of each sequence the engine must replay to resume the stream.

        A finished sequence's last token is left out, since the engine finishes one only on sampling a token.
        """
        return tuple(max(place.tokens - place.has_ended, 0) for place in self.places)


def replay_mismatch_error() -> Unavailable:
    """Return the error for a resumed stream whose tokens differ from the first one's."""
    return Unavailable("The answer came out differently this time. Ask again without Last-Event-ID.")


def _extend_checksum(checksum: int, tokens: list[int] | tuple[int, ...]) -> int:
    """Return a running CRC-32 extended with these tokens."""
    return zlib.crc32(array("I", tokens), checksum)


class Progress:
    """Tracks a stream's position. Its deltas pass through `follow`, and each event asks for `id_line`."""

    def __init__(
        self, stream: str, replica: str, prepared: Prepared, body: Any, position: StreamPosition | None
    ) -> None:
        """Start making SSE event ids for the response with the id `stream`, which `replica` generates.

        `position` is the Last-Event-ID to resume from, if any. Raise InvalidRequest if it came from another
        request `body` or other prompts.
        """
        jobs = prepared.jobs
        prompts = f"{reduce(_extend_checksum, (job.prompt for job in jobs if not job.choice), 0) & 0xFFFF:x}"
        request = f"{zlib.crc32(json.dumps(body, sort_keys=True).encode()):08x}"
        if position and not position.belongs_to(prompts, request, len(jobs)):
            raise InvalidRequest("Last-Event-ID belongs to another request. Repeat that one unchanged.")
        self.total = position.total if position else 0  # How many events the client has had.
        self._position, self._head = position, f"id: av1.{stream}.{prompts}-{request}.{replica}"
        self._tokens, self._characters = [0] * len(jobs), [0] * len(jobs)
        self._checksums, self._places = list(range(len(jobs))), ["0-0"] * len(jobs)
        self._checksum = reduce(xor, self._checksums)
        self._line, self._events = self._id_prefix(0, "0-0"), 0
        self._left_out: float = 0
        if position:
            self._left_out = math.inf if any(map(any, position.places)) else position.events

    @property
    def checksum(self) -> str:
        """The checksum of the tokens generated so far, in hex, to check that a resumed stream matches."""
        return f"{self._checksum:x}"

    def id_line(self) -> str | None:
        """Count the next SSE event and return its `id:` line, or None if a resuming client already has it."""
        self._events += 1
        if self._events <= self._left_out:
            return None
        self.total += 1
        return f"{self._line}.{self._events}.{self.total}\n"

    async def follow(self, deltas: AsyncIterator[tuple[int, Delta]]) -> AsyncIterator[tuple[int, Delta]]:
        """Pass on each (sequence index, delta), tracking the offsets that go into SSE event ids.

        A resumed stream's output is first checked against Last-Event-ID. Raise Unavailable if it differs.
        """
        if self._position and self._left_out == math.inf:
            for index, delta, left_out in await self._catch_up(self._position, deltas):
                self._advance(index, delta, left_out)
                yield index, delta
        async for index, delta in deltas:
            self._advance(index, delta, 0)
            yield index, delta

    def _advance(self, index: int, delta: Delta, left_out: float) -> None:
        """Add a delta to the offsets and checksum of sequence `index`, for the SSE event ids that follow.

        The delta's first `left_out` events will be skipped, since a resuming client already has them.
        """
        tokens = self._tokens[index] = self._tokens[index] + len(delta.tokens)
        characters = self._characters[index] = self._characters[index] + len(delta.text)
        checksum = _extend_checksum(self._checksums[index], delta.tokens)
        self._checksum ^= self._checksums[index] ^ checksum
        self._checksums[index] = checksum
        before, self._places[index] = (
            self._places[index],
            f"{tokens}-{characters}{'e' if delta.finish else ''}",
        )
        self._line, self._events, self._left_out = self._id_prefix(index, before), 0, left_out

    def _id_prefix(self, job: int, before: str) -> str:
        """Return the start of an SSE `id:` line, for a delta of sequence `job` from the offset `before`."""
        return f"{self._head}.{self._checksum:x}.{job}.{before}.{'_'.join(self._places)}"

    async def _catch_up(
        self, position: StreamPosition, deltas: AsyncIterator[tuple[int, Delta]]
    ) -> list[tuple[int, Delta, float]]:
        """Read a resumed stream's output up to `position`, and split it where the first stream did.

        Each item is a sequence's index, a delta, and how many of its events the client already has (infinity
        for all). Raise Unavailable if the tokens differ from the first stream's.
        """
        wholes = [Delta() for _ in position.places]
        async for index, delta in deltas:
            wholes[index].extend(delta)
            if all(map(Place.is_within, position.places, wholes)):
                break
        heads = list(map(_take, wholes, position.places))
        checksums = (_extend_checksum(index, head.tokens) for index, head in enumerate(heads))
        has_same_tokens = reduce(xor, checksums) == position.checksum
        if not (has_same_tokens and all(map(Place.is_within, position.places, heads))):
            raise replay_mismatch_error()
        last = heads[position.job]
        heads[position.job] = _take(last, position.before)
        cut = [(index, head, math.inf) for index, head in enumerate(heads)]
        cut += [
            (position.job, last, position.events),
            *((index, rest, 0) for index, rest in enumerate(wholes)),
        ]
        return [each for each in cut if each[1].tokens or each[1].text or each[1].finish]


def _take(whole: Delta, place: Place) -> Delta:
    """Remove a sequence's output up to the offset `place` from `whole`, and return the removed part."""
    if not any(place):
        return Delta()
    head = replace(whole, tokens=whole.tokens[: place.tokens], logprobs=whole.logprobs[: place.tokens])
    head.text, whole.text = whole.text[: place.characters], whole.text[place.characters :]
    del whole.tokens[: place.tokens], whole.logprobs[: place.tokens]
    whole.prompt_logprobs, whole.reasoning_tokens = [], 0
    ongoing = whole if place.has_ended else head
    ongoing.finish = ongoing.stop_string = None
    return head
