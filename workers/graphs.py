"""Capturing a function as a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class CaptureError(Exception):
    """The function runs, but not in a graph: it reads a value on the host, say."""


def capture(work: Callable[[], T], stream: torch.cuda.Stream, pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
    """Record `work` on `stream`, and return the graph with the tensors that each replay overwrites.

    Nothing is executed. Run `work` once on `stream` beforehand, so that lazy set-up stays out of the graph.
    """
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(stream), _syncs_raise():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CaptureError(str(error).splitlines()[0]) from error
    return graph, result


@contextmanager
def _syncs_raise() -> Iterator[None]:
    # torch then raises before it calls CUDA. A real sync would void the capture and wedge the random generator.
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
