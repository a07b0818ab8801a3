"""The engine loop's body: schedule, forward, sample."""

from collections.abc import Hashable
from typing import Any

import torch

from aviary.engine.generation import Generation
from aviary.engine.grammar import GrammarCompiler
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job
from aviary.engine.scheduler import Grant, Scheduler, Sequence
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError, ContextTooLong
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import Group


class GenerationEngine:
    """Rank 0 steps. The other ranks only `follow`."""

    def __init__(self, decoder: Decoder, group: Group, vocabulary: Vocabulary, limits: Limits) -> None:
        self.limits = limits
        self.kernels = decoder.kernels.name
        self.weight_bytes = decoder.kernels.weight_bytes
        self._decoder, self._group, self._vocabulary = decoder, group, vocabulary
        self._grammars = GrammarCompiler(vocabulary)
        self._scheduler = Scheduler(
            num_blocks=limits.kv_tokens // BLOCK_TOKENS,
            max_sequences=limits.max_sequences,
            prefill_tokens=limits.prefill_tokens,
        )
        self._generations: dict[Sequence, tuple[Hashable, Generation]] = {}
        self._sequences: dict[Hashable, Sequence] = {}
        self._steps = 0

    def prepare(self, job: Job) -> Generation:
        # A replacement worker may have found a smaller KV budget than the one the job was checked against.
        if (total := len(job.prompt) + job.sampling.max_tokens) > self.limits.context:
            raise ContextTooLong(
                f"The request needs {total} tokens, but this worker holds {self.limits.context}."
            )
        grammar = job.sampling.grammar
        return Generation(job, self._vocabulary, self._grammars.compile(grammar) if grammar else None)

    def add(self, key: Hashable, prepared: Generation) -> None:
        self._generations[prepared.sequence] = key, prepared
        self._sequences[key] = prepared.sequence
        self._scheduler.add(prepared.sequence)

    def abort(self, key: Hashable) -> None:
        if sequence := self._sequences.pop(key, None):
            del self._generations[sequence]
            self._scheduler.remove(sequence)

    def load(self) -> Load:
        scheduler = self._scheduler
        running = len(scheduler.running)
        return Load(
            running, scheduler.size - running, scheduler.pool.in_use * BLOCK_TOKENS, scheduler.preemptions
        )

    def progress(self) -> int:
        return self._decoder.progress() + self._steps

    def step(self) -> list[tuple[Any, Delta]]:
        if not (grants := self._scheduler.schedule()):
            return []
        chunks = [self._chunk(grant) for grant in grants]
        logits = self._decoder.forward(make_batch(self._group.broadcast(chunks)))
        caught_up: dict[int, Generation] = {}  # By their row of logits.
        row = 0
        for (sequence, start, stop), chunk in zip(grants, chunks, strict=True):
            _, generation = self._generations[sequence]
            row += chunk.outputs
            if generation.scoring:
                generation.score_prompt(start, logits[row - chunk.outputs : row].numpy())
            if stop == len(sequence.tokens):
                caught_up[row - 1] = generation
        self._sample(logits, caught_up)
        self._steps += 1
        return [self._report(generation) for generation in caught_up.values()]

    def follow(self) -> None:
        while True:
            self._decoder.forward(make_batch(self._group.broadcast()))

    def _chunk(self, grant: Grant) -> Chunk:
        sequence, start, stop = grant
        _, generation = self._generations[sequence]
        outputs = stop - start if generation.scoring else int(stop == len(sequence.tokens))
        return Chunk(sequence.tokens[start:stop], start, sequence.blocks, outputs)

    def _sample(self, logits: torch.Tensor, generations: dict[int, Generation]) -> None:
        rows, draws = logits.numpy(), []
        for row, generation in generations.items():
            try:
                if not generation.is_over and (draw := generation.prepare_draw(rows, row)):
                    draws.append(draw)
            except AviaryError as error:
                generation.fail(error)
        for draw, token in zip(draws, self._decoder.kernels.sample(logits, draws), strict=True):
            try:
                generations[draw.row].accept(token)
            except AviaryError as error:
                generations[draw.row].fail(error)

    def _report(self, generation: Generation) -> tuple[Hashable, Delta]:
        key, _ = self._generations[generation.sequence]
        delta = generation.take_delta()
        if delta.is_last:
            self.abort(key)
        return key, delta
