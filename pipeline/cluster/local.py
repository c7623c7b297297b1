"""`--ray local`: a private Ray, which listens on loopback only, sends no statistics, and needs this job's token."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from stepline.errors import SetupError

ADDRESS = "local"


def variables() -> dict[str, str]:
    """The environment variables to set before Ray is imported."""
    return {
        # Despite its name, this is what keeps Ray on 127.0.0.1, on any system.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


@contextmanager
def options() -> Iterator[dict[str, Any]]:
    """The options of `ray.init`, for a Ray that starts and ends within the block."""
    with (
        _without_api_server(),
        # Not under TMPDIR: Ray's sockets lie deep in this folder, and their paths end at 107 bytes.
        tempfile.TemporaryDirectory(prefix="stepline-", dir="/tmp", ignore_cleanup_errors=True) as folder,
    ):
        yield {"include_dashboard": False, "_temp_dir": folder}


def _without_api_server() -> AbstractContextManager[object]:
    """Keep Ray from starting its API server, or refuse a Ray in which that cannot be done.

    Even with the dashboard and the statistics off, that server queries three clouds' metadata addresses. Ray has no
    option to leave it out, so this replaces the private method that starts it.
    """
    try:
        node = resolve_name("ray._private.node:Node")
        can_patch = node.start_api_server.__name__ in node.start_head_processes.__code__.co_names
    except (ImportError, AttributeError):
        can_patch = False
    if not can_patch:
        raise SetupError(
            f"Ray {version('ray')} cannot be kept from querying cloud metadata addresses; "
            "install one that can with `pip install 'ray<2.62'`, or give --ray the address of a running cluster"
        )
    return patch.object(node, "start_api_server")
