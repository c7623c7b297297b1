"""The figures that `/metrics` reports."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from stepline.runtime import Report

_OUTCOMES = ("succeeded", "refused", "failed", "cancelled")
_STATUSES = ("starting", "ready", "recovering", "draining")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """Counts queries and responses. It is also a Prometheus collector, of the figures in the runtime's report."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        queries = Counter("stepline_queries", "Queries that have ended.", ["outcome"], registry=registry)
        self.outcomes = {outcome: queries.labels(outcome) for outcome in _OUTCOMES}
        self.responses = Counter("stepline_responses", "HTTP responses.", ["code"], registry=registry)
        histogram = partial(Histogram, buckets=_SECONDS, registry=registry)
        self.latency = histogram("stepline_query_seconds", "From a request to its last output.")
        self.first_output = histogram("stepline_first_output_seconds", "From a POST to /stream to its first output.")
        self._status = Gauge("stepline_status", "1 for what /health says.", ["status"], registry=registry)
        self._open = Gauge("stepline_open_requests", "Admitted, and not yet answered.", registry=registry)
        registry.register(self)

    def render(self, status: str, open_requests: int, report: Report | None) -> bytes:
        for name in _STATUSES:
            self._status.labels(name).set(name == status)
        self._open.set(open_requests)
        self._report = report
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        if self._report is None:
            return
        yield CounterMetricFamily("stepline_restarts", "Times the workers were replaced.", self._report.restarts)
        labels = ["index", "stage"]  # Two stages may share a name.
        steps = CounterMetricFamily("stepline_steps", "Steps of single queries.", labels=labels)
        occupancy = GaugeMetricFamily("stepline_occupancy", "Share of slots in use, since the start.", labels=labels)
        for index, stage in enumerate(self._report.stages):
            steps.add_metric([str(index), stage.name], stage.steps)
            occupancy.add_metric([str(index), stage.name], stage.occupancy)
        yield from (steps, occupancy)
