"""A job on a Ray cluster: one whole pipeline on each node or group of GPUs, and one journal."""

import os
from collections.abc import Callable

from stepline.cluster import local
from stepline.config import Config
from stepline.job import Backend
from stepline.runtime.model_files import ModelFiles


def ray_backend(config: Config, notify: Callable[[str], None], files: ModelFiles, address: str) -> Backend:
    # Ray's handler would abort the job 3 s after a SIGTERM, while it may still be saving.
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
    if address == local.ADDRESS:
        os.environ.update(local.variables())
    from stepline.cluster.backend import Cluster  # Only now: Ray reads its variables as it is imported.

    return Cluster(config, notify, files, address)
