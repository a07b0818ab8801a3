"""One rank's links to the others, over torch.distributed."""

import pickle
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aviary.errors import SetupError
from aviary.modeling import shared_memory
from aviary.modeling.sharding import Place

# An idle rank waits in a collective. The group's owner notices dead and frozen ranks long before this.
_NO_TIMEOUT = timedelta(days=3650)
_FIRST_FRAME_BYTES = 4096
_FIRST_COLLECTIVE_S = 120
_SINGLE_RANK = Place()
_NCCL_ADVICE = (
    "Between machines, check NCCL_SOCKET_IFNAME and the firewall. Within one, check that /dev/shm has a "
    "gigabyte, and try NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO logs more."
)


class RankGroup:
    """The collectives between a replica's ranks. With the default place it is one rank, with no store."""

    def __init__(
        self, place: Place = _SINGLE_RANK, store: Any = None, device: str = "cpu", host: str = "127.0.0.1"
    ) -> None:
        """Join the process group through a torch.distributed `store`, and make each pipeline stage's group.

        With no store, nothing is joined. On a GPU, a trial all-reduce is run. `host` is this rank's address.
        """
        self.place, self.host = place, host
        self._device = device
        self._shared_memory: shared_memory.SharedMemoryGroup | None = None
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
        if device != "cpu":
            self.try_collective()
        elif place.width > 1:
            self._shared_memory = shared_memory.join(place.column, place.width, self._gather_objects)

    @property
    def shares_memory(self) -> bool:
        """Whether this pipeline stage's ranks exchange rows through shared memory."""
        return self._shared_memory is not None

    def _gather_objects(self, value: Any) -> list[Any]:
        """Return the `value` of each rank of this pipeline stage."""
        values = [None] * self.place.width
        dist.all_gather_object(values, value, self._stage)
        return values

    def try_collective(self, timeout_s: float = _FIRST_COLLECTIVE_S) -> None:
        """Run a trial all-reduce, and raise SetupError if it fails or times out.

        NCCL connects at its first call, and where the network is set up wrongly that never returns.
        """

        def add_up() -> None:
            """All-reduce a one from each rank, and resolve `total` with the sum or the error."""
            try:
                dist.all_reduce(ones := torch.ones(1, device=self._device))
                total.set_result(int(ones))
            except Exception as error:
                total.set_exception(error)

        total = Future[int]()
        threading.Thread(target=add_up, daemon=True).start()
        try:
            problem = "" if total.result(timeout_s) == self.place.workers else "gave a wrong sum"
        except TimeoutError:
            problem = f"did not end within {timeout_s:g} s"
        except RuntimeError as error:
            problem = f"failed: {str(error).strip().splitlines()[-1]}"
        if problem:
            raise SetupError(f"The workers' first collective {problem}. {_NCCL_ADVICE}")

    def broadcast(self, value: Any = None) -> Any:
        """Send rank 0's `value` to all ranks, pickled, and return it on each."""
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
        """Return the least `value` over all ranks."""
        tensor = torch.tensor([value])
        if self.place.workers > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def collect(self, value: Any) -> list[Any]:
        """Gather each rank's `value`. Return the list on rank 0, and an empty list on the others."""
        if self.place.workers == 1:
            return [value]
        values = [None] * self.place.workers if self.place.rank == 0 else None
        dist.gather_object(value, values)
        return values or []

    def gather(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        """All-gather `rows` within this pipeline stage, and return each rank's. All must have one shape.

        The results are for reading only, and last until the next collective.
        """
        if self._shared_memory and rows.nbytes <= shared_memory.SLOT_BYTES:
            return self._shared_memory.gather(rows)
        rows = rows.contiguous()
        parts = [torch.empty_like(rows) for _ in range(self.place.width)]
        dist.all_gather(parts, rows, self._stage)
        return parts

    def total(self, rows: torch.Tensor) -> None:
        """All-reduce `rows` in place, summing over the ranks of this pipeline stage."""
        if self._device != "cpu":
            dist.all_reduce(rows, group=self._stage)
            return
        # Gloo's all-reduce adds in an order that depends on a row's place in the batch.
        first, second, *others = self.gather(rows)
        torch.add(first, second, out=rows)
        for other in others:
            rows += other

    def send_to_next_stage(self, rows: torch.Tensor) -> None:
        """Send rows to the next pipeline stage. The last stage sends to the first."""
        dist.send(rows.contiguous(), (self.place.rank + self.place.width) % self.place.workers)

    def receive(self, rows: torch.Tensor) -> None:
        """Fill `rows` from the previous pipeline stage."""
        received = torch.empty_like(rows, memory_format=torch.contiguous_format)
        dist.recv(received, (self.place.rank - self.place.width) % self.place.workers)
        rows.copy_(received)
