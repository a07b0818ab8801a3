"""Draws one job's answer from vLLM. That takes one call, unless the answer is resumed or steered.

Aviary follows the grammar and the reasoning budget too, and checks each token. vLLM can only follow a grammar
from its beginning, so a later call is constrained only for its first token. If it then draws a token that is
not allowed, the call is dropped there, and a new one goes on in the same way. That is rejection sampling.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import aclosing
from heapq import nlargest
from itertools import zip_longest

from aviary.engine.outputs.completion import Completion, Score
from aviary.engine.request import Delta, Job
from aviary.engine.sampling.grammar import Matcher
from aviary.engine.vllm.client import Choice, VllmClient, VllmLost
from aviary.engine.vllm.requests import generation_body, scoring_body, starting_with, with_end_tokens
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import AviaryError

_LOWEST_LOGPROB = -9999.0


class VllmGeneration:
    """One job's answer from vLLM. `run` may be cancelled and called again, and continues it."""

    def __init__(
        self, job: Job, vocabulary: Vocabulary, matcher: Matcher | None, *, speculates: bool
    ) -> None:
        """Set up one job's generation on vLLM, and replay any tokens that it has generated already.

        `matcher` follows its grammar. `speculates` says that vLLM uses speculative decoding.
        """
        self.job, self._vocabulary, self._speculates = job, vocabulary, speculates
        self._completion = Completion(job, vocabulary, matcher)
        self._completion.replay()
        self._tokens = list(job.generated or job.replayed_tokens)
        self._began: float | None = None  # When the run began. It is None after the first delta.
        self._cached_tokens = 0

    async def run(self, client: VllmClient, emit: Callable[[Delta], None]) -> None:
        """Call vLLM until the answer ends, and pass each delta to `emit`."""
        completion = self._completion
        self._began = None if self._tokens else time.monotonic()
        if completion.scoring:
            await self._score_prompt(client)
        if not self.job.sampling.max_tokens:
            completion.finish("length")
        while not completion.is_over:
            await self._call(client, emit)
        last = self._take_delta()
        last.cached_tokens = min(self._cached_tokens, len(self.job.prompt) - 1)
        emit(last)

    async def _score_prompt(self, client: VllmClient) -> None:
        """Ask vLLM for the prompt's log-probabilities, and add them to the next delta."""
        positions, count = (
            await client.score_prompt(scoring_body(self.job)),
            self.job.sampling.prompt_logprobs,
        )
        scores = [
            _score(token, logprobs, count or 0)
            for token, logprobs in zip(self.job.prompt[1:], positions, strict=True)
        ]
        self._completion.accept_prompt_scores(scores)
        self._completion.scoring = False

    async def _call(self, client: VllmClient, emit: Callable[[Delta], None]) -> None:
        """Make one call to vLLM, and take tokens until the answer ends or one is not allowed.

        Each delta but the answer's last goes to `emit`. Raise VllmLost if the stream breaks off.
        """
        completion, before = self._completion, len(self._tokens)
        body = generation_body(
            self.job, self._tokens, completion.stop_tokens, self._grammar(), speculates=self._speculates
        )
        is_taking, finish_reason = True, None
        async with aclosing(client.generate(body)) as chunks:
            async for chunk in chunks:
                if chunk.usage and not before:
                    self._cached_tokens = chunk.cached_tokens
                if not (chunk.choices and is_taking):
                    continue
                is_taking, finish_reason = self._take(chunk.choices[0]), chunk.choices[0].finish_reason
                if not completion.is_over and (delta := self._take_delta()).tokens:
                    emit(delta)
                if is_taking or finish_reason:
                    continue
                # Only a stream's last event tells what was cached, so the first call is read to its end.
                if before or not await client.abort(chunk.request_id):
                    break
        if is_taking and finish_reason in (None, "abort"):
            raise VllmLost
        if len(self._tokens) == before:
            raise AviaryError("vLLM drew no token that the output constraint allows.")

    def _take(self, choice: Choice) -> bool:
        """Add one streamed event's tokens to the answer, and return whether to keep reading the stream.

        Return False at the answer's end, or at a token that the grammar or the reasoning budget forbids.
        """
        completion, count = self._completion, self.job.sampling.logprobs or 0
        for token, entry in zip_longest(
            choice.token_ids or (), choice.logprobs.content if choice.logprobs else ()
        ):
            if not completion.allows(token):
                return False
            logprobs = entry and {each.token_id: each.logprob for each in (*entry.top_logprobs, entry)}
            completion.accept(token, _score(token, logprobs, count) if logprobs else None)
            self._tokens.append(token)
            if completion.is_over:
                return False
        return True

    def _grammar(self) -> str | None:
        """Return the grammar for the next request to vLLM, or None if it needs none.

        A new answer gets the job's own. vLLM cannot resume a grammar midway, so a continued answer gets one
        that constrains only its next token.
        """
        grammar, completion = self.job.sampling.grammar, self._completion
        if grammar and not self._tokens and completion.forced_token is None:
            return with_end_tokens(grammar, self._vocabulary.end_tokens)
        mask = completion.allowed_mask()
        return starting_with(mask, len(self._vocabulary.pieces)) if mask else None

    def _take_delta(self) -> Delta:
        """Return and clear the new output. The first also has the prefill time."""
        delta = self._completion.take_delta()
        if self._began is not None:
            delta.prefill_s, self._began = time.monotonic() - self._began, None
        return delta


def _score(token: int, logprobs: Mapping[int, float], alternatives: int) -> Score:
    """Return a token's log-probability, with the likeliest `alternatives` among those that vLLM gave."""
    likeliest = nlargest(alternatives, logprobs, key=logprobs.__getitem__)
    return Score(
        max(logprobs[token], _LOWEST_LOGPROB),
        {other: max(logprobs[other], _LOWEST_LOGPROB) for other in likeliest},
    )
