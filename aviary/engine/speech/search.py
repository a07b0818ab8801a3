"""Finds the tokens of one window: by beam search, or at a temperature as the best of several samples."""

from collections.abc import Callable, Generator, Sequence
from math import e, inf, log2
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from aviary.engine.request import Tokens
from aviary.modeling.speech.tokens import WhisperTokens
from aviary.modeling.speech.whisper import Feed

BEAMS = 5
_MARGIN = 5.0  # A token or a beam whose log-probability is this far below the best is dropped.
_CHECK_EVERY = 16  # The tokens between checks for a loop.
_LOG2_E = log2(e)


class Hypothesis(NamedTuple):
    tokens: Tokens = ()  # Without the end token.
    logprob: float = 0
    has_ended: bool = False

    @property
    def avg_logprob(self) -> float:
        """The mean log-probability of a token, counting an end token."""
        return self.logprob / (len(self.tokens) + 1)


class _Candidates(NamedTuple):
    logprobs: NDArray[np.float64]  # The total log-probability of each extended hypothesis.
    parents: NDArray[np.intp]
    tokens: NDArray[np.intp]


class Search:
    """Whisper's decoding of one window, with its rules for timestamps."""

    def __init__(self, special: WhisperTokens, context: int) -> None:
        """Collect the tokens that are never sampled. `context` is the decoder's maximum length."""
        self._special, self._context = special, context
        controls = range(special.end + 1, special.first_timestamp)
        self._never = np.array([*special.suppressed, *controls])

    def run(
        self,
        prompt: Sequence[int],
        temperature: float,
        seed: Sequence[int],
        is_stuck: Callable[[Tokens], bool],
    ) -> Generator[Feed, torch.Tensor, Hypothesis]:
        """Decode one Whisper window by beam search, or by best-of-5 sampling at a nonzero `temperature`.

        This coroutine yields decoder inputs, is sent their logits, and returns the likeliest hypothesis. It
        stops early if `is_stuck` finds that the best beam's tokens loop.
        """
        beams, feed, ended = [Hypothesis()], Feed([prompt]), list[Hypothesis]()
        generator = np.random.default_rng(seed)
        for position in range(len(prompt), self._context):
            candidates = _list_candidates(self._constrain((yield feed), beams), beams)
            if temperature:  # The samples share one beam at first.
                chosen = _draw(candidates, (BEAMS - len(ended)) // len(beams), temperature, generator)
            else:
                chosen = _rank(candidates.logprobs)
            children, parents = list[Hypothesis](), []
            for logprob, parent, token in zip(
                *(column[chosen].tolist() for column in candidates), strict=True
            ):
                if token == self._special.end:
                    ended.append(Hypothesis(beams[parent].tokens, logprob, has_ended=True))
                else:
                    children.append(Hypothesis((*beams[parent].tokens, token), logprob))
                    parents.append(parent)
                if len(children) == BEAMS:
                    break
            beams, feed = children, Feed([child.tokens[-1:] for child in children], position, parents)
            if not beams or (len(ended) >= BEAMS and _likeliest(ended + beams).has_ended):
                break
            if position % _CHECK_EVERY == 0 and is_stuck(_likeliest(beams).tokens):
                break
        return _likeliest(ended + beams)

    def _constrain(self, logits: torch.Tensor, beams: Sequence[Hypothesis]) -> torch.Tensor:
        """Mask logits in place by Whisper's rules, and return them.

        Control tokens are banned, text must stand between two timestamps, and those must go forward. A
        timestamp is forced where all of them together are likelier than any text token.
        """
        end, first = self._special.end, self._special.first_timestamp
        rows = logits.numpy()
        rows[:, self._never] = -inf
        for row, (tokens, _, _) in zip(rows, beams, strict=True):
            times = [token for token in tokens if token >= first]
            if not tokens:
                row[:first] = row[first + self._special.latest_first_timestamp + 1 :] = -inf
            elif tokens[-1] < first:  # Within a segment.
                row[first : times[-1] + 1] = -inf
            elif len(times) % 2:  # A segment has just opened.
                row[first:] = -inf
            else:  # A segment has just closed.
                row[:end] = row[first : times[-1]] = -inf
        # Many neighbouring timestamps share the chance that a segment ends here.
        best_text = rows[:, :first].max(1, keepdims=True)
        with np.errstate(over="ignore", invalid="ignore"):
            wants_time = np.exp(rows[:, first:] - best_text).sum(1) > 1
        rows[wants_time, :first] = -inf
        return logits


def _likeliest(hypotheses: Sequence[Hypothesis]) -> Hypothesis:
    """Return the hypothesis with the highest mean log-probability."""
    return max(hypotheses, key=lambda each: each.avg_logprob)


def _list_candidates(logits: torch.Tensor, beams: Sequence[Hypothesis]) -> _Candidates:
    """Return the beams' extensions by one token: cumulative log-probabilities, parent beams and tokens.

    Only tokens within `_MARGIN` of their beam's best are listed, so nothing has to sort the vocabulary.
    """
    best = logits.amax(1, keepdim=True)
    # Powers of 2 take torch a third of the time that `logsumexp` does.
    normalizers = (
        torch.add(-_LOG2_E * best, logits, alpha=_LOG2_E).exp2_().sum(1).log() + best[:, 0]
    ).numpy()
    rows = logits.numpy()
    parents, tokens = np.divmod(np.flatnonzero(rows > best.numpy() - _MARGIN), rows.shape[1])
    so_far = np.array([beam.logprob for beam in beams])
    return _Candidates(rows[parents, tokens] + (so_far - normalizers)[parents], parents, tokens)


def _rank(logprobs: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the indexes of the best candidates within `_MARGIN` of the top, best first.

    There are up to twice `BEAMS`, since one of each beam's may be the end token.
    """
    chosen: NDArray[np.intp] = np.argsort(-logprobs, kind="stable")[: 2 * BEAMS]
    return chosen[: np.count_nonzero(logprobs > logprobs.max() - _MARGIN)]


def _draw(
    candidates: _Candidates, count: int, temperature: float, generator: np.random.Generator
) -> NDArray[np.intp]:
    """Return the indexes of `count` candidates for each beam, sampled with replacement by Gumbel-max."""
    logprobs, parents, _ = candidates
    noisy = logprobs + temperature * generator.gumbel(size=(count, len(logprobs)))
    own = (np.where(parents == parent, noisy, -inf).argmax(1) for parent in np.unique(parents))
    return np.concatenate(list(own))
