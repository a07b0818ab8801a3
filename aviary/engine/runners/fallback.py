"""Runs step plans on a transformers model. The cache manager's blocks then only count tokens."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from aviary.engine.plan import Sampled, SamplingPlan, Slot, StepPlan
from aviary.engine.runners.sampler import Sampler
from aviary.kernels.interface import BatchLimits, Kernels
from aviary.modeling.cache_layout import CacheSpec
from aviary.modeling.pretrained.fallback import FallbackModel, Memory

_SHORT_TOKENS = 128  # Sequences of up to twice this share a batch, whatever their lengths.


@dataclass(eq=False, slots=True)
class _State:
    """One sequence's tokens, and its transformers cache."""

    prompt_length: int
    tokens: list[int]
    memory: Memory | None = None
    remembered: int = 0  # How many tokens `memory` covers.


class _Work(NamedTuple):
    """One sequence's part of a step: its first position, and how many of its tokens need logits."""

    state: _State  # Its tokens end with this step's.
    position: int
    outputs: int


class FallbackRunner:
    """A `Runner` for a transformers model that keeps its own KV cache for each sequence."""

    kernels = "transformers"
    cache_groups: tuple[CacheSpec, ...] = (CacheSpec(),)
    shares_prefixes = is_asynchronous = False

    def __init__(
        self, model: FallbackModel, samplers: Kernels[Any], capacity: BatchLimits, vocab_size: int
    ) -> None:
        """Allocate the logits buffer. `samplers` are the kernels that sample from it."""
        self.weight_bytes = model.weight_bytes
        self._model, self._sampler = model, Sampler(samplers)
        self._logits = self._buffer = samplers.new_program(capacity).buffer(vocab_size, logits=True)
        self._states: dict[int, _State] = {}

    def start(self, plan: StepPlan) -> None:
        """Run a plan's forward pass: decoding sequences in batches of similar length, the rest one by one."""
        self._sampler.fill_in(plan.tokens)
        works = self._apply_plan(plan)
        batches: defaultdict[int, list[_State]] = defaultdict(list)
        for work in filter(self._joins_batch, works):  # Batched with others at most twice as long.
            batches[max(work.position, _SHORT_TOKENS).bit_length()].append(work.state)
        results = {}
        for states in batches.values():
            before = [state.memory for state in states if state.memory is not None]
            logits, memories = self._model.step(before, [state.tokens[-1:] for state in states], 1)
            for state, rows, memory in zip(states, logits, memories, strict=True):
                results[state], state.memory, state.remembered = rows, memory, len(state.tokens)
        row = 0
        for work in works:
            own = results[work.state] if work.state in results else self._run_alone(work)
            if own is not None:
                self._buffer[row : row + work.outputs] = own[:, : self._buffer.shape[1]]
                row += work.outputs
        self._logits = self._buffer[:row]

    def sample(self, plan: SamplingPlan) -> None:
        """Begin sampling from the last pass's logits."""
        self._sampler.launch(self._logits, plan)

    def finish(self) -> Sampled:
        """Wait for the last `sample`, and return its results."""
        return self._sampler.settle()

    def read_slots(self, slots: list[Slot]) -> list[bytes]:
        """Raise TypeError: this runner has no KV blocks to read."""
        raise TypeError("It keeps no blocks.")

    def progress(self) -> int:
        """Return a counter that grows while the model computes, to tell a slow step from a hang."""
        return self._model.progress()

    def timings(self) -> dict[str, float]:
        """Return an empty dict, since transformers' operations are not timed."""
        return {}

    def _apply_plan(self, plan: StepPlan) -> list[_Work]:
        """Update each sequence's tokens and cache from a plan's forks, releases and new tokens.

        Return, for each scheduled sequence, its state, its first position and how many tokens need logits.
        """
        states = self._states
        for parent, child in plan.changes.forks:
            memory = None if (own := states[parent].memory) is None else own.fork()
            states[child] = replace(states[parent], tokens=states[parent].tokens.copy(), memory=memory)
        for released in plan.changes.released:
            states.pop(released, None)
        states |= {sequence: _State(length, []) for sequence, length in plan.prompt_lengths.items()}
        works, row, tokens = [], 0, plan.tokens.tolist()
        for sequence, position, count, outputs, _ in plan.sequences.T.tolist():
            states[sequence].tokens[position:] = tokens[row : row + count]
            works.append(_Work(states[sequence], position, outputs))
            row += count
        return works

    def _joins_batch(self, work: _Work) -> bool:
        """Return whether this work decodes one token from an up-to-date cache, and so can be batched."""
        state, position, outputs = work
        is_next = state.memory is not None and state.remembered == position == len(state.tokens) - 1
        return self._model.batches and is_next and outputs == 1

    def _run_alone(self, work: _Work) -> torch.Tensor | None:
        """Run one sequence by itself, update its cache, and return its logits.

        Return None, and run nothing, if the model must wait for the whole prompt.
        """
        model, (state, position, outputs) = self._model, work
        # An encoder needs the whole prompt, and some states can be continued by only one token at a time.
        if not outputs and (model.has_encoder or not model.batches):
            return None
        goes_on = state.remembered <= position and (
            model.batches or state.remembered == len(state.tokens) - 1
        )
        if state.memory is not None and goes_on:
            memory, tokens = state.memory, state.tokens[state.remembered :]
        else:
            memory = model.begin(state.tokens[: state.prompt_length])
            tokens = model.opening + state.tokens[state.prompt_length * model.has_encoder :]
        logits, [memory] = model.step([memory], [tokens], outputs)
        # A model that keeps nothing reads its whole text each time.
        if memory.own or memory.opaque is not None:
            state.memory, state.remembered = memory, len(state.tokens)
        return logits[0]
