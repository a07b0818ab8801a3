"""Finds the tokens of one window: by beam search, or at a temperature as the best of several samples."""

from collections.abc import Callable, Generator, Sequence
from math import inf
from typing import NamedTuple

import torch

from aviary.engine.request import Tokens
from aviary.modeling.speech.tokens import WhisperTokens
from aviary.modeling.speech.whisper import Feed

BEAMS = 5
_BEAM_MARGIN = 5.0  # A beam whose log-probability falls so far behind the best is dropped.
_CHECK_EVERY = 16  # Tokens.
_GROUP = 256  # Tokens, for `_top_tokens`.


class Hypothesis(NamedTuple):
    tokens: Tokens = ()  # Without the end token.
    logprob: float = 0
    has_ended: bool = False

    @property
    def avg_logprob(self) -> float:
        return self.logprob / (len(self.tokens) + 1)


class _Continuation(NamedTuple):
    logprob: float  # Of the whole hypothesis.
    parent: int
    token: int


class Search:
    def __init__(self, special: WhisperTokens, context: int) -> None:
        self._special, self._context = special, context
        controls = range(special.end + 1, special.first_timestamp)
        self._never = torch.tensor([*special.suppressed, *controls])

    def run(
        self, prompt: Sequence[int], temperature: float, seed: int, is_stuck: Callable[[Tokens], bool]
    ) -> Generator[Feed, torch.Tensor, Hypothesis]:
        """Yield what to decode next, and be sent its logits. Returns the likeliest hypothesis.

        It gives up early once the likeliest `is_stuck`, which would else go on to the end of the context.
        """
        beams, feed, ended = [Hypothesis()], Feed([prompt]), list[Hypothesis]()
        generator = torch.Generator().manual_seed(seed)
        for position in range(len(prompt), self._context):
            logprobs = self._constrain((yield feed), beams).log_softmax(1)
            if temperature:
                continuations = _draw(logprobs, beams, BEAMS - len(ended), temperature, generator)
            else:
                continuations = _rank(logprobs, beams)
            children, parents = list[Hypothesis](), []
            for logprob, parent, token in continuations:
                if token == self._special.end:
                    ended.append(Hypothesis(beams[parent].tokens, logprob, has_ended=True))
                elif logprob > -inf:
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
        """Allow only text between a pair of timestamps, and only timestamps that go forward. In place."""
        end, first = self._special.end, self._special.first_timestamp
        logits.index_fill_(1, self._never, -inf)
        for row, (tokens, _, _) in zip(logits.numpy(), beams, strict=True):
            times = [token for token in tokens if token >= first]
            if not tokens:
                row[:first] = row[first + self._special.latest_first_timestamp + 1 :] = -inf
            elif tokens[-1] < first:  # Within a segment.
                row[first : times[-1] + 1] = -inf
            elif len(times) % 2:  # A segment has just opened.
                row[first:] = -inf
            else:  # One has just closed.
                row[:end] = row[first : times[-1]] = -inf
        # Many neighbouring timestamps share the chance that a segment ends here.
        wants_time = logits[:, first:].logsumexp(1) > logits[:, :first].amax(1)
        logits.numpy()[wants_time.numpy(), :first] = -inf
        return logits


def _likeliest(hypotheses: Sequence[Hypothesis]) -> Hypothesis:
    return max(hypotheses, key=lambda each: each.avg_logprob)


def _rank(logprobs: torch.Tensor, beams: Sequence[Hypothesis]) -> list[_Continuation]:
    """Return the best continuations, best first. One of each beam's may be the end token."""
    values, tokens = (part.tolist() for part in _top_tokens(logprobs, BEAMS + 1))
    continuations = (
        _Continuation(beam.logprob + value, parent, token)
        for parent, beam in enumerate(beams)
        for value, token in zip(values[parent], tokens[parent], strict=True)
    )
    ranked = sorted(continuations, reverse=True)
    return [each for each in ranked if each.logprob > ranked[0].logprob - _BEAM_MARGIN]


def _top_tokens(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Do as `topk`, several times faster: the best tokens lie in the groups that have the best maxima."""
    rows, size = scores.shape
    grouped = size - size % _GROUP
    maxima = scores[:, :grouped].view(rows, -1, _GROUP).amax(2)
    groups = maxima.topk(min(count, maxima.shape[1])).indices
    members = (groups[..., None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    candidates = torch.cat([members, torch.arange(grouped, size).expand(rows, -1)], dim=1)
    values, places = scores.gather(1, candidates).topk(count)
    return values, candidates.gather(1, places)


def _draw(
    logprobs: torch.Tensor,
    beams: Sequence[Hypothesis],
    count: int,
    temperature: float,
    generator: torch.Generator,
) -> list[_Continuation]:
    """Draw the next token of `count` samples, which at first share one beam."""
    totals = ((logprobs - logprobs.amax(1, keepdim=True)) / max(temperature, 1e-4)).softmax(1).cumsum(1)
    chances = 1 - torch.rand(len(beams), count // len(beams), generator=generator)
    return [
        _Continuation(beams[parent].logprob + float(logprobs[parent, token]), parent, token)
        for parent, tokens in enumerate(torch.searchsorted(totals, chances * totals[:, -1:]).tolist())
        for token in tokens
    ]
