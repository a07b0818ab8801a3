"""Which part of a model each rank holds."""

from dataclasses import dataclass

from aviary.errors import SetupError
from aviary.modeling.shapes import AttentionSpec, LatentSpec, ModelSpec, RecurrentSpec


@dataclass(frozen=True, slots=True)
class Place:
    """A rank's place in its group. Ranks count through the first pipeline stage, then the second."""

    rank: int = 0
    workers: int = 1
    stages: int = 1

    @property
    def width(self) -> int:
        """The tensor-parallel size: how many ranks share each layer."""
        return self.workers // self.stages

    @property
    def stage(self) -> int:
        """The rank's pipeline stage."""
        return self.rank // self.width

    @property
    def column(self) -> int:
        """The tensor-parallel rank, within the pipeline stage."""
        return self.rank % self.width


@dataclass(frozen=True, slots=True, kw_only=True)
class Shard:
    """The layers, vocabulary rows, heads and experts that one rank holds."""

    layers: range
    # The first stage holds both the embedding and the output head, so that tied weights are kept once.
    vocab: range
    place: Place
    grain: int  # MLP channels are sharded in multiples of this, which keeps quantized groups whole.

    def mlp(self, size: int) -> range:
        """Return this rank's span of an MLP's `size` intermediate channels."""
        width, grain = self.place.width, self.grain
        grain = grain if size >= 2 * width * grain else min(grain, 32)
        runs = share(-(-size // grain), self.place.column, width)
        return range(runs.start * grain, min(runs.stop * grain, size))

    def experts(self, number: int, size: int) -> tuple[range, range]:
        """Return which of `number` MoE experts this rank holds, and which of each one's `size` channels.

        If the tensor-parallel size divides `number`, ranks hold whole experts. Otherwise each has a part of
        all.
        """
        if number % self.place.width:
            return range(number), self.mlp(size)
        return share(number, self.place.column, self.place.width), range(size)

    def heads(self, heads: int, kv_heads: int = 1) -> tuple[range, range]:
        """Return this rank's ranges of query heads and KV heads. Extra ranks share copies of KV heads."""
        column, width, group = self.place.column, self.place.width, heads // kv_heads
        if width <= kv_heads:
            own = share(kv_heads, column, width)
            return range(own.start * group, own.stop * group), own
        # More ranks than KV heads: several keep a copy of one, and split its query heads.
        kv_head = next(head for head in range(kv_heads) if column in share(width, head, kv_heads))
        holders = share(width, kv_head, kv_heads)
        within = share(group, column - holders.start, len(holders))
        return range(kv_head * group + within.start, kv_head * group + within.stop), range(
            kv_head, kv_head + 1
        )


def share(count: int, part: int, parts: int) -> range:
    """Split `range(count)` evenly into `parts` spans, and return span number `part`."""
    return range(count * part // parts, count * (part + 1) // parts)


def plan_shard(spec: ModelSpec, place: Place) -> Shard:
    """Return the shard for a rank, or raise SetupError if the model cannot be split that far."""
    for mixer, *_ in spec.layers:
        if isinstance(mixer, AttentionSpec | LatentSpec):
            max_ranks, what = mixer.heads, "attention heads"
        elif isinstance(mixer, RecurrentSpec):
            max_ranks, what = mixer.key_heads, "groups of recurrent heads"
        if mixer and place.width > max_ranks:
            raise SetupError(
                f"{place.width} workers cannot share {max_ranks} {what}. "
                "Lower scaling_config.num_workers, or raise pipeline_stages."
            )
    return Shard(
        layers=_stage_layers(spec, place),
        vocab=share(spec.vocab_size, place.column, place.width) if place.stage == 0 else range(0),
        place=place,
        grain=spec.weight_format.grain if spec.weight_format else 1,
    )


def _stage_layers(spec: ModelSpec, place: Place) -> range:
    """Return a pipeline stage's layers. A layer stays with any layer whose KV cache it shares.

    Raise SetupError if the model cannot be cut into that many stages.
    """
    count, cuts = len(spec.layers), set(range(len(spec.layers) + 1))
    for index, (mixer, *_) in enumerate(spec.layers):
        if mixer and mixer.lender is not None:
            cuts -= set(range(mixer.lender + 1, index + 1))
    starts = [0, count] if spec.layer_input_size else sorted(cuts)
    if place.stages >= len(starts):
        parts = f"{count} layers" + f", in {len(starts) - 1} runs that cannot be cut" * (len(starts) <= count)
        raise SetupError(f"The model has {parts}. Lower scaling_config.pipeline_stages.")
    own = share(len(starts) - 1, place.stage, place.stages)
    return range(starts[own.start], starts[own.stop])
