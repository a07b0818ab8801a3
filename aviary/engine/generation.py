"""One job inside the engine: how its next token is drawn, and when it ends."""

import struct
from contextlib import suppress
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from aviary.engine.grammar import Matcher
from aviary.engine.logits import Adjustments, Distribution
from aviary.engine.request import Delta, Finish, Job, Logprob
from aviary.engine.scheduler import Sequence
from aviary.engine.speculation import HitRate
from aviary.engine.text import TextStream
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError
from aviary.kernels.interface import Draw

_GREEDY_BELOW = 1e-4


class Generation:
    def __init__(self, job: Job, vocabulary: Vocabulary, matcher: Matcher | None) -> None:
        self.job = job
        self._sampling = sampling = job.sampling
        self._vocabulary, self._matcher = vocabulary, matcher
        self._adjustments = Adjustments(sampling, job.prompt)
        self._stop_tokens = {
            *sampling.stop_token_ids,
            *(() if sampling.ignore_eos else vocabulary.end_tokens),
        }
        opens_text = job.starts_text or all(token in vocabulary.special for token in job.prompt)
        self._text = TextStream(
            sampling.stop,
            before=b"" if opens_text else b"".join(vocabulary.pieces[token] for token in job.prompt[-4:]),
            strip_first_space=opens_text and vocabulary.marks_words and matcher is None,
        )
        self.scoring = sampling.prompt_logprobs and not job.generated  # Until the prompt has its logprobs.
        self.sequence = Sequence(
            list(job.prompt), job.tenant, job.cache_scope, job.priority, skip_cache=self.scoring
        )
        self.hit_rate = HitRate()
        self._distribution: Distribution | None = None
        self._delta = Delta()
        # Replaying rebuilds the penalties, the grammar and the text held back. The client has the rest.
        for token in job.generated:
            self.accept(token)
        self._delta = Delta(finish=self._delta.finish)

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - len(self.job.prompt)

    @property
    def is_over(self) -> bool:
        return self._delta.is_last

    def score_prompt(self, start: int, logits: NDArray[np.float32]) -> None:
        """Take the logits of the prompt's positions from `start` on. A preempted job sees some twice."""
        prompt, scores = self.job.prompt, self._delta.prompt_logprobs
        if not scores:
            scores.append(self._describe(prompt[0], None))
        for position in range(len(scores), min(start + len(logits) + 1, len(prompt))):
            scores.append(self._describe(prompt[position], Distribution(logits[position - 1 - start])))
        self.scoring = self.sequence.skip_cache = start + len(logits) < len(prompt)

    def prepare_draw(self, logits: NDArray[np.float32], row: int) -> Draw | None:
        """Adjust the row in place, and say how to draw from it. Returns None if no token is wanted."""
        if self._sampling.max_tokens == 0:
            self._finish("length")
            return None
        if self._sampling.logprobs is not None:
            self._distribution = Distribution(logits[row])
        self._adjustments.apply(logits[row])
        if self.generated < self._sampling.min_tokens:
            logits[row, list(self._stop_tokens)] = -np.inf
        if self._matcher:
            self._matcher.restrict(logits[row])
        return self.draw(row, self.generated)

    def steer_draft(self, logits: NDArray[np.float32], *, is_next: bool) -> None:
        """Adjust a draft model's row as ours will be, as far as that is known."""
        self._adjustments.apply(logits)
        if self._matcher and is_next:
            with suppress(AviaryError):  # It is raised again at our own draw.
                self._matcher.restrict(logits)

    def draw(self, row: int, position: int) -> Draw:
        sampling = self._sampling
        counter = struct.pack("<3Q", sampling.seed % 2**64, self.job.choice, position)
        return Draw(
            row,
            sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
            sampling.top_k if 0 < sampling.top_k < len(self._vocabulary.pieces) else 0,
            sampling.top_p,
            sampling.min_p,
            sampling.typical_p,
            int.from_bytes(blake2b(counter, digest_size=8).digest(), "little"),
        )

    def accept(self, token: int) -> None:
        self.sequence.tokens.append(token)
        self.sequence.generating = True
        self._adjustments.record(token)
        if self._matcher:
            self._matcher.accept(token)
        delta, ends = self._delta, token in self._stop_tokens
        shown = not ends and self._is_shown(token)
        piece = self._text.trim(self._vocabulary.pieces[token]) if shown else self._vocabulary.pieces[token]
        delta.tokens.append(token)
        if self._distribution:
            delta.logprobs.append(
                self._describe(token, self._distribution)._replace(piece=piece, shown=shown)
            )
        if shown:
            delta.text += self._text.push(piece, may_stop=self.generated > self._sampling.min_tokens)
        if ends or self._text.stopped or (self._matcher and self._matcher.is_complete):
            self._finish("stop")
        elif self.generated >= self._sampling.max_tokens:
            self._finish("length")

    def fail(self, error: AviaryError) -> None:
        self._delta.error = error

    def take_delta(self) -> Delta:
        delta, self._delta = self._delta, Delta()
        if not self.job.generated:
            delta.cached_tokens = self.sequence.cached_tokens or 0
        return delta

    def _finish(self, reason: Finish) -> None:
        self._delta.text += self._text.flush()
        self._delta.finish = reason

    def _is_shown(self, token: int) -> bool:
        return token not in self._vocabulary.special or token in self._sampling.shown_tokens

    def _describe(self, token: int, distribution: Distribution | None) -> Logprob:
        pieces = self._vocabulary.pieces
        if distribution is None:
            return Logprob(pieces[token], None, (), self._is_shown(token))
        best = dict(distribution.top(self._sampling.logprobs or 0))
        top = tuple((pieces[other], logprob) for other, logprob in best.items())
        return Logprob(pieces[token], distribution.of(token), top, self._is_shown(token), tuple(best))
