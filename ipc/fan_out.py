"""One stage's links to several consumers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepline.ipc.link import Sender
from stepline.ipc.messages import CreditMessage, EndMarker, RequestParams


class FanOut:
    """Stands in for a `Sender`, and sends everything down each link. A request goes at the pace of the slowest."""

    def __init__(self, senders: Sequence[Sender]) -> None:
        self._senders = {sender.config.producers[sender.replica].name: sender for sender in senders}
        self.fenced = all(sender.fenced for sender in senders)

    @property
    def room(self) -> np.ndarray:
        return np.minimum.reduce([sender.room for sender in self._senders.values()])

    @property
    def has_entry(self) -> bool:
        return all(sender.has_entry for sender in self._senders.values())

    @property
    def consumer_is_fed(self) -> bool:
        return any(sender.consumer_is_fed for sender in self._senders.values())

    def credit(self, credit: CreditMessage) -> None:
        self._senders[credit.to].credit(credit)

    def spend(self, requests: np.ndarray, counts: np.ndarray) -> None:
        for sender in self._senders.values():
            sender.spend(requests, counts)

    def open(self, requests: list[int], keys: list[int], params: Sequence[RequestParams]) -> None:
        for sender in self._senders.values():
            sender.open(requests, keys, params)

    def complete(self, requests: list[int], truncated: Sequence[int]) -> None:
        for sender in self._senders.values():
            sender.complete(requests, truncated)

    def end(self, ending: EndMarker) -> None:
        for sender in self._senders.values():
            sender.end(ending)

    def load(self, block: Any, requests: np.ndarray) -> None:
        for sender in self._senders.values():
            sender.load(block, requests)

    def announce(self, requests: np.ndarray, counts: np.ndarray, positions: np.ndarray | None) -> None:
        for sender in self._senders.values():
            sender.announce(requests, counts, positions)

    def flush(self) -> None:
        for sender in self._senders.values():
            sender.flush()


Outlet = Sender | FanOut
