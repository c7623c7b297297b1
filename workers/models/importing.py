"""Imports a model's code as plain Python would in a process of its own.

Python has one `sys.path` and one `sys.modules`, but models that share a process may each have a `utils.py`. So each
model has a `Scope`: its entries of `sys.path`, and the modules that came from them. One scope is active at a time.
A model may import at any time, so `__import__` and `importlib.import_module` are wrapped: they activate the scope of
the model that is running, and then let Python import as usual.

A module's *location* is its file, or its folder if it is a package.
"""

import builtins
import hashlib
import importlib
import importlib.util
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

from stepline.workers.errors import ModelError

_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")
_RELATIVE_IMPORT = re.compile(rb"(?:^|[:;])[ \t]*from[ \t]*(\.+)[\w. \t]*\bimport\b", re.MULTILINE)
_python_import, _python_import_module = builtins.__import__, importlib.import_module


@contextmanager
def imported(source: str | None) -> Iterator[ModuleType | None]:
    """Import `FILE.py` or `package.module`, or nothing for a live model. Build the model inside the block."""
    key = Path.cwd(), source
    scope = _scopes.reusable.pop(key, None) or _scope_of(source)
    with _scopes.loading(scope):
        # A model that parses its options gets their defaults, and not our command line.
        sys.argv = [source or ""]
        module = scope.import_model(source) if source else None
        before = sys.path.copy(), scope.names.copy()
        yield module
        # Models from one file share it, unless building one imported more, which the next could mistake for its own.
        if before == (sys.path, scope.names):
            _scopes.reusable[key] = scope


def _scope_of(source: str | None) -> "Scope":
    if source is None:
        return Scope()
    if source.endswith(".py"):
        return _scope_of_file(Path(source).resolve())
    top = source.partition(".")[0]
    local, installed = PathFinder.find_spec(top, [str(Path.cwd())]), _spec_of(top)
    # A folder without __init__.py yields to an installed package of its name.
    if local and (local.origin or not (installed and installed.origin)):
        return Scope(_location(local), first=[Path.cwd()])
    return Scope()


def _scope_of_file(file: Path) -> "Scope":
    """A file with a relative import runs as a member of its package, and any other as a script would."""
    if not file.is_file():
        raise ModelError(f"there is no model file {file}")
    levels = max(map(len, _RELATIVE_IMPORT.findall(file.read_bytes())), default=0)
    top = file.parents[min(levels, len(file.parents)) - 1] if levels else file
    # Folders need no __init__.py to be packages, if they lie in the working folder.
    if levels and not _is_package(top) and Path.cwd() in top.parents:
        top = Path.cwd() / top.relative_to(Path.cwd()).parts[0]
    while _is_package(top.parent) and top != top.parent:
        top = top.parent
    if levels:
        return Scope(top, first=[top.parent], last=[file.parent], file=file)
    return Scope(file, first=[file.parent], last=[top.parent], file=file)


class Scope:
    """One model's view of `sys.path` and `sys.modules`. All scopes share the installed libraries."""

    def __init__(
        self, top: Path | None = None, first: Sequence[Path] = (), last: Sequence[Path] = (), file: Path | None = None
    ) -> None:
        """`top` locates the model's top-level module; a live or an installed model has none.

        `first` and `last` are the model's folders, which are searched before and after the libraries.
        """
        self.top, self._file = top, file
        self._first, self._last = first, [*last, Path.cwd()]
        self.names: set[str] = set()
        """The top-level names of the model's own modules."""
        self._answers: dict[str, str] = {}
        """What the model gets when it asks for a name that a library has taken."""
        self._path: list[str] = []
        self._shared_path: list[str] = []
        self._modules: dict[str, ModuleType] = {}
        """Where the model's modules are. That is `sys.modules` while the scope is active."""
        self._displaced: dict[str, ModuleType] = {}

    def enter(self) -> None:
        self._shared_path = sys.path.copy()
        self._path = self._path or [*map(str, self._first), *sys.path, *map(str, self._last)]
        sys.path[:] = dict.fromkeys(self._path + sys.path)
        self._displaced, self._modules = self._swap_in(self._modules), sys.modules

    def leave(self) -> None:
        self._modules, self._path = self._swap_in(self._displaced), sys.path.copy()
        # Some libraries add a folder of their own to the path when they are first imported.
        sys.path[:] = dict.fromkeys(self._shared_path + [entry for entry in sys.path if _INSTALLED.search(str(entry))])

    def import_model(self, source: str) -> ModuleType:
        if self.top is None:
            return importlib.import_module(source)
        if self._file:
            rest = self._file.relative_to(self.top).parts
            rest = tuple(part.removesuffix(".py") for part in rest if part != "__init__.py")
        else:
            rest = tuple(source.split(".")[1:])
        return importlib.import_module(".".join([self._execute(self.top), *rest]))

    def owns(self, namespace: dict[str, Any]) -> bool:
        """Whether these are the globals of one of the model's own modules."""
        name = str(namespace.get("__name__"))
        return name.partition(".")[0] in self.names and getattr(self._modules.get(name), "__dict__", None) is namespace

    def resolve(self, name: str, importer: dict[str, Any]) -> str:
        """Note an absolute import by the code whose globals are `importer`, and return the name to import."""
        top, dot, rest = name.partition(".")
        if top in self.names:
            return name
        if top not in sys.modules:
            if self._find(top):
                self.names.add(top)
        elif self.owns(importer):
            if top not in self._answers:
                helper = self._hidden_helper(top)
                self._answers[top] = self._execute(helper) if helper else top
            return self._answers[top] + dot + rest
        return name

    def _execute(self, location: Path) -> str:
        """Import a top-level module or package, and return its name.

        That is the name that Python would give it, so that pickle and spawned processes find it. If a library or
        another file has that name, it gets a private one.
        """
        name = location.name.removesuffix(".py")
        if "." in name or not (taken := _spec_of(name)) or _location(taken) != location:
            name = f"stepline_model_{hashlib.sha1(bytes(location)).hexdigest()[:12]}"
        if name not in sys.modules:
            spec = _spec_at(location, name)
            self.names.add(name)
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            try:
                # Unlike `import`, this holds no lock that a pool of processes would wait for, if the file starts one.
                spec.loader.exec_module(module)
            except BaseException:
                sys.modules.pop(name, None)
                raise
        return name

    def _find(self, name: str) -> ModuleSpec | None:
        """What `sys.path` gives for a top-level name, if that is the model's own."""
        spec = PathFinder.find_spec(name)
        if spec is None or (folder := _location(spec).parent) in (*self._first, *self._last):
            return spec
        is_shared = _INSTALLED.search(str(folder)) or folder in (Path(entry).resolve() for entry in self._shared_path)
        return None if is_shared else spec

    def _hidden_helper(self, name: str) -> Path | None:
        """The model's module that plain Python would import, where we have already imported a library of that name."""
        library, spec = _spec_of(name), self._find(name)
        if not (library and spec and spec.origin) or library.origin in ("built-in", "frozen"):
            return None
        helper = _location(spec)
        # A file never means itself, and within a package `import logging` means the library, even beside a logging.py.
        return None if helper in (self._file, _location(library)) or _is_package(helper.parent) else helper

    def _swap_in(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Put `modules` in place of whatever has the model's names, and return that."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self.names]
        removed = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return removed


class _Scopes:
    """The scopes of this process, and the wrappers around Python's import that choose between them."""

    def __init__(self) -> None:
        self.reusable: dict[tuple[Path, str | None], Scope] = {}
        self._all: list[Scope] = []
        self._active: Scope | None = None
        self._is_loading = False
        self._lock = threading.RLock()

    @contextmanager
    def loading(self, scope: Scope) -> Iterator[None]:
        """Activate `scope`, and keep it active until the block ends."""
        if not self._all:
            builtins.__import__, importlib.import_module = self._import, self._import_module
        self._all = [scope, *(other for other in self._all if other is not scope)]
        self._is_loading = True
        try:
            self._activate(scope)
            yield
        finally:
            self._is_loading = False

    def _activate(self, scope: Scope) -> None:
        with self._lock:
            if scope is not self._active:
                if self._active:
                    self._active.leave()
                self._active = scope
                scope.enter()

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        name = self._resolve(name, globals or sys._getframe(1).f_globals, level > 0)
        return _python_import(name, globals, locals, fromlist, level)

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        return _python_import_module(self._resolve(name, sys._getframe(1).f_globals, name.startswith(".")), package)

    def _resolve(self, name: str, importer: dict[str, Any], is_relative: bool) -> str:
        if len(self._all) > 1 and not self._is_loading and (scope := self._asking_for(name, importer)):
            self._activate(scope)
        return name if is_relative or not self._active else self._active.resolve(name, importer)

    def _asking_for(self, name: str, importer: dict[str, Any]) -> Scope | None:
        """The scope of the model on whose behalf `name` is imported, perhaps by a library that it called."""
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
        for namespace in chain([importer], callers):
            for scope in self._all:
                if scope.owns(namespace):
                    return scope
        # The code of a live or an installed model cannot be told from a library's.
        if threading.current_thread() is threading.main_thread():
            return next((scope for scope in self._all if scope.top is None), None)
        # A pool of processes pickles its tasks in a thread, where only the module's name shows whose they are.
        owners = [scope for scope in self._all if name.partition(".")[0] in scope.names]
        return owners[0] if len(owners) == 1 else None


_scopes = _Scopes()


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _spec_of(name: str) -> ModuleSpec | None:
    """What a plain `import name` would give now."""
    return getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)


def _spec_at(location: Path, name: str) -> Any:
    if location.is_dir() and not _is_package(location):
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [str(location)]
        return spec
    return importlib.util.spec_from_file_location(name, location / "__init__.py" if location.is_dir() else location)


def _location(spec: ModuleSpec) -> Path:
    path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
    return path.parent.resolve() / path.name
