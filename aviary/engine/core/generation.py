"""One job inside the engine: how its next token is drawn, and when it ends."""

import math
import struct
from collections.abc import Hashable
from contextlib import suppress
from copy import copy
from hashlib import blake2b

from aviary.engine.core.acceptance import AcceptanceRate
from aviary.engine.core.images import PromptImages
from aviary.engine.core.sequence import Sequence
from aviary.engine.outputs.reasoning import ReasoningCounter
from aviary.engine.outputs.text import TextStream
from aviary.engine.plan import PromptQuery, SamplingPlan, Score
from aviary.engine.request import Delta, Finish, Job, Logprob
from aviary.engine.sampling.edits import Adjustments, Edits
from aviary.engine.sampling.grammar import Matcher
from aviary.engine.sampling.watermark import Watermark
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.interface import Draw

_GREEDY_BELOW = 1e-4


def sequence_of(job: Job) -> Sequence:
    # An adapter changes the keys and values, so its blocks are its own.
    return Sequence(
        list(job.prompt), job.tenant, f"{job.adapter}\0{job.cache_scope}", job.priority, job.background
    )


class Generation:
    def __init__(self, job: Job, vocabulary: Vocabulary, matcher: Matcher | None, adapter: int) -> None:
        self.job, self.adapter = job, adapter
        self.key: Hashable = None  # What the engine reports it by.
        self._sampling = sampling = job.sampling
        self._vocabulary, self._matcher = vocabulary, matcher
        self._adjustments = Adjustments(sampling, job.prompt)
        self.stop_tokens = {
            *sampling.stop_token_ids,
            *(() if sampling.ignore_eos else vocabulary.end_tokens),
        }
        opens_text = job.starts_text or all(token in vocabulary.special for token in job.prompt)
        self._text = TextStream(
            sampling.stop,
            before=b"" if opens_text else b"".join(vocabulary.pieces[token] for token in job.prompt[-4:]),
            strip_first_space=opens_text and vocabulary.marks_words and matcher is None,
            keeps_stop=sampling.keeps_stop,
            hidden=[vocabulary.pieces[token] for token in sampling.tokens_in_stops],
        )
        # Until the prompt has its logprobs.
        self.scoring = sampling.prompt_logprobs is not None and not (job.generated or job.borrows_scores)
        self.sequence = sequence_of(job)
        self.sequence.skip_cache = self.scoring
        self.images: PromptImages | None = None  # Once they are encoded.
        for image in job.images:
            block = image.runs[0].start // BLOCK_TOKENS
            self.sequence.salts[block] = self.sequence.salts.get(block, b"") + image.digest
        self.acceptance = AcceptanceRate()
        self.began = 0.0  # When its first step did.
        self._watermark = Watermark(len(vocabulary.pieces)) if sampling.watermark else None
        self._reasoning = job.reasoning and ReasoningCounter(job.reasoning)
        self._adjusts = bool(self._adjustments)
        has_budget = job.reasoning and job.reasoning.budget is not None
        self._has_edits = bool(
            self._adjusts or sampling.min_tokens or self._watermark or matcher or has_budget
        )
        self._filters = (
            sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
            sampling.top_k if 0 < sampling.top_k < len(vocabulary.pieces) else 0,
            sampling.top_p,
            sampling.min_p,
            sampling.typical_p,
        )
        self._noise = blake2b(struct.pack("<2Q", sampling.seed % 2**64, job.choice), digest_size=8)
        self._prompt_length = len(job.prompt)
        self._delta, self._is_unreported = Delta(), True
        # Replaying rebuilds the penalties, the grammar and the text held back. The client has the rest.
        for token in job.generated or job.replayed_tokens:
            self.accept(token)
        if job.generated:
            self._delta = Delta(finish=self._delta.finish, stop_string=self._delta.stop_string)

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self._prompt_length

    @property
    def is_over(self) -> bool:
        return self._delta.is_last

    @property
    def error(self) -> AviaryError | None:
        return self._delta.error

    def fork(self) -> "Generation":
        """Return a copy to go on with another token. Its sequence has no blocks yet."""
        twin = copy(self)
        twin.sequence, twin._reasoning = self.sequence.fork(), copy(self._reasoning)
        twin._adjustments, twin._text = self._adjustments.fork(), self._text.fork()
        twin._matcher = self._matcher and self._matcher.fork()
        twin._delta = Delta()
        twin._delta.extend(self._delta)
        return twin

    def ask_prompt_scores(self, row: int, start: int, stop: int) -> PromptQuery | None:
        """The logits of these positions of the prompt begin at `row`. A preempted job sees some twice."""
        prompt, entries = self.job.prompt, self._delta.prompt_logprobs
        if not self.scoring:
            return None
        if not entries:
            entries.append(self._describe(prompt[0], None))
        self.scoring = self.sequence.skip_cache = stop < len(prompt)
        tokens = prompt[len(entries) : stop + 1]
        return (
            PromptQuery(row + len(entries) - 1 - start, tokens, self._sampling.prompt_logprobs or 0)
            if tokens
            else None
        )

    def accept_prompt_scores(self, scores: list[Score]) -> None:
        entries = self._delta.prompt_logprobs
        entries += list(map(self._describe, self.job.prompt[len(entries) :], scores))

    def ask_for_token(self, plan: SamplingPlan, row: int) -> bool:
        """Add a draw to the plan, unless the job wants no token."""
        sampling, draws, position = self._sampling, plan.draws, self.generated
        if sampling.max_tokens == 0:
            self._finish("length")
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
        self._adjustments.describe(edits, row)
        if self.generated < self._sampling.min_tokens:
            edits.penalties.add(row, self.stop_tokens, -math.inf)
        if self._watermark:
            edits.penalties.add(row, *self._watermark.favoured(self.sequence.tokens[-1]))
        if self._reasoning and (forced := self._reasoning.forced_token) is not None:
            edits.allowed[row] = (1 << forced).to_bytes(-(-len(self._vocabulary.pieces) // 8), "little")
        elif self._matcher:
            edits.allowed[row] = self._matcher.allowed()

    def steer_draft(self, edits: Edits, row: int, *, is_next: bool) -> None:
        """Edit a draft model's row as ours will be, as far as that is known."""
        if not is_next:
            return self._adjustments.describe(edits, row)
        with suppress(AviaryError):  # It is raised again at our own draw.
            self.describe_edits(edits, row)
        return None

    def draw(self, row: int, position: int) -> Draw:
        noise = self._noise.copy()
        noise.update(position.to_bytes(8, "little"))
        return Draw._make((row, *self._filters, int.from_bytes(noise.digest(), "little")))

    def accept(self, token: int, score: Score | None = None) -> None:
        self.sequence.tokens.append(token)
        self.sequence.generating = True
        if self._adjusts:
            self._adjustments.record(token)
        if self._matcher:
            self._matcher.accept(token)
        delta, ends = self._delta, token in self.stop_tokens
        shown, piece = not ends and self._is_shown(token), self._vocabulary.pieces[token]
        piece = self._text.trim(piece) if shown else piece
        delta.tokens.append(token)
        if score:
            delta.logprobs.append(self._describe(token, score)._replace(piece=piece, shown=shown))
        generated = self.generated
        if not ends:
            delta.text += self._text.push(
                piece, may_stop=generated > self._sampling.min_tokens, is_shown=shown
            )
        elif self._sampling.keeps_stop and self._is_shown(token):
            delta.text += self._text.push(piece, may_stop=False)
        if self._reasoning:
            delta.reasoning_tokens += self._reasoning.count(piece if shown else b"")
            self._reasoning = None if self._reasoning.is_over else self._reasoning
        if ends or self._text.stop_string or (self._matcher and self._matcher.is_complete):
            self._finish("stop")
        elif generated >= self._sampling.max_tokens:
            self._finish("length")

    def fail(self, error: AviaryError) -> None:
        self._delta.error = error

    def take_delta(self, now: float) -> Delta:
        delta, self._delta = self._delta, Delta()
        if self._is_unreported:
            self._is_unreported, delta.prefill_s, most = False, now - self.began, self._prompt_length - 1
            delta.cached_tokens = 0 if self.job.generated else min(self.sequence.cached_tokens or 0, most)
        return delta

    def _finish(self, reason: Finish) -> None:
        self._delta.text += self._text.flush()
        self._delta.finish, self._delta.stop_string = reason, self._text.stop_string

    def _is_shown(self, token: int) -> bool:
        sampling = self._sampling
        return (
            token not in self._vocabulary.special or token in sampling.shown_tokens or sampling.shows_special
        )

    def _describe(self, token: int, score: Score | None) -> Logprob:
        pieces, shown = self._vocabulary.pieces, self._is_shown(token)
        if score is None:
            return Logprob(pieces[token], None, (), shown)
        top = tuple((pieces[other], logprob) for other, logprob in score.top.items())
        return Logprob(
            pieces[token], score.logprob, top, shown, tuple(score.top), tuple(map(self._is_shown, score.top))
        )
