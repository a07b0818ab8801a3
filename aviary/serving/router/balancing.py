"""Chooses a replica for a request, by load and by the prefix that it may share with others."""

import random
from collections import OrderedDict
from collections.abc import Collection, Mapping
from hashlib import blake2b
from itertools import takewhile
from typing import NamedTuple

from aviary.engine.request import Conversation, Request

_PREFIX_CHARACTERS = 256
_PREFIX_TOKENS = 64
_MOST_SESSIONS = 100_000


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


class Balancer:
    """Rendezvous hashing needs no shared state, so routers mostly agree. Each remembers its exceptions."""

    def __init__(self) -> None:
        self._moved: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, replicas: Collection[str], loads: Mapping[str, int], affinity: Affinity | None) -> str:
        least = min(loads.get(replica, 0) for replica in replicas)
        if not affinity:
            return random.choice([replica for replica in replicas if loads.get(replica, 0) == least])
        key, has_history = affinity
        ranked = sorted(replicas, key=lambda replica: blake2b(key + replica.encode()).digest())
        most = 2 * least + 16 if has_history else 1.25 * least + 1
        earlier = [replica for replica in [self._moved.pop(key, "")] if replica in replicas]
        chosen = next(replica for replica in earlier + ranked if loads.get(replica, 0) <= most)
        if chosen != ranked[0]:
            self._moved[key] = chosen
            if len(self._moved) > _MOST_SESSIONS:
                self._moved.popitem(last=False)
        return chosen
