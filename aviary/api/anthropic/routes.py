"""The routes of Anthropic's Messages API, under /v1/messages."""

from collections.abc import AsyncIterator

from fastapi import Response

from aviary.api.anthropic.body import CountBody, MessagesBody
from aviary.api.anthropic.events import MessageBuilder
from aviary.api.anthropic.threads import PREFIX, ThreadNotFound, read_thread
from aviary.api.archive import Archive
from aviary.api.chat_output import start_chat
from aviary.api.mount import Mount
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.api.wire.events import EventStream, Framing
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError, ContextTooLong, UnsupportedParameter
from aviary.service.backend import Backend

router = new_router()

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return the Messages API's routes and its error format."""
    return Mount(routers=[router], render_error=_render_error)


@router.post("/v1/messages")
async def create_message(body: MessagesBody, call: CurrentCall) -> Response:
    body, held = await read_thread(body, call) if body.thread else (body, None)
    output = await start_chat(call, body.model, body.read_request(), is_stream=body.stream)
    builder = MessageBuilder(PREFIX + call.answer_id, call.served, output)

    async def events() -> AsyncIterator[Json]:
        """Yield the stream events. If the request has a `thread`, save it just before `message_stop`."""
        async for event in builder.events():
            if held and event["type"] == "message_stop":  # Saved before the client can continue it.
                await Archive(call, PREFIX).save(builder.message, held, output.progress, is_lasting=False)
            yield event

    if body.stream:
        framing = Framing(_error_body, is_named=True, ping={"type": "ping"})
        return EventStream(events(), framing, call.service.keep_alive_s, output.progress)
    async for _ in events():
        pass
    return json_response(builder.message)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: CountBody, call: CurrentCall) -> Response:
    if body.thread:
        raise UnsupportedParameter("thread is not supported here. Send all the turns.", param="thread")
    conversation, card = body.read_conversation(), await call.admit(body.model)
    return json_response({"input_tokens": await call.count_tokens(card, conversation, "messages")})


def _error_body(error: AviaryError) -> Json:
    """Return an error in Anthropic's format."""
    # Claude Code compacts its conversation when it reads these words.
    message = f"prompt is too long: {error}" if isinstance(error, ContextTooLong) else str(error)
    described: Json = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": message}
    if isinstance(error, ThreadNotFound):
        described["details"] = {"error_code": error.code}
    return {"type": "error", "error": described, "request_id": None}


def _render_error(path: str, error: AviaryError) -> Response | None:
    """Return an error response in Anthropic's format, or None for another protocol's path."""
    if not path.startswith("/v1/messages"):
        return None
    return json_response(_error_body(error), error.status, error.headers)
