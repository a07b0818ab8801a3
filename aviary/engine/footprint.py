"""What a model will need, worked out from its config files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from aviary.config.schema import ModelConfig, ModelInit
from aviary.engine.limits import Limits, embedding_limits, refuse_native_keys, resolve_dtype, resolve_limits
from aviary.errors import SetupError
from aviary.kernels.select import forced_kernels
from aviary.modeling.lora.config import read_adapter_config
from aviary.modeling.pretrained.embedding_spec import is_embedding_model, read_embedding_spec
from aviary.modeling.pretrained.fallback_spec import LACKS, FallbackSpec, needs_own_code, read_fallback_spec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.spec import ModelSpec, NotNative, read_spec
from aviary.weights.fetch import fetch, fetch_adapters
from aviary.weights.snapshot import read_json, read_optional_json


@dataclass(frozen=True, slots=True)
class Footprint:
    task: Literal["chat", "complete", "embed"]  # The most that the model can be asked to do.
    limits: Limits  # With all the KV cache that the model could use.
    worker_bytes: tuple[int, ...]  # For each rank: its weights, and the KV cache that the file insists on.
    path: str = ""  # What runs it.
    lacks: tuple[str, ...] = ()  # What that cannot do.


class Choice(NamedTuple):
    spec: ModelSpec | FallbackSpec
    path: str


def choose_path(config: ModelConfig, folder: Path) -> Choice:
    reason = "AVIARY_KERNELS says so"
    if forced_kernels() != "transformers":
        try:
            return Choice(spec := read_spec(folder), f"native: {spec.name}")
        except NotNative as obstacle:
            reason = str(obstacle)
    fallback = read_fallback_spec(
        folder, trust_remote_code=config.engine_config.model_init_kwargs.trust_remote_code
    )
    refuse_native_keys(config, f"this model, which runs on transformers because {reason}")
    return Choice(fallback, f"transformers, because {reason}")


def estimate_footprint(config: ModelConfig) -> Footprint:
    """Fetches the config files, if need be."""
    engine = config.engine_config
    folder = fetch(engine, weights=False)
    if is_embedding_model(folder):
        encoder = read_embedding_spec(folder)
        needs_own_code(folder, trust_remote_code=engine.model_init_kwargs.trust_remote_code)
        limits = embedding_limits(config, encoder.max_tokens)
        return Footprint("embed", limits, (encoder.parameters * 4,), "transformers, as an embedding model")
    spec, path = choose_path(config, folder)
    limits = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    task: Literal["chat", "complete"] = (
        "chat" if engine.generation.prompt_format or _has_chat_template(folder) else "complete"
    )
    if isinstance(spec, FallbackSpec):
        size = spec.parameters * (4 if resolve_dtype(config, fallback=True) == "float32" else 2)
        return Footprint(task, limits, (size,), path, LACKS)
    return Footprint(task, limits, _native_bytes(config, spec, folder), path)


def _native_bytes(config: ModelConfig, spec: ModelSpec, folder: Path) -> tuple[int, ...]:
    engine = config.engine_config
    scaling = config.scaling_config
    policy = config.engine_config.scheduler.policy
    if spec.quantization and engine.model_init_kwargs.quantize == "int8":
        raise SetupError("The checkpoint has four bits already. Remove model_init_kwargs.quantize.")
    for adapter in fetch_adapters(engine, weights=False):
        read_adapter_config(adapter)
    kv_tokens = policy.max_batch_total_tokens or policy.max_total_tokens or 0
    places = (
        Place(rank, scaling.num_workers, scaling.pipeline_stages) for rank in range(scaling.num_workers)
    )
    sizes = [_shard_bytes(spec, place, engine.model_init_kwargs, kv_tokens) for place in places]
    if engine.draft:
        draft = fetch(engine.draft, weights=False)
        try:
            sizes[0] += _shard_bytes(read_spec(draft), Place(), engine.draft.model_init_kwargs, 0)
        except NotNative as obstacle:
            raise SetupError(f"speculation.model_id cannot be a draft model: {obstacle}.") from None
        _check_same_tokens(draft, folder, engine.draft.model_id)
    return tuple(sizes)


def _shard_bytes(spec: ModelSpec, place: Place, init: ModelInit, kv_tokens: int) -> int:
    shard, plain = plan_shard(spec, place), 4 if init.dtype == "float32" else 2
    layer_bytes, table_bytes = {None: (plain, plain), "int8": (1, 1), "int4": (4.5 / 8, 1)}[init.quantize]
    layer_bytes = 4.5 / 8 if spec.quantization else layer_bytes
    vector_bytes = spec.head_dim + 4 if init.kv_cache_dtype == "int8" else spec.head_dim * plain
    cache = kv_tokens * len(shard.layers) * 2 * len(shard.kv_heads) * vector_bytes
    return (
        int(shard.layer_parameters(spec) * layer_bytes) + shard.table_parameters(spec) * table_bytes + cache
    )


def _check_same_tokens(draft: Path, folder: Path, name: str) -> None:
    def tokens(checkpoint: Path) -> tuple[int, object]:
        path = checkpoint / "tokenizer.json"
        return read_spec(checkpoint).vocab_size, path.is_file() and read_json(path)["model"].get("vocab")

    if tokens(draft) != tokens(folder):
        raise SetupError(
            f"speculation.model_id: {name} has another vocabulary. Use a model of the same family."
        )


def _has_chat_template(folder: Path) -> bool:
    in_settings = read_optional_json(folder / "tokenizer_config.json").get("chat_template")
    return bool(in_settings) or (folder / "chat_template.jinja").is_file()
