"""Checking that a model treats each row independently, before callers share a batch and while they do.

The comparisons are those that a stage's model must pass. Here they run on the callers' own values.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.errors import SetupError
from stepline.nn import gpu
from stepline.nn.shared.signature import Forward
from stepline.workers.checks.compare import Comparer, Results, skipped_if_it_raises
from stepline.workers.checks.mutation import Attributes
from stepline.workers.checks.tracing import Tracer, eagerly
from stepline.workers.checks.watch import CheckTimer, OutcomeWatch
from stepline.workers.errors import ModelError, RowsMixError, is_fatal
from stepline.workers.torch_internals import tree_leaves
from stepline.workers.values import is_plain


class Rows(NamedTuple):
    """The tensors of one batch."""

    tensors: Sequence[Tensor]

    @property
    def size(self) -> int:
        return len(self.tensors[0])

    def rows(self, index: Sequence[int]) -> "Rows":
        return Rows([x[list(index)] for x in self.tensors])


class SharedRowCheck(Comparer[Rows]):
    """The check of one signature. Its methods raise `SetupError` if the model mixes rows."""

    advice = "Shared puts different callers' rows in one batch, so call this model directly"

    def __init__(self, forward: Forward, tensors: Sequence[Tensor], max_batch: int) -> None:
        super().__init__(None, forward.device)
        if forward.device.type == "cuda" and "tf32" in gpu.backend_settings():
            self.least_precision = torch.float16  # TF32 keeps as many bits, and cuDNN uses it by default.
        self._forward, self._max_batch = forward, max_batch
        self._schedule, self._random = CheckTimer(), random.Random(0)
        self._first_row = Rows(tensors).rows([0]).tensors
        self._widest = 0
        self._watch: OutcomeWatch | None = None
        self.refusal: str | None = None
        """What a check found after calls had begun to merge. It is raised for every later call."""

    def results(self, batch: Rows) -> Results:
        leaves = [leaf for leaf in tree_leaves(self._forward(batch.tensors)) if leaf is not None]
        if not leaves or not all(map(is_plain, leaves)):
            raise TypeError("only plain tensors can be split among callers")
        return {f"output {i}" if len(leaves) > 1 else "the output": leaf.clone() for i, leaf in enumerate(leaves)}

    def inputs(self, batch: Rows) -> list[Tensor]:
        return list(batch.tensors)

    def may_merge(self, tensors: Sequence[Tensor]) -> bool | None:
        """Whether calls like this one may share a batch, or None if its values cannot tell."""
        self._dtype = self._forward.precision(tensors)
        attributes, rows = Attributes(self._forward.model), _distinct_rows(tensors, self._first_row)
        if len(rows) < 2 or any(x.isnan().any() for x in rows[0]):
            return None
        # The model may reject a made-up row, or the caller's own. Then that call is about to raise by itself.
        if len(rows := [row for row in rows if self._accepts(row)]) < 2:
            return False if self._accepts(tensors) else None
        batch = _joined(rows)
        try:
            if self.unrepeatable(batch):
                return False  # It draws random numbers or remembers earlier calls, so nothing can be shown.
            self.compare(batch, range(batch.size), range(batch.size))
            self._try_extremes_and_watch(batch, remembers=bool(attributes.changes()))
        except ModelError as error:
            raise SetupError(self._message(error)) from None
        except Exception as error:
            if is_fatal(error):
                raise
            return False  # It takes no batches, or returns something that callers cannot share.
        self._widest, self._known_rows = batch.size, batch.rows([0, 1])
        return True

    def sample(self, columns: Sequence[tuple[Tensor, ...]], n: int) -> None:
        """Call before each merged batch. One is checked if it is the widest so far, or if the schedule says so."""
        if n > self._widest:
            self._widest = min(1 << (n - 1).bit_length(), self._max_batch)
            with self._while_running():
                self.compare_at_width(Rows([torch.cat(column) for column in columns]), self._widest)
        if self._schedule.is_due(n):
            with self._schedule.timed():
                self._check_some_rows(Rows([torch.cat(column) for column in columns]))

    def run_watched(self, tensors: Sequence[Tensor]) -> Any:
        """Run a merged batch eagerly, and check it if some mask or number in it has a new outcome."""
        if self._watch is None:
            return self._forward(tensors)
        with self._watch(len(tensors[0]), ()):
            result = self._forward([x.clone() for x in tensors])
        if not self._watch.found_new():
            return result
        self._check_some_rows(Rows(tensors))
        return self._forward(tensors)  # The check may have overwritten a buffer in which the model answers.

    def _try_extremes_and_watch(self, batch: Rows, remembers: bool) -> None:
        given = batch.rows(range(batch.size))
        with eagerly(), Tracer(self.inputs(given)) as tracer:
            self._forward(given.tensors)
        self._watch = OutcomeWatch() if tracer.has_scalars else None
        # The model is the caller's own: it must not keep a record of extremes, nor lose its GPU to a made-up index.
        if not remembers:
            bounds = {} if tracer.has_scalars or self._device.type == "cuda" else tracer.bounds
            self.compare_among_extremes(batch.rows([-2, -1]), bounds)

    def _check_some_rows(self, batch: Rows) -> None:
        # Rows that are all alike hide a fault, so two from the first check join them, and are checked too.
        n = batch.size
        with self._while_running():
            self.compare(_joined([batch.tensors, self._known_rows.tensors]), [self._random.randrange(n), n, n + 1])

    @contextmanager
    def _while_running(self) -> Iterator[None]:
        try:
            with skipped_if_it_raises():
                yield
        except RowsMixError as error:
            self.refusal = f"{self._message(error)}. Earlier results may be wrong"
            raise SetupError(self.refusal) from None

    def _accepts(self, tensors: Sequence[Tensor]) -> bool:
        try:
            self._forward([x.clone() for x in tensors])
        except Exception as error:
            if is_fatal(error):
                raise
            return False
        return True

    def _message(self, error: ModelError) -> str:
        return f"{type(self._forward.model).__name__} cannot be shared, since {error}"


def _distinct_rows(tensors: Sequence[Tensor], earlier: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """Rows made of the callers' own values, since an index or a length out of range would be fatal on a GPU."""
    first = [x[:1] for x in tensors]
    reversed_row = [x.flip(list(range(1, x.ndim))) for x in first]
    rescaled = [_rescaled(x) for x in first]
    rows: list[Sequence[Tensor]] = []
    for row in (first, [x[-1:] for x in tensors], earlier, reversed_row, rescaled, [_rescaled(x) for x in rescaled]):
        if not any(all(map(torch.equal, row, known)) for known in rows):
            rows.append(row)
    return rows


def _rescaled(row: Tensor) -> Tensor:
    if row.is_floating_point() or row.is_complex():
        return row / 2 if row.any() else row + 0.5
    return row.max().expand_as(row) if row.numel() else row


def _joined(batches: Sequence[Sequence[Tensor]]) -> Rows:
    return Rows([torch.cat(column) for column in zip(*batches, strict=True)])
