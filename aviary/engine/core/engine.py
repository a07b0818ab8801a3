"""The engine loop's body: schedule, start the runner, and hand its tokens to their jobs."""

import time
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from aviary.engine.core.beams import Search, search_key
from aviary.engine.core.drafting import Drafter, Proposer
from aviary.engine.core.generation import Generation, sequence_of
from aviary.engine.core.images import ImageEncoder, PromptImages, image_rows
from aviary.engine.core.kv_cache import KVCacheManager
from aviary.engine.core.kv_moves import KVMover, Moved
from aviary.engine.core.scheduler import Scheduler
from aviary.engine.core.sequence import Sequence
from aviary.engine.core.step import Step
from aviary.engine.core.step_cost import StepSize
from aviary.engine.interface import Follower, Load, within_context
from aviary.engine.limits import Limits
from aviary.engine.plan import CacheChanges, Runner
from aviary.engine.request import Delta, Job
from aviary.engine.sampling.grammar import GrammarCompiler
from aviary.engine.tiers.store import TieredStore
from aviary.engine.trace import Trace
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError, WeightsGone
from aviary.kernels.batch import BLOCK_TOKENS

_ENCODER_WAIT_S = 0.01  # How long an idle step waits for an image to be encoded.
# From this many sequences on, an asynchronous runner stays a step ahead, and drafting is off.
_OVERLAP_SEQUENCES = 8
Deltas = list[tuple[Any, Delta]]


class GenerationEngine:
    """The native continuous-batching engine for text generation."""

    def __init__(
        self,
        runner: Runner,
        vocabulary: Vocabulary,
        limits: Limits,
        proposer: Proposer | None,
        trace: Trace,
        adapters: tuple[str, ...],
        encoder: ImageEncoder | None = None,
        store: TieredStore | None = None,
        kv_identity: str = "",
    ) -> None:
        """Build the KV cache manager and the scheduler around a loaded runner.

        `proposer` makes draft tokens, `adapters` names the LoRA adapters in slot order, and `store` holds the
        cache's tiers. `kv_identity` names the weights and cache layout: engines that share it can exchange
        blocks.
        """
        self.kv_identity = kv_identity
        self.runner, self.limits = runner, limits
        self.kernels, self.weight_bytes = runner.kernels, runner.weight_bytes
        self._vocabulary, self._proposer, self._trace = vocabulary, proposer, trace
        self.adapters = {name: index for index, name in enumerate(("", *adapters), -1)}
        self._grammars = GrammarCompiler(vocabulary)
        blocks = limits.kv_tokens // BLOCK_TOKENS * len(runner.cache_groups)
        self._cache = KVCacheManager(
            blocks,
            runner.cache_groups,
            shares_prefixes=runner.shares_prefixes,
            state_slots=limits.state_slots,
        )
        self._drafter = Drafter(proposer, self._cache, limits.prefill_tokens) if proposer else None
        self.mover = KVMover(self._cache, runner.read_slots, store)
        # For each job of a prefill group, how many blocks have been sent.
        self._exported: dict[Generation, int] = {}
        self._exports: list[tuple[Any, Moved]] = []
        self._scheduler = Scheduler(
            self._cache,
            max_sequences=limits.max_sequences,
            prefill_tokens=limits.prefill_tokens,
            shared_prefill_tokens=limits.shared_prefill_tokens,
            holds_back=store is None,  # With tiers, an evicted conversation costs little.
        )
        self._generations: dict[Sequence, Generation] = {}
        self._work: dict[Hashable, Generation | Search] = {}
        self._searches: dict[Hashable, Search] = {}
        self._beams: dict[Generation, Search] = {}
        self.encoder = encoder
        self._awaiting_images: dict[Hashable, tuple[Future[PromptImages], Generation, int]] = {}
        self._in_flight: Step | None = None
        self._steps = self._draft_tokens = self._accepted_tokens = 0

    def prepare(self, job: Job) -> Generation:
        """Check a job's adapter, fit it to the context, compile its grammar, and return what `add` takes.

        This is the slow part of adding a job. Any thread may call it.
        """
        if job.adapter not in self.adapters:
            raise WeightsGone(f"This worker does not have the adapter {job.adapter!r}.")
        job = within_context(job, self.limits)
        matcher = self._grammars.compile(job.sampling.grammar) if job.sampling.grammar else None
        return Generation(job, self._vocabulary, matcher, self.adapters[job.adapter])

    def add(self, key: Hashable, prepared: Generation, index: int = 0) -> None:
        """Queue a prepared job under `key`. `index` is its place among its request's jobs.

        A job with images waits for their encoding first. The choices of a beam search share one search.
        """
        job, prepared.key = prepared.job, key
        if self.encoder and job.images and not prepared.images:
            self._awaiting_images[key] = self.encoder.submit(job), prepared, index
            return
        if job.exports_from is not None:
            self._exported[prepared] = job.exports_from
        if job.sampling.beam_width == 1 or job.sampling.max_tokens == 0:
            self._work[key] = prepared
        else:
            self._work[key] = search = self._searches.setdefault(search_key(job), Search(prepared))
            search.ranks[key] = job.choice
            if len(search.ranks) > 1:
                return
            self._beams[prepared] = search
        self._generations[prepared.sequence] = prepared
        self._scheduler.set_time(time.monotonic())
        self._scheduler.add(prepared.sequence, index)

    def abort(self, key: Hashable) -> None:
        """Remove the job with this key, finished or not, and free its blocks."""
        if awaiting := self._awaiting_images.pop(key, None):
            awaiting[0].cancel()
        match self._work.pop(key, None):
            case Generation() as generation:
                self._drop(generation)
            case Search() as search:
                del search.ranks[key]
                if not search.ranks:
                    del self._searches[search.key]
                    for beam in search.pending:
                        self._drop(beam)

    def load(self) -> Load:
        """Return the engine's current queue lengths, cache use and counters."""
        scheduler = self._scheduler
        return Load(
            running=len(scheduler.running),
            queued=scheduler.size - len(scheduler.running) + len(self._awaiting_images),
            kv_tokens_in_use=self._cache.tokens_in_use,
            preemptions=scheduler.preemptions,
            draft_tokens=self._draft_tokens,
            accepted_tokens=self._accepted_tokens,
            moved_blocks=self.mover.received,
            restored_blocks=self.mover.restored,
        )

    def count_cached(self, job: Job) -> int:
        """Return how many leading blocks of a job's prompt are in the prefix cache.

        Blocks that were offloaded to host memory or disk are loaded back first.
        """
        sequence = sequence_of(job)
        self._cache.restore(sequence, (len(job.prompt) - 1) // BLOCK_TOKENS)
        return self._cache.find_prefix(sequence)[0]

    def receive_blocks(self, moved: Moved) -> None:
        """Add to the prefix cache the (key, content) KV blocks that a disaggregated prefill worker sent."""
        self.mover.receive(moved)

    def follow(self) -> None:
        """On a rank other than 0, run the forward passes that rank 0 broadcasts. This never returns."""
        assert isinstance(self.runner, Follower)
        self.runner.follow()

    def take_exports(self) -> list[tuple[Any, Moved]]:
        """Return and clear the KV blocks that this prefill worker has ready for a decode worker.

        Each entry is a job's key, with the (key, content) pairs of its new blocks.
        """
        exports, self._exports = self._exports, []
        return exports

    def progress(self) -> int:
        """Return a counter that grows while the engine computes, to tell a slow step from a hang."""
        return self._steps + sum(
            part.progress() for part in (self.runner, self._proposer, self.encoder) if part
        )

    def step(self) -> Deltas:
        """Run one engine step, and return the keys of the jobs that have output, each with its delta.

        An asynchronous runner is kept a step ahead, so the output may be that of the step before.
        """
        if self._awaiting_images and (failures := self._admit_encoded()):
            return failures
        self._trace.begin()
        earlier, self._in_flight = self._in_flight, None
        # Beams and drafts need the last step's tokens on the host, so they rule out running ahead.
        drafter = self._drafter if self._may_draft() else None
        runs_ahead = self.runner.is_asynchronous and not (self._searches or drafter or self._exported)
        step = self._start(drafter) if runs_ahead or not earlier else None
        deltas = self._finish(earlier) if earlier else []
        if step:
            self.runner.sample(step.ask(self._generations, self._beams))
            if runs_ahead:
                self._in_flight = step
            else:
                deltas = self._finish(step)
        if step or earlier:
            self._trace.end("sample")
        return deltas

    def _may_draft(self) -> bool:
        """Return whether few enough sequences are in the engine for speculative decoding to pay."""
        size = self._scheduler.size
        prefers_overlap = self.runner.is_asynchronous and size >= _OVERLAP_SEQUENCES
        return self._proposer is not None and size <= self._proposer.max_sequences and not prefers_overlap

    def _admit_encoded(self) -> Deltas:
        """Queue the jobs whose images have been encoded. Return error deltas for those that failed.

        An idle engine first waits briefly for the encoder.
        """
        assert self.encoder
        if not self._scheduler.size:
            self.encoder.finished.wait(_ENCODER_WAIT_S)
        self.encoder.finished.clear()
        failures = []
        for key in [key for key, (future, _, _) in self._awaiting_images.items() if future.done()]:
            future, generation, index = self._awaiting_images.pop(key)
            try:
                generation.images = future.result()
            except AviaryError as error:
                failures.append((key, Delta(error=error)))
                continue
            if self.encoder.sees_ahead:
                generation.sequence.whole_runs = tuple(
                    run for image in generation.job.images for run in image.runs
                )
            self.add(key, generation, index)
        return failures

    def _start(self, drafter: Drafter | None) -> Step | None:
        """Schedule a batch, add any drafts, and start its forward pass. Return None if nothing can run."""
        trace, now = self._trace, time.monotonic()
        self._scheduler.set_time(now)
        if not (scheduled := self._scheduler.schedule()):
            return None
        trace.end("schedule", sequences=len(scheduled), queued=self._scheduler.size - len(scheduled))
        step = Step(drafter.draft(scheduled, self._generations) if drafter and not self._searches else {})
        if step.drafts:
            self._draft_tokens += (count := sum(map(len, step.drafts.values())))
            trace.end("guess", tokens=count)
        plan = step.plan(scheduled, self._generations, CacheChanges(), now)
        if states := self._cache.states:
            runs = zip((sequence for sequence, _, _ in scheduled), *plan.sequences[1:3].tolist(), strict=True)
            plan = plan._replace(states=states.place(runs))
        if self.encoder and any(
            images := [self._generations[sequence].images for sequence, _, _ in scheduled]
        ):
            plan = plan._replace(images=image_rows(zip(images, *plan.sequences[1:3].tolist(), strict=True)))
        self.mover.save_evicted()
        if drafter:
            step.timing = StepSize.of(plan.sequences[1:4].T.tolist()), time.perf_counter()
        self.runner.start(plan := plan._replace(changes=self._cache.take_changes()))
        if drafter:
            generations = (self._generations[sequence] for sequence, _, _ in scheduled)
            drafter.proposer.observe(list(zip(generations, *plan.sequences[1:3].tolist(), strict=True)))
        if trace:
            kinds = {f"{kind}_ms": round(seconds * 1e3, 3) for kind, seconds in self.runner.timings().items()}
            trace.end("forward", tokens=len(plan.tokens), **kinds)
        return step

    def _finish(self, step: Step) -> Deltas:
        """Wait for a step's tokens, verify its drafts, and return the jobs' keys with their deltas.

        This also removes the jobs that have ended, advances beam searches, and collects blocks to export.
        """
        live = self._generations
        step.accept(self.runner.finish(), live)
        if self._drafter and step.timing:
            size, began = step.timing
            self._drafter.cost.record(size, time.perf_counter() - began)
        while step.drafts and (following := step.check_drafts()).draws:
            self._accepted_tokens += len(following.draws)
            self.runner.sample(following)
            step.accept(self.runner.finish(), live)
        for generation in step.drafts:
            self._cache.commit_accepted(generation.sequence)
        self._steps += 1
        for generation, first in self._exported.items():
            if moved := self.mover.export(generation.sequence, first):
                self._exports.append((generation.key, moved))
                self._exported[generation] = max(first, generation.sequence.published)
        now = time.monotonic()
        deltas: Deltas = [(each.key, each.report(now)) for each in step.caught_up if each.sequence in live]
        for key, delta in deltas:
            if (
                delta.finish == "stop"
                and isinstance(ended := self._work[key], Generation)
                and ended.has_call()
            ):
                self._cache.expect_next_turn(ended.sequence, len(ended.job.prompt))
            if delta.is_last:
                self.abort(key)
        by_search = defaultdict(list)
        for beam in step.beams:
            by_search[self._beams[beam]].append(beam)
        for search, beams in by_search.items():
            deltas += self._extend_beams(search, beams, step, now)
        return deltas

    def _extend_beams(self, search: Search, beams: list[Generation], step: Step, now: float) -> Deltas:
        """Advance a beam search with `step`'s candidates for `beams`, and replace them by their children.

        Return each job's key and whole output if the search has ended or failed, or else []. A beam that is
        computed before the others gives up its blocks, so its children are recomputed.
        """
        failure, parents = next((beam.error for beam in beams if beam.error), None), {}
        try:
            for beam in () if failure else beams:
                search.propose(beam, step.candidates[beam])
            parents = {} if search.pending else search.advance()
        except AviaryError as error:
            failure = error
        for child, parent in parents.items():
            self._generations[child.sequence], self._beams[child] = child, search
            self._scheduler.fork(parent.sequence, child.sequence, beside=beams[0].sequence)
        for beam in beams:
            self._drop(beam)
        if search.pending and not failure:
            return []
        results = {
            key: Delta(error=failure) if failure else search.result(rank)
            for key, rank in search.ranks.items()
        }
        for key, delta in results.items():
            delta.prefill_s = now - beams[0].began
            self.abort(key)
        return list(results.items())

    def _drop(self, generation: Generation) -> None:
        """Remove one generation or beam from the scheduler, after offering its blocks to the disk tier."""
        self._beams.pop(generation, None)
        self._exported.pop(generation, None)
        if self._generations.pop(generation.sequence, None):
            if self._proposer:
                self._proposer.release(generation)
            self.mover.save_finished(generation.sequence)
            self._scheduler.remove(generation.sequence)
