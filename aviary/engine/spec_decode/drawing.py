"""Samples draft tokens with the settings and the noise that the target model will use."""

import math
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import torch

from aviary.engine.core.drafting import RESERVED_DRAFTS
from aviary.engine.core.generation import Generation
from aviary.engine.runners.sampler import apply_edits
from aviary.engine.sampling.edits import Edits
from aviary.kernels.interface import BatchLimits, Kernels

SLOTS = 3  # How many sequences get drafts at once. With more, a step has no free row.
GPU_CONTEXT = 8192  # The limit on a draft's context, since a GPU's KV memory is taken even if unused.


class ModelProposer:
    """The base of the proposers that run a model: a draft model or a trained head."""

    max_drafts = RESERVED_DRAFTS - 1
    max_sequences: float = RESERVED_DRAFTS - 1

    def odds(self, generation: Generation) -> Iterator[float]:
        """Yield the job's acceptance rate so far, as the chance for every draft token."""
        return repeat(generation.acceptance.value)

    def release(self, generation: Generation) -> None:
        """Do nothing when a job ends: its draft KV cache may serve the conversation's next turn."""


class DraftSampler:
    """Samples from a draft model's logits, mapped to the target's vocabulary."""

    def __init__(self, kernels: Kernels[Any], vocab_size: int, tokens: torch.Tensor | None = None) -> None:
        """Allocate a buffer of logits for the target's `vocab_size`.

        `tokens` maps each draft logit to the target's token id, if the vocabularies differ.
        """
        self._kernels, self._tokens = kernels, tokens
        self._resized = kernels.new_program(BatchLimits(SLOTS, SLOTS, 1)).buffer(vocab_size, logits=True)

    def extend(
        self, drafts: dict[Generation, list[int]], drawing: list[Generation], draft_logits: torch.Tensor
    ) -> None:
        """Append to `drafts` one more token for each generation in `drawing`, from its row of logits."""
        logits = self._resized[: len(draft_logits)]
        if self._tokens is not None:
            logits.fill_(-math.inf)[:, self._tokens] = draft_logits
        # Models with one tokenizer may pad it to different sizes.
        elif draft_logits.shape[1] != logits.shape[1]:
            logits.fill_(-math.inf)[:, : draft_logits.shape[1]] = draft_logits[:, : logits.shape[1]]
        else:
            logits = draft_logits
        edits = Edits()
        for row, generation in enumerate(drawing):
            generation.describe_draft_edits(edits, row, is_next=not drafts[generation])
        apply_edits(edits, logits)
        # The model will draw with the same noise, so similar logits mostly give the same token.
        draws = [each.draw(row, each.generated + len(drafts[each])) for row, each in enumerate(drawing)]
        for generation, token in zip(drawing, self._kernels.sample(logits, draws).tolist(), strict=True):
            drafts[generation].append(token)
