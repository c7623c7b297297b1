"""Where timings and compiled kernels are kept between runs. Losing either costs only time."""

import os
from pathlib import Path

FOLDER_VARIABLE = "STEPLINE_CACHE"


def cache_folder() -> Path:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen)
    # For a user without a home, as in some containers, Path.home raises. This leaves "~", which must not be relative.
    home = Path("/", os.path.expanduser("~"))  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "stepline")
