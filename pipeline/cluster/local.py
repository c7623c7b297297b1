"""`--ray local`: a Ray that stays on loopback, reports to nobody, and obeys only the job that started it."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

ADDRESS = "local"


def variables() -> dict[str, str]:
    return {
        # Despite its name, this is what keeps Ray on 127.0.0.1, on any system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def options() -> Iterator[dict[str, Any]]:
    """For a Ray that starts and ends within the block."""
    with (
        # Even with the dashboard and the statistics off, this server would ask three clouds' metadata services.
        patch("ray._private.node.Node.start_api_server"),
        # Not under TMPDIR: Ray's sockets lie deep in this folder, and their paths end at 107 bytes.
        tempfile.TemporaryDirectory(prefix="stepline-", dir="/tmp", ignore_cleanup_errors=True) as folder,
    ):
        yield {"include_dashboard": False, "_temp_dir": folder}
