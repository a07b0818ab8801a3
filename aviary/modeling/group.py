"""One rank's links to the others, over torch.distributed."""

import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aviary.modeling.sharding import Place

# An idle rank waits in a collective. The group's owner notices dead and frozen ranks long before this.
_NO_TIMEOUT = timedelta(days=3650)
_FIRST_FRAME_BYTES = 4096


class RankGroup:
    """With the default place it is a group of one, and needs no store."""

    def __init__(self, place: Place = Place(), store: Any = None, device: str = "cpu") -> None:  # noqa: B008
        self.place = place
        self._device = device
        if store is None:
            return
        backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend, store=store, rank=place.rank, world_size=place.workers, timeout=_NO_TIMEOUT
        )
        stages = [
            dist.new_group(range(first, first + place.width), timeout=_NO_TIMEOUT)
            for first in range(0, place.workers, place.width)
        ]
        self._stage = stages[place.stage]

    def broadcast(self, value: Any = None) -> Any:
        """Return rank 0's value on every rank. A step's plan usually fits the first frame."""
        if self.place.workers == 1:
            return value
        payload = pickle.dumps(value) if self.place.rank == 0 else b""
        message = bytearray((len(payload).to_bytes(8, "little") + payload).ljust(_FIRST_FRAME_BYTES))
        dist.broadcast(torch.frombuffer(message, dtype=torch.uint8, count=_FIRST_FRAME_BYTES), 0)
        size = 8 + int.from_bytes(message[:8], "little")
        if size > _FIRST_FRAME_BYTES:
            message = message.ljust(size)
            dist.broadcast(torch.frombuffer(message, dtype=torch.uint8, offset=_FIRST_FRAME_BYTES), 0)
        return pickle.loads(message[8:size])

    def minimum(self, value: int) -> int:
        tensor = torch.tensor([value])
        if self.place.workers > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def gather(self, rows: torch.Tensor) -> list[torch.Tensor]:
        """Return the rows of every rank in this stage. All must have the same shape."""
        rows = rows.contiguous()
        parts = [torch.empty_like(rows) for _ in range(self.place.width)]
        dist.all_gather(parts, rows, self._stage)
        return parts

    def total(self, rows: torch.Tensor) -> None:
        """Add the rows of the other ranks in this stage."""
        if self._device != "cpu":
            dist.all_reduce(rows, group=self._stage)
            return
        # Gloo's all-reduce adds in an order that depends on a row's place in the batch.
        first, *others = self.gather(rows)
        for other in others:
            first += other
        rows.copy_(first)

    def send_on(self, rows: torch.Tensor) -> None:
        """Send to the next stage; the last sends to the first."""
        dist.send(rows.contiguous(), (self.place.rank + self.place.width) % self.place.workers)

    def receive(self, rows: torch.Tensor) -> None:
        received = torch.empty_like(rows, memory_format=torch.contiguous_format)
        dist.recv(received, (self.place.rank - self.place.width) % self.place.workers)
        rows.copy_(received)
