"""Running one batch: join the calls' rows, run the model, and give each call rows of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from stepline.nn import gpu
from stepline.nn.results import Rebuild, flatten, fresh_copies
from stepline.nn.shared.call import Call
from stepline.nn.shared.kind import Kind, refuse_training
from stepline.nn.shared.ladder import cut

LATE = object()
"""In place of a result: the call's stream is still busy, and a slow producer must hold up nobody else."""


def run_batch(streams: gpu.Streams | None, calls: list[Call]) -> list[Any]:
    """Each call's finished result, or `LATE`."""
    return streams.run(partial(_run_those_on_time, streams, calls)) if streams else run_calls(calls)


def run_calls(calls: list[Call], streams: gpu.Streams | None = None) -> list[Any]:
    """Each call's result, queued on the current stream. With `streams`, it is for use on the call's own."""
    if torch.is_inference_mode_enabled():  # The ladder keeps what it makes here for other callers.
        with torch.inference_mode(False), torch.no_grad():
            return run_calls(calls, streams)
    columns = list(zip(*[call.inputs for call in calls], strict=True))
    shares, rebuild = _run_rows(calls[0].kind, columns, tuple([call.rows for call in calls]))
    if streams:
        for share in filter(None, shares):
            streams.hand_over(share, [call.stream for call in calls])
    return [rebuild(leaves) for leaves in zip(*[share or [None] * len(calls) for share in shares], strict=True)]


def _run_those_on_time(streams: gpu.Streams, calls: list[Call]) -> list[Any]:
    busy = streams.busy([call.stream for call in calls if not call.waited])
    on_time = [call for call in calls if call.waited or call.stream not in busy]
    results = dict(zip(on_time, run_calls(on_time, streams), strict=True)) if on_time else {}
    return [results.get(call, LATE) for call in calls]


def _run_rows(kind: Kind, columns: Sequence[Any], counts: tuple[int, ...]) -> tuple[list[Any], Rebuild]:
    """For each leaf of the result, a tensor for each call, or None."""
    if (ladder := kind.ladder) and sum(counts) <= ladder.most_rows:
        result = _copied(*ladder.run(columns, counts))
        if ladder.is_current():  # Asked afterwards, while the GPU works.
            return result
        kind.forget()
    refuse_training(kind.model)
    leaves, rebuild = flatten(kind([torch.cat(column) for column in columns]))
    return _copied(cut(leaves, counts), rebuild)


def _copied(pieces: list[Any], rebuild: Rebuild) -> tuple[list[Any], Rebuild]:
    # Views of one copy would be cheaper, but each would keep, and `torch.save` would write, the other callers' rows.
    return [piece and fresh_copies(piece) for piece in pieces], rebuild
