"""Run a chain of step-by-step PyTorch models as a pipeline."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepline.api import Pipeline, Stage
    from stepline.errors import PipelineError, QueryError, SetupError
    from stepline.nn.branches import Branches
    from stepline.nn.feed import Feed
    from stepline.nn.shared import Shared
    from stepline.workers.models.kv import KV
    from stepline.workers.parts import Part, Parts

__all__ = [
    "KV",
    "Branches",
    "Feed",
    "Part",
    "Parts",
    "Pipeline",
    "PipelineError",
    "QueryError",
    "SetupError",
    "Shared",
    "Stage",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Pipeline": "api",
    "Stage": "api",
    "PipelineError": "errors",
    "QueryError": "errors",
    "SetupError": "errors",
    "Branches": "nn.branches",
    "Feed": "nn.feed",
    "KV": "workers.models.kv",
    "Shared": "nn.shared",
    "Part": "workers.parts",
    "Parts": "workers.parts",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stepline' has no attribute {name!r}")
    return getattr(import_module(f"stepline.{_HOMES[name]}"), name)
