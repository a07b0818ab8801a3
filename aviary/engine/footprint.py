"""What a model will need, worked out from its config files alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from aviary.config.schema import ModelConfig
from aviary.engine.limits import Limits, embedding_limits, resolve_dtype, resolve_limits
from aviary.modeling.embedding_spec import is_embedding_model, read_embedding_spec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.spec import read_spec
from aviary.weights.snapshot import read_json


@dataclass(frozen=True, slots=True)
class Footprint:
    task: Literal["chat", "complete", "embed"]  # The most that the model can be asked to do.
    limits: Limits  # With all the KV cache that the model could use.
    worker_bytes: tuple[int, ...]  # For each rank: its weights, and the KV cache that the file insists on.


def estimate_footprint(config: ModelConfig, folder: Path) -> Footprint:
    if is_embedding_model(folder):
        encoder = read_embedding_spec(folder)
        return Footprint("embed", embedding_limits(config, encoder.max_tokens), (encoder.parameters * 4,))
    spec, scaling = read_spec(folder), config.scaling_config
    policy = config.engine_config.scheduler.policy
    kv_tokens = policy.max_batch_total_tokens or policy.max_total_tokens or 0
    item_bytes = 4 if resolve_dtype(config) == "float32" else 2
    sizes = []
    for rank in range(scaling.num_workers):
        shard = plan_shard(spec, Place(rank, scaling.num_workers, scaling.pipeline_stages))
        kv_items = kv_tokens * len(shard.layers) * 2 * len(shard.kv_heads) * spec.head_dim
        sizes.append((shard.parameters(spec) + kv_items) * item_bytes)
    chats = config.engine_config.generation.prompt_format or _has_chat_template(folder)
    return Footprint(
        "chat" if chats else "complete", resolve_limits(config, spec.max_positions), tuple(sizes)
    )


def _has_chat_template(folder: Path) -> bool:
    settings = folder / "tokenizer_config.json"
    in_settings = settings.is_file() and read_json(settings).get("chat_template")
    return bool(in_settings) or (folder / "chat_template.jinja").is_file()
