"""The batch job: from an input file to an output file, resumable at any instant."""

from stepline.job.loop import Backend
from stepline.job.run import Job, Shard

__all__ = ["Backend", "Job", "Shard"]
