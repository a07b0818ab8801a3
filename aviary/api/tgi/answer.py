"""One generated sequence, in TGI's shapes."""

import codecs
from statistics import fmean

from aviary.api.wire.encoding import Json
from aviary.engine.request import Delta, Job, Logprob


class TgiSequence:
    """Collects one sequence's deltas. TGI's text is that of its tokens, so a stop string stays in it."""

    def __init__(self, job: Job, prefix: str) -> None:
        """Start collecting one sequence's output. `prefix`, the prompt or "", begins its `generated_text`."""
        self._job, self._prefix = job, prefix
        self._whole = Delta()
        self._tokens: list[Json] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # The index of the last shown token, if it ends within a character. Its text is not yet final.
        self._unfinished: int | None = None
        self._sent = 0  # How many tokens have had their event.

    @property
    def generated_tokens(self) -> int:
        """The number of tokens generated so far."""
        return len(self._whole.tokens)

    @property
    def mean_logprob(self) -> float:
        return fmean([token["logprob"] for token in self._tokens] or [0.0])

    def push(self, delta: Delta) -> None:
        """Append a delta to the output, and record each of its tokens as TGI's token object."""
        self._whole.extend(delta)
        for token, entry in zip(delta.tokens, delta.logprobs, strict=False):
            described = _describe(token, entry.piece, entry.logprob, entry.shown)
            if entry.shown:
                described["text"] = self._decoder.decode(entry.piece)
                self._unfinished = len(self._tokens) if self._decoder.getstate()[0] else None
            self._tokens.append(described)
        if delta.finish and self._unfinished is not None:
            self._tokens[self._unfinished]["text"] += self._decoder.decode(b"", final=True)
            self._unfinished = None

    def events(self, delta: Delta, *, details: bool) -> list[Json]:
        """Append a delta, and return TGI's stream event for each token whose text is now final.

        A token that ends within a UTF-8 character is held back. The last event has `generated_text`, and
        `details` if asked for.
        """
        self.push(delta)
        start, self._sent = self._sent, len(self._tokens) if self._unfinished is None else self._unfinished
        events: list[Json] = [
            {"index": index + 1, "token": self._tokens[index], "generated_text": None, "details": None}
            | ({"top_tokens": _alternatives(entry)} if entry.top else {})
            for index, entry in enumerate(self._whole.logprobs[start : self._sent], start)
        ]
        if delta.finish and events:
            summary = self._summary() | {"input_length": len(self._job.prompt)}
            events[-1] |= {"generated_text": self.text(), "details": summary if details else None}
        return events

    def text(self) -> str:
        """Return TGI's `generated_text`: the prefix, and the output so far."""
        return self._prefix + (self._text_of_tokens() if self._tokens else self._whole.text)

    def details(self) -> Json:
        """Return TGI's `details` object for the finished sequence."""
        prefill = [
            {"id": token, "text": entry.piece.decode(errors="replace"), "logprob": entry.logprob}
            for token, entry in zip(self._job.prompt, self._whole.prompt_logprobs, strict=False)
        ]
        details = self._summary() | {"prefill": prefill, "tokens": self._tokens}
        if self._job.sampling.logprobs:
            details["top_tokens"] = list(map(_alternatives, self._whole.logprobs))
        return details

    def _text_of_tokens(self) -> str:
        """Return the text of the tokens that are not special, including any stop string."""
        return b"".join(entry.piece for entry in self._whole.logprobs if entry.shown).decode(errors="replace")

    def _summary(self) -> Json:
        """Return the finish reason, the token count and the seed, as TGI's `details` has them."""
        reason = "length"
        if self._whole.finish == "stop":  # The engine's text is the shorter if it has cut a stop string.
            reason = "stop_sequence" if len(self._whole.text) < len(self._text_of_tokens()) else "eos_token"
        sampling = self._job.sampling
        return {
            "finish_reason": reason,
            "generated_tokens": self.generated_tokens,
            "seed": sampling.seed % 2**64 if sampling.temperature else None,
        }


def _describe(token: int, piece: bytes, logprob: float | None, shown: bool) -> Json:
    """Return TGI's object for one token. A token that is not `shown` is a special one."""
    return {"id": token, "text": piece.decode(errors="replace"), "logprob": logprob, "special": not shown}


def _alternatives(entry: Logprob) -> list[Json]:
    """Return the likeliest tokens at one position, as TGI's `top_tokens`."""
    return [
        _describe(token, piece, logprob, shown)
        for token, (piece, logprob), shown in zip(entry.top_tokens, entry.top, entry.top_shown, strict=True)
    ]
