"""Parses a chat's answer into reasoning, text and tool calls, the form that every protocol uses."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from aviary.api.call import Call, RunOutput
from aviary.engine.outputs.answer import new_answer
from aviary.engine.outputs.prediction import count_accepted
from aviary.engine.request import Delta, Logprob, Part, Request


class Usage(NamedTuple):
    """A request's token counts so far."""

    prompt: int
    cached: int  # The prompt tokens that came from the prefix cache.
    completion: int
    reasoning: int = 0  # The completion tokens that were reasoning.
    predicted: int = 0  # The prediction's tokens, for each choice that has ended.
    accepted: int = 0  # The predicted tokens that appeared in the answer.

    @classmethod
    def of(cls, run: RunOutput, reasoning: int = 0) -> "Usage":
        """Return a request's token counts so far, where `reasoning` is the number of reasoning tokens.

        A remote model's own counts replace them all.
        """
        if counts := run.counts:
            return cls(counts.prompt, counts.cached, counts.completion, counts.reasoning)
        return cls(run.prepared.prompt_tokens, run.cached_tokens, run.completion_tokens, reasoning)


class AnswerDelta(NamedTuple):
    """One choice's output since its last delta."""

    choice: int
    parts: list[Part]
    logprobs: list[Logprob]
    finish: str | None  # "stop", "length", "tool_calls" or "content_filter", in the last delta.
    stop_string: str | None = None  # The stop string that ended the answer, if any.
    prompt_logprobs: Sequence[tuple[int, Logprob]] = ()  # Pairs of a prompt token and its logprob.


class ChatOutput:
    """Parses a run's text as it arrives."""

    def __init__(self, run: RunOutput, request: Request, answer_id: str) -> None:
        """Create a parser for each choice. `answer_id` seeds the ids of the tool calls."""
        self.progress = run.progress
        self.sampling = run.prepared.jobs[0].sampling  # With the model's defaults filled in.
        # Whether Aviary made the tool calls' ids. An upstream may want its own back unchanged.
        self.has_own_ids = not run.prepared.is_remote
        self._run = run
        self._prediction = run.prepared.jobs[0].prediction
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)  # By choice, if there is a prediction.
        self._predicted = self._accepted = 0
        self._answers = [
            new_answer(run.prepared, request.tools, f"{answer_id}{choice}")
            for choice in range(request.choices)
        ]

    def usage(self) -> Usage:
        """Return the token counts so far, with those of reasoning and of the predicted output."""
        usage = Usage.of(self._run, sum(answer.reasoning_tokens for answer in self._answers))
        return usage._replace(predicted=self._predicted, accepted=self._accepted)

    async def __aiter__(self) -> AsyncIterator[AnswerDelta]:
        async for choice, delta in self._run:
            yield self._parse(choice, delta)

    async def whole(self) -> list[AnswerDelta]:
        """Wait for the end, and return one delta for each choice."""
        wholes = []
        for choice, delta in enumerate(await self._run.whole()):
            if choice:
                await asyncio.sleep(0)  # Many long choices would hold up other requests.
            wholes.append(self._parse(choice, delta))
        return wholes

    def _compare_with_prediction(self, choice: int, delta: Delta) -> None:
        """Collect a choice's tokens, and at its end count those that match the request's `prediction`."""
        self._tokens[choice] += delta.tokens
        if delta.finish:
            self._predicted += len(self._prediction)
            self._accepted += count_accepted(self._prediction, tuple(self._tokens.pop(choice)))

    def _parse(self, choice: int, delta: Delta) -> AnswerDelta:
        """Split one choice's delta into reasoning, text and tool call parts, with their logprobs."""
        if self._prediction:
            self._compare_with_prediction(choice, delta)
        answer = self._answers[choice]
        parts = answer.push(delta)
        logprobs = [] if self.sampling.logprobs is None else answer.logprobs(delta)
        parsed = AnswerDelta(choice, parts, logprobs, answer.finish, answer.stop_string)
        if choice or not delta.prompt_logprobs:
            return parsed
        prompt = self._run.prepared.jobs[0].prompt
        return parsed._replace(prompt_logprobs=list(zip(prompt, delta.prompt_logprobs, strict=False)))


async def start_chat(call: Call, model: str, request: Request, *, is_stream: bool) -> ChatOutput:
    """Submit a chat request to a model, and return its parsed output."""
    return ChatOutput(await call.start(model, request, is_stream=is_stream), request, call.answer_id)
