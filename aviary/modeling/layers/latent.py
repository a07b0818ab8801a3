"""DeepSeek's latent attention. Queries are taken into the latents' space, so keys are never made."""

import torch

from aviary.kernels.interface import Latents, Norm
from aviary.modeling.reader import Reader, rows_of, whole
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.rope import deinterleave
from aviary.modeling.shapes import IndexerSpec, LatentSpec
from aviary.modeling.tensors import OutputRows

_INDEXER_EPSILON = 1e-6


class LatentAttention:
    """One rank's heads of a multi-head latent attention (MLA) layer."""

    def __init__(self, reader: Reader, prefix: str, shape: LatentSpec) -> None:
        """Load this rank's projections from the layer whose tensor names begin with `prefix`."""
        prefix, self._shape, (own, _) = prefix + "self_attn.", shape, reader.shard.heads(shape.heads)
        rank, plain, rope, value, self._heads = (
            shape.rank,
            shape.plain_dim,
            shape.rope_dim,
            shape.value_dim,
            len(own),
        )
        turned = deinterleave(rope) if shape.interleaved else torch.arange(rope)
        self._narrow = self._query_norm = None
        if shape.query_rank:
            self._narrow = reader.column_parallel(whole(prefix + "q_a_proj", shape.query_rank))
            self._query_norm = reader.norm(prefix + "q_a_layernorm", shape.query_rank)
        name, starts = (
            prefix + ("q_b_proj" if shape.query_rank else "q_proj"),
            rows_of(own)[:, None] * (plain + rope),
        )
        self._plain, self._rotated = (
            reader.column_parallel(
                OutputRows(name, shape.heads * (plain + rope), (starts + within).flatten()),
                inputs=shape.query_rank,
            )
            for within in (torch.arange(plain), plain + turned)
        )
        order = torch.cat([torch.arange(rank), rank + turned])
        self._entries = reader.column_parallel(OutputRows(prefix + "kv_a_proj_with_mqa", rank + rope, order))
        # Both norms take the config's epsilon, as in vLLM. transformers has 1e-6.
        self._entry_norm = reader.norm(prefix + "kv_a_layernorm", rank)
        widening = OutputRows(
            prefix + "kv_b_proj", shape.heads * (plain + value), rows_of(own, plain + value)
        )
        keys, values = (
            reader.plain([widening], rank).unflatten(0, (len(own), -1)).split([plain, value], dim=1)
        )
        self._to_latents, self._from_latents = map(reader.kernels.pack_heads, (keys.mT, values))
        self.out = reader.row_parallel(
            prefix + "o_proj", shape.heads * value, range(own.start * value, own.stop * value)
        )
        self._indexer = shape.indexer and Indexer(reader, prefix + "indexer.", shape, shape.indexer)
        self._latent_bytes = reader.kernels.latent_bytes(rank + rope)
        self.cache_bytes = self._latent_bytes + reader.kernels.latent_bytes(
            shape.indexer.dim if shape.indexer else 0
        )

    def record(self, recorder: Recorder, norm: Norm, cache: LayerCache) -> torch.Tensor:
        """Record multi-head latent attention. Return the buffer that the output projection reads."""
        program, shape, heads = recorder.program, self._shape, self._heads
        rotations, source = recorder.rotations(shape.rope, shape.rope_dim), (recorder.hidden, norm)
        if self._narrow and self._query_norm:
            source = (
                recorder.projected("narrow queries", recorder.hidden, self._narrow, norm),
                self._query_norm,
            )
        queries, results = (
            recorder.buffer(use, heads * shape.rank) for use in ("latent queries", "latent results")
        )
        program.linear_by_head(
            recorder.projected("queries", source[0], self._plain, source[1]), self._to_latents, queries
        )
        rotated = recorder.projected("rotated queries", source[0], self._rotated, source[1])
        program.rotate(rotated, rotations, shape.rope_dim)
        entries = recorder.projected("latents", recorder.hidden, self._entries, norm)
        program.normalize(entries[:, : shape.rank], self._entry_norm, shape.rank)
        program.rotate(entries[:, shape.rank :], rotations, shape.rope_dim)
        if self._indexer:
            self._indexer.record(
                recorder, norm, source, rotations, cache._replace(rows=cache.rows[:, self._latent_bytes :])
            )
        style = Latents(
            heads, shape.scale, cache.group, sparse=bool(self._indexer) or shape.lender is not None
        )
        program.latent_attention(
            queries, rotated, entries, cache.rows[:, : self._latent_bytes], style, results
        )
        program.linear_by_head(
            results, self._from_latents, attended := recorder.buffer("attended", heads * shape.value_dim)
        )
        return attended


class Indexer:
    """The indexer of DeepSeek's sparse attention, which picks the tokens that each row attends to.

    It is not sharded. Its scores only rank tokens, so their positive factors are left out.
    """

    def __init__(self, reader: Reader, prefix: str, latent: LatentSpec, shape: IndexerSpec) -> None:
        """Load the weights of DeepSeek's sparse-attention indexer, whose tensor names begin with `prefix`."""
        self._shape, order = shape, torch.arange(shape.dim)
        if shape.interleaved:
            order[: latent.rope_dim] = deinterleave(latent.rope_dim)
        rows = (torch.arange(shape.heads)[:, None] * shape.dim + order).flatten()
        self._queries = reader.column_parallel(
            OutputRows(prefix + "wq_b", len(rows), rows), inputs=latent.query_rank
        )
        self._keys = reader.column_parallel(OutputRows(prefix + "wk", shape.dim, order))
        scales, shifts = (
            reader.vector(f"{prefix}k_norm.{name}", shape.dim)[order] for name in ("weight", "bias")
        )
        self._key_norm = Norm(scales, _INDEXER_EPSILON, shifts)
        self._weights = reader.column_parallel(whole(prefix + "weights_proj", shape.heads))

    def record(
        self,
        recorder: Recorder,
        norm: Norm,
        source: tuple[torch.Tensor, Norm],
        rotations: torch.Tensor,
        cache: LayerCache,
    ) -> None:
        """Add the sparse-attention indexer, which picks the top-k tokens to attend to, to the forward pass.

        The new tokens' index keys go into `cache`. `source` is the buffer that queries are projected from,
        with its norm.
        """
        program, dim = recorder.program, self._shape.dim
        queries = recorder.projected("index queries", source[0], self._queries, source[1])
        keys = recorder.projected("index keys", recorder.hidden, self._keys, norm)
        program.normalize(keys, self._key_norm, dim)
        program.rotate(queries, rotations, dim)
        program.rotate(keys, rotations, dim)
        weights = recorder.projected("index weights", recorder.hidden, self._weights, norm, precise=True)
        program.select(queries, keys, weights, cache.rows, self._shape.tokens, cache.group)
