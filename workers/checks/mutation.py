"""Noticing that a model's Python state has changed. A CUDA graph would freeze it, and queries would share it.

`Attributes` names what a stage's model changes as it runs. `StateGuard` only says whether anything has changed, but is
quick enough to ask before every replay of a graph.
"""

import random
import re
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from operator import attrgetter, call, is_
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepline.workers import torch_internals
from stepline.workers.errors import KEEP_IN_STATE, ModelError, kv_advice
from stepline.workers.torch_internals import MODULE_HOOKS, MODULE_MEMBERS, RNN_WEIGHT_CACHES, has_hooks, version
from stepline.workers.values import is_plain

_SCALARS = (type(None), int, float, complex, str, bytes, np.generic)
_SEQUENCES = (list, tuple, deque, set, frozenset)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# The rest of the standard library, with its loggers, locks and files, leads everywhere and holds no model's state.
_STANDARD_DATA_MODULES = {"types", "argparse", "collections", "queue", "_thread"}
_MODULE_BOOKKEEPING = vars(nn.Module()).keys() - MODULE_MEMBERS
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *torch.__path__, *np.__path__)
_LIBRARY_FILE = re.compile(
    "|".join(["^<frozen", "/(site|dist)-packages/", *(f"^{re.escape(folder)}/" for folder in _LIBRARY_FOLDERS)])
)
_LIKE_A_CACHE = re.compile(r"cache|past|key|kv|pos|offset|\.[kvt]s?\b", re.IGNORECASE)
_MOST_DEPTH = 24
_MOST_VALUES = 100_000
_MOST_ENTRIES = 2000
_requires_grad = attrgetter("requires_grad")


class Attributes:
    """A model's attributes as they were before its first step, against which every later trial is checked."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._before = dict(_fingerprints(model, "self", set()))

    def changes(self) -> list[str]:
        """The paths of the values that differ now, such as `self.cache[0]`."""
        before, after = self._before, dict(_fingerprints(self._model, "self", set()))
        return [
            path
            for path in after | before
            if path not in before or path not in after or not _same(before[path], after[path])
        ]


def changes_state(path: str) -> ModelError:
    """The refusal for a changed attribute. Its name may show that it is a transformer's cache or position."""
    advice = f"{KEEP_IN_STATE}. If it is a constant, compute it in the constructor"
    return ModelError(
        f"the model changes {path} as it runs. Queries would share it, and a CUDA graph would freeze it. {advice}"
        + kv_advice(bool(_LIKE_A_CACHE.search(path)))
    )


def _fingerprints(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor):
        yield path, None if nn.parameter.is_lazy(value) else (value, version(value))
    elif isinstance(value, np.ndarray):
        yield path, hash(value.tobytes())
    elif isinstance(value, _SCALARS):
        yield path, repr(value)
    elif id(value) not in seen and path.count(".") + path.count("[") < _MOST_DEPTH:
        seen.add(id(value))
        if isinstance(value, (Mapping, *_SEQUENCES)):
            yield path, len(value)
            children = {f"[{key!r}]": child for key, child in _entries(value)}
        else:
            children = {f".{name}": child for name, child in _data_attributes(value).items()}
        for name, child in children.items():
            yield from _fingerprints(child, path + name, seen)


def _data_attributes(value: Any) -> dict[str, Any]:
    if not isinstance(value, nn.Module):
        if callable(value) or not _may_hold_state(value):
            return {}
        return {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in _slots(value)}}
    members = {name: child for name, child in vars(value).items() if name not in _MODULE_BOOKKEEPING}
    for group in MODULE_MEMBERS:
        members.update(members.pop(group))
    # Weight norm and pruning recompute `weight` from its parts at every call.
    derived = {name.rpartition("_")[0] for name in members if name.endswith(("_g", "_orig"))}.union(RNN_WEIGHT_CACHES)
    return {name: child for name, child in members.items() if name not in derived}


def _same(before: Any, after: Any) -> bool:
    if not isinstance(before, tuple) or not isinstance(after, tuple):
        return type(before) is type(after) and before == after
    return before[1] == after[1] if before[0] is after[0] else torch.equal(before[0], after[0])


class Unguarded:
    """A base class for our own objects inside a model, which a `StateGuard` does not look into."""


class StateGuard:
    """All the Python state that a graph of some modules freezes: flags, numbers, hooks, and the tensors' addresses.

    It follows attributes and containers, and in the user's own code also the globals, closures and class attributes
    that `forward` names. That search happens once. Comparing what it found takes a few microseconds.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        self.blocker: str | None = None
        """Why no graph can replace these modules, if their state already shows that."""
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._readers: list[Callable[[], Any]] = []
        self._variables: list[tuple[Callable[[], Any], Callable[[Any], None]]] = []
        """How to read and write each global, class attribute, slot and variable of a closure."""
        self.code: list[CodeType] = []
        """The user's functions that a call may reach."""
        self._search(modules)
        del self._seen
        self._copies = [copy(container) for container in self._filled]
        self._bytes = [array.tobytes() for array in self._arrays]
        self._values = [read() for read in self._readers]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._trainable = list(map(_requires_grad, self.tensors))
        self._memory = [tensor.data for tensor in self.tensors]  # Held, so that no new tensor gets an old address.

    def holds(self) -> bool:
        """Whether everything is as it was, except for the values inside tensors."""
        return (
            self._python_holds()
            and list(map(Tensor.data_ptr, self.tensors)) == self._addresses
            and list(map(_requires_grad, self.tensors)) == self._trainable
        )

    def _python_holds(self) -> bool:
        try:
            return (
                all(map(is_, map(call, self._readers), self._values))
                and not any(self._empty)
                and self._filled == self._copies
                and list(map(np.ndarray.tobytes, self._arrays)) == self._bytes
            )
        except (LookupError, RuntimeError, ValueError):  # A value is gone, or has become an array.
            return False

    def _search(self, modules: Iterable[nn.Module]) -> None:
        if any(global_hooks := torch_internals.global_module_hooks()):
            self.blocker = "global module hooks are registered"
        self._todo: list[Any] = [*modules, *global_hooks]
        self._names = {"forward", "backward", "__call__", "__getattr__", "__getitem__"}
        self._namespaces: list[Any] = []  # The user's classes and Python modules. Only members in `_names` matter.
        self._seen: dict[int, Any] = {}
        followed = set()
        while self._todo:
            while self._todo:
                value = self._todo.pop()
                if not isinstance(value, _SCALARS) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for namespace in self._namespaces:
                for name in self._names & vars(namespace).keys():
                    if (id(namespace), name) not in followed:
                        followed.add((id(namespace), name))
                        self._follow(partial(vars(namespace).get, name), partial(setattr, namespace, name))

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if is_plain(value):
                self.tensors.append(value)
            else:
                self.blocker = f"it holds a {type(value).__name__} that is not a plain, dense tensor"
        elif isinstance(value, (dict, *_SEQUENCES)):
            self._visit_container(value)
        elif isinstance(value, _GENERATORS) or _is_clock(value):
            self.blocker = "it uses the clock or a random generator of its own"
        elif isinstance(value, np.ndarray):
            self._arrays.append(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._todo += (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self._todo.append(value.__func__)
        elif isinstance(value, property):
            self._todo.append(value.fget)
        elif isinstance(value, partial):
            self._todo += (value.func, value.args, value.keywords)
        elif isinstance(value, type):
            self._namespaces += [base for base in value.__mro__ if not _LIBRARY_FILE.search(_file_of(base))]
        elif isinstance(value, ModuleType):
            self._namespaces += [] if _LIBRARY_FILE.search(vars(value).get("__file__") or "<frozen") else [value]
        elif _may_hold_state(value) and not isinstance(value, Unguarded):
            self._visit_object(value)

    def _visit_container(self, container: Any) -> None:
        if len(container) > _MOST_VALUES or len(self._filled) > _MOST_VALUES:
            self.blocker = "it holds too much Python state to check at each call"
            return
        if not isinstance(container, tuple | frozenset):
            (self._filled if container else self._empty).append(container)
        for key, value in _entries(container):
            self._todo.append(value)
            # Comparing containers raises where a tensor was replaced, except one of a single, equal value.
            if isinstance(value, Tensor) and isinstance(container, dict | list) and value.numel() == 1:
                self._readers.append(partial(container.__getitem__, key))

    def _visit_function(self, function: FunctionType) -> None:
        self._todo.append(getattr(function, "__wrapped__", None))
        if _LIBRARY_FILE.search(function.__code__.co_filename):
            return
        self.code.append(function.__code__)
        names = _names_in(function.__code__)
        self._names |= names
        self._todo += (function.__defaults__, function.__kwdefaults__)
        for name in names & function.__globals__.keys():
            self._follow(partial(function.__globals__.get, name), partial(function.__globals__.__setitem__, name))
        for cell in function.__closure__ or ():
            self._follow(partial(getattr, cell, "cell_contents"), partial(setattr, cell, "cell_contents"))

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, nn.Module):
            if has_hooks(value):
                self.blocker = f"its {type(value).__name__} has hooks"
            unused_by_calls = [getattr(value, name, None) for name in _MODULE_BOOKKEEPING.difference(MODULE_HOOKS)]
            self._seen |= {id(unused): unused for unused in unused_by_calls}
        self._todo += (type(value), getattr(value, "__dict__", None))
        for name in _slots(value):
            self._follow(partial(getattr, value, name, None), partial(setattr, value, name))

    def _follow(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        try:
            self._todo.append(read())
        except ValueError:  # A closure's variable is not set yet.
            return
        self._readers.append(read)
        self._variables.append((read, write))


class Snapshot(StateGuard):
    """A guard that can put back what it found. It covers the values of small tensors too.

    It leaves out hooks, weights, and containers as large as a vocabulary, which would be slow to compare at each step.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        super().__init__(roots)
        del self._memory
        self._versions = list(map(version, self.tensors))
        self._contents = [x.clone() if x.numel() <= _MOST_VALUES else None for x in self.tensors]
        self._variable_values = [read() for read, _ in self._variables]
        self._array_values = [array.copy() for array in self._arrays]

    def holds(self) -> bool:
        return self._python_holds() and list(map(version, self.tensors)) == self._versions

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, all is as it was when the snapshot was taken. Afterwards it is as it was before entering."""
        with ExitStack() as undo:
            for container, then in (*zip(self._filled, self._copies, strict=True), *((x, ()) for x in self._empty)):
                undo.callback(_refill, container, copy(container))
                _refill(container, then)
            for (read, write), value in zip(self._variables, self._variable_values, strict=True):
                undo.callback(_set, read, write, read())
                _set(read, write, value)
            for array, values in zip(self._arrays, self._array_values, strict=True):
                if array.flags.writeable:
                    undo.callback(np.copyto, array, array.copy())
                    np.copyto(array, values)
            for tensor, then, contents in zip(self.tensors, self._versions, self._contents, strict=True):
                if contents is not None and version(tensor) != then:
                    undo.callback(tensor.data.copy_, tensor.clone())
                    tensor.data.copy_(contents)
            yield

    def _visit(self, value: Any) -> None:
        if isinstance(value, nn.Module):  # The casts add hooks of their own.
            self._seen |= {id(hooks): hooks for kind in MODULE_HOOKS for hooks in [getattr(value, kind, None)]}
        size = len(value) if isinstance(value, (dict, *_SEQUENCES)) else 0
        size = value.size if isinstance(value, np.ndarray) else size
        if size <= _MOST_ENTRIES and not isinstance(value, nn.Parameter):
            super()._visit(value)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)


def _set(read: Callable[[], Any], write: Callable[[Any], None], value: Any) -> None:
    if read() is not value:
        write(value)


def _may_hold_state(value: Any) -> bool:
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, nn.Module) or package in _STANDARD_DATA_MODULES or package not in sys.stdlib_module_names


def _entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, Mapping) else enumerate(container)


def _slots(value: Any) -> list[str]:
    members = [item for base in type(value).__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _is_clock(value: Any) -> bool:
    return (value.__self__ if isinstance(value, BuiltinFunctionType) else value) is time


def _file_of(kind: type) -> str:
    if kind.__module__ in sys.builtin_module_names or kind.__module__.startswith("stepline."):
        return "<frozen"
    if kind.__module__ == "__main__":  # In a worker, that is not the script from which the class was copied.
        return ""
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
