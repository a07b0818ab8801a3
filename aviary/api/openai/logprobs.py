"""Log-probabilities in the chat shape and in the legacy one."""

import codecs
from collections.abc import Iterable

from aviary.api.openai.wire import Json
from aviary.engine.request import Logprob


def _spell(piece: bytes) -> str:
    """Part of a character is spelt as its bytes, as OpenAI does, so that different tokens stay different."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _describe(piece: bytes, logprob: float | None) -> Json:
    return {"token": _spell(piece), "logprob": logprob, "bytes": list(piece)}


def chat_logprobs(entries: Iterable[Logprob]) -> list[Json]:
    return [
        _describe(entry.piece, entry.logprob) | {"top_logprobs": [_describe(*other) for other in entry.top]}
        for entry in entries
    ]


class LegacyLogprobs:
    """Keeps one choice's place in its text from chunk to chunk."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def render(self, entries: Iterable[Logprob], arrays: Json | None = None) -> Json:
        arrays = arrays or {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            token = _spell(entry.piece)
            # Best first, so that of two tokens with one spelling the likelier stays.
            top: dict[str, float | None] = {}
            for piece, logprob in (*entry.top, (entry.piece, entry.logprob)):
                top.setdefault(_spell(piece), logprob)
            arrays["tokens"].append(token)
            arrays["token_logprobs"].append(entry.logprob)
            arrays["top_logprobs"].append(None if entry.logprob is None else top)
            arrays["text_offset"].append(self.offset)
            self.offset += len(self._decoder.decode(entry.piece)) if entry.shown else 0
        return arrays
