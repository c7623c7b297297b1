"""Sampling keys that each query takes from its own record. They travel to the stage as the row's context."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from stepline.ipc.settings import Generate

_LARGEST, _SMALLEST = 2**31, float(np.finfo(np.float32).tiny)


def context_types(generate: Generate) -> dict[str, str]:
    return {key: "int64" if key == "top_k" else "float32" for key in generate.columns}


def row_context(generate: Generate, names: Mapping[str, Any]) -> dict[str, np.ndarray]:
    types = context_types(generate)
    return {key: np.array(_value(key, name, names.get(name)), types[key]) for key, name in generate.columns.items()}


def _value(key: str, name: str, given: Any) -> float:
    """It is held to the rules of its key, and kept within float32's range. A CSV file gives numbers as text."""
    if given is None:
        raise ValueError(f"the record has no {name}, from which the stage takes its {key}")
    try:
        number = float(given)
        Generate.model_validate({key: int(number) if number.is_integer() else number})
        return number and min(max(number, _SMALLEST), _LARGEST)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input").strip()
    except (TypeError, ValueError, OverflowError):
        reason = "should be a number"
    raise ValueError(f"its {name} is {given!r:.50}, and {key} {reason}")
