"""The Ray cluster of a batch job or a sharded `LLM`: the one named, or a private one."""

import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING

from aviary.cluster.connection import PrivateCluster, join_cluster
from aviary.errors import SetupError

if TYPE_CHECKING:
    from aviary.cluster.capacity import Capacity


class JobCluster:
    """Joins the cluster at `address`, or prepares a private one. Make it before Ray is imported.

    A private cluster starts only at `start`. Its cleanup ends all of this process's children.
    """

    def __init__(self, address: str | None, cleanup: ExitStack) -> None:
        """Join the Ray cluster at `address`, or with None prepare a new local one, which `start` starts.

        Closing `cleanup` disconnects, or shuts that local cluster down.
        """
        self._cleanup, self._on_sigterm = cleanup, signal.getsignal(signal.SIGTERM)
        self._private = None if address else PrivateCluster()
        if self._private:
            cleanup.callback(self._private.close)
        elif not join_cluster(address)[0]:
            raise SetupError("No Ray cluster is running on this machine. Give no address for a private one.")
        import ray

        from aviary.cluster.nodes import connected_cluster, this_machine

        if not self._private:
            cleanup.callback(ray.shutdown)  # Our actors and placement groups go with the connection.
        self.capacity: Capacity = this_machine() if self._private else connected_cluster()

    def free_nodes(self) -> list[dict[str, float]]:
        """Return each node's unreserved resources, including nodes that the autoscaler may add.

        For a private cluster, that is this machine's whole capacity.
        """
        from aviary.cluster.ray_private import free_resources

        return self.capacity.nodes if self._private else [*free_resources().values(), *self.capacity.addable]

    def start(self) -> None:
        """Start the job's own local Ray, if it joined no cluster, and undo Ray's SIGTERM handler."""
        if self._private:
            self._cleanup.enter_context(self._private.running(None, self.capacity.nodes[0]))
        signal.signal(signal.SIGTERM, self._on_sigterm)  # Ray has put in its own, which prints a C++ stack.
