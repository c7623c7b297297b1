"""An index of the cache's pages that hold prompts, so that prompts which start alike share those pages."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from stepline.workers.models.kv import PAGE

_Key = tuple[int, bytes]
"""The serial number of the page before, and a page's tokens. Equal keys mean equal prompts up to there."""


@dataclass(slots=True)
class _Entry:
    page: int
    key: _Key
    serial: int
    holders: int = 1


class Prefixes:
    """Only full pages are listed, and nothing writes to those. One stays listed until its memory is needed."""

    def __init__(self) -> None:
        self._by_key: dict[_Key, _Entry] = {}
        self._by_page: dict[int, _Entry] = {}
        self._serials = count(1)
        self.unused = OrderedDict[int, None]()
        """The listed pages that no request holds, least recently used first."""

    def find(self, prompt: np.ndarray) -> list[int]:
        """The pages that hold the start of the prompt. They leave out its last token, whose logits are needed."""
        pages, serial = [], 0
        for start in range(0, len(prompt) - PAGE, PAGE):
            if (entry := self._by_key.get((serial, prompt[start : start + PAGE].tobytes()))) is None:
                break
            pages.append(entry.page)
            serial = entry.serial
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._by_page[page].holders += 1
            self.unused.pop(page, None)

    def add(self, prompt: np.ndarray, pages: Sequence[int], found: int) -> None:
        """List a prompt's pages, after the first `found`, which `find` gave."""
        serial = self._by_page[pages[found - 1]].serial if found else 0
        for number in range(found, len(prompt) // PAGE):
            if (key := (serial, prompt[number * PAGE : (number + 1) * PAGE].tobytes())) in self._by_key:
                return
            serial = next(self._serials)
            self._by_key[key] = self._by_page[pages[number]] = _Entry(pages[number], key, serial)

    def release(self, pages: Sequence[int]) -> list[int]:
        """Give up one hold on each page, and return those that are not listed, which are now free."""
        for page in reversed(pages):  # A prompt's end goes before its start, which more prompts may share.
            if entry := self._by_page.get(page):
                entry.holders -= 1
                if not entry.holders:
                    self.unused[page] = None
        return [page for page in pages if page not in self._by_page]

    def evict(self) -> int:
        """Take an unused page off the list."""
        page, _ = self.unused.popitem(last=False)
        del self._by_key[self._by_page.pop(page).key]
        return page
