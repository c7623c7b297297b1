"""Carrying a live object to a worker, in a file of the private folder."""

import pkgutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cloudpickle
import torch

# transformers gathers `hidden_states` through two globals of this module, which pickling a model would leave behind.
_CAPTURING = "transformers.utils.output_capturing"


class _Pickler(cloudpickle.Pickler):
    """cloudpickle sends a class from a script or a notebook by value, so no worker has to run that script again."""

    def reducer_override(self, value: Any) -> Any:
        if value is _global("_active_collector"):
            return pkgutil.resolve_name, (f"{_CAPTURING}:_active_collector",)
        return super().reducer_override(value)


def save(value: Any, file: Path) -> None:
    modules = value.modules() if isinstance(value, torch.nn.Module) else ()
    classes = {str(type(module)) for module in modules}
    recorders = {name: each for name, each in (_global("_CAN_RECORD_REGISTRY") or {}).items() if name in classes}
    torch.save((value, recorders), file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler))


def load(file: Path) -> Any:
    """Tensors arrive on the CPU, and processes that load the same file share their memory."""
    value, recorders = torch.load(file, map_location="cpu", weights_only=False, mmap=True)  # Our caller wrote it.
    if recorders:
        dict.update(import_module(_CAPTURING)._CAN_RECORD_REGISTRY, recorders)
    return value


def _global(name: str) -> Any:
    return getattr(sys.modules.get(_CAPTURING), name, None)
