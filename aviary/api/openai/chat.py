"""/v1/chat/completions."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar, Literal

from fastapi import Response

from aviary.api.archive import Archive
from aviary.api.bodies import Refusal
from aviary.api.openai.envelope import Envelope
from aviary.api.openai.fields import BOOKKEEPING, TopLogprobs
from aviary.api.openai.logprobs import chat_logprobs, prompt_logprobs, refuse_streamed_prompt_logprobs
from aviary.api.openai.messages import ChatRequest
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.engine.outputs.answer import Answer
from aviary.engine.outputs.tool_calls import Part
from aviary.engine.request import Delta, Logprob
from aviary.errors import InvalidRequest

router = new_router()

_PREFIX = "chatcmpl-"


class ChatBody(ChatRequest):
    IGNORED: ClassVar[tuple[str, ...]] = (*BOOKKEEPING, "prediction")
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
    store: bool = False
    metadata: Any = None
    verbosity: Literal["low", "medium", "high"] | None = None
    web_search_options: dict[str, Any] | None = None


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, call: CurrentCall) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    refuse_streamed_prompt_logprobs(body.prompt_logprobs, body.stream)
    call.ignore(*(name for name in ("verbosity", "web_search_options") if getattr(body, name) is not None))
    request = body.read_request(body.top_logprobs if body.logprobs else None, body.prompt_logprobs)
    archive = Archive(call, _PREFIX)
    if body.store:
        await archive.refuse_deleted()
    output = await call.start(body.model, request, is_stream=body.stream)
    envelope, is_stored = Envelope("chatcmpl", body, output, call), body.store and call.keeps_answers
    answers = (Answer(output.prepared, request.tools, f"{call.answer_id}{index}") for index in range(body.n))
    choices = [_ChatChoice(*each, body.logprobs, is_stored or not body.stream) for each in enumerate(answers)]

    async def conclude() -> Json:
        whole = envelope.whole("chat.completion", [choice.whole() for choice in choices])
        if is_stored:
            await archive.save(
                whole | {"metadata": body.metadata or {}}, None, output.progress, is_lasting=True
            )
        return whole

    async def chunks() -> AsyncIterator[Json]:
        async for index, delta in output:
            for chunk in choices[index].chunks(delta):
                yield chunk
        if is_stored:
            await conclude()

    if body.stream:
        return envelope.stream("chat.completion.chunk", chunks())
    wholes = await output.whole()
    for choice, delta in zip(choices, wholes, strict=True):
        choice.read(delta)
        if body.n > 1:
            await asyncio.sleep(0)
    if body.prompt_logprobs is None:
        return json_response(await conclude())
    scores = prompt_logprobs(output.prepared.jobs[0].prompt, wholes[0].prompt_logprobs)
    return json_response(await conclude() | {"prompt_logprobs": scores})


@router.get("/v1/chat/completions/{completion_id}")
async def retrieve_chat_completion(completion_id: str, call: CurrentCall) -> Response:
    return json_response(await Archive(call, _PREFIX).load(completion_id))


@router.delete("/v1/chat/completions/{completion_id}")
async def delete_chat_completion(completion_id: str, call: CurrentCall) -> Response:
    await Archive(call, _PREFIX).delete(completion_id)
    return json_response({"id": completion_id, "object": "chat.completion.deleted", "deleted": True})


class _ChatChoice:
    def __init__(self, index: int, answer: Answer, logprobs: bool, keeps_all: bool) -> None:
        self._index, self._answer, self._wants_logprobs = index, answer, logprobs
        self._calls = 0
        self._kept: list[tuple[list[Part], list[Logprob]]] | None = [] if keeps_all else None
        self._started = False

    def whole(self) -> Json:
        assert self._kept is not None
        self._calls = 0
        changes = self._describe([part for parts, _ in self._kept for part in parts])
        logprobs = self._wrap([entry for _, entries in self._kept for entry in entries])
        for call in changes.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | changes
        return {
            "index": self._index,
            "message": message,
            "logprobs": logprobs,
            "finish_reason": self._answer.finish,
        }

    def chunks(self, delta: Delta) -> list[Json]:
        parts, entries = self.read(delta)
        changes, logprobs = self._describe(parts), self._wrap(entries)
        if not (changes or self._answer.finish or entries):
            return []
        chunks = []
        if not self._started:
            # Sent with the first token, so that its time is an honest time to first token.
            opening = {"role": "assistant", "content": None if self._calls else ""}
            chunks.append({"index": self._index, "delta": opening, "logprobs": None, "finish_reason": None})
            self._started = True
        # Some clients read nothing else from the chunk that has the reason.
        if changes or entries:
            chunks.append(
                {"index": self._index, "delta": changes, "logprobs": logprobs, "finish_reason": None}
            )
        if finish := self._answer.finish:
            chunks.append({"index": self._index, "delta": {}, "logprobs": None, "finish_reason": finish})
        return chunks

    def read(self, delta: Delta) -> tuple[list[Part], list[Logprob]]:
        parts = self._answer.push(delta)
        entries = self._answer.logprobs(delta) if self._wants_logprobs else []
        if self._kept is not None:
            self._kept.append((parts, entries))
        return parts, entries

    def _wrap(self, entries: list[Logprob]) -> Json | None:
        return {"content": chat_logprobs(entries), "refusal": None} if self._wants_logprobs else None

    def _describe(self, parts: list[Part]) -> Json:
        changes: Json = {}
        for kind, text, call_id in parts:
            if kind == "call":
                function = {"name": text, "arguments": ""}
                call = {"index": self._calls, "id": call_id, "type": "function", "function": function}
                changes.setdefault("tool_calls", []).append(call)
                self._calls += 1
            elif kind == "arguments":
                continued: Json = {"index": self._calls - 1, "function": {"arguments": ""}}
                changes.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
            else:
                field = "content" if kind == "content" else "reasoning_content"
                changes[field] = changes.get(field, "") + text
        return changes
