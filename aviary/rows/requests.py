"""A batch's rows, and how they are read from OpenAI's batch format.

The readers are chains of `map`: a loop's variable would keep a large row in memory while the next is read.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import Any, NamedTuple

from aviary.errors import AviaryError, InvalidRequest, UnsupportedParameter
from aviary.rows.lines import Json, Line
from aviary.rows.scratch import reporting_temporary_file_errors, temporary_database

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RERANK, SCORE, RESPONSES = "/v1/rerank", "/v1/score", "/v1/responses"
URLS = (CHAT, COMPLETIONS, EMBEDDINGS, RERANK, SCORE, RESPONSES)
MAX_ID_LENGTH = 512

_CUSTOM_ID = re.compile(rf'"custom_id"\s*:\s*"([^"\\\udcff]{{1,{MAX_ID_LENGTH}}})"')


class InputEntry(NamedTuple):
    """What a file holds for one row."""

    line: int
    value: Any
    error: AviaryError | None = None  # If set, the row could not be read, and `value` is what was salvaged.
    parsed_bytes: int = 0  # An estimate of the memory that `value` takes.


class Row(NamedTuple):
    position: int  # The row's index in the input, from 0.
    line: int | None
    custom_id: str | None
    url: str
    body: Json
    error: AviaryError | None = None  # If set, the row cannot be run.
    parsed_bytes: int = 0  # An estimate of the memory that `body` takes.


def read_entries(lines: Iterable[Line], *, allow_nan: bool = False) -> Iterator[InputEntry]:
    """Parse JSONL. A broken line becomes an error, with its custom_id if that can still be found."""

    def parse(line: Line) -> InputEntry:
        """Parse one line into an entry, which holds an error if the line is invalid."""
        try:
            return InputEntry(line.number, line.json(allow_nan=allow_nan), parsed_bytes=line.parsed_bytes)
        except InvalidRequest as error:
            found = _CUSTOM_ID.search(line.text)
            # Without its traceback, which would keep the line in memory.
            return InputEntry(
                line.number, {"custom_id": found[1]} if found else {}, InvalidRequest(str(error))
            )

    return map(parse, filter(lambda line: not line.is_blank, lines))


def read_requests(entries: Iterable[InputEntry], endpoint: str | None = None) -> Iterator[Row]:
    """Yield a row for each entry in OpenAI's batch format. An invalid one carries its error.

    With `endpoint`, every row must have that URL. A repeated custom_id is an error, and is left out of that
    row's record, so that each id is found once.
    """
    urls = [endpoint] if endpoint else list(URLS)

    def to_row(position: int, entry: InputEntry) -> Row:
        """Validate one entry, and return its row, which holds an error if it cannot be run."""
        line, value, error, parsed_bytes = entry
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_ID_LENGTH:
            custom_id = None
        elif not seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", [custom_id]).rowcount:
            message = f"The custom_id {custom_id!r} is on an earlier line. Give each request its own."
            custom_id, error = None, error or InvalidRequest(message, param="custom_id")
        if error := error or _find_fault(value, custom_id, urls):
            return Row(position, line, custom_id, "", {}, error)
        return Row(position, line, custom_id, value["url"], value["body"], parsed_bytes=parsed_bytes)

    with closing(temporary_database()) as seen, reporting_temporary_file_errors():
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
        yield from map(to_row, count(), entries)


def _find_fault(value: Any, custom_id: str | None, urls: list[str]) -> InvalidRequest | None:
    """Return the first reason why a value is not a valid batch request to one of `urls`, or None."""
    if not isinstance(value, dict):
        return InvalidRequest("A request must be a JSON object with custom_id, method, url and body.")
    demands = {
        "custom_id": (custom_id is not None, f"a string of 1 to {MAX_ID_LENGTH} characters"),
        "method": (str(value.get("method", "POST")).upper() == "POST", "POST"),
        "url": (value.get("url") in urls, " or ".join(urls)),
        "body": (isinstance(value.get("body"), dict), "a JSON object"),
    }
    for name, (is_met, wanted) in demands.items():
        if not is_met:
            return InvalidRequest(f"{name} must be {wanted}.", param=name)
    if unknown := sorted(value.keys() - demands.keys()):
        name = unknown[0][:100]
        return UnsupportedParameter(f"{name} is not known here. Move it into body, or remove it.", param=name)
    return None
