"""The batch job: from input files to an output file, resumable at any instant, or through pipes."""

from stepline.job.loop import Backend, Shard
from stepline.job.piped import PipedJob, uses_a_pipe
from stepline.job.run import Job

__all__ = ["Backend", "Job", "PipedJob", "Shard", "uses_a_pipe"]
