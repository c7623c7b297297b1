"""A model's `encode` and `decode`. They run in processes of their own, so a slow one never stalls a device."""

import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.layout import Steps
from stepline.ipc.settings import Pickled, StageSettings
from stepline.workers.errors import ModelError, refusing
from stepline.workers.models.load import load_model
from stepline.workers.models.precision import place
from stepline.workers.values import each, to_arrays, to_tensors


class Codec:
    """A copy of a model on the CPU."""

    def __init__(self, settings: StageSettings, seed: int) -> None:
        self._model = _load_text(settings) if settings.hf_name else load_model(settings, seed)
        self._dtype = place(self._model, torch.device("cpu"), None) or torch.float32

    def encode(self, value: Any) -> Any:
        if isinstance(value, Pickled):
            value = pickle.loads(value.data)
        elif isinstance(value, str):
            value = str.__str__(value)  # A file's reader may have marked the text, with a subclass of its own.
        return to_arrays(self._model.encode(value))

    def decode(self, steps: Steps) -> Any:
        # This copy of the model has its own dtype, whatever the stage computes in.
        widened = each(
            lambda x: x.to(torch.promote_types(x.dtype, self._dtype)) if x.is_floating_point() else x, to_tensors(steps)
        )
        return _plain(self._model.decode(widened))


def _load_text(settings: StageSettings) -> Any:
    with refusing("the tokenizer failed to load"):
        from stepline.workers.hf.kinds import kind_of

        return kind_of(settings).codec(settings)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise ModelError(f"decode should return a JSON value, and it gave a {type(value).__name__}")
    return value
