"""Turns a GGUF file's settings into a config.json. A setting that nothing reads is refused by name."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import ExpertGatingFuncType, PoolingType

from aviary.errors import SetupError
from aviary.weights.gguf.architectures import ARCHITECTURES, Config, Settings
from aviary.weights.gguf.header import Tensor

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
}
# These may go unread: the tensors' shapes say them too, or they are about images and sound, or they only
# describe the training.
_IGNORED_KEYS = re.compile(
    r"vocab_size|attention\.value_length(_swa)?|rope\.(dimension_sections|scaling\.finetuned)"
    r"|n_deepstack_layers|(vision|audio|mm)\..*"
)
_POOLINGS = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def describe_model(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Translate GGUF metadata to config.json and an embedder's pooling files. Return them by file name.

    Raise SetupError for an unknown architecture, or a setting that cannot be honoured.
    """
    if not (architecture := ARCHITECTURES.get(name := fields["general.architecture"])):
        raise SetupError(
            f"the GGUF architecture {name!r} cannot be read, only {', '.join(sorted(ARCHITECTURES))}. "
            "Use the model's safetensors checkpoint."
        )
    given = Settings(fields, name, tensors)
    config: Config = {"model_type": architecture.model_type, "norm_topk_prob": True}
    for theirs, ours in {**_KEYS, **architecture.keys}.items():
        if (value := given.get(theirs)) is not None:
            # Where layers differ, the architecture's own code says how.
            config[ours] = max(value) if isinstance(value, list) else value
    config["num_hidden_layers"] = given["block_count"] - config.get("num_nextn_predict_layers", 0)
    config["vocab_size"] = tensors["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in tensors
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config |= _read_rope(given, config)
    config |= architecture.read(given, config)
    gating = ExpertGatingFuncType.SIGMOID if architecture.has_sigmoid_router else ExpertGatingFuncType.SOFTMAX
    given.require("expert_gating_func", gating)
    given.require("attention.causal", True)
    files = {"config.json": config} | _describe_pooling(given, config)
    if unread := sorted(key for key in given.unread if not _IGNORED_KEYS.fullmatch(key)):
        raise given.refusal(unread[0])
    return files


def _read_rope(given: Settings, config: Config) -> Config:
    """Return the config.json entries `rope_scaling` and `partial_rotary_factor`, from GGUF metadata.

    Raise SetupError for an unsupported kind of scaling.
    """
    scaling: Config = {}
    trained = given.get("rope.scaling.original_context_length") or config["max_position_embeddings"]
    kind = given.get("rope.scaling.type", "none")
    if long_factors := given.values("rope_factors_long.weight"):
        scaling = {"long_factor": long_factors, "short_factor": given.values("rope_factors_short.weight")}
        scaling["attention_factor"] = given.get("rope.scaling.attn_factor")
    elif kind in ("linear", "yarn"):
        scaling = {"rope_type": kind, "factor": given["rope.scaling.factor"]}
    elif kind != "none":
        raise given.refusal("rope.scaling.type")
    if kind == "yarn":
        scaling |= {key: given.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow")}
        given.require("rope.scaling.yarn_ext_factor", 1)
        # One key holds either the whole gain, which is above 1, or a correction of the usual gain.
        if gain := given.get("rope.scaling.yarn_attn_factor") or given.get("rope.scaling.attn_factor"):
            scaling["attention_factor" if gain > 1 else "attn_factor"] = gain
    if divisors := given.values("rope_freqs.weight"):
        scaling["divisors"] = divisors
    rotated = given.get("rope.dimension_count", config["head_dim"])
    return {
        "rope_scaling": scaling | {"original_max_position_embeddings": trained},
        "partial_rotary_factor": given.share_of(rotated, config["head_dim"]),
    }


def _describe_pooling(given: Settings, config: Config) -> dict[str, Any]:
    """Return sentence-transformers' pooling files by name, or nothing if the model does not pool."""
    if (pooling := given.get("pooling_type", PoolingType.NONE)) == PoolingType.NONE:
        return {}
    if pooling not in _POOLINGS:
        raise given.refusal("pooling_type")
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    return {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()
        ],
        "1_Pooling/config.json": {
            "pooling_mode": _POOLINGS[pooling],
            "embedding_dimension": config["hidden_size"],
        },
    }
