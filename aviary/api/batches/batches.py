"""/v1/batches. Plain functions block on the store, so FastAPI runs them on its threads."""

import time
from collections import Counter
from collections.abc import Callable
from http import HTTPStatus
from itertools import islice
from operator import attrgetter
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from pydantic import Field

from aviary.api.batches.files import Lifetime
from aviary.api.batches.paging import read_page
from aviary.api.batches.stored_batches import ENDS, StoredBatch, StoredBatches
from aviary.api.batches.stored_files import StoredFiles
from aviary.api.bodies import Body
from aviary.api.call import Call
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.config.service import owner_of
from aviary.errors import AviaryError, InvalidRequest, NotFound, Overloaded
from aviary.rows.lines import read_lines
from aviary.rows.requests import read_entries, read_requests
from aviary.rows.results import error_record
from aviary.storage.checksums import file_checksum

MAX_LINES = 1_000_000
MAX_UNFINISHED = 1000  # For each key.

_MAX_ERRORS = 100
_STAGES = ("in_progress", "finalizing", "cancelling", *ENDS)


class AlreadyOver(AviaryError):
    status, code = HTTPStatus.CONFLICT, "batch_not_cancellable"


class BatchBody(Body):
    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        "/v1/responses",
        "/v1/rerank",
        "/v1/score",
    ]
    completion_window: Annotated[str, Field(pattern=r"^[1-9][0-9]{0,3}h$")]
    metadata: Annotated[
        dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None,
        Field(max_length=16),
    ] = None
    output_expires_after: Lifetime | None = None


def batch_routes(files: StoredFiles, batches: StoredBatches, wake_runner: Callable[[], None]) -> APIRouter:
    """Return the /v1/batches routes. `wake_runner` is called when a batch is added or cancelled."""
    router = new_router()

    def describe(owner: str, name: str) -> Json:
        """Return OpenAI's object for a batch, and queue it again if it is unfinished and not queued."""
        return batches.read_and_requeue(owner, name).shown

    @router.post("/v1/batches", dependencies=[Depends(_check_budget)])
    def create_batch(body: BatchBody, call: CurrentCall) -> Response:
        owner = owner_of(call.key)
        if batches.count_unfinished(owner, MAX_UNFINISHED) >= MAX_UNFINISHED:
            raise Overloaded(f"A key may have {MAX_UNFINISHED} unfinished batches. Wait, or cancel some.")
        try:
            content = files.open(owner, body.input_file_id)
        except NotFound as error:
            raise NotFound(str(error), param="input_file_id") from None
        batch = _new_batch(owner, batches.records.new_id(), body)
        with content:
            batch.input_crc32 = file_checksum(content)
            if errors := _inspect_input(batch, content, call):
                batch.set_errors(errors)
                batch.enter("failed")
        batches.add(batch, files.content_path(owner, body.input_file_id))
        wake_runner()
        return json_response(batch.shown)

    @router.get("/v1/batches")
    def list_batches(
        call: CurrentCall, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
    ) -> Response:
        return json_response(read_page(call, batches.index, describe, after=after, limit=limit))

    @router.get("/v1/batches/{batch_id}")
    def retrieve_batch(batch_id: str, call: CurrentCall) -> Response:
        return json_response(describe(owner_of(call.key), batch_id))

    @router.post("/v1/batches/{batch_id}/cancel")
    def cancel_batch(batch_id: str, call: CurrentCall) -> Response:
        batch = batches.read_and_requeue(owner_of(call.key), batch_id)
        if not batch.is_over:
            batches.cancel(batch)
            wake_runner()
        elif (status := batch.shown["status"]) != "cancelled":
            raise AlreadyOver(f"The batch cannot be cancelled, as its status is {status}.")
        return json_response(batch.shown)

    return router


def _new_batch(owner: str, name: str, body: BatchBody) -> StoredBatch:
    """Return a new batch with the id `name`, in the status `validating`."""
    now = int(time.time())
    shown = {
        "id": name,
        "object": "batch",
        **body.model_dump(exclude={"output_expires_after"}),
        "status": "validating",
        "created_at": now,
        "expires_at": now + int(body.completion_window.removesuffix("h")) * 3600,
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        **dict.fromkeys(["model", "errors", "output_file_id", "error_file_id"]),
        **dict.fromkeys(f"{stage}_at" for stage in _STAGES),
    }
    return StoredBatch(owner, shown, body.output_expires_after.seconds if body.output_expires_after else None)


def _inspect_input(batch: StoredBatch, content: IO[bytes], call: Call) -> list[Json]:
    """Set the batch's request count, and its model from the first usable line of its input file.

    Return the errors that fail the batch if the file is empty, too long or has no usable line, or else [].
    """
    limit, errors = call.service.max_body_bytes, list[Json]()
    lines = Counter(map(attrgetter("is_blank"), islice(read_lines(content, limit), MAX_LINES + 1)))
    if lines.total() > MAX_LINES:
        message = f"A batch may have {MAX_LINES:,} lines. Split the file."
        return [{"code": "too_many_requests", "message": message, "param": None, "line": MAX_LINES + 1}]
    for row in read_requests(read_entries(read_lines(content, limit)), batch.shown["endpoint"]):
        try:
            if row.error or not isinstance(model := row.body.get("model"), str):
                raise row.error or InvalidRequest("body.model is required.", param="model")
            batch.shown["model"] = call.model(model).id
        except AviaryError as error:
            errors += [error_record(row, error)][: _MAX_ERRORS - len(errors)]
        else:
            batch.shown["request_counts"]["total"] = lines[False]
            return []
    return errors or [{"code": "empty_file", "message": "The file is empty.", "param": None, "line": None}]


async def _check_budget(call: CurrentCall) -> None:
    """Refuse the request if its key's budget is spent."""
    await call.check_budget()
