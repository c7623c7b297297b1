"""A stage's work on whole values: `encode`, `decode`, `join`, `split`, or the function of `per: value`.

It runs in processes of its own, so a slow one never stalls a device.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import SplitText
from stepline.ipc.layout import Steps
from stepline.ipc.settings import Pickled, StageSettings
from stepline.workers.errors import ModelError, blaming, refusing
from stepline.workers.models.load import load_model, seed_host_generators
from stepline.workers.models.precision import place
from stepline.workers.parts import Part, Parts, TensorArray, map_arrays
from stepline.workers.splitting import load_splitter, split_text
from stepline.workers.values import each, to_arrays, to_tensors


class Codec:
    """A copy of a model on the CPU."""

    def __init__(self, settings: StageSettings, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self._model = _load_text(settings) if settings.hf_name else load_model(settings, seed)
        self._dtype = place(self._model, torch.device("cpu"), None) or torch.float32
        self._gives_text = getattr(self._model, "gives_text", True) if settings.hf_name else None
        self._keeps_arrays = bool(settings.hf_name or settings.save or settings.per == "value")
        if settings.per == "value" and not callable(self._model):
            raise ModelError(f"per: value needs a function, and a {type(self._model).__name__} cannot be called")
        with blaming("split"), refusing("the function of split failed to load"):
            self._splitter = load_splitter(settings.split) if settings.split else None

    def encode(self, value: Any, names: Mapping[str, Any] | None = None, is_remote: bool = False) -> Any:
        """Steps, a `Part` or `Parts`. `names` are the values that the settings of an `hf:` stage name."""
        value = self._input(value)
        if self._settings.hf_name and not isinstance(self._settings.reads, list):
            value = _text_of(value)
        if is_remote and isinstance(value, str) and getattr(self._model, "takes_paths", False):
            raise ModelError("a client may not name a file on the server; send the samples, as [samples, rate]")
        named = [{name: _as_given(each) for name, each in names.items()}] if names else []
        encoded = self._model.encode(value, *named)
        if isinstance(encoded, Parts):
            return replace(encoded, parts=list(map(_part_on_host, encoded.parts)))
        return _part_on_host(encoded) if isinstance(encoded, Part) else _own_copy(encoded)

    def decode(self, steps: Steps, note: Any = None, is_open: bool = False) -> Any:
        if is_open and self._settings.hf_name and hasattr(self._model, "settled"):
            steps = self._model.settled(steps)
        # This copy of the model has its own dtype, whatever the stage computes in.
        widened = each(
            lambda x: x.to(torch.promote_types(x.dtype, self._dtype)) if x.is_floating_point() else x, to_tensors(steps)
        )
        return self._plain(self._model.decode(widened, *_given(note)))

    def join(self, values: Sequence[Any], note: Any = None) -> Any:
        return self._plain(self._model.join([_as_given(value) for value in values], *_given(note)))

    def apply(self, value: Any, key: int) -> Any:
        # Draws follow from the query, and not from the calls that this process happens to have had.
        seed_host_generators(key % 2**64 ^ self._seed % 2**64)
        return self._plain(self._model(self._input(value)))

    def split(self, value: Any) -> SplitText:
        assert self._splitter is not None
        if not isinstance(text := _text_of(_as_given(value)), str):
            raise ModelError(f"it takes text, or a mapping with the key text, and it got a {type(text).__name__}")
        return split_text(self._splitter, text)

    def blank(self, text: str, steps: Steps | None) -> Any:
        """A text without parts must give the same type as any other: text, or else a list."""
        if self._gives_text is None:
            try:
                self._gives_text = isinstance(self._sample_value(steps), str)
            except Exception:
                self._gives_text = steps is not None
        return text if self._gives_text else []

    def _sample_value(self, steps: Steps | None) -> Any:
        if steps is None:
            return self._model("Hello.")
        return self.join([self.decode(steps)]) if hasattr(self._model, "join") else self.decode(steps)

    def _input(self, value: Any) -> Any:
        if isinstance(self._settings.reads, list):
            return {name: _as_given(each) for name, each in value.items()}
        return _as_given(value)

    def _plain(self, value: Any) -> Any:
        """JSON. Where arrays are kept, they are NumPy's, since the supervisor has no torch."""
        if isinstance(value, Tensor | np.ndarray | np.generic):
            if not (self._keeps_arrays and value.ndim) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
                return self._plain(value.tolist()) if value.dtype == object else value.tolist()
            return to_arrays(value).view(TensorArray) if isinstance(value, Tensor) else np.array(value)
        if isinstance(value, dict):
            return {self._plain(key): self._plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if not isinstance(value, str | int | float | None):
            kinds = "a JSON value or an array" if self._keeps_arrays else "a JSON value"
            raise ModelError(f"it should return {kinds}, and it gave a {type(value).__name__}")
        return value


def _load_text(settings: StageSettings) -> Any:
    with blaming("model"), refusing("the tokenizer failed to load"):
        from stepline.workers.hf.kinds import kind_of

        return kind_of(settings).codec(settings)


def _as_given(value: Any) -> Any:
    """The value with the types that its caller, or its producer, gave it."""
    if isinstance(value, Pickled):
        return value.load()
    if isinstance(value, str):
        return str.__str__(value)  # A file's reader may have marked the text, with a subclass of its own.
    return map_arrays(to_tensors, value)


def _text_of(value: Any) -> Any:
    """`{text, text_pair}` is transformers' form of a pair, and stays whole."""
    is_one = isinstance(value, Mapping) and isinstance(value.get("text"), str) and "text_pair" not in value
    return value["text"] if is_one else value


def _given(note: Any) -> list[Any]:
    return [] if note is None else [note]


def _part_on_host(part: Any) -> Part:
    part = part if isinstance(part, Part) else Part(part)
    if (limit := part.max_steps and int(part.max_steps)) is not None and limit < 1:
        raise ModelError(f"a part's max_steps should be 1 or more, not {limit}")
    return replace(part, steps=_own_copy(part.steps), context=_own_copy(dict(part.context)), max_steps=limit)


def _own_copy(steps: Any) -> Any:
    """An answer may wait while the next is made, perhaps in the same buffer."""
    if isinstance(steps, dict):
        return {name: _own_copy(part) for name, part in steps.items()}
    return to_arrays(steps) if isinstance(steps, Tensor) else copy.copy(steps)
