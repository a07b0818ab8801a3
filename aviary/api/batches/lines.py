"""The lines of a text file, however it was saved, and the JSON on them."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pydantic_core

from aviary.api.gate import MAX_NESTING
from aviary.errors import InvalidRequest

_UNDECODABLE = "\udcff"  # No valid text has a lone surrogate.
_MARK_UNDECODABLE = "aviary.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

_SIGNATURES = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them raw, but some readers split at them.


class Line(NamedTuple):
    number: int
    text: str  # Without its end. Of one that is too long, only the start.
    limit: int

    @property
    def is_blank(self) -> bool:
        return not self.text.strip().strip("\0\x1a")

    @property
    def is_decoded(self) -> bool:
        return _UNDECODABLE not in self.text

    def checked(self) -> str:
        if len(self.text) > self.limit:
            raise InvalidRequest(f"The line is longer than the limit of {self.limit:,} characters.")
        if not self.is_decoded:
            raise InvalidRequest("The line is not valid UTF-8. Save the file as UTF-8.")
        return self.text

    def json(self, *, allow_nan: bool = False) -> Any:
        text = self.checked().strip().removesuffix(",")
        try:
            return pydantic_core.from_json(text, allow_inf_nan=allow_nan)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise InvalidRequest(f"The line is nested deeper than {MAX_NESTING} levels.") from None
            cause = str(error).replace("line 1 ", "")
            raise InvalidRequest(f"The line is not valid JSON: {cause}. Write one object a line.") from None


def _detect_encoding(start: bytes, fallback: str) -> str:
    for signature, encoding in _SIGNATURES.items():
        if start.startswith(signature):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 8:  # UTF-16 with no mark.
        return "utf-16-be" if even > odd else "utf-16-le"
    return fallback


def read_lines(file: IO[bytes], limit: int, encoding: str = "utf-8") -> Iterator[Line]:
    """Read from the start. `encoding` is for a file that does not show its own."""
    file.seek(0)
    encoding = _detect_encoding(file.read(256), encoding)
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, _MARK_UNDECODABLE)
    try:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(1 << 20)
            # Files that were joined have a byte order mark each.
            yield Line(number, line.removesuffix("\n").lstrip("\ufeff"), limit)
    finally:
        if not file.closed:
            text.detach()  # It would close the file.


def json_line(value: object) -> str:
    """Dates and decimals become text, bytes base64, and NaN null."""
    text = pydantic_core.to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=str).decode()
    return text if text.isascii() else _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
