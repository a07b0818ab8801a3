"""A checkpoint's shape, as the one decoder sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.families import FAMILIES, Config, Family
from aviary.modeling.formats.table import FORMATS, Quantization, WeightFormat

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_ACTIVATIONS: Mapping[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class NotNative(SetupError):
    """The one decoder cannot run a checkpoint. The message says what stands in the way."""


class LayerSpec(NamedTuple):
    window: int  # 0 is none.
    rope: Mapping[str, Any]  # Empty with learned positions.
    experts: int  # 0 is a plain MLP.
    mlp_size: int  # Of each expert, if it has any.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    name: str
    family: Family
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    usual_context: int  # If the model file gives none.
    norm_epsilon: float
    activation: Literal["silu", "gelu", "gelu_tanh"]
    attention_scale: float
    attention_softcap: float
    logit_softcap: float
    parallel: bool  # The MLP reads the hidden state as it was before attention.
    experts_per_token: int
    normalize_routing: bool
    tied_head: bool
    weight_format: WeightFormat | None


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = dict(checkpoint.config)
    if not (family := FAMILIES.get(name := config["model_type"])):
        raise NotNative(f"model_type {name!r} is not a native family")
    for key, value in family.required.items():
        if config.get(key, value) != value:
            raise NotNative(f"{key} is {config[key]}")
    if (activation := config.get("hidden_act", "silu")) not in _ACTIVATIONS:
        raise NotNative(f"its activation is {activation!r}")
    try:
        heads, positions = config["num_attention_heads"], config.setdefault("max_position_embeddings", 2048)
        head_dim = config.get("head_dim", config["hidden_size"] // heads)
        layers = tuple(_read_layer(config, family, index) for index in range(config["num_hidden_layers"]))
        rope = layers[-1].rope
        trained = rope.get("original_max_position_embeddings", positions)
        if rope.get("rope_type") == "yarn":  # Those who turn it on seldom raise max_position_embeddings.
            positions = max(positions, int(trained * rope["factor"]))
        return ModelSpec(
            name=name,
            family=family,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            layers=layers,
            heads=heads,
            kv_heads=config.get("num_key_value_heads", heads),
            head_dim=head_dim,
            max_positions=positions,
            # LongRoPE's factors for long texts make short ones worse, so they have to be asked for.
            usual_context=min(trained, positions) if rope.get("rope_type") == "longrope" else positions,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            activation=_ACTIVATIONS[activation],
            attention_scale=config.get("query_pre_attn_scalar", head_dim) ** -0.5,
            attention_softcap=config.get("attn_logit_softcapping", 0),
            logit_softcap=config.get("final_logit_softcapping", 0),
            parallel=config.get("use_parallel_residual", False),
            experts_per_token=config["num_experts_per_tok"] if family.experts else 0,
            normalize_routing=config.get("norm_topk_prob", False),
            tied_head=config.get("tie_word_embeddings", False),
            weight_format=_read_format(checkpoint.quantization),
        )
    except KeyError as error:
        raise SetupError(f"{checkpoint.folder / 'config.json'} has no {error}.") from None


def _read_layer(config: Config, family: Family, index: int) -> LayerSpec:
    slides = family.slides(config, index)
    if "layer_types" in config:
        slides = config["layer_types"][index] == "sliding_attention"
    sparse = (
        family.experts
        and index not in config.get("mlp_only_layers", ())
        and (index + 1) % config.get("decoder_sparse_step", 1) == 0
    )
    mlp_size = config.get("intermediate_size", 4 * config["hidden_size"])
    return LayerSpec(
        window=config.get("sliding_window", 0) if slides else 0,
        rope={} if family.positions else _read_rope(config, slides=slides),
        experts=config["num_experts"] if sparse else 0,
        mlp_size=config.get("moe_intermediate_size", mlp_size) if sparse else mlp_size,
    )


def _read_rope(config: Config, *, slides: bool) -> dict[str, Any]:
    """transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling."""
    rope = {"rope_theta": 1e4, "original_max_position_embeddings": config["max_position_embeddings"]}
    shared = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    rope |= {key: config[key] for key in shared if key in config}
    if slides and "rope_local_base_freq" in config:
        rope["rope_theta"] = config["rope_local_base_freq"]
    else:
        rope |= config.get("rope_scaling", {})
    parameters = config.get("rope_parameters", {})
    rope |= parameters.get("sliding_attention" if slides else "full_attention", parameters)
    rope = {key: value for key, value in rope.items() if value is not None}
    rope.setdefault("factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"])
    # Phi-3 has had three names for LongRoPE.
    rope["rope_type"] = (
        "longrope" if "long_factor" in rope else rope.get("rope_type", rope.get("type", "default"))
    )
    if rope["rope_type"] not in _ROPE_TYPES:
        raise NotNative(f"its RoPE type is {rope['rope_type']!r}")
    return rope


def _read_format(given: Quantization | None) -> WeightFormat | None:
    if not given:
        return None
    if (kind := FORMATS.get(given.method)) and (found := kind.parse(given.settings)):
        return found
    raise NotNative(f"its weights are quantized by {given.name}, and not in plain 4-bit AWQ or GPTQ groups")
