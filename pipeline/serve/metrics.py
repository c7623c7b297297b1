"""What `/metrics` reports."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stepline.runtime import Report

_OUTCOMES = ("succeeded", "refused", "failed", "cancelled")
_STATUSES = ("starting", "ready", "recovering", "draining")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        queries = Counter("stepline_queries", "Queries that have ended.", ["outcome"], registry=registry)
        self._outcomes = {outcome: queries.labels(outcome) for outcome in _OUTCOMES}
        self._responses = Counter("stepline_responses", "HTTP responses.", ["code"], registry=registry)
        self.latency = Histogram(
            "stepline_query_seconds", "From a request to its last output.", buckets=_SECONDS, registry=registry
        )
        self.first_output = Histogram(
            "stepline_first_output_seconds",
            "From a POST to /stream to its first output.",
            buckets=_SECONDS,
            registry=registry,
        )

    def count(self, outcome: str) -> None:
        self._outcomes[outcome].inc()

    async def count_response(self, request: web.Request, response: web.StreamResponse) -> None:
        self._responses.labels(int(response.status)).inc()

    def response(self, status: str, open_requests: int, report: Report | None) -> web.Response:
        body = generate_latest(self._registry) + generate_latest(_Moment(status, open_requests, report))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


class _Moment(Collector):
    """The figures that are kept elsewhere, as they stand now."""

    def __init__(self, status: str, open_requests: int, report: Report | None) -> None:
        self._status, self._open_requests, self._report = status, open_requests, report

    def collect(self) -> Iterator[Metric]:
        status = GaugeMetricFamily("stepline_status", "1 for what /health says.", labels=["status"])
        for name in _STATUSES:
            status.add_metric([name], name == self._status)
        yield status
        yield GaugeMetricFamily("stepline_open_requests", "Admitted, and not yet answered.", self._open_requests)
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
