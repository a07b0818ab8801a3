"""The kernel interface, on JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import torch

from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.interface import BatchLimits, Draw, Heads, Kernels, Weight
from aviary.kernels.quantize import quantize
from aviary.kernels.reference.sampler import draw_token
from aviary.kernels.xla.attention import stored_dim
from aviary.kernels.xla.devices import Devices
from aviary.kernels.xla.program import JaxProgram
from aviary.kernels.xla.recording import Matrix
from aviary.kernels.xla.rows import Weights

_USABLE = 0.85  # The share of a TPU's memory for weights and KV cache. Activations take the rest.
_MOST_HOST_CACHE = 1 << 30  # Unlike the other kernels' caches, all of it is touched at once.


class JaxKernels(Kernels[Matrix]):
    """Kernels that trace a forward pass into JAX. `device` is only where torch prepares weights."""

    name = "jax"

    def __init__(self, dtype: torch.dtype, devices: Devices | None = None) -> None:
        self.dtype, self.devices = dtype, devices or Devices()
        self.softcap = 0.0  # The soft cap on the logits, or 0 for none.
        self._cache_shards = self.devices.count

    def pack(
        self, weight: Weight, bias: torch.Tensor | None = None, *, gated: bool = False, bits: int = 16
    ) -> Matrix:
        """Prepare a matrix for JAX, plain or as int8. A checkpoint's own quantization is undone first."""
        plain, scales = weight if isinstance(weight, torch.Tensor) else weight.restore(), None
        if bits == 16:
            data = plain.to(self.dtype, copy=True)
        else:
            scales, codes, *_ = quantize(plain, 8)
            data = codes[:, : plain.shape[1]]
        self.weight_bytes += data.nbytes
        parts = (data, scales, None if bias is None else bias.float())
        return Matrix(
            Weights(
                *(None if part is None else part.unflatten(0, (1 + gated, -1)).contiguous() for part in parts)
            )
        )

    def pack_heads(self, weights: torch.Tensor) -> Matrix:
        """Pack [head, output, input] matrices as one matrix."""
        return self.pack(weights.flatten(0, 1))

    def block_bytes(self, heads: Heads) -> int:
        """Return the bytes in one KV block of one layer.

        If the KV heads do not divide among the devices, it also makes `cache_room` assume a replicated cache.
        """
        if heads.kv % self.devices.count:
            self._cache_shards = 1
        dim = stored_dim(heads, self.devices)
        return BLOCK_TOKENS * 2 * heads.kv * (dim + 4 if heads.int8_cache else dim * self.dtype.itemsize)

    def cache_room(self, host_budget: int) -> int:
        """Return the bytes left for the KV cache on the devices, or a capped `host_budget` on a CPU."""
        if not (memory := jax.local_devices()[0].memory_stats()):
            return min(host_budget, _MOST_HOST_CACHE)
        return int(
            (memory["bytes_limit"] * _USABLE - self.weight_bytes / self.devices.count) * self._cache_shards
        )

    def reserve(self, count: int, size: int) -> torch.Tensor:
        """Return a placeholder with no memory. The program that attends to it allocates the real cache."""
        return torch.empty((count, size), dtype=torch.int8, device="meta")

    def new_program(self, capacity: BatchLimits) -> JaxProgram:
        return JaxProgram(
            self.devices, jnp.dtype(str(self.dtype).removeprefix("torch.")), capacity, self.softcap
        )

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        """Sample from logits on the host. The JAX runner does not use this: it samples on the device."""
        return torch.tensor([draw_token(logits[draw.row], draw) for draw in draws])
