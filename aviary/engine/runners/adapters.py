"""Loads adapters on demand into the native engine's slots, on every rank."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup
from aviary.modeling.lora.slots import Matrices, read_for_ranks


class FillSlot(NamedTuple):
    """Rank 0's order to the other ranks."""

    slot: int
    matrices: list[Matrices]  # From rank 1 on.


class NativeAdapters:
    """All ranks make it together. Rank 0 is asked to `load_adapter`, and the others `obey`."""

    def __init__(self, decoder: Decoder, group: RankGroup) -> None:
        assert decoder.lora_slots
        self._decoder, self._slots, self._group = decoder, decoder.lora_slots, group
        self._shares = group.collect(self._slots.shares)

    def load_adapter(self, numbers: dict[str, int], slot: int, name: str, folder: Path) -> Callable[[], None]:
        """An `AdapterLoader`, once it is given the engine's `numbers` of its adapters."""
        own, *others = read_for_ranks(folder, self._decoder.spec, self._shares, self._decoder.kernels.dtype)
        laid_out = self._slots.lay_out(own)

        def fill() -> None:
            self._group.broadcast(FillSlot(slot, others))
            self._slots.fill(slot, laid_out)
            number = self._slots.first + slot
            for evicted in [each for each, own in numbers.items() if own == number]:
                del numbers[evicted]
            numbers[name] = number

        return fill

    def obey(self, order: FillSlot) -> None:
        self._slots.fill(order.slot, self._slots.lay_out(order.matrices[self._group.place.rank - 1]))
