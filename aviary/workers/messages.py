"""What routers, replicas and workers say to each other about requests."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from aviary.cluster.cpu_use import ProcessId
from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Conversation, Delta, Job, Prepared, Request, Tokens
from aviary.errors import AviaryError

HEARTBEAT_S = 0.5
IMPORT_SILENCE_S = 60  # A process that is starting may be silent this long: an import holds its interpreter.

JobKey = tuple[str, int]  # A ticket's id, and the job's index in its request.


class FoldedJobs(NamedTuple):
    """Jobs that share a prompt. It may hold images, and is sent once."""

    first: Job
    each: list[tuple[int, int, Tokens]]  # A job's index, its choice and its tokens so far.


def fold(jobs: Mapping[int, Job]) -> list[FoldedJobs]:
    folded: list[FoldedJobs] = []
    for index, job in jobs.items():
        first = folded[-1].first if folded and job.choice else None
        if not first or replace(job, choice=first.choice, generated=first.generated) != first:
            folded.append(FoldedJobs(job, []))
        folded[-1].each.append((index, job.choice, job.generated))
    return folded


def unfold(folded: Iterable[FoldedJobs]) -> dict[int, Job]:
    return {
        index: first if choice == first.choice else replace(first, choice=choice, generated=generated)
        for first, each in folded
        for index, choice, generated in each
    }


class Resume(NamedTuple):
    jobs: list[FoldedJobs]  # The unfinished ones, with their tokens so far.
    weights: str
    suspect: bool  # It may be what killed its workers.


class Tokenize(NamedTuple):
    prompt: str | Conversation
    add_special_tokens: bool
    model: str = ""  # An adapter may have a chat template of its own.


class Detokenize(NamedTuple):
    tokens: Tokens


class Locate(NamedTuple):
    text: str


class KeepLoaded(NamedTuple):
    seconds: float | None


Query = Tokenize | Detokenize | Locate | KeepLoaded
Work = Request | Prepared | Resume | Query


class Answered(NamedTuple):
    value: Any  # Tokens, their spans, or a text.


class Retry(NamedTuple):
    """The attempt is over, and the request is not."""

    lost_worker: bool = False  # The request was running when its worker went.
    crashed: bool = False  # The engine raised an exception, so a request is the likely cause.
    dead_replica: str | None = None  # It died before it had accepted the request.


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
    """From a prefill group, by way of the replica, to the group that decodes."""

    ticket: str
    identity: str  # Of the engine that made them.
    moved: list[tuple[bytes, bytes]]


class Allow(NamedTuple):
    """An engine runs freely until it is told otherwise."""

    steps: float


class Paused(NamedTuple):
    """The engine has taken the steps that it was allowed."""


class Outputs(NamedTuple):
    deltas: list[tuple[JobKey, Delta]]


Order = Submit | Cancel | Allow | CountCached | MovedBlocks | FindAdapter
Reply = Outputs | Cached | MovedBlocks | FoundAdapter


class Heartbeat(NamedTuple):
    activity: str  # While loading.
    progress: int
    load: Load
    is_stepping: bool
    has_files: bool = True  # Until then it waits for downloads, which have timeouts of their own.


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
