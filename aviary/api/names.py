"""Aliases: a stable name for one model, or for a split over several."""

import math
from collections.abc import Mapping
from hashlib import blake2b

from aviary.service.backend import Backend


def list_aliases(backend: Backend) -> dict[str, dict[str, float]]:
    """Each with those of its models that are there. A model's own id wins over an alias."""
    cards = backend.models()
    aliases = backend.directory.aliases_of(card.config for card in cards.values() if not card.parent)
    present = {
        name: {model: share for model, share in own.items() if model in cards}
        for name, own in aliases.items()
    }
    return {name: shares for name, shares in present.items() if shares and name not in cards}


def choose(shares: Mapping[str, float], conversation: bytes) -> str:
    """Weighted rendezvous hashing: routers agree, and a change of shares moves the fewest conversations."""

    def score(model: str) -> float:
        draw = int.from_bytes(blake2b(conversation + model.encode(), digest_size=6).digest())
        return shares[model] / -math.log((draw + 0.5) / 2**48)

    return max(shares, key=score)
