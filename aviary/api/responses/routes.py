"""The routes of OpenAI's Responses API, under /v1/responses."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, NamedTuple

from fastapi import APIRouter, Query, Response

from aviary.api.answer_files import SavedInput
from aviary.api.archive import Archive, sweeping
from aviary.api.call import Call
from aviary.api.chat_output import start_chat
from aviary.api.mount import Mount
from aviary.api.responses import background
from aviary.api.responses.body import OneOffBody, ResponsesBody
from aviary.api.responses.compaction import most_recent, summary_request
from aviary.api.responses.conversation import gather_items
from aviary.api.responses.events import PREFIX, CompactionBuilder, ResponseBuilder, error_event
from aviary.api.responses.history import History
from aviary.api.responses.items import as_listed
from aviary.api.responses.tools import Toolbox
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.api.wire.events import DONE, EventStream, Framing
from aviary.config.service import ServiceConfig
from aviary.engine.request import Conversation, Request
from aviary.errors import InvalidRequest, UnsupportedParameter
from aviary.service.backend import Backend

router = new_router()

_FRAMING = Framing(error_event, is_named=True, is_numbered=True, ending=DONE)


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    """Return the Responses API's routes, with the task that deletes expired answers."""
    return Mount(
        routers=[router, APIRouter(lifespan=partial(sweeping, service))],
        # A cancel request has no body.
        reads_body=lambda path: path.startswith("/v1/responses/") and path.endswith("/cancel"),
    )


class _Turn(NamedTuple):
    """A request, read together with the conversation that it continues."""

    body: ResponsesBody  # With the settings that its items have changed.
    request: Request
    history: History
    toolbox: Toolbox
    saved: SavedInput


async def _read_turn(body: ResponsesBody, call: Call) -> _Turn:
    """Check the API key's limits, and return the internal request with its whole history and tools."""
    await call.admit(body.model)
    gathered = await gather_items(
        body.items, body.previous_response_id, Archive(call, PREFIX), 2 * call.service.max_body_bytes
    )
    toolbox = Toolbox(body.tools)
    history = History(gathered.items, gathered.earlier, toolbox)
    body = body.with_updates(history)
    request = body.read_request(history, toolbox.choose(body.tool_choice, body.parallel_tool_calls))
    return _Turn(body, request, history, toolbox, gathered.saved)


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, call: CurrentCall) -> Response:
    if body.background and not call.keeps_answers:
        raise UnsupportedParameter("background is not supported in a batch. Remove it.", param="background")
    archive, is_saved = Archive(call, PREFIX), call.keeps_answers and body.store is not False
    if is_saved:
        await archive.refuse_deleted()
    body, request, _, toolbox, saved = await _read_turn(body, call)
    compacts = bool(body.items) and body.items[-1].kind == "compaction_trigger"
    request = summary_request(request) if compacts else request
    request = replace(request, is_streamed=True) if body.background else request  # So that it starts at once.
    output = await start_chat(call, body.model, request, is_stream=body.stream and not body.background)
    builder = (
        CompactionBuilder(body, output, (), call)
        if compacts
        else ResponseBuilder(body, output, toolbox.targets, call)
    )

    async def save(response: Json) -> None:
        """Save the response with its input: on disk or S3 if `store` is true, or in memory for an hour."""
        await archive.save(response, saved, output.progress, is_lasting=bool(body.store))

    async def events() -> AsyncIterator[Json]:
        """Yield the response's events, and save it just before the last one."""
        async for event in builder.events():
            if is_saved and builder.response["status"] != "in_progress":  # Before a client can fetch it.
                await save(builder.response)
            yield event

    if body.background:
        begun = await background.start(call, builder, save, keeps_events=body.stream)
        return await _replay_stream(call, begun["id"], 0) if body.stream else json_response(begun)
    if body.stream:
        framing = _FRAMING._replace(after_error=builder.failed_event)
        return EventStream(events(), framing, call.service.keep_alive_s, output.progress)
    async for _ in events():
        pass
    return json_response(builder.response)


@router.post("/v1/responses/compact")
async def compact_conversation(body: OneOffBody, call: CurrentCall) -> Response:
    turn = await _read_turn(body, call)
    output = await start_chat(call, body.model, summary_request(turn.request), is_stream=False)
    context = call.model(call.served).context or 0
    # The user's last messages stay word for word: at four bytes a token, an eighth of the context.
    retained = turn.history.lasting + most_recent(turn.history.asked, context // 2)
    builder = CompactionBuilder(turn.body, output, retained, call)
    async for _ in builder.events():
        pass
    shown = {name: builder.response[name] for name in ("id", "created_at", "output", "usage")}
    return json_response(shown | {"object": "response.compaction"})


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: OneOffBody, call: CurrentCall) -> Response:
    if body.truncation == "auto":
        call.ignore("truncation")
    [chat], card = (await _read_turn(body, call)).request.prompts, call.model(body.model)
    assert isinstance(chat, Conversation)
    tokens = await call.count_tokens(card, chat, "input")
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


@router.get("/v1/responses/{response_id}")
async def retrieve_response(
    response_id: str,
    call: CurrentCall,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1)] = -1,
) -> Response:
    response = await background.load(call, Archive(call, PREFIX), response_id)
    return await _replay_stream(call, response_id, starting_after + 1) if stream else json_response(response)


async def _replay_stream(call: Call, response_id: str, skipped: int) -> Response:
    """Stream a background response's events, leaving out the first `skipped`."""
    events = await background.follow(call, response_id, skipped)
    return EventStream(events, _FRAMING, call.service.keep_alive_s, skipped=skipped)


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(response_id: str, call: CurrentCall) -> Response:
    response = await background.cancel(call, Archive(call, PREFIX), response_id)
    if not response.get("background"):
        raise InvalidRequest("Only a background response can be cancelled. To stop another, hang up.")
    return json_response(response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, call: CurrentCall) -> Response:
    archive = Archive(call, PREFIX)
    if (await background.cancel(call, archive, response_id)).get("background"):
        await background.delete_events(call, response_id)
    await archive.delete(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    call: CurrentCall,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    items = (await Archive(call, PREFIX).load_input(response_id)).items[:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise InvalidRequest("after must be the id of one of this response's input items.", param="after")
    rest = items[len(ids) - ids[::-1].index(after) :] if after else items
    page = list(map(as_listed, rest[:limit]))
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": "", "last_id": ""}
    return json_response({"object": "list", "data": page, "has_more": len(rest) > limit} | ends)
