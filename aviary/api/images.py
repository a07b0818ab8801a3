"""Fetches the images that a conversation only names: uploaded files, and URLs on the operator's hosts."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import IO

from aviary.engine.request import MAX_IMAGE_BYTES, MAX_IMAGES, Conversation
from aviary.errors import InvalidRequest

FILE_SCHEME = "upload:"  # Prefixes an uploaded file's id in an image's source.
_TIMEOUT_S, _MAX_REDIRECTS = 15, 3
_MAX_FETCHED_BYTES = 100_000_000  # For all the images of one request.


async def fetch_images(
    conversation: Conversation,
    hosts: Collection[str],
    open_file: Callable[[str], IO[bytes]] | None,
    param: str,
) -> Conversation:
    """Return the conversation with its uploaded and linked images replaced by their bytes.

    Only URLs on `hosts` are allowed. `open_file` opens an upload by id. Errors name the field `param`.
    """
    sources = {each for message in conversation.messages for each in message.get("images", {}).values()}
    named = [each for each in sources if isinstance(each, str) and each[:5].lower() != "data:"]
    if not named:
        return conversation
    if len(sources) > MAX_IMAGES:
        raise InvalidRequest(f"A request may have {MAX_IMAGES} images. Leave out the oldest.", param=param)

    def read_file(name: str) -> bytes:
        """Read an uploaded image by its id, at most one byte past the size limit."""
        if not open_file:
            raise InvalidRequest(
                "There are no uploaded files here. Send the image as a data URL.", param=param
            )
        with open_file(name) as file:
            return file.read(MAX_IMAGE_BYTES + 1)

    contents: dict[str, bytes] = {}
    for source in named:
        if source.startswith(FILE_SCHEME):
            contents[source] = await asyncio.to_thread(read_file, source.removeprefix(FILE_SCHEME))
        else:
            contents[source] = await _download(source, hosts, param)
        if sum(map(len, contents.values())) > _MAX_FETCHED_BYTES:
            raise InvalidRequest(
                f"A request's images may have {_MAX_FETCHED_BYTES:,} bytes in all.", param=param
            )
    messages = (
        each | {"images": {mark: contents.get(source, source) for mark, source in each["images"].items()}}
        if "images" in each
        else each
        for each in conversation.messages
    )
    return replace(conversation, messages=tuple(messages))


async def _download(source: str, hosts: Collection[str], param: str) -> bytes:
    """Download an image from one of the allowed hosts, reading at most one byte past the size limit."""
    import aiohttp  # Imported late, since it would add a tenth to every router's start.
    from yarl import URL

    allowed = {host.lower() for host in hosts}
    try:
        url = URL(source)
        async with (
            asyncio.timeout(_TIMEOUT_S),
            aiohttp.ClientSession(auto_decompress=False, headers={"accept-encoding": "identity"}) as session,
        ):
            for _ in range(_MAX_REDIRECTS + 1):
                if url.scheme not in ("http", "https") or not allowed & {url.host, f"{url.host}:{url.port}"}:
                    raise InvalidRequest(
                        "Images are fetched only from the hosts that the service lists with --image-host. "
                        "Send this one as a data URL, or upload it.",
                        param=param,
                    )
                async with session.get(url, allow_redirects=False) as response:
                    if response.status in (301, 302, 303, 307, 308):
                        url = url.join(URL(response.headers.get("location", "")))
                        continue
                    if response.status != 200:
                        raise InvalidRequest(f"An image's host answered {response.status}.", param=param)
                    try:
                        return await response.content.readexactly(MAX_IMAGE_BYTES + 1)
                    except asyncio.IncompleteReadError as whole:
                        return whole.partial
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise InvalidRequest(f"An image could not be fetched: {type(error).__name__}.", param=param) from None
    raise InvalidRequest(f"An image's URL redirects more than {_MAX_REDIRECTS} times.", param=param)
