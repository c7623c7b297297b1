"""Keeps track of the files that the models were made from, so that results of two versions are never mixed.

Workers report what the models read (see `workers/file_watcher.py`). Native code can open files unseen, so whatever the
settings name counts as read too, as do such files in the model's source. Paths are strings, as any text in `args` is
tried as one, and `Path` raises on some.
"""

# ruff: noqa: PTH110, PTH111, PTH112, PTH116, PTH117, PTH118

import math
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal, Self

from stepline.config import Config
from stepline.workers.disk_cache import cache_contents
from stepline.workers.file_versions import (
    UNTRACKED,
    FileEvent,
    Stamp,
    is_within,
    list_folder,
    sha256_of,
    stamp_of,
    texts_in,
)

# A named folder counts whole within these limits. Past them, only the files directly in it with these endings do.
_MAX_FOLDER_ENTRIES, _MAX_FOLDER_BYTES = 1000, 16 << 30
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json", ".txt", ".model", ".jinja")
_NATIVE_FILE = re.compile(
    r"""["']([^"'\n\0]{1,1000}\.(?:parquet|arrow|feather|db|duckdb|sqlite3?|h5|hdf5|onnx|model|faiss|index)"""
    r"""|[^"'\n\0]{0,1000}tokenizer\.json)["']"""
)
# A scheduler adds a log beside the job each time that it runs it.
_LOG_SUFFIXES = (".log", ".out", ".err")
# A model may write another file for each query.
_MAX_WRITTEN = 10_000
_CHANGES_SHOWN = 5

Source = Literal["model", "args", "load", "run", "node"]
"""Why a file counts: it is a stage's `model` or `weights`; `args` name it, though no read of it was seen; a model read
it while loading, or later; or a model read it on a Ray node, and it is not on this machine."""
Changes = dict[str, str]
"""For each file or listing that differs, by its name, a phrase such as "vocab.txt has changed"."""


@dataclass
class FileVersion:
    """A file's content. The hash may be added later, for as long as the stamp stays the same."""

    sha256: str = ""
    stamp: Stamp | None = None
    source: Source = "args"

    @classmethod
    def of(cls, path: str, source: Source = "args") -> Self:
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
                    version.source = "model"
            inputs = {os.path.realpath(path) for path in config.inputs}
            for path in _native_files_in(self.path(code), self.folder) if code else ():
                if os.path.realpath(path) not in inputs and self._counts(path):
                    self._add_file(path)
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

    def changes(self, sources: Iterable[Source] = ("model", "args", "load", "run")) -> Changes:
        """Compare the files and listings from these sources with the disk."""
        changes = {}
        for name, version in self.files.items():
            if version.source in sources and not version.is_at(path := self.path(name)):
                changes[name] = f"{name} {'has changed' if os.path.exists(path) else 'is gone'}"
        for key, listing in self.listings.items():
            if listing.source in sources:
                changes |= self._compare(key, list_folder(self.path(listing.folder), listing.pattern))
        return changes

    def is_only_in_args(self, name: str) -> bool:
        return (self.files.get(name) or self.listings[name]).source == "args"

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if self.files.pop(name, None) or self.listings.pop(name, None):
                self.revision += 1

    def hash_all(self, check_interrupt: Callable[[], None] = lambda: None) -> None:
        """Hash the files that have only a stamp. Another thread may use this object meanwhile."""
        tried: set[str] = set()
        while names := set(self.files) - tried:
            tried |= names
            for name in names:
                if version := self.files.get(name):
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
        self.listings.setdefault(_key(name, "**"), Listing(name, "**", found, "args"))
        for entry in found:
            self._add_file(f"{path}/{entry}")

    def _add_weights_in(self, folder: str) -> None:
        found = [entry for entry in list_folder(folder, "*") if entry.endswith(_MODEL_SUFFIXES)]
        for entry in found[:_MAX_FOLDER_ENTRIES]:
            self._add_file(f"{folder}/{entry}")

    def _counts(self, path: str) -> bool:
        """Whether an entry of a folder could matter to a model: it is no flag, log, cache or job's output."""
        name, stamp = self.name(path), stamp_of(path)
        is_cache = UNTRACKED.search(name) or cache_contents().match(os.path.normpath(path))
        if is_cache or name.endswith(_LOG_SUFFIXES) or is_within(name, self.written):
            return False
        return bool(stamp.size and not os.path.isdir(f"{path}.job")) if stamp else os.path.isdir(path)

    def _note_write(self, name: str) -> None:
        known = self.files.get(name)
        if is_within(name, self.written) or (known and known.source == "model"):
            return
        if known or len(self.written) < _MAX_WRITTEN:
            self.written.add(name)
            self.revision += 1
        # Other shards of the job may add files to the same folder, which this one is not told of.
        around = [key for key, listing in self.listings.items() if name.startswith(f"{listing.folder}/")]
        self.forget([name, *filter(self.is_only_in_args, around)])

    def _note_data(self, folder: str, pattern: str) -> None:
        found = [name for name in self.files if name.startswith(f"{folder}/") and fnmatchcase(name, pattern)]
        self.forget(filter(self.is_only_in_args, [*found, *self.listings.keys() & {_key(folder, "**")}]))

    def _note_listing(self, folder: str, event: FileEvent) -> Changes:
        key = _key(folder, event.pattern)
        if key in self.listings:
            self.listings[key].source = "run"
            return self._compare(key, event.names)
        if not is_within(folder, self.written):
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
                if not is_within(name, self.written):
                    return {name if name in self.files else key: f"{name} is gone"}
            elif self._counts(path):
                return {key: f"{name} is new"}
        return {}

    def _note_read(self, name: str, event: FileEvent) -> str | None:
        """Returns how the file differs from the one that the models read before, if it does."""
        known, stamp = self.files.get(name), stamp_of(event.path)
        source: Source = "load" if event.while_loading else "run"
        if known is None:
            if is_within(name, self.written) or not (stamp or event.sha256):
                return None
            # The first load did not read it. If it dates from that load, it is a cache which the model made then.
            began, ended = self.first_load or (-math.inf, math.inf)
            if event.while_loading and stamp and not began <= stamp.modified_ns <= ended:
                return "is new"
            known = FileVersion.of(event.path, source) if stamp else FileVersion(event.sha256, None, "node")
            self.files[name] = known
            self.revision += 1
        elif known.source == "args":
            known.source = source
        if event.sha256:
            known.hash(event.path)
            return None if known.sha256 == event.sha256 else "differs"
        # A file that has changed again since the worker opened it cannot show what the worker saw.
        is_same = known.stamp == event.stamp or (stamp == event.stamp and known.is_at(event.path))
        return None if is_same else "has changed"


def describe(phrases: Iterable[str]) -> str:
    """The first few changes, as part of a message."""
    changes = list(phrases)
    more = [f"and {len(changes) - _CHANGES_SHOWN:,} more"] if len(changes) > _CHANGES_SHOWN else []
    return "; ".join(changes[:_CHANGES_SHOWN] + more)


def _key(folder: str, pattern: str) -> str:
    return f"{folder}/{pattern}"


def _native_files_in(code: str, folder: str) -> list[str]:
    """The paths that a model's source may mean by its strings, where their formats are opened by native code."""
    with suppress(OSError):
        names = _NATIVE_FILE.findall(Path(code).read_text(errors="replace"))
        return [os.path.normpath(os.path.join(root, name)) for name in names for root in (folder, Path(code).parent)]
    return []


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
