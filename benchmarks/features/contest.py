"""Has contenders take turns on the same inputs, and makes a row for each interface."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from benchmarks.features.run_setup import Unavailable
from benchmarks.features.table import Row, describe, format_seconds

HTTP, LLM, BATCH = "HTTP", "`LLM`", "batch"
AVIARY = "Aviary"
MAX_ROUNDS = 15
TOLERANCE = 0.01  # By this share, a peer's counts may differ from Aviary's.


class Work(NamedTuple):
    """Requests to one route, which are all sent at once."""

    url: str
    bodies: list[dict]


class Contender(NamedTuple):
    name: str
    interfaces: tuple[str, ...]  # The rows in which it counts.
    answer: Callable  # Does a Work, and returns a Counter of what that took, such as tokens.
    turn: Callable = nullcontext  # Returns a context manager for around `answer`. It is not timed.


def absent(name, interfaces, error):
    """Return a contender that could not start, and gives the reason in each of its rows."""

    def answer(_):
        raise Unavailable(describe(error))

    return Contender(name, interfaces, answer)


@dataclass
class Entry:
    """One contender's rounds on one input."""

    contender: Contender
    spans: list[float] = field(default_factory=list)
    counts: list[dict] = field(default_factory=list)
    failure: str = ""

    @property
    def seconds(self):
        return statistics.median(self.spans)

    def take_turn(self, work):
        """Time the contender on `work`. After a failure, it takes no more turns."""
        if self.failure:
            return
        try:
            with self.contender.turn():
                began = time.perf_counter()
                self.counts.append(self.contender.answer(work))
                self.spans.append(time.perf_counter() - began)
        except Exception as error:
            self.failure = describe(error)

    def total(self, kind):
        return sum(counts.get(kind, 0) for counts in self.counts)

    def check_against(self, ours, tolerance):
        """Return how its work differed from that of Aviary's entry, or "" if it was the same."""
        for kind in ours.counts[0]:
            if not math.isclose(self.total(kind), ours.total(kind), rel_tol=tolerance):
                return f"{self.total(kind)} {kind}, against Aviary's {ours.total(kind)}"
        return ""


def take_turns(contenders, make_work, seconds):
    """Return each contender's Entry. Each round has new work, and rounds go on for `seconds`."""
    entries, deadline = [Entry(contender) for contender in contenders], time.monotonic() + seconds
    for number in range(MAX_ROUNDS):
        work = make_work()
        for entry in reversed(entries) if number % 2 else entries:
            entry.take_turn(work)
        if time.monotonic() > deadline:
            break
    return entries


def make_rows(feature, size, entries, tolerance=TOLERANCE):
    """Yield a row for each of Aviary's interfaces, beside the fastest peer that did the same work."""
    for ours in (entry for entry in entries if entry.contender.name == AVIARY):
        [interface] = ours.contender.interfaces
        if ours.failure:
            yield Row(feature, interface, size, notes=(ours.failure,))
            continue
        finishers, notes = [], []
        for entry in entries:
            if entry is ours or interface not in entry.contender.interfaces:
                continue
            if reason := entry.failure or entry.check_against(ours, tolerance):
                notes.append(f"{entry.contender.name}: {reason}")
            else:
                finishers.append((entry.seconds, entry.contender.name))
        (peer_seconds, peer), *slower = sorted(finishers) or [(None, "")]
        notes += [f"{name}: {format_seconds(seconds)}" for seconds, name in slower[:1]]
        yield Row(feature, interface, size, ours.seconds, peer, peer_seconds, tuple(notes))


def time_feature(feature, contenders, setup, inputs):
    """Warm the contenders up, and yield the feature's rows for each of its sizes."""
    for size in feature.warm_ups:
        warmed = take_turns(contenders, partial(feature.make_work, inputs, *size), 0)
    if setup.is_quick:
        yield from make_rows(feature.name, "the warm-up", warmed, feature.tolerance)
        return
    for label, size in feature.sizes.items():
        entries = take_turns(contenders, partial(feature.make_work, inputs, *size), setup.seconds)
        yield from make_rows(feature.name, label, entries, feature.tolerance)
