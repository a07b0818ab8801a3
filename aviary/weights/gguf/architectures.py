"""Maps each llama.cpp architecture to a native model family, and translates its own settings.

A setting that a file omits gets llama.cpp's default.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aviary.errors import SetupError
from aviary.weights.gguf.header import Tensor

Config = dict[str, Any]


class Settings:
    """A GGUF file's settings, without their architecture prefix. It notes which have been read."""

    def __init__(self, fields: Mapping[str, Any], name: str, tensors: Mapping[str, Tensor]) -> None:
        """Collect the GGUF metadata `fields` of the architecture `name`, with that key prefix removed."""
        self._prefix, self.tensors = f"{name}.", tensors
        own = (key for key in fields if key.startswith(self._prefix))
        self._values = {key.removeprefix(self._prefix): fields[key] for key in own}
        self.unread = set(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a GGUF metadata value or `default`, and mark the key as read. Unread keys are refused."""
        self.unread.discard(key)
        return self._values.get(key, default)

    def __getitem__(self, key: str) -> Any:
        """Return a required setting and mark it as read. Raise KeyError if it is missing."""
        if (value := self.get(key)) is None:
            raise KeyError(self._prefix + key)
        return value

    def by_layer(self, key: str, config: Config) -> list[Any]:
        """Return a setting's value for each layer, whether the file has a list or one value."""
        value, layers = self[key], config["num_hidden_layers"]
        return value[:layers] if isinstance(value, list) else [value] * layers

    def values(self, tensor: str) -> list[float] | None:
        """Return a float32 tensor's numbers, such as RoPE factors, or None if the file has no such tensor."""
        return list(self.tensors[tensor].content.cast("f")) if tensor in self.tensors else None

    def require(self, key: str, value: object) -> None:
        """Raise SetupError if the file sets `key` to anything but `value`."""
        if self.get(key, value) != value:
            raise self.refusal(key)

    def refusal(self, key: str) -> SetupError:
        """Return the SetupError that says that the GGUF metadata `key` has an unsupported value."""
        return SetupError(
            f"its setting {self._prefix}{key} = {str(self._values.get(key))[:80]} cannot be honoured. "
            "Use the model's safetensors checkpoint."
        )

    @staticmethod
    def share_of(rotated: int, head_dim: int) -> float:
        """Return the `partial_rotary_factor` for `rotated` of a head's dimensions.

        It is nudged up, so that multiplying it by `head_dim` and rounding down gives `rotated` again.
        """
        return 1 if rotated == head_dim else (rotated + 1e-6) / head_dim


class Architecture(NamedTuple):
    """How to convert one GGUF architecture. `read` returns config.json entries to add or replace."""

    model_type: str
    keys: Mapping[str, str] = {}  # Settings that are only renamed.
    read: Callable[[Settings, Config], Config] = lambda *_: {}
    has_sigmoid_router: bool = False


def _kinds(flags: list[Any], when_set: str) -> list[str]:
    """Return `layer_types`: `when_set` where a layer's flag is true, and full attention elsewhere."""
    return [when_set if flag else "full_attention" for flag in flags]


def _llama(given: Settings, config: Config) -> Config:
    """Return a `model_type` config entry if a "llama" file is really Mixtral or Mistral, else nothing."""
    if config.get("num_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if config.get("sliding_window") else {}


def _mistral3(given: Settings, config: Config) -> Config:
    """Return Ministral 3's RoPE scaling, with its attention temperature and YaRN multiplier."""
    rope = {"llama_4_scaling_beta": given.get("attention.temperature_scale")}
    if (all_dim := given.get("rope.scaling.yarn_log_multiplier")) is not None:
        rope |= {"mscale": 1, "mscale_all_dim": all_dim}
    return {"rope_scaling": config["rope_scaling"] | rope}


def _llama4(given: Settings, config: Config) -> Config:
    """Return Llama 4's config entries: chunked attention, MLP sizes and QK norm."""
    chunk = {"attention_chunk_size": 0} if given.get("attention.sliding_window") == 0 else {}
    return chunk | {
        "intermediate_size_mlp": config["intermediate_size"],
        "intermediate_size": config["moe_intermediate_size"],
        "use_qk_norm": config["num_experts"] != 128,  # Maverick has none.
        "norm_topk_prob": False,
    }


def _deci(given: Settings, config: Config) -> Config:
    """Return Nemotron-NAS's `block_configs`, from the per-layer head counts and MLP sizes."""
    keys = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
    blocks = [
        {
            "attention": {"n_heads_in_group": heads // kv}
            if kv
            else {"no_op": True, "replace_with_linear": heads},
            "ffn": {"intermediate_size": size, "no_op": not size},
        }
        for heads, kv, size in zip(*(given.by_layer(key, config) for key in keys), strict=True)
    ]
    return {"block_configs": blocks}


def _gemma(layers_of_27b: int) -> Callable[[Settings, Config], Config]:
    """Return a function that derives Gemma 2 or 3's query scale and sliding window from GGUF metadata.

    The 27B model, whose query scale differs, is recognized by having `layers_of_27b` layers.
    """

    def read(given: Settings, config: Config) -> Config:
        """Return Gemma's `query_pre_attn_scalar` and `sliding_window` as config.json entries."""
        is_27b = config["num_hidden_layers"] == layers_of_27b
        scalar = config["hidden_size"] / config["num_attention_heads"] if is_27b else config["head_dim"]
        return {"query_pre_attn_scalar": scalar, "sliding_window": config.get("sliding_window", 0)}

    return read


def _gemma4(given: Settings, config: Config) -> Config:
    """Return Gemma 4's config entries: per-layer shapes, layer types and RoPE."""
    slides, sliding_dim = given["attention.sliding_window_pattern"], given["attention.key_length_swa"]
    keys = ("attention.head_count_kv", "feed_forward_length")
    layers = {
        str(index): {
            "head_dim": sliding_dim if is_sliding else config["head_dim"],
            "num_key_value_heads": kv_heads,
            "intermediate_size": size,
            "shared_expert_intermediate_size": size,
        }
        for index, (is_sliding, kv_heads, size) in enumerate(
            zip(slides, *(given.by_layer(key, config) for key in keys), strict=True)
        )
    }
    return _rope_by_kind(given, config, sliding_dim) | {
        "layer_types": _kinds(slides, "sliding_attention"),
        "per_layer_config": layers,
        "attention_k_eq_v": _lacks_values(given, slides.index(False)),
        "enable_moe_block": bool(config.get("num_experts")),
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _lacks_values(given: Settings, layer: int) -> bool:
    """Return whether a layer has a key projection but no value projection."""
    return f"blk.{layer}.attn_k.weight" in given.tensors and f"blk.{layer}.attn_v.weight" not in given.tensors


def _rope_by_kind(given: Settings, config: Config, sliding_dim: int) -> Config:
    """Return RoPE parameters by layer type. Sliding-window layers get unscaled RoPE."""
    full = config["rope_scaling"] | {key: config[key] for key in ("rope_theta", "partial_rotary_factor")}
    sliding = {
        "rope_theta": given.get("rope.freq_base_swa", 1e4),
        "partial_rotary_factor": given.share_of(
            given.get("rope.dimension_count_swa", sliding_dim), sliding_dim
        ),
    }
    return {"rope_scaling": None, "rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _glimmer(given: Settings, config: Config) -> Config:
    """Return Muse Glimmer's config entries: the QK scale, and which layers slide and use RoPE."""
    gains = given.values("blk.0.attn_q_norm.weight")  # The converter stores the constant as a norm.
    slides = given["attention.sliding_window_pattern"]
    return {
        "qk_scale_factor": gains[0] if gains else 1,
        "layer_types": _kinds(slides, "sliding_attention"),
        "layer_rope_theta": slides,
    }


def _gpt_oss(given: Settings, config: Config) -> Config:
    """Return gpt-oss's RoPE scaling, whose YaRN range is not truncated."""
    return {"rope_scaling": config["rope_scaling"] | {"truncate": False}}


def _laguna(given: Settings, config: Config) -> Config:
    """Return Laguna's config entries: per-layer heads, layer types, RoPE and attention gating."""
    heads, scaling = given.by_layer("attention.head_count", config), config["rope_scaling"]
    if "attn_factor" in scaling:  # In Laguna's configs this is the whole gain, not a correction.
        scaling["attention_factor"] = scaling.pop("attn_factor")
    slides = [config.get("sliding_window") and index % 4 for index in range(len(heads))]
    has_gate_for_each_head = given.tensors["blk.0.attn_gate.weight"].shape[0] == heads[0]
    return _rope_by_kind(given, config, config["head_dim"]) | {
        "num_attention_heads_per_layer": heads,
        "layer_types": _kinds(slides, "sliding_attention"),
        "mlp_only_layers": list(range(given["leading_dense_block_count"])),
        "gating": "per-head" if has_gate_for_each_head else "per-element",
    }


def _glm(given: Settings, config: Config) -> Config:
    """Return whether a GLM model has norms on its query and key heads, as a config entry."""
    return {"has_head_norms": "blk.0.attn_q_norm.weight" in given.tensors}


def _deepseek(given: Settings, config: Config) -> Config:
    """Return DeepSeek's config entries: MLA sizes, YaRN, expert routing and the sparse indexer."""
    if not any(name.endswith("exp_probs_b.bias") for name in given.tensors):  # As in DeepSeek-V2.
        raise given.refusal("expert_gating_func")
    rope_dim, scaling = given["rope.dimension_count"], config["rope_scaling"]
    if multiplier := given.get("rope.scaling.yarn_log_multiplier"):
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * multiplier)
    indexes = given.get("attention.indexer.types")
    return {
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": given.get("attention.key_length_mla", config["head_dim"]) - rope_dim,
        "v_head_dim": given.get("attention.value_length_mla") or given["attention.value_length"],
        "q_lora_rank": given.get("attention.q_lora_rank", 0),
        "partial_rotary_factor": 1,
        "norm_topk_prob": given.get("expert_weights_norm", False),
        "indexer_types": indexes and ["full" if each else "shared" for each in indexes],
        **{key: config.get(key, 1) for key in ("n_group", "topk_group", "routed_scaling_factor")},
    }


def _state_heads(given: Settings) -> Config:
    """Return the config.json entry `linear_value_head_dim`, from a GGUF file's SSM sizes."""
    return {"linear_value_head_dim": given["ssm.inner_size"] // given["ssm.time_step_rank"]}


def _delta(given: Settings, config: Config) -> Config:
    """Return the config entries of Qwen's hybrids with gated delta rule layers."""
    is_recurrent = given.get("attention.recurrent_layers")
    return _state_heads(given) | {
        "layer_types": is_recurrent and _kinds(is_recurrent, "linear_attention"),
        "fuses_delta_inputs": any(name.endswith("ssm_in.weight") for name in given.tensors),
        "mtp_num_hidden_layers": 0,
    }


def _nemotron(given: Settings, config: Config) -> Config:
    """Return Nemotron-H's config entries, with each layer's kind: attention, Mamba, MLP or MoE."""
    sizes = zip(
        *(given.by_layer(key, config) for key in ("attention.head_count_kv", "feed_forward_length")),
        strict=True,
    )
    has_experts = "num_experts_per_tok" in config  # The converter counts experts for a dense model too.
    mlp = "E" if has_experts else "-"
    kinds = ["*" if kv else mlp if size else "M" for kv, size in sizes]
    return _state_heads(given) | {"layer_kinds": kinds} | ({} if has_experts else {"num_experts": 0})


def _granite_moe(given: Settings, config: Config) -> Config:
    """Return the config overrides that load a Granite MoE with shared experts as `granitemoehybrid`."""
    if not config.get("shared_expert_intermediate_size"):
        return {}
    kinds = ["attention"] * config["num_hidden_layers"]
    return {"model_type": "granitemoehybrid", "layer_types": kinds, "position_embedding_type": "rope"}


def _granite_hybrid(given: Settings, config: Config) -> Config:
    """Return the config entries of Granite's hybrid of Mamba and attention layers."""
    return {
        "layer_types": [
            "attention" if kv else "mamba" for kv in given.by_layer("attention.head_count_kv", config)
        ],
        "position_embedding_type": "rope" if given.get("rope.scaling.finetuned", True) else "nope",
        "mamba_expand": given["ssm.inner_size"] // config["hidden_size"],
        "num_experts": config.get("num_experts", 0),
        "shared_expert_intermediate_size": config.get("shared_expert_intermediate_size")
        or config["intermediate_size"],
    }


def _liquid(given: Settings, config: Config) -> Config:
    """Return LFM2's config entries. Layers with no KV heads are convolutions."""
    convolves = [not kv for kv in given.by_layer("attention.head_count_kv", config)]
    return {"layer_types": _kinds(convolves, "conv"), "block_auto_adjust_ff_dim": False}


_WINDOW = {"attention.sliding_window": "sliding_window"}
_DENSE_FIRST = {"leading_dense_block_count": "first_k_dense_replace"}
_LATENT = _DENSE_FIRST | {"attention.kv_lora_rank": "kv_lora_rank"}
_INDEXED = _LATENT | {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
_STATES = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_DELTA = _STATES | {"full_attention_interval": "full_attention_interval"}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GEMMA4 = _WINDOW | {
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
_LIQUID = {"shortconv.l_cache": "conv_L_cache", "leading_dense_block_count": "num_dense_layers"}

ARCHITECTURES = {
    "llama": Architecture("llama", _WINDOW, _llama),
    "llama4": Architecture(
        "llama4_text", {"interleave_moe_layer_step": "interleave_moe_layer_step"}, _llama4, True
    ),
    "deci": Architecture("nemotron-nas", read=_deci),
    "smollm3": Architecture("smollm3"),
    "mistral3": Architecture("ministral3", _WINDOW, _mistral3),
    "phi3": Architecture("phi3", _WINDOW),
    "gpt2": Architecture("gpt2"),
    "gptneox": Architecture("gpt_neox", {"use_parallel_residual": "use_parallel_residual"}),
    "gpt-oss": Architecture("gpt_oss", _WINDOW, _gpt_oss),
    "gemma2": Architecture("gemma2", _WINDOW, _gemma(46)),
    "gemma3": Architecture(
        "gemma3_text", _WINDOW | {"rope.freq_base_swa": "rope_local_base_freq"}, _gemma(62)
    ),
    "gemma4": Architecture("gemma4_text", _GEMMA4, _gemma4),
    "muse-glimmer": Architecture(
        "muse_glimmer_text", _WINDOW | {"logit_scale": "output_multiplier"}, _glimmer
    ),
    "qwen2": Architecture("qwen2"),
    "qwen2vl": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3vl": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3vlmoe": Architecture("qwen3_moe"),
    "qwen3next": Architecture("qwen3_next", _DELTA, _delta),
    "qwen35": Architecture("qwen3_5_text", _DELTA, _delta),
    "qwen35moe": Architecture("qwen3_5_moe_text", _DELTA, _delta),
    "granite": Architecture("granite", _GRANITE),
    "granitemoe": Architecture("granitemoe", _GRANITE, _granite_moe),
    "granitehybrid": Architecture("granitemoehybrid", _GRANITE | _STATES, _granite_hybrid),
    "nemotron_h": Architecture("nemotron_h", _STATES, _nemotron),
    "nemotron_h_moe": Architecture(
        "nemotron_h", _STATES | {"moe_latent_size": "moe_latent_size"}, _nemotron, True
    ),
    "lfm2": Architecture("lfm2", _LIQUID, _liquid),
    "lfm2moe": Architecture("lfm2_moe", _LIQUID, _liquid, True),
    "laguna": Architecture("laguna", _WINDOW, _laguna, True),
    "minimax-m2": Architecture("minimax_m2", has_sigmoid_router=True),
    "glm4moe": Architecture("glm4_moe", _DENSE_FIRST, _glm, True),
    "glm-dsa": Architecture("glm_moe_dsa", _INDEXED, _deepseek, True),
    "deepseek2": Architecture("deepseek_v3", _LATENT, _deepseek, True),
    "deepseek32": Architecture("deepseek_v32", _INDEXED, _deepseek, True),
}
