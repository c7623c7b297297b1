"""The job's handle on one pipeline of the cluster."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stepline.cluster.host import Answer, Host
from stepline.cluster.places import Place
from stepline.config import Config
from stepline.runtime import Finished, Query, Report

_RemoteHost: Any = ray.remote(Host)


class Order(NamedTuple):
    """A query, and its form for the journey."""

    number: int
    query: Query
    data: bytes


class Member:
    """It has one call under way at any time: first the start, then one exchange after another."""

    def __init__(self, place: Place, config: Config, samples: list[bytes], digests: dict[str, str]) -> None:
        self.place = place
        self.orders: dict[int, Order] = {}
        """Sent, and not yet answered."""
        self.window = 0
        """The most orders that it should hold; 0 until it has started."""
        self.encodes = False
        self.report: Report | None = None
        self.actor = _RemoteHost.options(
            num_cpus=place.cores,
            num_gpus=place.gpus,
            scheduling_strategy=NodeAffinitySchedulingStrategy(place.node, soft=False),
            max_concurrency=3,  # A thread each for an exchange, a report and the closing.
        ).remote(config, place.cores)
        self.call = self.actor.start.remote(samples, digests)

    def send(self, orders: list[Order]) -> None:
        self.orders.update((order.number, order) for order in orders)
        self.call = self.actor.exchange.remote([(order.number, order.data) for order in orders])

    def receive(self, answer: Answer, notify: Callable[[str], None]) -> list[Finished]:
        # One set runs while the next waits. More would leave a slow node with much to do at the end.
        self.window = max(self.window, 2 * answer.seats)
        self.encodes = answer.encodes
        if answer.report.stages:
            self.report = answer.report
        for note in answer.notes:
            notify(f"{self.place}: {note}")
        return [Finished(self.orders.pop(number).query, *rest) for number, *rest in pickle.loads(answer.results)]
