"""What the engine asks of a model, and the one decoder's answer."""

from collections.abc import Mapping
from collections.abc import Sequence as Many
from typing import Protocol

import torch

from aviary.engine.core.generation import Generation
from aviary.engine.core.scheduler import Sequence
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.kernels.interface import Draw
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup


class Runner(Protocol):
    kernels: str
    weight_bytes: int
    shares_prefixes: bool  # Whether one sequence can read another's KV blocks.

    def forward(self, work: Mapping[Generation, Chunk]) -> torch.Tensor:
        """Return the logits of the chunks' outputs, which the next call overwrites."""

    def sample(self, logits: torch.Tensor, draws: Many[Draw]) -> torch.Tensor: ...

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Give the child what the scheduler has just counted as computed for it."""

    def progress(self) -> int: ...

    def timings(self) -> dict[str, float]: ...


class DecoderRunner:
    """Rank 0 is asked. The other ranks only `follow`."""

    shares_prefixes = True

    def __init__(self, decoder: Decoder, group: RankGroup) -> None:
        self.kernels, self.weight_bytes = decoder.kernels.name, decoder.kernels.weight_bytes
        self._decoder, self._group = decoder, group
        self._copies: dict[int, int] = {}  # Made before the next step writes anything.

    def forward(self, work: Mapping[Generation, Chunk]) -> torch.Tensor:
        copies, self._copies = self._copies, {}
        return self._run(*self._group.broadcast((list(work.values()), copies)))

    def follow(self) -> None:
        while True:
            self._run(*self._group.broadcast())

    def _run(self, chunks: list[Chunk], copies: dict[int, int]) -> torch.Tensor:
        if copies:
            self._decoder.copy_blocks(copies)
        return self._decoder.forward(make_batch(chunks))

    def sample(self, logits: torch.Tensor, draws: Many[Draw]) -> torch.Tensor:
        return self._decoder.kernels.sample(logits, draws)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        index, begun = divmod(child.computed, BLOCK_TOKENS)
        if begun:
            self._copies[child.blocks[index]] = parent.blocks[index]

    def progress(self) -> int:
        return self._decoder.progress()

    def timings(self) -> dict[str, float]:
        return self._decoder.timings()
