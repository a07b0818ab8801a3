"""Turns loaded layers into JSON and a list of tensors, and back. Reading runs no code that the JSON names.

A value that JSON has no form for is written as [TAG, CONTENT].
"""

import json
from collections.abc import Sequence
from typing import Any

import torch

from aviary.kernels.interface import Heads, Norm, Recurrence
from aviary.kernels.packing import Packed
from aviary.modeling import shapes
from aviary.modeling.families.family import Experts
from aviary.modeling.layers.attention import SelfAttention
from aviary.modeling.layers.convolution import ShortConvolution
from aviary.modeling.layers.ends import Ends
from aviary.modeling.layers.feed_forward import Mixture, Mlp
from aviary.modeling.layers.latent import Indexer, LatentAttention
from aviary.modeling.layers.layer import Layer
from aviary.modeling.layers.recurrent import RecurrentMixer
from aviary.modeling.reader import Projection

_OBJECTS = (
    Ends,
    Heads,
    Indexer,
    LatentAttention,
    Layer,
    Mixture,
    Mlp,
    RecurrentMixer,
    SelfAttention,
    ShortConvolution,
)
_RECORDS = (
    *(Experts, Norm, Packed, Projection, Recurrence),
    *(shapes.AttentionSpec, shapes.ExpertsSpec, shapes.IndexerSpec, shapes.LatentSpec, shapes.RecurrentSpec),
)
_CLASSES: dict[str, Any] = {each.__name__: each for each in (*_OBJECTS, *_RECORDS)}


def describe_layers(layers: object, shared: Sequence[object]) -> tuple[str, list[torch.Tensor]]:
    """Serialize loaded layers to JSON text, and return it with the list of tensors that it refers to.

    The `shared` objects are not stored, but written as their indices in `shared`.
    """
    tensors: list[torch.Tensor] = []
    references = {id(each): ["shared", place] for place, each in enumerate(shared)}

    def encode(value: Any) -> object:
        """Return the JSON form of any value in a layer. A tensor goes into a list, and is named by index."""
        if isinstance(value, torch.Tensor) and id(value) not in references:
            references[id(value)] = ["tensor", len(tensors)]
            tensors.append(value)
        if id(value) in references:
            return references[id(value)]
        if isinstance(value, str | int | float | None):
            return value
        kind = type(value)
        if kind is range:
            return ["range", [value.start, value.stop, value.step]]
        if kind in (list, tuple, dict, *_RECORDS):
            return [kind.__name__, list(map(encode, value.items() if kind is dict else value))]
        if kind in _OBJECTS:
            names = getattr(kind, "__slots__", None) or vars(value)
            return [kind.__name__, {name: encode(getattr(value, name)) for name in names}]
        raise TypeError(f"A layer holds a {kind.__name__}, which {__name__} does not list.")

    return json.dumps(encode(layers), separators=(",", ":")), tensors


def rebuild_layers(description: str, tensors: Sequence[torch.Tensor], shared: Sequence[object]) -> Any:
    """Rebuild the layers that `describe_layers` serialized."""

    def decode(value: Any) -> Any:
        """Rebuild one value from its JSON form."""
        if not isinstance(value, list):
            return value
        tag, content = value
        if tag in ("tensor", "shared"):
            return (tensors if tag == "tensor" else shared)[content]
        if isinstance(content, dict):
            instance = object.__new__(_CLASSES[tag])
            for name, field in content.items():
                object.__setattr__(instance, name, decode(field))
            return instance
        items = list(map(decode, content))
        if tag in ("list", "tuple", "dict"):
            return {"list": list, "tuple": tuple, "dict": dict}[tag](items)
        return range(*items) if tag == "range" else _CLASSES[tag](*items)

    return decode(json.loads(description))
