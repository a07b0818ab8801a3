"""JAX's devices, as one mesh over all of a worker group's hosts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from aviary.errors import SetupError
from aviary.kernels.xla.compilation_cache import set_compilation_cache
from aviary.machine import cache_folder

AXIS = "model"


def start_jax(platform: str, coordinator: str | None = None, hosts: int = 1, host: int = 0) -> None:
    """Initialize JAX on a platform, and join the other hosts if there is a coordinator.

    Naming the platform and the peers keeps JAX from asking a cloud's metadata service for them.
    """
    settings: Any = jax.config
    settings.update("jax_platforms", platform)
    if not settings.jax_compilation_cache_dir:
        set_compilation_cache(cache_folder() / "jax-v2")
    try:
        if coordinator:
            jax.distributed.initialize(
                coordinator,
                hosts,
                host,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator,
            )
        jax.devices()
    except RuntimeError as error:
        raise SetupError(f"JAX cannot use the {platform.upper()}: {str(error).splitlines()[0]}") from None


class Devices:
    def __init__(self, mesh: Any = None, platform: str = "") -> None:
        """Use `mesh` and `platform`, or by default all of JAX's devices and its default backend."""
        self.mesh = mesh or Mesh(np.array(jax.devices()), (AXIS,))
        self.platform, self.count = platform or jax.default_backend(), self.mesh.size
        self.everywhere = self.sharding(None)

    def sharding(self, axis: int | None, shape: tuple[int, ...] = ()) -> NamedSharding:
        """Return a sharding along `axis` if it divides evenly, and otherwise replication."""
        spec = [] if axis is None or shape[axis] % self.count else [*[None] * axis, AXIS]
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def place(self, tensor: torch.Tensor, axis: int | None = None) -> Any:
        """Copy a torch tensor onto the mesh, sharded along `axis` if possible."""
        is_bfloat16 = tensor.dtype == torch.bfloat16  # Which numpy lacks.
        values = tensor.view(torch.int16).numpy().view(jnp.bfloat16) if is_bfloat16 else tensor.numpy()
        return jax.make_array_from_callback(
            values.shape, self.sharding(axis, values.shape), lambda part: values[part]
        )

    def zeros(self, shape: tuple[int, ...], dtype: Any, axis: int | None) -> Any:
        """Allocate zeros on the mesh, sharded along `axis` if possible."""
        return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=self.sharding(axis, shape))()
