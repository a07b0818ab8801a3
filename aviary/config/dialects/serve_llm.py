"""Translates Ray Serve LLM's `LLMConfig` to a model file."""

from aviary.config.dialects.ray_options import (
    AUTOSCALING,
    GPUS,
    WORKER_RESOURCES,
    accelerator_resource,
    limit_running,
    translate_autoscaling,
)
from aviary.config.dialects.translation import Translation
from aviary.config.dialects.vllm_options import translate_vllm_options
from aviary.config.dialects.weights import MIRROR, ONLY_S3, require_own_tokenizer, translate_mirror

_LOADING = "model_loading_config"
_PLACEMENT = "placement_group_config"
_WORKERS = "scaling_config.num_workers"

_NEEDLESS = {
    "experimental_configs": "it tunes Ray Serve LLM's own router",
    "log_engine_metrics": "metrics are always kept",
    "deployment_config.name": "Aviary names its deployments",
    "deployment_config.logging_config": "Aviary writes its own log",
    "deployment_config.request_router_config": "Aviary routes by load and by prefix",
    "deployment_config.health_check_period_s": "health is checked every second",
    "deployment_config.graceful_shutdown_wait_loop_s": "a replica leaves as soon as it is idle",
}


def from_serve_llm(file: Translation) -> None:
    """Rewrite a Ray Serve LLM `LLMConfig` as our model file, in place."""
    file.refuse_if_set("llm_engine", "only vLLM's settings are read", ["vLLM"])
    for key in ("server_cls", "callback_config"):
        file.refuse_if_set(key, "Aviary runs its own engine")
    _translate_adapters(file)
    for key, why in _NEEDLESS.items():
        file.drop(key, why)
    _translate_source(file)
    file.move("runtime_env", "engine_config.runtime_env")
    _translate_replicas(file)
    translate_workers(file)
    _translate_placement(file)
    _translate_accelerator(file)
    translate_vllm_options(file, "engine_kwargs")


def _translate_adapters(file: Translation) -> None:
    """Rewrite `lora_config` as `lora_source` and its limits."""
    if not (source := file.get(key := "lora_config.dynamic_lora_loading_path")):
        return file.drop("lora_config", "it names no adapters")
    if "://" in str(source) and not str(source).startswith("s3://"):
        file.refuse(key, f"{str(source).partition('://')[0]}:// is not supported: {ONLY_S3}")
    file.move(key, "engine_config.lora_source")
    file.move("lora_config.max_num_adapters_per_replica", "engine_config.max_loras")
    file.move("engine_kwargs.max_lora_rank", "engine_config.max_lora_rank")
    return file.drop("lora_config", "downloads have timeouts and retries of their own")


def _translate_source(file: Translation) -> None:
    """Rewrite `model_loading_config` as the model's id, and its Hub id or S3 mirror."""
    if not file.section(_LOADING).get("model_id"):
        file.refuse(f"{_LOADING}.model_id", "this key is required")
    file.move(f"{_LOADING}.model_id", "engine_config.model_id")
    key = f"{_LOADING}.model_source"
    source = file.get(key)
    uri = str(source.get("bucket_uri") if isinstance(source, dict) else source)
    if "://" in uri and not uri.startswith("s3://"):
        file.refuse(key, f"{uri.partition('://')[0]}:// is not supported: {ONLY_S3}")
    if isinstance(source, dict):
        file.move(key, MIRROR)
    else:
        file.move(key, f"{MIRROR}.bucket_uri" if uri.startswith("s3://") else "engine_config.hf_model_id")
    translate_mirror(file)
    require_own_tokenizer(file, f"{_LOADING}.tokenizer_source")
    _finish(file, _LOADING, "model_id, model_source, tokenizer_source")


def _translate_replicas(file: Translation) -> None:
    """Rewrite `num_replicas`, the request limits and the autoscaling settings."""
    key, queue = "deployment_config.num_replicas", "deployment_config.max_queued_requests"
    if file.get(key) == "auto":
        file.default(f"{AUTOSCALING}.max_replicas", 100)
        file.drop(key, "autoscaling_config says the same")
    elif (count := file.read(key, int)) is not None:
        if file.section(AUTOSCALING):
            file.refuse(key, "cannot be combined with autoscaling_config; keep one")
        file.replace(key, {f"{AUTOSCALING}.min_replicas": count})
    if file.read(queue, int) == -1:
        file.replace(queue, {queue: 2**31 - 1}, "no limit")
    limit_running(file, "deployment_config.max_concurrent_queries", "engine_kwargs.max_num_seqs")
    translate_autoscaling(file)


def translate_workers(file: Translation) -> None:
    """Rewrite vLLM's tensor and pipeline parallel sizes as num_workers and pipeline_stages."""
    tensor, pipeline = "engine_kwargs.tensor_parallel_size", "engine_kwargs.pipeline_parallel_size"
    if (stages := file.read(pipeline, int)) is None:
        file.move(tensor, _WORKERS)
        return
    shards = file.read(tensor, int)
    workers = {_WORKERS: stages * (1 if shards is None else shards)}
    file.replace(pipeline, workers | {"scaling_config.pipeline_stages": stages})
    file.drop(tensor, "num_workers counts the shards of all stages")


def _translate_placement(file: Translation) -> None:
    """Rewrite `placement_group_config` as a placement strategy and per-worker resources."""
    file.move(f"{_PLACEMENT}.strategy", "scaling_config.placement_strategy")
    key = f"{_PLACEMENT}.bundle_per_worker"
    bundle = file.read(key, dict[str, float])
    if bundle is None and (bundles := file.read(f"{_PLACEMENT}.bundles", list[dict[str, float]])):
        key, bundle = f"{_PLACEMENT}.bundles", bundles[0]
        if bundles != [bundle] * len(bundles) or len(bundles) != (file.read(_WORKERS, int) or 1):
            file.refuse(key, "must be one for each worker, all alike; use bundle_per_worker")
    if bundle is not None:
        settings = {GPUS: bundle.pop("GPU", 0), "scaling_config.num_cpus_per_worker": bundle.pop("CPU", 0)}
        others = {WORKER_RESOURCES: bundle} if bundle else {}
        file.replace(key, {name: value for name, value in settings.items() if value or name == GPUS} | others)
    _finish(file, _PLACEMENT, "strategy, and either bundle_per_worker or bundles")


def _translate_accelerator(file: Translation) -> None:
    """Rewrite the accelerator's kind and type as a GPU count and a Ray resource."""
    kind, name = file.section("accelerator_config").get("kind"), file.read("accelerator_type", str)
    if kind not in (None, "cpu", "gpu"):
        file.refuse(
            "accelerator_config.kind",
            "must be cpu or gpu; for TPUs, set scaling_config.tpu in a file of ours",
        )
    if name and name.startswith("TPU"):
        file.refuse(
            "accelerator_type",
            "TPUs are not supported in such a file; in one of ours, set scaling_config.tpu",
        )
    if kind and not file.has(GPUS):
        file.replace("accelerator_config", {GPUS: int(kind == "gpu")})
    file.pop("accelerator_config")
    if name and name != "CPU" and file.get(GPUS) != 0:
        resources = file.section(WORKER_RESOURCES) | accelerator_resource("A10G" if name == "A10" else name)
        file.replace("accelerator_type", {WORKER_RESOURCES: resources})
        file.default(GPUS, 1)
    elif name:
        file.replace("accelerator_type", {GPUS: 0})
    file.pop("accelerator_type")


def _finish(file: Translation, key: str, known: str) -> None:
    """Remove the Ray Serve LLM section `key`, once translated. Raise SetupError if any key is left in it.

    `known` lists the valid keys, for the message.
    """
    for name, value in file.section(key).items():
        if value is not None:
            file.refuse(f"{key}.{name}", f"unknown key; the keys here are {known}")
    file.pop(key)
