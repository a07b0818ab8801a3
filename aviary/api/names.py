"""Aliases: a stable name for one model, or for a split over several."""

import math
from collections.abc import Mapping
from hashlib import blake2b

from aviary.service.backend import Backend


def list_aliases(backend: Backend) -> dict[str, dict[str, float]]:
    """Return each alias with those of its models that are being served."""
    configs = [card.config for card in backend.models().values() if not card.parent]
    return backend.directory.serving_aliases(configs)


def choose(shares: Mapping[str, float], conversation: bytes) -> str:
    """Weighted rendezvous hashing: routers agree, and a change of shares moves the fewest conversations."""

    def score(model: str) -> float:
        draw = int.from_bytes(blake2b(conversation + model.encode(), digest_size=6).digest())
        return shares[model] / -math.log((draw + 0.5) / 2**48)

    return max(shares, key=score)
