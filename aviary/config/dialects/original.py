"""Translates the model files of Aviary 0.2, and of its successor, RayLLM 0.5."""

import re
from typing import Any

from aviary.config import schema
from aviary.config.dialects.ray_options import (
    AUTOSCALING,
    GPUS,
    limit_running,
    translate_autoscaling,
    translate_hand_made_resources,
)
from aviary.config.dialects.translation import Translation
from aviary.config.dialects.vllm_options import POLICY, translate_vllm_options
from aviary.config.dialects.weights import (
    INIT,
    MIRROR,
    ONLY_S3,
    require_own_tokenizer,
    translate_mirror,
    translate_quantization,
)

_GENERATION = "engine_config.generation"
_SAMPLING = f"{_GENERATION}.generate_kwargs"
_FORMAT = f"{_GENERATION}.prompt_format"
_VLLM = "engine_config.engine_kwargs"

_SAMPLING_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "ignore_eos_token": "ignore_eos",
}
_QUANTIZERS = {"bitsandbytes": "int8", "bitsandbytes-nf4": "int4", "bitsandbytes-fp4": "int4"}
_TOKEN_ID = re.compile(r"\s*\+?[0-9]{1,18}\s*")


def from_aviary(file: Translation) -> None:
    """Rewrite an Aviary 0.2 model file as ours, in place."""
    _translate_cluster_settings(file)
    file.drop(f"{INIT}.sharded", "several workers always share the weights")
    translate_quantization(file, f"{INIT}.quantize", _QUANTIZERS)
    _translate_policy(file)
    for old, new in _SAMPLING_NAMES.items():
        file.move(f"{_SAMPLING}.{old}", f"{_SAMPLING}.{new}")
    if file.read(f"{_SAMPLING}.do_sample", bool) is False:
        file.replace(f"{_SAMPLING}.do_sample", {f"{_SAMPLING}.temperature": 0})
    file.drop(f"{_SAMPLING}.do_sample", "any temperature above 0 samples")
    _translate_generation(file)
    if file.has(_FORMAT):
        file.default(f"{_FORMAT}.add_system_tags_even_if_message_is_empty", True)
        file.default(f"{_FORMAT}.strip_whitespace", False)
    file.drop_unknown(_FORMAT, schema.PromptFormat)
    file.drop_unknown(MIRROR, schema.S3Mirror)
    file.drop_unknown("engine_config", schema.EngineConfig)


def from_rayllm(file: Translation) -> None:
    """Rewrite a RayLLM 0.5 VLLMEngine file as ours, in place."""
    _translate_rayllm_engine(file, context=2048)
    file.drop("engine_config.tokenizer_id")
    for name in ("n", "best_of"):
        file.refuse_if_set(f"{_SAMPLING}.{name}", "send it with each request", [1])
    for name in ("logit_bias", "logprobs", "response_format", "top_logprobs"):
        file.refuse_if_set(f"{_SAMPLING}.{name}", "send it with each request")
    _translate_generation(file)


def from_rayllm_embedding(file: Translation) -> None:
    """Rewrite a RayLLM 0.5 EmbeddingEngine file as ours, in place."""
    _translate_rayllm_engine(file, context=512)
    require_own_tokenizer(file, "engine_config.tokenizer_id")
    for name in ("max_batch_size", "batch_wait_timeout_s"):
        file.drop(f"engine_config.{name}", "whatever is waiting is batched")
    file.drop("engine_config.optimize", "the model runs on PyTorch")


def _translate_rayllm_engine(file: Translation, *, context: int) -> None:
    """Rewrite the scaling and engine settings common to RayLLM's generation and embedding files.

    `context` is the context length that applies if the file sets none.
    """
    _translate_cluster_settings(file, f"{_VLLM}.max_num_seqs")
    file.drop("engine_config.model_type", "the checkpoint says what it does")
    file.refuse_if_set("engine_config.gcs_mirror_config", ONLY_S3)
    variables = "engine_config.env_vars_to_propogate"
    if others := set(file.read(variables, list[str]) or ()) - schema.HUB_TOKENS:
        file.refuse(
            variables, f"is not supported: set {min(others)} on the nodes, or in runtime_env.env_vars"
        )
    file.drop(variables, "the Hub token is always passed on")
    file.drop(f"{_VLLM}.tensor_parallel_size", "scaling_config.num_workers sets it")
    file.move("engine_config.max_total_tokens", f"{POLICY}.max_total_tokens")
    if file.has(f"{POLICY}.max_total_tokens"):
        file.drop(f"{_VLLM}.max_model_len", "max_total_tokens sets it")
    translate_vllm_options(file, _VLLM)
    file.default(f"{POLICY}.max_total_tokens", context)


def _translate_cluster_settings(file: Translation, *other_caps: str) -> None:
    """Translate the scaling, autoscaling, resource and S3 settings, and drop unknown keys.

    `other_caps` are further keys that limited the number of running requests.
    """
    limit_running(file, "deployment_config.max_concurrent_queries", *other_caps)
    translate_autoscaling(file)
    if file.has("scaling_config"):
        file.default(GPUS, 1)
        file.default("scaling_config.num_cpus_per_worker", 1)
    translate_hand_made_resources(file)
    translate_mirror(file)
    file.drop_unknown("", schema.ModelConfig)
    file.drop_unknown("scaling_config", schema.ScalingConfig)
    file.drop_unknown("deployment_config", schema.DeploymentConfig)
    file.drop_unknown(AUTOSCALING, schema.Autoscaling)


def _translate_policy(file: Translation) -> None:
    """Translate Aviary 0.2's scheduler policy, with its default token limits."""
    file.refuse_if_set(f"{POLICY}.type", "there is one policy", ["QuotaBasedTaskSelectionPolicy"])
    for name in ("waiting_served_ratio", "max_iterations_curr_batch"):
        file.drop(f"{POLICY}.{name}", "a new request joins the very next step")
    total, longest = f"{POLICY}.max_total_tokens", f"{POLICY}.max_input_length"
    file.default(total, 2048)
    max_input = max((file.read(total, int) or 0) - 1, 1)
    file.default(longest, min(1024, max_input))
    if (file.read(longest, int) or 0) > max_input:
        file.replace(longest, {longest: max_input}, "an answer needs room")


def _translate_generation(file: Translation) -> None:
    """Drop unknown generation keys, default the sampling to neutral values, and parse stop token ids."""
    file.drop_unknown(_GENERATION, schema.GenerationConfig)
    file.drop_unknown(_SAMPLING, schema.SamplingDefaults)
    # Left out, these would now come from the checkpoint.
    for name, neutral in {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}.items():
        file.default(f"{_SAMPLING}.{name}", neutral)
    key = f"{_GENERATION}.stopping_sequences"
    if isinstance(stops := file.get(key), list) and (read := list(map(_read_stop, stops))) != stops:
        file.replace(key, {key: read}, "a whole number is a token id")


def _read_stop(stop: Any) -> Any:
    """Turn a stop sequence's numeric strings into token ids, and unwrap a list of one."""
    if isinstance(stop, list):
        return _read_stop(stop[0]) if len(stop) == 1 else list(map(_read_stop, stop))
    return int(stop) if isinstance(stop, str) and _TOKEN_ID.fullmatch(stop) else stop
