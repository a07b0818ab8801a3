"""Reads a PEFT LoRA adapter's matrices."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch.nn.functional import pad

from aviary.errors import SetupError
from aviary.modeling.lora.config import read_adapter_config
from aviary.modeling.shapes import ModelSpec
from aviary.modeling.tensors import OutputRows, TensorStore
from aviary.weights.snapshot import ADAPTER

_OTHER_MODALITIES = re.compile(r"\.(vision_\w+|visual|audio_\w+)\.")  # Text does not pass through them.


def padded(first: torch.Tensor, second: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Zero-pad an adapter's A and B matrices to a higher rank."""
    return pad(first, (0, 0, 0, rank - len(first))), pad(second, (0, rank - len(first)))


class Adapter:
    """A PEFT LoRA or DoRA adapter on disk, whose matrices are read by the base model's module names."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        """Index the adapter in `folder`, for the base model `spec`. No matrix is read yet."""
        self._config, self._tensors = read_adapter_config(folder), TensorStore(folder, ADAPTER)
        self._in_layer = re.compile(r"\b" + re.escape(spec.family.layer).replace(r"\{\}", r"\d+") + ".*")
        self._modules: dict[str, str] = {}  # PEFT's module names, by the part that `_without_prefix` keeps.
        self._names = [name for name in self._tensors.shapes if not _OTHER_MODALITIES.search(name)]
        for name in self._names:
            if name.endswith(".lora_A.weight"):
                module = name.removesuffix(".lora_A.weight")
                self._modules[self._without_prefix(module)] = module
        self.has_magnitudes = any(name.endswith(".lora_magnitude_vector") for name in self._names)

    def refuse_unread(self, is_ours: Callable[[str], bool]) -> None:
        """Raise SetupError if a LoRA tensor matched no layer of the model, and so was never loaded.

        `is_ours` says, by name, which tensors this rank had to load.
        """
        for name in self._names:
            if name not in self._tensors.used and is_ours(self._without_prefix(name)):
                raise SetupError(
                    f"{self._tensors.folder}: {name} is not the LoRA matrix of one of this model's "
                    "attention or MLP projections. Check that it is this model's adapter, "
                    "or merge it and serve the result."
                )

    def table(self, names: Sequence[str], shape: tuple[int, int], tokens: range) -> torch.Tensor | None:
        """Return the vocabulary rows `tokens` of an embedding or LM head that the adapter saved in full.

        `names` are the module's possible names. Return None if the adapter has none of them.
        """
        ends = tuple(f".{name}.weight" for name in names)
        found = next((name for name in self._names if name.endswith(ends)), None)
        return self._tensors.read(found, shape, tokens) if found else None

    def gains(self, parts: Sequence[OutputRows], weights: torch.Tensor) -> torch.Tensor:
        """Return DoRA's factor for each output row: its learned magnitude over the adapted row's norm.

        `weights` are the base model's rows for `parts`. A part with no magnitudes gets ones.
        """
        first, second = self.read(parts, weights.shape[1], range(weights.shape[1]))
        lengths = (
            (weights.float().cpu() + second @ first).norm(dim=1).split([len(part.rows) for part in parts])
        )
        gains = []
        for part, own in zip(parts, lengths, strict=True):
            name = f"{self._modules.get(self._without_prefix(part.module))}.lora_magnitude_vector"
            has_own = name in self._tensors
            gains.append(
                self._tensors.read(name, (part.outputs,))[part.rows] / own
                if has_own
                else torch.ones_like(own)
            )
        return torch.cat(gains)

    def read(
        self, parts: Sequence[OutputRows], inputs: int, held: range
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the LoRA A and B matrices for the fused projections `parts`, for the input columns `held`.

        The parts' A are stacked, and B is block-diagonal and already scaled by alpha. The rank is 0 if the
        adapter touches none of them.
        """
        firsts, seconds = [], []
        for part in parts:
            first, second = torch.empty(0, len(held)), torch.empty(len(part.rows), 0)
            if module := self._modules.get(self._without_prefix(part.module)):
                rank = self._tensors.shapes.get(f"{module}.lora_A.weight", (0,))[0]
                first = self._tensors.read(f"{module}.lora_A.weight", (rank, inputs), range(rank), held)
                second = self._tensors.read(f"{module}.lora_B.weight", (part.outputs, rank))[part.rows]
                second = second.float() * self._config.scale(module.removeprefix("base_model.model."), rank)
            firsts.append(first.float())
            seconds.append(second)
        return torch.cat(firsts), torch.block_diag(*seconds)

    def _without_prefix(self, module: str) -> str:
        """Strip a module name's prefix, which differs between the adapter and the base model."""
        found = self._in_layer.search(module)
        return found[0] if found else re.sub(r"^.*\bmodel\.|^.*language_model\.", "", module)
