"""Timings kept on disk, a file for each model and device. They choose only sizes, so losing one costs only time."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field, TypeAdapter
from torch import nn

from stepline.workers.costs import Timing
from stepline.workers.models.program import Program

FOLDER_VARIABLE = "STEPLINE_CACHE"

_Seconds = Annotated[float, Field(ge=0, lt=3600)]
_FILE = TypeAdapter(dict[int, tuple[_Seconds, Annotated[_Seconds, Field(gt=0)]]])
_SETTINGS_THAT_MATTER = {"args", "dtype", "state", "per", "context", "generate", "keep"}


class TimingCache:
    def __init__(self, program: Program, *circumstances: Any) -> None:
        """`circumstances` is whatever else, beside the program and its device, affects a step's time."""
        name = hashlib.sha256(repr((_describe(program), circumstances)).encode()).hexdigest()[:32]
        self._path = _folder() / f"{name}.json"
        self._known: dict[int, tuple[float, float]] = {}
        with suppress(OSError, ValueError):
            self._known = _FILE.validate_json(self._path.read_bytes())

    def timing(self, width: int, measure: Callable[[int], Timing]) -> Timing:
        if width not in self._known:
            self._known[width] = measure(width)[1:]
            with suppress(OSError):
                self._save()
        return Timing(width, *self._known[width])

    def _save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._path.parent, suffix=".partial", delete=False) as file:
            try:
                file.write(_FILE.dump_json(self._known))
                file.flush()
                Path(file.name).replace(self._path)
            finally:
                Path(file.name).unlink(missing_ok=True)


def _folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen)
    # For a user without a home, as in some containers, Path.home raises. This leaves "~", which must not be relative.
    home = Path("/", os.path.expanduser("~"))  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "stepline")


def _describe(program: Program) -> tuple[Any, ...]:
    """The weights' values are left out: they hardly affect the time, and each new checkpoint would be timed again."""
    model, settings = program.model, program.settings
    layers, tensors = [getattr(model, "__qualname__", "")], []
    if isinstance(model, nn.Module):
        layers = [type(module).__qualname__ for module in model.modules()]
        tensors = [(tuple(tensor.shape), tensor.dtype) for tensor in (*model.parameters(), *model.buffers())]
    versions = [str(torch.__version__)]
    for package in ("stepline", "triton"):
        with suppress(PackageNotFoundError):
            versions.append(version(package))
    chosen = settings.model_dump(include=_SETTINGS_THAT_MATTER)
    return layers, tensors, chosen, program.fuser is not None, program.device.describe(), versions
