"""Reads slices of a checkpoint's tensors."""

import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from aviary.errors import SetupError
from aviary.weights.snapshot import MODEL, Layout, weight_names


class OutputRows(NamedTuple):
    """A selection of one projection's output rows, and how the checkpoint stores that projection."""

    module: str
    outputs: int  # The projection's total number of rows.
    rows: torch.Tensor
    expert: int | None = None  # The expert's index, if the module stacks all experts in one tensor.
    transposed: bool = False  # It is stored as [inputs, outputs].

    def name(self, field: str = "weight") -> str:
        """Return the checkpoint's name for this linear layer's `field` tensor, such as "weight" or "bias"."""
        if self.expert is None:
            return f"{self.module}.{field}"
        return self.module + {"weight": "", "weight_scale_inv": "_scale_inv"}.get(field, f"_{field}")

    @property
    def span(self) -> range:
        """The smallest contiguous range that covers the selected weight rows."""
        return range(int(self.rows.min()), int(self.rows.max()) + 1)

    def pick(self, matrix: torch.Tensor, first: int) -> torch.Tensor:
        """Take the selected rows from a slice of the matrix that begins at the row `first`."""
        rows = self.rows - first
        is_whole = torch.equal(rows, torch.arange(len(matrix)))
        return matrix if is_whole else matrix[rows.to(matrix.device)]


_REOPEN_AFTER_BYTES = 1 << 26
# Some tools store a stack of experts as a module with fields, and transformers as bare parameters.
_COMMON_ALIASES = {
    r"(\.experts\.(gate_up|up|down)_proj)\.weight$": r"\1",
    r"(\.experts\.(gate_up|up|down)_proj)\.weight_scale_inv$": r"\1_scale_inv",
    r"(\.experts\.(gate_up|up|down)_proj)\.": r"\1_",
    r"^model\.language_model\.visual\.": "model.visual.",  # As some fine-tunes of Qwen3.5 have it.
}


@contextmanager
def _open(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a weight file's tensors by name, without reading their contents."""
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
    """Return the shape of a tensor, or of a safetensors slice."""
    return tuple(tensor.shape if isinstance(tensor, torch.Tensor) else tensor.get_shape())


class TensorStore:
    """Reads a checkpoint's tensors by name, and notes in `used` which have been read."""

    def __init__(self, folder: Path, layout: Layout = MODEL, aliases: Mapping[str, str] = {}) -> None:
        """Index the weight files' tensors and shapes, under names rewritten by the regexes in `aliases`.

        No tensor's contents are read yet.
        """
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self.used: set[str] = set()
        self._last: tuple[Path, Any] | None = None
        self._bytes_read = 0
        self._stored_names: dict[str, str] = {}
        renames = [(re.compile(old), new) for old, new in {**aliases, **_COMMON_ALIASES}.items()]
        for name in weight_names(folder, layout):
            with _open(folder / name) as tensors:
                for stored, tensor in tensors.items():
                    key = stored
                    for pattern, replacement in renames:
                        key = pattern.sub(replacement, key)
                    if key in self.shapes and self.stored_name(key) != stored:
                        raise SetupError(f"{folder}: {stored} and {self.stored_name(key)} are one tensor.")
                    self.shapes[key], self._files[key] = _shape(tensor), folder / name
                    if key != stored:
                        self._stored_names[key] = stored

    def stored_name(self, name: str) -> str:
        """Return the name that a tensor has in the files, before any alias was applied."""
        return self._stored_names.get(name, name)

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str, shape: tuple[int, ...], *spans: range) -> torch.Tensor:
        """Read a tensor, or a span of each of its leading dimensions, and mark it as used.

        Raise SetupError if it is missing, or if its whole shape is not `shape`.
        """
        self.check(name, shape)
        self.used.add(name)
        return self._read(name, tuple(slice(span.start, span.stop) for span in spans))

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise SetupError unless the tensor exists and has this shape."""
        if name not in self.shapes:
            raise SetupError(f"{self.folder}: the weights have no tensor {name}.")
        if self.shapes[name] != shape:
            raise SetupError(
                f"{self.folder}: {self.stored_name(name)} has the shape {list(self.shapes[name])}, "
                f"but the model's config.json implies {list(shape)}."
            )

    def field(self, part: OutputRows, field: str) -> torch.Tensor | None:
        """Return one of a projection's tensors, such as its bias or scales, or None if it is absent."""
        own: torch.Tensor
        if (name := part.name(field)) not in self:
            return None
        if part.expert is None or not self.shapes[name]:
            return self.read(name, self.shapes[name])
        own = self.read(name, self.shapes[name], range(part.expert, part.expert + 1))[0]
        return own.transpose(0, 1) if part.transposed and own.ndim == 2 else own

    def matrix(self, part: OutputRows, inputs: int, held: range) -> torch.Tensor:
        """Return the selected rows of an unquantized matrix, for the input columns `held`."""
        name, shape, spans = part.name(), [part.outputs, inputs], [part.span, held]
        if part.transposed:
            shape, spans = shape[::-1], spans[::-1]
        if part.expert is None:
            piece: torch.Tensor = self.read(name, tuple(shape), *spans)
        else:
            stacked = (*self.shapes.get(name, ())[:1], *shape)
            piece = self.read(name, stacked, range(part.expert, part.expert + 1), *spans)[0]
        if piece.itemsize == 1 or not piece.is_floating_point():
            raise SetupError(
                f"{self.folder}: {name} is stored as {piece.dtype}, with no scales that are known."
            )
        return part.pick(piece.t() if part.transposed else piece, part.span.start)

    def close(self) -> None:
        """Drop the open file's mapping. A later read opens it again."""
        self._last, self._bytes_read = None, 0

    def _read(self, name: str, slices: tuple[slice, ...]) -> torch.Tensor:
        """Return a slice of a tensor from its file, with no check of its shape."""
        path, name = self._files[name], self.stored_name(name)
        if path.suffix != ".safetensors":
            with _open(path) as tensors:
                return torch.as_tensor(tensors[name][slices]).detach()
        # The pages of a mapping that stayed open would count as a second copy.
        if not self._last or self._last[0] != path or self._bytes_read > _REOPEN_AFTER_BYTES:
            self._last, self._bytes_read = (path, safe_open(path, "pt")), 0
        part: torch.Tensor = (
            self._last[1].get_slice(name)[slices] if slices else self._last[1].get_tensor(name)
        )
        self._bytes_read += part.nbytes
        return part
