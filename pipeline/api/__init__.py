"""The Python API."""

from stepline.api.pipeline import Pipeline
from stepline.api.stage import Stage

__all__ = ["Pipeline", "Stage"]
