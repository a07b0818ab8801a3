"""Reads a checkpoint's shape from its config."""

import math
from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from aviary.errors import SetupError
from aviary.modeling.families.family import Config, DraftHeadNames, Family
from aviary.modeling.families.table import family_of
from aviary.modeling.formats.base import WeightFormat
from aviary.modeling.formats.table import Gguf, Quantization, parse_format
from aviary.modeling.shapes import (
    ActivationName,
    AttentionSpec,
    ExpertsSpec,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    ModelSpec,
    RecurrentSpec,
)

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional", "mrope")
ACTIVATIONS: Mapping[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_MAX_TAPS = 8  # kMostTaps in csrc/recurrent.h.
_CHANNEL_RUN = 128  # A convolution's channels are sharded in runs of this. No quantized group is longer.
_LONGEST_USUAL_CONTEXT = 1 << 20  # Tables of positions take memory, used or not.


class NotNative(SetupError):
    """The native decoder cannot run a checkpoint. The message says why."""


class Configured(Protocol):
    """What a spec is read from: a `Checkpoint`, which needs its own spec to find a GGUF file's tensors."""

    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        """The language model's part of config.json, with its keys renamed to Llama's."""

    @property
    def quantization(self) -> Quantization | None: ...


def read_spec(checkpoint: Configured) -> ModelSpec:
    """Build a checkpoint's `ModelSpec` from its config: its family, layers' shapes and weight format.

    Raise NotNative if the native decoder cannot run it, and SetupError if the config lacks a key.
    """
    config = {"max_position_embeddings": 2048, **checkpoint.config}
    if not (family := family_of(config)):
        raise NotNative(f"model_type {config['model_type']!r} is not a native family")
    _check_required(config, family)
    if (activation := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise NotNative(f"its activation is {activation!r}")
    try:
        has_layer_embeddings = config.get("hidden_size_per_layer_input")
        if has_layer_embeddings and config.get("vocab_size_per_layer_input", 262144) != config["vocab_size"]:
            raise NotNative("its embeddings for each layer have another vocabulary")
        layers: list[LayerSpec] = []
        for index in range(config["num_hidden_layers"]):
            layers.append(_read_layer({**config, **family.of_layer(config, index)}, family, layers))
        ropes = (
            layer.mixer.rope for layer in layers[::-1] if isinstance(layer.mixer, AttentionSpec | LatentSpec)
        )
        rope: Config = next(filter(None, ropes), {})
        positions = config["max_position_embeddings"]
        trained = rope.get("original_max_position_embeddings", positions)
        if rope.get("rope_type") == "yarn":  # Users who turn YaRN on seldom raise max_position_embeddings.
            positions = max(positions, int(trained * rope["factor"]))
        spec = ModelSpec(
            name=config["model_type"],
            family=family,
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            layers=tuple(layers),
            max_positions=positions,
            # LongRoPE's factors for long texts make short ones worse, so they have to be asked for.
            usual_context=min(
                positions, trained if rope.get("rope_type") == "longrope" else _LONGEST_USUAL_CONTEXT
            ),
            norm_epsilon=(epsilon := config.get("rms_norm_eps", 1e-6)),
            result_norm_epsilon=config.get("post_norm_eps", epsilon),
            hidden_scale=1 / config.get("residual_multiplier", 1),
            embedding_scale=config["hidden_size"] ** 0.5
            if family.scales_embedding
            else config.get("embedding_multiplier", 1),
            logit_scale=config.get("output_multiplier", 1) / config.get("logits_scaling", 1),
            activation=ACTIVATIONS[activation],
            swiglu=(config["swiglu_alpha"], config["swiglu_limit"])
            if "swiglu_alpha" in family.defaults
            else None,
            logit_softcap=config.get("final_logit_softcapping", 0),
            parallel=config.get("use_parallel_residual", False),
            layer_input_size=config.get("hidden_size_per_layer_input", 0),
            tied_head=config.get("tie_word_embeddings", False),
            weight_format=_read_format(checkpoint.quantization),
        )
    except KeyError as error:
        raise SetupError(f"{checkpoint.folder / 'config.json'} has no {error}.") from None
    except IndexError:
        raise SetupError(
            f"{checkpoint.folder / 'config.json'} lists fewer layers than num_hidden_layers."
        ) from None
    if isinstance(spec.weight_format, Gguf):
        from aviary.modeling.gguf_names import rename_bits  # Imported late, because it needs numpy.

        bits = rename_bits(spec, spec.weight_format.bits)
        return replace(spec, weight_format=replace(spec.weight_format, bits=bits))
    return spec


def find_draft_head(spec: ModelSpec, tensors: Container[str]) -> DraftHeadNames | None:
    """Return the full tensor names of a checkpoint's multi-token (MTP) head, or None if it has none."""
    if not spec.family.draft_head:
        return None
    names = spec.family.draft_head.in_full(spec.family.root_in(tensors), len(spec.layers))
    is_in_gguf = len(names.layers) == 1 and f"blk.{len(spec.layers)}.nextn.hnorm.weight" in tensors
    return names if f"{names.state_norm}.weight" in tensors or is_in_gguf else None


def _check_required(config: Config, family: Family) -> None:
    """Raise NotNative if a config key differs from the only value that the family supports."""
    for key, value in family.required.items():
        if config.get(key, value) != value:
            raise NotNative(f"{key} is {config[key]}")


def _read_recurrent(config: Config) -> RecurrentSpec:
    """Return the shape of a delta rule, Mamba or convolution layer from its config."""
    if config["mixer"] == "convolution":
        run = math.gcd(config["hidden_size"], _CHANNEL_RUN)
        runs = config["hidden_size"] // run
        shape = RecurrentSpec(runs, runs, 0, run, config["conv_L_cache"], "convolution")
    else:
        keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
        key_heads, heads, key_dim, value_dim, taps = (config[f"linear_{key}"] for key in keys)
        kind = "fused delta" if config.get("fuses_delta_inputs") else config["mixer"]
        shape = RecurrentSpec(key_heads, heads, key_dim, value_dim, taps, kind)  # type: ignore[arg-type]
    if (limit := config.get("time_step_limit")) and (limit[0] or float(limit[1]) < 1e30):
        raise NotNative(f"time_step_limit is {limit}")
    if not 1 < shape.taps <= _MAX_TAPS:
        raise NotNative(f"its convolution has {shape.taps} taps")
    return shape


def _read_layer(config: Config, family: Family, earlier: list[LayerSpec]) -> LayerSpec:
    """Return one decoder layer's attention or recurrence, MLP and MoE shapes, from that layer's `config`.

    `earlier` are the layers before it.
    """
    _check_required(config, family)
    mixer: AttentionSpec | LatentSpec | RecurrentSpec | None = None
    match config.get("mixer", "attention"):
        case "attention":
            mixer = _read_attention(config, family, earlier)
        case "latent" | "sparse_latent":
            mixer = _read_latent(config, earlier)
        case "delta" | "mamba" | "convolution":
            mixer = _read_recurrent(config)
    size = config.get("intermediate_size", 4 * config["hidden_size"])
    if not family.experts or not config["num_experts"]:
        return LayerSpec(mixer, size, None)
    experts = ExpertsSpec(
        number=config["num_experts"],
        size=config.get("moe_intermediate_size", size),
        width=config.get("moe_latent_size", config["hidden_size"]),
        is_latent="moe_latent_size" in config,
        chosen=config["num_experts_per_tok"],
        normalize=config.get("norm_topk_prob", False),
        groups=config.get("n_group", 1),
        kept_groups=config.get("topk_group", 1),
        scale=config.get("routed_scaling_factor", 1),
    )
    return LayerSpec(mixer, config["shared_expert_intermediate_size"] if family.shared_expert else 0, experts)


def _read_attention(config: Config, family: Family, earlier: list[LayerSpec]) -> AttentionSpec:
    """Return the attention shape of the layer after `earlier`: heads, window, RoPE and any KV sharing."""
    heads, index = config["num_attention_heads"], len(earlier)
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    slides, chunked = family.slides(config, index), config.get("is_chunked", False)
    if kinds := config.get("layer_types"):
        slides, chunked = kinds[index] == "sliding_attention", kinds[index] == "chunked_attention"
    window = (
        config.get("attention_chunk_size" if chunked else "sliding_window", 0) if slides or chunked else 0
    )
    rope = _read_rope(config, slides=slides) if config.get("has_rope", not family.positions) else {}
    beta, lender = rope.get("llama_4_scaling_beta"), None
    if config.get("borrows"):
        lender = max(
            at
            for at, (mixer, *_) in enumerate(earlier)
            if isinstance(mixer, AttentionSpec) and mixer.window == window and mixer.lender is None
        )
    is_normed = family.head_norms and config.get("has_head_norms", True)
    return AttentionSpec(
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=config.get("attention_multiplier", config.get("query_pre_attn_scalar", head_dim) ** -0.5),
        softcap=config.get("attn_logit_softcapping", 0),
        window=window,
        chunked=bool(chunked and window),
        rope=rope,
        interleaved=family.defaults.get("rope_interleave", False),
        head_norms="learned" if is_normed else "plain" if config.get("plain_head_norms") else None,
        key_is_value=bool(config.get("key_is_value")),
        gates_whole_heads=bool(config.get("gates_whole_heads")),
        temperature=(beta, rope["original_max_position_embeddings"], 0)
        if beta
        else config.get("temperature_by_position"),
        lender=lender,
    )


def _read_latent(config: Config, earlier: list[LayerSpec]) -> LatentSpec:
    """Return the MLA shape of the layer after `earlier`, with any own or shared sparse-attention indexer."""
    rope, indexer, lender = _read_rope(config, slides=False), None, None
    scale = (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
    if rope["rope_type"] != "default":
        scale *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(max(rope["factor"], 1))) ** 2
    if config.get("borrows") and earlier:
        lender = max(at for at, layer in enumerate(earlier) if layer.mixer and layer.mixer.lender is None)
    elif config["mixer"] == "sparse_latent":
        shape = (config["index_n_heads"], config["index_head_dim"], config["index_topk"])
        indexer = IndexerSpec(*shape, config.get("indexer_rope_interleave", False))
    return LatentSpec(
        heads=config["num_attention_heads"],
        query_rank=config.get("q_lora_rank", 0),
        rank=config["kv_lora_rank"],
        rope_dim=config["qk_rope_head_dim"],
        plain_dim=config["qk_nope_head_dim"],
        value_dim=config["v_head_dim"],
        scale=scale,
        rope=rope,
        interleaved=config.get("rope_interleave", False),
        indexer=indexer,
        lender=lender,
    )


def _read_rope(config: Config, *, slides: bool) -> dict[str, Any]:
    """Return a layer's RoPE settings in one form. `slides` says that it has a sliding window.

    transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    """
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
    if rope.get("rope_type") == "proportional":
        rope.setdefault("factor", 1)
    rope.setdefault("factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"])
    # Phi-3 has had three names for LongRoPE.
    rope["rope_type"] = (
        "longrope" if "long_factor" in rope else rope.get("rope_type", rope.get("type", "default"))
    )
    if rope["rope_type"] not in _ROPE_TYPES:
        raise NotNative(f"its RoPE type is {rope['rope_type']!r}")
    return rope


def _read_format(given: Quantization | None) -> WeightFormat | None:
    """Return the weight format for a checkpoint's declared quantization, or None if it is unquantized.

    Raise NotNative if Aviary's kernels do not support it.
    """
    if not given:
        return None
    if found := parse_format(given):
        return found
    raise NotNative(f"its weights are quantized by {given.name}, in a form that has no native kernels")
