"""What moves requests through a pipeline, behind every command and the Python API. It needs no torch."""

from stepline.runtime.request import Chunk, Request
from stepline.runtime.runtime import Runtime
from stepline.runtime.stats import Report, StageReport

__all__ = ["Chunk", "Report", "Request", "Runtime", "StageReport"]
