"""Gathers a response's whole conversation: the previous response's, its own items, and those it refers to."""

from hashlib import blake2b
from typing import NamedTuple

from pydantic_core import to_json

from aviary.api.answer_files import SavedInput
from aviary.api.archive import Archive
from aviary.api.openai.messages import MAX_MESSAGES
from aviary.api.responses.items import Item
from aviary.api.wire.encoding import Json
from aviary.errors import ContextTooLong, InvalidRequest, NotFound


class Gathered(NamedTuple):
    items: list[Item]
    earlier: int  # How many of them came from the previous response.
    saved: SavedInput  # The same items, as they are stored.


def response_of(item_id: str) -> str:
    """Return the id of the response that made an output item, by extracting it from the item's id."""
    return f"resp_{item_id.partition('_')[2][:32]}"


async def gather_items(
    given: list[Item], previous_id: str | None, archive: Archive, max_bytes: int
) -> Gathered:
    """Return a request's whole conversation: the previous response's input and output, then `given`.

    Each `item_reference` is replaced by the stored item. Raise ContextTooLong past `max_bytes` of JSON.
    """
    saved = await _earlier_input(previous_id, archive) if previous_id else SavedInput([])
    earlier = len(saved.items)
    if earlier + len(given) > MAX_MESSAGES:
        raise InvalidRequest(
            f"A conversation may have {MAX_MESSAGES:,} items. Compact it, or begin a new one.", param="input"
        )
    size = sum(len(to_json(item)) for item in saved.items)
    items, outputs = list(map(Item.model_validate, saved.items)), dict[str, Json]()
    for index, item in enumerate(given):
        item.check(param := f"input[{index}]")
        if item.kind == "item_reference" and item.id:
            if item.id not in outputs:
                response = await archive.load(response_of(item.id), param)
                outputs |= {output["id"]: _without_logprobs(output) for output in response["output"]}
            if not (fields := outputs.get(item.id)):
                raise NotFound(f"{param} refers to an item that its response does not have.", param=param)
            item = Item.model_validate(fields)
        else:
            fields = item.as_sent()
        size += len(encoded := to_json(fields))
        if size > max_bytes:
            raise ContextTooLong(
                f"With the items that it continues or refers to, the conversation passes {max_bytes:,} "
                "bytes. Compact it, or begin a new one.",
                param="input",
            )
        # The same conversation gets the same ids, so that its turns share their memory.
        digest = blake2b(encoded, digest_size=16, salt=len(items).to_bytes(8)).hexdigest()
        saved.items.append({"id": f"item_{digest}"} | fields)
        items.append(item)
    return Gathered(items, earlier, saved)


async def _earlier_input(previous_id: str, archive: Archive) -> SavedInput:
    """Return the previous response's input and output items. Raise if it is still running."""
    response = await archive.load(previous_id, "previous_response_id")
    if response["status"] == "in_progress":
        raise InvalidRequest(
            "The previous response has not ended. Wait for it, or cancel it.", param="previous_response_id"
        )
    saved = await archive.load_input(previous_id, "previous_response_id")
    saved.items.extend(map(_without_logprobs, response["output"]))
    return saved


def _without_logprobs(item: Json) -> Json:
    """Return an output item with its logprobs emptied, since they take a hundred times its text's room."""
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}
