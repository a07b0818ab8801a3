"""A recorded pass, compiled for a few sizes of batch before any request comes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from aviary.kernels.batch import Batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.xla.attention import Cache
from aviary.kernels.xla.devices import Devices
from aviary.kernels.xla.inputs import Inputs, empty_inputs, fill, padded_sizes
from aviary.kernels.xla.recording import Pass, Recording

Kept = tuple[list[Array], Array]  # The output rows of the kept buffers, and their adapters.


class JaxProgram(Recording):
    """A recorded forward pass, compiled ahead of time for a few batch sizes.

    The layers and the head are compiled apart, or each pair of sizes would need a program.
    """

    def __init__(self, devices: Devices, dtype: Any, capacity: BatchLimits, softcap: float) -> None:
        super().__init__(devices, dtype)
        self._capacity, self._softcap, self._runs = capacity, softcap, 0
        growth = 2 if devices.platform == "tpu" else 8  # Elsewhere, compiling costs more than padding.
        self.row_sizes, self.output_sizes = (
            padded_sizes(capacity.rows, growth),
            padded_sizes(capacity.outputs, 2 * growth),
        )
        # The last pass's logits, with padding below, on this host's first device.
        self.results: Array | None = None

    def empty_inputs(self, rows: int) -> Inputs:
        """Return a forward pass's input arrays for `rows` tokens, filled with padding."""
        return empty_inputs(rows, self.output_sizes[-1], self.cache_groups, self._capacity)

    def layers(self) -> Any:
        """Return the jitted decoder layers, which give the new KV caches and the LM head's input."""

        def run(constants: list[Any], caches: list[Cache], inputs: Inputs) -> tuple[list[Cache], Kept]:
            """Run the decoder layers. Return the KV caches, and the LM head's hidden states and LoRA ids."""
            step = Pass(constants, list(caches), inputs)
            for operation in self.for_all:
                operation(step)
            return step.caches, (
                [step[each][inputs.output_rows] for each in self.kept],
                inputs.adapters[inputs.output_rows],
            )

        return jax.jit(
            run, donate_argnums=1, out_shardings=(self._cache_shardings(), self.devices.everywhere)
        )

    def head(self, rows: int) -> Any:
        """Return the jitted function that computes logits for `rows` output rows."""

        def run(constants: list[Any], kept: Kept) -> Array:
            """Trace the final norm and LM head on the output rows, and return the logits."""
            inputs = Inputs(*[None] * len(Inputs._fields))._replace(adapters=kept[1][:rows])
            step = Pass(
                constants,
                [],
                inputs,
                {name: values[:rows] for name, values in zip(self.kept, kept[0], strict=True)},
            )
            for operation in self.for_outputs:
                operation(step)
            return (
                self._softcap * jnp.tanh(step[self.logits] / self._softcap)
                if self._softcap
                else step[self.logits]
            )

        return jax.jit(run, out_shardings=self.devices.everywhere)

    def compile(self) -> None:
        """Compile the layers and the head for each padded size, and the copies of KV blocks."""
        self._layers = [
            self.layers().lower(self.constants, self.caches, self.empty_inputs(size)).compile()
            for size in self.row_sizes
        ]
        self.caches, kept = self._layers[0](self.constants, self.caches, self.empty_inputs(self.row_sizes[0]))
        self._heads = [self.head(size).lower(self.constants, kept).compile() for size in self.output_sizes]
        self.empty_results = [head(self.constants, kept).addressable_data(0) for head in self._heads]
        block = np.int32(0)
        take = jax.jit(
            lambda caches, at: [part[at] for part in jax.tree.leaves(caches)],
            out_shardings=self.devices.everywhere,
        )
        self._take: Callable[..., list[Array]] = take.lower(self.caches, block).compile()
        put = jax.jit(_put_block, donate_argnums=0, out_shardings=self._cache_shardings())
        self._put = put.lower(self.caches, block, self._take(self.caches, block)).compile()

    def run(self, batch: Batch) -> None:
        """Run a batch at its padded size, and leave its logits on the device in `results`."""
        index = bisect_left(self.row_sizes, len(batch.tokens))
        self.caches, kept = self._layers[index](
            self.constants, self.caches, fill(self.empty_inputs(self.row_sizes[index]), batch)
        )
        if outputs := len(batch.output_rows):
            self.results = self._heads[bisect_left(self.output_sizes, outputs)](
                self.constants, kept
            ).addressable_data(0)
        self._runs += 1

    def progress(self) -> int:
        """Count the forward passes launched so far."""
        return self._runs

    def copy_blocks(self, sources: Mapping[int, int]) -> None:
        """Copy KV blocks, given each destination's source. All are read first, as the two may overlap."""
        for target, parts in [
            (target, self._take(self.caches, np.int32(of))) for target, of in sources.items()
        ]:
            self.caches = self._put(self.caches, np.int32(target), parts)

    def read_block(self, block: int) -> bytes:
        """Return one KV block of all layers, as bytes."""
        return b"".join(
            np.asarray(part.addressable_data(0)).tobytes()
            for part in self._take(self.caches, np.int32(block))
        )

    def write_block(self, block: int, content: memoryview) -> None:
        """Overwrite one KV block of all layers with what `read_block` returned."""
        parts, start = [], 0
        for whole in jax.tree.leaves(self.caches):
            parts.append(
                np.frombuffer(content, whole.dtype, math.prod(whole.shape[1:]), start).reshape(
                    whole.shape[1:]
                )
            )
            start += parts[-1].nbytes
        self.caches = self._put(self.caches, np.int32(block), parts)

    def _cache_shardings(self) -> Any:
        return jax.tree.map(lambda part: part.sharding, self.caches)


def _put_block(caches: list[Cache], block: Array, parts: list[Array]) -> Any:
    """Return the caches with one block of each array replaced by `parts`."""
    wholes, structure = jax.tree.flatten(caches)
    return jax.tree.unflatten(
        structure, [whole.at[block].set(part) for whole, part in zip(wholes, parts, strict=True)]
    )
