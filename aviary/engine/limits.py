"""A model's limits: what its file says, and otherwise what the checkpoint and the machine allow."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from aviary.config.schema import ModelConfig
from aviary.errors import SetupError
from aviary.kernels.batch import BLOCK_TOKENS
from aviary.kernels.select import instruction_sets

# On a CPU, matrix products are near their top speed by this many rows. Longer chunks only stall other
# streams.
_CPU_PREFILL_TOKENS = 256
# The quota while live streams decode. With their rows added, such a step is still compute-bound.
_CPU_SHARED_PREFILL_TOKENS, _AMX_SHARED_PREFILL_TOKENS = 64, 128
_GPU_PREFILL_TOKENS = 2048
_MAX_PREFILL_TOKENS = 4096  # Bounds the buffers. The quota is a ceiling, so a lower one honours it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """A loaded model's limits on one request, on a step's batch and on the KV cache.

    Lengths are in tokens.
    """

    context: int
    max_input: int
    kv_tokens: int
    prefill_tokens: int
    max_sequences: int
    state_slots: int = 0  # How many states its recurrent layers keep.
    whole_tokens: int = 0  # How far a step may pass `prefill_tokens`, to finish an image.
    shared_prefill_tokens: int = 0  # A lower quota for steps that live streams wait for.


def resolve_dtype(config: ModelConfig, *, fallback: bool = False) -> str:
    """Return the dtype to compute in: the configured one, or else bfloat16.

    With `fallback`, for a model that runs on torch rather than Aviary's kernels, a CPU defaults to float32.
    """
    if (dtype := config.engine_config.model_init_kwargs.dtype) != "auto":
        return dtype
    # torch's own bfloat16 products are slow on most CPUs.
    return "float32" if fallback and not config.scaling_config.num_gpus_per_worker else "bfloat16"


def resolve_limits(
    config: ModelConfig,
    max_positions: int,
    affordable_kv_tokens: int | None = None,
    *,
    usual: int = 0,
    longest_in: Callable[[int], int] = lambda kv_tokens: kv_tokens,
) -> Limits:
    """Work out a model's context length, KV cache size and batch limits. Raise SetupError on a conflict.

    Unless the config sets them, the context is `usual` or else `max_positions`, and the cache has at most
    `affordable_kv_tokens`. `longest_in` maps a cache size in tokens to the longest sequence that fits, which
    is longer with sliding windows.
    """
    policy, sequences = config.engine_config.scheduler.policy, config.deployment_config.max_ongoing_requests
    context = policy.max_total_tokens or usual or max_positions
    if context > max_positions:
        raise SetupError(
            f"The model has {max_positions} positions. Lower scheduler.policy.max_total_tokens to that."
        )
    kv_tokens = policy.max_batch_total_tokens or sequences * (context + -context % BLOCK_TOKENS)
    if not policy.max_batch_total_tokens and affordable_kv_tokens is not None:
        kv_tokens = min(kv_tokens, affordable_kv_tokens)
    kv_tokens -= kv_tokens % BLOCK_TOKENS
    longest = kv_tokens if policy.max_batch_total_tokens else longest_in(kv_tokens)
    if longest < (policy.max_total_tokens or min(BLOCK_TOKENS, context)):
        raise SetupError(
            f"The KV cache holds {longest} tokens, in blocks of {BLOCK_TOKENS}, "
            f"but one request may need {context}. "
            "Lower scheduler.policy.max_total_tokens, raise max_batch_total_tokens, or free some memory."
        )
    context = min(context, longest)
    if (policy.max_input_length or 0) >= context:
        raise SetupError(
            f"The context is {context} tokens. Lower scheduler.policy.max_input_length below that."
        )
    is_cpu = not (config.scaling_config.num_gpus_per_worker or config.scaling_config.tpu)
    default_prefill = _CPU_PREFILL_TOKENS if is_cpu else _GPU_PREFILL_TOKENS
    shared = _AMX_SHARED_PREFILL_TOKENS if "amx" in instruction_sets() else _CPU_SHARED_PREFILL_TOKENS
    return Limits(
        context=context,
        max_input=policy.max_input_length or context - 1,
        kv_tokens=kv_tokens,
        prefill_tokens=min(policy.max_batch_prefill_tokens or default_prefill, _MAX_PREFILL_TOKENS),
        max_sequences=sequences,
        shared_prefill_tokens=shared if is_cpu and not policy.max_batch_prefill_tokens else 0,
    )


def refuse_native_keys(config: ModelConfig, what: str, also: Mapping[str, object] = {}) -> None:
    """Raise SetupError if the config sets a key that only the native decoder honours.

    `what` describes the model, for the message. `also` adds keys, or exempts them with a false value.
    """
    engine = config.engine_config
    unused = {
        "scaling_config.num_workers": config.scaling_config.num_workers > 1,
        "engine_config.speculation": engine.speculation,
        "engine_config.runner": engine.runner == "jax",
        "scaling_config.prefill": config.scaling_config.prefill,
        "scheduler.cache_tiers": engine.scheduler.cache_tiers.is_on,
        "engine_config.lora_adapters": engine.lora_adapters,
        "engine_config.lora_source": engine.lora_source,
        "model_init_kwargs.quantize": engine.model_init_kwargs.quantize,
        "model_init_kwargs.kv_cache_dtype": engine.model_init_kwargs.kv_cache_dtype != "auto",
    }
    for key, given in {**unused, **also}.items():
        if given:
            raise SetupError(f"{key} does not apply to {what}. Remove it.")


def embedding_limits(config: ModelConfig, max_tokens: int, *, is_native: bool = False) -> Limits:
    """Return the limits of a model that embeds, reranks or transcribes: no answer, and no KV cache.

    Raise SetupError if its file has settings that apply only to generating text.
    """
    engine, policy = config.engine_config, config.engine_config.scheduler.policy
    also: dict[str, object] = {
        "engine_config.generation": "generation" in engine.model_fields_set,
        "scheduler.policy.max_batch_total_tokens": policy.max_batch_total_tokens,
    }
    also |= {"model_init_kwargs.quantize": None} if is_native else {}
    refuse_native_keys(config, "a model that does not generate text", also)
    context = min(policy.max_total_tokens or max_tokens, policy.max_input_length or max_tokens, max_tokens)
    return Limits(
        context=context,
        max_input=context,
        kv_tokens=0,
        prefill_tokens=policy.max_batch_prefill_tokens or _MAX_PREFILL_TOKENS,
        max_sequences=config.deployment_config.max_ongoing_requests,
    )
