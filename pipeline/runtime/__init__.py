"""The one engine room behind the command line and the Python API. It needs no torch."""

from stepline.runtime.records import Finished, Progress, Query, Report, StageReport
from stepline.runtime.runtime import Runtime

__all__ = ["Finished", "Progress", "Query", "Report", "Runtime", "StageReport"]
