"""The few CUDA driver calls that torch does not offer."""

import ctypes
from functools import cache
from typing import Any

_OUT_OF_MEMORY = 2
_ATTRIBUTE_MPS_ENABLED = 133


class DriverError(RuntimeError):
    pass


class MemoryHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        kind = MemoryError if status == _OUT_OF_MEMORY else DriverError
        raise kind(f"{name}: {(text.value or b'unknown error').decode()}")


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
        return False
