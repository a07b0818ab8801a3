"""Shows what models write."""

import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from aviary.client.calls import text_of
from aviary.client.endpoint import Json

# Unlike `printable`, this leaves tabs, joined emoji and unusual spaces as they are.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Return a text with its control characters, and those that stdout cannot encode, escaped."""
    text = _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r\n", "\n"))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write(text: str) -> None:
    """Print a model's text at once, escaped for the terminal, with no newline added."""
    print(harmless(text), end="", flush=True)


@dataclass
class Printer:
    """Prints an answer as it arrives, and keeps what came even if it is cut short."""

    text: str = ""
    last_chunk: Json = field(default_factory=dict)
    _sent: float = field(default_factory=time.perf_counter)
    _first: float = 0
    _last: float = 0

    def show(self, chunks: Iterable[Json]) -> None:
        """Print a stream's text as it arrives, and record its timing."""
        try:
            for chunk in chunks:
                self._last, self.last_chunk = time.perf_counter(), chunk
                self._first = self._first or self._last
                self.text += (piece := text_of(chunk))
                write(piece)
        finally:
            if self.text and not self.text.endswith("\n"):
                write("\n")

    def summary(self) -> str:
        """Return a line with the time to first token and the token rate."""
        tokens = (self.last_chunk.get("usage") or {}).get("completion_tokens", 0)
        parts = [f"first token {self._first - self._sent:.2f} s"]
        if tokens > 1 and self._last > self._first:
            parts += [f"{(tokens - 1) / (self._last - self._first):.1f} tokens/s", f"{tokens} tokens"]
        if any(choice.get("finish_reason") == "length" for choice in self.last_chunk.get("choices", ())):
            parts.append("cut at the token limit")
        return ", ".join(parts)
