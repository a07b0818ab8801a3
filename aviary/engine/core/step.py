"""One forward pass, from its plan to the tokens that its jobs accept."""

from collections.abc import Container, Mapping

import numpy as np

from aviary.engine.core.beams import Search
from aviary.engine.core.generation import Generation
from aviary.engine.core.scheduler import ScheduledTokens
from aviary.engine.core.sequence import Sequence
from aviary.engine.core.step_cost import StepSize
from aviary.engine.plan import CacheChanges, Candidate, Sampled, SamplingPlan, StepPlan
from aviary.errors import AviaryError


class Step:
    """The bookkeeping of one step: which row of logits belongs to which job.

    Jobs can end while it runs, so each stage is told which sequences are still `live`.
    """

    def __init__(self, drafts: dict[Generation, list[int]]) -> None:
        """Create the empty records of a step that will verify `drafts`, each generation's draft tokens."""
        self.drafts = drafts  # The draft tokens that have yet to be verified.
        self.timing: tuple[StepSize, float] | None = None  # Its size and start time, if its cost is measured.
        # Jobs with no token left to compute, and their last logits row.
        self.caught_up: dict[Generation, int] = {}
        self.candidates: dict[Generation, list[Candidate]] = {}  # Each beam's best next tokens.
        self.beams: list[Generation] = []
        self._scoring: list[tuple[Generation, int, int, int]] = []
        self._drawing: dict[Generation, int] = {}
        self._scored: list[Generation] = []
        self._asked: list[Generation] = []

    def plan(
        self,
        scheduled: list[ScheduledTokens],
        generations: Mapping[Sequence, Generation],
        changes: CacheChanges,
        now: float,
    ) -> StepPlan:
        """Flatten the scheduled tokens and drafts into the runner's plan, and note each job's logits row."""
        columns: list[int] = []
        tokens: list[int] = []
        prompt_lengths, row = {}, 0
        for sequence, start, stop in scheduled:
            generation = generations[sequence]
            if sequence.generating and stop - start == 1 and stop >= len(sequence.tokens) and not self.drafts:
                # The fast path, for a plain decode.
                tokens.append(sequence.placeholder or sequence.tokens[start])
                columns += sequence.id, start, 1, 1, generation.adapter
                self.caught_up[generation] = row
                generation.began, row = generation.began or now, row + 1
                continue
            before = len(tokens)
            if stop > (known := len(sequence.tokens)):
                tokens.append(sequence.placeholder)
            else:
                tokens += sequence.tokens[start:stop]
            outputs = int(stop >= known)
            if generation.scoring and start < known:
                self._scoring.append((generation, row, start, stop))
                outputs = stop - start
            row += outputs
            if stop >= known:
                self.caught_up[generation] = row - 1
            if drafts := self.drafts.get(generation):
                tokens += drafts
                row, outputs = row + len(drafts), outputs + len(drafts)
            generation.began = generation.began or now
            if not start:
                prompt_lengths[sequence.id] = len(generation.job.prompt)
            columns += sequence.id, start, len(tokens) - before, outputs, generation.adapter
        sequences = np.fromiter(columns, np.int32, len(columns)).reshape(-1, 5).T
        return StepPlan(sequences, np.fromiter(tokens, np.int32, len(tokens)), changes, prompt_lengths)

    def ask(self, live: Container[Sequence], searches: Mapping[Generation, Search]) -> SamplingPlan:
        """Return what to sample from this step's logits: next tokens, prompt logprobs and beam candidates.

        Sequences that are no longer `live` are skipped, and `searches` maps each beam to its search. Call
        this once the step before has finished, since penalties and grammar masks depend on its tokens.
        """
        self.caught_up = {each: row for each, row in self.caught_up.items() if each.sequence in live}
        beams = {each: self.caught_up.pop(each) for each in list(self.caught_up) if each in searches}
        plan = self._ask_for_draws(self.caught_up)
        for generation, row, start, stop in self._scoring:
            if generation.sequence in live and (query := generation.ask_prompt_scores(row, start, stop)):
                self._scored.append(generation)
                plan.prompts.append(query)
        self.beams = list(beams)
        for beam, row in beams.items():
            try:
                plan.beams.append(searches[beam].ask(beam, row))
                self._asked.append(beam)
            except AviaryError as error:
                beam.fail(error)
        return plan

    def accept(self, sampled: Sampled, live: Container[Sequence]) -> None:
        """Hand the sampled tokens and prompt scores to their jobs, and keep the beams' `candidates`.

        A job that cannot take its token is marked as failed.
        """
        for generation, scores in zip(self._scored, sampled.prompts, strict=True):
            generation.accept_prompt_scores(scores)
        self.candidates |= zip(self._asked, sampled.beams, strict=True)
        self._scored, self._asked = [], []
        for draw, (generation, token) in enumerate(zip(self._drawing, sampled.tokens, strict=True)):
            generation.sequence.placeholder = 0
            if generation.sequence in live:
                try:
                    generation.accept(token, sampled.scores.get(draw))
                except AviaryError as error:
                    generation.fail(error)

    def check_drafts(self) -> SamplingPlan:
        """Verify one more draft token of each job against the token just sampled.

        Return a plan that samples the following token for the jobs whose draft matched. A match counts as
        computed, and each comparison updates the job's acceptance rate.
        """
        accepted = {}
        for generation, row in self._drawing.items():
            if not generation.is_over and (unchecked := self.drafts.get(generation)):
                hit = unchecked.pop(0) == generation.sequence.tokens[-1]
                generation.acceptance.record(hit)
                if hit:
                    generation.sequence.computed += 1
                    accepted[generation] = row + 1
        return self._ask_for_draws(accepted)

    def _ask_for_draws(self, rows: dict[Generation, int]) -> SamplingPlan:
        """Return a plan that samples one token for each generation, from its row of logits."""
        plan, self._drawing = SamplingPlan(), {}
        for generation, row in rows.items():
            try:
                if generation.ask_for_token(plan, row):
                    self._drawing[generation] = row
            except AviaryError as error:
                generation.fail(error)
        return plan
