"""What a model will need, worked out from its config files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from aviary.config.schema import ModelConfig, ModelInit
from aviary.engine.limits import Limits, embedding_limits, refuse_native_keys, resolve_dtype, resolve_limits
from aviary.errors import SetupError
from aviary.kernels.select import forced_kernels
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.formats.table import FourBitGroups
from aviary.modeling.lora.config import read_adapter_config
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.modeling.pretrained.fallback_spec import FallbackSpec, needs_own_code, read_fallback_spec
from aviary.modeling.shapes import LatentSpec, ModelSpec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.sizes import token_bytes, weight_bytes
from aviary.modeling.spec import NotNative, read_spec
from aviary.weights.fetch import fetch, fetch_adapters


@dataclass(frozen=True, slots=True)
class Footprint:
    task: Literal["chat", "complete", "embed"]  # The most that the model can be asked to do.
    limits: Limits  # With all the KV cache that the model could use.
    worker_bytes: tuple[int, ...]  # For each rank: its weights, and the KV cache that the file insists on.
    path: str = ""  # What runs it.
    lacks: tuple[str, ...] = ()  # What that cannot do.
    weight_format: str = "plain"


class Choice(NamedTuple):
    spec: ModelSpec | FallbackSpec
    path: str


_EMBEDDING_PATH = "transformers, as an embedding model"
_CLASSIFIERS = ("Classification", "ForQuestionAnswering", "RewardModel")


def name_path(checkpoint: Checkpoint) -> tuple[ModelSpec | None, str]:
    """Say what would run it, from its config alone."""
    if checkpoint.is_embedding_model:
        return None, _EMBEDDING_PATH
    if forced_kernels() == "transformers":
        return None, "transformers, because AVIARY_KERNELS says so"
    try:
        return (spec := read_spec(checkpoint)), f"native: {spec.name}"
    except NotNative as obstacle:
        return None, f"transformers, because {obstacle}"


def choose_path(config: ModelConfig, checkpoint: Checkpoint) -> Choice:
    if kind := next(
        (each for each in checkpoint.config.get("architectures", ()) if each.endswith(_CLASSIFIERS)), None
    ):
        raise SetupError(f"{checkpoint.folder / 'config.json'}: a {kind} does not generate text.")
    spec, path = name_path(checkpoint)
    if spec:
        return Choice(spec, path)
    fallback = read_fallback_spec(
        checkpoint, trust_remote_code=config.engine_config.model_init_kwargs.trust_remote_code
    )
    scaling = config.scaling_config
    sharding = {
        "scaling_config.num_workers": scaling.num_workers > 1 and not fallback.can_shard,
        "scaling_config.pipeline_stages": scaling.pipeline_stages > 1,
    }
    refuse_native_keys(config, f"this model, which runs on {path.replace(',', '', 1)}", sharding)
    return Choice(fallback, path)


def estimate_footprint(config: ModelConfig, folder: Path | None = None) -> Footprint:
    """Without a folder, it fetches the config files, if need be."""
    engine = config.engine_config
    checkpoint = Checkpoint(folder or fetch(engine, weights=False))
    if engine.task not in (None, able := "embed" if checkpoint.is_embedding_model else "generate"):
        raise SetupError(
            f"engine_config.task is {engine.task}, but this checkpoint can only {able}. "
            "An embedding model is one that sentence-transformers has saved."
        )
    if checkpoint.is_embedding_model:
        encoder = read_embedding_spec(checkpoint)
        needs_own_code(checkpoint, trust_remote_code=engine.model_init_kwargs.trust_remote_code)
        limits = embedding_limits(config, encoder.max_tokens)
        return Footprint("embed", limits, (encoder.parameters * 4,), _EMBEDDING_PATH)
    spec, path = choose_path(config, checkpoint)
    limits = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    chats = engine.generation.prompt_format or engine.generation.chat_template or checkpoint.chat_template
    task: Literal["chat", "complete"] = "chat" if chats else "complete"
    if isinstance(spec, FallbackSpec):
        workers = config.scaling_config.num_workers
        size = spec.parameters * (4 if resolve_dtype(config, fallback=True) == "float32" else 2)
        return Footprint(
            task, limits, (size // workers,) * workers, path, spec.lacks, checkpoint.weight_format
        )
    return Footprint(
        task, limits, _native_bytes(config, spec, checkpoint), path, (), checkpoint.weight_format
    )


def _native_bytes(config: ModelConfig, spec: ModelSpec, checkpoint: Checkpoint) -> tuple[int, ...]:
    engine = config.engine_config
    scaling = config.scaling_config
    policy = config.engine_config.scheduler.policy
    if engine.model_init_kwargs.kv_cache_dtype == "int8" and any(
        isinstance(each.mixer, LatentSpec) for each in spec.layers
    ):
        raise SetupError("Latent attention has no int8 cache. Remove model_init_kwargs.kv_cache_dtype.")
    if (
        spec.weight_format
        and not isinstance(spec.weight_format, FourBitGroups)
        and engine.model_init_kwargs.quantize
    ):
        raise SetupError("The checkpoint is quantized already. Remove model_init_kwargs.quantize.")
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
            if (small := read_spec(draft)).is_recurrent:
                raise NotNative("its recurrent layers cannot take a token back")
            sizes[0] += _shard_bytes(small, Place(), engine.draft.model_init_kwargs, 0)
        except NotNative as obstacle:
            raise SetupError(f"speculation.model_id cannot be a draft model: {obstacle}.") from None
        _check_same_tokens(draft, checkpoint, engine.draft.model_id)
    return tuple(sizes)


def _shard_bytes(spec: ModelSpec, place: Place, init: ModelInit, kv_tokens: int) -> int:
    shard = plan_shard(spec, place)
    return weight_bytes(spec, shard, init) + kv_tokens * token_bytes(spec, shard, init)


def _check_same_tokens(draft: Checkpoint, checkpoint: Checkpoint, name: str) -> None:
    sizes_differ = draft.config["vocab_size"] != checkpoint.config["vocab_size"]
    if draft.tokens != checkpoint.tokens or (sizes_differ and not draft.tokens):
        raise SetupError(
            f"speculation.model_id: {name} has another vocabulary. Use a model of the same family."
        )
