"""One job inside the native engine: its sequence, and how its next token is drawn."""

import math
import struct
from collections.abc import Hashable
from contextlib import suppress
from hashlib import blake2b
from typing import Self

from aviary.engine.core.acceptance import AcceptanceRate
from aviary.engine.core.images import PromptImages
from aviary.engine.core.sequence import Sequence
from aviary.engine.outputs.completion import GREEDY_BELOW, Completion, Score
from aviary.engine.plan import PromptQuery, SamplingPlan
from aviary.engine.request import Delta, Job
from aviary.engine.sampling.edits import Adjustments, Edits
from aviary.engine.sampling.grammar import Matcher
from aviary.engine.sampling.watermark import Watermark
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.interface import Draw


def sequence_of(job: Job) -> Sequence:
    """Return a new sequence for a job's prompt, scoped to its adapter and its cache scope."""
    # An adapter changes the keys and values, so its blocks are its own.
    scope = f"{job.adapter}\0{job.cache_scope}"
    return Sequence(list(job.prompt), job.tenant, scope, job.priority, job.background, job.is_offline)


class Generation(Completion):
    """One job's state in the native engine: its sequence, sampling settings and output so far."""

    def __init__(self, job: Job, vocabulary: Vocabulary, matcher: Matcher | None, adapter: int) -> None:
        """Create a job's sequence and sampling state, and replay any tokens that it has generated already.

        `matcher` enforces its grammar, and `adapter` is its LoRA slot, or -1 for none.
        """
        super().__init__(job, vocabulary, matcher)
        sampling, self.adapter = job.sampling, adapter
        self.key: Hashable = None  # The key under which the engine reports its deltas.
        self._adjustments = Adjustments(sampling, job.prompt)
        self.sequence = sequence_of(job)
        self.sequence.skip_cache = self.scoring
        self.images: PromptImages | None = None  # Set once the prompt's images are encoded.
        for image in job.images:
            block = image.runs[0].start // BLOCK_TOKENS
            self.sequence.salts[block] = self.sequence.salts.get(block, b"") + image.digest
        self.acceptance = AcceptanceRate()
        self.began = 0.0  # When its first step began.
        self._watermark = Watermark(len(vocabulary.pieces)) if sampling.watermark else None
        self._adjusts = bool(self._adjustments)
        has_budget = job.reasoning and job.reasoning.budget is not None
        self._has_edits = bool(
            self._adjusts or sampling.min_tokens or self._watermark or matcher or has_budget
        )
        self._filters = (
            sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
            sampling.top_k if 0 < sampling.top_k < len(vocabulary.pieces) else 0,
            sampling.top_p,
            sampling.min_p,
            sampling.typical_p,
        )
        self._noise = blake2b(struct.pack("<2Q", sampling.seed % 2**64, job.choice), digest_size=8)
        self._is_unreported = True
        self.replay()

    def fork(self) -> Self:
        """Return a copy for another beam. Its sequence has no blocks yet."""
        twin = super().fork()
        twin.sequence, twin._adjustments = self.sequence.fork(), self._adjustments.fork()
        return twin

    def ask_prompt_scores(self, row: int, start: int, stop: int) -> PromptQuery | None:
        """Return the sampler's query for the prompt logprobs of a prefill chunk, or None if none is needed.

        The chunk covers positions `start` to `stop`, and its logits begin at `row`. Positions that were
        scored before a preemption are skipped. The prompt's last chunk turns `scoring` off.
        """
        prompt, entries = self.job.prompt, self._delta.prompt_logprobs
        if not self.scoring:
            return None
        self.accept_prompt_scores([])
        self.scoring = self.sequence.skip_cache = stop < len(prompt)
        tokens = prompt[len(entries) : stop + 1]
        return (
            PromptQuery(row + len(entries) - 1 - start, tokens, self._sampling.prompt_logprobs or 0)
            if tokens
            else None
        )

    def ask_for_token(self, plan: SamplingPlan, row: int) -> bool:
        """Add to `plan` a request to sample this job's next token from logits `row`, and return True.

        Its penalties, grammar mask and logprob count are added too. Unless the token is its last, the
        sequence gets a placeholder for it. Return False, and add nothing, if the job has finished.
        """
        sampling, draws, position = self._sampling, plan.draws, self.generated
        if sampling.max_tokens == 0:
            self.finish("length")
        if self._delta.finish:
            return False
        if self._has_edits:
            self.describe_edits(plan.edits, row)
        if sampling.logprobs is not None:
            plan.alternatives[len(draws)] = sampling.logprobs
        if position + 1 < sampling.max_tokens:
            self.sequence.placeholder = ~len(draws)
        draws.append(self.draw(row, position))
        return True

    def describe_edits(self, edits: Edits, row: int) -> None:
        """Add to `edits` the job's biases, penalties, `min_tokens` ban, watermark and mask for `row`."""
        self._adjustments.describe(edits, row)
        if self.generated < self._sampling.min_tokens:
            edits.penalties.add(row, self.stop_tokens, -math.inf)
        if self._watermark:
            edits.penalties.add(row, *self._watermark.favoured(self.sequence.tokens[-1]))
        if mask := self.allowed_mask():
            edits.allowed[row] = mask

    def forced_by_grammar(self) -> list[int]:
        """Return the next tokens that the grammar leaves no choice about, if there are any."""
        forced = self._matcher.forced_tokens() if self._matcher else []
        return forced if max(forced, default=0) < len(self._vocabulary.pieces) else []

    def describe_draft_edits(self, edits: Edits, row: int, *, is_next: bool) -> None:
        """Add this job's logit changes to `edits` for a draft model's `row`, so that more drafts match.

        `is_next` marks the first draft token, which gets all of them. Later ones get only biases and
        penalties, since the grammar's state there is unknown.
        """
        if not is_next:
            return self._adjustments.describe(edits, row)
        with suppress(AviaryError):  # The same error is raised again at the target model's draw.
            self.describe_edits(edits, row)
        return None

    def draw(self, row: int, position: int) -> Draw:
        """Return the sampler's input for one token: its logits `row`, temperature, filters and seed.

        The seed depends only on the job's seed, its choice index and the token's `position` in the answer.
        """
        noise = self._noise.copy()
        noise.update(position.to_bytes(8, "little"))
        return Draw._make((row, *self._filters, int.from_bytes(noise.digest(), "little")))

    def accept(self, token: int, score: Score | None = None) -> None:
        """Append a sampled token to the sequence and to the output."""
        self.sequence.tokens.append(token)
        self.sequence.generating = True
        if self._adjusts:
            self._adjustments.record(token)
        super().accept(token, score)

    def has_call(self) -> bool:
        """Guess whether the answer calls a tool, by looking for the markup that opens a call.

        This only decides whether its KV blocks are pinned for the conversation's next turn.
        """
        if self.job.call_opener is None:
            return False
        answer = self._vocabulary.decode(self.sequence.tokens[len(self.job.prompt) :], keep_special=True)
        return "".join(self.job.call_opener.split()) in "".join(answer.split())

    def report(self, now: float) -> Delta:
        """Return and clear the tokens and text generated since the last call, as a delta.

        The first delta also has the prefill time up to `now`, and the number of cached prompt tokens.
        """
        delta = self.take_delta()
        if self._is_unreported:
            self._is_unreported, delta.prefill_s, max_cached = (
                False,
                now - self.began,
                len(self.job.prompt) - 1,
            )
            delta.cached_tokens = (
                0 if self.job.generated else min(self.sequence.cached_tokens or 0, max_cached)
            )
        return delta
