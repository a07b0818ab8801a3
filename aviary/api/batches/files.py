"""/v1/files. Plain functions block on the store, so FastAPI runs them on its threads."""

import asyncio
from collections.abc import Iterator
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.datastructures import FormData

from aviary.api.batches.paging import read_page
from aviary.api.batches.stored_files import StoredFiles
from aviary.api.bodies import Body
from aviary.api.forms import read_form
from aviary.api.openai.validation import validated
from aviary.api.routing import CurrentCall, new_router
from aviary.api.wire.encoding import Json, json_response
from aviary.config.base import Integer, Section
from aviary.config.service import owner_of

_PIECE_BYTES = 1 << 20
_MAX_NAME_LENGTH = 255


class Lifetime(Section):
    anchor: Literal["created_at"]
    seconds: Annotated[Integer, Field(ge=3600, le=30 * 86400)]


class _Upload(Body):
    purpose: Literal["batch", "vision", "user_data"]
    expires_after: Lifetime | None = None


def file_routes(files: StoredFiles) -> APIRouter:
    """Return the /v1/files routes."""
    router = new_router()

    @router.post("/v1/files")
    async def upload_file(request: Request, call: CurrentCall) -> Response:
        await call.check_budget()
        async with read_form(request, call.service.max_upload_bytes, "purpose") as (form, file):
            fields = _read_fields(form)
            shown = await asyncio.to_thread(
                files.add,
                owner_of(call.key),
                files.records.new_id(),
                file.file,
                filename=(file.filename or "upload")[:_MAX_NAME_LENGTH],
                purpose=fields.purpose,
                lifetime_s=fields.expires_after.seconds if fields.expires_after else None,
            )
        return json_response(shown)

    @router.get("/v1/files")
    def list_files(
        call: CurrentCall,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
        purpose: str | None = None,
    ) -> Response:
        return json_response(
            read_page(call, files.index, files.describe, after=after, limit=limit, group=purpose, order=order)
        )

    @router.get("/v1/files/{file_id}")
    def retrieve_file(file_id: str, call: CurrentCall) -> Response:
        return json_response(files.describe(owner_of(call.key), file_id))

    @router.get("/v1/files/{file_id}/content")
    def download_file(file_id: str, call: CurrentCall) -> Response:
        content = call.cleanup.enter_context(files.open(owner_of(call.key), file_id))
        headers = {"content-disposition": "attachment", "x-content-type-options": "nosniff"}
        headers["content-length"] = str(content.seek(0, 2))
        return StreamingResponse(
            _read_pieces(content), headers=headers, media_type="application/octet-stream"
        )

    @router.delete("/v1/files/{file_id}")
    def delete_file(file_id: str, call: CurrentCall) -> Response:
        files.delete(owner_of(call.key), file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


def _read_pieces(content: IO[bytes]) -> Iterator[bytes]:
    """Rewind a file, and yield its content a megabyte at a time."""
    content.seek(0)
    return iter(lambda: content.read(_PIECE_BYTES), b"")


def _read_fields(form: FormData) -> _Upload:
    """Validate an upload form's `purpose` and `expires_after[...]` fields, and return them."""
    fields: Json = {}
    lifetime: Json = {}
    for name, value in form.items():
        if name.startswith("expires_after["):
            lifetime[name.removeprefix("expires_after[").removesuffix("]")] = value
        elif name != "file":
            fields[name] = value
    return validated(_Upload, {"expires_after": lifetime or None} | fields)
