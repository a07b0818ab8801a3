"""What a model will need on vLLM, from its config files alone. vLLM itself decides when it starts."""

from contextlib import suppress
from dataclasses import replace

from aviary.config.schema import EngineConfig, ModelConfig, ModelInit
from aviary.engine.footprint import Footprint, estimate_from_checkpoint
from aviary.engine.limits import Limits, embedding_limits, resolve_limits
from aviary.engine.tasks import task_of
from aviary.engine.vllm.support import native_only
from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.pretrained.embedding_spec import estimate_parameters, read_embedding_spec
from aviary.modeling.vision.families import read_vision
from aviary.weights.fetch import fetch_adapters

_PROCESS_BYTES = 1_500_000_000  # The overhead of vLLM's server, engine and worker processes.
_CPU_CACHE_BYTES = 4 << 30  # On a CPU, vLLM would take nearly all memory, and touch it at once.
_SPARE_TOKENS = 256  # vLLM keeps one block for itself, and rounds down to blocks of up to 128 tokens.
_USUAL_POSITIONS = 2048
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "n_positions", "seq_length", "model_max_length")


def estimate_on_vllm(config: ModelConfig, checkpoint: Checkpoint) -> Footprint:
    """Estimate a model's limits and memory on vLLM. Raise SetupError if it needs what vLLM lacks."""
    engine, scaling = config.engine_config, config.scaling_config
    if lacking := native_only(config, checkpoint, fetch_adapters(engine, weights=False)):
        raise SetupError(f"Only Aviary's own engine has {lacking[0]}. Remove that, or `runner: vllm`.")
    if checkpoint.quantization and engine.model_init_kwargs.quantize:
        raise SetupError("The checkpoint is quantized already. Remove model_init_kwargs.quantize.")
    limits, size = expected_limits(config, checkpoint), weight_bytes(config, checkpoint)
    if not scaling.num_gpus_per_worker:
        size += cache_bytes(config, checkpoint) + _PROCESS_BYTES
    sizes, weight_format = (size,) * scaling.num_workers, checkpoint.weight_format
    if task_of(config, checkpoint) == "embed":
        return Footprint("embed", limits, sizes, "vLLM, as an embedding model", (), weight_format)
    chats = engine.generation.prompt_format or engine.generation.chat_template or checkpoint.chat_template
    is_blind = "vision_config" in checkpoint.settings("config.json") and not read_vision(checkpoint)
    lacks = ("beam search", "typical_p", "watermark") + ("images",) * is_blind
    return Footprint("chat" if chats else "complete", limits, sizes, "vLLM", lacks, weight_format)


def expected_limits(config: ModelConfig, checkpoint: Checkpoint) -> Limits:
    """Return the limits that a model should have on vLLM, before that has started."""
    if task_of(config, checkpoint) == "embed":
        return embedding_limits(config, read_embedding_spec(checkpoint).max_tokens)
    positions = next(filter(None, map(checkpoint.config.get, _POSITION_KEYS)), _USUAL_POSITIONS)
    # Scaled RoPE reaches past the table's length. vLLM refuses a context that is too long, and says why.
    return resolve_limits(config, config.engine_config.scheduler.policy.max_total_tokens or positions)


def reported_limits(config: ModelConfig, expected: Limits, context: int, kv_tokens: int) -> Limits:
    """Return the `expected` limits, updated with the context and KV cache size that vLLM has reported."""
    if not expected.kv_tokens:  # An embedding model has no KV cache.
        return replace(
            expected, context=min(expected.context, context), max_input=min(expected.max_input, context)
        )
    max_input = min(config.engine_config.scheduler.policy.max_input_length or context, context - 1)
    return replace(expected, context=context, max_input=max_input, kv_tokens=kv_tokens)


def weight_bytes(config: ModelConfig, checkpoint: Checkpoint) -> int:
    """Estimate one worker's share of the weights."""
    init = config.engine_config.model_init_kwargs
    plain = ModelInit(dtype=init.dtype, trust_remote_code=init.trust_remote_code)
    index = checkpoint.settings("model.safetensors.index.json")
    size = index.get("metadata", {}).get("total_size") or 2 * estimate_parameters(checkpoint)
    with suppress(SetupError):  # Only vLLM knows this family, or this format.
        alone = ModelConfig(engine_config=EngineConfig(model_id=config.model_id, model_init_kwargs=plain))
        size = sum(estimate_from_checkpoint(alone, checkpoint).worker_bytes)
    return int(size * init.weight_bits / 16 / config.scaling_config.num_workers)


def cache_bytes(config: ModelConfig, checkpoint: Checkpoint) -> int:
    """Return the bytes of one worker's KV cache, or 0 to let vLLM size it from the memory that is left."""
    scaling, limits = config.scaling_config, expected_limits(config, checkpoint)
    token_bytes = _token_bytes(config, checkpoint)
    if config.engine_config.scheduler.policy.max_batch_total_tokens:
        tokens = limits.kv_tokens
    elif scaling.num_gpus_per_worker or scaling.gpu_memory_utilization:
        return 0
    else:
        tokens = max(min(limits.kv_tokens, _CPU_CACHE_BYTES // token_bytes), limits.context)
    return (tokens + _SPARE_TOKENS) * token_bytes


def _token_bytes(config: ModelConfig, checkpoint: Checkpoint) -> int:
    """Estimate the bytes of keys and values that one worker keeps for a token."""
    shape, scaling, init = checkpoint.config, config.scaling_config, config.engine_config.model_init_kwargs
    kinds = shape.get("layer_types") or ["attention"] * shape.get("num_hidden_layers", 32)
    layers = max(sum("attention" in kind and kind != "linear_attention" for kind in kinds), 1)
    heads = shape.get("num_attention_heads", 32)
    if latent := shape.get("kv_lora_rank"):
        values = latent + shape.get("qk_rope_head_dim", 0)
    else:
        width = scaling.num_workers // scaling.pipeline_stages
        own_heads = max((shape.get("num_key_value_heads") or heads) // width, 1)
        values = 2 * own_heads * (shape.get("head_dim") or shape.get("hidden_size", 4096) // heads)
    item_bytes = 1 if init.kv_cache_dtype == "int8" else 4 if init.dtype == "float32" else 2
    return int(-(-layers // scaling.pipeline_stages) * values * item_bytes)
