"""What a model will need, worked out from its config files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aviary.config.schema import ModelConfig, ModelInit
from aviary.engine.limits import Limits, embedding_limits, resolve_limits
from aviary.errors import SetupError
from aviary.modeling.embedding_spec import is_embedding_model, read_embedding_spec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.spec import ModelSpec, read_spec
from aviary.weights.fetch import fetch
from aviary.weights.snapshot import read_json


@dataclass(frozen=True, slots=True)
class Footprint:
    task: Literal["chat", "complete", "embed"]  # The most that the model can be asked to do.
    limits: Limits  # With all the KV cache that the model could use.
    worker_bytes: tuple[int, ...]  # For each rank: its weights, and the KV cache that the file insists on.


def estimate_footprint(config: ModelConfig) -> Footprint:
    """Fetches the config files, if need be."""
    engine, scaling = config.engine_config, config.scaling_config
    folder = fetch(engine, weights=False)
    if is_embedding_model(folder):
        encoder = read_embedding_spec(folder)
        return Footprint("embed", embedding_limits(config, encoder.max_tokens), (encoder.parameters * 4,))
    spec, policy = read_spec(folder), engine.scheduler.policy
    kv_tokens = policy.max_batch_total_tokens or policy.max_total_tokens or 0
    places = (
        Place(rank, scaling.num_workers, scaling.pipeline_stages) for rank in range(scaling.num_workers)
    )
    sizes = [_shard_bytes(spec, place, engine.model_init_kwargs, kv_tokens) for place in places]
    if engine.draft:
        draft = fetch(engine.draft, weights=False)
        _check_same_tokens(draft, folder, engine.draft.model_id)
        sizes[0] += _shard_bytes(read_spec(draft), Place(), engine.draft.model_init_kwargs, 0)
    task = "chat" if engine.generation.prompt_format or _has_chat_template(folder) else "complete"
    return Footprint(task, resolve_limits(config, spec.max_positions), tuple(sizes))  # type: ignore[arg-type]


def _shard_bytes(spec: ModelSpec, place: Place, init: ModelInit, kv_tokens: int) -> int:
    shard, plain = plan_shard(spec, place), 4 if init.dtype == "float32" else 2
    layer_bytes, table_bytes = {None: (plain, plain), "int8": (1, 1), "int4": (4.5 / 8, 1)}[init.quantize]
    vector_bytes = spec.head_dim + 4 if init.kv_cache_dtype == "int8" else spec.head_dim * plain
    cache = kv_tokens * len(shard.layers) * 2 * len(shard.kv_heads) * vector_bytes
    return (
        int(shard.layer_parameters(spec) * layer_bytes) + shard.table_parameters(spec) * table_bytes + cache
    )


def _check_same_tokens(draft: Path, folder: Path, name: str) -> None:
    def tokens(checkpoint: Path) -> tuple[int, object]:
        path = checkpoint / "tokenizer.json"
        return read_spec(checkpoint).vocab_size, path.is_file() and read_json(path)["model"].get("vocab")

    if tokens(draft) != tokens(folder):
        raise SetupError(
            f"speculation.model_id: {name} has another vocabulary. Use a model of the same family."
        )


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    in_settings = settings.is_file() and read_json(settings).get("chat_template")
    return bool(in_settings) or (folder / "chat_template.jinja").is_file()
