"""The small layers that follow pooling, in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.families.family import Family

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class Head(NamedTuple):
    """A linear layer and its activation, applied to pooled states."""

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str = "Identity"

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        """Apply the layer and its activation to pooled rows."""
        activate = getattr(torch.nn, self.activation)()
        return torch.as_tensor(activate(torch.nn.functional.linear(rows, self.weight, self.bias)))


def read_dense(checkpoint: Checkpoint, module: str) -> Head:
    """Load a sentence-transformers Dense module from the subfolder `module`."""
    settings, path = (
        checkpoint.settings(f"{module}/config.json", required=True),
        checkpoint.folder / module / "model.safetensors",
    )
    if (activation := settings.get("activation_function", "Tanh").rpartition(".")[2]) not in _ACTIVATIONS:
        raise SetupError(
            f"{path.parent} has the activation {activation}. Supported: {', '.join(_ACTIVATIONS)}."
        )
    if not path.is_file():
        raise SetupError(f"{path} is missing. Save the model again with a recent sentence-transformers.")
    tensors = {name: tensor.float() for name, tensor in load_file(path).items()}
    unknown_tensors = tensors.keys() - {"linear.weight", "linear.bias"}
    unsupported_settings = ["use_residual"] if settings.get("use_residual") else []
    if extra := unknown_tensors or unsupported_settings:
        raise SetupError(f"{path.parent} has {min(extra)}, which is not supported.")
    return Head(tensors["linear.weight"], tensors.get("linear.bias"), activation)


def read_classifier(checkpoint: Checkpoint) -> list[Head]:
    """Load the layers of a sequence classification head, in the order that they run."""
    tensors = checkpoint.tensors

    def read(module: str, activation: str = "Identity") -> Head:
        """Load a module's weight and any bias as a head with this activation."""
        weight, bias = (f"{module}.{name}" for name in ("weight", "bias"))
        own = tensors.read(bias, tensors.shapes[bias]).float() if bias in tensors else None
        return Head(tensors.read(weight, tensors.shapes.get(weight, ())).float(), own, activation)

    if checkpoint.config["model_type"] == "bert":
        return [read("bert.pooler.dense", "Tanh"), read("classifier")]
    return (
        [read("score")]
        if "score.weight" in tensors
        else [read("classifier.dense", "Tanh"), read("classifier.out_proj")]
    )


def read_yes_no_head(checkpoint: Checkpoint, family: Family, answers: Sequence[int]) -> Head:
    """Build a head that returns a language model's logit for "yes" minus its logit for "no".

    `answers` are the ids of those two tokens, in that order.
    """
    tensors = checkpoint.tensors
    names = (*family.heads, *(root + family.embedding for root in family.roots))
    name = next(f"{module}.weight" for module in names if f"{module}.weight" in tensors)
    yes, no = (tensors.read(name, tensors.shapes[name], range(token, token + 1)).float() for token in answers)
    return Head(yes - no)
