"""Computes a conversation's routing key, so that its turns go to one model and one replica."""

from hashlib import blake2b
from itertools import takewhile
from typing import NamedTuple

from aviary.config.adapter_names import split_adapter_id
from aviary.engine.request import Conversation, Request

_PREFIX_CHARACTERS = 256
_PREFIX_TOKENS = 64


class Affinity(NamedTuple):
    key: bytes
    has_history: bool  # A replica has computed its earlier turns, which is worth some waiting.


def affinity_of(request: Request) -> Affinity | None:
    """Return the hash that sends related requests to one replica, for its prefix or LoRA cache.

    It hashes the first that applies: an adapter that is loaded on demand, the session id, a chat's messages
    before the first assistant turn, or the prompt's start. A short prompt with none of these gives None.
    """
    if split_adapter_id(request.adapter)[0]:
        return Affinity(blake2b(request.adapter.encode(), digest_size=16).digest(), has_history=True)
    prompt = request.prompts[0]
    start: object = request.session
    has_history = False
    if isinstance(prompt, Conversation):
        opening = list(takewhile(lambda message: message["role"] != "assistant", prompt.messages))
        start, has_history = (
            start or [turn["content"] for turn in opening],
            len(opening) < len(prompt.messages),
        )
    elif not start:
        if len(prompt) < (length := _PREFIX_CHARACTERS if isinstance(prompt, str) else _PREFIX_TOKENS):
            return None
        start = prompt[:length]
    return Affinity(blake2b(ascii((request.tenant, start)).encode(), digest_size=16).digest(), has_history)


def conversation_of(request: Request) -> bytes | None:
    """Return the routing hash that a conversation's turns share, or None for a prompt with no session."""
    is_conversation = request.session or isinstance(request.prompts[0], Conversation)
    affinity = affinity_of(request) if is_conversation else None
    return affinity.key if affinity else None
