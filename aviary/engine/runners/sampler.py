"""Carries out sampling plans on torch's logits. For plain draws the host waits for the device once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from aviary.engine.outputs.completion import Score
from aviary.engine.plan import BeamQuery, Candidate, PromptQuery, Sampled, SamplingPlan
from aviary.engine.sampling.edits import Edits
from aviary.kernels.interface import Kernels
from aviary.kernels.memory import upload

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold.


class Sampler:
    """Samples tokens and computes log-probabilities, in two phases so that the device can run ahead."""

    def __init__(self, kernels: Kernels[Any]) -> None:
        self._kernels = kernels
        self._sampled = Sampled()
        self._drawn: torch.Tensor | None = None
        self._scored: tuple[torch.Tensor, dict[int, int]] | None = None

    def launch(self, logits: torch.Tensor, plan: SamplingPlan) -> None:
        """Start sampling from `logits`, which the plan's edits may change in place. `settle` has the results.

        Prompt scores and beam candidates are computed at once. Reported logprobs are from before the edits.
        """
        self._sampled = Sampled(
            prompts=[
                _score_prompt(self._rows(logits, range(query.row, query.row + len(query.tokens))), query)
                for query in plan.prompts
            ],
            beams=[_best_tokens(self._rows(logits, [query.row]), query) for query in plan.beams],
        )
        if plan.alternatives:
            rows = [plan.draws[draw].row for draw in plan.alternatives]
            self._scored = log_probabilities(self._rows(logits, rows)), plan.alternatives
        self._drawn = self._draw(logits, plan) if plan.draws else None

    def settle(self) -> Sampled:
        """Wait for the last plan's tokens and scores, and return them on the host. It may be called again.

        Call it before another pass is queued, or it waits for that pass too.
        """
        sampled = self._sampled
        if self._drawn is not None:
            sampled.tokens, self._drawn = self._read(self._drawn), None
        if self._scored:
            (logprobs, wanted), self._scored = self._scored, None
            scores = read_scores(logprobs, [sampled.tokens[draw] for draw in wanted], list(wanted.values()))
            sampled.scores = dict(zip(wanted, scores, strict=True))
        return sampled

    def fill_in(self, tokens: NDArray[np.int32]) -> None:
        """Replace the placeholders in a batch's input `tokens` by the tokens that the last step sampled.

        A placeholder is negative: ~n stands for that step's nth sample. This waits for the device.
        """
        drawn = self.settle().tokens
        if (placeholders := tokens < 0).any():
            tokens[placeholders] = np.array(drawn, np.int32)[~tokens[placeholders]]

    def _rows(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        """Return some rows of logits as a torch tensor."""
        return logits[rows.start : rows.stop] if isinstance(rows, range) else pick_rows(logits, rows)

    def _draw(self, logits: torch.Tensor, plan: SamplingPlan) -> torch.Tensor:
        """Apply a plan's logit edits and sample. The tokens stay on the device."""
        apply_edits(plan.edits, logits)
        return self._kernels.sample(logits, plan.draws)

    def _read(self, drawn: torch.Tensor) -> list[int]:
        """Wait for the sampled tokens, and copy them to the host."""
        return drawn.tolist()


def _score_prompt(logits: torch.Tensor, query: PromptQuery) -> list[Score]:
    """Return the log-probabilities of a query's prompt tokens, one from each row of logits."""
    return read_scores(log_probabilities(logits), query.tokens, [query.alternatives] * len(query.tokens))


def profile_scoring(rows: int, vocab_size: int, device: str) -> None:
    """Compute log-probabilities for `rows` dummy rows, so that their peak memory can be measured."""
    _score_prompt(torch.zeros((rows, vocab_size), device=device), PromptQuery(0, (0,) * rows, 1))


def _best_tokens(logits: torch.Tensor, query: BeamQuery) -> list[Candidate]:
    """Return a beam's likeliest next tokens after its edits, without those that are banned."""
    unedited = log_probabilities(logits)
    apply_edits(query.edits, edited := unedited.clone())
    logprobs, tokens = (part.tolist() for part in edited[0].topk(min(query.top_k, unedited.shape[1])))
    scores: list[Score] | list[None] = [None] * len(tokens)
    if query.alternatives is not None:
        [likeliest] = read_scores(unedited, tokens[:1], [query.alternatives])
        scores = [Score(logprob, likeliest.top) for logprob in unedited[0, tokens].tolist()]
    return [
        candidate for candidate in map(Candidate, logprobs, tokens, scores) if candidate.logprob > -torch.inf
    ]


def apply_edits(edits: Edits, logits: torch.Tensor) -> None:
    """Apply biases, penalties and grammar masks to logits, in place."""
    for entries in filter(lambda each: each.parts, (edits.biases, edits.repeats, edits.penalties)):
        flat = logits.as_strided([(len(logits) - 1) * logits.stride(0) + logits.shape[1]], [1])
        at, tokens, amounts = map(np.concatenate, zip(*entries.parts, strict=True))
        places, values = upload(at * logits.stride(0) + tokens, logits.device), upload(amounts, logits.device)
        if entries is edits.repeats:
            before = flat.index_select(0, places)
            flat.index_copy_(0, places, torch.where(before > 0, before / values, before * values))
        else:
            flat.index_add_(0, places, values)
    if edits.allowed:
        masks = mask_bytes(edits, logits.shape[1])
        bits = upload(1 << np.arange(8, dtype=np.uint8), logits.device)
        banned = (upload(masks, logits.device)[..., None] & bits == 0).flatten(1)[:, : logits.shape[1]]
        rows = upload(np.array(list(edits.allowed)), logits.device)
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(banned, -torch.inf))


def mask_bytes(edits: Edits, vocab_size: int) -> NDArray[np.uint8]:
    """Stack the edits' token bitmasks, with a row for each constrained row of logits."""
    return np.stack([np.frombuffer(mask, np.uint8, -(-vocab_size // 8)) for mask in edits.allowed.values()])


def pick_rows(tensor: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """Return a copy of some rows of a tensor, on its own device."""
    return tensor.index_select(0, upload(np.array(rows, np.int64), tensor.device))


def log_probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Return each row's log-softmax, with NaN and minus infinity as `LOWEST_LOGPROB`."""
    return logits.log_softmax(1).nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def read_scores(logprobs: torch.Tensor, tokens: Sequence[int], alternatives: Sequence[int]) -> list[Score]:
    """Return the log-probability of each row's token, with its top `alternatives`."""
    own = logprobs.gather(1, upload(np.array(tokens, np.int64), logprobs.device)[:, None])[:, 0]
    values, best = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    rows = zip(own.tolist(), best.tolist(), values.tolist(), alternatives, strict=True)
    return [Score(logprob, dict(zip(ids[:count], odds, strict=False))) for logprob, ids, odds, count in rows]
