"""Draws draft tokens as the model will draw its own."""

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

SLOTS = 3  # With more sequences than this, a step has no free row.
GPU_CONTEXT = 8192  # A GPU's memory is taken whether or not it is used.


class ModelProposer:
    """What the proposers that run a model share. Each job's odds are its own acceptance rate so far."""

    most_drafts = RESERVED_DRAFTS - 1
    most_sequences: float = RESERVED_DRAFTS - 1

    def odds(self, generation: Generation) -> Iterator[float]:
        return repeat(generation.acceptance.value)

    def release(self, generation: Generation) -> None:
        """Do nothing: its slot may serve the conversation's next turn."""


class DraftSampler:
    def __init__(self, kernels: Kernels[Any], vocab_size: int, tokens: torch.Tensor | None = None) -> None:
        """`tokens` maps each draft logit to the target's token id, if the vocabularies differ."""
        self._kernels, self._tokens = kernels, tokens
        self._resized = kernels.new_program(BatchLimits(SLOTS, SLOTS, 1)).buffer(vocab_size, logits=True)

    def extend(
        self, drafts: dict[Generation, list[int]], drawing: list[Generation], own: torch.Tensor
    ) -> None:
        """Draw one more draft token for each generation in `drawing`, from its row of the logits `own`."""
        logits = self._resized[: len(own)]
        if self._tokens is not None:
            logits.fill_(-math.inf)[:, self._tokens] = own
        elif own.shape[1] != logits.shape[1]:  # Models with one tokenizer may pad it to different sizes.
            logits.fill_(-math.inf)[:, : own.shape[1]] = own[:, : logits.shape[1]]
        else:
            logits = own
        edits = Edits()
        for row, generation in enumerate(drawing):
            generation.describe_draft_edits(edits, row, is_next=not drafts[generation])
        apply_edits(edits, logits)
        # The model will draw with the same noise, so similar logits mostly give the same token.
        draws = [each.draw(row, each.generated + len(drafts[each])) for row, each in enumerate(drawing)]
        for generation, token in zip(drawing, self._kernels.sample(logits, draws).tolist(), strict=True):
            drafts[generation].append(token)
