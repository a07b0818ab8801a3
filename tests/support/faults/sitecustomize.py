"""Faults for a worker's engine. `with_faults` puts this folder on the worker's path."""

import os
import time
from pathlib import Path

from aviary.workers.engine_loop import EngineLoop

POISON_SEED, RAISING_SEED, HANGING_SEED, SLOW_SEED = 6660, 6661, 6662, 6663
# The worker that begins such a job silently drops it before its last token. A seed would change the answer.
STALLING_PRIORITY = 66

# A step is slowed for each token that it gives a job, so an answer lasts as long with drafts as without.
# Few drafts keep its stream steady.
_MOST_DRAFTS = 2

_PROMPT = "words from a prompt"
_construct = EngineLoop.__init__


def _construct_faulty(loop, engine, send):
    step, add, progress, seeds, extra = engine.step, engine.add, engine.progress, set(), [0]
    tokens_left = {}
    if proposer := getattr(engine, "_proposer", None):
        proposer.max_drafts = _MOST_DRAFTS

    def wait(tokens):
        if tokens > 0 and not Path(os.environ["HURRY_FILE"]).is_file():
            time.sleep(tokens * float(os.environ["STEP_DELAY_S"]))

    def add_and_note(key, generation, index):
        job = generation.job
        seeds.add(job.sampling.seed)
        if job.priority == STALLING_PRIORITY and not job.generated:
            tokens_left[key] = job.sampling.max_tokens - 1
        add(key, generation, index)

    def faulty_step():
        wait(1)
        if POISON_SEED in seeds:
            os._exit(1)
        if RAISING_SEED in seeds:
            raise ValueError(_PROMPT)
        if HANGING_SEED in seeds:
            time.sleep(3600)
        for _ in range(60 if SLOW_SEED in seeds else 0):  # A six-second step that is getting on.
            time.sleep(0.1)
            extra[0] += 1
        seeds.clear()
        accepted = engine.load().accepted_tokens
        deltas = step()
        if engine.load().accepted_tokens > accepted:
            wait(max((len(delta.tokens) for _, delta in deltas), default=0) - 1)
        for key, delta in deltas:
            if key in tokens_left:
                tokens_left[key] -= len(delta.tokens)
                if tokens_left[key] <= (_MOST_DRAFTS if proposer else 0):
                    engine.abort(key)
        return deltas

    engine.add, engine.step, engine.progress = add_and_note, faulty_step, lambda: progress() + extra[0]
    _construct(loop, engine, send)


if __name__ == "sitecustomize":
    EngineLoop.__init__ = _construct_faulty
