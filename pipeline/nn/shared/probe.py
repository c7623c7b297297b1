"""Testing that a model treats the rows of a batch apart, before callers are made to share one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepline.errors import SetupError
from stepline.nn.shared.kind import Kind
from stepline.nn.watch import is_plain
from stepline.workers.checks.tolerance import row_distances, tolerance

# A batch of another size runs other kernels, and cuDNN picks TF32 for some of them.
_LEAST_TOLERANCE = tolerance(torch.float16)
_WAY_OUT = "Shared puts different callers' rows in one batch, so call this model directly"


def may_merge(kind: Kind, tensors: Sequence[Tensor]) -> bool | None:
    """Whether calls like this may share a batch, or None if this one's values cannot tell.

    Raises `SetupError` if the model mixes rows.
    """
    rows = _distinct_rows(kind, tensors)
    if len(rows) < 2 or any(x.isnan().any() for x in rows[0]):
        return None
    # The model may reject a made-up row, or the caller's own: that call is about to raise by itself.
    tried = [(row, outputs) for row in rows if (outputs := _run(kind, [row])) is not None]
    if len(tried) < 2:
        return None if _run(kind, [tensors]) is None else False
    rows, alone = [row for row, _ in tried], [outputs for _, outputs in tried]
    again, copies, together = (_run(kind, batch) for batch in (rows[:1], rows[:1] * len(rows), rows))
    if not (again and copies and together) or not _same(again, alone[0], rounding := _rounding(kind, again)):
        return False  # It draws, remembers or takes no batches, so nothing can be shown.

    if any([y.shape[1:] for y in outputs] != [y.shape[1:] for y in together] for outputs in alone):
        raise SetupError(f"the shape of {_name(kind)}'s output rows depends on the batch. {_WAY_OUT}")
    one_by_one = [torch.cat(column) for column in zip(*alone, strict=True)]
    # At one batch size the kernels are the same, so even a faint influence of the neighbours shows.
    unmoved = _same([y[:1] for y in together], [y[:1] for y in copies], rounding)
    if not (unmoved and alike(kind, together, one_by_one)):
        raise SetupError(f"{_name(kind)} mixes rows: a row's output depends on the rest of its batch. {_WAY_OUT}")
    kind.sample = []
    return True


def alike(kind: Kind, found: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether other kernels, and nothing more, explain the difference between two results."""
    return _same(_decisive(found, expected), expected, max(_rounding(kind, expected), _LEAST_TOLERANCE))


def _distinct_rows(kind: Kind, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Rows made of the callers' own values, since an index or a length out of range would be fatal on a GPU."""
    first = [x[:1].clone() for x in tensors]
    reversed_row = [x.flip(list(range(1, x.ndim))) for x in first]
    rescaled = [_rescaled(x) for x in first]
    rows = [first]
    for row in ([x[-1:] for x in tensors], reversed_row, rescaled, [_rescaled(x) for x in rescaled], kind.sample):
        if row and not any(all(map(torch.equal, row, known)) for known in rows):
            rows.append(row)
    kind.sample = first
    return rows


def _rescaled(row: Tensor) -> Tensor:
    if row.is_floating_point() or row.is_complex():
        return row / 2 if row.any() else row + 0.5
    return row.max().expand_as(row) if row.numel() else row


def _run(kind: Kind, batch: Sequence[Sequence[Tensor]]) -> list[Tensor] | None:
    """The output's tensors. None if the model raises, and none at all if it returns what callers could not share."""
    inputs = [torch.cat(column) for column in zip(*batch, strict=True)]
    try:
        leaves = [leaf for leaf in tree_leaves(kind(inputs)) if leaf is not None]
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None
    if not all(map(is_plain, leaves)):
        return []
    for leaf in leaves:
        if leaf.shape[:1] != inputs[0].shape[:1]:
            raise SetupError(
                f"{_name(kind)} gave an output of shape {list(leaf.shape)} for a batch of {len(inputs[0])}. "
                "Shared needs a row of each output for each row of the input, along the first dimension"
            )
    return [leaf.clone() for leaf in leaves]


def _decisive(found: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    """`found`, less a few differing integers: rounding can flip an argmax near a tie, but hardly a quarter of them."""
    pairs = zip(found, expected, strict=True)
    return [a if a.is_floating_point() or (a != b).float().mean() >= 0.25 else b for a, b in pairs]


def _same(first: list[Tensor], second: list[Tensor], limit: float) -> bool:
    return [y.shape for y in first] == [y.shape for y in second] and bool(row_distances(first, second).max() <= limit)


def _rounding(kind: Kind, outputs: list[Tensor]) -> float:
    dtypes = [tensor.dtype for tensor in (*outputs, *kind.model.parameters())] + [kind.autocast or torch.float64]
    return max(tolerance(dtype) for dtype in dtypes if dtype.is_floating_point)


def _name(kind: Kind) -> str:
    return type(kind.model).__name__
