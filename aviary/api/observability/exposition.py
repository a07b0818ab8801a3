"""Prometheus's text format."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate

from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from aviary.service.metrics import METRICS, SUM, WHOLE_SERVICE, Metric, Series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Parts = Mapping[str | int, float]


def render(values: Mapping[Series, float], models: Collection[str]) -> bytes:
    """Return the metrics of `models` in Prometheus's text format.

    WHOLE_SERVICE among them adds the series that belong to no model.
    """
    return generate_latest(_Snapshot(values, models))


class _Snapshot(Collector):
    """A Prometheus collector over a fixed set of values."""

    def __init__(self, values: Mapping[Series, float], models: Collection[str]) -> None:
        """Group the values by metric and model. Only those of `models` are collected."""
        self._models, self._service = sorted({*models} - {WHOLE_SERVICE}), {*models} & {WHOLE_SERVICE}
        self._parts: defaultdict[tuple[str, str], dict[str | int, float]] = defaultdict(dict)
        for (name, model, part), value in values.items():
            self._parts[name, model][part] = value

    def collect(self) -> Iterator[core.Metric]:
        """Yield each metric's family, with samples for each model or for the whole service."""
        for metric in METRICS:
            family = core.Metric(metric.name, metric.help, metric.kind)
            for model in self._models if metric.is_by_model else self._service:
                owner = {"model_id": model} if model else {}
                for suffix, labels, value in _samples(metric, self._parts[metric.name, model]):
                    family.add_sample(metric.name + suffix, owner | labels, value)
            yield family


def _samples(metric: Metric, parts: _Parts) -> Iterator[tuple[str, dict[str, str], float]]:
    """Yield the name suffix, labels and value of each Prometheus sample of one metric.

    `parts` maps a counter's label values, or a histogram's bucket indexes and SUM, to their values.
    """
    if metric.kind == "gauge":
        yield from (("", {}, value) for value in parts.values())
    elif metric.kind == "counter":
        for label in dict.fromkeys([*metric.values, *parts]):
            yield "_total", {metric.label: str(label)} if metric.label else {}, parts.get(label, 0)
    else:
        counts = list(accumulate(parts.get(bucket, 0) for bucket in range(len(metric.bounds) + 1)))
        for bound, count in zip([*metric.bounds, float("inf")], counts, strict=True):
            yield "_bucket", {"le": floatToGoString(bound)}, count  # type: ignore[no-untyped-call]
        yield "_count", {}, counts[-1]
        yield "_sum", {}, parts.get(SUM, 0)
