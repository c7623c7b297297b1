"""The files from which a pipeline's models were made, so that results of two versions of them are never mixed.

Workers report what the models read (see `workers/file_watcher.py`). Native code can open files unseen, so what the
settings name is assumed to be read too. Paths are strings, since any text in `args` is tried as one, and `Path` raises
on some.
"""

# ruff: noqa: PTH110, PTH111, PTH112, PTH116, PTH117, PTH118

import os
import stat
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal, Self

from stepline.config import Config
from stepline.workers.file_versions import UNTRACKED, FileEvent, Stamp, list_folder, sha256_of, stamp_of, texts_in

# A named folder counts whole within these limits. Past them, only the files directly in it with these endings do.
_MAX_FOLDER_ENTRIES, _MAX_FOLDER_BYTES = 1000, 16 << 30
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json", ".txt", ".model", ".jinja")
# A scheduler adds a log beside the job each time that it runs it.
_LOG_SUFFIXES = (".log", ".out", ".err")
_MAX_WRITTEN = 10_000

Source = Literal["settings", "load", "run", "node"]
"""How a file came to count: a setting names it, a model read it while loading or later, or only a Ray node has it."""
Changes = dict[str, str]
"""A phrase for each file or listing that differs, by its name."""


@dataclass
class FileVersion:
    """A file's content. The hash may be added later, for as long as the stamp stays the same."""

    sha256: str = ""
    stamp: Stamp | None = None
    source: Source = "settings"
    is_model: bool = False
    """It is a stage's `model` or `weights`, and so counts even if the model writes to it."""

    @classmethod
    def of(cls, path: str, source: Source = "settings") -> Self:
        stamp = stamp_of(path)
        return cls("", stamp, source) if stamp and stamp.is_settled else cls(sha256_of(path), None, source)

    def hash(self, path: str, check_interrupt: Callable[[], None] = lambda: None) -> None:
        if not self.sha256 and stamp_of(path) == self.stamp:
            digest = sha256_of(path, check_interrupt)
            self.sha256 = digest if stamp_of(path) == self.stamp else ""

    def is_at(self, path: str) -> bool:
        """Whether the file there has this content, however it has been touched or moved."""
        stamp = stamp_of(path)
        if stamp is None or stamp == self.stamp:
            return stamp is not None
        is_settled = stamp.is_settled
        if not self.sha256 or (self.stamp and self.stamp.size != stamp.size) or sha256_of(path) != self.sha256:
            return False
        self.stamp = stamp if is_settled else None
        return True


@dataclass
class Listing:
    """The names that a glob matched in a folder."""

    folder: str
    pattern: str
    names: list[str]
    source: Source


@dataclass
class ModelFiles:
    """The version of every file and folder listing that the models use. A job keeps it in its manifest.

    A path's name is relative to the config's folder if it lies there, so that the folder can be moved.
    """

    folder: str
    files: dict[str, FileVersion] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    """The files and folders that the models made themselves, such as caches and logs. They do not count."""
    first_load: tuple[int, int] | None = None
    """When the models' first load began and ended, in nanoseconds since the epoch."""
    revision: int = 0
    """Goes up whenever there is something new to save."""

    def add_named(self, config: Config) -> None:
        """Add what the settings name, as it is now."""
        for stage in config.stages:
            weights = stage.weights or ""
            code = _code_file(stage.model, self.folder) if isinstance(stage.model, str) and not stage.hf_name else ""
            for text in (code, weights, weights.partition(":")[0]):
                if version := self._add_file(self.path(text)):
                    version.is_model = True
            for text in texts_in([stage.args, stage.hf_name, weights.partition(":")[0]]):
                path = self.path(os.path.expanduser(text))
                if not os.path.isdir(path):
                    self._add_file(path)
                elif not Path(self.folder).is_relative_to(os.path.realpath(path)):
                    self._add_folder(path)
                elif text == stage.hf_name:  # A folder that holds the job holds much that is no part of a model.
                    self._add_weights_in(path)

    def apply(self, events: Iterable[FileEvent]) -> Changes:
        """Take in what the workers report. Returns where that differs from what the models read before."""
        changes: Changes = {}
        # One worker may read a cache while another's report of writing it is on its way.
        for event in sorted(events, key=lambda event: event.kind != "write"):
            name = self.name(event.path)
            if event.kind == "write":
                self._note_write(name)
            elif event.kind == "data":
                self._note_data(name, event.pattern)
            elif event.kind == "list":
                changes |= self._note_listing(name, event)
            elif change := self._note_read(name, event):
                changes[name] = f"{name} {change}"
        return changes

    def changes(self, sources: Iterable[Source] = ("settings", "load", "run")) -> Changes:
        """Where the disk now differs."""
        changes = {}
        for name, version in self.files.items():
            if version.source in sources and not version.is_at(path := self.path(name)):
                changes[name] = f"{name} {'has changed' if os.path.exists(path) else 'is gone'}"
        for key, listing in self.listings.items():
            if listing.source in sources:
                changes |= self._compare(key, list_folder(self.path(listing.folder), listing.pattern))
        return changes

    def is_assumed(self, name: str) -> bool:
        """Whether this file or listing counts only because `args` name it."""
        known = self.files.get(name) or self.listings[name]
        return known.source == "settings" and not getattr(known, "is_model", False)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if self.files.pop(name, None) or self.listings.pop(name, None):
                self.revision += 1

    def hash_all(self, check_interrupt: Callable[[], None] = lambda: None) -> None:
        """Hash the files that have only a stamp. Another thread may use this object meanwhile."""
        for name, version in list(self.files.items()):
            if not version.sha256 and name in self.files:
                version.hash(self.path(name), check_interrupt)

    def move_to(self, folder: str) -> None:
        """Follow the config's folder to a new place. Paths outside it follow too, if they have moved with it."""

        def moved(name: str) -> str:
            beside = os.path.normpath(os.path.join(folder, os.path.relpath(self.path(name), self.folder)))
            return beside if os.path.isabs(name) and os.path.exists(beside) else name

        if self.folder and folder != self.folder:
            self.files = {moved(name): version for name, version in self.files.items()}
            self.written |= set(map(moved, self.written))
            for listing in self.listings.values():
                listing.folder = moved(listing.folder)
            self.listings = {_key(each.folder, each.pattern): each for each in self.listings.values()}
        self.folder = folder

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.folder, name))

    def name(self, path: str) -> str:
        return "." if path == self.folder else path.removeprefix(os.path.join(self.folder, ""))

    def _add_file(self, path: str) -> FileVersion | None:
        name, stamp = self.name(path), stamp_of(path)
        # An empty file is a flag, which a model can only look for.
        if name not in self.files and stamp and stamp.size and os.access(path, os.R_OK):
            self.files[name] = FileVersion.of(path)
        return self.files.get(name)

    def _add_folder(self, path: str) -> None:
        name = self.name(path)
        is_shared = os.stat(path).st_mode & stat.S_ISVTX or UNTRACKED.search(name)  # Such as /tmp, or a cache.
        entries = () if is_shared else list_folder(path, "**", _MAX_FOLDER_ENTRIES + 1)
        size = sum(stamp.size for entry in entries if (stamp := stamp_of(f"{path}/{entry}")))
        if is_shared or len(entries) > _MAX_FOLDER_ENTRIES or size > _MAX_FOLDER_BYTES:
            self._add_weights_in(path)
            return
        found = [entry for entry in entries if self._counts(f"{path}/{entry}")]
        self.listings.setdefault(_key(name, "**"), Listing(name, "**", found, "settings"))
        for entry in found:
            self._add_file(f"{path}/{entry}")

    def _add_weights_in(self, folder: str) -> None:
        found = [entry for entry in list_folder(folder, "*") if entry.endswith(_MODEL_SUFFIXES)]
        for entry in found[:_MAX_FOLDER_ENTRIES]:
            self._add_file(f"{folder}/{entry}")

    def _counts(self, path: str) -> bool:
        """Whether an entry of a folder could matter to a model: it is no flag, log, cache or job's output."""
        name, stamp = self.name(path), stamp_of(path)
        if UNTRACKED.search(name) or name.endswith(_LOG_SUFFIXES) or self._is_written(name):
            return False
        return bool(stamp.size and not os.path.isdir(f"{path}.job")) if stamp else os.path.isdir(path)

    def _is_written(self, name: str) -> bool:
        while name and name not in self.written:
            name = name.rpartition("/")[0]
        return bool(name)

    def _note_write(self, name: str) -> None:
        known = self.files.get(name)
        if self._is_written(name) or (known and known.is_model):
            return
        if known or len(self.written) < _MAX_WRITTEN:
            self.written.add(name)
            self.revision += 1
        # Other shards of the job may add files to the same folder, which this one is not told of.
        around = [key for key, listing in self.listings.items() if name.startswith(f"{listing.folder}/")]
        self.forget([name, *filter(self.is_assumed, around)])

    def _note_data(self, folder: str, pattern: str) -> None:
        found = [name for name in self.files if name.startswith(f"{folder}/") and fnmatchcase(name, pattern)]
        self.forget(filter(self.is_assumed, [*found, *self.listings.keys() & {_key(folder, "**")}]))

    def _note_listing(self, folder: str, event: FileEvent) -> Changes:
        key = _key(folder, event.pattern)
        if key in self.listings:
            self.listings[key].source = "run"
            return self._compare(key, event.names)
        if not self._is_written(folder):
            # Looking at every entry of a large folder would take too long. A Ray node's folder may not exist here.
            is_large = len(event.names) > _MAX_FOLDER_ENTRIES and os.path.isdir(event.path)
            names = [name for name in event.names if is_large or self._counts(self.path(f"{folder}/{name}"))]
            self.listings[key] = Listing(folder, event.pattern, names, "run")
            self.revision += 1
        return {}

    def _compare(self, key: str, names: tuple[str, ...]) -> Changes:
        listing = self.listings[key]
        for entry in sorted(set(names).symmetric_difference(listing.names)):
            name = self.name(path := self.path(f"{listing.folder}/{entry}"))
            if entry in listing.names:
                if not self._is_written(name):
                    return {name if name in self.files else key: f"{name} is gone"}
            elif self._counts(path):
                return {key: f"{name} is new"}
        return {}

    def _note_read(self, name: str, event: FileEvent) -> str | None:
        """Returns how the file differs from the one that the models read before, if it does."""
        known, stamp = self.files.get(name), stamp_of(event.path)
        if known is None:
            if self._is_written(name) or not (stamp or event.sha256):
                return None
            if event.while_loading and stamp and self._is_new(stamp):
                return "is new"
            source: Source = "load" if event.while_loading else "run"
            known = FileVersion.of(event.path, source) if stamp else FileVersion(event.sha256, None, "node")
            self.files[name] = known
            self.revision += 1
        elif known.source == "settings":
            known.source = "load" if event.while_loading else "run"
        if event.sha256:
            known.hash(event.path)
            return None if known.sha256 == event.sha256 else "differs"
        # A file that has changed again since the worker opened it cannot show what the worker saw.
        is_same = known.stamp == event.stamp or (stamp == event.stamp and known.is_at(event.path))
        return None if is_same else "has changed"

    def _is_new(self, stamp: Stamp) -> bool:
        """Whether a file that the first load did not read is new. One from that time is a cache which the load made."""
        return bool(self.first_load and not self.first_load[0] <= stamp.modified_ns <= self.first_load[1])


def _key(folder: str, pattern: str) -> str:
    return f"{folder}/{pattern}"


def _code_file(model: str, folder: str) -> str:
    """The file of `FILE.py:Name` or `package.module:Name`, found without importing it, even if it is installed."""
    source = model.rpartition(":")[0]
    if source.endswith(".py"):
        return source
    roots, origin = [*sys.path, folder], ""
    for part in source.split("."):
        if not part or not (spec := PathFinder.find_spec(part, roots)):
            return ""
        # A namespace package's own list of folders would look for its parent among the imported modules.
        roots, origin = [os.path.join(root, part) for root in roots], spec.origin or ""
    return origin
