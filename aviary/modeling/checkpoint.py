"""Reads slices of a checkpoint's tensors."""

from pathlib import Path

import torch
from safetensors import safe_open

from aviary.errors import SetupError
from aviary.weights.snapshot import weight_names


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for name in weight_names(folder):
            with safe_open(folder / name, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), folder / name)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> torch.Tensor:
        """Return a span of each leading dimension of a tensor, whose whole shape must be `shape`."""
        if name not in self._files:
            raise SetupError(f"{self._folder}: the weights have no tensor {name}.")
        # Opened anew each time: the pages of a mapping that stayed open would count as a second copy.
        with safe_open(self._files[name], "pt") as file:
            whole = file.get_slice(name)
            if tuple(whole.get_shape()) != shape:
                raise SetupError(
                    f"{self._folder}: {name} has the shape {whole.get_shape()}, "
                    f"but config.json implies {list(shape)}."
                )
            part: torch.Tensor = whole[tuple(slice(span.start, span.stop) for span in spans) or slice(None)]
            return part
