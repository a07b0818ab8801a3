"""Log-probabilities in the chat shape and in the legacy one."""

import codecs
from collections.abc import Iterable
from itertools import count

from aviary.api.openai.wire import Json
from aviary.engine.request import Logprob, Tokens
from aviary.errors import InvalidRequest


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


def prompt_logprobs(tokens: Tokens, entries: Iterable[Logprob]) -> list[Json | None]:
    """In vLLM's shape. A token that is not among the likeliest has no rank."""

    def describe(token: int, entry: Logprob) -> Json:
        ranked = [(token, (entry.piece, entry.logprob), None)]
        others = zip(entry.top_tokens, entry.top, count(1), strict=False)
        return {
            str(each): {"logprob": logprob, "rank": rank, "decoded_token": _spell(piece)}
            for each, (piece, logprob), rank in (*ranked, *others)
        }

    pairs = zip(tokens, entries, strict=False)
    return [None if entry.logprob is None else describe(token, entry) for token, entry in pairs]


def refuse_streamed_prompt_logprobs(wanted: int | None, stream: bool) -> None:
    if wanted is not None and stream:
        raise InvalidRequest("prompt_logprobs cannot be streamed. Leave out one.", param="prompt_logprobs")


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
