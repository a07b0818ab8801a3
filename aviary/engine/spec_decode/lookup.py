"""Prompt-lookup drafting, with no draft model. It also drafts the tokens that a grammar forces.

It looks in the request's prediction, in the prompt and the answer so far, and in the same key's earlier
answers. Texts here are strings with one character for each token, which Python searches quickly.
"""

import math
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, count, islice, repeat

from aviary.engine.core.generation import Generation

_MATCH_SIZES = (2, 3, 4, 6, 8, 16, 32)
_PREDICTION_TRUST = 16  # A prediction's start counts as a match of this length.
# How often the token after a match of 2, 4, 8, ... tokens is right, until an answer has shown its own rates.
_USUAL_ODDS, _USUAL_TRIES = (0.3, 0.5, 0.7, 0.85, 0.93, 0.97), 4
_FORCED_ODDS = 0.95  # The model may spell a forced text in other tokens.
_INDEXED_SIZE = 3
MAX_INDEXED_TOKENS = 200_000  # The limit on earlier answers, for all keys together: about 25 MB.


def as_text(tokens: Sequence[int]) -> str:
    """Encode tokens as a string with one character for each."""
    return struct.pack(f"<{len(tokens)}I", *tokens).decode("utf-32-le", "surrogatepass")


def longest_match(text: str, source: str) -> tuple[int, int]:
    """Find the longest suffix of `text`, of one of `_MATCH_SIZES`, that `source` has with a token after it.

    Return its length, or 0 if there is none, and the position after its last occurrence.
    """
    length, end = 0, len(source) - 1
    for size in _MATCH_SIZES:
        if size > len(text) or (found := source.rfind(text[-size:], 0, max(end, 0))) < 0:
            break
        length, end = size, found + size
    return length, end


class EarlierAnswers:
    """Recent answers, indexed by token trigram. Each cache scope sees only its own."""

    def __init__(self) -> None:
        self._answers: deque[tuple[str, str]] = deque()
        self._indexes: dict[str, dict[str, str]] = {}
        self._tokens = 0

    def add(self, scope: str, answer: str) -> None:
        """Index a finished answer by trigram, for later requests in the same cache `scope` to draft from.

        `answer` has one character for each token. The oldest answers are dropped past `MAX_INDEXED_TOKENS`.
        """
        if len(answer := answer[-MAX_INDEXED_TOKENS // 8 :]) <= _INDEXED_SIZE:
            return
        self._indexes.setdefault(scope, {}).update(dict.fromkeys(_ngrams(answer), answer))
        self._answers.append((scope, answer))
        self._tokens += len(answer)
        while self._tokens > MAX_INDEXED_TOKENS:
            self._drop_oldest()

    def find(self, scope: str, text: str) -> str:
        """Return the scope's latest answer that has the last trigram of `text`, or "" if none has."""
        return self._indexes.get(scope, {}).get(text[-_INDEXED_SIZE:], "")

    def _drop_oldest(self) -> None:
        """Remove the oldest answer, and the index entries that still point to it."""
        scope, answer = self._answers.popleft()
        self._tokens -= len(answer)
        index = self._indexes.get(scope, {})
        for ngram in _ngrams(answer):
            if index.get(ngram) is answer:
                del index[ngram]
        if not index:
            self._indexes.pop(scope, None)


def _ngrams(text: str) -> list[str]:
    """Return every trigram of `text` that has a token after it."""
    return [text[at : at + _INDEXED_SIZE] for at in range(len(text) - _INDEXED_SIZE)]


class Lookup:
    """Tracks one answer's best n-gram match, and the acceptance rate for each match length.

    Hits are counted whether or not the tokens were drafted, so no rows are spent on learning the rates.
    """

    def __init__(
        self, prompt: Sequence[int], prediction: Sequence[int], scope: str, answers: EarlierAnswers
    ) -> None:
        """Start n-gram matching for one answer, to draft tokens from text that has been seen before.

        The sources are its `prompt`, the request's predicted output, and the earlier `answers` in its cache
        `scope`.
        """
        self._text, self._prediction = as_text(prompt), as_text(prediction)
        self._prompt_length, self._scope, self._answers = len(prompt), scope, answers
        self._hits = [odds * _USUAL_TRIES for odds in _USUAL_ODDS]
        self._tries = [_USUAL_TRIES] * len(_USUAL_ODDS)
        # The current match: its source (None for `_text` itself), the next position there, and its length,
        # which is 0 if there is no match.
        self._source: str | None = self._prediction
        self._next, self._length = 0, _PREDICTION_TRUST if prediction else 0

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Advance the n-gram match over a sequence's new tokens, and find another match if it breaks.

        `tokens` is the whole sequence. Each new one counts as a hit or a miss in the acceptance rates.
        """
        known = len(self._text)
        self._text += as_text(tokens[known:])
        source = self._source or self._text
        for token in self._text[known:]:
            if not self._length:
                break
            is_hit, rank = source[self._next] == token, _length_bucket(self._length)
            self._hits[rank] += is_hit
            self._tries[rank] += 1
            self._next += 1
            self._length = self._length + 1 if is_hit and self._next < len(source) else 0
        if not self._length:
            self._search()

    def odds(self) -> Iterator[float]:
        """Yield the estimated acceptance probability of each successive draft token."""
        ranks = map(_length_bucket, count(self._length)) if self._length else ()
        left = len(self._source) - self._next if self._source else None
        return islice((self._hits[rank] / self._tries[rank] for rank in ranks), left)

    def following(self, limit: int) -> list[int]:
        """Return up to `limit` draft tokens: those that follow the current n-gram match, if there is one."""
        if not self._length:
            return []
        found = (self._source or self._text)[self._next : self._next + limit]
        if not self._source:  # A match near this text's own end is a loop.
            found = (found * limit)[:limit]
        return list(map(ord, found))

    def index_answer(self) -> None:
        """Index the answer, with the tokens before it, for later requests in the same scope."""
        self._answers.add(self._scope, self._text[max(self._prompt_length - _INDEXED_SIZE, 0) :])

    def _search(self) -> None:
        """Find the longest n-gram match for the sequence's last tokens, and make it the current one.

        It searches the predicted output, the sequence itself and earlier answers.
        """
        text = self._text
        for source in filter(None, (self._prediction, text, self._answers.find(self._scope, text))):
            length, end = longest_match(text, source)
            if length > self._length:
                self._source, self._next, self._length = None if source is text else source, end, length


def _length_bucket(length: int) -> int:
    """Return the index in `_USUAL_ODDS` for a match of this length."""
    return min(length.bit_length() - 2, len(_USUAL_ODDS) - 1)


class LookupProposer:
    """Proposes draft tokens from n-gram matches, and from the tokens that a grammar forces."""

    draft_cost, max_drafts, max_sequences = 0.0, 64, math.inf

    def __init__(self) -> None:
        self._answers = EarlierAnswers()
        self._lookups: dict[Generation, Lookup] = {}
        self._forced: dict[Generation, list[int]] = {}  # Forced tokens that differ from the match's.

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """Do nothing: n-gram lookup needs no hidden states from the forward pass."""

    def odds(self, generation: Generation) -> Iterator[float]:
        """Update a job's match, and yield the acceptance chance of each token that it would draft."""
        if not (lookup := self._lookups.get(generation)):
            job = generation.job
            lookup = Lookup(job.prompt, job.prediction, job.cache_scope, self._answers)
            self._lookups[generation] = lookup
        lookup.catch_up(generation.sequence.tokens)
        if not (forced := generation.forced_by_grammar()):
            return lookup.odds()
        if lookup.following(len(forced)) == forced:
            return chain(repeat(_FORCED_ODDS, len(forced)), islice(lookup.odds(), len(forced), None))
        self._forced[generation] = forced
        return repeat(_FORCED_ODDS, len(forced))

    def propose(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """Return each job's draft tokens: those that its grammar forces, or those after its n-gram match.

        `wanted` limits each job's count. Call `odds` for each job first.
        """
        forced, self._forced = self._forced, {}
        return {
            generation: forced[generation][:limit]
            if generation in forced
            else self._lookups[generation].following(limit)
            for generation, limit in wanted.items()
        }

    def release(self, generation: Generation) -> None:
        """Forget a finished job's match, and index its answer for later requests."""
        if lookup := self._lookups.pop(generation, None):
            lookup.catch_up(generation.sequence.tokens)
            lookup.index_answer()

    def progress(self) -> int:
        """Return 0: a lookup is too quick to be taken for a hang."""
        return 0
