"""Log-probabilities in the chat shape and in the legacy one."""

import codecs
from collections.abc import Iterable
from itertools import count

from aviary.api.wire.encoding import Json, LazyArray
from aviary.engine.request import Logprob
from aviary.errors import InvalidRequest


def _spell(piece: bytes) -> str:
    """Return a token's text, or for part of a character its escaped bytes, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _describe(piece: bytes, logprob: float | None) -> Json:
    """Return one token's text, logprob and bytes, in the chat format."""
    return {"token": _spell(piece), "logprob": logprob, "bytes": list(piece)}


def _with_alternatives(entry: Logprob) -> Json:
    """Return a sampled token with its `top_logprobs`, in the chat format."""
    return _describe(entry.piece, entry.logprob) | {
        "top_logprobs": [_describe(*other) for other in entry.top]
    }


def chat_logprobs(entries: Iterable[Logprob] = ()) -> LazyArray:
    """Return logprobs in the chat API's format, as an array that is encoded lazily."""
    return LazyArray(_with_alternatives, entries)


def prompt_logprobs(scored_tokens: Iterable[tuple[int, Logprob]]) -> LazyArray:
    """Return (token, logprob) pairs as vLLM's `prompt_logprobs` array, which is encoded lazily.

    A token that is not among the likeliest has no rank.
    """

    def describe(pair: tuple[int, Logprob]) -> Json | None:
        """Return one position of `prompt_logprobs`: {token id: its logprob, rank and text}, or None.

        None is for a token with no logprob, such as the prompt's first.
        """
        token, entry = pair
        if entry.logprob is None:
            return None
        ranked = [(token, (entry.piece, entry.logprob), None)]
        others = zip(entry.top_tokens, entry.top, count(1), strict=False)
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": _spell(piece)}
            for token_id, (piece, logprob), rank in (*ranked, *others)
        }

    return LazyArray(describe, scored_tokens)


def _by_spelling(entry: Logprob) -> Json | None:
    """Map the text of each top token, and of the chosen one, to its logprob. An unscored token gives None.

    Of two tokens with the same text, the likelier stays.
    """
    top: Json = {}
    for piece, logprob in (*entry.top, (entry.piece, entry.logprob)):
        top.setdefault(_spell(piece), logprob)
    return None if entry.logprob is None else top


def refuse_streamed_prompt_logprobs(wanted: int | None, stream: bool) -> None:
    """Raise InvalidRequest if a streaming request asks for any `prompt_logprobs`."""
    if wanted is not None and stream:
        raise InvalidRequest("prompt_logprobs cannot be streamed. Leave out one.", param="prompt_logprobs")


class LegacyLogprobs:
    """Renders one choice's logprobs for /v1/completions, and tracks its text offset across chunks."""

    def __init__(self) -> None:
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def render(self, entries: Iterable[Logprob], arrays: Json | None = None) -> Json:
        """Append the entries to the legacy `logprobs` object `arrays`, or to a new one, and return it.

        `offset` advances past their text.
        """
        arrays = arrays or {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": LazyArray(_by_spelling),
            "text_offset": [],
        }
        for entry in entries:
            arrays["tokens"].append(_spell(entry.piece))
            arrays["token_logprobs"].append(entry.logprob)
            arrays["top_logprobs"].values.append(entry)
            arrays["text_offset"].append(self.offset)
            self.offset += len(self._decoder.decode(entry.piece)) if entry.shown else 0
        return arrays
