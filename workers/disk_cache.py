"""Where timings and compiled kernels are kept between runs. Losing either costs only time."""

import os
import re
from pathlib import Path

FOLDER_VARIABLE = "STEPLINE_CACHE"
# Timings and pieces are named by a hash. `cuda` holds what the compiler uses in place of a toolkit.
_CONTENTS = r"kernels|(kernels/)?[0-9a-f]{32}\..*|cuda(/(include|lib64)(/.*)?)?|tmp\w+\.partial"


def cache_folder() -> Path:
    """Workers run in another folder than the user, so the supervisor hands them this absolute path."""
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(chosen).absolute()
    # For a user without a home, as in some containers, Path.home raises. This leaves "~", which must not be relative.
    home = Path("/", os.path.expanduser("~"))  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "stepline").absolute()


def cache_contents() -> re.Pattern[str]:
    """Matches the absolute paths of all that workers put in the cache. A model's files may share its folder."""
    spellings = "|".join(re.escape(resolve(cache_folder())) for resolve in (os.path.normpath, os.path.realpath))
    return re.compile(f"({spellings})/({_CONTENTS})$")
