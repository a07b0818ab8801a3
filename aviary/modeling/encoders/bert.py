"""BERT and RoBERTa on Aviary's kernels. Texts lie end to end, with no padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from aviary.kernels.batch import blocks_for, pack_texts
from aviary.kernels.interface import Attention, BatchLimits, Heads, Kernels, Norm
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.encoders.packing import HEADS, Text
from aviary.modeling.spec import ACTIVATIONS
from aviary.modeling.unread import refuse_unread


class BertEncoder:
    """An `Encoder` for BERT and RoBERTa, recorded as one program."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels[Any], bits: int, capacity: BatchLimits
    ) -> None:
        """Load the weights with `bits` of precision, and record and compile the forward pass."""
        config, tensors = checkpoint.config, checkpoint.tensors
        self._tensors, self._kernels, self._bits = tensors, kernels, bits
        self._epsilon, self._width = config.get("layer_norm_eps", 1e-12), config["hidden_size"]
        self.root = next(
            (root for root in ("bert.", "roberta.") if any(name.startswith(root) for name in tensors.shapes)),
            "",
        )
        self._program = program = kernels.new_program(capacity)
        width, size, count = self._width, config["intermediate_size"], config["num_attention_heads"]
        heads, activation = Heads(count, count, width // count), ACTIVATIONS[config.get("hidden_act", "gelu")]
        self._hidden, attended, qkv, activated = map(program.buffer, (width, width, 3 * width, size))
        hidden = self._hidden
        # One cache serves all layers: each overwrites it.
        cache = kernels.new_cache(blocks_for(capacity.rows) + capacity.outputs, heads)
        style = Attention(torch.empty(capacity.positions, 0), heads.dim**-0.5, sees_ahead=True)

        words, places, kinds = (
            self._read(f"embeddings.{name}_embeddings.weight", rows, width)
            for name, rows in (
                ("word", config["vocab_size"]),
                ("position", config["max_position_embeddings"]),
                ("token_type", config.get("type_vocab_size", 2)),
            )
        )
        first = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
        program.embed(
            kernels.pack(words), range(len(words)), hidden, positions=places[first:].float() + kinds[0]
        )
        if len(kinds) > 1:  # The token type travels in the adapter index: a pair's second text has adapter 0.
            program.look_up(kinds[:2].float() - kinds[0], attended)
            program.add(attended, hidden)
        self._normalize("embeddings")
        for layer in (f"encoder.layer.{index}." for index in range(config["num_hidden_layers"])):
            names = [f"{layer}attention.self.{name}" for name in ("query", "key", "value")]
            program.linear(hidden, self._matrix(names, width, width), qkv)
            program.attention(qkv, cache, heads, style, attended)
            program.linear(
                attended, self._matrix([f"{layer}attention.output.dense"], width, width), hidden, add=True
            )
            self._normalize(f"{layer}attention.output")
            program.linear(
                hidden,
                self._matrix([f"{layer}intermediate.dense"], size, width),
                activated,
                activation=activation,
            )
            program.linear(activated, self._matrix([f"{layer}output.dense"], width, size), hidden, add=True)
            self._normalize(f"{layer}output")
        unread = tensors.shapes.keys() - tensors.used
        refuse_unread(
            checkpoint, (name for name in unread if not name.removeprefix(self.root).startswith(HEADS))
        )
        program.compile()

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        """Read a tensor of this shape, by its name under the model's prefix."""
        return self._tensors.read(self.root + name, shape)

    def _matrix(self, names: Sequence[str], outputs: int, inputs: int) -> Any:
        """Load the named linear layers, and pack them as one fused matrix."""
        weight = torch.cat([self._read(f"{name}.weight", outputs, inputs) for name in names])
        return self._kernels.pack(
            weight, torch.cat([self._read(f"{name}.bias", outputs) for name in names]), bits=self._bits
        )

    def _normalize(self, module: str) -> None:
        """Load the LayerNorm under `module`, and add it to the forward pass, in place on the hidden state."""
        names = (
            ("gamma", "beta")
            if f"{self.root}{module}.LayerNorm.gamma" in self._tensors
            else ("weight", "bias")
        )
        scales, shifts = (self._read(f"{module}.LayerNorm.{name}", self._width).clone() for name in names)
        self._program.normalize(self._hidden, Norm(scales, self._epsilon, shifts), self._width)

    def encode(self, texts: Sequence[Text]) -> list[torch.Tensor]:
        """Return each text's hidden states, in float32 on the CPU."""
        batch = pack_texts([text.tokens for text in texts], sees_ahead=True)
        lengths = [len(text.tokens) for text in texts]
        is_second = batch.positions >= np.repeat([text.first or len(text.tokens) for text in texts], lengths)
        self._program.run(batch._replace(adapters=is_second.astype(np.int32) - 1))
        return list(self._hidden[: len(batch.tokens)].float().cpu().split(lengths))

    def progress(self) -> int:
        """Return a count of the operations run so far, by which the watchdog detects a hang."""
        return self._program.progress()
