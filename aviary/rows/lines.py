"""The lines of a text file, however it was saved, and the JSON on them."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from itertools import count, repeat
from typing import IO, Any, NamedTuple

import pydantic_core

from aviary.errors import InvalidRequest
from aviary.files import text_encoding
from aviary.json_text import parse_json

Json = dict[str, Any]

_BYTES_A_BRACKET, _BYTES_A_COMMA = 200, 50  # Estimates of the memory that parsed JSON takes.

_UNDECODABLE = "\udcff"  # No valid text has a lone surrogate.
_MARK_UNDECODABLE = "aviary.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

_BLANK = re.compile(r"[\s\0\x1a]*")
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them raw, but some readers split at them.


class Line(NamedTuple):
    number: int
    text: str  # Without the newline. A line that is too long is cut off.
    limit: int

    @property
    def is_blank(self) -> bool:
        """Whether the line has only whitespace, NULs or end-of-file marks."""
        return bool(_BLANK.fullmatch(self.text))

    @property
    def is_decoded(self) -> bool:
        """Whether all of the line's bytes were valid in the file's encoding."""
        return _UNDECODABLE not in self.text

    @property
    def parsed_bytes(self) -> int:
        """Estimate the memory that the line's JSON takes."""
        brackets, commas = self.text.count("[") + self.text.count("{"), self.text.count(",")
        return sys.getsizeof(self.text) + _BYTES_A_BRACKET * brackets + _BYTES_A_COMMA * commas

    def checked(self) -> str:
        """Return the text, or raise if it is too long or could not be decoded."""
        if len(self.text) > self.limit:
            raise InvalidRequest(f"The line is longer than the limit of {self.limit:,} characters.")
        if not self.is_decoded:
            raise InvalidRequest("The line is not valid UTF-8. Save the file as UTF-8.")
        return self.text

    def json(self, *, allow_nan: bool = False) -> Any:
        """Parse the line as JSON, allowing a trailing comma. Raise InvalidRequest if it is invalid."""
        try:
            return parse_json(
                self.checked().strip().removesuffix(",").encode(), "The line", allow_nan=allow_nan
            )
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise InvalidRequest(f"The line is not valid JSON: {cause}. Write one object a line.") from None


def read_lines(file: IO[bytes], limit: int, encoding: str = "utf-8") -> Iterator[Line]:
    """Yield a file's numbered lines from its start. `encoding` is for a file whose first bytes show none.

    A line longer than `limit`, or with undecodable bytes, is still yielded: `Line.checked` raises for it.
    """
    file.seek(0)
    shown = text_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding if shown == "utf-8" else shown, _MARK_UNDECODABLE)
    try:
        yield from map(Line, count(1), iter(lambda: _read_line(text, limit), None), repeat(limit))
    finally:
        if not file.closed:
            text.detach()  # It would close the file.


def _read_line(text: IO[str], limit: int) -> str | None:
    """Return the next line without its end, or None at the file's end.

    A longer line is cut off one character past `limit`, and its rest is skipped.
    """
    if not (line := text.readline(limit + 1)):
        return None
    rest = line
    while rest and not rest.endswith("\n"):
        rest = text.readline(1 << 20)
    return line.removesuffix("\n").lstrip("\ufeff")  # Files that were joined have a byte order mark each.


def json_line(value: object) -> str:
    """Encode a value as one line of JSON. Dates and decimals become text, bytes base64, and NaN null."""
    text = pydantic_core.to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=str).decode()
    return text if text.isascii() else _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
