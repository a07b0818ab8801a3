"""Draws the next token of many jobs at once. The host waits for the device once, to read them."""

from collections.abc import Mapping

import torch

from aviary.engine.core.generation import Generation
from aviary.engine.runners.decoder import Runner
from aviary.engine.sampling.logits import Edits, log_probabilities, pick_rows, read_scores
from aviary.errors import AviaryError


def draw_tokens(runner: Runner, logits: torch.Tensor, generations: Mapping[int, Generation]) -> None:
    """`generations` are by their rows."""
    edits, drawing = Edits(), {}
    for row, generation in generations.items():
        try:
            if generation.wants_token():
                generation.describe_edits(edits, row)
                drawing[row] = generation
        except AviaryError as error:
            generation.fail(error)
    if not drawing:
        return
    scored = {
        row: count for row, each in drawing.items() if (count := each.job.sampling.logprobs) is not None
    }
    logprobs = log_probabilities(pick_rows(logits, list(scored))) if scored else None
    edits.apply(logits)
    drawn = runner.sample(logits, [each.draw(row, each.generated) for row, each in drawing.items()])
    tokens, scores = dict(zip(drawing, drawn.tolist(), strict=True)), {}
    if logprobs is not None:
        read = read_scores(logprobs, [tokens[row] for row in scored], list(scored.values()))
        scores = dict(zip(scored, read, strict=True))
    for row, generation in drawing.items():
        try:
            generation.accept(tokens[row], scores.get(row))
        except AviaryError as error:
            generation.fail(error)
