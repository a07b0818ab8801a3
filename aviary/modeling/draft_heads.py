"""Trained draft heads: one layer that takes the model's states at a token, with the token that came next,
and predicts the one after that.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch

from aviary.errors import SetupError
from aviary.kernels.batch import Batch
from aviary.kernels.interface import Attention, BatchLimits, Heads, Norm
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.decoder import Decoder
from aviary.modeling.group import RankGroup
from aviary.modeling.layers.ends import Ends
from aviary.modeling.layers.feed_forward import Mlp
from aviary.modeling.layers.layer import Layer
from aviary.modeling.reader import Projection, Reader, whole
from aviary.modeling.recorder import LayerCache, Recorder
from aviary.modeling.shapes import AttentionSpec, LatentSpec, ModelSpec
from aviary.modeling.sharding import Place, plan_shard
from aviary.modeling.spec import find_draft_head, read_spec
from aviary.modeling.tensors import OutputRows


class DraftHead(ABC):
    """A draft head for speculative decoding, which predicts from the target model's hidden states.

    The `given` buffers take the target's states. To draft further tokens, the head's `result` is fed back
    through the `own` buffer.
    """

    taps: tuple[int, ...]
    spec: ModelSpec
    # The target's token id for each logit, if the head has a smaller vocabulary.
    tokens: torch.Tensor | None = None
    _cache_bytes: int

    def __init__(self, model: Decoder, checkpoint: Checkpoint, bits: int) -> None:
        """Borrow or load the target `model`'s embedding and output head.

        `checkpoint` is the target's, and `bits` is the precision of the head's weights.
        """
        self.kernels, self._bits = model.kernels, bits
        self._model_reader = self._reader(checkpoint, model.spec)
        root = model.spec.family.root_in(checkpoint.tensors.shapes)
        # A sharded model has only part of the embedding and the head, so they are loaded again.
        self._ends = (
            model.ends if model.is_whole and model.ends else Ends(self._model_reader, root, has_head=True)
        )

    def _reader(self, checkpoint: Checkpoint, spec: ModelSpec) -> Reader:
        """Return a weight loader for a whole, unsharded checkpoint, at the draft head's precision."""
        return Reader(checkpoint.tensors, (), spec, plan_shard(spec, Place()), self.kernels, self._bits)

    @staticmethod
    def _split_by_input(reader: Reader, parts: list[OutputRows], count: int = 2) -> list[Projection]:
        """Load a linear layer whose input is `count` concatenated hidden states, as one layer for each.

        The sum of their outputs is the whole layer's output.
        """
        size = reader.spec.hidden_size
        return [
            reader.projection(parts, count * size, range(at * size, (at + 1) * size)) for at in range(count)
        ]

    def allocate(self, num_blocks: int, capacity: BatchLimits) -> None:
        """Allocate the head's KV cache and buffers, and record and compile its forward pass."""
        self._program = program = self.kernels.new_program(capacity)
        recorder = Recorder(program, self.spec, RankGroup(), capacity.positions)
        self.given = [program.buffer(self.spec.hidden_size) for _ in self.taps]
        self.own, self.result = program.buffer(self.spec.hidden_size), recorder.hidden
        self._logits = self._record(
            recorder, LayerCache(self.kernels.reserve(num_blocks, self._cache_bytes), 0)
        )
        program.compile()

    def forward(self, batch: Batch) -> torch.Tensor:
        """Run the draft head on a batch, and return its output rows' logits. The next call overwrites them.

        The caller first fills `self.given` with the target model's hidden states, or `self.own` with the
        head's previous ones, and zeroes those rows of the other.
        """
        self._program.run(batch)
        return self._logits[: len(batch.output_rows)]

    def progress(self) -> int:
        """Return a count of the operations run so far, by which the watchdog detects a hang."""
        return self._program.progress()

    def _embed(self, recorder: Recorder, table: Any) -> torch.Tensor:
        """Add the tokens' lookup in the embedding `table` to the forward pass. Return its output buffer."""
        recorder.program.embed(
            table,
            range(self._model_reader.spec.vocab_size),
            out := recorder.buffer("embedded", self.spec.hidden_size),
        )
        return out

    @abstractmethod
    def _record(self, recorder: Recorder, cache: LayerCache) -> torch.Tensor:
        """Record the head's forward pass, and return the buffer of logits."""


class MultiTokenHead(DraftHead):
    """A checkpoint's own multi-token prediction (MTP) head.

    Its layers have the shapes of the model's last attention and last MLP.
    """

    def __init__(self, model: Decoder, checkpoint: Checkpoint, bits: int) -> None:
        """Load the head from the target's own checkpoint, or raise SetupError if it has none."""
        super().__init__(model, checkpoint, bits)
        spec, tensors, self.taps = model.spec, checkpoint.tensors, (len(model.spec.layers),)
        if not (names := find_draft_head(spec, tensors.shapes)):
            raise SetupError(
                f"{checkpoint.folder}: the weights have no multi-token head. Use another speculation.method."
            )
        attending = next(
            layer
            for layer in spec.layers[::-1]
            if isinstance(layer.mixer, AttentionSpec | LatentSpec) and layer.mixer.lender is None
        )
        # In Nemotron, attention and the experts are layers of their own.
        shapes = (attending, next(layer for layer in spec.layers[::-1] if layer.experts or layer.mlp_size))
        self.spec = replace(spec, layers=shapes[: len(names.layers)])
        reader = self._reader(checkpoint, self.spec)
        self._norms = list(map(reader.norm, (names.embedding_norm, names.state_norm, names.final_norm)))
        self._joins = self._split_by_input(reader, [whole(names.join, spec.hidden_size)])
        if names.state_first:
            self._joins.reverse()
        self._layers = [Layer(reader, name, at, int8_cache=False) for at, name in enumerate(names.layers)]
        assert self._layers[0].mixer
        self._cache_bytes = self._layers[0].mixer.cache_bytes

    def _record(self, recorder: Recorder, cache: LayerCache) -> torch.Tensor:
        """Build the MTP head's forward pass, and return its buffer of logits.

        It projects the token's embedding and the hidden state together, then runs its layers and the LM head.
        """
        program, hidden = recorder.program, recorder.hidden
        program.add(self.given[0], self.own)
        recorder.project(
            self._embed(recorder, self._ends.embedding), self._joins[0], hidden, norm=self._norms[0]
        )
        recorder.project(self.own, self._joins[1], hidden, norm=self._norms[1], add=True)
        for layer in self._layers:
            layer.record(recorder, cache, None)
        program.normalize(hidden, self._norms[2], hidden.shape[1])
        program.linear(hidden, self._ends.head, logits := program.buffer(self.spec.vocab_size, logits=True))
        return logits


class Eagle3Head(DraftHead):
    """An EAGLE-3 head, which fuses the hidden states of three of the target's layers.

    It attends to each token's embedding and fused state, concatenated.
    """

    def __init__(self, model: Decoder, checkpoint: Checkpoint, bits: int, own: Checkpoint) -> None:
        """Load the head from its `own` checkpoint. `checkpoint` is the target model's."""
        super().__init__(model, checkpoint, bits)
        config, tensors, count = own.config, own.tensors, len(model.spec.layers)
        self.taps = tuple(
            config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
            or (2, count // 2, count - 3)
        )
        if not all(0 <= tap < count for tap in self.taps):
            raise SetupError(
                f"{own.folder}: the head reads the layers {self.taps}, and the model has {count}. "
                "Use its own head."
            )
        self.spec = spec = replace(
            read_spec(own), vocab_size=config.get("draft_vocab_size") or config["vocab_size"]
        )
        reader, shape = self._reader(own, spec), spec.layers[0].mixer
        assert isinstance(shape, AttentionSpec)
        layer = "midlayer." if "midlayer.hidden_norm.weight" in tensors else "layers.0."
        self._shape, self._heads = shape, Heads(shape.heads, shape.kv_heads, shape.head_dim)
        self._norms_residual = bool(config.get("norm_before_residual"))
        self._cache_bytes = self.kernels.block_bytes(self._heads)
        self._fuses = self._split_by_input(reader, [whole("fc", spec.hidden_size)], len(self.taps))
        sizes = {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
        self._qkv = self._split_by_input(
            reader,
            [whole(f"{layer}self_attn.{name}_proj", size * shape.head_dim) for name, size in sizes.items()],
        )
        self._out = reader.row_parallel(
            f"{layer}self_attn.o_proj", width := shape.heads * shape.head_dim, range(width)
        )
        self._mlp = Mlp(
            reader,
            [layer + name for name in spec.family.up],
            layer + spec.family.down,
            spec.layers[0].mlp_size,
        )
        names = (f"{layer}input_layernorm", f"{layer}hidden_norm", f"{layer}post_attention_layernorm", "norm")
        self._norms: list[Norm] = list(map(reader.norm, names))
        self._head, self._embedding = reader.table("lm_head", spec.hidden_size), self._ends.embedding
        if "embed_tokens.weight" in tensors:
            self._embedding = self._reader(own, model.spec).table("embed_tokens", spec.hidden_size)
        if "d2t" in tensors:  # The offset from each draft token's id to the target's.
            self.tokens = (torch.arange(spec.vocab_size) + tensors.read("d2t", (spec.vocab_size,))).to(
                self.kernels.device
            )

    def _record(self, recorder: Recorder, cache: LayerCache) -> torch.Tensor:
        """Build the EAGLE-3 head's forward pass, and return its buffer of logits.

        It fuses the hidden states of several target layers, then runs one decoder layer and its LM head.
        """
        program, hidden, heads, norms = recorder.program, recorder.hidden, self._heads, self._norms
        program.reorder(self.own, torch.arange(hidden.shape[1]), hidden)
        for given, fuse in zip(self.given, self._fuses, strict=True):
            recorder.project(given, fuse, hidden, add=True)
        qkv = recorder.projected("qkv", self._embed(recorder, self._embedding), self._qkv[0], norms[0])
        recorder.project(hidden, self._qkv[1], qkv, norm=norms[1], add=True)
        if self._norms_residual:
            program.normalize(hidden, norms[1], hidden.shape[1])
        style = Attention(recorder.rotations(self._shape.rope, heads.dim), self._shape.scale)
        program.attention(
            qkv, cache.rows, heads, style, attended := recorder.buffer("attended", heads.query * heads.dim)
        )
        program.keep_output_rows(hidden, attended)
        recorder.add_projection(attended, self._out, None)
        recorder.add_projection(self._mlp.activate(recorder, norms[2]), self._mlp.down, None)
        program.linear(
            hidden, self._head, logits := program.buffer(self.spec.vocab_size, logits=True), norm=norms[3]
        )
        return logits
