"""Reads slices of a checkpoint's tensors."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from aviary.errors import SetupError
from aviary.weights.snapshot import MODEL, Layout, weight_names


class OutputRows(NamedTuple):
    """Some of one projection's outputs."""

    module: str
    outputs: int  # In all.
    rows: torch.Tensor

    @property
    def span(self) -> range:
        return range(int(self.rows.min()), int(self.rows.max()) + 1)

    def pick(self, matrix: torch.Tensor, first: int) -> torch.Tensor:
        """Take our rows from a matrix that begins at the row `first`."""
        rows = self.rows - first
        is_whole = torch.equal(rows, torch.arange(len(matrix)))
        return matrix if is_whole else matrix[rows.to(matrix.device)]


@contextmanager
def _open(path: Path) -> Iterator[dict[str, Any]]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            yield {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError):
        raise SetupError(
            f"{path} holds more than tensors, or is damaged. Convert it to safetensors."
        ) from None
    yield tensors


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape if isinstance(tensor, torch.Tensor) else tensor.get_shape())


class TensorStore:
    def __init__(self, folder: Path, layout: Layout = MODEL) -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self.used: set[str] = set()
        for name in weight_names(folder, layout):
            with _open(folder / name) as tensors:
                self.shapes |= {key: _shape(tensor) for key, tensor in tensors.items()}
                self._files |= dict.fromkeys(tensors, folder / name)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> torch.Tensor:
        """Return a span of each leading dimension of a tensor, whose whole shape must be `shape`."""
        if name not in self._files:
            raise SetupError(f"{self.folder}: the weights have no tensor {name}.")
        if self.shapes[name] != shape:
            raise SetupError(
                f"{self.folder}: {name} has the shape {list(self.shapes[name])}, "
                f"but the model's config.json implies {list(shape)}."
            )
        self.used.add(name)
        slices = tuple(slice(span.start, span.stop) for span in spans) or slice(None)
        # Opened anew each time: the pages of a mapping that stayed open would count as a second copy.
        part: torch.Tensor
        if (path := self._files[name]).suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                part = file.get_slice(name)[slices]
        else:
            with _open(path) as tensors:
                part = tensors[name][slices].detach()
        return part
