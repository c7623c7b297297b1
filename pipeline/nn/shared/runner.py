"""Running one batch: join the calls' rows, run the model, and give each call rows of its own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from stepline.nn import gpu
from stepline.nn.results import Rebuild, flatten, fresh_copies
from stepline.nn.shared.batcher import Call
from stepline.nn.shared.kind import Kind, refuse_training
from stepline.nn.shared.ladder import cut


def start_batch(streams: gpu.Streams | None, calls: list[Call]) -> list[Any]:
    """Each call's result, which its stream will wait for. The inputs must be ready."""
    kind, counts = calls[0].kind, tuple([call.rows for call in calls])
    columns = list(zip(*[call.inputs for call in calls], strict=True))
    if streams is None:
        shares, rebuild = run_rows(kind, columns, counts)
    else:
        callers = [call.stream for call in calls]
        shares, rebuild = streams.run(partial(run_rows, kind, columns, counts), set(callers))
        for share in filter(None, shares):
            streams.hand_over(share, callers)
    return [rebuild([share and share[index] for share in shares]) for index in range(len(calls))]


def run_rows(kind: Kind, columns: Sequence[Any], counts: tuple[int, ...]) -> tuple[list[Any], Rebuild]:
    """On the current stream. For each leaf of the result, a tensor for each call, or None."""
    if torch.is_inference_mode_enabled():  # This caller's mode must not mark the others' results.
        with torch.inference_mode(False), torch.no_grad():
            return run_rows(kind, columns, counts)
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
