"""Resolves aliases. An alias is a stable name for one model, or a weighted split over several."""

import math
from collections.abc import Mapping
from hashlib import blake2b

from aviary.service.backend import Backend


def list_aliases(backend: Backend) -> dict[str, dict[str, float]]:
    """Return {alias: {model id: traffic share}}, leaving out the models that are not being served."""
    configs = [card.config for card in backend.models().values() if not card.parent]
    return backend.directory.serving_aliases(configs)


def choose(shares: Mapping[str, float], conversation: bytes) -> str:
    """Pick one of an alias's models by weight. The same conversation key always gets the same model."""
    return rank(shares, conversation)[0]


def rank(shares: Mapping[str, float], conversation: bytes) -> list[str]:
    """Order an alias's models for a conversation, by weighted rendezvous hashing.

    Routers agree on it, and a change of shares moves the fewest conversations.
    """

    def score(model: str) -> float:
        """Return the model's hash for this conversation, weighted by its share. The highest wins."""
        draw = int.from_bytes(blake2b(conversation + model.encode(), digest_size=6).digest())
        return shares[model] / -math.log((draw + 0.5) / 2**48)

    return sorted(shares, key=score, reverse=True)
