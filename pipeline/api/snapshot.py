"""Copying a caller's input, so that it may reuse its buffers at once."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pickle import HIGHEST_PROTOCOL
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from stepline.ipc.messages import collect_large
from stepline.ipc.settings import Pickled
from stepline.runtime.request import Ragged
from stepline.workers.values import to_arrays, to_tensors

_IMMUTABLE = {int, float, bool, complex, str, bytes, type(None)}


def copy_steps(value: Any) -> Any:
    """A copy of numbers in any nest, as dicts, lists and NumPy arrays. What is none of those is left to be refused."""
    kind = type(value)
    if kind is Tensor:
        try:
            return value.numpy().copy()
        except (TypeError, RuntimeError):  # It is on a GPU, in bfloat16, or needs gradients.
            return to_arrays(value)
    if kind in _IMMUTABLE or isinstance(value, str | np.generic):
        return value
    if isinstance(value, Tensor):
        return to_arrays(value)
    if isinstance(value, Mapping):
        return {name: copy_steps(part) for name, part in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, memoryview):
        return list(value) if set(map(type, value)) <= _IMMUTABLE else [copy_steps(step) for step in value]
    array = np.asarray(value)
    return copy_steps(array.tolist()) if array.dtype == object and array.ndim else array.copy()


def copy_short_tensors(values: list[Any], most_steps: int) -> Ragged | None:
    """What `copy_steps` gives for each value, in one copy. None unless they are alike, and short on average."""
    if set(map(type, values)) == {Tensor} and len({value.dtype for value in values}) == 1:
        with suppress(RuntimeError, IndexError, TypeError):  # They differ in shape or device, or are no sequences.
            lengths = [value.shape[0] for value in values]
            if all(lengths) and sum(lengths) <= most_steps * len(values):
                return Ragged(to_arrays(torch.cat(values)), np.array(lengths))
    return None


def copy_value(value: Any) -> Any:
    """A copy for `encode`, which gets the very types that the caller gave, with any tensors on the CPU."""
    if type(value) in _IMMUTABLE:
        return value
    data, large = io.BytesIO(), list[memoryview]()
    _Pickler(data, HIGHEST_PROTOCOL, collect_large(large)).dump(value)
    # NumPy copies without the GIL. pickle would hold it, and so keep the runtime from feeding the stages.
    return Pickled(type(value).__name__, data.getvalue(), tuple(map(np.array, large)))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and not value.is_sparse:
            # Plain pickling would take a view's whole storage, and keep its device.
            return to_tensors, (to_arrays(value),)
        return super().reducer_override(value)
