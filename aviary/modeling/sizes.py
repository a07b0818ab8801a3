"""The bytes that one rank's share of a model takes, from its shape alone."""

from collections.abc import Iterator

from aviary.config.schema import ModelInit
from aviary.kernels.batch import BLOCK_TOKENS
from aviary.modeling.cache_layout import CacheLayout, CacheSpec
from aviary.modeling.shapes import AttentionSpec, LatentSpec, LayerSpec, ModelSpec, RecurrentSpec
from aviary.modeling.sharding import Place, Shard, plan_shard

# Each module's name and parameter count. One with no name is never quantized.
Matrices = Iterator[tuple[str, int]]


def weight_bytes(spec: ModelSpec, shard: Shard, init: ModelInit) -> int:
    """Estimate the memory that a shard's weights take once they are loaded."""
    plain, how, family = 32 if init.dtype == "float32" else 16, spec.weight_format, spec.family
    at_load = {None: plain, "int8": 8, "fp8": 8, "int4": 4.5}[init.quantize]
    bits = 0.0
    for index in shard.layers:
        prefix = "model." + family.layer.format(index)
        for name, count in _matrices(spec, shard, spec.layers[index]):
            bits += count * ((how and how.bits_of(prefix + name)) or at_load if name else plain)
    tables = {
        family.embedding: spec.hidden_size,
        "embed_tokens_per_layer": len(spec.layers) * spec.layer_input_size,
    }
    for name, width in (tables | ({} if spec.tied_head else {"lm_head": spec.hidden_size})).items():
        is_named = how and (name == "lm_head" or how.quantizes_embeddings)
        bits += len(shard.vocab) * width * ((how and is_named and how.bits_of(name)) or max(at_load, 8))
    return int(bits / 8)


def layer_parameters(spec: ModelSpec, shard: Shard) -> int:
    """Count the parameters in the matrices of a shard's layers."""
    return sum(count for index in shard.layers for _, count in _matrices(spec, shard, spec.layers[index]))


def lay_out_cache(spec: ModelSpec, place: Place, context: int, *, shares_parts: bool = True) -> CacheLayout:
    """Assign the model's layers to KV cache groups, in the same way on all ranks.

    Sliding windows shorter than `context` get groups of their own. With `shares_parts`, several layers with
    small keys may take the room of one large layer in a block.
    """
    first = plan_shard(spec, Place(0, place.width))
    sizes = [_token_bytes(layer, first, ModelInit()) for layer in spec.layers] if shares_parts else ()
    return CacheLayout.of([_cache_spec(layer, context) for layer in spec.layers], sizes)


def block_bytes(spec: ModelSpec, shard: Shard, init: ModelInit, layout: CacheLayout) -> int:
    """Return the bytes of one KV block, over all the layers of one rank's shard."""
    sizes = [BLOCK_TOKENS * _token_bytes(spec.layers[index], shard, init) for index in shard.layers]
    return sum(layout.pack(shard.layers, sizes)[1])


def _cache_spec(layer: LayerSpec, context: int) -> CacheSpec | None:
    """Return a layer's KV cache kind: its sliding window if shorter than `context`, or else full attention.

    Return None if it has no KV blocks of its own.
    """
    if isinstance(mixer := layer.mixer, AttentionSpec) and mixer.lender is None:
        return CacheSpec(mixer.window if mixer.window < context else 0)
    return CacheSpec() if isinstance(mixer, LatentSpec) else None


def _token_bytes(layer: LayerSpec, shard: Shard, init: ModelInit) -> int:
    """Return the KV cache bytes that one token takes in one layer of a shard."""
    mixer, item = layer.mixer, 4 if init.dtype == "float32" else 2
    if isinstance(mixer, AttentionSpec) and mixer.lender is None:
        vector = mixer.head_dim + 4 if init.kv_cache_dtype == "int8" else mixer.head_dim * item
        return 2 * len(shard.heads(mixer.heads, mixer.kv_heads)[1]) * vector
    if isinstance(mixer, LatentSpec):
        return (mixer.rank + mixer.rope_dim + (mixer.indexer.dim if mixer.indexer else 0)) * item
    return 0


def _matrices(spec: ModelSpec, shard: Shard, layer: LayerSpec) -> Matrices:
    """Yield the name and parameter count of each matrix in a shard of one layer.

    Expert 0's name stands for all the shard's experts, and "" for a matrix that is never quantized.
    """
    family, hidden, names = spec.family, spec.hidden_size, spec.family.experts
    match layer.mixer:
        case AttentionSpec():
            yield from _attention(spec, shard, layer.mixer)
        case LatentSpec():
            yield from (
                (name and f"self_attn.{name}", count) for name, count in _latent(hidden, shard, layer.mixer)
            )
        case RecurrentSpec():
            own, keys = map(len, shard.heads(layer.mixer.heads, layer.mixer.key_heads))
            values, kind = own * layer.mixer.value_dim, layer.mixer.kind
            inputs = 3 * values if kind == "convolution" else 2 * (keys * layer.mixer.key_dim + values + own)
            into = {"delta": "in_proj_qkv", "fused delta": "in_proj_qkvz"}.get(kind, "in_proj")
            yield family.recurrent + into, inputs * hidden
            yield family.recurrent + "out_proj", values * hidden
    up, down = family.up[0], family.down
    if layer.experts and names:
        number, size, width = layer.experts[:3]
        own, held = map(len, shard.experts(number, size))
        yield "", number * hidden
        yield f"{names.module}.0.{names.up[0]}", (1 + family.gated) * own * held * width
        yield f"{names.module}.0.{names.down}", own * held * width
        if names.latent and layer.experts.is_latent:
            yield from zip(names.latent, (width * hidden, len(shard.mlp(width)) * hidden), strict=True)
        (up, *_), down = family.shared_expert or (family.up, family.down)
    yield up, (1 + family.gated) * len(shard.mlp(layer.mlp_size)) * hidden
    yield down, len(shard.mlp(layer.mlp_size)) * hidden
    yield "per_layer_projection", 3 * spec.layer_input_size * hidden


def _attention(spec: ModelSpec, shard: Shard, shape: AttentionSpec) -> Matrices:
    """Yield the name and parameter count of each matrix in a shard of an attention layer."""
    family, per_head = spec.family, shape.head_dim * spec.hidden_size
    own, kv = map(len, shard.heads(shape.heads, shape.kv_heads))
    yield family.qkv[0], own * per_head * (1 + family.gates_attention)
    yield family.attention_out, own * per_head
    if family.attention_gate:
        yield family.attention_gate.module, own * (spec.hidden_size if shape.gates_whole_heads else per_head)
    if shape.lender is None:
        yield from ((name, kv * per_head) for name in (family.qkv * 3)[1:3])


def _latent(hidden: int, shard: Shard, shape: LatentSpec) -> Matrices:
    """Yield the name and parameter count of each matrix in a shard of a latent attention layer."""
    own = len(shard.heads(shape.heads)[0])
    yield "q_a_proj", shape.query_rank * hidden
    queries = own * (shape.plain_dim + shape.rope_dim)
    yield ("q_b_proj", queries * shape.query_rank) if shape.query_rank else ("q_proj", queries * hidden)
    yield "kv_a_proj_with_mqa", (shape.rank + shape.rope_dim) * hidden
    yield "", own * (shape.plain_dim + shape.value_dim) * shape.rank
    yield "o_proj", own * shape.value_dim * hidden
    if indexer := shape.indexer:
        yield "indexer.wq_b", indexer.heads * indexer.dim * shape.query_rank
        yield "indexer.wk", (indexer.dim + indexer.heads) * hidden
