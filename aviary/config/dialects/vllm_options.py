"""vLLM's engine arguments, which RayLLM and Ray Serve LLM pass on as `engine_kwargs`."""

from aviary.config.dialects.ray_options import AUTOSCALING, GPUS
from aviary.config.dialects.translation import Translation
from aviary.config.dialects.weights import INIT, require_own_tokenizer, translate_quantization

POLICY = "engine_config.scheduler.policy"

_RENAMED = {
    "revision": f"{INIT}.revision",
    "gpu_memory_utilization": "scaling_config.gpu_memory_utilization",
    "dtype": f"{INIT}.dtype",
    "trust_remote_code": f"{INIT}.trust_remote_code",
    "max_model_len": f"{POLICY}.max_total_tokens",
    "max_num_batched_tokens": f"{POLICY}.max_batch_prefill_tokens",
    "enable_prefix_caching": "engine_config.scheduler.prefix_caching",
}
OUR_KEYS = _RENAMED | {
    "max_num_seqs": "deployment_config.max_ongoing_requests",
    "tensor_parallel_size": "scaling_config.num_workers",
    "pipeline_parallel_size": "scaling_config.pipeline_stages",
    "quantization": f"{INIT}.quantize",
    "served_model_name": "engine_config.model_id",
}
_TASKS = {
    "generate": "generate",
    "embed": "embed",
    "embedding": "embed",
    "score": "rerank",
    "transcription": "transcribe",
}
_DTYPES = {"half": "float16", "float": "float32"}
_NEEDLESS = {
    "Aviary has its own limits and cache for images": (
        "limit_mm_per_prompt",
        "mm_processor_cache_gb",
        "language_model_only",
    ),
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
        "cuda_graph_sizes",
        "data_parallel_backend",
        "disable_cascade_attn",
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
        "max_num_partial_prefills",
        "max_paddings",
        "max_parallel_loading_workers",
        "max_seq_len_to_capture",
        "num_scheduler_steps",
        "swap_space",
        "tokenizer_pool_extra_config",
        "tokenizer_pool_size",
        "use_tqdm_on_load",
        "use_v2_block_manager",
    ),
}
_REFUSED: dict[str, tuple[str, list[object]]] = {
    "kv_cache_dtype": (f"set {INIT}.kv_cache_dtype to int8 for a smaller cache", ["auto"]),
    "load_format": ("safetensors files are read", ["auto", "safetensors", "runai_streamer"]),
    "tokenizer_mode": ("the checkpoint's fast tokenizer is used", ["auto"]),
    "generation_config": ("the checkpoint's is used; set generation.generate_kwargs", ["auto"]),
    "speculative_config": ("use engine_config.speculation", []),
    "hf_token": ("set HF_TOKEN where you start Aviary", []),
}


def translate_vllm_options(file: Translation, section: str) -> None:
    """The caller has taken those that concern workers and replicas."""
    if (dtype := file.read(f"{section}.dtype", str)) in _DTYPES:
        file.replace(f"{section}.dtype", {f"{INIT}.dtype": _DTYPES[dtype]})
    if file.get(f"{section}.max_model_len") in (-1, "auto"):
        file.drop(f"{section}.max_model_len", "by default the context is the longest that fits")
    _translate_task(file, section)
    _translate_device(file, f"{section}.device")
    _translate_copies(file, f"{section}.data_parallel_size")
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


def _translate_task(file: Translation, section: str) -> None:
    for key in (f"{section}.task", f"{section}.runner"):
        if (task := file.read(key, str)) in (None, "auto", "pooling"):
            file.drop(key, "the checkpoint says what it does")
        elif task not in _TASKS:
            file.refuse(key, f"{task} is not supported; a model generates, embeds, scores or transcribes")
        else:
            file.replace(key, {"engine_config.task": _TASKS[task]})


def _translate_device(file: Translation, key: str) -> None:
    if (device := file.read(key, str)) not in (None, "auto", "cpu", "cuda"):
        file.refuse(key, "must be auto, cpu or cuda")
    if device == "cpu" or (device == "cuda" and not file.has(GPUS)):
        file.replace(key, {GPUS: int(device == "cuda")})
    file.drop(key, "scaling_config.num_gpus_per_worker chooses the device")


def _translate_copies(file: Translation, key: str) -> None:
    """Each of vLLM's data-parallel ranks has a batch of its own, as a replica has."""
    if (copies := file.read(key, int) or 1) == 1:
        return file.drop(key)
    given = {
        name: file.read(name, int)
        for name in (f"{AUTOSCALING}.{each}_replicas" for each in ("min", "initial", "max"))
    }
    counts = {name: count * copies for name, count in given.items() if count is not None}
    return file.replace(key, {f"{AUTOSCALING}.min_replicas": copies} | counts)
