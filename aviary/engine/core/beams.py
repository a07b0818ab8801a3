"""Beam search, by the rules of transformers' `generate`. Each live beam is a sequence in the scheduler."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from aviary.engine.core.generation import Generation
from aviary.engine.outputs.completion import Score
from aviary.engine.plan import BeamQuery, Candidate
from aviary.engine.request import Delta, Job
from aviary.engine.sampling.edits import Edits
from aviary.errors import InvalidRequest


class _Extension(NamedTuple):
    """A beam extended by one candidate token."""

    total: float  # The sum of the log-probabilities of the beam's tokens and this one.
    parent: Generation
    token: int
    score: Score | None


def search_key(job: Job) -> Hashable:
    """Return a key that is equal for the `n` jobs of one prompt, so that they share one beam search."""
    return repr(replace(job, choice=0))


class Search:
    """The state of one request's beam search."""

    def __init__(self, root: Generation) -> None:
        """Start a search whose only beam is `root`, the request's first job."""
        self.key = search_key(root.job)
        self.ranks: dict[Hashable, int] = {}  # By job key, the rank of the finished beam that it gets.
        self.pending = {root: 0.0}  # The beams that have yet to propose, and their totals.
        self._sampling = root.job.sampling
        self._candidates: list[_Extension] = []
        self._finished: list[tuple[float, Generation]] = []

    def ask(self, beam: Generation, row: int) -> BeamQuery:
        """Return the sampler's query for a beam's likeliest next tokens. `row` is its row of logits."""
        beam.describe_edits(edits := Edits(), 0)
        # Enough candidates to fill the beam width even if every end token is among them.
        top_k = self._sampling.beam_width * max(2, 1 + len(beam.stop_tokens))
        return BeamQuery(row, top_k, edits, self._sampling.logprobs)

    def propose(self, beam: Generation, candidates: list[Candidate]) -> None:
        """Record a beam's candidates for its next token, and take the beam out of `pending`."""
        total = self.pending.pop(beam)
        self._candidates += [
            _Extension(total + candidate.logprob, beam, candidate.token, candidate.score)
            for candidate in candidates
        ]

    def advance(self) -> dict[Generation, Generation]:
        """Extend the beams by their best candidate tokens, and return a map from new live beam to parent.

        Call this once every beam has called `propose`. Beams that end are kept for `result`. Return {} when
        the search is over.
        """
        width = self._sampling.beam_width
        parents: dict[Generation, Generation] = {}
        candidates, self._candidates = sorted(self._candidates, key=lambda each: -each.total), []
        for rank, (total, parent, token, score) in enumerate(candidates):
            if len(parents) == width:
                break
            if rank >= width and token in parent.stop_tokens:
                continue
            child = parent.fork()
            child.accept(token, score)
            if not child.is_over:
                parents[child], self.pending[child] = parent, total
            elif rank < width:
                self._finished.append((self._normalized_score(child, total), child))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[:width]
        live_scores = (self._normalized_score(beam, total) for beam, total in self.pending.items())
        if len(self._finished) == width and next(live_scores, -math.inf) <= self._finished[-1][0]:
            self.pending.clear()
            return {}
        return parents

    def result(self, rank: int) -> Delta:
        """Return the whole output of the finished beam of this rank, or an error if there is none."""
        if rank < len(self._finished):
            return self._finished[rank][1].fork().report(0)
        return Delta(
            error=InvalidRequest(f"Only {len(self._finished)} answers are possible. Lower n.", param="n")
        )

    def _normalized_score(self, beam: Generation, total: float) -> float:
        """Return a beam's total log-probability, normalized by the length penalty."""
        return float(total / beam.generated**self._sampling.length_penalty)
