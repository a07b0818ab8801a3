"""What tells one conversation from another, so that its turns go to one model and one replica."""

from hashlib import blake2b
from itertools import takewhile
from typing import NamedTuple

from aviary.engine.request import Conversation, Request

_PREFIX_CHARACTERS = 256
_PREFIX_TOKENS = 64


class Affinity(NamedTuple):
    key: bytes
    has_history: bool  # A replica has computed its earlier turns, which is worth some waiting.


def affinity_of(request: Request) -> Affinity | None:
    """Name a conversation by all that came before its first answer, and a plain prompt by its start."""
    prompt = request.prompts[0]
    start: object = request.session
    has_history = False
    if isinstance(prompt, Conversation):
        opening = list(takewhile(lambda message: message["role"] != "assistant", prompt.messages))
        start, has_history = (
            start or [each["content"] for each in opening],
            len(opening) < len(prompt.messages),
        )
    elif not start:
        if len(prompt) < (length := _PREFIX_CHARACTERS if isinstance(prompt, str) else _PREFIX_TOKENS):
            return None
        start = prompt[:length]
    return Affinity(blake2b(ascii((request.tenant, start)).encode(), digest_size=16).digest(), has_history)


def conversation_of(request: Request) -> bytes | None:
    """Name the conversation that a request belongs to. A plain prompt has none, unless it names a session."""
    is_conversation = request.session or isinstance(request.prompts[0], Conversation)
    affinity = affinity_of(request) if is_conversation else None
    return affinity.key if affinity else None
