"""With this folder on PYTHONPATH, every Python process gets the mock driver, and every worker a torch that uses it."""

import ctypes
import os
import sys

from mock_driver import RuntimeThread

_driver = RuntimeThread()


class _Library(ctypes.CDLL):
    def __new__(cls, name, *args, **options):
        return _driver if name == "libcuda.so.1" else super().__new__(cls)


ctypes.CDLL = _Library


def _patch_a_worker():
    # The fork server also forks for the MPS daemon, while it may still be importing torch.
    if hasattr(sys.modules.get("stepline.workers.worker"), "Worker"):
        import mock_torch

        mock_torch.install(_driver)


os.register_at_fork(after_in_child=_patch_a_worker)
