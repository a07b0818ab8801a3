"""What a model will need, worked out from its config files alone."""

from dataclasses import dataclass
from pathlib import Path

from aviary.config.schema import ModelConfig
from aviary.engine.limits import Limits, embedding_limits, resolve_dtype, resolve_limits
from aviary.modeling.embedding_spec import is_embedding_model, read_embedding_spec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.spec import read_spec


@dataclass(frozen=True, slots=True)
class Footprint:
    limits: Limits  # With all the KV cache that the model could use.
    worker_bytes: tuple[int, ...]  # For each rank: its weights, and the KV cache that the file insists on.


def estimate_footprint(config: ModelConfig, folder: Path) -> Footprint:
    if is_embedding_model(folder):
        encoder = read_embedding_spec(folder)
        return Footprint(embedding_limits(config, encoder.max_tokens), (encoder.parameters * 4,))
    spec, scaling = read_spec(folder), config.scaling_config
    policy = config.engine_config.scheduler.policy
    kv_tokens = policy.max_batch_total_tokens or policy.max_total_tokens or 0
    item_bytes = 4 if resolve_dtype(config) == "float32" else 2
    sizes = []
    for rank in range(scaling.num_workers):
        shard = plan_shard(spec, Place(rank, scaling.num_workers, scaling.pipeline_stages))
        kv_items = kv_tokens * len(shard.layers) * 2 * len(shard.kv_heads) * spec.head_dim
        sizes.append((shard.parameters(spec) + kv_items) * item_bytes)
    return Footprint(resolve_limits(config, spec.max_positions), tuple(sizes))
