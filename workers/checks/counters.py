"""Finding the counters, running sums and slow averages in a step's state, which 16 bits cannot hold.

In bfloat16, 256 + 1 is 256. That shows only after hundreds of steps, but its cause shows in one: such a state keeps
nearly all of its old value, and the same share whatever the input. The state of a gated cell does not.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.workers.checks.compare import skipped_if_it_raises
from stepline.workers.checks.recording import Marks, Recording
from stepline.workers.checks.tracing import in_float32
from stepline.workers.checks.trial import Trial, concatenate
from stepline.workers.errors import ModelError
from stepline.workers.models.kinds import Call, StepModel
from stepline.workers.values import dtype_name, tensors

# A narrow state is judged value by value, and a wide one as a whole. A larger one still is a cache.
_NARROW, _LARGEST = 16, 2**16
_MOST_GROUPS = 8
# Changes, relative to the state. They show in 16 bits, show clearly in float32, and are lost in 16 bits.
_ROUGH_NUDGE, _CLEAR_NUDGE, _FAINT_NUDGE = 2**-1, 2**-8, 2**-14
_SAME_SHARE = 2e-3
# An average that forgets this many roundings a step is off by no more than a few percent.
_SLOW_ROUNDINGS = 8
_COPIES = {"_to_copy", "copy", "clone", "cat", "stack", "repeat", "_unsafe_view"}
_LINEAR = {*_COPIES, "add", "sub", "rsub", "mul", "div", "neg"}
_PRODUCTS = {"mm", "addmm", "bmm"}
_PERIODIC = {"sin", "cos", "remainder", "fmod"}


class _Response(NamedTuple):
    """What a step does to one state tensor, each `[rows, values]`."""

    change: Tensor
    share: Tensor
    """Of a nudge to the old value, how much is in the new one."""


class Accumulators:
    """The state tensors of a 16-bit model that add up small changes."""

    def __init__(self, model: StepModel, trial: Trial) -> None:
        self._model = model
        self._values: dict[str, Tensor] = {}
        """Which of each tensor's values accumulate, as a mask."""
        self._idle: set[str] = set()
        """Single numbers that keep their value. They may count something that no trial had."""
        steps = _steps(trial)
        moving = {
            path: (leaf != trial.last.state[path]).reshape(trial.n, -1).any(0).cpu() | (leaf[0].numel() == 1)
            for path, leaf in (steps[-1].state if steps else {}).items()
            if leaf.is_floating_point() and 0 < leaf[0].numel() <= _LARGEST
        }
        self.counters: set[str] = set()
        """Those that grow by the same amount whatever the input."""
        if not moving:
            return
        with skipped_if_it_raises():
            # A step in float32 converts every weight, so a rough one in 16 bits first rules out most states.
            for path, response in self._responses(steps[-1], moving, _ROUGH_NUDGE).items():
                shares = response.share[:, moving[path]]
                may_accumulate = shares.amin(0).median() > 0.7 or ((shares - 1).abs() < 0.03).all(0).any()
                if len(moving[path]) > _NARROW and not may_accumulate:
                    del moving[path]
        with skipped_if_it_raises():
            both = concatenate([steps[-1], steps[-2:][0]])
            for path, response in (self._responses(both, moving, _CLEAR_NUDGE, widens=True) if moving else {}).items():
                self._judge(path, response, trial.n)

    @property
    def paths(self) -> set[str]:
        return self._values.keys() | self._idle

    def rounded(self, trial: Trial) -> list[str]:
        """Those that pass through 16 bits on their way from one step to the next."""
        call = _steps(trial)[-1] if self._values else None
        found = [path for path in sorted(self._values) if call and call.state[path].itemsize == 2]
        if call and not found:
            responses = self._responses(call, self._values, _FAINT_NUDGE)
            for path, values in self._values.items():
                if not ((responses[path].share[:, values] - 1).abs() < 0.5).any(0).all():
                    found.append(path)
        return found

    def _judge(self, path: str, response: _Response, n: int) -> None:
        assert self._model.dtype is not None
        (change, earlier_change), (share, earlier_share) = (part.split(n) for part in response)
        slowest = 1 - _SLOW_ROUNDINGS * torch.finfo(self._model.dtype).eps
        is_slow = (share[0] >= slowest) & (share[0] <= 1 + _SAME_SHARE)
        # A mean over all steps so far forgets less with every step.
        is_slowing = _is_same(earlier_share) & (share[0] > earlier_share[0] + 0.01) & (share[0] > 0.5) & (share[0] < 1)
        keeps, moves = _is_same(share) & (is_slow | is_slowing), (change != 0).any(0)
        values = keeps & moves
        counts = values & (change == change[0]).all(0) & ((earlier_change - change).abs() <= 1e-4 * change.abs()).all(0)
        self.counters |= {path} if counts.any() else set()
        if len(values) > _NARROW and values.float().mean() <= 0.5:
            values = counts
        if values.any():
            self._values[path] = values
        elif len(keeps) == 1 and keeps.all():
            self._idle.add(path)

    def _responses(
        self, call: Call, nudged: dict[str, Tensor], size: float, widens: bool = False
    ) -> dict[str, _Response]:
        """Take one step with the call's rows, and with a copy of them for each group of tensors, which are nudged."""
        model, n, generator = self._model, call.size, torch.Generator().manual_seed(0)
        groups = _groups(call, nudged)
        call = call.rows([*range(n)] * (1 + len(groups)))
        places = {path: slice(n * i, n * (i + 1)) for i, group in enumerate(groups, 1) for path in group}
        old = {}
        for path, values in nudged.items():
            leaf = call.state[path]
            leaf = leaf.float() if widens and leaf.itemsize == 2 else leaf
            old[path] = rows = leaf.reshape(call.size, -1).to("cpu", copy=True)
            # The nudges differ, so that a value that only moves to another place is not taken for one that stays.
            noise = torch.rand(n, len(values), generator=generator, device="cpu") + 0.5
            rows[places[path]] += values * noise * (size * rows[:n].abs().clamp(min=1)).clamp(max=0.5)
            call.state[path] = rows.view(leaf.shape).to(leaf.device, copy=True)
        attention, model.attention = model.attention, None  # In float32 it has other types.
        try:
            with model.scope(), in_float32() if widens else nullcontext():
                state = model.run(call).state
        finally:
            model.attention = attention
        responses = {}
        for path, place in places.items():
            before, after = old[path].double(), state[path].reshape(call.size, -1).cpu().double()
            responses[path] = _Response(
                after[:n] - before[:n], (after[place] - after[:n]) / (before[place] - before[:n])
            )
        return responses


def refuse_rounded_counters(model: StepModel, trial: Trial, accumulators: Accumulators) -> None:
    """A layer may take a counter in 16 bits, as it takes any value. But an output or an angle needs all its digits."""
    if not (steps := _steps(trial)):
        return
    call = steps[-1].copy()
    counters = {
        path: leaf
        for path, leaf in call.state.items()
        if path in accumulators.counters or (_is_integer(leaf) and (trial.last.state[path] > leaf).all())
    }
    if model.uses_kv and call.cursor:
        counters["kv.position"] = call.cursor.positions
    if not (counters := {path: leaf for path, leaf in counters.items() if leaf.numel() == call.size}):
        return
    with model.scope():
        recording = Recording(partial(model.run, call), call.size)
    # The values that are a counter itself, those that are linear in one, and those of them that have been rounded.
    copies = Marks({recording.value_of(leaf): path for path, leaf in counters.items()})
    multiples, rounded = Marks(copies), Marks()
    for operation in recording.operations:
        name, operands, is_view = operation.name, operation.operands, operation.op.is_view
        if name in _PERIODIC and (path := rounded.of(operands)):
            way_out = "Compute the angle in float32, as in t.float() * self.frequencies, from a buffer"
            raise _rounded(path, f"before its {name} is taken", way_out)
        if name in _PRODUCTS:  # Beside other features, a counter is one more input of a layer.
            operands = [value for value in operands if value.shape.numel() == call.size]
        elif not (name in _LINEAR or is_view):
            continue
        if not (path := multiples.of(operands)):
            continue
        is_copy = name in _COPIES or is_view or (name == "add" and len(operands) == 1)
        for result in operation.results:
            multiples.put(operation, result, path)
            if is_copy and copies.of(operands):
                copies.put(operation, result, path)
            if (result.dtype.is_floating_point and result.dtype.itemsize == 2) or rounded.of(operands):
                rounded.put(operation, result, path)
    for output in map(recording.value_of, tensors(recording.results.y)):
        if (path := copies.of([output])) and rounded.of([output]):
            raise _rounded(path, "in the output", "Return it as a part of its own, in a dict")


def _rounded(path: str, where: str, way_out: str) -> ModelError:
    return ModelError(
        f"the counter {path} is rounded to 16 bits {where}, which is wrong after a few hundred steps. "
        f"{way_out}. Or remove dtype"
    )


def stalls(path: str, dtype: torch.dtype) -> ModelError:
    return ModelError(
        f"{path} is a counter or a slow average, and under dtype: {dtype_name(dtype)} the step rounds it to 16 bits, "
        "in which it stalls. Update it in float32, without a cast such as type_as and without a product with a "
        "weight, and cast only the copy that goes into a layer. Or remove dtype"
    )


def _steps(trial: Trial) -> list[Call]:
    return [call for call in trial.calls if call.lengths is None]


def _groups(call: Call, paths: Iterable[str]) -> list[list[str]]:
    """The tensors to nudge at once. One's nudge may hide another's, so the first narrow ones each go alone."""
    groups = defaultdict[Any, list[str]](list)
    for path in paths:
        leaf = call.state[path]
        groups[path if leaf[0].numel() <= _NARROW and len(groups) < _MOST_GROUPS else leaf.shape].append(path)
    return [*groups.values()]


def _is_same(shares: Tensor) -> Tensor:
    return shares.amax(0) - shares.amin(0) < _SAME_SHARE


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)
