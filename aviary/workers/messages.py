"""What routers, replicas and workers say to each other about requests."""

from dataclasses import dataclass, field
from typing import NamedTuple

from aviary.engine.interface import Load
from aviary.engine.limits import Limits
from aviary.engine.request import Conversation, Delta, Job, Prepared, Request, Spans, Tokens
from aviary.errors import AviaryError
from aviary.workers.channel import Address

HEARTBEAT_S = 0.5
IMPORT_SILENCE_S = 60  # A process that is starting may be silent this long: an import holds its interpreter.

JobKey = tuple[str, int]  # A ticket's id, and the job's index in its request.


class Resume(NamedTuple):
    jobs: dict[int, Job]  # The unfinished ones, with their tokens so far.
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


Query = Tokenize | Detokenize | Locate
Work = Request | Prepared | Resume | Query


@dataclass(frozen=True, slots=True)
class Ticket:
    """One attempt at a request. Its Serve call lasts as long as it does, so that Serve sees the load."""

    id: str
    inbox: Address
    replica: str | None  # Where it should go. With none ready, any will hold it for a moment.
    work: Work = field(repr=False)


class Answered(NamedTuple):
    value: Tokens | Spans | str


class Retry(NamedTuple):
    """The attempt is over, and the request is not."""

    lost_worker: bool = False  # The request was running when its worker went.
    crashed: bool = False  # The engine raised an exception, so a request is the likely cause.
    dead_replica: str | None = None  # It died before it had accepted the request.


Outcome = Answered | Retry | AviaryError | None


class Accepted(NamedTuple):
    ticket: str
    replica: str
    weights: str
    prepared: Prepared | None  # The router already has it for a resumed request.


class Submit(NamedTuple):
    ticket: str
    jobs: dict[int, Job]


class Cancel(NamedTuple):
    ticket: str


class Allow(NamedTuple):
    """An engine runs freely until it is told otherwise."""

    steps: float


class Paused(NamedTuple):
    """The engine has taken the steps that it was allowed."""


class Outputs(NamedTuple):
    deltas: list[tuple[JobKey, Delta]]


class Heartbeat(NamedTuple):
    activity: str  # While loading.
    progress: int
    load: Load
    is_stepping: bool


class WorkerInfo(NamedTuple):
    pid: int
    node: str
    kernels: str
    weight_bytes: int
    weights: str  # Tells one set of weights, at one precision, from another.
    limits: Limits


class Failed(NamedTuple):
    reason: str
