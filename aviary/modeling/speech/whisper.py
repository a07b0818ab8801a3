"""Whisper on Aviary's kernels.

Each window of sound that is being transcribed has a slot: the keys and values of its audio, and KV blocks for
the text of its beams. One `decode` takes the beams of all slots a step further.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from aviary.errors import SetupError
from aviary.kernels.batch import BLOCK_TOKENS, Batch, Chunk, blocks_for, make_batch, pack_texts
from aviary.kernels.interface import Attention, BatchLimits, Heads, Kernels, Norm, Program
from aviary.modeling.checkpoint import Checkpoint
from aviary.modeling.spec import ACTIVATIONS
from aviary.modeling.sublayers import AttentionSublayer, Buffers, Linear, MlpSublayer, pack_linears
from aviary.modeling.unread import refuse_unread

_EPSILON = 1e-5


class Feed(NamedTuple):
    """The next tokens of one slot's beams. Several tokens at once begin a single beam, at position 0."""

    tokens: Sequence[Sequence[int]]  # For each beam.
    position: int = 0
    parents: Sequence[int] = (0,)  # For each beam, the beam of the last feed that it continues.


def _with_neighbours(rows: torch.Tensor, stride: int) -> torch.Tensor:
    """Unfold rows for a convolution of width 3: each `stride`-th row, joined to its two neighbours."""
    return pad(rows, (0, 0, 1, 1)).flatten().unfold(0, 3 * rows.shape[1], stride * rows.shape[1])


class _Stack:
    """Reads the encoder's or the decoder's weights."""

    def __init__(self, checkpoint: Checkpoint, kernels: Kernels[Any], bits: int, name: str) -> None:
        """Set up the loading of Whisper's "encoder" or "decoder" (`name`) weights, at `bits` per weight."""
        config, self._tensors = checkpoint.config, checkpoint.tensors
        self._kernels, self._bits = kernels, bits
        self._root = f"model.{name}." if "model.encoder.conv1.weight" in self._tensors else f"{name}."
        self.width, self.mlp_width = config["d_model"], config[f"{name}_ffn_dim"]
        self.layers = [f"layers.{index}" for index in range(config[f"{name}_layers"])]
        count = config[f"{name}_attention_heads"]
        self.heads = Heads(count, count, self.width // count)
        if (activation := config.get("activation_function", "gelu")) not in ACTIVATIONS:
            raise SetupError(f"{checkpoint.folder}: the activation {activation!r} is not supported.")
        self._activation = ACTIVATIONS[activation]

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Load a tensor of this shape as float32, by its name within Whisper's encoder or decoder."""
        return self._tensors.read(self._root + name, shape).to(torch.float32, copy=True)

    def linear(self, module: str, *shape: int) -> Linear:
        """Load a module's weight of this shape, and its bias, which is None for k_proj."""
        has_bias = not module.endswith("k_proj")
        return self.read(f"{module}.weight", *shape), self.read(
            f"{module}.bias", shape[0]
        ) if has_bias else None

    def convolution(self, module: str, inputs: int) -> Any:
        """Load a Conv1d of kernel size 3 and `inputs` channels, as a linear layer on three joined frames."""
        weight, bias = self.linear(module, self.width, inputs, 3)
        return self._kernels.pack(weight.transpose(1, 2).flatten(1), bias)

    def norm(self, module: str) -> Norm:
        """Load a module's LayerNorm."""
        return Norm(
            self.read(f"{module}.weight", self.width), _EPSILON, self.read(f"{module}.bias", self.width)
        )

    def projections(self, module: str, names: Sequence[str]) -> Any:
        """Load an attention module's named projections, such as "k" and "v", as one packed matrix."""
        linears = [self.linear(f"{module}.{name}_proj", self.width, self.width) for name in names]
        return pack_linears(self._kernels, linears, bits=self._bits)

    def attention(self, module: str, inputs: Sequence[str] = ("q", "k", "v")) -> AttentionSublayer:
        """Load an attention module and its norm, with the input projections `inputs`."""
        matrices = self.projections(module, inputs), self.projections(module, ["out"])
        return AttentionSublayer(self.norm(f"{module}_layer_norm"), self.heads, *matrices)

    def mlp(self, layer: str) -> MlpSublayer:
        """Load a layer's MLP and its norm."""
        up = self.linear(f"{layer}.fc1", self.mlp_width, self.width)
        down = self.linear(f"{layer}.fc2", self.width, self.mlp_width)
        matrices = (pack_linears(self._kernels, [each], bits=self._bits) for each in (up, down))
        return MlpSublayer(self.norm(f"{layer}.final_layer_norm"), self._activation, *matrices)

    def style(self, positions: int) -> Attention:
        """Return the settings of causal attention without RoPE, for up to `positions` tokens."""
        return Attention(torch.empty(positions, 0), self.heads.dim**-0.5)


class Whisper:
    """Whisper's encoder and decoder, with their KV caches."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels[Any], bits: int, *, slots: int, beams: int
    ) -> None:
        """Load and compile Whisper, with KV caches for `slots` audio windows of `beams` beams each."""
        config, self._kernels = checkpoint.config, kernels
        self.frames: int = config["max_source_positions"]  # The encoder's frames in one window.
        self.context: int = config["max_target_positions"]
        encoder, decoder = (_Stack(checkpoint, kernels, bits, name) for name in ("encoder", "decoder"))
        self._audio_blocks = np.arange(slots * blocks_for(self.frames), dtype=np.int32).reshape(slots, -1)
        self._audio_caches = [
            kernels.new_cache(self._audio_blocks.size, decoder.heads) for _ in decoder.layers
        ]
        # [slot, beam, block]: those that each beam writes, and those that it reads, perhaps an ancestor's.
        count = slots * beams * blocks_for(self.context)
        self._own_blocks = np.arange(count, dtype=np.int32).reshape(slots, beams, -1)
        self._tables = self._own_blocks.copy()
        self._text_cache = kernels.reserve(count, len(decoder.layers) * kernels.block_bytes(decoder.heads))
        self._record_encoder(encoder, decoder, config["num_mel_bins"])
        capacity = BatchLimits(slots * self.context, slots * beams, max(self.frames, self.context))
        self._record_decoder(checkpoint, decoder, max(bits, 8), capacity)
        refuse_unread(checkpoint, checkpoint.tensors.shapes.keys() - checkpoint.tensors.used)
        checkpoint.tensors.close()
        self._programs = [
            self._convolving,
            self._encoder,
            *self._self_attending,
            *self._cross_attending,
            self._head,
        ]
        for program in self._programs:
            program.compile()

    def _record_encoder(self, encoder: _Stack, decoder: _Stack, mel_bins: int) -> None:
        """Record the convolutions, the encoder's layers, and the writing of the cross-attention caches."""
        kernels, width, frames = self._kernels, encoder.width, self.frames
        self._convolving = program = kernels.new_program(BatchLimits(2 * frames, 1, 2 * frames))
        self._spectra, self._convolved = program.buffer(3 * mel_bins), program.buffer(width)
        program.linear(
            self._spectra, encoder.convolution("conv1", mel_bins), self._convolved, activation="gelu"
        )
        self._audio_positions = encoder.read("embed_positions.weight", frames, width).to(kernels.device)
        self._encoder = program = kernels.new_program(BatchLimits(frames, 1, frames))
        buffers = Buffers.allocate(program, width, encoder.mlp_width)
        self._audio_states, self._strided = buffers.hidden, program.buffer(3 * width)
        convolution = encoder.convolution("conv2", width)
        program.linear(self._strided, convolution, buffers.hidden, activation="gelu", add=True)
        cache = kernels.new_cache(blocks_for(frames), encoder.heads)  # Each layer overwrites it.
        style = encoder.style(frames)._replace(sees_ahead=True)
        for layer in encoder.layers:
            encoder.attention(f"{layer}.self_attn").record(program, buffers, cache, style)
            encoder.mlp(layer).record(program, buffers)
        program.normalize(buffers.hidden, encoder.norm("layer_norm"), width)
        # Only attention writes to a cache. With a window of one token it does little else.
        writing = decoder.style(frames)._replace(window=1, cache_group=1)
        for layer, cache in zip(decoder.layers, self._audio_caches, strict=True):
            keys_and_values = decoder.projections(f"{layer}.encoder_attn", ["k", "v"])
            program.linear(buffers.hidden, keys_and_values, buffers.qkv[:, width:])
            program.attention(buffers.qkv, cache, decoder.heads, writing, buffers.attended)

    def _record_decoder(
        self, checkpoint: Checkpoint, decoder: _Stack, table_bits: int, capacity: BatchLimits
    ) -> None:
        """Build the decoder's forward pass, as two programs for each layer and one for the output head.

        Self-attention and cross-attention need different batches. `table_bits` is the embedding's precision.
        """
        kernels, shape = self._kernels, (checkpoint.config["vocab_size"], decoder.width)
        self._self_attending, self._cross_attending = (
            [kernels.new_program(capacity) for _ in decoder.layers] for _ in range(2)
        )
        first = self._self_attending[0]
        buffers = Buffers.allocate(first, decoder.width, decoder.mlp_width)
        words = decoder.read("embed_tokens.weight", *shape)
        table = head = kernels.pack(words, bits=table_bits)
        positions = decoder.read("embed_positions.weight", self.context, decoder.width)
        first.embed(table, range(len(words)), buffers.hidden, positions=positions)
        causal = decoder.style(capacity.positions)
        crossing = causal._replace(borrows=True, sees_ahead=True)
        for index, text_cache in enumerate(self._text_cache.chunk(len(decoder.layers), dim=1)):
            layer, program = decoder.layers[index], self._self_attending[index]
            decoder.attention(f"{layer}.self_attn").record(program, buffers, text_cache, causal)
            program, audio_cache = self._cross_attending[index], self._audio_caches[index]
            decoder.attention(f"{layer}.encoder_attn", ["q"]).record(program, buffers, audio_cache, crossing)
            decoder.mlp(layer).record(program, buffers)
        if "proj_out.weight" in checkpoint.tensors:
            head = kernels.pack(checkpoint.tensors.read("proj_out.weight", shape), bits=table_bits)
        self._head: Program[Any] = kernels.new_program(capacity)
        self._logits = self._head.buffer(len(words), logits=True)
        self._head.keep_output_rows(buffers.hidden)
        self._head.linear(buffers.hidden, head, self._logits, norm=decoder.norm("layer_norm"))

    def progress(self) -> int:
        """Return a count of the operations run so far, by which the watchdog detects a hang."""
        return sum(program.progress() for program in self._programs)

    def encode(self, slot: int, spectrogram: torch.Tensor) -> None:
        """Encode an audio window's [mel bin, 2 * frame] spectrogram into the cross-attention cache `slot`."""
        self._spectra[:] = _with_neighbours(spectrogram.T, 1)
        self._convolving.run(pack_texts([[0] * len(self._spectra)], sees_ahead=True))
        self._strided[:], self._audio_states[:] = _with_neighbours(self._convolved, 2), self._audio_positions
        batch, first_block = pack_texts([[0] * self.frames], sees_ahead=True), self._audio_blocks[slot, 0]
        self._encoder.run(
            batch._replace(
                slots=np.concatenate([batch.slots, batch.slots + first_block * BLOCK_TOKENS]),
                block_tables=np.concatenate([batch.block_tables, batch.block_tables + first_block]),
            )
        )

    def decode(self, feeds: Mapping[int, Feed]) -> dict[int, torch.Tensor]:
        """Run one decoder step on the beams' next tokens, which `feeds` gives by audio window's slot.

        KV caches first follow each beam's parent. Return each slot's [beam, vocabulary] logits, on the CPU.
        The next call may overwrite them.
        """
        for slot, feed in feeds.items():
            self._follow_parents(slot, feed)
        text = make_batch(
            [
                Chunk(tokens, feed.position, table.tolist(), outputs=1)
                for slot, feed in feeds.items()
                for tokens, table in zip(feed.tokens, self._tables[slot], strict=False)
            ]
        )
        audio = self._audio_batch(feeds)
        for self_attending, cross_attending in zip(self._self_attending, self._cross_attending, strict=True):
            self_attending.run(text)
            cross_attending.run(audio)
        self._head.run(text)
        logits = self._logits[: len(text.output_rows)].cpu()
        return dict(zip(feeds, logits.split([len(feed.tokens) for feed in feeds.values()]), strict=True))

    def _follow_parents(self, slot: int, feed: Feed) -> None:
        """Give each beam its parent beam's KV cache: share the full blocks, and copy the partial one."""
        own, tables, parents = self._own_blocks[slot], self._tables[slot], list(feed.parents)
        full, filled = divmod(feed.position, BLOCK_TOKENS)
        tables[: len(parents), :full] = tables[parents, :full]
        if filled:
            blocks = own[:, full].tolist()
            spare, heirs = [block for beam, block in enumerate(blocks) if beam not in parents], []
            for parent in parents:
                if (block := blocks[parent]) in heirs:
                    block = spare.pop()
                    self._text_cache[block] = self._text_cache[blocks[parent]]
                heirs.append(block)
            own[:, full] = heirs + spare
        tables[:, full:] = own[:, full:]

    def _audio_batch(self, feeds: Mapping[int, Feed]) -> Batch:
        """Build the batch with which each slot's decoder tokens cross-attend to all of its audio window.

        They are given the positions of the last audio frames, so that they count as one sequence on its
        cache.
        """
        counts = {slot: sum(map(len, feed.tokens)) for slot, feed in feeds.items()}
        batch = make_batch(
            [
                Chunk([0] * count, self.frames - count, self._audio_blocks[slot].tolist(), outputs=0)
                for slot, count in counts.items()
            ]
        )
        return batch._replace(sights=np.full_like(batch.tokens, self.frames))
