"""What a sentence-transformers folder says to do with its encoder's output."""

from dataclasses import dataclass
from pathlib import Path

from aviary.errors import SetupError
from aviary.weights.snapshot import read_json

_POOLINGS = ("cls", "mean", "max", "lasttoken")


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbeddingSpec:
    pooling: str
    normalize: bool
    max_tokens: int
    parameters: int  # An estimate, for a plain encoder.


def is_embedding_model(folder: Path) -> bool:
    return (folder / "modules.json").is_file()


def read_embedding_spec(folder: Path) -> EmbeddingSpec:
    modules = {
        entry["type"].rpartition(".")[2]: entry["path"] for entry in read_json(folder / "modules.json")
    }
    if "Pooling" not in modules or modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise SetupError(
            f"{folder} has the modules {', '.join(modules)}. Supported: Transformer, Pooling and Normalize."
        )
    pooling = read_json(folder / modules["Pooling"] / "config.json")
    modes = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, value in pooling.items()
        if key.startswith("pooling_mode_") and value
    ] or [pooling.get("pooling_mode")]
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise SetupError(f"{folder} pools by {modes}. Supported: one of {', '.join(_POOLINGS)}.")
    config, settings = read_json(folder / "config.json"), folder / "sentence_bert_config.json"
    trained_length = read_json(settings).get("max_seq_length") if settings.is_file() else None
    hidden = config.get("hidden_size", 1024)
    return EmbeddingSpec(
        pooling=modes[0],
        normalize="Normalize" in modules,
        max_tokens=trained_length or config.get("max_position_embeddings", 512),
        parameters=hidden * (config.get("vocab_size", 0) + 12 * hidden * config.get("num_hidden_layers", 24)),
    )
