"""What a Python caller gets back, and how deltas become that."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from aviary.engine.outputs.answer import Answer, RemoteAnswer, new_answer
from aviary.engine.request import Conversation, Delta, Prepared, Request

Form = Literal["text", "token_ids", "both"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """One of a prompt's `n` answers."""

    index: int
    text: str | None
    token_ids: list[int] | None  # With the token that ended it, which `text` leaves out.
    finish_reason: str | None  # "stop", "length", "tool_calls" or "error".
    logprobs: list[float] | None = None  # One for each generated token.
    top_logprobs: list[dict[int, float]] | None = None  # By token id, at each position.
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # In OpenAI's shape.
    error: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Update(Output):
    """What an answer has gained in a step. Its last update has the `finish_reason` and the `tool_calls`."""

    request_id: Hashable


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """A prompt, as it was given, and its answers."""

    prompt: Any
    prompt_token_ids: list[int] | None
    outputs: list[Output]

    @property
    def text(self) -> str | None:
        """The first output's text."""
        return self.outputs[0].text


class Transcript(NamedTuple):
    text: str
    language: str
    seconds: float
    segments: tuple[tuple[float, float, str], ...]  # Each one's start, end and text.


class Reader:
    """Reads one job's deltas, as they come or all as one."""

    def __init__(self, request: Request, prepared: Prepared, index: int) -> None:
        """Prepare to convert the engine's output for choice `index` of a request's `n`."""
        prompt = request.prompts[0]
        self._answer = new_answer(prepared, prompt.tools) if isinstance(prompt, Conversation) else None
        self._index, self._wants_logprobs = index, request.logprobs is not None
        self._calls: list[dict[str, Any]] = []

    def read(self, delta: Delta) -> dict[str, Any]:
        """Convert a choice's new engine output to keyword arguments for `Output` or `Update`."""
        fields: dict[str, Any] = {"index": self._index, "token_ids": delta.tokens}
        fields |= self._read_chat(self._answer, delta) if self._answer else {"text": delta.text}
        fields["finish_reason"] = self._answer.finish if self._answer else delta.finish
        if self._wants_logprobs:
            fields["logprobs"] = [entry.logprob for entry in delta.logprobs]
            fields["top_logprobs"] = [
                {token: logprob for token, (_, logprob) in zip(entry.top_tokens, entry.top, strict=False)}
                for entry in delta.logprobs
            ]
        return fields | ({"finish_reason": "error", "error": str(delta.error)} if delta.error else {})

    def _read_chat(self, answer: Answer | RemoteAnswer, delta: Delta) -> dict[str, Any]:
        """Feed new output to the chat parser `answer`, and return its text, reasoning and tool calls.

        Tool calls are collected, and returned only with the choice's last delta.
        """
        texts = {"content": "", "reasoning": ""}
        for kind, text, call_id, _ in answer.push(delta):
            if kind == "call":
                function = {"name": text, "arguments": ""}
                self._calls.append({"id": call_id, "type": "function", "function": function})
            elif kind == "arguments":
                self._calls[-1]["function"]["arguments"] += text
            elif kind in texts:
                texts[kind] += text
        calls = tuple(self._calls) if delta.is_last else ()
        return {"text": texts["content"], "reasoning": texts["reasoning"], "tool_calls": calls}


def make_result(
    prompt: Any, request: Request, prepared: Prepared, wholes: list[Delta], form: Form = "both"
) -> Result:
    """Build a prompt's `Result` from `wholes`, the complete engine output of each of its choices.

    The `form` "text" leaves out the token ids, and "token_ids" the text.
    """
    outputs = [Output(**Reader(request, prepared, index).read(whole)) for index, whole in enumerate(wholes)]
    if form == "text":
        return Result(
            prompt=prompt, prompt_token_ids=None, outputs=[replace(o, token_ids=None) for o in outputs]
        )
    if form == "token_ids":
        outputs = [replace(output, text=None) for output in outputs]
    return Result(prompt=prompt, prompt_token_ids=list(prepared.jobs[0].prompt), outputs=outputs)
