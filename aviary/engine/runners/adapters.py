"""Loads on-demand LoRA adapters into the native engine's slots, on every rank."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup
from aviary.modeling.lora.slots import Matrices, read_for_ranks


class FillSlot(NamedTuple):
    """Rank 0's message that tells the other ranks to load an adapter into a slot."""

    slot: int
    matrices: list[Matrices]  # Each rank's part of the adapter, from rank 1 on.


class NativeAdapters:
    """Loads adapters across ranks. Each rank has one: rank 0 calls `load_adapter`, the others `install`."""

    def __init__(self, decoder: Decoder, group: RankGroup) -> None:
        """Manage the decoder's LoRA slots. Every rank must call this, to tell the others its shards."""
        assert decoder.lora_slots
        self._decoder, self._slots, self._group = decoder, decoder.lora_slots, group
        self._shares = group.collect(self._slots.shares)

    def load_adapter(self, numbers: dict[str, int], slot: int, name: str, folder: Path) -> Callable[[], None]:
        """Read a LoRA adapter from `folder`, and return a callback that installs it in `slot` on every rank.

        The callback runs between steps, and updates `numbers`, the engine's map from adapter name to index.
        """
        own, *others = read_for_ranks(folder, self._decoder.spec, self._shares, self._decoder.kernels.dtype)
        laid_out = self._slots.lay_out(own)

        def fill() -> None:
            """Install the adapter on every rank, and make its name replace the slot's last one."""
            self._group.broadcast(FillSlot(slot, others))
            self._slots.fill(slot, laid_out)
            number = self._slots.first + slot
            for evicted in [loaded for loaded, own in numbers.items() if own == number]:
                del numbers[evicted]
            numbers[name] = number

        return fill

    def install(self, order: FillSlot) -> None:
        """Install this rank's part of an adapter that rank 0 has broadcast."""
        self._slots.fill(order.slot, self._slots.lay_out(order.matrices[self._group.place.rank - 1]))
