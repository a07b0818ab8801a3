"""The routes of OpenAI's Chat Completions API, under /v1/chat/completions."""

from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field

from aviary.api.archive import Archive
from aviary.api.bodies import Lenient, Refusal
from aviary.api.chat_output import AnswerDelta, start_chat
from aviary.api.notices import leave_out
from aviary.api.openai.envelope import Envelope
from aviary.api.openai.fields import BOOKKEEPING, TopLogprobs
from aviary.api.openai.logprobs import chat_logprobs, prompt_logprobs, refuse_streamed_prompt_logprobs
from aviary.api.openai.messages import ChatRequest
from aviary.api.openai.tools import custom_input
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.engine.request import Logprob, Part
from aviary.errors import InvalidRequest

router = new_router()

_PREFIX = "chatcmpl-"
_CALL_TEXTS = {"function": "arguments", "custom": "input"}


class PredictedText(Lenient):
    PLACE: ClassVar[str] = "prediction.content"

    type: Literal["text"]
    text: str


class Prediction(Lenient):
    PLACE: ClassVar[str] = "prediction"

    type: Literal["content"]
    content: str | Annotated[list[PredictedText], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        """The predicted output as one string."""
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class ChatBody(ChatRequest):
    IGNORED: ClassVar[tuple[str, ...]] = BOOKKEEPING
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "audio": Refusal("the models write only text"),
        "modalities": Refusal("the models write only text", (["text"],)),
        "functions": Refusal("use tools", ([],)),
        "function_call": Refusal("use tool_choice", ("none",)),
        "moderation": Refusal("there is no moderation model"),
    }

    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    prompt_logprobs: TopLogprobs | None = None
    prediction: Prediction | None = None
    store: bool = False
    metadata: Any = None
    verbosity: Literal["low", "medium", "high"] | None = None
    web_search_options: dict[str, Any] | None = None


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, call: CurrentCall) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    refuse_streamed_prompt_logprobs(body.prompt_logprobs, body.stream)
    leave_out(*(name for name in ("verbosity", "web_search_options") if getattr(body, name) is not None))
    request = body.read_request(body.top_logprobs if body.logprobs else None, body.prompt_logprobs)
    if body.prediction:
        request = replace(request, prediction=body.prediction.text)
    archive, is_stored = Archive(call, _PREFIX), body.store and call.keeps_answers
    if is_stored:
        await archive.refuse_deleted()
    elif body.metadata:
        leave_out("metadata")
    output = await start_chat(call, body.model, request, is_stream=body.stream)
    envelope = Envelope("chatcmpl", body, call, output.usage)
    custom = {tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom}
    choices = [
        _ChatChoice(index, custom, body.logprobs, is_stored or not body.stream) for index in range(body.n)
    ]

    async def conclude() -> Json:
        """Return the whole completion, after saving it if the request asked for `store`."""
        whole = envelope.whole("chat.completion", [choice.whole() for choice in choices])
        if is_stored:
            await archive.save(
                whole | {"metadata": body.metadata or {}}, None, output.progress, is_lasting=True
            )
        return whole

    async def chunks() -> AsyncIterator[Json]:
        """Yield each choice's stream chunks, and at the end save the completion if it is stored."""
        async for delta in output:
            for chunk in choices[delta.choice].chunks(delta):
                yield chunk
        if is_stored:
            await conclude()

    if body.stream:
        return envelope.stream("chat.completion.chunk", chunks(), output.progress)
    wholes = await output.whole()
    for delta in wholes:
        choices[delta.choice].read(delta)
    if body.prompt_logprobs is None:
        return json_response(await conclude())
    return json_response(await conclude() | {"prompt_logprobs": prompt_logprobs(wholes[0].prompt_logprobs)})


@router.get("/v1/chat/completions/{completion_id}")
async def retrieve_chat_completion(completion_id: str, call: CurrentCall) -> Response:
    return json_response(await Archive(call, _PREFIX).load(completion_id))


@router.delete("/v1/chat/completions/{completion_id}")
async def delete_chat_completion(completion_id: str, call: CurrentCall) -> Response:
    await Archive(call, _PREFIX).delete(completion_id)
    return json_response({"id": completion_id, "object": "chat.completion.deleted", "deleted": True})


class _ChatChoice:
    """Formats one choice, as stream chunks or as a whole message."""

    def __init__(self, index: int, custom_tools: Collection[str], logprobs: bool, keeps_all: bool) -> None:
        """Start choice `index`. With `keeps_all`, its deltas are retained for `whole`.

        `custom_tools` names the tools whose input is free text, and `logprobs` says whether to show those.
        """
        self._index, self._custom_tools, self._wants_logprobs = index, custom_tools, logprobs
        self._retained: list[tuple[list[Part], list[Logprob]]] | None = [] if keeps_all else None
        self._finish: str | None = None
        self._has_started = False
        self._calls, self._call_type = 0, "function"
        self._custom_arguments: list[str] | None = None  # The pieces of an unfinished custom tool call.

    def whole(self) -> Json:
        """Return the unstreamed choice object, from all the deltas read so far. It needs `keeps_all`."""
        assert self._retained is not None
        self._calls = 0
        changes = self._describe([part for parts, _ in self._retained for part in parts])
        logprobs = self._logprobs_field([entry for _, entries in self._retained for entry in entries])
        for call in changes.get("tool_calls", ()):
            del call["index"]
        blank: Json = {
            "role": "assistant",
            "content": None if self._calls else "",
            "refusal": None,
            "annotations": [],
        }
        return {
            "index": self._index,
            "message": blank | changes,
            "logprobs": logprobs,
            "finish_reason": self._finish,
        }

    def chunks(self, delta: AnswerDelta) -> list[Json]:
        """Read a delta, and return its stream chunks: the role, the new output and the finish reason."""
        changes = self._describe(self.read(delta))
        if not (changes or delta.finish or delta.logprobs):
            return []
        chunks = []
        if not self._has_started:
            # The role is sent with the first token, so that clients measure a true time to first token.
            # With logprobs, that may be before the parser knows a call for one.
            begins_with_call = next(iter(changes), None) == "tool_calls" and not self._wants_logprobs
            chunks.append(self._chunk({"role": "assistant", "content": None if begins_with_call else ""}))
            self._has_started = True
        if changes or delta.logprobs:
            chunks.append(self._chunk(changes, self._logprobs_field(delta.logprobs)))
        if delta.finish:  # Some clients read nothing else from the chunk that has the reason.
            chunks.append(self._chunk({}, None, delta.finish))
        return chunks

    def read(self, delta: AnswerDelta) -> list[Part]:
        """Record a delta, and return its text, reasoning and tool call parts.

        A custom (free-text) tool's input is held back until it is complete.
        """
        parts = self._with_custom_inputs(delta) if self._custom_tools else delta.parts
        self._finish = delta.finish
        if self._retained is not None:
            self._retained.append((parts, delta.logprobs))
        return parts

    def _with_custom_inputs(self, delta: AnswerDelta) -> list[Part]:
        """Return a delta's parts, with each custom (free-text) tool call's input unwrapped from its JSON.

        Such a call's argument fragments are buffered, and give one part when the call ends.
        """
        parts = []
        for part in delta.parts:
            if part.kind == "arguments" and self._custom_arguments is not None:
                self._custom_arguments.append(part.text)
                continue
            parts += [*self._end_custom_call(), part]
            if part.kind == "call" and part.text in self._custom_tools:
                self._custom_arguments = []
        return parts + self._end_custom_call() if delta.finish else parts

    def _end_custom_call(self) -> list[Part]:
        """Return the buffered free-text tool call's input as a list of one part, or [] if there is none."""
        arguments, self._custom_arguments = self._custom_arguments, None
        return [] if arguments is None else [Part("arguments", custom_input("".join(arguments)))]

    def _chunk(self, changes: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        """Return this choice's entry in a stream chunk, with `changes` as its `delta`."""
        return {"index": self._index, "delta": changes, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs_field(self, entries: list[Logprob]) -> Json | None:
        """Return the choice's `logprobs` object, or None if the request did not ask for it."""
        return {"content": chat_logprobs(entries), "refusal": None} if self._wants_logprobs else None

    def _describe(self, parts: list[Part]) -> Json:
        """Convert parsed output to a message's or delta's `content`, `reasoning_content` and `tool_calls`."""
        changes: Json = {}
        for kind, text, call_id, _ in parts:
            if kind == "call":
                self._call_type = call_type = "custom" if text in self._custom_tools else "function"
                called = {"name": text, _CALL_TEXTS[call_type]: ""}
                call = {"index": self._calls, "id": call_id, "type": call_type, call_type: called}
                changes.setdefault("tool_calls", []).append(call)
                self._calls += 1
            elif kind == "arguments":
                call_type, field = self._call_type, _CALL_TEXTS[self._call_type]
                continued: Json = {"index": self._calls - 1, call_type: {field: ""}}
                changes.setdefault("tool_calls", [continued])[-1][call_type][field] += text
            elif kind != "signature":
                field = "content" if kind == "content" else "reasoning_content"
                changes[field] = changes.get(field, "") + text
        return changes
