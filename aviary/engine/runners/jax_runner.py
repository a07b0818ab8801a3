"""The decoder and its runner on JAX. Every host has the whole model's plan, and XLA deals out the work."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aviary.addresses import listening_socket, url_of
from aviary.config.schema import ModelConfig
from aviary.engine.plan import SamplingPlan, Slot
from aviary.engine.runners.decoder import DecoderRunner
from aviary.engine.runners.sampler import Sampler, mask_bytes
from aviary.kernels.batch import Batch
from aviary.kernels.interface import BatchLimits
from aviary.kernels.xla import sampler
from aviary.kernels.xla.devices import start_jax
from aviary.kernels.xla.kernels import JaxKernels
from aviary.kernels.xla.program import JaxProgram
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup
from aviary.modeling.vision.rows import ImageRows


def start_kernels(config: ModelConfig, dtype: str, group: RankGroup) -> JaxKernels:
    """Start JAX across the worker group, and return its kernels."""
    coordinator = None
    if group.place.workers > 1:
        with listening_socket(group.host, 0) as free:
            own = url_of(group.host, free.getsockname()[1]).removeprefix("http://")
        coordinator = group.broadcast(own)
    start_jax(
        "tpu" if config.scaling_config.tpu else "cpu", coordinator, group.place.workers, group.place.rank
    )
    return JaxKernels(getattr(torch, dtype))


class JaxDecoder(Decoder):
    """The native decoder, recorded as a JAX program."""

    _program: JaxProgram
    kernels: JaxKernels
    _shares_cache_parts = False

    @property
    def program(self) -> JaxProgram:
        return self._program

    def allocate(self, num_blocks: int, capacity: BatchLimits, num_states: int = 1) -> None:
        """Allocate the KV cache and record the program, with the logit softcap handed to the kernels."""
        self.kernels.softcap = self._softcap
        super().allocate(num_blocks, capacity, num_states)

    def forward(self, batch: Batch, images: ImageRows | None = None) -> torch.Tensor:
        """Run a batch, and return its logits on the host. `JaxRunner` bypasses this to avoid the copy."""
        self._program.run(batch)
        return torch.from_numpy(np.array(self._program.results))[: len(batch.output_rows)]

    def copy_blocks(self, sources: Mapping[int, int]) -> None:
        """Copy KV blocks. `sources` maps each destination block to its source."""
        self._program.copy_blocks(sources)

    def read_slot(self, number: int, is_state: bool) -> bytes:
        """Return a KV block's bytes. On JAX there are no recurrent states."""
        return self._program.read_block(number)

    def write_slot(self, number: int, is_state: bool, content: memoryview) -> None:
        """Fill a KV block from bytes that `read_slot` gave."""
        self._program.write_block(number, content)


class _JaxSampler(Sampler):
    """Samples on the JAX device. Rows that need log-probabilities are copied to the host."""

    def _rows(self, logits: Any, rows: Sequence[int]) -> torch.Tensor:
        """Copy some rows of logits to the host."""
        return torch.from_numpy(sampler.fetch_rows(logits, rows))

    def _draw(self, logits: Any, plan: SamplingPlan) -> Any:
        """Apply a plan's logit edits and sample on the device. The result stays there."""
        edits, self._count = plan.edits, len(plan.draws)
        for entries in filter(lambda each: each.parts, (edits.biases, edits.repeats, edits.penalties)):
            rows, tokens, amounts = map(np.concatenate, zip(*entries.parts, strict=True))
            logits = sampler.change(logits, rows, tokens, amounts, divides=entries is edits.repeats)
        if edits.allowed:
            logits = sampler.allow(logits, np.array(list(edits.allowed)), mask_bytes(edits, logits.shape[1]))
        return sampler.draw(logits, plan.draws)

    def _read(self, drawn: Any) -> list[int]:
        """Wait for the sampled tokens, and return them without their padding."""
        return list(np.asarray(drawn)[: self._count].tolist())


class JaxRunner(DecoderRunner):
    """The asynchronous `Runner` on JAX, whose logits stay on the device."""

    def __init__(self, decoder: JaxDecoder, group: RankGroup) -> None:
        """Switch to the JAX sampler, and on rank 0 compile it for each shape of logits."""
        super().__init__(decoder, group)
        self.is_asynchronous, self._program = True, decoder.program
        self._sampler, self._offsets = _JaxSampler(decoder.kernels), [0, 0]
        for logits in () if group.place.rank else self._program.empty_results:
            sampler.warm_up(logits)
        self._program.empty_results.clear()

    def _run(self, batch: Batch, images: ImageRows | None) -> Any:
        """Start the program on a batch, and return its logits as a JAX array."""
        self._program.run(batch)
        return self._program.results

    def _read(self, slots: list[Slot]) -> list[bytes]:
        """Return the bytes of these KV blocks. Every host must call this, and each gets the whole blocks."""
        return [self._store.read_slot(*slot) for slot in slots]
