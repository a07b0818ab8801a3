"""The states of a worker group, and the order that changes one from outside."""

from typing import Literal, NamedTuple

# A "waiting" replica waits for the cluster's resources. A "parked" one has given them to another model.
ReplicaState = Literal["starting", "waiting", "ready", "recovering", "failed", "parked"]


class Room(NamedTuple):
    """Tells a replica to free its resources for another model, or with `keep` to take them back."""

    keep: bool
    reason: str = "another model needed the room"
