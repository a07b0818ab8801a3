"""Validates an on-demand adapter before vLLM loads it, since vLLM accepts wrong shapes and NaNs."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.weights.snapshot import ADAPTER, weight_names

# Group 1 is the name from the layer's number on.
_PROJECTION = re.compile(r".*?\.(\d+\..+?)(?:\.lora_([AB]))?\.weight")
# The type of a float's word, and its exponent's bits, which are all set in a NaN or an infinity.
_EXPONENTS = {"BF16": ("<u2", 0x7F80), "F16": ("<u2", 0x7C00), "F32": ("<u4", 0x7F800000)}

Shapes = dict[str, set[tuple[int, ...]]]


def projection_shapes(checkpoint: Checkpoint) -> Shapes | None:
    """Return the shapes of a model's matrices, or None if its files do not show them."""
    names, shapes = weight_names(checkpoint.folder), defaultdict[str, set[tuple[int, ...]]](set)
    if checkpoint.quantization or not names[0].endswith(".safetensors"):
        return None
    for name in names:
        with safetensors.safe_open(checkpoint.folder / name, "numpy") as file:
            for found in filter(None, map(_PROJECTION.fullmatch, file.keys())):
                shapes[found[1]].add(tuple(file.get_slice(found[0]).get_shape()))
    return dict(shapes)


def refuse_misfit(folder: Path, shapes: Shapes | None) -> None:
    """Raise if an adapter's matrices are not finite, or are not those of the model's projections."""
    if (path := folder / weight_names(folder, ADAPTER)[0]).suffix != ".safetensors":
        raise SetupError("On vLLM, an adapter on demand must be saved as safetensors.")
    sides: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        word, exponent = _EXPONENTS.get(tensor["dtype"], ("u1", 0))
        if exponent and (np.frombuffer(tensor["data"], word) & exponent == exponent).any():
            raise SetupError("Some of its weights are not finite.")
        if (found := _PROJECTION.fullmatch(name)) and found[2] and ".experts." not in name:
            sides[found[1]][found[2]] = tensor["shape"]
    for module, pair in sides.items():
        (rank, inputs), (outputs, second_rank) = pair.get("A", (0, 0)), pair.get("B", (0, 0))
        # GPT-2 stores its matrices transposed.
        fits = shapes is None or shapes.get(module, set()) & {(outputs, inputs), (inputs, outputs)}
        if not fits or rank != second_rank:
            raise SetupError(
                f"Its matrices for layer {module} do not fit. Check that it is this model's adapter."
            )
