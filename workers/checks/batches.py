"""Checking that a `per: batch` model gives each query what it gives that query alone.

A query is compared in two ways. In a batch of the same shape, whose padding or other queries hold other values, it
meets the same kernels, so even a small difference is proof. Alone it meets other kernels, and a difference counts only
if rounding cannot explain it.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.layout import Layout
from stepline.workers.checks.compare import EXACT, one_row, skipped_if_it_raises, worst
from stepline.workers.checks.history import History
from stepline.workers.checks.mutation import Attributes, changes_state
from stepline.workers.checks.recording import Recording
from stepline.workers.checks.rows import ModelComparer, unpadded
from stepline.workers.checks.structure import structure_of
from stepline.workers.checks.tolerance import coarsest, tolerance
from stepline.workers.checks.tracing import in_float32
from stepline.workers.checks.trial import sample
from stepline.workers.errors import ModelError, RowsMixError
from stepline.workers.models.batch import BATCH_RESULTS, BatchModel, is_real, mix
from stepline.workers.models.kinds import Call
from stepline.workers.values import State, Value, assemble, each, named, tensors

QUERIES = 3
_LENGTHS = "the output's length"
# Large enough to set off a limiter, and still finite in float16.
_NEIGHBOUR_SCALES = (3e4, -3e4, 1e-4)
# Far outside the samples, and still too small to undo a mask that subtracts 10,000 from a score.
_PADDING_SCALES = (64.0, -64.0)
_WIDEST = 64


class BatchCheck(ModelComparer):
    """The check of one model. It raises `RowsMixError`, and learns at start-up what the model can be given."""

    _model: BatchModel

    def __init__(self, model: BatchModel, takes: Layout, length: int, draws_globally: bool, history: History) -> None:
        """The model is known to accept inputs of `length` steps."""
        super().__init__(model, draws_globally, partial(batch_results, model), history)
        self._takes = takes
        self.shortest = self.longest = length
        """The lengths that the model has been seen to accept alone."""
        self.pads = model.settings.pad != "off"
        """Whether queries of different lengths may share a batch."""
        self.is_random = False
        self.widest_activation = 1.0
        """The values in its largest intermediate tensor, for each step of input."""

    def at_start(self, bounds: dict[int, tuple[int, int]], extremes: bool) -> None:
        """Try queries of one length, and then padded ones. With `extremes`, also beside extreme values."""
        with self._scope():
            self._find_lengths(least=1 if extremes else max(1, self.longest // 4))
            equal = self.sample([self.longest] * QUERIES)
            self._check_repeats(equal)
            self._results(equal.rows([0]))  # Its form may be wrong only for a single query, as after a squeeze().
            recordings = self._record(equal.rows(range(QUERIES - 1))), self._record(equal)
            self._measure(*recordings, steps=QUERIES * self.longest)
            if self._model.is_watched:
                self.structure = structure_of(*recordings)
                self.history.remember(self, equal.rows(range(QUERIES - 1)))
            # On a GPU, a bad index or probability is not an exception, but the end of every process that shares it.
            if extremes and self._model.device.stream is not None:
                extremes = not (self._log(equal).makes_indices or self._draws_globally)

            self._check(equal, [0, QUERIES - 1])
            for number, others in enumerate(self._extremes(equal, _NEIGHBOUR_SCALES, bounds) if extremes else ()):
                with skipped_if_it_raises():
                    self._check_neighbours(equal, number % QUERIES, others)
            try:
                if self.pads:
                    self._check_padding(bounds, extremes)
            except RowsMixError:
                if self._model.settings.pad != "auto":
                    raise
                self.pads, self._unexplained = False, 0

    def in_a_wide_batch(self, most: int) -> None:
        """Some models mix their queries only where there are many."""
        if (n := min(most, _WIDEST)) > QUERIES:
            with self._scope(), skipped_if_it_raises():
                self._check(self.sample([self.longest] * n), [n - 1, 1])

    def while_running(self, call: Call) -> None:
        """Check one query of a real batch, and its last, which has the most padding."""
        self.check_history(call)
        with self._scope(), skipped_if_it_raises():
            self._check(call, list(dict.fromkeys([self._random.randrange(call.size), call.size - 1])))

    def mixed_lengths(self) -> list[int]:
        """Longest first, as in every batch. Some are odd, where a stride reaches into the padding."""
        return [max(self.shortest, self.longest * sixteenths // 16) for sixteenths in (16, 15, 12, 9, 6, 5)]

    def sample(self, lengths: list[int]) -> Call:
        """A batch of made-up queries, padded with zeros."""
        device = self._model.device
        xs = sample(self._takes, len(lengths), lengths[0], device.torch_device)
        return Call(mix(is_real(device.upload(np.array(lengths)), lengths[0]), xs), {}, lengths=lengths)

    def _find_lengths(self, least: int) -> None:
        """A query that is too short to run alone, as for a convolution, must not get a result from its padding."""
        self.shortest = least
        if not self._shapes_at(least):
            self.shortest = bisect_left(range(self.longest), True, lo=least, key=lambda n: bool(self._shapes_at(n)))
        longer = min(2 * self.shortest, self._model.settings.max_input or 2 * self.shortest)
        if longer > self.longest and self._shapes_at(longer):
            self.longest = longer
        short, long = self._shapes_at(self.shortest), self._shapes_at(self.longest)
        if short and long and short != long:
            raise ModelError(f"the shape of its output follows the length of its input; {BATCH_RESULTS}")

    def _shapes_at(self, length: int) -> list[torch.Size] | None:
        """The shapes in one step of the output for one query of this length, or None if the model raises."""
        with skipped_if_it_raises():
            results = self._results(self.sample([length]))
            return [y.shape[2:] for y in results.values()]
        return None

    def _check_repeats(self, call: Call) -> None:
        """A model may fill a cache on first use, but the same call again must change nothing."""
        first, model = self._results(call.copy()), self._model
        attributes = Attributes(None if model.runs_as_written else model.module)
        name, distance = worst(first, self._results(call.copy()))
        if paths := attributes.changes():
            raise changes_state(paths[0])
        self.is_random = distance > tolerance(coarsest(self._model.dtype, first[name].dtype))
        if self.is_random and not self._draws_globally:
            raise RowsMixError(
                f"{name} differs between two calls with the same arguments, so the model keeps state, or draws random "
                "numbers outside torch. Make it a function of its arguments"
            )

    def _measure(self, fewer: Recording, more: Recording, steps: int) -> None:
        """Find `widest_activation`. The weights are the tensors whose shapes do not change with the batch."""
        of_fewer, of_more = (
            {value.shape for each in recording.operations for value in each.operands + each.results}
            for recording in (fewer, more)
        )
        self.widest_activation = max(map(math.prod, of_more - of_fewer)) / steps

    def _check_padding(self, bounds: dict[int, tuple[int, int]], extremes: bool) -> None:
        call = self.sample(self.mixed_lengths())
        rows, full = range(call.size), self.sample([self.longest] * call.size)
        together = self._run(call, rows, rows)
        for fill in (full.x, *(self._extremes(full, _PADDING_SCALES, bounds) if extremes else ())):
            other = call._replace(x=mix(self._is_real(call), call.x, fill))
            with skipped_if_it_raises():
                found = self._run(other, rows, rows)
                # A mask that multiplies is right, though it cannot hide an overflow that only this fill causes.
                is_finite = all(y.isfinite().all() for y in found.values())
                if (fill is full.x or is_finite) and (what := self._differs(call, other, rows, together, found)):
                    raise _reads_padding(what)
        self._check_alone(call, rows, together)

    def _check(self, call: Call, rows: list[int]) -> None:
        """Check the first of these rows among other neighbours, and all of them alone."""
        together = self._run(call, range(call.size), rows)
        if call.size > 1:
            one = unpadded(call, rows[0]).x
            steps = torch.arange(tensors(call.x)[0].shape[1]) % tensors(one)[0].shape[1]
            self._check_neighbours(call, rows[0], each(lambda x: x[:, steps], one), one_row(together, 0))
        self._check_alone(call, rows, together)

    def _check_row(self, call: Call, row: int) -> None:
        self._check(call, [row])

    def _fit(self, found: Tensor, like: Tensor) -> Tensor:
        """`found`, cut or padded to as many steps as `like` has. The lengths are compared too, so nothing is lost."""
        found = found.to(like.device)
        if found.dim() < 2:
            return found
        if found.shape[2:] != like.shape[2:]:
            raise _mixes("the shape of the output", "when a query runs alone")
        return torch.cat([found, torch.zeros_like(like)], 1)[:, : like.shape[1]]

    def _check_neighbours(self, call: Call, row: int, others: Value, here: State | None = None) -> None:
        """Give the other queries the steps of `others`. They keep their lengths, so that the kernels stay the same."""
        replaced = self._is_real(call)
        replaced[row] = False
        other, everyone = call._replace(x=mix(~replaced, call.x, others)), range(call.size)
        here = here or self._run(call, everyone, [row])
        if what := self._differs(call, other, [row], here, self._run(other, everyone, [row])):
            raise _mixes(what, "when only the others do")

    def _check_alone(self, call: Call, rows: Sequence[int], together: State) -> None:
        for number, row in enumerate(() if self.is_random else rows):
            alone, expected = unpadded(call, row), None
            with skipped_if_it_raises():
                expected = self._run(alone, [0], [0])
            if expected is None:
                continue
            found = {name: self._fit(y, expected[name]) for name, y in one_row(together, number).items()}
            if what := self.differs_beyond_rounding(alone, found, expected):
                is_padded = not self._is_real(call).all()
                self._count(_reads_padding(what) if is_padded else _mixes(what, "when a query runs alone"))

    def _differs(self, call: Call, other: Call, rows: Sequence[int], first: State, second: State) -> str | None:
        """The name of a result that is proven to differ between two batches of one shape.

        Values that cancel out exactly can still move the rounding, as in an FFT or a softmax that is masked afterwards.
        In 16 bits that looks like a small leak, so the two are told apart in float32.
        """
        name, distance = worst(first, second, floor=1e-300)
        if distance <= EXACT or not self._rounds_alike(call, other, rows):
            return None
        with skipped_if_it_raises():
            with in_float32():
                wide, other_wide = (self._run(batch, range(call.size), rows) for batch in (call, other))
            return name if worst(wide, other_wide, floor=1e-300)[1] > tolerance(coarsest(torch.float32)) else None
        return name if distance > tolerance(coarsest(self._model.dtype, first[name].dtype)) else None

    def _extremes(self, call: Call, scales: Sequence[float], bounds: dict[int, tuple[int, int]]) -> Iterator[Value]:
        """The call's input with its floats scaled, and with token ids from all over their tables."""
        for number, scale in enumerate(scales):
            parts = [x * scale if x.is_floating_point() else x for x in tensors(call.x)]
            for i, (_, size) in bounds.items():
                parts[i] = torch.full_like(parts[i], (size - 1) >> number)
            yield assemble(self._takes, parts)

    def _is_real(self, call: Call) -> Tensor:
        return is_real(self._model.device.upload(np.array(call.lengths)), tensors(call.x)[0].shape[1])


def batch_results(model: BatchModel, call: Call) -> State:
    """What a call gives, with zeros for padding, under names that suit a message."""
    result = model.forward(call.x, model.device.upload(np.array(call.lengths)) if model.takes_batches else None)
    if result.lengths is None:
        ys, found = each(torch.clone, result.ys), {}
    else:
        ys, found = mix(is_real(result.lengths, result.shape[1]), result.ys), {_LENGTHS: result.lengths}
    return found | {"the output" if name is None else f"the output {name!r}": y for name, y in named(ys).items()}


def _reads_padding(what: str) -> RowsMixError:
    return RowsMixError(
        f"padding changes {what}. Use lengths to mask it out before every convolution, attention, backward RNN and "
        "reduction over time, and do not count on its being zeros. "
        "Or set pad: off, to batch only queries of equal length"
    )


def _mixes(what: str, when: str) -> RowsMixError:
    return RowsMixError(
        f"the queries of a batch affect each other: {what} changes {when}. Look for a reduction, softmax or reshape "
        "over dimension 0, or an RNN that reads the batch as time. "
        "Or give the model one query at a time, with per: query"
    )
