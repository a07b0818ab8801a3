"""The states of a worker group, and the order that changes one from outside."""

from typing import Literal, NamedTuple

# "waiting" is for room in the cluster. A "parked" replica has given its room to another model.
ReplicaState = Literal["starting", "waiting", "ready", "recovering", "failed", "parked"]


class Room(NamedTuple):
    """Tells a replica to free its room for a model that has none, or to take it back."""

    keep: bool
    reason: str = "another model needed the room"
