"""Builds one rank's engine from a config and a local checkpoint, and warms it up."""

from pathlib import Path
from typing import Any

import torch

from aviary.config.schema import EngineConfig, ModelConfig
from aviary.engine.draft import DraftGuesser
from aviary.engine.engine import GenerationEngine
from aviary.engine.interface import Engine
from aviary.engine.limits import Limits, resolve_dtype, resolve_limits
from aviary.engine.speculation import MOST_ROWS, Guesser, NgramGuesser
from aviary.engine.trace import Trace
from aviary.engine.vocabulary import Vocabulary
from aviary.errors import SetupError
from aviary.kernels.batch import BLOCK_TOKENS, Chunk, make_batch
from aviary.kernels.interface import Kernels
from aviary.kernels.select import select_kernels
from aviary.machine import available_memory
from aviary.modeling.decoder import Decoder
from aviary.modeling.embedding_spec import is_embedding_model
from aviary.modeling.group import Group
from aviary.weights.fetch import fetch
from aviary.weights.snapshot import Progress

# Of the memory that is free once the weights are in. Other models and programs share a CPU's.
_KV_SHARE = {"cpu": 0.25, "cuda": 0.8}


def pick_device(config: ModelConfig) -> str:
    if not config.scaling_config.num_gpus_per_worker:
        return "cpu"
    if not torch.cuda.is_available():
        raise SetupError(
            "scaling_config.num_gpus_per_worker asks for a GPU, but torch finds none. Set it to 0."
        )
    torch.cuda.set_per_process_memory_fraction(float(config.scaling_config.num_gpus_per_worker))
    return "cuda"


def precision_of(config: ModelConfig) -> str:
    init = config.engine_config.model_init_kwargs
    return f"{resolve_dtype(config)} {init.quantize} {init.kv_cache_dtype}"


def load_engine(
    config: ModelConfig,
    folder: Path,
    vocabulary: Vocabulary,
    *,
    threads: int,
    group: Group | None = None,
    progress: Progress = lambda *_: None,
    trace_folder: Path | None = None,
) -> Engine:
    device, group = pick_device(config), group or Group()
    if is_embedding_model(folder):
        from aviary.engine.embedder import EmbeddingEngine  # transformers' models are slow to import.

        torch.set_num_threads(threads)
        return EmbeddingEngine(config, folder, device)
    kernels, settings = select_kernels(resolve_dtype(config), threads, device), config.engine_config
    decoder = Decoder(folder, kernels, settings.model_init_kwargs, group, progress)
    affordable_blocks = group.minimum(
        int(_free_memory(config, device) * _KV_SHARE[device]) // decoder.block_bytes
    )
    limits = resolve_limits(config, decoder.spec.max_positions, affordable_blocks * BLOCK_TOKENS)
    decoder.allocate(
        num_blocks=limits.kv_tokens // BLOCK_TOKENS,
        max_rows=limits.prefill_tokens + limits.max_sequences + MOST_ROWS,
        max_positions=limits.context,
    )
    logits = decoder.forward(make_batch([Chunk([0], 0, [0], outputs=1)]))
    if not logits.isfinite().all():
        raise SetupError(f"{folder}: the model's logits are not finite. Check the weights and the dtype.")
    if group.place.rank > 0:
        return GenerationEngine(decoder, group, vocabulary, limits, None, Trace())
    guesser = _load_guesser(settings, kernels, limits)
    return GenerationEngine(decoder, group, vocabulary, limits, guesser, Trace(trace_folder, config.model_id))


def _load_guesser(settings: EngineConfig, kernels: Kernels[Any], limits: Limits) -> Guesser | None:
    if not (draft := settings.draft):
        return NgramGuesser() if settings.speculation else None
    # The torch reference restores quantized weights at every step, which would only be slower.
    init = None if kernels.name == "torch" else draft.model_init_kwargs
    return DraftGuesser(Decoder(fetch(draft, weights=True), kernels, init), limits)


def _free_memory(config: ModelConfig, device: str) -> float:
    if device == "cpu":
        return available_memory()
    free, total = torch.cuda.mem_get_info()
    return min(free, total * config.scaling_config.num_gpus_per_worker - torch.cuda.memory_reserved())
