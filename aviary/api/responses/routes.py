"""/v1/responses."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from aviary.api.archive import Archive, new_id, sweeping
from aviary.api.mount import Mount
from aviary.api.openai.errors import error_body
from aviary.api.openai.messages import MAX_MESSAGES
from aviary.api.responses.body import ResponsesBody
from aviary.api.responses.events import ResponseBuilder, response_of
from aviary.api.responses.items import Item, read_messages
from aviary.api.responses.tools import Toolbox
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.api.wire.events import EventStream, Framing
from aviary.config.service import ServiceConfig
from aviary.errors import AviaryError, InvalidRequest, NotFound
from aviary.service.backend import Backend

router = new_router()

_PREFIX = "resp_"


def mount(backend: Backend, service: ServiceConfig) -> Mount:
    return Mount(routers=[router, APIRouter(lifespan=partial(sweeping, service))])


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, call: CurrentCall) -> Response:
    await call.admit(body.model)
    toolbox, archive = Toolbox(body.tools, body.tool_choice, body.parallel_tool_calls), Archive(call)
    call.ignore(*toolbox.ignored, *body.ignored)
    earlier = await _earlier_items(body, archive)
    items = earlier + await _own_items(body, archive)
    if len(items) > MAX_MESSAGES:
        raise InvalidRequest(
            f"A conversation may have {MAX_MESSAGES:,} items. Begin a new one.", param="input"
        )
    request = body.read_request(read_messages(items, len(earlier)), toolbox.tools)
    output = await call.start(body.model, request, is_stream=body.stream)
    is_kept = call.keeps_answers and body.store is not False

    async def events() -> AsyncIterator[Json]:
        async for each in ResponseBuilder(body, output, toolbox, call, is_kept).events():
            if is_kept and "usage" in (response := each.get("response", {})):  # Before the client can ask.
                listed = [item.listed(item.id or new_id("item_")) for item in items]
                record = {"response": response, "input": listed}
                await archive.save(response["id"], record, is_lasting=bool(body.store))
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
    return json_response((await Archive(call).load(response_id, _PREFIX))["response"])


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, call: CurrentCall) -> Response:
    await Archive(call).delete(response_id, _PREFIX)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(
    response_id: str,
    call: CurrentCall,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    items = (await Archive(call).load(response_id, _PREFIX))["input"][:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after and after not in ids:
        raise InvalidRequest("after must be the id of one of this response's input items.", param="after")
    rest = items[len(ids) - ids[::-1].index(after) :] if after else items
    page = rest[:limit]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": "", "last_id": ""}
    return json_response({"object": "list", "data": page, "has_more": len(rest) > limit} | ends)


async def _earlier_items(body: ResponsesBody, archive: Archive) -> list[Item]:
    if not body.previous_response_id:
        return []
    record = await archive.load(body.previous_response_id, _PREFIX, "previous_response_id")
    return list(map(Item.model_validate, record["input"] + record["response"]["output"]))


async def _own_items(body: ResponsesBody, archive: Archive) -> list[Item]:
    items, referred = [], dict[str, Json]()
    for index, item in enumerate(body.items):
        item.check(param := f"input[{index}]")
        if item.kind == "item_reference" and item.id:
            if item.id not in referred:
                record = await archive.load(response_of(item.id), _PREFIX, param)
                referred |= {each["id"]: each for each in record["response"]["output"]}
            if item.id not in referred:
                raise NotFound(f"{param} refers to an item that its response does not have.", param=param)
            item = Item.model_validate(referred[item.id])
        items.append(item)
    return items


def _error_event(error: AviaryError) -> Json:
    # The flat fields are this protocol's. The envelope beside them is what makes the SDK raise.
    envelope = error_body(error)
    return {**envelope["error"], "type": "error", **envelope}
