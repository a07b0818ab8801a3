"""Translates vLLM's engine arguments, which RayLLM and Ray Serve LLM pass on as `engine_kwargs`."""

from aviary.config.dialects.ray_options import AUTOSCALING, GPUS
from aviary.config.dialects.translation import Translation
from aviary.config.dialects.weights import INIT, require_own_tokenizer, translate_quantization

POLICY = "engine_config.scheduler.policy"
_DEFAULTS = "engine_config.generation.generate_kwargs"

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
# Each reason, and the options that are dropped for it.
_NEEDLESS = {
    "Aviary has its own limits and cache for images": """
        limit_mm_per_prompt language_model_only mm_processor_cache_gb mm_processor_cache_type
        mm_encoder_tp_mode mm_encoder_attn_backend mm_shm_cache_max_object_size_mb
        disable_mm_preprocessor_cache disable_chunked_mm_input skip_mm_profiling""",
    "the chat template says how tools and reasoning are written": """
        enable_auto_tool_choice enable_reasoning reasoning_parser reasoning_parser_plugin tool_call_parser
        tool_parser_plugin chat_template_content_format""",
    "adapters are listed under engine_config.lora_adapters": """
        enable_lora max_cpu_loras max_lora_rank max_loras fully_sharded_loras specialize_active_lora""",
    "a request that has no seed gets a random one": "seed",
    "Aviary always does that": """
        enable_prompt_tokens_details enable_request_id_headers exclude_tools_when_tool_choice_none
        disable_fastapi_docs""",
    "Aviary's keys take turns, and `priority` orders the requests of each": "scheduling_policy",
    "Aviary has its own metrics": """
        aggregate_engine_logging cudagraph_metrics enable_logging_iteration_details enable_mfu_metrics
        enable_server_load_tracking kv_cache_metrics kv_cache_metrics_sample show_hidden_metrics_for_version
        disable_log_requests disable_log_stats enable_log_requests""",
    "it tunes vLLM, and cannot change an answer": """
        all2all_backend api_server_count async_scheduling attention_backend block_size compilation_config
        cuda_graph_sizes cudagraph_capture_sizes data_parallel_backend disable_cascade_attn
        disable_custom_all_reduce disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
        distributed_executor_backend distributed_timeout_seconds enable_chunked_prefill enable_dbo enable_eplb
        enable_expert_parallel enable_flashinfer_autotune enable_sleep_mode enforce_eager eplb_config
        expert_placement_strategy gdn_prefill_backend guided_decoding_backend kernel_config linear_backend
        long_prefill_token_threshold mamba_backend mamba_block_size mamba_cache_mode
        max_cudagraph_capture_size max_long_partial_prefills max_num_partial_prefills max_paddings
        max_parallel_loading_workers max_seq_len_to_capture model_loader_extra_config moe_backend numa_bind
        num_scheduler_steps optimization_level performance_mode preemption_mode prefix_caching_hash_algo
        renderer_num_workers safetensors_load_strategy stream_interval swap_space tokenizer_pool_extra_config
        tokenizer_pool_size use_tqdm_on_load use_v2_block_manager max_context_len_to_capture""",
}
# These are dropped if they have vLLM's default, or another value that changes nothing here.
_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "mamba_cache_dtype": ("auto",),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "max_logprobs": tuple(range(21)),
    "model_impl": ("auto", "vllm"),
    "response_role": ("assistant",),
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
    """Rewrite the vLLM options in `section` as Aviary's keys, and remove the section.

    Options with no effect here are dropped, and unsupported ones raise SetupError. The caller must already
    have taken out max_num_seqs and the tensor and pipeline parallel sizes.
    """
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
    _translate_overrides(file, section)
    _translate_generation_config(file, f"{section}.override_generation_config")
    for why, names in _NEEDLESS.items():
        for name in names.split():
            file.drop(f"{section}.{name}", why)
    for name, (reason, allowed) in _REFUSED.items():
        file.refuse_if_set(f"{section}.{name}", reason, allowed)
    for name, value in list(file.section(section).items()):
        is_switched_off = value is False and str(name).startswith(("enable_", "disable_", "skip_", "trust_"))
        if is_switched_off or value in _IDLE_VALUES.get(name, ()):
            file.drop(f"{section}.{name}", "with that value it changes nothing")
        elif value is not None:
            file.refuse(f"{section}.{name}", "this option of vLLM's is not supported; remove it")
    file.pop(section)


def _translate_overrides(file: Translation, section: str) -> None:
    """Move vLLM's hf_overrides, rope_theta and rope_scaling to `config_overrides`."""
    overrides = f"{INIT}.config_overrides"
    file.move(f"{section}.hf_overrides", overrides)
    file.move(f"{section}.rope_theta", f"{overrides}.rope_theta")
    if isinstance(file.get(f"{section}.rope_scaling"), dict):
        file.move(f"{section}.rope_scaling", f"{overrides}.rope_scaling")


def _translate_generation_config(file: Translation, key: str) -> None:
    """Rewrite `override_generation_config` as the model's sampling defaults."""
    if given := file.section(key):
        names = {"max_new_tokens": "max_tokens"}
        file.replace(key, {f"{_DEFAULTS}.{names.get(name, name)}": value for name, value in given.items()})
    file.pop(key)


def _translate_task(file: Translation, section: str) -> None:
    """Rewrite vLLM's `task` or `runner` as `engine_config.task`."""
    for key in (f"{section}.task", f"{section}.runner"):
        if (task := file.read(key, str)) in (None, "auto", "pooling"):
            file.drop(key, "the checkpoint says what it does")
        elif task not in _TASKS:
            file.refuse(key, f"{task} is not supported; a model generates, embeds, scores or transcribes")
        else:
            file.replace(key, {"engine_config.task": _TASKS[task]})


def _translate_device(file: Translation, key: str) -> None:
    """Rewrite vLLM's `device` as `num_gpus_per_worker`."""
    if (device := file.read(key, str)) not in (None, "auto", "cpu", "cuda"):
        file.refuse(key, "must be auto, cpu or cuda")
    if device == "cpu" or (device == "cuda" and not file.has(GPUS)):
        file.replace(key, {GPUS: int(device == "cuda")})
    file.drop(key, "scaling_config.num_gpus_per_worker chooses the device")


def _translate_copies(file: Translation, key: str) -> None:
    """Rewrite vLLM's data_parallel_size by multiplying the replica counts by it."""
    if (copies := file.read(key, int) or 1) == 1:
        return file.drop(key)
    given = {
        name: file.read(name, int)
        for name in (f"{AUTOSCALING}.{each}_replicas" for each in ("min", "initial", "max"))
    }
    counts = {name: count * copies for name, count in given.items() if count is not None}
    return file.replace(key, {f"{AUTOSCALING}.min_replicas": copies} | counts)
