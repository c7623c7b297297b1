"""Saying what went wrong in a user's model."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OWN_FOLDER = str(Path(__file__).parent)
USE_KV = "A transformer's step can take a parameter kv, which has a position and a growing cache for each row"
KEEP_IN_STATE = "Keep it in the state that step returns, or make it a tensor of one row and list it under state:"


class ModelError(Exception):
    """The model is refused. The message gives the cause and the fix; `__cause__` keeps the user's traceback."""

    key = ""
    """The stage's setting that is at fault, if one is."""


class RowsMixError(ModelError):
    """The model's rows affect each other, so no result that it has given can be trusted."""


def kv_advice(applies: bool) -> str:
    """A further sentence for a refusal, where its cause looks like a transformer's own cache or position."""
    return f". {USE_KV}" if applies else ""


def summary(error: BaseException) -> str:
    """One line, for a query's error record."""
    return str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}".strip()


def explain(error: BaseException) -> str:
    """The message, followed by the frames of the user's code that led to it."""
    cause = error.__cause__ if isinstance(error, ModelError) else error
    if cause is None:
        return str(error)
    report = traceback.TracebackException.from_exception(cause)
    theirs = [frame for frame in report.stack if not frame.filename.startswith((_OWN_FOLDER, "<frozen"))]
    if cause is not error:
        report.stack[:] = [frame for frame in theirs if not frame.filename.endswith("/contextlib.py")]
    return f"{summary(error)}\n\n{''.join(report.format()).rstrip()}"


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch, cuBLAS and the driver each say it in their own way."""
    if error is None:
        return False
    signs = ("CUDA out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or any(sign in str(error) for sign in signs) or is_out_of_memory(error.__cause__)


def is_device_fault(error: BaseException) -> bool:
    """Whether the CUDA context is lost. Only a new process gets another."""
    return not is_out_of_memory(error) and (type(error).__name__ == "AcceleratorError" or "CUDA error" in str(error))


def is_fatal(error: BaseException) -> bool:
    """Whether memory or the device has failed, so that trying the model in another way would not help."""
    return is_out_of_memory(error) or is_device_fault(error)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn an exception from the user's code into a refusal that starts with `what`."""
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{what}: {summary(error)}") from error


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Put a refusal down to one of the stage's settings, so that its message gets that line of the config."""
    try:
        yield
    except ModelError as error:
        error.key = error.key or key
        raise
