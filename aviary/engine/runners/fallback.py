"""Runs the engine's chunks on a transformers model. The scheduler's blocks then only count tokens."""

from collections import defaultdict
from collections.abc import Mapping
from collections.abc import Sequence as Many
from typing import Any, NamedTuple

import torch

from aviary.engine.core.generation import Generation
from aviary.engine.core.scheduler import Sequence
from aviary.kernels.batch import Chunk
from aviary.kernels.interface import BatchLimits, Draw, Kernels
from aviary.modeling.pretrained.fallback import FallbackModel, Memory

_SHORT_TOKENS = 128  # Sequences of up to twice this share a batch, whatever their lengths.


class _State(NamedTuple):
    computed: int
    memory: Memory


class FallbackRunner:
    kernels = "transformers"
    shares_prefixes = False

    def __init__(
        self, model: FallbackModel, samplers: Kernels[Any], capacity: BatchLimits, vocab_size: int
    ) -> None:
        self.weight_bytes = model.weight_bytes
        self._model, self._samplers = model, samplers
        self._logits = samplers.new_program(capacity).buffer(vocab_size, logits=True)
        self._states: dict[Sequence, _State] = {}

    def forward(self, work: Mapping[Generation, Chunk]) -> torch.Tensor:
        self._states = {sequence: state for sequence, state in self._states.items() if sequence.blocks}
        batches: defaultdict[int, list[Generation]] = defaultdict(list)
        for generation, chunk in work.items():
            if self._joins_batch(generation.sequence, chunk):  # With others at most twice as long.
                batches[max(chunk.position, _SHORT_TOKENS).bit_length()].append(generation)
        results = {}
        for decoding in batches.values():
            states = [self._states[each.sequence] for each in decoding]
            logits, memories = self._model.step(
                [s.memory for s in states], [work[e].tokens for e in decoding], 1
            )
            for generation, state, rows, memory in zip(decoding, states, logits, memories, strict=True):
                results[generation] = rows
                self._states[generation.sequence] = _State(state.computed + 1, memory)
        row = 0
        for generation, chunk in work.items():
            own = results[generation] if generation in results else self._run_alone(generation, chunk)
            if own is not None:
                self._logits[row : row + chunk.outputs] = own[:, : self._logits.shape[1]]
                row += chunk.outputs
        return self._logits[:row]

    def _joins_batch(self, sequence: Sequence, chunk: Chunk) -> bool:
        state = self._states.get(sequence)
        is_next = state and state.computed == chunk.position
        return bool(self._model.batches and is_next and len(chunk.tokens) == chunk.outputs == 1)

    def _run_alone(self, generation: Generation, chunk: Chunk) -> torch.Tensor | None:
        model, sequence, prompt = self._model, generation.sequence, generation.job.prompt
        stop = chunk.position + len(chunk.tokens)
        # An encoder needs the whole prompt, and some states can be continued by only one token at a time.
        if not chunk.outputs and (model.has_encoder or not model.batches):
            return None
        state = self._states.get(sequence)
        if state and state.computed <= chunk.position and (model.batches or state.computed == stop - 1):
            memory, tokens = state.memory, sequence.tokens[state.computed : stop]
        else:
            memory = model.begin(prompt)
            tokens = model.opening + sequence.tokens[len(prompt) * model.has_encoder : stop]
        logits, [memory] = model.step([memory], [tokens], chunk.outputs)
        # A model that keeps nothing reads its whole text each time.
        if memory.own or memory.opaque is not None:
            self._states[sequence] = _State(stop, memory)
        return logits[0]

    def sample(self, logits: torch.Tensor, draws: Many[Draw]) -> torch.Tensor:
        return self._samplers.sample(logits, draws)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        if state := self._states.get(parent):
            self._states[child] = _State(state.computed, state.memory.fork())

    def progress(self) -> int:
        return self._model.progress

    def timings(self) -> dict[str, float]:
        return {}
