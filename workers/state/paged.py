"""State that grows: which pages of the key-value cache belong to which request.

A request takes pages as it goes, since nobody knows how long its input will be. So running requests can run out, and
none can be started again, as its input has been consumed. The youngest is then swapped out to a temporary file, and
the oldest always goes on, which rules out a deadlock.

A request whose whole prompt is known comes in through `start`. It shares the pages of any prompt that began alike, and
waits until there is room for its longest output too, so it is swapped out only if it stands idle.
"""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import IO

import numpy as np
import torch
from torch import Tensor

from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.models.kv import PAGE, AttentionLayer, PromptKV, page_bytes
from stepline.workers.state.pages import NO_PAGE, pages_for
from stepline.workers.state.prefixes import Prefixes
from stepline.workers.state.residents import Residents

_FIRST_COLUMNS = 128
# New requests leave this share of the pages for the running ones to grow into.
_HEADROOM = 1 / 4


class PagedCache:
    """The key-value cache of one stage."""

    def __init__(self, layers: Sequence[AttentionLayer], device: Device, most_bytes: int, max_requests: int) -> None:
        self.capacity = most_bytes // page_bytes(layers)
        """In pages."""
        if not self.capacity:
            raise ModelError(
                f"one page of its keys and values takes {page_bytes(layers)} bytes; raise kv_bytes to that or more"
            )
        self.pages = pages_for(layers, device, self.capacity)
        self._reach = max(layer.window or 2**62 for layer in layers)
        """Pages further back than this many steps are freed."""
        self._residents, self._free, self._unallocated = Residents(max_requests), list[int](), self.capacity
        self._owned: dict[int, deque[int]] = {}
        """Each resident request's pages. They are in the order in which the requests first came in."""
        self._first, self._end = np.zeros((2, max_requests), np.int64)
        """The range of page numbers that each request has, here or swapped out."""
        self._prefixes, self._last = Prefixes(), np.zeros(max_requests, np.int64)
        """`_last` is as far as the `_end` of a request that was started may get."""
        self.found = np.zeros(max_requests, np.int64)
        """The steps of a started request's prompt that lie in shared pages."""
        self._prompts = np.full((max_requests, 0), NO_PAGE)
        """The full pages of each started request's prompt, for as long as it has all of them."""
        self._swapped: dict[int, IO[bytes]] = {}
        self._ages, self._clock = np.zeros(max_requests, np.int64), count(1)
        self.columns = 0
        """The width of the page table. A CUDA graph that was captured at another is void."""
        self._widen(_FIRST_COLUMNS)

    def too_long(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether the steps from `starts` to `ends` would not fit, even with the cache to themselves."""
        return _pages(ends) - self._first_needed(starts) > self.capacity

    def holds_all(self, ready: np.ndarray) -> bool:
        """Whether none of the requests that could run now is swapped out. They no longer count as idle."""
        self._residents.note_ready(ready)
        return bool(self._residents.holds[ready].all())

    @property
    def why_too_long(self) -> str:
        if self._reach < 2**62:
            pages = -(-(self._reach - 1) // PAGE) + 1
            return (
                f"its attention window of {self._reach} steps spans up to {pages} pages, and the whole cache holds "
                f"{self.capacity}; raise kv_bytes"
            )
        return (
            f"it has too many steps to keep keys and values for, as the whole cache holds {self.capacity * PAGE}; "
            "raise kv_bytes, generate fewer with max_steps, or give each attend in a model of your own a window"
        )

    def start(self, request: int, length: int, most: int, prompt: np.ndarray | None) -> bool:
        """Give a request the pages for a prompt that is not `too_long`, if there is room for `most` steps in all.

        Without the `prompt` itself it shares none. The caller must go on to `filling`.
        """
        shared = [] if prompt is None else self._prefixes.find(prompt)
        end, last, holds = -(-length // PAGE), -(-most // PAGE), self._residents.holds
        most_growth = self._reach // PAGE + 2
        promised = (self._last - self._end).clip(0, most_growth)[holds].sum()
        unused = self._prefixes.unused
        needed = end + min(last - end, most_growth) - sum(page not in unused for page in shared)
        is_short = needed + promised > len(self._free) + len(unused) + self._unallocated
        if is_short and (holds & ~self._residents.idle()).any():
            return False
        self._prefixes.hold(shared)
        self._make_room(end - len(shared), np.zeros(0, np.int64), request)
        if end > self.columns:
            self._widen(1 << (end - 1).bit_length())
        pages = self._owned[request] = deque([*shared, *(self._free.pop() for _ in range(end - len(shared)))])
        self.pages.update_table(request * self.columns + np.arange(end), np.array(pages), kept=len(shared))
        if prompt is not None:
            self._prefixes.add(prompt, list(pages), len(shared))
            if (lacking := length // PAGE - self._prompts.shape[1]) > 0:
                self._prompts = np.pad(self._prompts, ((0, 0), (0, lacking)), constant_values=NO_PAGE)
            self._prompts[request, : length // PAGE] = list(pages)[: length // PAGE]
        self._end[request], self._last[request], self.found[request] = end, last, len(shared) * PAGE
        self._ages[request], holds[request] = next(self._clock), True
        self._residents.note_ready(np.array([request]))
        return True

    @contextmanager
    def filling(self, requests: np.ndarray) -> Iterator[PromptKV]:
        """Inside, compute the prompts of the requests that were just started. If that fails, none is started."""
        try:
            yield PromptKV(self.found[requests], lambda rows, positions: self.pages.packed(requests[rows], positions))
        except Exception:
            self.release(requests)
            while self._prefixes.unused:  # Some of them are listed, and were never written.
                self._free.append(self._prefixes.evict())
            raise

    def by_prompt(self, requests: np.ndarray) -> np.ndarray:
        """The requests in attention's best order: those that share pages together, and else the longest first."""
        requests = requests[(-self._end[requests]).argsort(kind="stable")]
        if not (shared := int(self.found[requests].max(initial=0)) // PAGE):
            return requests
        return requests[np.lexsort(self._prompts[requests, :shared].T[::-1])]

    def share(self, requests: np.ndarray) -> bool:
        """Whether attention should read the pages that neighbours in this batch share once for them all."""
        return bool(self.found[requests].any()) and self.pages.share(self._prompts[requests])

    def admit(self, ready: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether each request may run: all residents, and as many of the others as there is room for, oldest first."""
        self._residents.note_ready(ready)
        allowed = self._residents.holds[ready]
        if not allowed.all():
            idle, held = self._residents.idle(), self._end - self._first
            in_use = held[self._residents.holds & ~idle].sum()
            outside = (~allowed).nonzero()[0]
            # Those that were swapped out have an age, and go first.
            outside = outside[
                np.where(self._ages[ready[outside]], self._ages[ready[outside]], 2**62).argsort(kind="stable")
            ]
            needed = (_pages(ends[outside]) - self._first[ready[outside]]).cumsum()
            fits = in_use + needed <= self.capacity * (1 - _HEADROOM)
            fits[0] |= not in_use
            allowed[outside[fits]] = True
        return allowed

    def reserve(self, requests: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Give the requests pages for their steps from `starts` to `ends`. Returns whether each has them.

        None may be `too_long`, and at least one is served.
        """
        for request in requests[self._ages[requests] == 0].tolist():
            self._ages[request] = next(self._clock)
        holds, firsts, lasts = self._residents.holds, self._first_needed(starts), _pages(ends)
        for i in (holds[requests] & (firsts > self._first[requests])).nonzero()[0].tolist():
            self._drop_before(requests.item(i), firsts.item(i))
        if (widest := int((lasts - self._first[requests]).max())) > self.columns:
            self._widen(1 << (widest - 1).bit_length())

        served, places, pages = holds[requests] & (lasts <= self._end[requests]), list[int](), list[int]()
        wanting, returning = (~served).nonzero()[0], []
        for i in wanting[self._ages[requests[wanting]].argsort()].tolist():
            request = requests.item(i)
            have = self._end.item(request) if holds[request] else firsts.item(i)
            numbers = range(have, max(lasts.item(i), self._end.item(request)))
            if not self._make_room(len(numbers), requests[served], request):
                continue
            new = [self._free.pop() for _ in numbers]
            self._owned.setdefault(request, deque()).extend(new)
            places += [request * self.columns + number % self.columns for number in numbers]
            pages += new
            if request in self._swapped:
                returning.append((request, have - self._first.item(request), self._end.item(request) - have))
                self._first[request] = have
            self._end[request], holds[request], served[i] = numbers.stop, True, True
        if pages:
            self.pages.update_table(np.array(places), np.array(pages))
        for request, skipped, kept in returning:
            self._swap_in(request, skipped, kept)
        return served

    def release(self, requests: np.ndarray) -> None:
        for request in requests.tolist():
            self._free += self._prefixes.release(self._owned.pop(request, ()))
            if file := self._swapped.pop(request, None):
                file.close()
        self._residents.holds[requests], self._prompts[requests] = False, NO_PAGE
        self._first[requests] = self._end[requests] = self._last[requests] = self._ages[requests] = 0

    @contextmanager
    def pages_for_a_trial(self) -> Iterator[None]:
        """Lend request 0 a page, before any real request has come."""
        self.reserve(request := np.zeros(1, np.int64), request, request + 1)
        yield
        self.release(request)

    def _first_needed(self, starts: np.ndarray) -> np.ndarray:
        return np.maximum(starts - self._reach + 1, 0) // PAGE

    def _drop_before(self, request: int, first: int) -> None:
        dropped = [self._owned[request].popleft() for _ in range(first - self._first.item(request))]
        self._free += self._prefixes.release(dropped)
        self._first[request], self._prompts[request] = first, NO_PAGE

    def _make_room(self, pages: int, served: np.ndarray, request: int) -> bool:
        """Idle requests give way to anyone. Any other does so only if the batch would else be empty."""
        while len(self._free) < pages:
            if self._prefixes.unused:  # Prompts that may never come again are not worth more memory.
                self._free.append(self._prefixes.evict())
                continue
            if self._unallocated:
                new = self.pages.grow(self._unallocated)
                self._free[:0], self._unallocated = new, self._unallocated - len(new)
                continue
            victims = self._residents.idle() if len(served) else self._residents.holds.copy()
            victims[served] = victims[request] = False
            if not victims.any():
                return False
            # The idle before the others, and the young before the old.
            self._swap_out(int(np.where(victims, self._ages + 2**62 * self._residents.idle(), -1).argmax()))
        return True

    def _swap_out(self, request: int) -> None:
        file = self._swapped[request] = tempfile.TemporaryFile()  # noqa: SIM115
        for page in (pages := self._owned.pop(request)):
            for part in self.pages.parts(page):
                file.write(part.view(torch.uint8).cpu().numpy().tobytes())
        self._free += self._prefixes.release(pages)
        self._residents.holds[request], self._prompts[request] = False, NO_PAGE

    def _swap_in(self, request: int, skipped: int, kept: int) -> None:
        with self._swapped.pop(request) as file:
            parts = [
                part.view(torch.uint8) for page in list(self._owned[request])[:kept] for part in self.pages.parts(page)
            ]
            file.seek(skipped * sum(map(Tensor.numel, parts)) // max(1, kept))
            for part in parts:
                part.copy_(torch.frombuffer(bytearray(file.read(part.numel())), dtype=torch.uint8).view(part.shape))

    def _widen(self, columns: int) -> None:
        self.columns, table = columns, np.zeros((len(self._first), columns), np.int64)
        for request, pages in self._owned.items():
            table[request, np.arange(self._first[request], self._end[request]) % columns] = pages
        self.pages.set_table(table)


def _pages(steps: np.ndarray) -> np.ndarray:
    return -(-steps // PAGE)
