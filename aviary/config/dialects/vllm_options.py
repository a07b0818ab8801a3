"""vLLM's engine arguments, which RayLLM and Ray Serve LLM pass on as `engine_kwargs`."""

from aviary.config.dialects.translation import Translation
from aviary.config.dialects.weights import INIT, require_own_tokenizer, translate_quantization

POLICY = "engine_config.scheduler.policy"

_RENAMED = {
    "revision": f"{INIT}.revision",
    "dtype": f"{INIT}.dtype",
    "trust_remote_code": f"{INIT}.trust_remote_code",
    "max_model_len": f"{POLICY}.max_total_tokens",
    "max_num_batched_tokens": f"{POLICY}.max_batch_prefill_tokens",
    "enable_prefix_caching": "engine_config.scheduler.prefix_caching",
}
_DTYPES = {"half": "float16", "float": "float32"}
_NEEDLESS = {
    "the KV budget is found at warm-up; max_batch_total_tokens sets it": ("gpu_memory_utilization",),
    "the checkpoint says what it does": ("task", "runner"),
    "the chat template says how tools and reasoning are written": (
        "enable_auto_tool_choice",
        "reasoning_parser",
        "tool_call_parser",
    ),
    "adapters are listed under engine_config.lora_adapters": (
        "enable_lora",
        "max_cpu_loras",
        "max_lora_rank",
        "max_loras",
    ),
    "a request that has no seed gets a random one": ("seed",),
    "it tunes vLLM, and cannot change an answer": (
        "async_scheduling",
        "block_size",
        "compilation_config",
        "disable_custom_all_reduce",
        "disable_log_requests",
        "disable_log_stats",
        "distributed_executor_backend",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_log_requests",
        "enforce_eager",
        "guided_decoding_backend",
        "max_context_len_to_capture",
        "max_paddings",
        "max_seq_len_to_capture",
        "num_scheduler_steps",
        "swap_space",
        "tokenizer_pool_extra_config",
        "tokenizer_pool_size",
    ),
}
_REFUSED: dict[str, tuple[str, list[object]]] = {
    "kv_cache_dtype": (f"set {INIT}.kv_cache_dtype to int8 for a smaller cache", ["auto"]),
    "load_format": ("safetensors files are read", ["auto", "safetensors", "runai_streamer"]),
    "tokenizer_mode": ("the checkpoint's fast tokenizer is used", ["auto"]),
    "data_parallel_size": ("use more replicas", [1]),
    "speculative_config": ("use engine_config.speculation", []),
    "hf_token": ("set HF_TOKEN where you start Aviary", []),
}


def translate_vllm_options(file: Translation, section: str) -> None:
    """The caller has taken those that concern workers and replicas."""
    if (dtype := file.read(f"{section}.dtype", str)) in _DTYPES:
        file.replace(f"{section}.dtype", {f"{INIT}.dtype": _DTYPES[dtype]})
    if file.get(f"{section}.max_model_len") in (-1, "auto"):
        file.drop(f"{section}.max_model_len", "by default the context is the longest that fits")
    for old, new in _RENAMED.items():
        file.move(f"{section}.{old}", new)
    translate_quantization(file, f"{section}.quantization", {"bitsandbytes": "int4"})
    require_own_tokenizer(file, f"{section}.tokenizer")
    for why, names in _NEEDLESS.items():
        for name in names:
            file.drop(f"{section}.{name}", why)
    for name, (reason, harmless) in _REFUSED.items():
        file.refuse_if_set(f"{section}.{name}", reason, harmless)
    for name, value in file.section(section).items():
        if value is not None:
            file.refuse(f"{section}.{name}", "this option of vLLM's is not supported; remove it")
    file.pop(section)
