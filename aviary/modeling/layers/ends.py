"""The token embedding, the final norm and the output head. The first pipeline stage holds them all."""

import torch

from aviary.modeling.reader import Reader, whole
from aviary.modeling.recorder import Recorder
from aviary.modeling.sharding import share
from aviary.modeling.tensors import OutputRows
from aviary.modeling.vision.rows import ImageInputs

_WEIGHT_FIELDS = ("weight", "weight_packed", "qweight")


class Ends:
    """This rank's shard of the embedding and of the output head, with the final norm."""

    def __init__(self, reader: Reader, root: str, *, has_head: bool) -> None:
        """Load the embedding, the final norm and, if `has_head`, the output head.

        `root` is the prefix of the model's tensor names.
        """
        spec, family, tensors, self._vocab = (
            reader.spec,
            reader.spec.family,
            reader.tensors,
            reader.shard.vocab,
        )
        hidden, layers, embedding = spec.hidden_size, len(spec.layers), root + family.embedding
        self.embedding = self.head = reader.table(embedding, hidden)
        self.norm = reader.norm(root + family.final_norm)
        if not family.offsets_final_norm:
            self.norm = self.norm._replace(scales=self.norm.scales - family.norm_offset)
        self._embedding_norm = reader.plain_norm(hidden) if family.norms_embedding else None
        head = next(
            (head for head in family.heads if any(f"{head}.{field}" in tensors for field in _WEIGHT_FIELDS)),
            None,
        )
        self._has_head = has_head
        if has_head and (not spec.tied_head or (head and _differ(reader, head, embedding))):
            self.head = reader.table(head or family.heads[0], hidden)
        self._positions = self._layer_inputs = None
        if family.positions:
            positions = reader.vector(f"{root}{family.positions}.weight", spec.max_positions, hidden)
            self._positions = None if self._vocab.start else positions
        if size := spec.layer_input_size:
            norm = reader.norm(root + "per_layer_projection_norm", size)
            self._layer_inputs = (
                reader.table(root + "embed_tokens_per_layer", layers * size),
                reader.column_parallel(whole(root + "per_layer_model_projection", layers * size)),
                # As if its input were divided by the root of the hidden size.
                norm._replace(scales=norm.scales.repeat(layers), epsilon=norm.epsilon * hidden),
            )
        self._adapters = reader.adapter_count
        self._own_embeddings, self._own_heads = (
            {
                index: reader.kernels.pack(table, bits=max(reader.bits, 8))
                for index, adapter in enumerate(reader.adapters)
                if (table := adapter.table(names, (spec.vocab_size, hidden), self._vocab)) is not None
            }
            for names in ([family.embedding], family.heads)
        )

    def record_input(self, recorder: Recorder, images: ImageInputs | None) -> torch.Tensor | None:
        """Add the embedding lookup to the forward pass, with any LoRA embeddings and image features.

        Return the buffer of per-layer embeddings (Gemma 4's), or None.
        """
        program, spec, hidden = recorder.program, recorder.spec, recorder.hidden
        scale = spec.embedding_scale * spec.hidden_scale
        program.embed(self.embedding, self._vocab, hidden, scale=scale, positions=self._positions)
        for adapter, table in self._own_embeddings.items():
            own = recorder.buffer("result", spec.hidden_size)
            program.embed(table, self._vocab, own, scale=scale, positions=self._positions)
            self._replace(recorder, adapter, hidden, own)
        recorder.total(hidden)
        if self._embedding_norm:
            program.normalize(hidden, self._embedding_norm, spec.hidden_size)
        if images:
            images.record_embeddings()
        if not self._layer_inputs:
            return None
        (table, projection, norm), size = self._layer_inputs, spec.layer_input_size
        program.embed(
            table, self._vocab, inputs := recorder.buffer("layer inputs", projection.outputs), scale=size**0.5
        )
        recorder.total(inputs)
        program.normalize(projected := recorder.projected("projected inputs", hidden, projection), norm, size)
        program.add(projected, inputs, factor=0.5**0.5)
        return inputs

    def record_output(self, recorder: Recorder) -> torch.Tensor:
        """Record the final norm, the output head and the gathering of the ranks' vocabulary shards.

        Return the buffer of logits, or with no head that of the normed hidden states.
        """
        program, group, vocab = recorder.program, recorder.group, recorder.spec.vocab_size
        if not self._has_head:
            program.normalize(recorder.hidden, self.norm, recorder.spec.hidden_size)
            return recorder.hidden
        width = group.place.width
        norm = self.norm._replace(scales=self.norm.scales * recorder.spec.logit_scale)
        own = program.buffer(-(-vocab // width), logits=True)
        program.linear(recorder.hidden, self.head, held := own[:, : len(self._vocab)], norm=norm)
        spare = program.buffer(len(self._vocab), logits=True) if self._own_heads else held
        for adapter, head in self._own_heads.items():
            program.linear(recorder.hidden, head, spare, norm=norm)
            self._replace(recorder, adapter, held, spare)
        if not recorder.is_shared:
            return own
        logits = program.buffer(vocab, logits=True)

        def join(rows: torch.Tensor) -> None:
            """All-gather the ranks' vocabulary shards into whole rows of logits."""
            for column, part in enumerate(group.gather(rows)):
                tokens = share(vocab, column, width)
                logits[: len(rows), tokens.start : tokens.stop] = part[:, : len(tokens)]

        recorder.exchange(join, own)
        return logits

    def _replace(self, recorder: Recorder, adapter: int, rows: torch.Tensor, own: torch.Tensor) -> None:
        """Make the forward pass overwrite `rows` with `own`, for the tokens that use the LoRA `adapter`.

        It serves adapters that bring their own embedding or output head.
        """
        is_own = torch.eye(self._adapters + 1)[:, adapter + 1, None]
        recorder.program.gate(rows, recorder.by_adapter(1 - is_own), None)
        recorder.program.gate(own, recorder.by_adapter(is_own), None)
        recorder.program.add(own, rows)


def _differ(reader: Reader, *names: str) -> bool:
    """Return whether two vocabulary-sized matrices differ, judging by a sample of their rows.

    A config may say that the head is tied to the embedding, though training has untied it.
    """
    vocab, hidden = reader.spec.vocab_size, reader.spec.hidden_size
    first, second = (
        reader.plain([OutputRows(name, vocab, torch.arange(0, vocab, 61))], hidden) for name in names
    )
    return not torch.equal(first.float(), second.float())
