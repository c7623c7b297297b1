"""A model's nested state, as one flat dict whose keys read well in a message."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stepline.workers.errors import ModelError

State = dict[str, Tensor]


def flatten(nest: Any, path: str = "state") -> State:
    if isinstance(nest, Tensor):
        return {path: nest}
    if nest is None:
        return {}
    if not isinstance(nest, Mapping | list | tuple):
        raise ModelError(
            f"{path} is a Python {type(nest).__name__}, which all queries would share; "
            "keep state in tensors with one row per query, such as torch.zeros(n, dtype=torch.long)"
        )
    leaves: State = {}
    for key, child in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
        leaves.update(flatten(child, f"{path}[{key!r}]"))
    return leaves


def rebuild(like: Any, leaves: State, path: str = "state") -> Any:
    """A nest shaped as `like`, holding `leaves`."""
    if isinstance(like, Mapping):
        return {key: rebuild(child, leaves, f"{path}[{key!r}]") for key, child in like.items()}
    if isinstance(like, list | tuple):
        children = [rebuild(child, leaves, f"{path}[{i}]") for i, child in enumerate(like)]
        return getattr(like, "_make", type(like))(children)
    return None if like is None else leaves[path]
