"""Any model that transformers can generate with, a few sequences at a time.

Each sequence has a `Memory` of its own. Plain keys and values are padded on the left into one batch.
Any other state, such as a recurrent model's, stays as the model made it, and its sequences take turns.
"""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)
from transformers.modeling_outputs import BaseModelOutput

from aviary.errors import SetupError
from aviary.modeling.pretrained.loading import count_progress, probe_tolerance

_STATE_NAMES = ("past_key_values", "cache", "cache_params", "state")


class _Row(NamedTuple):
    """One sequence's part of some tensors, whose last axis but one runs over tokens."""

    tensors: tuple[torch.Tensor, ...]
    place: int
    length: int


class Memory(NamedTuple):
    """One sequence's cached state. A step returns a new one, and changes only `opaque` in place."""

    own: _Row | None = None  # Each layer's keys and values.
    encoded: _Row | None = None  # An encoder's output, and then each layer's keys and values for it.
    opaque: Any = None

    def fork(self) -> "Memory":
        """Copy a sequence's KV cache or recurrent state, so that another beam can continue independently."""
        return self._replace(opaque=deepcopy(self.opaque))


def _stack(rows: Sequence[_Row]) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """Left-pad several sequences' cached tensors into one batch, and return it with its attention mask.

    A batch whose members are unchanged is not copied.
    """
    tensors, longest = rows[0].tensors, max(row.length for row in rows)
    is_unchanged = all(row.tensors is tensors and row.place == index for index, row in enumerate(rows))
    if not is_unchanged or (len(tensors[0]), tensors[0].shape[-2]) != (len(rows), longest):
        tensors = tuple(t.new_zeros(len(rows), *t.shape[1:-2], longest, t.shape[-1]) for t in tensors)
        for index, row in enumerate(rows):
            for tensor, source in zip(tensors, row.tensors, strict=True):
                tensor[index, ..., -row.length :, :] = source[row.place, ..., -row.length :, :]
    mask = torch.arange(longest, 0, -1) <= torch.tensor([[row.length] for row in rows])
    return tensors, mask.long().to(tensors[0].device)


def _to_cache(tensors: Sequence[torch.Tensor]) -> Any:
    """Wrap alternating key and value tensors in a transformers DynamicCache, without copying them."""
    cache: Any = DynamicCache()
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys[..., :0, :], values[..., :0, :], index)  # Updating with them would copy them.
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def _from_cache(cache: Any) -> tuple[torch.Tensor, ...]:
    """Return a transformers cache's tensors: each layer's keys, and then its values."""
    return tuple(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


class FallbackModel:
    """A transformers model that is stepped with each sequence's own cache."""

    def __init__(self, model: Any) -> None:
        """Wrap a loaded model, and probe whether its sequences can share a batch."""
        self._model, self.has_encoder = model, bool(model.config.is_encoder_decoder)
        self._arguments = inspect.signature(model.forward).parameters
        self._state_name = next((name for name in _STATE_NAMES if name in self._arguments), None)
        settings = model.generation_config
        start = (
            settings.bos_token_id
            if settings.decoder_start_token_id is None
            else settings.decoder_start_token_id
        )
        # What an encoder-decoder's answer begins with.
        self.opening = [t for t in (start, settings.forced_bos_token_id) if t is not None] * self.has_encoder
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.progress = count_progress(model)
        self.batches = False
        self.token_bytes = self._probe()

    def begin(self, prompt: Sequence[int]) -> Memory:
        """Return a new sequence's state. An encoder-decoder encodes the prompt here; others ignore it."""
        if not self.has_encoder:
            return Memory()
        with torch.inference_mode():
            encoded = self._model.get_encoder()(torch.tensor([prompt], device=self._model.device))[0]
        return Memory(encoded=_Row((encoded,), 0, len(prompt)))

    @torch.inference_mode()
    def step(
        self, memories: Sequence[Memory], tokens: Sequence[Sequence[int]], outputs: int
    ) -> tuple[torch.Tensor, list[Memory]]:
        """Run one forward pass on each sequence's cache in `memories` and its equally many new `tokens`.

        Return [sequence, output, vocabulary] logits for the last `outputs` positions, and the new states.
        Give one sequence only, unless `self.batches` is true.
        """
        new, prefix = torch.tensor(tokens, device=self._model.device), "decoder_" * self.has_encoder
        inputs: dict[str, Any] = {f"{prefix}input_ids": new, "use_cache": True}
        owns = [memory.own for memory in memories if memory.own]
        state: Any = DynamicCache() if self.batches else memories[0].opaque
        if owns:
            tensors, mask = _stack(owns)
            state, mask = _to_cache(tensors), torch.cat([mask, torch.ones_like(new)], dim=1)
            inputs[f"{prefix}attention_mask"] = mask
            if f"{prefix}position_ids" in self._arguments:
                inputs[f"{prefix}position_ids"] = mask.cumsum(1)[:, -new.shape[1] :] - 1
        if encodeds := [memory.encoded for memory in memories if memory.encoded]:
            (encoded, *crossing), inputs["attention_mask"] = _stack(encodeds)
            inputs["encoder_outputs"] = BaseModelOutput(encoded)
            state = EncoderDecoderCache(state, _to_cache(crossing)) if self.batches else state
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = max(outputs, 1)
        if self._state_name and state is not None:
            inputs[self._state_name] = state
        result = self._model(**inputs)
        logits = result.logits[:, result.logits.shape[1] - outputs :]
        state = result.get(self._state_name) if self._state_name else None
        if not self.batches:
            return logits, [memories[0]._replace(opaque=state)]
        own = _from_cache(state.self_attention_cache if encodeds else state)
        shared = (encoded, *_from_cache(state.cross_attention_cache)) if encodeds else ()
        return logits, [
            Memory(
                _Row(own, index, (memory.own.length if memory.own else 0) + new.shape[1]),
                memory.encoded and _Row(shared, index, memory.encoded.length),
            )
            for index, memory in enumerate(memories)
        ]

    def _probe(self) -> int:
        """Run trial prompts, and return the model's KV cache bytes per token.

        Set `self.batches` if a padded batch gives the same logits as single sequences. Raise SetupError if
        the logits are not finite.
        """
        texts = [list(range(20, 23)), list(range(30, 41))]
        alone = [self.step([self.begin(text)], [[*self.opening, *text, 7]], 1) for text in texts]
        if not all(logits.isfinite().all() for logits, _ in alone):
            raise SetupError("The model's logits are not finite. Check the weights and the dtype.")
        state = alone[0][1][0].opaque
        cache = state.self_attention_cache if type(state) is EncoderDecoderCache else state
        layers = getattr(cache, "layers", [])
        cached = (getattr(layer, name, None) for layer in layers for name in ("keys", "values"))
        token_bytes = sum(
            tensor.nbytes // tensor.shape[-2]
            for tensor in cached
            if isinstance(tensor, torch.Tensor) and tensor.numel()
        )
        is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        if not (layers and is_plain and type(cache) is DynamicCache):
            return token_bytes
        try:
            self.batches, expected = True, torch.cat([logits for logits, _ in alone]).float()
            memories = [self.step([self.begin(text)], [[*self.opening, *text]], 0)[1][0] for text in texts]
            error = (self.step(memories, [[7], [7]], 1)[0] - expected).std() / expected.std()
            self.batches = bool(error < probe_tolerance(self._model))
        except Exception:  # The model does not accept a padded DynamicCache.
            self.batches = False
        return token_bytes
