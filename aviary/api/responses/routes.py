"""/v1/responses."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from aviary.api.archive import Archive, sweeping
from aviary.api.mount import Mount
from aviary.api.openai.errors import error_body
from aviary.api.responses.body import ResponsesBody
from aviary.api.responses.conversation import gather_items
from aviary.api.responses.events import ResponseBuilder
from aviary.api.responses.items import Item, read_messages
from aviary.api.responses.tools import Toolbox
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.api.wire.events import EventStream, Framing
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError, InvalidRequest
from aviary.service.backend import Backend

router = new_router()

_PREFIX = "resp_"


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    return Mount(routers=[router, APIRouter(lifespan=partial(sweeping, service))])


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, call: CurrentCall) -> Response:
    await call.admit(body.model)
    toolbox, archive = Toolbox(body.tools, body.tool_choice, body.parallel_tool_calls), Archive(call, _PREFIX)
    call.ignore(*toolbox.ignored, *body.ignored)
    is_kept = call.keeps_answers and body.store is not False
    if is_kept:
        await archive.refuse_deleted()
    gathered = await gather_items(
        body.items, body.previous_response_id, archive, 2 * call.service.max_body_bytes
    )
    request = body.read_request(read_messages(gathered.items, gathered.earlier), toolbox.tools)
    output = await call.start(body.model, request, is_stream=body.stream)

    async def events() -> AsyncIterator[Json]:
        async for each in ResponseBuilder(body, output, toolbox, call, is_kept).events():
            if is_kept and "usage" in (response := each.get("response", {})):  # Before the client can ask.
                await archive.save(response, gathered.kept, output.progress, is_lasting=bool(body.store))
            yield each

    if body.stream:
        framing = Framing(_error_event, is_named=True, is_numbered=True)
        return EventStream(events(), framing, call.service.keep_alive_s, output.progress)
    async for last in events():  # noqa: B007
        pass
    return json_response(last["response"])


@router.get("/v1/responses/{response_id}")
async def retrieve_response(response_id: str, call: CurrentCall, stream: bool = False) -> Response:
    if stream:
        raise InvalidRequest("A stored response cannot be streamed. Leave out stream.", param="stream")
    return json_response(await Archive(call, _PREFIX).load(response_id))


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, call: CurrentCall) -> Response:
    await Archive(call, _PREFIX).delete(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    call: CurrentCall,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    items = (await Archive(call, _PREFIX).load_input(response_id)).items[:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise InvalidRequest("after must be the id of one of this response's input items.", param="after")
    rest = items[len(ids) - ids[::-1].index(after) :] if after else items
    page = [Item.model_validate(item).listed(item["id"]) for item in rest[:limit]]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": "", "last_id": ""}
    return json_response({"object": "list", "data": page, "has_more": len(rest) > limit} | ends)


def _error_event(error: AviaryError) -> Json:
    # The flat fields are this protocol's. The envelope beside them is what makes the SDK raise.
    envelope = error_body(error)
    return {**envelope["error"], "type": "error", **envelope}
