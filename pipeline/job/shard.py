"""One task's part of a job that is split over several."""

import re
from pathlib import Path
from typing import NamedTuple, Self

from stepline.errors import SetupError


class Shard(NamedTuple):
    """The rows `first`, `first + stride` and so on. Interleaving balances shards even if rows are sorted by length."""

    first: int
    stride: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise SetupError(f"--shard {text}: expected I/N with I from 0 to N-1, such as 0/4")
        return cls(int(match[1]), int(match[2]))

    def output(self, whole: Path) -> Path:
        return whole.with_suffix(f".{self.first}-of-{self.stride}{whole.suffix}")

    def rows(self, total: int) -> range:
        return range(self.first, total, self.stride)
