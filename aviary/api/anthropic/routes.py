"""/v1/messages."""

from fastapi import Response

from aviary.api.anthropic.body import CountBody, MessagesBody
from aviary.api.anthropic.events import MessageBuilder
from aviary.api.mount import Mount
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.api.wire.events import EventStream, Framing
from aviary.config.service import ServiceConfig
from aviary.engine.outputs.answer import Answer
from aviary.errors import AviaryError, ContextTooLong
from aviary.service.backend import Backend

router = new_router()

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    return Mount(routers=[router], render_error=_render_error)


@router.post("/v1/messages")
async def create_message(body: MessagesBody, call: CurrentCall) -> Response:
    request = body.read_request()
    call.ignore(*body.ignored)
    output = await call.start(body.model, request, is_stream=body.stream)
    builder = MessageBuilder(
        call.answer_id, call.served, output, Answer(output.prepared, request.tools, call.answer_id)
    )
    if body.stream:
        framing = Framing(_error_body, is_named=True, ping={"type": "ping"})
        return EventStream(builder.events(), framing, call.service.keep_alive_s, output.progress)
    async for _ in builder.events():
        pass
    return json_response(builder.message)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: CountBody, call: CurrentCall) -> Response:
    conversation, card = body.read_conversation(), await call.admit(body.model)
    call.ignore(*body.ignored)
    conversation = await call.with_images(conversation)
    return json_response({"input_tokens": len(await call.backend.tokenize(card.id, conversation, True))})


def _error_body(error: AviaryError) -> Json:
    # Claude Code compacts its conversation when it reads these words.
    message = f"prompt is too long: {error}" if isinstance(error, ContextTooLong) else str(error)
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message},
    }


def _render_error(path: str, error: AviaryError) -> Response | None:
    return (
        json_response(_error_body(error), error.status, error.headers)
        if path.startswith("/v1/messages")
        else None
    )
