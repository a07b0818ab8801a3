"""Holds a conversation between requests, so that each sends only its new turns."""

from pydantic_core import to_json

from aviary.api.answer_files import SavedInput
from aviary.api.anthropic.body import MessagesBody
from aviary.api.archive import Archive
from aviary.api.call import Call
from aviary.api.openai.validation import validated
from aviary.errors import ContextTooLong, InvalidRequest, NotFound

PREFIX = "msg_"
_LASTING_FIELDS = ("system", "tools")  # Only a thread's first request has them.


class ThreadNotFound(NotFound):
    code = "thread_not_found"  # Anthropic's SDKs then send the whole conversation again.


async def read_thread(body: MessagesBody, call: Call) -> tuple[MessagesBody, SavedInput]:
    """Return the body with its thread's earlier turns prepended, and the input to save for the next turn.

    The body must have a `thread`. Raise ThreadNotFound if the previous message is no longer held.
    """
    assert body.thread
    lasting = {name: call.body[name] for name in _LASTING_FIELDS if name in call.body}
    if body.thread.type == "create":
        return body, SavedInput([lasting, *call.body["messages"]])
    if not (previous := body.thread.previous_message_id):
        raise InvalidRequest("thread.previous_message_id is required.", param="thread.previous_message_id")
    await call.admit(body.model)
    archive = Archive(call, PREFIX)
    try:
        answer, (first, *turns) = await archive.load(previous), (await archive.load_input(previous)).items
    except NotFound:
        raise ThreadNotFound(
            "The thread is not held here: one lasts an hour from its last answer. Send all its turns again.",
            param="thread",
        ) from None
    lasting = first | lasting
    turns += [{"role": "assistant", "content": answer["content"]}, *call.body["messages"]]
    if len(to_json(turns)) > (max_bytes := call.service.max_body_bytes):
        raise ContextTooLong(f"The thread passes {max_bytes:,} bytes. Begin a new one.", param="thread")
    return validated(MessagesBody, call.body | lasting | {"messages": turns}), SavedInput([lasting, *turns])
