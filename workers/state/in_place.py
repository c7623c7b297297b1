"""State that is too large to copy for every batch. It stays where the step reads it, and requests are moved instead."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stepline.workers.cuda.device import Device
from stepline.workers.state.residents import Residents
from stepline.workers.torch_internals import foreach_copy
from stepline.workers.values import State

_NONE = -1


class InPlaceState:
    """Tensors with one row for each slot. A batch of `n` requests lies in the first `n` rows.

    Only as many requests start as there are slots, so nearly every batch finds its rows in place. A request that sits
    a batch out is copied aside, until its next turn.
    """

    def __init__(self, fresh: State, idle: State, device: Device, slots: int, max_requests: int) -> None:
        self._fresh, self._idle, self._device, self._slots = fresh, idle, device, slots
        self._residents = Residents(max_requests)
        self._row = np.full(max_requests, _NONE)
        self._aside: dict[int, list[Tensor]] = {}
        self.width_for: Callable[[int], int] = int
        """The rows that a batch of so many requests steps through, padding included."""
        self.is_shared = False
        """Steps get these very tensors. That needs CUDA graphs: a step that raised would leave them half changed."""
        self.reset(slots)

    def reset(self, rows: int) -> None:
        """Make this many rows of idle state, before any request has come."""
        if len(getattr(self, "_owner", ())) != rows:
            self.tensors = {path: leaf.new_empty(rows, *leaf.shape[1:]) for path, leaf in self._idle.items()}
            self._owner = np.full(rows, _NONE)
        self._fill(slice(None), self._idle)

    def admit(self, ready: np.ndarray) -> np.ndarray:
        """Whether each request may run: all that have started, and the first others, while slots are free."""
        self._residents.note_ready(ready)
        allowed = self._residents.holds[ready]
        free = self._slots - np.count_nonzero(self._residents.holds & ~self._residents.idle())
        allowed[(~allowed).nonzero()[0][: max(0, free)]] = True
        return allowed

    def arrange(self, requests: np.ndarray) -> np.ndarray:
        """Bring the requests' state into the first rows, and return them in the order in which they lie there."""
        n, width = len(requests), self.width_for(len(requests))
        stays = (self._row[requests] >= 0) & (self._row[requests] < n)
        in_the_way = np.ones(len(self._owner), bool)
        in_the_way[width:] = False
        in_the_way[self._row[requests[~stays & (self._row[requests] >= 0)]]] = True
        in_the_way[self._row[requests[stays]]] = False
        self._set_aside((in_the_way & (self._owner != _NONE)).nonzero()[0])

        arriving, rows = requests[~stays], (self._owner[:n] == _NONE).nonzero()[0]
        self._owner[rows], self._row[arriving] = arriving, rows
        has_run = self._residents.holds[arriving]
        if not has_run.all():
            self._fill(self._device.upload(rows[~has_run]), self._fresh)
        if has_run.any():
            targets = [tensor[row] for row in rows[has_run].tolist() for tensor in self.tensors.values()]
            foreach_copy(targets, [leaf for request in arriving[has_run].tolist() for leaf in self._aside.pop(request)])
        if n < width:
            self._fill(slice(n, width), self._idle)
        self._residents.holds[requests] = True
        return self._owner[:n].copy()

    def release(self, requests: np.ndarray) -> None:
        rows = self._row[requests]
        self._owner[rows[rows >= 0]] = self._row[requests] = _NONE
        self._residents.holds[requests] = False
        for request in requests.tolist() if self._aside else ():
            self._aside.pop(request, None)

    def read(self, n: int, copy: bool) -> State:
        return {
            path: tensor[:n].clone() if copy or not self.is_shared else tensor[:n]
            for path, tensor in self.tensors.items()
        }

    def write(self, state: State, rows: Tensor | None = None) -> None:
        """Store the first rows, or else the given ones. What a step has changed in place needs no copy."""
        if rows is not None:
            self._fill(rows, state)
            return
        ours, targets, sources = {tensor.untyped_storage().data_ptr() for tensor in self.tensors.values()}, [], []
        for path, tensor in self.tensors.items():
            new, old = state[path], tensor[: len(state[path])]
            if (new.data_ptr(), new.stride()) != (old.data_ptr(), old.stride()):
                targets.append(old)
                # One that is a view of another's old value must be read before that is written.
                sources.append((new.clone() if new.untyped_storage().data_ptr() in ours else new).view_as(old))
        if targets:
            foreach_copy(targets, sources)

    def _fill(self, rows: Tensor | slice, state: State) -> None:
        for path, tensor in self.tensors.items():
            tensor[rows] = state[path]

    def _set_aside(self, rows: np.ndarray) -> None:
        if len(rows):
            requests, sources = (
                self._owner[rows],
                [tensor[row] for row in rows.tolist() for tensor in self.tensors.values()],
            )
            foreach_copy(copies := list(map(torch.empty_like, sources)), sources)
            for i, request in enumerate(requests.tolist()):
                self._aside[request] = copies[i * len(self.tensors) : (i + 1) * len(self.tensors)]
            self._owner[rows] = self._row[requests] = _NONE
