"""POST /v1/fim/completions: Mistral's route for fill in the middle, which answers in a chat's shape."""

from collections.abc import AsyncIterator
from typing import ClassVar

from fastapi import Response
from pydantic import Field

from aviary.api.chat_output import Usage
from aviary.api.openai.envelope import Envelope
from aviary.api.openai.fields import CompletionBody
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.config.schema import Seed
from aviary.engine.request import Delta

router = new_router()


class FimBody(CompletionBody):
    IGNORED: ClassVar[tuple[str, ...]] = ("user", "metadata")

    prompt: str
    suffix: str = ""
    random_seed: Seed | None = Field(None, description="The same as seed.")


@router.post("/v1/fim/completions")
async def create_fim_completion(body: FimBody, call: CurrentCall) -> Response:
    """Fill in the text between `prompt` and `suffix`, as Mistral's route does."""
    body = body if body.random_seed is None else body.model_copy(update={"seed": body.random_seed})
    constraint = body.response_format.constraint()
    request = body.to_request(constraint, prompts=(body.prompt,), suffix=body.suffix, choices=body.n)
    output = await call.start(body.model, request, is_stream=body.stream)
    envelope = Envelope("fim", body, call, lambda: Usage.of(output))

    async def chunks() -> AsyncIterator[Json]:
        """Yield a chat-shaped choice for each delta that has text or a finish reason."""
        async for index, delta in output:
            if delta.text or delta.finish:
                yield _choice(index, "delta", delta)

    if body.stream:
        return envelope.stream("chat.completion.chunk", chunks(), output.progress)
    choices = [_choice(index, "message", whole) for index, whole in enumerate(await output.whole())]
    return json_response(envelope.whole("chat.completion", choices))


def _choice(index: int, field: str, delta: Delta) -> Json:
    """Return a delta as a chat-shaped choice, with its text under `field`: "delta" or "message"."""
    message = {"role": "assistant", "content": delta.text, "refusal": None}
    return {"index": index, field: message, "logprobs": None, "finish_reason": delta.finish}
