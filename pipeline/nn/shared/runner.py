"""Running one batch: join the calls' rows, run the model, and give each call rows of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from stepline.nn import gpu
from stepline.nn.shared.batcher import Call
from stepline.nn.shared.kind import Kind, refuse_training


def run_batch(lanes: Sequence[gpu.Streams], lane: int, calls: list[Call]) -> list[tuple[list[Any], Any]]:
    """Each call's result, as leaves and a nest. The inputs are ready before, and the results are ready after."""
    if torch.is_inference_mode_enabled():  # This caller's mode must not mark the others' results.
        with torch.inference_mode(False), torch.no_grad():
            return run_batch(lanes, lane, calls)
    if not lanes:
        return _run(calls[0].kind, lane, calls)
    with lanes[lane].on(0):
        try:
            return _run(calls[0].kind, lane, calls)
        finally:
            lanes[lane].wait()


def _run(kind: Kind, lane: int, calls: list[Call]) -> list[tuple[list[Any], Any]]:
    counts = [call.rows for call in calls]
    columns = list(zip(*[call.inputs for call in calls], strict=True))
    if (ladder := kind.ladder) and sum(counts) <= ladder.sizes[-1]:
        results = _deal(*ladder.run(lane, columns, sum(counts)), counts)
        if ladder.watch.holds():  # Checked while the GPU works. The watch keeps what a stale graph reads alive.
            return results
        kind.forget()
    refuse_training(kind.model)
    return _deal(*tree_flatten(kind([torch.cat(column) for column in columns])), counts)


def _deal(leaves: list[Tensor | None], nest: Any, counts: list[int]) -> list[tuple[list[Any], Any]]:
    # Views would be cheaper, but each would keep, and `torch.save` would write, the other callers' rows.
    total = sum(counts)
    shares = [
        [None] * len(counts) if leaf is None else gpu.fresh_copies(list(leaf[:total].split_with_sizes(counts)))
        for leaf in leaves
    ]
    return [(list(share), nest) for share in zip(*shares, strict=True)]
