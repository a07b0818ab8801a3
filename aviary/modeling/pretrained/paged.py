"""A transformers model on the paged KV cache. It takes a whole batch as one row, and we do its attention."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from transformers import AttentionInterface

from aviary.kernels.batch import Batch, Chunk, make_batch
from aviary.kernels.interface import Attention, BatchLimits, Heads, Kernels, Program
from aviary.modeling.cache_layout import CacheLayout, CacheSpec
from aviary.modeling.pretrained.loading import count_progress, probe_tolerance

_IMPLEMENTATION = "aviary"


class _Call(NamedTuple):
    """The shapes and options of one attention call in the forward pass."""

    heads: Heads
    style: Attention


class _Recorded(NamedTuple):
    """The program of one attention call, with its input and output buffers."""

    program: Program[Any]
    qkv: torch.Tensor
    out: torch.Tensor


class PagedModel:
    """A transformers model on the paged KV cache, with the interface of a `Decoder`.

    `kernels` are for sampling. `attention` are kernels in the model's own dtype.
    """

    name, state_bytes = "transformers", 0

    def __init__(self, model: Any, kernels: Kernels[Any], attention: Kernels[Any], vocab_size: int) -> None:
        """Wrap a loaded transformers model to run on the paged KV cache. Call `adopt` next, to see if it can.

        `kernels` are for sampling, and `attention` are kernels in the model's own dtype.
        """
        self._model, self.kernels, self._attention, self._vocab_size = model, kernels, attention, vocab_size
        self.weight_bytes = sum(
            getattr(parameter, "_local_tensor", parameter).nbytes for parameter in model.parameters()
        )
        self.progress = count_progress(model)
        self._calls: list[_Call] = []
        self._recorded: list[_Recorded] = []
        self._batch: Batch | None = None
        self._next_call = 0

    @torch.no_grad()
    def adopt(self) -> bool:
        """Switch the transformers model to Aviary's paged attention, and return whether that works.

        If trial prompts fail or their logits change, the model's own attention is put back.
        """
        model, texts = self._model, [list(range(20, 39)), list(range(50, 57))]
        original = model.config._attn_implementation
        model.set_attn_implementation("eager")  # Other implementations may leave out a softcap.
        expected = torch.cat(
            [model(torch.tensor([text], device=model.device)).logits[0, -3:] for text in texts]
        )
        try:
            AttentionInterface.register(_IMPLEMENTATION, _attend)
            model.set_attn_implementation(_IMPLEMENTATION)
            for module in model.modules():
                module.aviary_attention = self.attend
            self._run(make_batch([Chunk([0], 0, [0], 1)]))
            self.free_passed_windows(0)
            self.allocate(3, BatchLimits(32, 6, 32))
            pairs = list(zip(texts, ([0, 1], [2]), strict=True))
            self.forward(make_batch([Chunk(text[:-3], 0, blocks, 0) for text, blocks in pairs]))
            logits = self.forward(
                make_batch([Chunk(text[-3:], len(text) - 3, blocks, 3) for text, blocks in pairs])
            )
            expected = expected[:, : self._vocab_size].float()
            errors = ((logits - expected).std(1) / expected.std()).sort().values
            if any(name.endswith("experts") for name, _ in model.named_modules()):
                errors = errors[
                    :-2
                ]  # Rounding can send a token to another expert. A fault shows in a whole text.
            if errors.square().mean().sqrt() < probe_tolerance(model):
                return True
        except Exception:  # The model needs an attention feature that the kernels lack.
            pass
        model.set_attn_implementation(original)
        return False

    def free_passed_windows(self, context: int) -> None:
        """Set the KV cache layout so that sliding windows shorter than `context` get their own blocks.

        It frees nothing, but lets blocks be freed once they leave the window. Call it before `allocate`.
        """
        windows = (call.style.window for call in self._calls)
        self.layout = CacheLayout.of([CacheSpec(window if window < context else 0) for window in windows])

    def _place_bytes(self) -> list[int]:
        """Return the bytes that one KV block takes in each cache tensor. All fit the largest layer."""
        largest = max(self._attention.block_bytes(call.heads) for call in self._calls)
        return [largest] * (max(self.layout.places(range(len(self._calls)))) + 1)

    @property
    def block_bytes(self) -> int:
        """The bytes of one KV block, over all layers."""
        return sum(self._place_bytes())

    def allocate(self, num_blocks: int, capacity: BatchLimits, num_states: int = 1) -> None:
        """Allocate the KV cache, and record a program for each attention call."""
        kernels, buffers, self._recorded = self._attention, {}, []
        self._caches = [kernels.reserve(num_blocks, size) for size in self._place_bytes()]
        places, no_rotations = self.layout.places(range(len(self._calls))), torch.empty(capacity.positions, 0)
        for (heads, style), place, group in zip(self._calls, places, self.layout.layer_groups, strict=True):
            program = kernels.new_program(capacity)
            if heads not in buffers:
                buffers[heads] = [
                    program.buffer(count * heads.dim) for count in (heads.query + 2 * heads.kv, heads.query)
                ]
            (qkv, out), cache = buffers[heads], self._caches[place][:, : kernels.block_bytes(heads)]
            program.attention(
                qkv, cache, heads, style._replace(rotations=no_rotations, cache_group=group), out
            )
            program.call(lambda _: None, replayable=False)  # Graphs for every layer would take minutes.
            program.compile()
            self._recorded.append(_Recorded(program, qkv, out))
        self._logits = self.kernels.new_program(capacity).buffer(self._vocab_size, logits=True)

    def release(self) -> None:
        """Free the caches and the programs that `allocate` made."""
        self._recorded, self._caches = [], []

    def copy_blocks(self, sources: Mapping[int, int]) -> None:
        """Copy KV blocks. `sources` maps each destination block to its source."""
        destinations, origins = torch.tensor([[*sources], [*sources.values()]]).to(self.kernels.device)
        for cache in self._caches:
            cache[destinations] = cache[origins]

    def forward(self, batch: Batch, images: object = None) -> torch.Tensor:
        """Return the output rows' logits. The next call overwrites them, and `images` is ignored."""
        return self._logits[: len(batch.output_rows)].copy_(self._run(batch)[:, : self._vocab_size])

    def timings(self) -> dict[str, float]:
        """Return an empty dict, since transformers' operations are not timed."""
        return {}

    @torch.no_grad()
    def _run(self, batch: Batch) -> torch.Tensor:
        """Run the transformers model on a batch as one row of tokens, and return the output rows' logits."""
        self._batch, self._next_call = batch, 0
        # Some models cannot leave out every row.
        arrays = (batch.tokens, batch.positions, batch.output_rows if len(batch.output_rows) else [0])
        tokens, positions, rows = (
            torch.tensor(array, dtype=torch.int64, device=self._model.device) for array in arrays
        )
        logits: torch.Tensor = self._model(
            tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=rows
        ).logits
        return logits[0, : len(batch.output_rows)]

    def attend(
        self, module: Any, vectors: tuple[torch.Tensor, ...], options: Mapping[str, Any]
    ) -> torch.Tensor:
        """Run paged attention for the next layer, and return its [1, row, head, dimension] output.

        `vectors` are the queries, keys and values, each [1, head, row, dimension]. Before `allocate`, only
        note the call's shapes, and return zeros.
        """
        query, key, value = vectors
        _, heads, rows, dim = query.shape
        if not self._recorded:
            scale, sinks = options.get("scaling") or dim**-0.5, options.get("s_aux")
            style = Attention(torch.empty(0), scale, _window_of(module, options), options.get("softcap") or 0)
            style = style._replace(sinks=None if sinks is None else sinks.float().contiguous())
            self._calls.append(_Call(Heads(heads, key.shape[1], dim), style))
            return query.new_zeros(1, rows, heads, value.shape[3])
        assert self._batch
        (program, qkv, out), self._next_call = self._recorded[self._next_call], self._next_call + 1
        qkv[:rows] = (
            torch.cat([query, key, pad(value, (0, dim - value.shape[3]))], dim=1)[0]
            .transpose(0, 1)
            .flatten(1)
        )
        program.run(self._batch)
        return out[None, :rows].reshape(1, rows, heads, dim)[..., : value.shape[3]].to(query.dtype, copy=True)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object, **options: Any
) -> tuple[torch.Tensor, None]:
    """Pass a call from transformers' attention interface to the `PagedModel` that owns the module."""
    return module.aviary_attention(module, (query, key, value), options), None


def _window_of(module: Any, options: Mapping[str, Any]) -> int:
    """Return a layer's sliding window, or 0. Some models omit it from the call, and use a mask."""
    if "sliding_window" in options:
        return options["sliding_window"] or 0
    kinds = getattr(config := module.config, "layer_types", None)
    slides = (
        kinds[module.layer_idx] == "sliding_attention"
        if kinds
        else getattr(config, "use_sliding_window", True)
    )
    return (slides and getattr(config, "sliding_window", 0)) or 0
