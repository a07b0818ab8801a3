"""What a replica reports of itself."""

from typing import NamedTuple

from aviary.engine.interface import Load
from aviary.workers.channel import Address
from aviary.workers.messages import WorkerInfo
from aviary.workers.state import ReplicaState


class ReplicaReport(NamedTuple):
    id: str
    app: str
    actor_name: str
    pid: int
    node: str
    state: ReplicaState
    detail: str
    workers: tuple[WorkerInfo, ...]
    load: Load
    requests: int
    restarts: int
    address: Address | None = None  # Where routers send it requests.
    is_draining: bool = False
    prefill_workers: tuple[WorkerInfo, ...] = ()
