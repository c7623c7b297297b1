"""The few CUDA driver calls that torch does not offer."""

import ctypes
import os
from functools import cache
from typing import Any

from stepline.ipc import mps_control

_OUT_OF_MEMORY = 2
_ATTRIBUTE_MPS_ENABLED = 133
_MPS_ANSWER_SECONDS = 5


class DriverError(RuntimeError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The call's `CUresult`."""


class MemoryHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_installed() -> bool:
    """Whether the driver's library is there. Loading it does not start CUDA."""
    try:
        _library()
    except OSError:
        return False
    return True


def call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        message = f"{name}: {text.value.decode() if text.value else f'error {status}'}"
        raise MemoryError(message) if status == _OUT_OF_MEMORY else DriverError(message, status)


def fetch(kind: Any, name: str, *args: Any) -> Any:
    """Call a function that returns a `kind` through its first argument."""
    result = kind()
    call(name, ctypes.byref(result), *args)
    return result


def under_mps(device: int = 0) -> bool:
    """Whether this process reached an MPS server. CUDA runs on without one, and says nothing."""
    try:
        return bool(fetch(ctypes.c_int, "cuDeviceGetAttribute", _ATTRIBUTE_MPS_ENABLED, device).value)
    except DriverError:  # Drivers before CUDA 12.3 do not know the attribute.
        return mps_control.server_of(os.getpid(), {}, _MPS_ANSWER_SECONDS) is not None
