"""What a sentence-transformers folder says to do before and after its encoder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aviary.errors import SetupError
from aviary.modeling.checkpoint import Checkpoint
from aviary.weights.snapshot import read_json

_POOLINGS = ("cls", "mean", "max", "lasttoken")


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingSpec:
    prefix: str  # The library's default prompt.
    prompts: Mapping[str, str]  # The prefixes by their names, such as "query".
    dense: tuple[str, ...]  # The folders of the layers that follow the pooling.
    lower_case: bool
    pooling: str
    pools_prefix: bool
    normalize: bool
    dimensions: int | None  # The vector is cut to this width, once it is normalized.
    width: int  # The width of the final vector.
    shorter_widths: Sequence[int]  # The widths that a Matryoshka model was trained to be cut to.
    max_tokens: int
    parameters: int  # An estimate, for a plain encoder.


def read_embedding_spec(checkpoint: Checkpoint) -> EmbeddingSpec:
    """Read a sentence-transformers folder's prompts, pooling and limits. Raise if unsupported."""
    folder = checkpoint.folder
    listed = [
        (entry["type"].rpartition(".")[2], entry["path"]) for entry in read_json(folder / "modules.json")
    ]
    modules, order = dict(listed), " ".join(kind for kind, _ in listed)
    if not re.fullmatch(r"Transformer Pooling( Dense)*( Normalize)?", order):
        raise SetupError(
            f"{folder} has the modules {order}. Supported: Transformer, Pooling, any Dense, and Normalize."
        )
    pooling = checkpoint.settings(str(Path(modules["Pooling"], "config.json")), required=True)
    modes = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, value in pooling.items()
        if key.startswith("pooling_mode_") and value
    ] or [str(pooling.get("pooling_mode"))]
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise SetupError(f"{folder} pools by {modes}. Supported: one of {', '.join(_POOLINGS)}.")
    encoder = checkpoint.settings("sentence_bert_config.json")
    if "message" in encoder.get("modality_config", ()):
        raise SetupError(
            f"{folder} passes its inputs through a chat template, which is not supported. To format them "
            "yourself, remove modality_config.message from sentence_bert_config.json."
        )
    model = checkpoint.settings("config_sentence_transformers.json")
    dense, config = tuple(path for kind, path in listed if kind == "Dense"), checkpoint.config
    width = pooling.get("embedding_dimension") or pooling.get("word_embedding_dimension")
    if dense:
        width = checkpoint.settings(f"{dense[-1]}/config.json", required=True).get("out_features")
    width = min(filter(None, (width or config.get("hidden_size"), model.get("truncate_dim"))), default=0)
    trained = config.get("matryoshka_dimensions") or (range(1, width) if config.get("is_matryoshka") else ())
    return EmbeddingSpec(
        prefix=(model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
        prompts=model.get("prompts") or {},
        dense=dense,
        lower_case=bool(encoder.get("do_lower_case")),
        pooling=modes[0],
        pools_prefix=pooling.get("include_prompt", True),
        normalize="Normalize" in modules,
        dimensions=model.get("truncate_dim"),
        width=width,
        shorter_widths=[each for each in trained if each < width],
        max_tokens=encoder.get("max_seq_length") or longest_input(checkpoint),
        parameters=estimate_parameters(checkpoint),
    )


def longest_input(checkpoint: Checkpoint) -> int:
    """Return the most tokens that an encoder accepts: the lower of its tokenizer's and config's limits.

    It is 512 if neither gives one.
    """
    limits = (
        checkpoint.tokenizer_config.get("model_max_length"),
        checkpoint.config.get("max_position_embeddings"),
    )
    # "No limit" is written as -1 or as 1e30.
    return min((int(limit) for limit in limits if limit and 0 < limit < 2**31), default=512)


def estimate_parameters(checkpoint: Checkpoint) -> int:
    """Estimate a model's parameter count from its config, as if it were a plain transformer."""
    config = checkpoint.config
    hidden = config.get("hidden_size") or config.get("d_model", 1024)
    layers = config.get("num_hidden_layers", 24) + config.get("decoder_layers", 0)
    return int(hidden * (config.get("vocab_size", 0) + 12 * hidden * layers))
