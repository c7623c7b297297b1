"""The batch job: from an input file to an output file, resumable at any instant."""

from stepline.job.loop import Backend
from stepline.job.run import Job
from stepline.job.shard import Shard
from stepline.job.summary import Summary

__all__ = ["Backend", "Job", "Shard", "Summary"]
