"""Reads a PEFT LoRA adapter's matrices."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch

from aviary.errors import SetupError
from aviary.modeling.lora.config import read_adapter_config
from aviary.modeling.spec import ModelSpec
from aviary.modeling.tensors import OutputRows, TensorStore
from aviary.weights.snapshot import ADAPTER


class Adapter:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._config, self._tensors = read_adapter_config(folder), TensorStore(folder, ADAPTER)
        family = spec.family
        targets = {
            family.layer.format(index) + module
            for index, layer in enumerate(spec.layers)
            for module in (
                *family.qkv,
                family.attention_out,
                *(() if layer.experts else (*family.up, family.down)),
            )
        }
        self._in_layer = re.compile(r"\b" + re.escape(family.layer).replace(r"\{\}", r"\d+") + ".*")
        self._modules: dict[str, str] = {}  # PEFT's names, by their ends.
        for name in self._tensors.shapes:
            if "vision_tower" in name:  # Text does not pass through it.
                continue
            module = name.removesuffix(".lora_A.weight").removesuffix(".lora_B.weight")
            if self._end_of(module) not in targets:
                raise SetupError(
                    f"{folder}: {name} is not the LoRA matrix of one of this model's attention or MLP "
                    "projections. Check that it is this model's adapter, or merge it and serve the result."
                )
            self._modules[self._end_of(module)] = module

    def read(
        self, parts: Sequence[OutputRows], inputs: int, held: range
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the two matrices whose product adapts the parts, fused. Their rank may be 0."""
        firsts, seconds = [], []
        for part in parts:
            first, second = torch.empty(0, len(held)), torch.empty(len(part.rows), 0)
            if module := self._modules.get(self._end_of(part.module)):
                rank = self._tensors.shapes.get(f"{module}.lora_A.weight", (0,))[0]
                first = self._tensors.read(f"{module}.lora_A.weight", (rank, inputs), range(rank), held)
                second = self._tensors.read(f"{module}.lora_B.weight", (part.outputs, rank))[part.rows]
                second = second.float() * self._config.scale(module.removeprefix("base_model.model."), rank)
            firsts.append(first.float())
            seconds.append(second)
        return torch.cat(firsts), torch.block_diag(*seconds)

    def _end_of(self, module: str) -> str:
        found = self._in_layer.search(module)
        return found[0] if found else module
