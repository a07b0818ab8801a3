"""How a group's ranks are laid over its GPUs. Pure."""

from collections.abc import Sequence
from typing import NamedTuple


class Seat(NamedTuple):
    """The node and the GPU that one rank is given."""

    node: str
    gpu: str  # As CUDA_VISIBLE_DEVICES names it. Empty for none.


def order_seats(seats: Sequence[Seat]) -> list[int]:
    """Return the indices of `seats`, the workers' (node, GPU) pairs, in rank order: by node, then by GPU.

    Neighbouring ranks talk most, so they share a node. Without GPUs, the order is unchanged.
    """
    if not all(seat.gpu for seat in seats):
        return list(range(len(seats)))  # Each seat has the memory of its own rank's shard.
    nodes = [seat.node for seat in seats]
    return sorted(
        range(len(seats)), key=lambda at: (nodes.index(nodes[at]), len(seats[at].gpu), seats[at].gpu)
    )


def gpu_variables(own: Seat, seats: Sequence[Seat]) -> dict[str, str]:
    """Return a rank's CUDA_VISIBLE_DEVICES: its own GPU first, then the group's others on its node.

    NCCL copies directly only between GPUs that a rank can see. A rank with no GPU gets {}.
    """
    others = [seat.gpu for seat in seats if seat.node == own.node and seat.gpu != own.gpu]
    return {"CUDA_VISIBLE_DEVICES": ",".join([own.gpu, *others])} if own.gpu else {}
