"""Builds one rank's engine from a config and a local checkpoint, and warms it up."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch

from aviary.config.schema import ModelConfig
from aviary.engine.core.drafting import RESERVED_DRAFTS
from aviary.engine.core.engine import GenerationEngine
from aviary.engine.core.images import ImageEncoder
from aviary.engine.core.scheduler import SCORED_TOKENS
from aviary.engine.devices import peak_bytes, pick_device, release_device_memory, with_own_gpu
from aviary.engine.footprint import choose_path, fallback_uses_kernels
from aviary.engine.identity import identify_weights
from aviary.engine.interface import AdapterLoader, Engine
from aviary.engine.kv_budget import KVBudget
from aviary.engine.limits import Limits, resolve_dtype, resolve_limits
from aviary.engine.plan import Runner
from aviary.engine.runners.decoder import DecoderRunner
from aviary.engine.runners.sampler import profile_scoring
from aviary.engine.spec_decode.loading import load_proposer
from aviary.engine.tasks import task_of
from aviary.engine.tiers.disk import DiskTier
from aviary.engine.tiers.store import TieredStore
from aviary.engine.trace import Trace
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import SetupError
from aviary.extras import missing_extra
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.kernels.interface import BatchLimits, Draw, Kernels
from aviary.kernels.select import select_kernels
from aviary.machine import format_bytes
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup
from aviary.modeling.lora.slots import LoraSlots
from aviary.modeling.packed import PackedWeights, stamp_inputs
from aviary.modeling.pretrained.fallback_spec import FallbackSpec
from aviary.modeling.shapes import ModelSpec
from aviary.modeling.vision.families import Vision, read_vision
from aviary.weights.fetch import fetch_adapters
from aviary.weights.snapshot import Progress

if TYPE_CHECKING:
    from aviary.modeling.pretrained.paged import PagedModel

_MIN_WANTED_STATES = 64
# Keeps each memory claim alive as long as its engine.
_BUDGETS: WeakKeyDictionary[Engine, KVBudget] = WeakKeyDictionary()


def load_engine(
    config: ModelConfig,
    folder: Path,
    vocabulary: Vocabulary,
    *,
    threads: int,
    adapters: Sequence[Path] | None = None,
    group: RankGroup | None = None,
    progress: Progress = lambda *_: None,
    trace_folder: Path | None = None,
) -> Engine:
    """Load one rank's engine for a checkpoint in `folder`, ready to take jobs.

    Without `adapters`, their folders are fetched here.
    """
    config, group = with_own_gpu(config), group or RankGroup()
    device, settings = pick_device(config), config.engine_config
    if (task := task_of(config, checkpoint := Checkpoint(folder))) == "transcribe":
        # Imported late, because it needs the audio extra.
        from aviary.engine.runners.speech import SpeechEngine

        return SpeechEngine(config, folder, device, threads, vocabulary)
    if task != "generate":
        from aviary.engine.runners.pooling import PoolingEngine

        return PoolingEngine(config, folder, device, threads, vocabulary)
    runner: Runner
    proposer = encoder = rehearse_image = None
    adapters = fetch_adapters(settings, weights=True) if adapters is None else adapters
    try:
        if isinstance(spec := choose_path(config, checkpoint).spec, FallbackSpec):
            runner, limits, budget = _load_fallback(
                config, folder, spec, group, threads, len(vocabulary.pieces)
            )
        elif settings.runner == "jax":
            from aviary.engine.runners.jax_runner import JaxDecoder, JaxRunner, start_kernels

            on_jax = start_kernels(config, resolve_dtype(config), group)
            whole = JaxDecoder(folder, on_jax, settings.model_init_kwargs, None, progress, adapters)
            proposer = load_proposer(config, folder, whole)
            limits, budget = _allocate(config, whole, whole.spec, group, folder, whole.spec.vocab_size)
            runner = JaxRunner(whole, group)
        else:
            kernels = select_kernels(resolve_dtype(config), threads, device)
            vision = None if missing_extra("vision") else read_vision(checkpoint)
            slots = LoraSlots(kernels, len(adapters), settings.max_loras, settings.max_lora_rank)
            decoder = Decoder(
                folder,
                kernels,
                settings.model_init_kwargs,
                group,
                progress,
                adapters,
                vision=vision,
                packed=_packed(config),
                lora_slots=slots if settings.lora_source else None,
            )
            if vision and not group.place.rank:
                encoder, rehearse_image = _load_encoder(config, folder, vision, threads)
            proposer = load_proposer(config, folder, decoder, group.place.rank)
            limits, budget = _allocate(
                config,
                decoder,
                decoder.spec,
                group,
                folder,
                decoder.spec.vocab_size,
                vision.whole_tokens if vision else 0,
                rehearse_image,
            )
            runner = DecoderRunner(decoder, group)
    except torch.OutOfMemoryError:
        size = torch.cuda.mem_get_info()[1] * config.scaling_config.num_gpus_per_worker
        raise SetupError(
            f"The model does not fit its {format_bytes(size)} of GPU memory. Raise "
            "scaling_config.num_workers or num_gpus_per_worker, set model_init_kwargs.quantize, "
            "or lower the scheduler.policy's token limits."
        ) from None
    trace = Trace() if group.place.rank else Trace(trace_folder, config.model_id)
    engine = GenerationEngine(
        runner,
        vocabulary,
        limits,
        proposer,
        trace,
        config.served_ids[1:],
        encoder,
        *_open_tiers(config, folder, adapters, runner, spec, limits, group),
    )
    _BUDGETS[engine] = budget
    return engine


def adapter_loader(engine: Engine) -> AdapterLoader:
    """Return the function that loads a LoRA adapter into a running native engine with a `lora_source`."""
    assert isinstance(engine, GenerationEngine) and isinstance(engine.runner, DecoderRunner)
    assert engine.runner.adapters
    return partial(engine.runner.adapters.load_adapter, engine.adapters)


def _open_tiers(
    config: ModelConfig,
    folder: Path,
    adapters: Sequence[Path],
    runner: Runner,
    spec: ModelSpec | FallbackSpec,
    limits: Limits,
    group: RankGroup,
) -> tuple[TieredStore | None, str]:
    """Return the store that offloads KV blocks to host memory and disk, or None, and a compatibility hash.

    The hash covers the weights, kernels and cache layout: engines with the same one can exchange blocks.
    Other ranks than 0, and models on transformers, get (None, ""). Every rank must call this.
    """
    tiers, scaling = config.engine_config.scheduler.cache_tiers, config.scaling_config
    kernels = group.collect(runner.kernels)
    if group.place.rank or isinstance(spec, FallbackSpec):
        return None, ""
    # LongRoPE's rotation of keys depends on the context length, so that is part of the identity.
    context = limits.context if "longrope" in repr(spec.layers) else 0
    made_by = (
        version("aviary-serve"),
        kernels,
        scaling.pipeline_stages,
        scaling.tpu,
        runner.cache_groups,
        context,
    )
    identity = sha256(
        repr((identify_weights(config, folder, adapters), spec.layers, made_by)).encode()
    ).hexdigest()
    disk = None
    if tiers.disk_gb:
        disk = DiskTier(
            config.model_id, repr([identity, stamp_inputs([folder, *adapters])]), int(tiers.disk_gb * 1e9)
        )
    return TieredStore(int(tiers.host_gb * 1e9), disk) if tiers.is_on else None, identity


def _packed(config: ModelConfig) -> PackedWeights:
    """Return the disk cache of weights in the kernels' layout, memory-mapped if replicas may reuse it."""
    may_share = config.deployment_config.on_demand or config.autoscaling.most_replicas > 1
    return PackedWeights(config.engine_config.source, is_mapped=may_share)


def _capacity(limits: Limits) -> BatchLimits:
    """Return the size of the largest batch that the scheduler can make under these limits."""
    decoding = limits.max_sequences + RESERVED_DRAFTS
    scored = min(limits.prefill_tokens, SCORED_TOKENS)
    return BatchLimits(
        limits.prefill_tokens + limits.whole_tokens + decoding, scored + decoding, limits.context
    )


def _allocate(
    config: ModelConfig,
    decoder: "Decoder | PagedModel",
    spec: ModelSpec | FallbackSpec,
    group: RankGroup,
    folder: Path,
    vocab_size: int,
    whole_tokens: int = 0,
    rehearse_image: Callable[[], None] | None = None,
) -> tuple[Limits, KVBudget]:
    """Size and allocate the KV cache, run a trial pass, and return the final limits and the memory claim.

    `whole_tokens` is how far a step may pass the prefill quota to finish an image. `rehearse_image` encodes
    the largest image, so that its memory can be set aside. Every rank of `group` must call this.
    """
    device = decoder.kernels.device
    wanted = resolve_limits(config, spec.max_positions, usual=spec.usual_context)
    decoder.free_passed_windows(wanted.context)
    layout, chunk = decoder.layout, wanted.prefill_tokens + whole_tokens
    groups = len(layout.groups)
    # Buffers, graphs, cuBLAS and NCCL take their share first. What they leave is measured.
    if device != "cpu":
        decoder.allocate(1, _capacity(replace(wanted, whole_tokens=whole_tokens)))
    # Also set aside the peak memory of an image and of log-probabilities, which only some requests take.
    scoring = partial(profile_scoring, _capacity(wanted).outputs, vocab_size, device)
    transient_bytes = sum(peak_bytes(work, device) for work in (scoring, rehearse_image) if work)
    column_bytes = max(groups * decoder.block_bytes, 1)  # A block's worth of tokens, in every layer.
    budget = KVBudget(
        config, device, -(-layout.sequence_blocks(wanted.context, chunk) // groups) * column_bytes
    )
    budget.bytes = decoder.kernels.cache_room(max(budget.bytes - transient_bytes, 0))
    slots = (
        group.minimum(_count_states(wanted, decoder.state_bytes, budget.bytes)) if spec.is_recurrent else 0
    )
    columns = group.minimum(max(budget.bytes - slots * decoder.state_bytes, 0) // column_bytes)
    if device != "cpu":
        decoder.release()
        release_device_memory()
    limits = resolve_limits(
        config,
        spec.max_positions,
        columns * BLOCK_TOKENS,
        usual=spec.usual_context,
        longest_in=lambda tokens: layout.longest_context(
            tokens // BLOCK_TOKENS * groups, wanted.context, chunk
        ),
    )
    limits = replace(limits, whole_tokens=whole_tokens)
    if slots:
        sequences = min(limits.max_sequences, (slots - RESERVED_DRAFTS) // 2)
        limits = replace(limits, max_sequences=sequences, state_slots=slots)
    budget.use(limits.kv_tokens // BLOCK_TOKENS * column_bytes + slots * decoder.state_bytes)
    decoder.allocate(limits.kv_tokens // BLOCK_TOKENS * groups, _capacity(limits), max(slots, 1))
    batch = make_batch([Chunk([0], 0, [0], outputs=1)])
    tables, places = batch.block_tables.repeat(groups, 0), batch.slots.repeat(groups, 0)
    logits = decoder.forward(batch._replace(block_tables=tables, slots=places))
    if not logits.isfinite().all():
        raise SetupError(f"{folder}: the model's logits are not finite. Check the weights and the dtype.")
    _warm_sampler(decoder.kernels, logits)
    return limits, budget


def _count_states(limits: Limits, state_bytes: int, budget: int) -> int:
    """Return how many recurrent state slots to keep, in up to half of `budget` bytes.

    There are always enough for one sequence and the drafts. Those not in use serve as the prefix cache.
    """
    wanted = max(3 * limits.max_sequences + RESERVED_DRAFTS, _MIN_WANTED_STATES)
    return max(min(wanted, budget // 2 // max(state_bytes, 1)), 2 + RESERVED_DRAFTS)


def _warm_sampler(kernels: Kernels[Any], logits: torch.Tensor) -> None:
    """Sample once, so that a GPU compiles the kernel now and not for the first request."""
    if logits.numel():
        kernels.sample(logits, [Draw(0, 0, 0, 1, 0, 1, 0)])


def _load_encoder(
    config: ModelConfig, folder: Path, vision: Vision, threads: int
) -> tuple[ImageEncoder, Callable[[], None]]:
    """Load the vision tower. Return its encoder, and a function that encodes the largest image."""
    from aviary.modeling.vision.tower import Tower

    tower = Tower(folder, vision, resolve_dtype(config), pick_device(config), threads)
    return ImageEncoder(
        tower, vision.whole_tokens, partial(torch.set_num_threads, threads)
    ), tower.profile_largest_image


def _load_fallback(
    config: ModelConfig, folder: Path, spec: FallbackSpec, group: RankGroup, threads: int, vocab_size: int
) -> tuple[Runner, Limits, KVBudget]:
    """Load a model on transformers, and return its runner, its limits and its memory claim.

    It uses the paged KV cache if it can, or else its own.
    """
    from aviary.engine.runners.fallback import FallbackRunner
    from aviary.modeling.pretrained.fallback import FallbackModel
    from aviary.modeling.pretrained.loading import load_generator
    from aviary.modeling.pretrained.on_kernels import move_matrices_to_kernels
    from aviary.modeling.pretrained.paged import PagedModel

    device, ranks = pick_device(config), group.place.workers
    if fallback_uses_kernels(config, spec):
        attention = samplers = select_kernels("bfloat16", threads)
        loaded = load_generator(folder, "auto", device, has_own_code=spec.has_own_code)
        move_matrices_to_kernels(loaded, attention)
    else:
        dtype = resolve_dtype(config, fallback=True)
        # The native kernels' idle threads would spin on the cores that torch needs.
        attention, samplers = select_kernels(dtype, 1, device), select_kernels("bfloat16", 1, device)
        torch.set_num_threads(threads)
        loaded = load_generator(folder, dtype, device, has_own_code=spec.has_own_code, ranks=ranks)
    _warm_sampler(samplers, samplers.new_program(BatchLimits(1, 1, 1)).buffer(vocab_size, logits=True))
    if spec.is_paged and (paged := PagedModel(loaded, samplers, attention, vocab_size)).adopt():
        limits, budget = _allocate(config, paged, spec, group, folder, vocab_size)
        return DecoderRunner(paged, group), limits, budget
    if ranks > 1:
        raise SetupError(
            f"{folder}: this model's attention cannot use the paged cache, so it cannot be sharded. "
            "Set scaling_config.num_workers to 1."
        )
    model = FallbackModel(loaded)
    # A step holds the keys and values three times over, each padded to at most twice their size.
    token_bytes = 6 * model.token_bytes
    budget = KVBudget(
        config,
        device,
        token_bytes * resolve_limits(config, spec.max_positions, usual=spec.usual_context).context,
    )
    affordable = budget.bytes // token_bytes if token_bytes else None
    limits = resolve_limits(config, spec.max_positions, affordable, usual=spec.usual_context)
    budget.use(limits.kv_tokens * token_bytes)
    return FallbackRunner(model, samplers, _capacity(limits), vocab_size), limits, budget
