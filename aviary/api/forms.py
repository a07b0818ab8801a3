"""Reads a multipart form with one file, within a limit."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from aviary.errors import BodyTooLarge, InvalidRequest

_FORM_BYTES = 1 << 16  # The allowance for everything in a form except its file.


@asynccontextmanager
async def read_form(request: Request, limit: int, needed: str) -> AsyncIterator[tuple[FormData, UploadFile]]:
    """Parse a multipart form, and yield it with its file. Raise BodyTooLarge past `limit` bytes of file.

    `needed` names the form's other required field, for error messages.
    """
    too_large = BodyTooLarge(f"The file is larger than the limit of {limit:,} bytes. Split it.", param="file")

    async def bounded() -> AsyncGenerator[bytes]:
        """Yield the request's body, and raise BodyTooLarge once it passes the limit."""
        size = 0
        async for piece in request.stream():
            if (size := size + len(piece)) > limit + _FORM_BYTES:
                raise too_large
            yield piece

    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit + _FORM_BYTES:
        raise too_large
    advice = f"Send the fields `{needed}` and `file` as multipart/form-data."
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest(advice)
    parser = MultiPartParser(request.headers, bounded(), max_files=1, max_fields=16, max_part_size=8192)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"The form cannot be read: {str(error).rstrip('.')}. {advice}") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise InvalidRequest("The form needs a file in its field `file`.", param="file")
        if (file.size or 0) > limit:
            raise too_large
        yield form, file
    finally:
        await form.close()
