"""Attention with keys and values for each KV head."""

import torch

from aviary.kernels.interface import Attention, Heads, Norm
from aviary.modeling.reader import Reader, rows_of, side_by_side
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.rope import deinterleave
from aviary.modeling.shapes import AttentionSpec
from aviary.modeling.tensors import OutputRows


class SelfAttention:
    """One rank's heads of a multi-head or grouped-query attention layer."""

    def __init__(self, reader: Reader, prefix: str, shape: AttentionSpec, *, int8_cache: bool) -> None:
        """Load this rank's weights from the layer whose tensor names begin with `prefix`."""
        family, dim = reader.spec.family, shape.head_dim
        self._shape, self._family = shape, family
        self._own, self._own_kv = own, own_kv = reader.shard.heads(shape.heads, shape.kv_heads)
        self._heads = Heads(len(own), len(own_kv), dim, int8_cache)
        self.cache_bytes = reader.kernels.block_bytes(self._heads)
        parts = self._list_parts([prefix + name for name in family.qkv])
        self._qkv = reader.column_parallel(*parts)
        self._gate = (
            reader.column_parallel(parts[0]._replace(rows=parts[0].rows + dim))
            if family.gates_attention
            else None
        )
        if family.attention_gate:
            width = 1 if shape.gates_whole_heads else dim
            name = prefix + family.attention_gate.module
            self._gate = reader.column_parallel(OutputRows(name, shape.heads * width, rows_of(own, width)))
        self.out = reader.row_parallel(
            prefix + family.attention_out, shape.heads * dim, range(own.start * dim, own.stop * dim)
        )
        self._sinks = (
            reader.vector(prefix + family.sinks, shape.heads)[rows_of(own)] if family.sinks else None
        )
        self._value_norm = (
            reader.plain_norm(len(own_kv) * dim) if family.norms_values and shape.lender is None else None
        )
        self._norms = (reader.plain_norm(dim),) * 2 if shape.head_norms else None
        if shape.head_norms == "learned" and family.head_norms:
            sizes = [
                dim * (count if family.norms_all_heads else 1) for count in (shape.heads, shape.kv_heads)
            ]
            for_queries = reader.norm(prefix + family.head_norms[0], sizes[0])
            is_own = shape.lender is None
            self._norms = (
                for_queries,
                reader.norm(prefix + family.head_norms[1], sizes[1]) if is_own else for_queries,
            )
        # A layer that shares another's KV cache still has unused K and V weights.
        if shape.lender is not None:
            unused = tuple(prefix + name for name in (*family.qkv[1:], *(family.head_norms or ())[1:]))
            reader.tensors.used.update(name for name in reader.tensors.shapes if name.startswith(unused))

    def _list_parts(self, names: list[str]) -> list[OutputRows]:
        """Return which rows of the Q, K and V weights, whose modules are `names`, this rank's heads need."""
        shape, dim = self._shape, self._shape.head_dim
        if self._family.qkv_order == "by_head":
            rows = rows_of(self._own, 3 * dim).view(-1, 3, dim).transpose(0, 1).flatten()
            return [OutputRows(names[0], 3 * shape.heads * dim, rows)]
        step = dim * (1 + self._family.gates_attention)
        within = deinterleave(dim) if shape.interleaved else torch.arange(dim)
        queries = (rows_of(self._own)[:, None] * step + within).flatten()
        keys = (rows_of(self._own_kv)[:, None] * dim + within).flatten()
        names = [*names[:2], names[1]] if shape.key_is_value else names
        sizes = [shape.heads * step, shape.kv_heads * dim, shape.kv_heads * dim]
        parts = side_by_side(names, sizes, [queries, keys, rows_of(self._own_kv, dim)])
        return parts if shape.lender is None else parts[:1]

    def record(self, recorder: Recorder, norm: Norm, cache: LayerCache) -> torch.Tensor:
        """Add `norm`, the QKV projection and attention to the forward pass. Return o_proj's input buffer."""
        program, shape, heads, norms = recorder.program, self._shape, self._heads, self._norms
        qkv = recorder.buffer("qkv", (heads.query + 2 * heads.kv) * heads.dim)
        recorder.project(recorder.hidden, self._qkv, qkv[:, : self._qkv.outputs], norm=norm)
        if self._value_norm:
            program.normalize(qkv[:, -heads.kv * heads.dim :], self._value_norm, heads.dim)
        if norms and self._family.norms_all_heads:
            qkv, norms = self._normalize_together(recorder, qkv, norms), None
        style = Attention(
            recorder.rotations(shape.rope, heads.dim),
            shape.scale,
            shape.window,
            shape.softcap,
            norms,
            cache.group,
            shape.chunked,
            shape.lender is not None,
            self._sinks,
            recorder.temperatures(*shape.temperature) if shape.temperature else None,
            recorder.sees_ahead(shape.window),
        )
        program.attention(
            qkv, cache.rows, heads, style, attended := recorder.buffer("attended", heads.query * heads.dim)
        )
        if self._gate:
            gates, own = (
                recorder.projected("gate", recorder.hidden, self._gate, norm),
                self._family.attention_gate,
            )
            if shape.gates_whole_heads:
                gates = recorder.picked("gate", gates, torch.arange(heads.query).repeat_interleave(heads.dim))
            program.gate(attended, gates, own.activation if own else "sigmoid")
        return attended

    def _normalize_together(
        self, recorder: Recorder, qkv: torch.Tensor, norms: tuple[Norm, Norm]
    ) -> torch.Tensor:
        """Record a QK norm that spans all heads, and return the normed QKV buffer.

        It needs the other ranks' heads, so each rank puts its own into a row that is then all-reduced.
        """
        shape, dim, every = self._shape, self._shape.head_dim, qkv
        queries, keys = shape.heads * dim, shape.kv_heads * dim
        kv = rows_of(self._own_kv, dim)
        places = torch.cat([rows_of(self._own, dim), queries + kv, queries + keys + kv])
        if recorder.is_shared:
            sources = torch.full((queries + 2 * keys,), -1).index_put((places,), torch.arange(len(places)))
            if self._own.start % (shape.heads // shape.kv_heads):  # An earlier rank has this KV head too.
                sources[queries:] = -1
            recorder.total(every := recorder.picked("all heads", qkv, sources))
        recorder.program.normalize(every[:, :queries], norms[0], queries)
        recorder.program.normalize(every[:, queries : queries + keys], norms[1], keys)
        return recorder.picked("qkv", every, places) if recorder.is_shared else qkv
