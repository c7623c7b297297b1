"""Copying a live object, such as a model, from the caller's process to a worker."""

import copy
import operator
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import cloudpickle
import torch

from stepline.workers.torch_internals import unwrap_compiled

# The hooks with which transformers collects `hidden_states` must find the worker's own copy of this global.
_COLLECTOR = ("transformers.utils.output_capturing", "_active_collector")


def save(value: Any, file: Path | BinaryIO) -> None:
    torch.save(value, file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler))


def load(file: Path | BinaryIO) -> Any:
    """Read what our own caller gave to `save`, onto the CPU. Processes that load one path share its memory."""
    return torch.load(file, map_location="cpu", weights_only=False, mmap=isinstance(file, Path))


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, which copies the classes of a script or a notebook so that no worker has to run that again.

    This adds the objects of torch and transformers that depend on state outside themselves.
    """

    def reducer_override(self, value: Any) -> Any:
        if value is _if_imported(*_COLLECTOR):
            return pkgutil.resolve_name, (":".join(_COLLECTOR),)
        if isinstance(value, _if_imported("transformers.modeling_utils", "PreTrainedModel") or ()):
            return _new_transformers_model, (type(value), value.config), *value.__reduce_ex__(2)[2:]
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and (parts := unwrap_compiled(value)):
            # The wrapper's closure holds the compiler's state. Only its options travel, and the worker compiles anew.
            return operator.call, parts
        return reduced


def _if_imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _new_transformers_model(kind: Any, config: Any) -> Any:
    """An empty model for pickle to fill in.

    A class gives no `hidden_states` until the base constructor has registered it, and pickle runs no constructors.
    """
    from transformers import PreTrainedModel

    PreTrainedModel.__init__(kind.__new__(kind), copy.deepcopy(config))
    return kind.__new__(kind)
