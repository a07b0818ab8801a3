"""Turns one job's tokens into deltas, whichever engine draws them: text, stops, reasoning and the end."""

from copy import copy
from typing import NamedTuple, Self

from aviary.engine.interface import context_outgrown
from aviary.engine.outputs.reasoning import ReasoningCounter
from aviary.engine.outputs.text import TextStream
from aviary.engine.request import Delta, Finish, Job, Logprob
from aviary.engine.sampling.grammar import Matcher
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError

GREEDY_BELOW = 1e-4  # A lower temperature counts as zero.


class Score(NamedTuple):
    """A token's log-probability, and those of its likeliest alternatives, before any edit of the logits."""

    logprob: float
    top: dict[int, float]


class Completion:
    """Turns one job's tokens into deltas. Call `replay` once, then `accept` until it `is_over`."""

    def __init__(self, job: Job, vocabulary: Vocabulary, matcher: Matcher | None) -> None:
        """Set up a job's detokenizer and stop conditions. `matcher` follows its grammar, if it has one."""
        self.job, self.generated = job, 0
        self._sampling = sampling = job.sampling
        self._vocabulary, self._matcher = vocabulary, matcher
        self.stop_tokens = {
            *sampling.stop_token_ids,
            *(() if sampling.ignore_eos else vocabulary.end_tokens),
        }
        # True while the prompt's logprobs are wanted and not yet computed.
        self.scoring = sampling.prompt_logprobs is not None and not (job.generated or job.borrows_scores)
        opens_text = job.starts_text or all(token in vocabulary.special for token in job.prompt)
        self._text = TextStream(
            sampling.stop,
            before=b"" if opens_text else b"".join(vocabulary.pieces[token] for token in job.prompt[-4:]),
            strip_first_space=opens_text and vocabulary.marks_words and matcher is None,
            keeps_stop=sampling.keeps_stop,
            hidden=[vocabulary.pieces[token] for token in sampling.tokens_in_stops],
        )
        self._reasoning = job.reasoning and ReasoningCounter(job.reasoning)
        self._delta = Delta()
        self._may_go_on = sampling.unless_followed is not None
        self._after_end: bytes | None = None  # What has followed an end token that may not be the end.

    @property
    def is_over(self) -> bool:
        """Whether the answer has finished or failed, since the last `take_delta`."""
        return self._delta.is_last

    @property
    def error(self) -> AviaryError | None:
        """The error that ended the answer, or None."""
        return self._delta.error

    @property
    def forced_token(self) -> int | None:
        """The token that must come next, to close reasoning that has spent its budget, or else None."""
        return self._reasoning.forced_token if self._reasoning else None

    def replay(self) -> None:
        """Accept the tokens that a resumed job came with, to rebuild its grammar and held-back text."""
        for token in self.job.generated or self.job.replayed_tokens:
            self.accept(token)
        if self.job.generated:  # The client has this output already, so keep only how it ended.
            self._delta = Delta(finish=self._delta.finish, stop_string=self._delta.stop_string)

    def fork(self) -> Self:
        """Return an independent copy, for another beam."""
        twin = copy(self)
        twin._reasoning, twin._text = copy(self._reasoning), self._text.fork()
        twin._matcher = self._matcher and self._matcher.fork()
        twin._delta = Delta()
        twin._delta.extend(self._delta)
        return twin

    def allows(self, token: int) -> bool:
        """Tell whether the reasoning budget and the grammar let this token come next."""
        if (forced := self.forced_token) is not None:
            return token == forced
        return not self._matcher or self._matcher.allows(token)

    def allowed_mask(self) -> bytes | None:
        """Return the bitmask of the tokens that may come next, or None if there is no constraint."""
        if (forced := self.forced_token) is not None:
            return (1 << forced).to_bytes(-(-len(self._vocabulary.pieces) // 8), "little")
        return self._matcher.allowed() if self._matcher else None

    def accept_prompt_scores(self, scores: list[Score]) -> None:
        """Add the logprobs of the prompt's next tokens to the delta, after an empty entry for its first."""
        entries = self._delta.prompt_logprobs
        if not entries:
            entries.append(self._describe(self.job.prompt[0], None))
        entries += list(map(self._describe, self.job.prompt[len(entries) :], scores))

    def accept(self, token: int, score: Score | None = None) -> None:
        """Append a drawn token: detokenize it, advance the grammar, and check for the answer's end."""
        self.generated = generated = self.generated + 1
        delta, ends, piece = self._delta, token in self.stop_tokens, self._vocabulary.pieces[token]
        is_skipped = False
        if self._may_go_on:
            is_skipped, ends, piece = self._look_past_end(token, ends, piece)
        if self._matcher and not is_skipped:
            self._matcher.accept(token)
        shown = not ends and self._is_shown(token)
        piece = self._text.trim(piece) if shown else piece
        delta.tokens.append(token)
        if score:
            delta.logprobs.append(self._describe(token, score)._replace(piece=piece, shown=shown))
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
            self.finish("stop")
        elif generated >= self._sampling.max_tokens and self.job.is_shortened:
            self.fail(context_outgrown(len(self.job.prompt) + generated))
        elif generated >= self._sampling.max_tokens:
            self.finish("length")

    def _look_past_end(self, token: int, ends: bool, piece: bytes) -> tuple[bool, bool, bytes]:
        """Let an answer go on past an end token, but only if a tool call's opener follows it.

        Text is held back until that is known. Return (the grammar must skip this token, the answer ends here,
        the bytes to show). `ends` and `piece` are the token's usual stop flag and bytes.
        """
        assert self._sampling.unless_followed
        end_token, opener = self._sampling.unless_followed
        if self._after_end is None:
            if token != end_token:
                return False, ends, piece
            self._after_end = b""
            return True, False, b""
        self._after_end += piece
        written, wanted = (b"".join(text.split()) for text in (self._after_end, opener.encode()))
        if written.startswith(wanted):
            self._may_go_on = False
            return False, False, self._after_end
        is_too_long = len(self._after_end) > 2 * len(opener)  # Only spaces could make it so.
        return False, ends or is_too_long or not wanted.startswith(written), b""

    def finish(self, reason: Finish) -> None:
        """End the answer, and release any text that was held back."""
        self._delta.text += self._text.flush()
        self._delta.finish, self._delta.stop_string = reason, self._text.stop_string

    def fail(self, error: AviaryError) -> None:
        """End the answer with an error."""
        self._delta.error = error

    def take_delta(self) -> Delta:
        """Return and clear the output since the last call."""
        delta, self._delta = self._delta, Delta()
        return delta

    def _is_shown(self, token: int) -> bool:
        """Return whether a token appears in the text. Special ones do only if the job asks for them."""
        sampling = self._sampling
        return (
            token not in self._vocabulary.special or token in sampling.shown_tokens or sampling.shows_special
        )

    def _describe(self, token: int, score: Score | None) -> Logprob:
        """Return a token's `Logprob` entry, with its bytes and its alternatives."""
        pieces, shown = self._vocabulary.pieces, self._is_shown(token)
        if score is None:
            return Logprob(pieces[token], None, (), shown)
        top = tuple((pieces[other], logprob) for other, logprob in score.top.items())
        return Logprob(
            pieces[token], score.logprob, top, shown, tuple(score.top), tuple(map(self._is_shown, score.top))
        )
