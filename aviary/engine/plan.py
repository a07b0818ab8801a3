"""What the engine and a runner say to each other. It is all plain data, with no device tensor."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from aviary.engine.outputs.completion import Score
from aviary.engine.sampling.edits import Edits
from aviary.kernels.interface import Draw
from aviary.modeling.cache_layout import CacheSpec
from aviary.modeling.vision.rows import ImageRows


class Slot(NamedTuple):
    """A KV block, or the place of a recurrent state."""

    number: int
    is_state: bool


@dataclass(slots=True)
class CacheChanges:
    """The changes to the KV cache since the last step. They apply in field order, before computing."""

    # A sequence's id, a group of layers, a column of their block table, and the blocks from there on.
    tables: list[tuple[int, int, int, list[int]]] = field(default_factory=list)
    forks: list[tuple[int, int]] = field(default_factory=list)  # The ids of a parent and of its child.
    copies: dict[int, int] = field(default_factory=dict)  # Each block is filled from the one that it maps to.
    imports: dict[Slot, bytes] = field(default_factory=dict)  # Contents to write, as from `read_slots`.
    released: list[int] = field(default_factory=list)


class StepPlan(NamedTuple):
    """The input of one step, which every rank gets: a run of tokens for each scheduled sequence."""

    # A row each for the sequences' ids, first positions, tokens, last tokens that need logits, and adapters.
    sequences: NDArray[np.int32]
    # All runs, concatenated. ~n stands for draw n of the last `sample`, which the engine has yet to see.
    tokens: NDArray[np.int32]
    changes: CacheChanges
    prompt_lengths: dict[int, int]  # By id, for the sequences that start here at position 0.
    states: NDArray[np.int32] | None = None  # As in a `Batch`, if the model has recurrent layers.
    images: ImageRows | None = None


class PromptQuery(NamedTuple):
    """Asks for the scores of known tokens, in consecutive rows."""

    row: int
    tokens: tuple[int, ...]
    alternatives: int


class BeamQuery(NamedTuple):
    """Asks for a row's likeliest tokens. The edits are to row 0, and apply to log-probabilities."""

    row: int
    top_k: int
    edits: Edits
    alternatives: int | None


class Candidate(NamedTuple):
    """A possible next token of a beam."""

    logprob: float  # After the edits.
    token: int
    score: Score | None


@dataclass(slots=True)
class SamplingPlan:
    """What to read from the last step's logits."""

    draws: list[Draw] = field(default_factory=list)
    edits: Edits = field(default_factory=Edits)
    alternatives: dict[int, int] = field(default_factory=dict)  # By draw, how many top logprobs.
    prompts: list[PromptQuery] = field(default_factory=list)
    beams: list[BeamQuery] = field(default_factory=list)


@dataclass(slots=True)
class Sampled:
    """The answers to a `SamplingPlan`, in its order."""

    tokens: list[int] = field(default_factory=list)
    scores: dict[int, Score] = field(default_factory=dict)
    prompts: list[list[Score]] = field(default_factory=list)
    beams: list[list[Candidate]] = field(default_factory=list)


class Runner(Protocol):
    """Runs steps on a device: `start`, `sample`, `finish`. The next `start` may precede that `finish`."""

    kernels: str
    weight_bytes: int
    cache_groups: tuple[CacheSpec, ...]
    shares_prefixes: bool  # Whether one sequence can read another's KV blocks.
    is_asynchronous: bool  # Whether the device works on after `start` has returned.

    def start(self, plan: StepPlan) -> None:
        """Begin a forward pass."""

    def sample(self, plan: SamplingPlan) -> None:
        """Begin sampling from the last pass's logits. After `finish`, it may be called for other rows."""

    def finish(self) -> Sampled:
        """Wait for the last `sample`, and return its results."""

    def read_slots(self, slots: list[Slot]) -> list[bytes]:
        """Return the bytes of each KV block or recurrent state, joined over ranks, once queued passes end."""

    def progress(self) -> int:
        """Return a counter that grows while the runner computes, to tell a slow step from a hang."""

    def timings(self) -> dict[str, float]:
        """Return the seconds that the last forward pass spent in each kind of operation, for the trace."""
