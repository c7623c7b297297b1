"""What all of a server's processes share: its status, the counts behind its limits, and the figures of `/metrics`."""

import mmap
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from itertools import accumulate, count
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from stepline.runtime import Report

_STATUSES = ("starting", "ready", "recovering", "draining")
_OUTCOMES = ("succeeded", "refused", "failed", "cancelled")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_HISTOGRAMS = {
    "query_seconds": "From a request to its last output.",
    "first_output_seconds": "From a request for a stream to its first output.",
}
_NAMES = (
    *("status", "requests", "queries", "streams", "bytes"),
    *_OUTCOMES,
    *HTTPStatus,
    *((name, bucket) for name in _HISTOGRAMS for bucket in (*range(len(_SECONDS) + 1), "sum")),
)
_COLUMNS: dict[Any, int] = dict(zip(_NAMES, count()))


class Counters:
    """Numbers in memory that forked processes share. Each process writes a row of its own, so there is no lock."""

    def __init__(self, rows: int) -> None:
        self._cells: Any = memoryview(mmap.mmap(-1, 8 * len(_COLUMNS) * rows)).cast("d")
        self._first = 0

    def use_row(self, row: int) -> None:
        self._first = row * len(_COLUMNS)

    def add(self, name: Any, amount: float = 1) -> None:
        self._cells[self._first + _COLUMNS[name]] += amount

    def total(self, name: Any) -> float:
        return sum(self._cells[_COLUMNS[name] :: len(_COLUMNS)])

    def observe(self, histogram: str, seconds: float) -> None:
        self.add((histogram, bisect_left(_SECONDS, seconds)))
        self.add((histogram, "sum"), seconds)

    @property
    def status(self) -> str:
        """Only the supervisor sets it."""
        return _STATUSES[int(self._cells[_COLUMNS["status"]])]

    @status.setter
    def status(self, status: str) -> None:
        self._cells[_COLUMNS["status"]] = _STATUSES.index(status)


def render(counters: Counters, report: Report | None) -> bytes:
    """In Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Collector([*_of_requests(counters), *(_of_stages(report) if report else ())]))
    return generate_latest(registry)


class _Collector:
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Sequence[Metric]:
        return self._metrics


def _of_requests(counters: Counters) -> Iterator[Metric]:
    queries = CounterMetricFamily("stepline_queries", "Queries that have ended.", labels=["outcome"])
    responses = CounterMetricFamily("stepline_responses", "HTTP responses.", labels=["code"])
    status = GaugeMetricFamily("stepline_status", "1 for what /health says.", labels=["status"])
    for outcome in _OUTCOMES:
        queries.add_metric([outcome], counters.total(outcome))
    for code in filter(counters.total, HTTPStatus):
        responses.add_metric([str(code.value)], counters.total(code))
    for name in _STATUSES:
        status.add_metric([name], name == counters.status)
    yield from (queries, responses, status)
    yield GaugeMetricFamily("stepline_open_requests", "Admitted, and not yet answered.", counters.total("requests"))
    bounds = [*(str(float(seconds)) for seconds in _SECONDS), "+Inf"]
    for name, meaning in _HISTOGRAMS.items():
        buckets = zip(bounds, accumulate(counters.total((name, bucket)) for bucket in range(len(bounds))), strict=True)
        yield HistogramMetricFamily(f"stepline_{name}", meaning, list(buckets), counters.total((name, "sum")))


def _of_stages(report: Report) -> Iterator[Metric]:
    yield CounterMetricFamily("stepline_restarts", "Times the workers were replaced.", report.restarts)
    labels = ["index", "stage"]  # Two stages may share a name.
    steps = CounterMetricFamily("stepline_steps", "Steps of single queries.", labels=labels)
    occupancy = GaugeMetricFamily("stepline_occupancy", "Share of slots in use, since the start.", labels=labels)
    for index, stage in enumerate(report.stages):
        steps.add_metric([str(index), stage.name], stage.steps)
        occupancy.add_metric([str(index), stage.name], stage.occupancy)
    yield from (steps, occupancy)
