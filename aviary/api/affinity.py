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
    """Return the key by which a request is routed, or None for a short prompt with no session.

    It hashes the session if there is one, or else a conversation's opening turns, or a prompt's start.
    An adapter on demand comes before those, since loading it again costs more than most prompts do.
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
    """Return the key of a request's conversation, or None for a plain prompt with no session."""
    is_conversation = request.session or isinstance(request.prompts[0], Conversation)
    affinity = affinity_of(request) if is_conversation else None
    return affinity.key if affinity else None
