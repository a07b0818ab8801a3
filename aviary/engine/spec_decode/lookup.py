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
KEPT_TOKENS = 200_000  # Of earlier answers, for all keys together. They take about 25 MB.


def as_text(tokens: Sequence[int]) -> str:
    return struct.pack(f"<{len(tokens)}I", *tokens).decode("utf-32-le", "surrogatepass")


def longest_match(text: str, source: str) -> tuple[int, int]:
    """Find the longest suffix of `text` in `source`. Return its length and its last end position."""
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
        if len(answer := answer[-KEPT_TOKENS // 8 :]) <= _INDEXED_SIZE:
            return
        self._indexes.setdefault(scope, {}).update(dict.fromkeys(_ngrams(answer), answer))
        self._answers.append((scope, answer))
        self._tokens += len(answer)
        while self._tokens > KEPT_TOKENS:
            self._drop_oldest()

    def find(self, scope: str, text: str) -> str:
        """Return the latest answer that has the last tokens of `text`, or an empty one."""
        return self._indexes.get(scope, {}).get(text[-_INDEXED_SIZE:], "")

    def _drop_oldest(self) -> None:
        scope, answer = self._answers.popleft()
        self._tokens -= len(answer)
        index = self._indexes.get(scope, {})
        for ngram in _ngrams(answer):
            if index.get(ngram) is answer:
                del index[ngram]
        if not index:
            self._indexes.pop(scope, None)


def _ngrams(text: str) -> list[str]:
    return [text[at : at + _INDEXED_SIZE] for at in range(len(text) - _INDEXED_SIZE)]


class Lookup:
    """Tracks one answer's best n-gram match, and the acceptance rate for each match length.

    It counts whether or not they were drafted, so it need not waste rows to find out.
    """

    def __init__(
        self, prompt: Sequence[int], prediction: Sequence[int], scope: str, answers: EarlierAnswers
    ) -> None:
        self._text, self._prediction = as_text(prompt), as_text(prediction)
        self._prompt_length, self._scope, self._answers = len(prompt), scope, answers
        self._hits = [odds * _USUAL_TRIES for odds in _USUAL_ODDS]
        self._tries = [_USUAL_TRIES] * len(_USUAL_ODDS)
        # The match: its text, or None for this one, where that goes on, and its length, which is 0 for none.
        self._source: str | None = self._prediction
        self._next, self._length = 0, _PREDICTION_TRUST if prediction else 0

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Consume the tokens added since the last call, and extend the match or search for a new one."""
        known = len(self._text)
        self._text += as_text(tokens[known:])
        source = self._source or self._text
        for token in self._text[known:]:
            if not self._length:
                break
            is_hit, rank = source[self._next] == token, _rank(self._length)
            self._hits[rank] += is_hit
            self._tries[rank] += 1
            self._next += 1
            self._length = self._length + 1 if is_hit and self._next < len(source) else 0
        if not self._length:
            self._search()

    def odds(self) -> Iterator[float]:
        """Yield the estimated acceptance probability of each successive draft token."""
        ranks = map(_rank, count(self._length)) if self._length else ()
        left = len(self._source) - self._next if self._source else None
        return islice((self._hits[rank] / self._tries[rank] for rank in ranks), left)

    def following(self, most: int) -> list[int]:
        """Return up to `most` tokens that follow the current match."""
        if not self._length:
            return []
        found = (self._source or self._text)[self._next : self._next + most]
        if not self._source:  # A match near this text's own end is a loop.
            found = (found * most)[:most]
        return list(map(ord, found))

    def keep_answer(self) -> None:
        """Index the answer, with the tokens before it, for later requests in the same scope."""
        self._answers.add(self._scope, self._text[max(self._prompt_length - _INDEXED_SIZE, 0) :])

    def _search(self) -> None:
        text = self._text
        for source in filter(None, (self._prediction, text, self._answers.find(self._scope, text))):
            length, end = longest_match(text, source)
            if length > self._length:
                self._source, self._next, self._length = None if source is text else source, end, length


def _rank(length: int) -> int:
    return min(length.bit_length() - 2, len(_USUAL_ODDS) - 1)


class LookupProposer:
    draft_cost, most_drafts, most_sequences = 0.0, 64, math.inf

    def __init__(self) -> None:
        self._answers = EarlierAnswers()
        self._lookups: dict[Generation, Lookup] = {}
        self._forced: dict[Generation, list[int]] = {}  # Where a grammar overrules the match.

    def observe(self, runs: list[tuple[Generation, int, int]]) -> None:
        """Do nothing: the tokens are all that it needs."""

    def odds(self, generation: Generation) -> Iterator[float]:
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
        forced, self._forced = self._forced, {}
        return {
            each: forced[each][:most] if each in forced else self._lookups[each].following(most)
            for each, most in wanted.items()
        }

    def release(self, generation: Generation) -> None:
        if lookup := self._lookups.pop(generation, None):
            lookup.catch_up(generation.sequence.tokens)
            lookup.keep_answer()

    def progress(self) -> int:
        return 0
