"""Which part of a model each rank holds."""

from dataclasses import dataclass

from aviary.errors import SetupError
from aviary.modeling.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Place:
    """A rank's place in its group. Ranks count through the first pipeline stage, then the second."""

    rank: int = 0
    workers: int = 1
    stages: int = 1

    @property
    def width(self) -> int:
        """How many ranks share each layer."""
        return self.workers // self.stages

    @property
    def stage(self) -> int:
        return self.rank // self.width

    @property
    def column(self) -> int:
        return self.rank % self.width


@dataclass(frozen=True, slots=True, kw_only=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    # The first stage holds both the embedding and the output head, so that tied weights are kept once.
    vocab: range
    place: Place
    grain: int  # The MLP is shared out in runs of so many, which keeps quantized groups whole.

    def mlp(self, size: int) -> range:
        runs = share(-(-size // self.grain), self.place.column, self.place.width)
        return range(runs.start * self.grain, min(runs.stop * self.grain, size))

    def layer_parameters(self, spec: ModelSpec) -> int:
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * spec.head_dim
        layers = spec.layers[self.layers.start : self.layers.stop]
        mlps = sum(max(layer.experts, 1) * len(self.mlp(layer.mlp_size)) for layer in layers)
        return spec.hidden_size * (len(layers) * attention + (2 + spec.family.gated) * mlps)

    def table_parameters(self, spec: ModelSpec) -> int:
        return spec.hidden_size * len(self.vocab) * (1 if spec.tied_head else 2)


def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


def plan_shard(spec: ModelSpec, place: Place) -> Shard:
    if place.stages > len(spec.layers):
        raise SetupError(f"The model has {len(spec.layers)} layers. Lower scaling_config.pipeline_stages.")
    if place.width > spec.heads:
        raise SetupError(
            f"{place.width} workers cannot share {spec.heads} attention heads. "
            "Lower scaling_config.num_workers, or raise pipeline_stages."
        )
    heads, kv_heads = _share_heads(spec, place.column, place.width)
    return Shard(
        layers=share(len(spec.layers), place.stage, place.stages),
        heads=heads,
        kv_heads=kv_heads,
        vocab=share(spec.vocab_size, place.column, place.width) if place.stage == 0 else range(0),
        place=place,
        grain=spec.weight_format.grain if spec.weight_format else 1,
    )


def _share_heads(spec: ModelSpec, column: int, width: int) -> tuple[range, range]:
    group = spec.heads // spec.kv_heads
    if width <= spec.kv_heads:
        kv_heads = share(spec.kv_heads, column, width)
        return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
    # More ranks than KV heads: several keep a copy of one, and split its query heads.
    kv_head = next(head for head in range(spec.kv_heads) if column in share(width, head, spec.kv_heads))
    holders = share(width, kv_head, spec.kv_heads)
    within = share(group, column - holders.start, len(holders))
    return range(kv_head * group + within.start, kv_head * group + within.stop), range(kv_head, kv_head + 1)
