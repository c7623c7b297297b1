"""Finds out which files a model uses, through Python's audit events, so that a job can notice when they change.

A file that `encode` reads because the record names it belongs to that record, and goes back with the reply. Any other
belongs to the model. It is reported to the supervisor before it is read, and so before any result that it affects.
"""

# ruff: noqa: PTH100, PTH109, PTH111, PTH112, PTH115, PTH118, PTH122

import functools
import importlib.util
import os
import re
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.torch
import torch

from stepline.ipc.control import CodecCommand, Command, Encode, Load, LoadCodec
from stepline.workers.disk_cache import cache_contents
from stepline.workers.file_versions import UNTRACKED, FileEvent, RecordFile, is_within, list_folder, stamp_of, texts_in

# The most paths that a worker remembers. Past it, `encode` evidently reads a file for each record.
_MAX_REMEMBERED = 10_000
_MAX_PATH_RULES = 16
# A record with this many strings that name no file is taken for text, and the rest are not tried.
_MAX_MISSES = 32
_CLOCK_REALTIME_COARSE = 5  # The clock from which Linux takes a file's times.

# These open their files in native code, which raises no audit event. The number is the place of the path argument.
_NATIVE_READERS = [(safetensors, "safe_open", 0), (safetensors.torch, "safe_open", 0), (torch.jit, "load", 0)]
_NATIVE_WRITERS = [(torch, "save", 1), (torch.jit, "save", 1), (safetensors.torch, "save_file", 1)]

_LIBRARY_FOLDERS = ("bin", "include", "lib", "lib64", "share")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME", "TRITON_CACHE_DIR"),
)
_HUB_SNAPSHOT = re.compile(r"(.*/models--[^/]+)/snapshots/([^/]+)/")
# These list a folder only to find a module or the shards of weights, or to match a glob that has its own event.
_SEARCHING_MODULES = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources", "stepline.", "glob")


class FileWatcher:
    """Watches every thread of a worker, from the moment that it begins to load its first model."""

    def __init__(self, send: Callable[[FileEvent], None], private_folder: Path) -> None:
        """`send` is called only in the thread that made the watcher."""
        self.returns_record_files = False
        """Whether `end` hashes and returns the record's files, which only a job needs."""
        self._send, self._thread, self._pid = send, threading.get_ident(), os.getpid()
        self._folder = os.path.join(os.getcwd(), "")
        self._untracked = tuple(root for root in _untracked_roots(private_folder) if not self._folder.startswith(root))
        self._own_cache = cache_contents()
        self._events: deque[FileEvent] = deque()
        self._reported: dict[tuple[str, str], object] = {}
        self._written: dict[str, None] = {}
        self._busy: set[int] = set()
        self._is_installed = self._is_loading = False
        self._query_began_ns = 0
        self._texts: list[str] | None = None
        """The strings in the record that is being encoded, if one is."""
        self._record_files: dict[tuple[str, str], RecordFile | None] = {}
        self._path_rules = [("", False, "")]
        """How `encode` makes a path from a string: a prefix, whether the string's extension is cut, and a suffix.

        They find a record's file when it is opened in native code, or is not opened again because the model kept it.
        """
        self._named_folders: list[str] = []

    def begin(self, command: Command[Any]) -> None:
        """Call before carrying out a command."""
        if isinstance(command, Load | LoadCodec):
            self._is_loading = True
            self._note_folders(command.settings.args)
            self._install()
        elif isinstance(command, CodecCommand):
            self._query_began_ns = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
            if isinstance(command, Encode):
                self._texts = list(texts_in(command.value))
                self._find_record_files(self._texts)

    def end(self) -> tuple[RecordFile, ...]:
        """Call before sending the reply. Returns the files of the record, if one was encoded."""
        self.flush()
        self._is_loading, self._query_began_ns, self._texts = False, 0, None
        if not self._record_files:
            return ()
        files, self._record_files = self._record_files, {}
        # A file that was missing and is there now is one that `encode` made.
        return tuple(file for (path, _), file in files.items() if file and (file.digest or not stamp_of(path)))

    def flush(self) -> None:
        """Send the events that other threads have left."""
        while self._events:
            self._send(self._events.popleft())

    def _install(self) -> None:
        if self._is_installed:
            return
        self._is_installed = True
        handlers: dict[str, Callable[..., object]] = {
            "open": self._on_open,
            "import": self._on_import,
            "ctypes.dlopen": lambda caller, path: self._read(path),
            "os.listdir": self._on_listdir,
            "os.scandir": self._on_listdir,
            "glob.glob/2": self._on_glob,
            "pathlib.Path.glob": lambda caller, folder, pattern: self._list(folder, str(pattern)),
            "pathlib.Path.rglob": lambda caller, folder, pattern: self._list(folder, f"**/{pattern}"),
            "os.mkdir": lambda caller, path, mode, dir_fd: self._write(path, dir_fd),
            "os.remove": lambda caller, path, dir_fd: self._write(path, dir_fd),
            "os.rename": self._on_rename,
            "tempfile.mkstemp": lambda caller, path: self._remember_written(_absolute(path)),
            "tempfile.mkdtemp": lambda caller, path: self._remember_written(_absolute(path)),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            # Python calls this for every `id()` and for thousands of a library's files, so those cases must be quick.
            if event in handlers and not (type(arguments[0]) is str and "/site-packages/" in arguments[0]):
                self._run(handlers[event], sys._getframe().f_back, *arguments)

        sys.addaudithook(hook)
        for functions, note in ((_NATIVE_READERS, self._read), (_NATIVE_WRITERS, self._write)):
            for module, name, place in functions:
                setattr(module, name, self._watched(getattr(module, name), place, note))

    def _watched(self, function: Callable[..., Any], place: int, note: Callable[[Any], None]) -> Callable[..., Any]:
        @functools.wraps(function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._run(note, args[place] if len(args) > place else kwargs.get("filename", kwargs.get("f")))
            return function(*args, **kwargs)

        return watched

    def _run(self, handler: Callable[..., object], *arguments: Any) -> None:
        """Call a handler, unless the event comes from another handler's own use of files."""
        thread = threading.get_ident()
        if thread in self._busy or os.getpid() != self._pid:  # A forked child must not use this process's sockets.
            return
        self._busy.add(thread)
        try:
            # An exception here would fail the model's own call. These come from what is not a valid path.
            with suppress(TypeError, ValueError, OSError, RecursionError):
                handler(*arguments)
            if thread == self._thread:
                self.flush()
        finally:
            self._busy.discard(thread)

    def _on_open(self, caller: FrameType | None, path: Any, mode: str | None, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
            self._write(path)
        elif _module_of(caller) != "tokenize":  # It fetches source lines for tracebacks and warnings.
            self._read(path)

    def _on_import(self, caller: FrameType | None, module: str, path: str | None, *_: object) -> None:
        if path:  # Only an extension module has one. Other modules are opened as files.
            self._read(path)

    def _on_rename(self, caller: FrameType | None, old: Any, new: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        self._write(old, old_dir_fd)
        self._write(new, new_dir_fd)

    def _on_listdir(self, caller: FrameType | None, folder: Any) -> None:
        if caller and caller.f_code.co_qualname == "Path.iterdir":
            caller = caller.f_back
        is_path_glob = caller and caller.f_code.co_qualname == "Path._scandir"
        if not is_path_glob and not _module_of(caller).startswith(_SEARCHING_MODULES):
            self._list(folder or ".", "*")

    def _on_glob(self, caller: FrameType | None, pattern: Any, recursive: bool, root: Any, dir_fd: int | None) -> None:
        pattern = os.fsdecode(pattern) if recursive else os.fsdecode(pattern).replace("**", "*")
        fixed = re.match(r"([^*?\[]*/)?", pattern)
        if fixed and dir_fd is None:
            self._list(os.path.join(os.fsdecode(root or "."), fixed[0]), pattern[fixed.end() :])

    def _read(self, spelled: Any) -> None:
        path = _absolute(spelled)
        if path.endswith(".pyc") and ".cpython-" in path:
            path = importlib.util.source_from_cache(path)  # An import that finds this never opens the source.
        if snapshot := _HUB_SNAPSHOT.match(path):
            # The Hub's snapshots never change. What can is the revision that a model's name stands for.
            path = f"{snapshot[1]}/refs/main"
            if Path(path).read_text() != snapshot[2]:
                return
        elif self._is_untracked(path) or self._claim_for_record(spelled, path, ""):
            return
        if not (stamp := stamp_of(path)):
            return
        if (path, "") in self._reported:
            self._report(FileEvent("reread", path, self._is_loading, stamp))
        elif self._query_began_ns and self._query_began_ns <= stamp.changed_ns <= time.time_ns():
            self._write(path)  # Native code or a child process made it for this query.
        else:
            self._report(FileEvent("read", path, self._is_loading, stamp))

    def _list(self, spelled: Any, pattern: str) -> None:
        path = _absolute(spelled)
        if pattern and not self._is_untracked(path) and not self._claim_for_record(spelled, path, pattern):
            self._report(FileEvent("list", path, self._is_loading, None, pattern, list_folder(path, pattern)))

    def _write(self, spelled: Any, dir_fd: int = -1) -> None:
        path = _absolute(spelled if dir_fd < 0 else os.path.join(os.readlink(f"/proc/self/fd/{dir_fd}"), spelled))
        self._record_files.pop((path, ""), None)
        if not self._is_untracked(path) and not os.path.isdir(path):
            self._remember_written(path)
            self._events.append(FileEvent("write", path))

    def _remember_written(self, path: str) -> None:
        self._written[path] = None
        if len(self._written) > _MAX_REMEMBERED:
            del self._written[next(iter(self._written))]

    def _report(self, event: FileEvent) -> None:
        key, state = (event.path, event.pattern), (event.stamp, hash(event.names))
        if self._reported.get(key) != state:
            if key in self._reported or len(self._reported) < _MAX_REMEMBERED:
                self._reported[key] = state
            self._events.append(event)

    def _is_untracked(self, path: str) -> bool:
        """Whether it belongs to the system, a library or a cache, or is something that this process made."""
        is_foreign = f"{path}/".startswith(self._untracked) or UNTRACKED.search(path.removeprefix(self._folder))
        return bool(is_foreign or self._own_cache.match(path)) or is_within(path, self._written)

    def _note_folders(self, args: dict[str, Any]) -> None:
        for folder in filter(os.path.isdir, map(os.path.expanduser, texts_in(args))):
            self._named_folders.append(_absolute(folder))
            self._add_path_rule((os.path.join(folder, ""), False, ""))

    def _add_path_rule(self, rule: tuple[str, bool, str]) -> None:
        if rule not in self._path_rules and len(self._path_rules) < _MAX_PATH_RULES:
            self._path_rules.append(rule)

    def _find_record_files(self, texts: list[str]) -> None:
        """Before `encode` runs, add the files to which the known rules lead from the record's strings."""
        misses = 0
        for text in texts:
            misses += 1
            for prefix, cuts_extension, suffix in self._path_rules:
                if stamp_of(spelled := prefix + (os.path.splitext(text)[0] if cuts_extension else text) + suffix):
                    self._run(self._add_record_file, spelled, "")
                    misses = 0
            if misses == _MAX_MISSES:
                return

    def _claim_for_record(self, spelled: Any, path: str, pattern: str) -> bool:
        """Give the path to the record that is being encoded, if that names it. Returns whether it did."""
        if (key := (path, pattern)) in self._record_files:
            return True
        if self._texts is None or path.endswith(".py"):
            return False
        spelled = os.fsdecode(spelled)
        rule = _path_rule(os.path.join(spelled, pattern) if pattern else spelled, self._texts, self._folder)
        if not rule and (key in self._reported or len(self._reported) < _MAX_REMEMBERED):
            return False
        if rule and not pattern:
            self._add_path_rule(rule)
        self._add_record_file(spelled, pattern)
        return True

    def _add_record_file(self, spelled: str, pattern: str) -> None:
        path, version = _absolute(spelled), None
        if path in self._written:
            return
        if self.returns_record_files:
            name = os.path.join(os.getcwd(), spelled)
            if name not in (self._texts or ()):  # An absolute path in a record does not move with the job's folder.
                name = name.removeprefix(self._folder)
            version = RecordFile.of(self._folder, name, pattern)
        self._record_files[path, pattern] = version
        for folder in self._named_folders:
            if path.startswith(f"{folder}/") and not pattern:
                self._report(FileEvent("data", folder, pattern=f"*{os.path.splitext(path)[1]}"))


def _path_rule(path: str, texts: list[str], folder: str) -> tuple[str, bool, str] | None:
    """The rule by which `path` was made from one of a record's strings, if it was.

    The string must start at a name in the path, and end at a dot or slash. A looser match would give a file that many
    records share, such as `table_1.npy`, to the first one alone.
    """
    start = len(folder) if path.startswith(folder) else 0
    for text in texts:
        for cuts_extension, part in enumerate((text, os.path.splitext(text)[0])):
            prefix, found, suffix = path.rpartition(part)
            starts_well = prefix[-1:] in ("", "/")
            ends_well = suffix[:1] in ("", ".", "/") or part.endswith("/")
            if found and starts_well and ends_well and len(prefix) + len(part) > start:
                return prefix, bool(cuts_extension), suffix
    return None


def _absolute(path: Any) -> str:
    text = os.fsdecode(path)
    return os.path.realpath(text) if "../" in text else os.path.abspath(text)  # A link's parent is its target's.


def _module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def _untracked_roots(private_folder: Path) -> list[str]:
    """The prefixes of paths that belong to the system, to Python's installation, to stepline or to a cache."""
    installations = ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix)
    packages = [sys.modules[name].__path__[0] for name in ("torch", "stepline", "stepline.workers", "stepline.ipc")]
    folders = [
        *("/proc", "/sys", "/etc", "/run/secrets", "/var/run", "/var/cache", "/usr/local/cuda"),
        *(os.path.join(root, name) for root in installations for name in _LIBRARY_FOLDERS),
        *(sysconfig.get_path("stdlib"), *packages, str(private_folder)),
        *filter(None, map(os.environ.get, _CACHE_VARIABLES)),
    ]
    return [*(os.path.join(os.path.abspath(folder), "") for folder in folders), os.path.expanduser("~/.")]
