"""What the engine asks of the two kinds of stage: those that step, and those that take a query at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.link import Outlet
from stepline.workers.engine.inbox import WholeInbox, WindowInbox
from stepline.workers.engine.seats import Seats
from stepline.workers.errors import is_out_of_memory, summary

BAD_TOKEN = "a token id in its input is outside the model's vocabulary"


class Batch(NamedTuple):
    """Work that has been launched."""

    seats: np.ndarray
    counts: np.ndarray
    """The outputs of each seat. Where there is a report, the most that it may show."""
    block: Tensor | None
    columns: int | None = None
    """The block's rows per seat, padding included. None if it has no padding."""
    report: np.ndarray | None = None
    """An `Output.report`, to be read once the work is done."""
    steps: np.ndarray | None = None
    """The input steps that each seat took."""


class Batcher(Protocol):
    @property
    def inbox(self) -> WindowInbox | WholeInbox: ...

    steps: int
    slot_steps: int

    def launch(self, outlet: Outlet, busy: bool) -> Batch | None:
        """Start the next piece of work, if there is any. `busy` says that the device still has some."""

    def sweep(self) -> None:
        """Complete the seats that have nothing left to launch."""

    def settle(self, seats: np.ndarray, counts: np.ndarray, statuses: np.ndarray) -> None:
        """Learn what a finished batch's report says."""

    def drop(self, seats: np.ndarray) -> None: ...


@contextmanager
def blaming(table: Seats, seats: np.ndarray, sized_by_query: bool = False) -> Iterator[None]:
    """If the model raises, fail the query when it ran alone, and otherwise have each of them run alone next."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            if not (sized_by_query and len(seats) == 1):
                raise
        elif isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error):
            raise  # The context is lost, and only a new process gets another.
        if len(seats) == 1:
            table.fail(int(seats[0]), summary(error))
        else:
            table.solo[seats] = True
