"""What a job's results depend on, so that results of different jobs are never mixed."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from stepline.config import Config

INPUT = "the input"

# These decide how the results are computed, not what they are. Any other setting counts, also one added later.
_FREE: Any = {
    **dict.fromkeys(("input", "output", "folder", "placement", "mps"), True),
    "stages": {"__all__": {"name", "device", "slots", "chunk", "replicas", "fuse", "timeout"}},
}
# File systems keep coarse times: a file this young can change again and keep its stamp.
_SETTLED_NS = 2 * 10**9


class FileMark(BaseModel):
    """A file's content. The stamp only spares reading the file again while nothing has touched it."""

    sha256: str
    stamp: tuple[int, ...] | None = None

    @classmethod
    def of(cls, path: Path, earlier: Self | None = None) -> Self:
        stat = path.stat()
        stamp = (stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
        if earlier and earlier.stamp == stamp:
            return earlier
        settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), stamp=stamp if settled else None)


class Fingerprint(BaseModel):
    settings: dict[str, str]
    files: dict[str, FileMark]

    @classmethod
    def of(cls, config: Config, files: Mapping[str, Path], earlier: Self | None) -> Self:
        marks = earlier.files if earlier else {}
        return cls(
            settings=dict(_flatten(config.model_dump(exclude=_FREE, exclude_defaults=True))),
            files={name: FileMark.of(path, marks.get(name)) for name, path in files.items()},
        )

    def changes_since(self, earlier: Self) -> list[str]:
        """A file that was not there before is no change: a model may write its cache to a path in `args`."""
        changes = []
        for key in sorted(earlier.settings.keys() | self.settings.keys()):
            before, now = (each.settings.get(key, "unset") for each in (earlier, self))
            if before != now:
                changes.append(f"{key} was {before[:60]} and is now {now[:60]}")
        for name, mark in earlier.files.items():
            if name not in self.files:
                changes.append(f"{name} is gone or no longer used")
            elif self.files[name].sha256 != mark.sha256:
                changes.append(f"{name} has changed")
        return changes


class Manifest(BaseModel):
    format: Literal[1] = 1
    """Of this file and of the journal."""
    fingerprint: Fingerprint
    outputs: list[str] = []
    """The SHA-256 of each file at the output's path that this job wrote, or was allowed to replace."""
    overwriting: bool = False
    """Begun by `--overwrite`, and not yet finished."""
    finished: bool = False
    succeeded: int = 0
    failed: int = 0


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(each, f"{key}.{name}" if key else str(name))
    else:
        yield key, json.dumps(value)
