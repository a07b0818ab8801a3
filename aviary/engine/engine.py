"""The engine loop's body: schedule, forward, sample."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from aviary.engine.generation import Generation
from aviary.engine.grammar import GrammarCompiler
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job
from aviary.engine.scheduler import Grant, Scheduler, Sequence
from aviary.engine.speculation import MOST_ROWS, Guesser, share_rows
from aviary.engine.trace import Trace
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError, Unavailable
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import Group


class GenerationEngine:
    """Rank 0 steps. The other ranks only `follow`."""

    def __init__(
        self,
        decoder: Decoder,
        group: Group,
        vocabulary: Vocabulary,
        limits: Limits,
        guesser: Guesser | None,
        trace: Trace,
    ) -> None:
        self._guesser, self._trace = guesser, trace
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
        self._steps = self._guesses = self._right_guesses = 0

    def prepare(self, job: Job) -> Generation:
        # A replacement worker may have found a smaller KV budget than the one the job was checked against.
        if (room := self.limits.context - len(job.prompt)) < job.sampling.max_tokens:
            if room <= len(job.generated):
                raise Unavailable(
                    f"The answer has outgrown the new worker's context of {self.limits.context}."
                )
            job = replace(job, sampling=replace(job.sampling, max_tokens=room))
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
        return Load(
            running=len(scheduler.running),
            queued=scheduler.size - len(scheduler.running),
            kv_tokens_in_use=scheduler.pool.in_use * BLOCK_TOKENS,
            preemptions=scheduler.preemptions,
            guesses=self._guesses,
            right_guesses=self._right_guesses,
        )

    def progress(self) -> int:
        return self._decoder.progress() + self._steps + (self._guesser.progress() if self._guesser else 0)

    def step(self) -> list[tuple[Any, Delta]]:
        trace = self._trace
        trace.begin()
        if not (grants := self._scheduler.schedule()):
            return []
        granted = {self._generations[grant.sequence][1]: grant for grant in grants}
        trace.end("schedule", sequences=len(grants), queued=self._scheduler.size - len(grants))
        guesses = self._guess(granted, self._guesser) if self._guesser else {}
        chunks = [
            _chunk(generation, grant, guesses.get(generation, [])) for generation, grant in granted.items()
        ]
        batch = make_batch(self._group.broadcast(chunks))
        logits = self._decoder.forward(batch)
        if trace:
            kinds = {
                f"{kind}_ms": round(seconds * 1e3, 3) for kind, seconds in self._decoder.timings().items()
            }
            trace.end("forward", tokens=len(batch.tokens), **kinds)
        caught_up: dict[int, Generation] = {}  # By the row of their last known token.
        row = 0
        for (generation, (sequence, start, stop)), chunk in zip(granted.items(), chunks, strict=True):
            row += chunk.outputs
            if generation.scoring:
                generation.score_prompt(start, logits[row - chunk.outputs : row].numpy())
            if stop == len(sequence.tokens):
                caught_up[row - 1 - len(guesses.get(generation, ()))] = generation
        drawing = caught_up
        while drawing:
            drawing = self._check_guesses(self._sample(logits, drawing), guesses)
        self._steps += 1
        news = [self._report(generation) for generation in caught_up.values()]
        trace.end("sample")
        return news

    def follow(self) -> None:
        while True:
            self._decoder.forward(make_batch(self._group.broadcast()))

    def _guess(self, granted: dict[Generation, Grant], guesser: Guesser) -> dict[Generation, list[int]]:
        decoding = all(
            sequence.generating and stop - start == 1 for sequence, start, stop in granted.values()
        )
        if not decoding or len(granted) < self._scheduler.size or len(granted) >= MOST_ROWS:
            return {}  # Prompts and waiting requests have a better use for the rows.
        rates = [generation.hit_rate.value for generation in granted]
        limits = [generation.job.sampling.max_tokens - generation.generated - 1 for generation in granted]
        wanted = {}
        for generation, count in zip(granted, share_rows(rates, limits, guesser.least_odds), strict=True):
            caught_up = generation.sequence.computed == len(generation.sequence.tokens)
            if count and caught_up and (count := self._scheduler.make_room(generation.sequence, count)):
                wanted[generation] = count
            else:
                generation.hit_rate.rest()
        guesses = guesser.guess(wanted)
        self._guesses += (count := sum(map(len, guesses.values())))
        self._trace.end("guess", tokens=count)
        return guesses

    def _sample(self, logits: torch.Tensor, generations: dict[int, Generation]) -> dict[int, Generation]:
        """Draw a token for each, and return those that go on."""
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
        return {row: generation for row, generation in generations.items() if not generation.is_over}

    def _check_guesses(
        self, drawn: dict[int, Generation], guesses: dict[Generation, list[int]]
    ) -> dict[int, Generation]:
        """Where the token drawn was the one guessed, the next row already has the logits that follow it."""
        right = {}
        for row, generation in drawn.items():
            if unchecked := guesses.get(generation):
                hit = unchecked.pop(0) == generation.sequence.tokens[-1]
                generation.hit_rate.record(hit)
                if hit:
                    generation.sequence.computed += 1
                    right[row + 1] = generation
        self._right_guesses += len(right)
        return right

    def _report(self, generation: Generation) -> tuple[Hashable, Delta]:
        key, _ = self._generations[generation.sequence]
        delta = generation.take_delta()
        if delta.is_last:
            self.abort(key)
        return key, delta


def _chunk(generation: Generation, grant: Grant, guesses: list[int]) -> Chunk:
    sequence, start, stop = grant
    outputs = stop - start if generation.scoring else int(stop == len(sequence.tokens))
    return Chunk(sequence.tokens[start:stop] + guesses, start, sequence.blocks, outputs + len(guesses))
