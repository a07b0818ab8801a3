"""What a model that runs on transformers will need, from its config.json alone."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.formats.table import TRANSFORMERS_METHODS

LACKS = (
    "sharding",
    "prefix caching",
    "quantization",
    "LoRA adapters",
    "speculation",
    "Aviary's faster kernels",
)

_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MTModel")
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class FallbackSpec:
    max_positions: int
    usual_context: int
    parameters: int  # An estimate, for a plain transformer.
    has_own_code: bool  # transformers does not know it, and it brings its code.


def read_fallback_spec(checkpoint: Checkpoint, *, trust_remote_code: bool) -> FallbackSpec:
    path, config = checkpoint.folder / "config.json", checkpoint.config
    kinds, name = config.get("architectures", ()), config["model_type"]
    if not name:
        raise SetupError(f"{path} has no model_type.")
    if kinds and not any(kind.endswith(_GENERATING) for kind in kinds):
        raise SetupError(
            f"{path}: a {kinds[0]} does not generate text. For embeddings, use a sentence-transformers model."
        )
    if (quantization := checkpoint.quantization) and quantization.method not in TRANSFORMERS_METHODS:
        raise SetupError(
            f"{checkpoint.folder / quantization.source}: the weights are quantized by {quantization.name}, "
            "which cannot be read. Use the model's plain, AWQ or GPTQ checkpoint."
        )
    has_own_code = needs_own_code(checkpoint, trust_remote_code=trust_remote_code)

    def first(*keys: str, default: Any = None) -> Any:
        return next((config[key] for key in keys if isinstance(config.get(key), int)), default)

    hidden = first("hidden_size", "n_embd", "n_embed", "d_model", default=1024)
    layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", default=24)
    layers *= 2 if config.get("is_encoder_decoder") else 1
    positions = first("max_position_embeddings", "max_seq_len", "n_positions", "context_length")
    # Without a table of positions, only a model's training bounds its context.
    is_bounded = positions and "relative_attention_num_buckets" not in config
    return FallbackSpec(
        max_positions=positions if is_bounded else 2**31,
        usual_context=positions or first("seq_length", default=_DEFAULT_CONTEXT),
        parameters=hidden * (first("vocab_size", default=0) + 12 * hidden * layers),
        has_own_code=has_own_code,
    )


def needs_own_code(checkpoint: Checkpoint, *, trust_remote_code: bool) -> bool:
    """Raise if it does, and is not trusted."""
    config = checkpoint.config
    is_needed = "auto_map" in config and not _is_built_in(config["model_type"])
    if is_needed and not trust_remote_code:
        raise SetupError(
            f"{checkpoint.folder / 'config.json'}: transformers does not know model_type "
            f"{config['model_type']!r}, and the checkpoint brings code for it. "
            "If you trust that code, set model_init_kwargs.trust_remote_code to true."
        )
    return is_needed


def _is_built_in(model_type: str) -> bool:
    """Looks at the files: importing transformers' models would import torch."""
    found = find_spec("transformers")
    return bool(
        found
        and found.origin
        and (Path(found.origin).parent / "models" / model_type.replace("-", "_")).is_dir()
    )
