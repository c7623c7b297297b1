"""A stage, as Python code describes it."""

import io
import os
from typing import Any, TypeVar

import torch
from pydantic import ValidationError

from stepline.config.schema import Columns, advice
from stepline.errors import SetupError
from stepline.ipc.settings import Generate, Pickled, Section, StageSettings
from stepline.workers.models import pickling
from stepline.workers.values import dtype_name

Settings = TypeVar("Settings", bound=Section)
_NESTED: dict[str, type[Section]] = {"generate": Generate, "fields": Columns}


class Stage:
    """A model with the settings that a stage has in a config: `Stage(model, slots=64, dtype=torch.bfloat16)`.

    `model` is a module, a function, a class or factory to call with `args`, or a string as in a config.
    A live model is copied now, so later changes to it do not reach the pipeline.
    """

    def __init__(self, model: Any, **settings: Any) -> None:
        given = {key: _as_in_config(value) for key, value in settings.items()}
        if callable(given.get("split")):
            given["split"] = _pickle(given["split"])
        self.settings = validated(
            StageSettings, "Stage", model=model if isinstance(model, str) else _pickle(model), **given
        )


def validated(kind: type[Settings], what: str, /, **values: Any) -> Settings:
    """Build settings from Python's keywords, or raise a `SetupError` that names the first bad one."""
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        place, reason = first["loc"][:1], first["msg"].removeprefix("Value error, ")
        if first["type"] == "extra_forbidden":
            place = first["loc"]
            section = _NESTED[str(place[0])] if place[1:] else kind
            reason = f"there is no such setting; {advice(str(place[-1]), section)}"
        raise SetupError(": ".join([what, *map(str, place), reason])) from None


def _as_in_config(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return str(value) if isinstance(value, torch.device | os.PathLike) else value


def _pickle(model: Any) -> Pickled:
    label = getattr(model, "__name__", type(model).__name__)
    data = io.BytesIO()
    try:
        pickling.save(model, data)
    except Exception as error:
        raise SetupError(
            f"{label} cannot be sent to a worker: {error}. Pass its class or a factory instead, with args="
        ) from error
    return Pickled(label, data.getvalue())
