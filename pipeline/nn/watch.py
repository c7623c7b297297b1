"""Noticing that the Python state behind a captured graph has changed.

A graph freezes whatever its modules read in Python: flags, numbers, hooks, which tensors they hold and where those
lie. A `Watch` finds that state once. It follows attributes and containers, and in the user's own code also the
globals, closures and class attributes that `forward` names. Checking it again takes a few microseconds.
"""

import random
import re
import sys
import sysconfig
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from operator import attrgetter, call, is_
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARY_FILE = re.compile(
    "|".join(
        ["^<frozen", "/(site|dist)-packages/"]
        + [f"^{re.escape(folder)}/" for folder in (sysconfig.get_path("stdlib"), *torch.__path__, *np.__path__)]
    )
)
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NOT_FOR_CALLS = [
    name for name in vars(nn.Module()) if name not in (*_HOOKS, "training", "_modules", "_parameters", "_buffers")
]
_MOST_VALUES = 100_000
_requires_grad = attrgetter("requires_grad")


class Opaque:
    """State of our own, which a watch does not follow."""


class Watch:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.tensors: list[Tensor] = []
        self.obstacle: str | None = None
        """Why no graph can stand in for these modules, if something in sight says so."""
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._readers: list[Callable[[], Any]] = []
        self._walk(modules)
        del self._seen
        self._copies = [copy(container) for container in self._filled]
        self._bytes = [array.tobytes() for array in self._arrays]
        self._values = [read() for read in self._readers]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._trainable = list(map(_requires_grad, self.tensors))
        self._memory = [tensor.data for tensor in self.tensors]  # While it is held, no address can come round again.

    def holds(self) -> bool:
        """Whether everything is as it was, but for the values inside tensors."""
        try:
            return (
                all(map(is_, map(call, self._readers), self._values))
                and not any(self._empty)
                and self._filled == self._copies
                and list(map(Tensor.data_ptr, self.tensors)) == self._addresses
                and list(map(_requires_grad, self.tensors)) == self._trainable
                and list(map(np.ndarray.tobytes, self._arrays)) == self._bytes
            )
        except (LookupError, RuntimeError, ValueError):  # A value is gone, or has become an array.
            return False

    def _walk(self, modules: Iterable[nn.Module]) -> None:
        global_hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        if any(global_hooks):
            self.obstacle = "global module hooks are registered"
        self._todo: list[Any] = [*modules, *global_hooks]
        self._names = {"forward", "backward", "__call__", "__getattr__", "__getitem__"}
        self._spaces: list[Any] = []  # The user's classes and Python modules. Only their named members matter.
        self._seen: dict[int, Any] = {}
        named = set()
        while self._todo:
            while self._todo:
                value = self._todo.pop()
                if not isinstance(value, _ATOMS) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._visit(value)
            for space in self._spaces:
                for name in self._names & vars(space).keys():
                    if (id(space), name) not in named:
                        named.add((id(space), name))
                        self._follow(partial(vars(space).get, name))

    def _visit(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if is_plain(value):
                self.tensors.append(value)
            else:
                self.obstacle = f"it holds a {type(value).__name__} that is not a plain, dense tensor"
        elif isinstance(value, dict | list | deque | set | tuple | frozenset):
            self._visit_container(value)
        elif isinstance(value, _GENERATORS) or _is_clock(value):
            self.obstacle = "it uses the clock or a random generator of its own"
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
            self._spaces += [base for base in value.__mro__ if not _LIBRARY_FILE.search(_file_of(base))]
        elif isinstance(value, ModuleType):
            self._spaces += [] if _LIBRARY_FILE.search(vars(value).get("__file__") or "<frozen") else [value]
        elif not isinstance(value, Opaque):
            self._visit_object(value)

    def _visit_container(self, container: Any) -> None:
        if len(container) > _MOST_VALUES or len(self._filled) > _MOST_VALUES:
            self.obstacle = "it holds too much Python state to check at each call"
            return
        if not isinstance(container, tuple | frozenset):
            (self._filled if container else self._empty).append(container)
        for key, value in container.items() if isinstance(container, dict) else enumerate(container):
            self._todo.append(value)
            # Given another tensor, the containers' `==` raises, unless it can compare single values.
            if isinstance(value, Tensor) and isinstance(container, dict | list) and value.numel() == 1:
                self._readers.append(partial(container.__getitem__, key))

    def _visit_function(self, function: FunctionType) -> None:
        self._todo.append(getattr(function, "__wrapped__", None))
        if _LIBRARY_FILE.search(function.__code__.co_filename):
            return
        names = _names_in(function.__code__)
        self._names |= names
        self._todo += (function.__defaults__, function.__kwdefaults__)
        for name in names & function.__globals__.keys():
            self._follow(partial(function.__globals__.get, name))
        for cell in function.__closure__ or ():
            self._follow(partial(getattr, cell, "cell_contents"))

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, nn.Module) and any(getattr(value, name) for name in _HOOKS):
            self.obstacle = f"its {kind.__name__} has hooks"
        if kind.__module__.partition(".")[0] in sys.stdlib_module_names and kind not in (SimpleNamespace, Namespace):
            return  # Loggers, locks and files lead everywhere, and hold no settings.
        if isinstance(value, nn.Module):
            self._seen |= {id(unused := getattr(value, name, None)): unused for name in _NOT_FOR_CALLS}
        self._todo += (kind, getattr(value, "__dict__", None))
        for name in getattr(kind, "__slots__", ()):
            self._follow(partial(getattr, value, name, None))

    def _follow(self, read: Callable[[], Any]) -> None:
        try:
            self._todo.append(read())
        except ValueError:  # A closure's variable that is not set yet.
            return
        self._readers.append(read)


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _is_clock(value: Any) -> bool:
    return (value.__self__ if isinstance(value, BuiltinFunctionType) else value) is time


def _file_of(kind: type) -> str:
    if kind.__module__ in sys.builtin_module_names or kind.__module__.startswith("stepline."):
        return "<frozen"
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
