"""A checkpoint's shape, read from its config.json without torch, so that checks are quick."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from aviary.errors import SetupError
from aviary.weights.snapshot import read_json

_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """Where a family keeps its tensors. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    final_norm: str = "model.norm"
    head: str = "lm_head"


ARCHITECTURES: Final[Mapping[str, Architecture]] = {"llama": Architecture()}  # By the config's model_type.


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    architecture: Architecture
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_epsilon: float
    rope: Mapping[str, Any]
    tied_head: bool


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = {key: value for key, value in read_json(path).items() if value is not None}
    family = config.get("model_type", "")
    if family not in ARCHITECTURES:
        raise SetupError(
            f"{path}: model_type {family!r} is not supported. Supported: {', '.join(ARCHITECTURES)}."
        )
    if "quantization_config" in config:
        raise SetupError(
            f"{path}: checkpoints that are already quantized are not supported. Use the original."
        )
    if config.get("hidden_act", "silu") != "silu":
        raise SetupError(f"{path}: hidden_act {config['hidden_act']!r} is not supported, only 'silu'.")
    # transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    rope = {"rope_theta": config.get("rope_theta", 10000.0)} | config.get("rope_scaling", {})
    rope |= config.get("rope_parameters", {})
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in _ROPE_TYPES:
        raise SetupError(f"{path}: RoPE type {rope['rope_type']!r} is not one of {', '.join(_ROPE_TYPES)}.")
    try:
        heads = config["num_attention_heads"]
        return ModelSpec(
            architecture=ARCHITECTURES[family],
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            mlp_size=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads", heads),
            head_dim=config.get("head_dim", config["hidden_size"] // heads),
            max_positions=config.get("max_position_embeddings", 2048),
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rope=rope,
            tied_head=config.get("tie_word_embeddings", False),
        )
    except KeyError as error:
        raise SetupError(f"{path} has no {error}.") from None
