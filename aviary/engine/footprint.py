"""What a model will need, worked out from its config files alone."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from aviary.config.schema import ModelConfig, ModelInit
from aviary.engine.limits import Limits, embedding_limits, refuse_native_keys, resolve_dtype, resolve_limits
from aviary.errors import SetupError
from aviary.kernels.select import forced_kernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.lora.config import read_adapter_config
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.pretrained.fallback_spec import LACKS, FallbackSpec, needs_own_code, read_fallback_spec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.spec import ModelSpec, NotNative, read_spec
from aviary.weights.fetch import fetch, fetch_adapters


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


def choose_path(config: ModelConfig, checkpoint: Checkpoint) -> Choice:
    reason = "AVIARY_KERNELS says so"
    if forced_kernels() != "transformers":
        try:
            return Choice(spec := read_spec(checkpoint), f"native: {spec.name}")
        except NotNative as obstacle:
            reason = str(obstacle)
    fallback = read_fallback_spec(
        checkpoint, trust_remote_code=config.engine_config.model_init_kwargs.trust_remote_code
    )
    refuse_native_keys(config, f"this model, which runs on transformers because {reason}")
    return Choice(fallback, f"transformers, because {reason}")


def estimate_footprint(config: ModelConfig) -> Footprint:
    """Fetches the config files, if need be."""
    engine = config.engine_config
    checkpoint = Checkpoint(fetch(engine, weights=False))
    if checkpoint.is_embedding_model:
        encoder = read_embedding_spec(checkpoint)
        needs_own_code(checkpoint, trust_remote_code=engine.model_init_kwargs.trust_remote_code)
        limits = embedding_limits(config, encoder.max_tokens)
        return Footprint("embed", limits, (encoder.parameters * 4,), "transformers, as an embedding model")
    spec, path = choose_path(config, checkpoint)
    limits = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    chats = engine.generation.prompt_format or engine.generation.chat_template or checkpoint.has_chat_template
    task: Literal["chat", "complete"] = "chat" if chats else "complete"
    if isinstance(spec, FallbackSpec):
        size = spec.parameters * (4 if resolve_dtype(config, fallback=True) == "float32" else 2)
        return Footprint(task, limits, (size,), path, LACKS)
    return Footprint(task, limits, _native_bytes(config, spec, checkpoint), path)


def _native_bytes(config: ModelConfig, spec: ModelSpec, checkpoint: Checkpoint) -> tuple[int, ...]:
    engine = config.engine_config
    scaling = config.scaling_config
    policy = config.engine_config.scheduler.policy
    if spec.weight_format and engine.model_init_kwargs.quantize == "int8":
        raise SetupError("The checkpoint has four bits already. Remove model_init_kwargs.quantize.")
    for adapter in fetch_adapters(engine, weights=False):
        read_adapter_config(adapter)
    kv_tokens = policy.max_batch_total_tokens or policy.max_total_tokens or 0
    places = (
        Place(rank, scaling.num_workers, scaling.pipeline_stages) for rank in range(scaling.num_workers)
    )
    sizes = [_shard_bytes(spec, place, engine.model_init_kwargs, kv_tokens) for place in places]
    if engine.draft:
        draft = Checkpoint(fetch(engine.draft, weights=False))
        try:
            sizes[0] += _shard_bytes(read_spec(draft), Place(), engine.draft.model_init_kwargs, 0)
        except NotNative as obstacle:
            raise SetupError(f"speculation.model_id cannot be a draft model: {obstacle}.") from None
        _check_same_tokens(draft, checkpoint, engine.draft.model_id)
    return tuple(sizes)


def _shard_bytes(spec: ModelSpec, place: Place, init: ModelInit, kv_tokens: int) -> int:
    shard, plain = plan_shard(spec, place), 4 if init.dtype == "float32" else 2
    layer_bytes, table_bytes = {None: (plain, plain), "int8": (1, 1), "int4": (4.5 / 8, 1)}[init.quantize]
    layer_bytes = spec.weight_format.bits / 8 if spec.weight_format else layer_bytes
    vector_bytes = spec.head_dim + 4 if init.kv_cache_dtype == "int8" else spec.head_dim * plain
    cache = kv_tokens * len(shard.layers) * 2 * len(shard.kv_heads) * vector_bytes
    return (
        int(shard.layer_parameters(spec) * layer_bytes) + shard.table_parameters(spec) * table_bytes + cache
    )


def _check_same_tokens(draft: Checkpoint, checkpoint: Checkpoint, name: str) -> None:
    if draft.config["vocab_size"] != checkpoint.config["vocab_size"] or draft.tokens != checkpoint.tokens:
        raise SetupError(
            f"speculation.model_id: {name} has another vocabulary. Use a model of the same family."
        )
