"""The engine loop's body: schedule, forward, sample."""

import time
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch

from aviary.engine.core.beams import Search, search_key
from aviary.engine.core.generation import Generation
from aviary.engine.core.scheduler import Grant, Scheduler, Sequence
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Delta, Job
from aviary.engine.runners.decoder import Runner
from aviary.engine.runners.sampler import draw_tokens
from aviary.engine.sampling.grammar import GrammarCompiler
from aviary.engine.spec_decode.policy import MOST_ROWS, Guesser, share_rows
from aviary.engine.trace import Trace
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError, Unavailable, WeightsGone
from aviary.kernels.batch import BLOCK_TOKENS, Chunk

News = list[tuple[Any, Delta]]


class GenerationEngine:
    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        limits: Limits,
        guesser: Guesser | None,
        trace: Trace,
        adapters: tuple[str, ...],
    ) -> None:
        self.runner, self.limits = runner, limits
        self.kernels, self.weight_bytes = runner.kernels, runner.weight_bytes
        self._vocabulary, self._guesser, self._trace = vocabulary, guesser, trace
        self._adapters = {name: index for index, name in enumerate(("", *adapters), -1)}
        self._grammars = GrammarCompiler(vocabulary)
        self._scheduler = Scheduler(
            num_blocks=limits.kv_tokens // BLOCK_TOKENS,
            max_sequences=limits.max_sequences,
            prefill_tokens=limits.prefill_tokens,
            shares_prefixes=runner.shares_prefixes,
        )
        # Each is owned by a job's key, or as a beam by a search.
        self._generations: dict[Sequence, tuple[Hashable, Generation]] = {}
        self._work: dict[Hashable, Sequence | Search] = {}
        self._searches: dict[Hashable, Search] = {}
        self._steps = self._guesses = self._right_guesses = 0

    def prepare(self, job: Job) -> Generation:
        if job.adapter not in self._adapters:
            raise WeightsGone(f"This worker does not have the adapter {job.adapter!r}.")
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
        job, owner = prepared.job, key
        if job.sampling.beam_width == 1 or job.sampling.max_tokens == 0:
            self._work[key] = prepared.sequence
        else:
            self._work[key] = owner = self._searches.setdefault(search_key(job), Search(prepared))
            owner.ranks[key] = job.choice
            if len(owner.ranks) > 1:
                return
        self._generations[prepared.sequence] = owner, prepared
        self._scheduler.add(prepared.sequence)

    def abort(self, key: Hashable) -> None:
        match self._work.pop(key, None):
            case Sequence() as sequence:
                self._drop(sequence)
            case Search() as search:
                del search.ranks[key]
                if not search.ranks:
                    del self._searches[search.key]
                    for beam in search.pending:
                        self._drop(beam.sequence)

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
        return self.runner.progress() + self._steps + (self._guesser.progress() if self._guesser else 0)

    def step(self) -> News:
        trace, now = self._trace, time.monotonic()
        trace.begin()
        if not (grants := self._scheduler.schedule()):
            return []
        granted = {self._generations[grant.sequence][1]: grant for grant in grants}
        trace.end("schedule", sequences=len(grants), queued=self._scheduler.size - len(grants))
        guesses = self._guess(granted, self._guesser) if self._guesser else {}
        work = {each: self._chunk(each, grant, guesses.get(each, [])) for each, grant in granted.items()}
        logits = self.runner.forward(work)
        if trace:
            kinds = {f"{kind}_ms": round(seconds * 1e3, 3) for kind, seconds in self.runner.timings().items()}
            trace.end("forward", tokens=sum(len(chunk.tokens) for chunk in work.values()), **kinds)
        caught_up: dict[int, Generation] = {}  # By the row of their last known token.
        beams: dict[Search, dict[Generation, int]] = {}
        row = 0
        for generation, (sequence, start, stop) in granted.items():
            generation.began = generation.began or now
            row += (outputs := work[generation].outputs)
            if generation.scoring:
                generation.score_prompt(start, logits[row - outputs : row])
            if stop < len(sequence.tokens):
                continue
            if isinstance(owner := self._generations[sequence][0], Search):
                beams.setdefault(owner, {})[generation] = row - 1
            else:
                caught_up[row - 1 - len(guesses.get(generation, ()))] = generation
        drawing = caught_up
        while drawing:
            draw_tokens(self.runner, logits, drawing)
            drawing = self._check_guesses(drawing, guesses) if guesses else {}
        self._steps += 1
        news = [
            self._report(self._generations[each.sequence][0], each.take_delta(), each)
            for each in caught_up.values()
        ]
        for search, rows in beams.items():
            news += self._extend_beams(search, rows, logits)
        trace.end("sample")
        return news

    def _chunk(self, generation: Generation, grant: Grant, guesses: list[int]) -> Chunk:
        sequence, start, stop = grant
        outputs = stop - start if generation.scoring else int(stop == len(sequence.tokens))
        tokens, adapter = sequence.tokens[start:stop] + guesses, self._adapters[generation.job.adapter]
        return Chunk(tokens, start, sequence.blocks, outputs + len(guesses), adapter)

    def _extend_beams(self, search: Search, rows: dict[Generation, int], logits: torch.Tensor) -> News:
        """A beam that is done before the others leaves them its room, and its children start afresh."""
        failure, parents = None, {}
        try:
            for beam, row in rows.items():
                search.propose(beam, logits[row : row + 1])
            parents = {} if search.pending else search.advance()
        except AviaryError as error:
            failure = error
        for child, parent in parents.items():
            self._generations[child.sequence] = search, child
            self._scheduler.fork(parent.sequence, child.sequence)
            self.runner.fork(parent.sequence, child.sequence)
        for beam in rows:
            self._drop(beam.sequence)
        if search.pending and not failure:
            return []
        results = {
            key: Delta(error=failure) if failure else search.result(rank)
            for key, rank in search.ranks.items()
        }
        return [self._report(key, delta, beam) for key, delta in results.items()]

    def _guess(self, granted: dict[Generation, Grant], guesser: Guesser) -> dict[Generation, list[int]]:
        decoding = all(
            sequence.generating and stop - start == 1 for sequence, start, stop in granted.values()
        )
        if not decoding or self._searches or len(granted) < self._scheduler.size or len(granted) >= MOST_ROWS:
            return {}  # Prompts, beams and waiting requests have a better use for the rows.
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

    def _check_guesses(
        self, drawn: dict[int, Generation], guesses: dict[Generation, list[int]]
    ) -> dict[int, Generation]:
        """Where the token drawn was the one guessed, the next row already has the logits that follow it."""
        right = {}
        for row, generation in drawn.items():
            if not generation.is_over and (unchecked := guesses.get(generation)):
                hit = unchecked.pop(0) == generation.sequence.tokens[-1]
                generation.hit_rate.record(hit)
                if hit:
                    generation.sequence.computed += 1
                    right[row + 1] = generation
        self._right_guesses += len(right)
        return right

    def _report(self, key: Hashable, delta: Delta, generation: Generation) -> tuple[Hashable, Delta]:
        delta.prefill_s = time.monotonic() - generation.began
        if delta.is_last:
            self.abort(key)
        return key, delta

    def _drop(self, sequence: Sequence) -> None:
        if self._generations.pop(sequence, None):
            self._scheduler.remove(sequence)
