"""Chooses a replica for a request, by load and by the prefix that it may share with others."""

import random
from collections import OrderedDict
from collections.abc import Collection, Mapping
from hashlib import blake2b

from aviary.api.affinity import Affinity

_MAX_SESSIONS = 100_000


class Balancer:
    """Balances by rendezvous hashing, on which routers agree without sharing state.

    Each router remembers the sessions that it had to move elsewhere.
    """

    def __init__(self) -> None:
        self._moved: OrderedDict[bytes, str] = OrderedDict()

    def choose(self, replicas: Collection[str], loads: Mapping[str, int], affinity: Affinity | None) -> str:
        """Return the replica that a request's `affinity` hashes to, or the next one that is not too busy.

        A request that had to move stays with its new replica. Without an affinity, return a least loaded one.
        """
        min_load = min(loads.get(replica, 0) for replica in replicas)
        if not affinity:
            return random.choice([replica for replica in replicas if loads.get(replica, 0) == min_load])
        key, has_history = affinity
        ranked = sorted(replicas, key=lambda replica: blake2b(key + replica.encode()).digest())
        max_load = 2 * min_load + 16 if has_history else 1.25 * min_load + 1
        earlier = [replica for replica in [self._moved.pop(key, "")] if replica in replicas]
        chosen = next(replica for replica in earlier + ranked if loads.get(replica, 0) <= max_load)
        if chosen != ranked[0]:
            self._moved[key] = chosen
            if len(self._moved) > _MAX_SESSIONS:
                self._moved.popitem(last=False)
        return chosen
