"""What a model that runs on transformers will need, from its config.json alone."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.formats.table import TRANSFORMERS_METHODS

_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MTModel")
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True, slots=True, kw_only=True)
class FallbackSpec:
    """The limits, size and abilities of a model that runs on transformers."""

    max_positions: int
    usual_context: int
    parameters: int  # An estimate, for a plain transformer.
    has_own_code: bool  # transformers does not know it, and it brings its code.
    is_paged: bool  # Its attention goes through transformers' interface, and it has no other state.
    can_shard: bool
    is_quantized: bool
    is_16_bit: bool  # Its weights are stored in bfloat16 or float16.
    is_recurrent: bool = False

    @property
    def lacks(self) -> tuple[str, ...]:
        """The features that this model loses by running on transformers."""
        own = ("sharding",) * (not self.can_shard) + ("prefix caching",) * (not self.is_paged)
        return (*own, "quantization", "LoRA adapters", "speculation", "the native decoder's speed")


def read_fallback_spec(checkpoint: Checkpoint, *, trust_remote_code: bool) -> FallbackSpec:
    """Return the context limits, estimated size and abilities of a checkpoint run on transformers.

    No model is loaded. Raise SetupError if transformers cannot generate text with it.
    """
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
            "which cannot be read for this model. Use its plain checkpoint."
        )
    if quantization and (missing := _missing_packages(TRANSFORMERS_METHODS[quantization.method])):
        raise SetupError(
            f"{checkpoint.folder / quantization.source}: this {quantization.name} checkpoint runs on "
            f"transformers, which needs more packages for it. Run: pip install {' '.join(missing)}"
        )
    has_own_code = needs_own_code(checkpoint, trust_remote_code=trust_remote_code)
    source = "" if has_own_code else _source_of(name)
    has_causal_class = re.search(r"class \w+(CausalLM|LMHeadModel)\(", source)
    if not (has_own_code or config.get("is_encoder_decoder") or has_causal_class):
        raise SetupError(
            f"{path}: the installed transformers cannot generate from text alone with model_type {name!r}."
        )
    others = {*config.get("layer_types", ())} - {"full_attention", "sliding_attention"}
    is_paged = "_supports_attention_backend = True" in source and "_is_stateful = True" not in source
    is_paged &= not others and not config.get("is_encoder_decoder")

    def first(*keys: str, default: Any = None) -> Any:
        """Return the value of the first of these config keys that holds an integer, or `default`."""
        return next((config[key] for key in keys if isinstance(config.get(key), int)), default)

    hidden = first("hidden_size", "n_embd", "n_embed", "d_model", default=1024)
    layers = first("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", default=24)
    layers *= 2 if config.get("is_encoder_decoder") else 1
    positions = first("max_position_embeddings", "max_seq_len", "n_positions", "context_length")
    # Without a table of positions, only a model's training bounds its context.
    is_bounded = positions and "relative_attention_num_buckets" not in config
    tables, mlp = 1 if config.get("tie_word_embeddings", True) else 2, 8 * hidden
    if size := first("moe_intermediate_size", "intermediate_size"):
        mlp = (
            3
            * size
            * max(
                first("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=1), 1
            )
        )
    return FallbackSpec(
        max_positions=positions if is_bounded else 2**31,
        usual_context=positions or first("seq_length", default=_DEFAULT_CONTEXT),
        parameters=hidden * (tables * first("vocab_size", default=0) + (4 * hidden + mlp) * layers),
        has_own_code=has_own_code,
        is_paged=is_paged,
        can_shard=is_paged and "base_model_tp_plan = {" in source,
        is_quantized=bool(quantization),
        is_16_bit=_stored_dtype(checkpoint) in ("bfloat16", "float16"),
    )


def _stored_dtype(checkpoint: Checkpoint) -> object:
    """Return the dtype that config.json gives for the weights, or None."""
    sections = (checkpoint.settings("config.json"), checkpoint.config)
    return next((each[key] for each in sections for key in ("dtype", "torch_dtype") if each.get(key)), None)


def _missing_packages(by_module: Mapping[str, str]) -> list[str]:
    """Return the packages whose modules are not installed, from a map of module to package."""

    def is_installed(module: str) -> bool:
        """Return whether a module, and each package above it, can be found."""
        parent = module.rpartition(".")[0]
        return (not parent or is_installed(parent)) and find_spec(module) is not None

    return [package for module, package in by_module.items() if not is_installed(module)]


def needs_own_code(checkpoint: Checkpoint, *, trust_remote_code: bool) -> bool:
    """Return whether the checkpoint needs its own Python code. Raise if so and that is not trusted."""
    config = checkpoint.config
    is_needed = "auto_map" in config and not _source_of(config["model_type"])
    if is_needed and not trust_remote_code:
        raise SetupError(
            f"{checkpoint.folder / 'config.json'}: transformers does not know model_type "
            f"{config['model_type']!r}, and the checkpoint brings code for it. "
            "If you trust that code, set model_init_kwargs.trust_remote_code to true."
        )
    return is_needed


def _source_of(model_type: str) -> str:
    """Return transformers' source text for a model type, or "". Importing it would load torch."""
    found = find_spec("transformers")
    assert found and found.origin
    models = Path(found.origin).parent / "models"
    mappings = (models / "auto/auto_mappings.py").read_text(encoding="utf-8")
    elsewhere = re.search(rf'\("{re.escape(model_type)}", "([a-z0-9_]+)"\)', mappings)
    folder = models / (elsewhere[1] if elsewhere else model_type.replace("-", "_"))
    files = (
        [*folder.glob("configuration_*.py"), *folder.glob("modeling_*.py")] if folder.parent == models else []
    )
    return "".join(file.read_text(encoding="utf-8") for file in files)
