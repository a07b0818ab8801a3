"""What a model will need, worked out from its config files alone."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from aviary.config.schema import ModelConfig
from aviary.engine.limits import Limits, embedding_limits, refuse_native_keys, resolve_dtype, resolve_limits
from aviary.engine.tasks import checkpoint_task, task_of
from aviary.errors import SetupError
from aviary.extras import missing_extra
from aviary.kernels.batch import blocks_for
from aviary.kernels.select import forced_kernels, instruction_sets
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.encoders.table import native_encoder
from aviary.modeling.formats.table import FourBitGroups
from aviary.modeling.lora.config import read_adapter_config
from aviary.modeling.pretrained.embedding_spec import estimate_parameters, read_embedding_spec
from aviary.modeling.pretrained.fallback_spec import FallbackSpec, needs_own_code, read_fallback_spec
from aviary.modeling.pretrained.rerank_spec import read_rerank_spec
from aviary.modeling.shapes import LatentSpec, ModelSpec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.sizes import block_bytes, lay_out_cache, weight_bytes
from aviary.modeling.spec import NotNative, find_draft_head, read_spec
from aviary.modeling.vision.families import read_vision
from aviary.weights.fetch import Commits, fetch, fetch_adapters, fetch_draft, pin_commits, resolve_commits
from aviary.weights.snapshot import MODEL, find_missing_or_damaged, fingerprint

_LORA_SLOT_BYTES = 70  # Roughly, for each layer, unit of rank and value of the hidden state.


@dataclass(frozen=True, slots=True)
class Footprint:
    """A model's task, limits and memory needs, estimated without loading it."""

    # The most that the model can be asked to do.
    task: Literal["chat", "complete", "embed", "rerank", "transcribe"]
    limits: Limits  # With all the KV cache that the model could use.
    worker_bytes: tuple[int, ...]  # For each rank: its weights, and the KV cache that the file insists on.
    path: str = ""  # What runs it, in words, such as "native: llama".
    lacks: tuple[str, ...] = ()  # The features that this path does not have.
    weight_format: str = "plain"
    revision: str = ""  # A commit of the Hub, or else a fingerprint of the weights if they are here.
    missing_extra: str | None = None  # Says which extra to install for the abilities that are off without it.
    commits: Commits = field(default_factory=dict)  # Every replica of a version fetches these.
    family: str = ""
    abilities: tuple[str, ...] = ()  # "vision" and "thinking", for clients that ask before they try.


class Choice(NamedTuple):
    """A model's spec, native or for transformers, and a phrase that says what runs it."""

    spec: ModelSpec | FallbackSpec
    path: str


def name_path(checkpoint: Checkpoint) -> tuple[ModelSpec | None, str]:
    """Decide whether a checkpoint runs on Aviary's own decoder or on transformers.

    Return its native decoder spec, or None if it has none, and a label for users such as "native: llama".
    """
    if (task := checkpoint_task(checkpoint)) != "generate":
        is_native = task == "transcribe" or native_encoder(checkpoint)
        return None, _other_path(checkpoint, task, is_native=bool(is_native))
    if forced_kernels() == "transformers":
        return None, "transformers, because AVIARY_KERNELS says so"
    try:
        return (spec := read_spec(checkpoint)), f"native: {spec.name}"
    except NotNative as obstacle:
        return None, f"transformers, because {obstacle}"


def choose_path(config: ModelConfig, checkpoint: Checkpoint) -> Choice:
    """Return a text generator's model spec, native or for transformers, with a label that says which.

    Raise SetupError if the config asks for something that this implementation lacks.
    """
    spec, path = name_path(checkpoint)
    if spec and config.engine_config.runner == "jax":
        _check_for_jax(config, spec)
        return Choice(spec, f"{path}, on JAX")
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


def fallback_uses_kernels(config: ModelConfig, spec: FallbackSpec) -> bool:
    """Return whether a model that runs on transformers will have its matrices on the CPU kernels."""
    dtype, scaling = config.engine_config.model_init_kwargs.dtype, config.scaling_config
    is_16_bit = dtype == "bfloat16" or (dtype == "auto" and spec.is_16_bit)
    has_one_cpu_worker = scaling.num_workers == 1 and not scaling.num_gpus_per_worker
    has_kernels = bool(instruction_sets()) and forced_kernels() != "torch"
    return is_16_bit and not spec.is_quantized and has_one_cpu_worker and has_kernels


def _check_for_jax(config: ModelConfig, spec: ModelSpec) -> None:
    """Raise SetupError if the architecture or the config needs what the JAX runner lacks."""
    engine, scaling = config.engine_config, config.scaling_config
    lacks = {
        "latent attention": any(isinstance(layer.mixer, LatentSpec) for layer in spec.layers),
        "recurrent layers": spec.is_recurrent,
        "model_init_kwargs.quantize but int8": engine.model_init_kwargs.quantize not in (None, "int8"),
        "speculation but ngram": engine.speculation and engine.speculation.method != "ngram",
        "scaling_config.pipeline_stages": scaling.pipeline_stages > 1,
        "scaling_config.num_gpus_per_worker": scaling.num_gpus_per_worker,
    }
    if needed := [name for name, is_needed in lacks.items() if is_needed]:
        raise SetupError(f"The JAX runner has no {needed[0]}. Remove engine_config.runner to use torch.")
    if missing := missing_extra("tpu"):
        raise SetupError(missing)


def at_commits(config: ModelConfig, commits: Commits) -> ModelConfig:
    """Return the config with its Hub revisions pinned to `commits`."""
    return config.model_copy(update={"engine_config": pin_commits(config.engine_config, commits)})


def estimate_footprint(
    config: ModelConfig,
    folder: Path | None = None,
    commits: Commits | None = None,
    estimate: Callable[[ModelConfig, Checkpoint], Footprint] | None = None,
) -> Footprint:
    """Estimate a model's task, limits and memory per worker from its config files, without loading it.

    Without a local `folder`, those files are fetched from the Hub, at `commits` or else at newly resolved
    revisions. `estimate` replaces the native engine's estimator, as for vLLM.
    """
    if not folder:
        commits = resolve_commits(config.engine_config, commits or {})
        config = at_commits(config, commits)
        folder = fetch(config.engine_config, weights=False)
    footprint = (estimate or estimate_from_checkpoint)(config, checkpoint := Checkpoint(folder))
    footprint = replace(
        footprint,
        commits=commits or {},
        family=checkpoint.config["model_type"],
        abilities=_abilities(config, checkpoint, footprint),
    )
    if folder.parent.name == "snapshots":
        return replace(footprint, revision=folder.name)
    return (
        footprint
        if find_missing_or_damaged(folder, MODEL, weights=True)
        else replace(footprint, revision=fingerprint(folder))
    )


def _abilities(config: ModelConfig, checkpoint: Checkpoint, footprint: Footprint) -> tuple[str, ...]:
    """Guess from a chat model's files whether it has "vision" and "thinking".

    Only its replica can probe its template to be sure.
    """
    if footprint.task != "chat":
        return ()
    generation = config.engine_config.generation
    template = str(generation.chat_template or checkpoint.chat_template).lower()
    sees = "vision_config" in checkpoint.config and "images" not in footprint.lacks
    reasons = bool(generation.reasoning_format) or "think" in template or "reasoning" in template
    return ("vision",) * sees + ("thinking",) * reasons


def estimate_from_checkpoint(config: ModelConfig, checkpoint: Checkpoint) -> Footprint:
    """Estimate a model's task, limits and memory per worker, without loading its weights."""
    engine = config.engine_config
    if (own := task_of(config, checkpoint)) != "generate":
        return _other_footprint(config, checkpoint, own)
    spec, path = choose_path(config, checkpoint)
    limits = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    chats = engine.generation.prompt_format or engine.generation.chat_template or checkpoint.chat_template
    task: Literal["chat", "complete"] = "chat" if chats else "complete"
    if isinstance(spec, FallbackSpec):
        workers = config.scaling_config.num_workers
        dtype = resolve_dtype(config, fallback=not fallback_uses_kernels(config, spec))
        size = spec.parameters * (4 if dtype == "float32" else 2)
        return Footprint(
            task, limits, (size // workers,) * workers, path, spec.lacks, checkpoint.weight_format
        )
    sees, is_jax = read_vision(checkpoint) is not None, engine.runner == "jax"
    missing = missing_extra("vision") if sees and not is_jax else None
    lacks, sizes = (
        ("images",) if missing or (sees and is_jax) else (),
        _native_bytes(config, spec, checkpoint),
    )
    return Footprint(task, limits, sizes, path, lacks, checkpoint.weight_format, missing_extra=missing)


def runs_natively(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    """Return whether an embedder or a reranker runs on Aviary's kernels rather than transformers.

    In float32, transformers is quicker than the torch reference. Raise SetupError for a language model that
    is to rerank but cannot run natively.
    """
    is_possible = native_encoder(checkpoint) is not None and forced_kernels() != "transformers"
    needs_head = not (checkpoint.is_classifier or checkpoint_task(checkpoint) == "embed")
    if needs_head and not is_possible:
        raise SetupError(f"{checkpoint.folder}: only a native family's language model can rerank.")
    has_kernels = config.scaling_config.num_gpus_per_worker or (
        resolve_dtype(config) == "bfloat16" and instruction_sets()
    )
    return is_possible and bool(has_kernels or needs_head or checkpoint.is_gguf or forced_kernels())


def _other_path(checkpoint: Checkpoint, task: str, *, is_native: bool) -> str:
    """Return the label, such as "transformers, as a reranker", of a model that generates no text."""
    kind = {"embed": "an embedding model", "rerank": "a reranker", "transcribe": "a speech model"}[task]
    return (
        f"native: {checkpoint.config['model_type']}, as {kind}" if is_native else f"transformers, as {kind}"
    )


def _other_footprint(
    config: ModelConfig, checkpoint: Checkpoint, task: Literal["embed", "rerank", "transcribe"]
) -> Footprint:
    """Estimate the limits and memory of a model that embeds, reranks or transcribes."""
    engine, is_native = config.engine_config, task == "transcribe" or runs_natively(config, checkpoint)
    if not is_native:
        needs_own_code(checkpoint, trust_remote_code=engine.model_init_kwargs.trust_remote_code)
    if task == "transcribe":
        if missing := missing_extra("audio"):
            raise SetupError(missing)
        longest = checkpoint.config["max_target_positions"]
    else:
        longest = (
            read_embedding_spec(checkpoint) if task == "embed" else read_rerank_spec(checkpoint, None)
        ).max_tokens
    size = estimate_parameters(checkpoint) * (2 if is_native else 4)
    limits, path = (
        embedding_limits(config, longest, is_native=is_native),
        _other_path(checkpoint, task, is_native=is_native),
    )
    return Footprint(task, limits, (size,), path, (), checkpoint.weight_format)


def _native_bytes(config: ModelConfig, spec: ModelSpec, checkpoint: Checkpoint) -> tuple[int, ...]:
    """Estimate each rank's memory in bytes on the native decoder. Raise SetupError if settings conflict.

    It covers the weights, any vision tower, draft model and LoRA slots, and the least KV cache that the
    config's token limits need. The config files of adapters and of a draft model are fetched and checked.
    """
    engine = config.engine_config
    scaling = config.scaling_config
    has_latent_attention = any(isinstance(layer.mixer, LatentSpec) for layer in spec.layers)
    if engine.model_init_kwargs.kv_cache_dtype == "int8" and has_latent_attention:
        raise SetupError("Latent attention has no int8 cache. Remove model_init_kwargs.kv_cache_dtype.")
    is_otherwise_quantized = spec.weight_format and not isinstance(spec.weight_format, FourBitGroups)
    if is_otherwise_quantized and engine.model_init_kwargs.quantize:
        raise SetupError("The checkpoint is quantized already. Remove model_init_kwargs.quantize.")
    if spec.weight_format and engine.model_init_kwargs.quantize in ("int8", "fp8"):
        raise SetupError("The checkpoint has four bits already. Remove model_init_kwargs.quantize.")
    for adapter in fetch_adapters(engine, weights=False):
        read_adapter_config(adapter)
    places = (
        Place(rank, scaling.num_workers, scaling.pipeline_stages) for rank in range(scaling.num_workers)
    )
    if engine.runner == "jax":  # Each host reads the whole model.
        return (_shard_bytes(config, replace(spec, weight_format=None), Place()),) * scaling.num_workers
    if engine.model_init_kwargs.quantize == "fp8" and not scaling.num_gpus_per_worker:
        raise SetupError("quantize: fp8 needs a GPU of compute capability 8.9 or more. Use int8.")
    sizes = [_shard_bytes(config, spec, place) for place in places]
    if engine.lora_source:
        slots = (
            engine.max_loras * engine.max_lora_rank * len(spec.layers) * spec.hidden_size * _LORA_SLOT_BYTES
        )
        sizes = [size + slots // scaling.num_workers for size in sizes]
    if vision := read_vision(checkpoint):
        sizes[0] += vision.parameters * (2 if scaling.num_gpus_per_worker else 4)
    if engine.speculation and engine.speculation.method in ("mtp", "eagle3"):
        _check_head(config, spec, checkpoint)
        sizes[0] += sum(sizes) // len(spec.layers)
    elif engine.draft:
        draft = Checkpoint(fetch_draft(engine, weights=False))
        try:
            if (small := read_spec(draft)).is_recurrent:
                raise NotNative("its recurrent layers cannot take a token back")
            sizes[0] += weight_bytes(small, plan_shard(small, Place()), engine.draft.model_init_kwargs)
        except NotNative as obstacle:
            raise SetupError(f"speculation.model_id cannot be a draft model: {obstacle}.") from None
        _check_same_tokens(draft, checkpoint, engine.draft.model_id)
    return tuple(sizes)


def _shard_bytes(config: ModelConfig, spec: ModelSpec, place: Place) -> int:
    """Return the bytes of one rank's weights, plus the least KV cache that the config's token limits need."""
    shard, init = plan_shard(spec, place), config.engine_config.model_init_kwargs
    policy = config.engine_config.scheduler.policy
    limits = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    layout = lay_out_cache(spec, place, limits.context)
    blocks = blocks_for(policy.max_batch_total_tokens or 0) * len(layout.groups)
    blocks = blocks or layout.sequence_blocks(policy.max_total_tokens or 0, limits.prefill_tokens)
    return weight_bytes(spec, shard, init) + blocks * block_bytes(spec, shard, init, layout)


def _has_draft_head(spec: ModelSpec, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint has a multi-token prediction (MTP) head that can be run.

    Tensor names decide if they are available, since fine-tunes drop the head and keep its config.
    """
    config = checkpoint.config
    pattern = config.get("mtp_hybrid_override_pattern") or config.get("mtp_layers_block_type") or "*E"
    if pattern not in ("*E", ["attention", "moe"], ["full_attention", "moe"]):
        return False
    if (names := checkpoint.tensor_names) is not None:
        return find_draft_head(spec, names) is not None
    is_named = any(map(config.get, ("num_nextn_predict_layers", "mtp_num_hidden_layers")))
    return is_named and spec.family.draft_head is not None


def _check_head(config: ModelConfig, spec: ModelSpec, checkpoint: Checkpoint) -> None:
    """Raise SetupError unless the configured MTP or EAGLE-3 draft head exists and fits the model."""
    engine = config.engine_config
    if config.scaling_config.pipeline_stages > 1:
        raise SetupError(
            "A draft head needs the states of all stages. Remove scaling_config.pipeline_stages."
        )
    if not engine.draft:
        if not _has_draft_head(spec, checkpoint):
            raise SetupError("The checkpoint has no multi-token head. Use another speculation.method.")
        return
    own = Checkpoint(fetch_draft(engine, weights=False))
    shape = [
        own.settings("config.json").get(key)
        for key in ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")
    ]
    if shape != ["llama", 1, spec.hidden_size, spec.vocab_size]:
        raise SetupError(
            f"speculation.model_id: {engine.draft.model_id} is no EAGLE-3 head for this model. It needs "
            f"one Llama layer of width {spec.hidden_size} and {spec.vocab_size} tokens, in the format of "
            "EAGLE or SpecForge."
        )


def _check_same_tokens(draft: Checkpoint, checkpoint: Checkpoint, name: str) -> None:
    """Raise SetupError if the draft model `name` has another vocabulary than the target."""
    sizes_differ = draft.config["vocab_size"] != checkpoint.config["vocab_size"]
    if draft.tokens != checkpoint.tokens or (sizes_differ and not draft.tokens):
        raise SetupError(
            f"speculation.model_id: {name} has another vocabulary. Use a model of the same family."
        )
