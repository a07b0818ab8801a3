"""POST /v1/chat/completions."""

from collections.abc import AsyncIterator, Mapping
from typing import ClassVar

from fastapi import Response

from aviary.api.call import RunOutput
from aviary.api.openai.envelope import Envelope
from aviary.api.openai.fields import BOOKKEEPING, Refusal, TopLogprobs
from aviary.api.openai.logprobs import chat_logprobs
from aviary.api.openai.messages import ChatRequest
from aviary.api.openai.wire import Json
from aviary.api.routing import CurrentCall, new_router
from aviary.engine.outputs.answer import Answer
from aviary.engine.request import Delta
from aviary.errors import InvalidRequest

router = new_router()


class ChatBody(ChatRequest):
    IGNORED: ClassVar[tuple[str, ...]] = (*BOOKKEEPING, "metadata", "prediction")
    REFUSED: ClassVar[Mapping[str, Refusal]] = {
        "audio": Refusal("the models write only text"),
        "modalities": Refusal("the models write only text", (["text"],)),
        "functions": Refusal("use tools", ([],)),
        "function_call": Refusal("use tool_choice", ("none",)),
        "moderation": Refusal("there is no moderation model"),
        "reasoning_effort": Refusal("a model's own switch goes in chat_template_kwargs"),
        "verbosity": Refusal("ask for it in the prompt", ("medium",)),
        "web_search_options": Refusal("there are no built-in tools"),
    }

    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, call: CurrentCall) -> Response:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    request = body.read_request(body.top_logprobs if body.logprobs else None)
    output = await call.start(body.model, request)
    envelope = Envelope("chatcmpl", body, output)
    choices = [_ChatChoice(n, Answer(output.prepared, request.tools), body.logprobs) for n in range(body.n)]
    if body.stream:
        return envelope.stream("chat.completion.chunk", _chunks(output, choices), call)
    wholes = zip(choices, await output.whole(), strict=True)
    return envelope.whole("chat.completion", [choice.whole(delta) for choice, delta in wholes])


class _ChatChoice:
    def __init__(self, index: int, answer: Answer, logprobs: bool) -> None:
        self._index, self._answer, self._wants_logprobs = index, answer, logprobs
        self._calls = 0
        self._started = False

    def whole(self, delta: Delta) -> Json:
        changes, logprobs = self._read(delta)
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
        changes, logprobs = self._read(delta)
        if not (changes or self._answer.finish or (logprobs and logprobs["content"])):
            return []
        chunks = []
        if not self._started:
            # Sent with the first token, so that its time is an honest time to first token.
            opening = {"role": "assistant", "content": None if self._calls else ""}
            chunks.append({"index": self._index, "delta": opening, "logprobs": None, "finish_reason": None})
            self._started = True
        # Some clients read nothing else from the chunk that has the reason.
        if changes or (logprobs and logprobs["content"]):
            chunks.append(
                {"index": self._index, "delta": changes, "logprobs": logprobs, "finish_reason": None}
            )
        if finish := self._answer.finish:
            chunks.append({"index": self._index, "delta": {}, "logprobs": None, "finish_reason": finish})
        return chunks

    def _read(self, delta: Delta) -> tuple[Json, Json | None]:
        changes: Json = {}
        for kind, text, call_id in self._answer.push(delta):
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
        if not self._wants_logprobs:
            return changes, None
        return changes, {"content": chat_logprobs(self._answer.logprobs(delta)), "refusal": None}


async def _chunks(output: RunOutput, choices: list[_ChatChoice]) -> AsyncIterator[Json]:
    async for index, delta in output:
        for chunk in choices[index].chunks(delta):
            yield chunk
