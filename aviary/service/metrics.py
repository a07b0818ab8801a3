"""The metrics, and counters of them that processes can add together. docs/reference/metrics.md lists them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, NamedTuple

# A metric's name, a model's id, and a label's value, a histogram's bucket or SUM.
Series = tuple[str, str, str | int]
SUM = "sum"
WHOLE_SERVICE = ""  # In place of a model's id.


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    help: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # These start at zero, or `increase` would miss their first count.
    bounds: tuple[float, ...] = ()
    is_by_model: bool = True  # Otherwise its series are the WHOLE_SERVICE's.


_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_GAPS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_CODES = ("invalid_value", "context_length_exceeded", "queue_full", "model_unavailable", "internal_error")
_CAUSES = (
    *(code for code in _CODES if code != "internal_error"),
    "invalid_api_key",
    "rate_limit_exceeded",
    "insufficient_quota",
    "model_not_found",
    "storage_unavailable",
)

METRICS: list[Metric] = []


def _listed(metric: Metric) -> Metric:
    """Register a metric in METRICS with the prefix `aviary_`, and return it."""
    METRICS.append(metric._replace(name=f"aviary_{metric.name}"))
    return METRICS[-1]


def _counter(name: str, text: str) -> Metric:
    """Register a counter that has a series for each model. `text` is its help."""
    return _listed(Metric("counter", name, text))


def _gauge(name: str, text: str) -> Metric:
    """Register a gauge that has a series for each model. `text` is its help."""
    return _listed(Metric("gauge", name, text))


def _service_gauge(name: str, text: str) -> Metric:
    """Register a gauge that has one series for the whole service."""
    return _listed(Metric("gauge", name, text, is_by_model=False))


def _by_team(name: str, text: str) -> Metric:
    """Register a counter that has a series for each model and team."""
    return _listed(Metric("counter", f"team_{name}", text, "team", values=()))


def _histogram(name: str, text: str, bounds: tuple[float, ...]) -> Metric:
    """Register a histogram of seconds, with `bounds` as its buckets' upper limits."""
    return _listed(Metric("histogram", f"{name}_seconds", text, bounds=bounds))


STARTED = _counter("requests_started", "Requests sent to a model.")
FINISHED = _counter("requests_finished", "Requests answered in full.")
ERRORED = _listed(Metric("counter", "requests_errored", "Requests refused or failed.", "code", _CODES))
CANCELLED = _counter("requests_cancelled", "Requests whose caller left.")
REFUSED = _listed(
    Metric("counter", "refusals", "Requests turned away, by cause.", "cause", _CAUSES, is_by_model=False)
)
FALLBACKS = _listed(Metric("counter", "fallbacks", "Requests that another model answered.", "to", values=()))
INPUT = _counter("tokens_input", "Prompt tokens.")
CACHED = _counter("tokens_cached", "Prompt tokens found in the prefix cache.")
CACHE_HITS = _counter("requests_cached", "Requests that found part of their prompt in the prefix cache.")
GENERATED = _counter("tokens_generated", "Generated tokens.")
DRAFT_TOKENS = _counter("tokens_guessed", "Tokens that speculation proposed.")
ACCEPTED_TOKENS = _counter("tokens_guessed_right", "Proposed tokens that were kept.")
PREEMPTIONS = _counter("preemptions", "Times that a running sequence gave up its KV blocks.")
FAILOVERS = _counter("failovers", "Times that a request was sent again after losing its worker.")
WORKER_RESTARTS = _counter("worker_restarts", "Worker groups that a replica lost and replaced.")
ROLLOVERS = _listed(Metric("counter", "rollovers", "Changes of version.", "outcome", ("done", "failed")))

QUEUE_TIME = _histogram("queue_time", "From a request's arrival to its first engine step.", _WAITS)
FIRST_TOKEN = _histogram("time_to_first_token", "From a request's arrival to its first token.", _WAITS)
BETWEEN_TOKENS = _histogram("time_between_tokens", "From one token of a sequence to the next.", _GAPS)
DURATION = _histogram("request_duration", "From a request's arrival to its last token.", _WAITS)

RUNNING = _gauge("sequences_running", "Sequences in the engines' batches.")
QUEUED = _gauge("sequences_queued", "Sequences waiting for a place in a batch.")
KV_IN_USE = _gauge("kv_tokens_in_use", "KV cache that running sequences hold.")
KV_CAPACITY = _gauge("kv_tokens_capacity", "KV cache of the loaded replicas.")
REPLICAS_READY = _gauge("replicas_ready", "Replicas that can answer.")
HEALTHY = _gauge("model_healthy", "1 if the model can answer, or is scaled to zero by choice.")

TEAM_REQUESTS = _by_team("requests", "Requests that a model accepted.")
TEAM_TOKENS = _by_team("tokens", "Tokens as budgets count them.")
TEAM_COST = _by_team("cost", "What the tokens cost, at the models' prices.")

STATE_PROBLEMS = _service_gauge("state_problems", "Files of the state that are damaged or cannot be saved.")
KEY_FILE_MISTAKES = _service_gauge(
    "key_file_mistakes", "Mistakes that keep a key file's edits from counting."
)


class Counters:
    def __init__(self) -> None:
        self.values: defaultdict[Series, float] = defaultdict(float)

    def add(self, metric: Metric, model: str, amount: float = 1, label: str = "") -> None:
        self.values[metric.name, model, label] += amount

    def observe(self, metric: Metric, model: str, seconds: float, count: int = 1) -> None:
        """Add `count` equal observations, which together took `seconds`, to a model's histogram."""
        self.values[metric.name, model, bisect_left(metric.bounds, seconds / count)] += count
        self.values[metric.name, model, SUM] += seconds

    def merge(self, values: Mapping[Series, float]) -> None:
        """Add another process's values to these, series by series."""
        for series, value in values.items():
            self.values[series] += value

    def take(self) -> dict[Series, float]:
        """Return the values, and reset them."""
        values, self.values = self.values, defaultdict(float)
        return dict(values)
