"""Has the model summarize a conversation, and packs the summary into an item that the client sends back.

The item is only encoded, not encrypted: all that it holds came from the client or was written for it.
"""

import base64
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import Annotated

from pydantic import BaseModel, Field
from pydantic_core import to_json

from aviary.api.openai.messages import MAX_MESSAGES
from aviary.api.responses.items import Item
from aviary.engine.request import Conversation, Request, Thinking
from aviary.errors import InvalidRequest
from aviary.json_text import parse_body

SUMMARY_INTRODUCTION = "The conversation so far has been replaced with this summary of it:\n\n"
_ASK = (
    "Summarize our conversation so far, for someone who must carry on without seeing it. Give the goal, "
    "the decisions, the facts and names that will be needed, what is done, and what remains. Write only "
    "the summary."
)
_VERSION = "avc1."
_SUMMARY_TOKENS = 2048


class Packed(BaseModel):
    summary: str
    items: Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]  # Read before the summary.


def summary_request(request: Request) -> Request:
    """Return a copy of a chat request that asks the model to summarize the conversation instead.

    Tools, reasoning and output constraints are turned off.
    """
    [chat] = request.prompts
    assert isinstance(chat, Conversation)
    asking = replace(
        chat,
        messages=(*chat.messages, {"role": "user", "content": _ASK}),
        tools=None,
        answer_schema=None,
        thinking=Thinking("none"),
    )
    length = {"max_tokens": request.sampling.max_tokens or _SUMMARY_TOKENS}
    return replace(
        request, prompts=(asking,), constraint=None, sampling=request.sampling.model_copy(update=length)
    )


def most_recent(items: Sequence[Item], max_bytes: int) -> list[Item]:
    """Return the last of the items, as many as fit in `max_bytes` of JSON."""
    sizes = accumulate(len(to_json(item.as_sent())) for item in reversed(items))
    count = sum(1 for _ in takewhile(lambda size: size <= max_bytes, sizes))
    return list(items[len(items) - count :])


def pack(summary: str, items: Sequence[Item]) -> str:
    """Encode a summary and the items kept beside it as the content of a compaction item."""
    content = to_json({"summary": summary, "items": [item.as_sent() for item in items]})
    return _VERSION + base64.urlsafe_b64encode(content).decode()


def unpack(content: str) -> Packed | None:
    """Decode a compaction item's content, or return None if another service made it.

    Raise InvalidRequest if it is Aviary's but cannot be decoded.
    """
    if not content.startswith(_VERSION):
        return None
    with suppress(ValueError, InvalidRequest):
        return Packed.model_validate(parse_body(base64.urlsafe_b64decode(content.removeprefix(_VERSION))))
    raise InvalidRequest("A compaction item has been cut or changed. Send it back whole.", param="input")
