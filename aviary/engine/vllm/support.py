"""What vLLM cannot do for Aviary: settings of a model file, and parameters of a request."""

from collections.abc import Sequence
from pathlib import Path

from aviary.config.schema import ModelConfig
from aviary.engine.request import Job
from aviary.engine.tasks import task_of
from aviary.errors import UnsupportedParameter
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import read_embedding_spec
from aviary.weights.snapshot import ADAPTER

# On a GPU, a request past either of these would end vLLM's engine, and every other request with it.
MAX_BIASES, _MAX_STOP_TOKENS = 1024, 100
_MAX_TEMPERATURE = 2
MAX_LORA_RANK = 512


def native_only(config: ModelConfig, checkpoint: Checkpoint, adapters: Sequence[Path]) -> list[str]:
    """List the features that a model's config, checkpoint or adapters need, and that vLLM cannot serve."""
    engine, scaling = config.engine_config, config.scaling_config
    init, defaults = engine.model_init_kwargs, engine.generation.generate_kwargs
    task, quantization = task_of(config, checkpoint), checkpoint.quantization
    embedding = read_embedding_spec(checkpoint) if task == "embed" else None
    asked = {
        "reranking": task == "rerank",
        "transcription": task == "transcribe",
        "a GGUF file": quantization and quantization.method == "gguf",
        "an encoder-decoder model": task == "generate" and checkpoint.config.get("is_encoder_decoder"),
        "pooling without the prompt": embedding and not embedding.pools_prefix,
        "max pooling": embedding and embedding.pooling == "max",
        f"model_init_kwargs.quantize: {init.quantize}": init.quantize in ("int8", "int4"),
        "scheduler.cache_tiers": engine.scheduler.cache_tiers.is_on,
        "scaling_config.prefill": scaling.prefill,
        "generate_kwargs.typical_p": defaults.typical_p not in (None, 1),
        "generate_kwargs.watermark": defaults.watermark,
        f"generate_kwargs.temperature above {_MAX_TEMPERATURE}": (defaults.temperature or 0)
        > _MAX_TEMPERATURE,
        "generate_kwargs.min_p with speculation": defaults.min_p and engine.speculation,
    }
    for folder in adapters:
        settings = Checkpoint(folder).settings(ADAPTER.config)
        asked |= {
            f"an adapter with {key}": True for key in ("use_dora", "modules_to_save") if settings.get(key)
        }
    asked[f"an adapter of a rank above {MAX_LORA_RANK}"] = highest_rank(adapters) > MAX_LORA_RANK
    return [name for name, is_asked in asked.items() if is_asked]


def highest_rank(adapters: Sequence[Path]) -> int:
    """Return the largest LoRA rank among the adapters in these folders, or 0 if there are none."""
    settings = (Checkpoint(folder).settings(ADAPTER.config) for folder in adapters)
    ranks = (
        rank
        for adapter in settings
        for rank in (adapter.get("r", 8), *(adapter.get("rank_pattern") or {}).values())
    )
    return int(max(ranks, default=0))


def refuse_unsupported(job: Job, config: ModelConfig) -> None:
    """Raise UnsupportedParameter if a job has a sampling setting that vLLM cannot honour."""
    sampling, speculates = job.sampling, bool(config.engine_config.speculation)
    many_stops = sampling.min_tokens and len(sampling.stop_token_ids) > _MAX_STOP_TOKENS
    # With LoRA on, vLLM's engine dies if it scores a prompt in a step that has another request.
    engine = config.engine_config
    scores_with_lora = sampling.prompt_logprobs is not None and (engine.lora_adapters or engine.lora_source)
    refusals = (
        (
            "prompt_logprobs",
            scores_with_lora,
            "cannot score a prompt, as for `echo`, on a model with adapters",
        ),
        ("beam_width", sampling.beam_width > 1, "has no beam search"),
        ("typical_p", sampling.typical_p != 1, "has no typical sampling"),
        ("watermark", sampling.watermark, "lacks this watermark"),
        ("temperature", sampling.temperature > _MAX_TEMPERATURE, f"takes at most {_MAX_TEMPERATURE}"),
        ("logit_bias", len(sampling.logit_bias) > MAX_BIASES, f"takes at most {MAX_BIASES} tokens"),
        ("stop_token_ids", many_stops, f"takes at most {_MAX_STOP_TOKENS} beside min_tokens"),
        ("logit_bias", speculates and sampling.logit_bias, "cannot combine it with speculation"),
        ("min_p", speculates and sampling.min_p, "cannot combine it with speculation"),
    )
    for param, is_refused, reason in refusals:
        if is_refused:
            raise UnsupportedParameter(
                f"{param} cannot be honoured: {config.model_id} runs on vLLM, which {reason}.", param=param
            )
