"""The messages about requests that routers, replicas and workers exchange."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from aviary.cluster.cpu_use import ProcessId
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Conversation, Delta, Job, Prepared, Request, Tokens
from aviary.errors import AviaryError

HEARTBEAT_S = 0.5
IMPORT_SILENCE_S = 60  # A starting process may be silent this long, since an import can hold the GIL.

JobKey = tuple[str, int]  # A ticket's id, and the job's index in its request.


class FoldedJobs(NamedTuple):
    """Jobs that share a prompt, grouped so that the prompt and its images are sent only once."""

    first: Job
    each: list[tuple[int, int, Tokens]]  # A job's index, its choice and its tokens so far.


def fold(jobs: Mapping[int, Job]) -> list[FoldedJobs]:
    """Group consecutive jobs that differ only in their choice index and generated tokens.

    Their shared prompt and images are then sent only once.
    """
    folded: list[FoldedJobs] = []
    for index, job in jobs.items():
        first = folded[-1].first if folded and job.choice else None
        if not first or replace(job, choice=first.choice, generated=first.generated) != first:
            folded.append(FoldedJobs(job, []))
        folded[-1].each.append((index, job.choice, job.generated))
    return folded


def unfold(folded: Iterable[FoldedJobs]) -> dict[int, Job]:
    """Expand groups of jobs that share a prompt, as `fold` makes them, back into jobs by index."""
    return {
        index: first if choice == first.choice else replace(first, choice=choice, generated=generated)
        for first, each in folded
        for index, choice, generated in each
    }


class Resume(NamedTuple):
    """Asks a replica to continue a request whose workers were lost."""

    jobs: list[FoldedJobs]  # The unfinished ones, with their tokens so far.
    weights: str
    suspect: bool  # The request may be what crashed its workers.


class Tokenize(NamedTuple):
    prompt: str | Conversation
    add_special_tokens: bool
    model: str = ""  # An adapter may have a chat template of its own.


class Detokenize(NamedTuple):
    tokens: Tokens


class Locate(NamedTuple):
    """Asks for the spans of a text's tokens."""

    text: str


class KeepLoaded(NamedTuple):
    """Asks an on-demand model to load, and to stay loaded for `seconds` once idle."""

    seconds: float | None


Query = Tokenize | Detokenize | Locate | KeepLoaded
Work = Request | Prepared | Resume | Query


class Answered(NamedTuple):
    value: Any  # Tokens, their spans, or a text.


class Retry(NamedTuple):
    """Tells the router that this attempt failed, and that the request should be tried again."""

    lost_worker: bool = False  # The request was running when its worker went.
    crashed: bool = False  # The engine raised an exception, so a request is the likely cause.
    dead_replica: str | None = None  # The replica that died before it had accepted the request.


Outcome = Answered | Retry | AviaryError | None


class Accepted(NamedTuple):
    ticket: str
    weights: str
    prepared: Prepared | None  # Without its jobs. The router already has it for a resumed request.
    jobs: list[FoldedJobs]


class Submit(NamedTuple):
    ticket: str
    jobs: list[FoldedJobs]


class Cancel(NamedTuple):
    ticket: str


class CountCached(NamedTuple):
    ticket: str
    job: Job


class Cached(NamedTuple):
    ticket: str
    blocks: int


class FindAdapter(NamedTuple):
    ticket: str
    id: str  # BASE:NAME.


class FoundAdapter(NamedTuple):
    ticket: str
    versioned_id: str = ""
    chat_template: str | None = None
    error: AviaryError | None = None


class MovedBlocks(NamedTuple):
    """KV blocks sent from a prefill group, through the replica, to the decode group."""

    ticket: str
    identity: str  # The KV identity of the engine that made the blocks.
    moved: list[tuple[bytes, bytes]]


class Allow(NamedTuple):
    """Limits how many more steps an engine may take. Until it gets one, it runs freely."""

    steps: float


class Paused(NamedTuple):
    """Reports that the engine has taken all the steps that `Allow` gave it."""


class Outputs(NamedTuple):
    deltas: list[tuple[JobKey, Delta]]


Order = Submit | Cancel | Allow | CountCached | MovedBlocks | FindAdapter
Reply = Outputs | Cached | MovedBlocks | FoundAdapter


class Heartbeat(NamedTuple):
    activity: str  # What the worker is doing while it loads.
    progress: int
    load: Load
    is_stepping: bool
    has_files: bool = True  # False while it waits for downloads, which have timeouts of their own.


class Hello(NamedTuple):
    """A worker's first message."""

    rank: int
    process: ProcessId | None = None


class WorkerInfo(NamedTuple):
    pid: int
    node: str
    kernels: str
    weight_bytes: int
    weights: str  # Tells one set of weights, at one precision, from another.
    limits: Limits


class Failed(NamedTuple):
    reason: str
    crashed: bool = True  # The engine raised an exception, so a request is the likely cause.
