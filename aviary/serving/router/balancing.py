"""Chooses a replica for a request, by load and by the prefix that it may share with others."""

import random
from collections.abc import Collection, Mapping
from hashlib import blake2b
from typing import Any

from ray.serve.request_router import RequestRouter

from aviary.engine.request import Conversation, Request

_PREFIX_CHARACTERS = 256
_PREFIX_TOKENS = 64
_TOLERATED_EXCESS = 1.25  # A replica that has a prefix may be this much busier than the idlest, plus one.


def prefix_key(request: Request) -> bytes | None:
    """Name the start of the prompt. One too short to be worth finding again has no name."""
    prompt = request.prompts[0]
    if isinstance(prompt, Conversation):
        prompt = "".join(message["content"][:_PREFIX_CHARACTERS] for message in prompt.messages[:8])
    length = _PREFIX_CHARACTERS if isinstance(prompt, str) else _PREFIX_TOKENS
    return ascii((request.tenant, prompt[:length])).encode() if len(prompt) >= length else None


def choose_replica(replicas: Collection[str], loads: Mapping[str, int], prefix: bytes | None) -> str:
    """Rendezvous hashing needs no shared state, so all routers send a prefix to the same replica."""
    least = min(loads.get(replica, 0) for replica in replicas)
    most = least * _TOLERATED_EXCESS + 1 if prefix else least
    eligible = [replica for replica in replicas if loads.get(replica, 0) <= most]
    if prefix is None:
        return random.choice(eligible)
    return max(eligible, key=lambda replica: blake2b(prefix + replica.encode()).digest())


class TicketRouter(RequestRouter):
    """Makes Serve honour the choice on a ticket."""

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        wanted = pending_request.args[0].replica
        return [
            [one for one in candidate_replicas if one.replica_id.unique_id == wanted] or candidate_replicas
        ]
