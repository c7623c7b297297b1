"""Taking many steps in one call of a model that has no feedback.

If a step's state only passes through its cells, all else in it treats steps as it treats rows. So the model is called
once, with the steps laid end to end as one tall batch, and only the cells go through them in order. An embedding or a
head then runs once for all steps, and each cell's weights stay in the cache from one step to the next.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.trial import Trial
from stepline.workers.compile.fuse import Fuser
from stepline.workers.compile.kernels.calls import CellState, Recurrence, as_recurrence, run_cell
from stepline.workers.compile.kernels.layer import Kind, Weights
from stepline.workers.models.kinds import Call, GenerateModel, StepModel
from stepline.workers.torch_internals import has_inductor_compiled, tensors_in, version, view_base
from stepline.workers.values import State, Value, each, tensors

# The tall batch has at most this many rows, and its largest tensor this many bytes.
_ROWS, _BYTES = 2048, 2**25

_MOVES = {
    *("__getitem__", "chunk", "select", "split", "unbind", "cat", "stack", "clone", "contiguous", "detach"),
    *("movedim", "permute", "transpose", "flatten", "unflatten", "reshape", "view", "squeeze", "unsqueeze"),
}
_LOOKS = {"__get__", "__len__", "dim", "size", "is_contiguous", "is_floating_point"}


def take_folded(model: StepModel, trial: Trial, xs: Value, state: State, fused: bool = False) -> tuple[Value, State]:
    """From inputs `[steps, n, ...]` to outputs `[steps, n, ...]`, and the state after the last step."""
    steps, n = tensors(xs)[0].shape[:2]
    # Only the first rows are read. In the layout that the step returns, its `contiguous()` has nothing to copy.
    tall = {}
    for path, like in trial.last.state.items():
        size = steps * n, *like.shape[1:]
        tall[path] = torch.empty_permuted(size, like.dim_order(), dtype=like.dtype, device=like.device)
        tall[path][:n] = state[path]
    with _Folded(n, model.fuser if fused else None):
        y, new, _ = model.run(Call(each(lambda x: x.flatten(0, 1), xs), tall))
    return each(lambda y: y.unflatten(0, (steps, n)), y), {path: leaf[-n:] for path, leaf in new.items()}


def foldable_rows(model: StepModel, trial: Trial) -> int:
    """The most rows, over all steps, to give `take_folded`. 0 unless it is sure to give what single steps give.

    What the model does must not depend on its tensors' values, as in any step that a CUDA graph can hold.
    """
    if isinstance(model, GenerateModel) or model.uses_rng or trial.changed or trial.last.emit is not None:
        return 0
    if has_inductor_compiled():  # A compiled step hides its cells, and would be compiled anew.
        return 0
    xs = each(lambda *steps: torch.stack(steps), *(call.x for call in trial.calls))
    # Whatever the model raises here, single steps are known to work. It may have a limit on its batch, say.
    with model.scope(), suppress(Exception):
        if row_bytes := _check(model, trial, xs):
            rows = min(_ROWS, _BYTES // row_bytes)
            first = [0] * (rows // 2)
            state = {path: leaf[first] for path, leaf in trial.fresh.items()}
            take_folded(model, trial, each(lambda x: x[:2, first], xs), state)
            return rows
    return 0


def _check(model: StepModel, trial: Trial, xs: Value) -> int:
    """A row's bytes in the step's largest tensor, or 0 if the step cannot be folded."""
    call = trial.calls[0].copy()
    with _Flow(call.state.values()) as flow:
        y, state, _ = model.run(call)
    if not flow.only_feeds_cells(tensors(y), state.values()):
        return 0
    # So any values are safe in the state. In a fresh one all parts look alike, which would hide a mix-up between them.
    first = state = {path: torch.rand_like(leaf) for path, leaf in trial.fresh.items()}
    ys, before = [], None
    for t in range(len(tensors(xs)[0])):
        x = each(lambda x, t=t: x[t], xs)
        with _Flow(state.values()) as flow:
            y, state, _ = model.run(Call(x, state))
        if before and not flow.continues(before):
            return 0
        ys.append(y)
        before = flow
    # This also shows a use of the state that no mode sees, as in TorchScript.
    folded, last = take_folded(model, trial, xs, first)
    wanted = each(lambda *steps: torch.stack(steps, 1), *ys)
    got = each(lambda y: y.transpose(0, 1), folded)
    distances = row_distances([*tensors(wanted), *state.values()], [*tensors(got), *map(last.__getitem__, state)])
    return 1 + flow.largest // len(distances) if distances.max() <= tolerance(coarsest(model.dtype)) else 0


class _Folded(TorchFunctionMode):
    """Each cell takes the first `n` rows of its state, and its input `n` rows at a time."""

    def __init__(self, n: int, fuser: Fuser | None) -> None:
        super().__init__()
        self._n, self._fuser = n, fuser

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = as_recurrence(func, args, kwargs)
        if call is None:
            return func(*args, **(kwargs or {}))
        return call.through_layers(self._run_steps)

    def _run_steps(self, kind: Kind, xs: Tensor, tall: CellState, weights: Weights) -> CellState:
        states = [tuple(part[: self._n] for part in tall)]
        if self._fuser and (fused := self._fuser.run_steps(kind, xs, states[0], weights)):
            return fused
        for x in xs.split(self._n):
            states.append(run_cell(kind, x, states[-1], weights))
        return tuple(map(torch.cat, zip(*states[1:], strict=True)))


class _Flow(TorchFunctionMode):
    """Follows the old state to the cells and the new one from them, through operations that only move values."""

    def __init__(self, state: Iterable[Tensor]) -> None:
        super().__init__()
        self.largest = 0
        self._old, self._new = _Tensors(state), _Tensors(())
        self._read: list[Tensor] = []
        self._written: list[Tensor] = []
        self._leaks = False

    def only_feeds_cells(self, outputs: Iterable[Tensor], state: Iterable[Tensor]) -> bool:
        return not self._leaks and not self._old.has_any(outputs) and self._new.has_all(state)

    def continues(self, before: "_Flow") -> bool:
        """Whether each cell has read exactly what it wrote in the step before."""
        return len(self._read) == len(before._written) and all(map(torch.equal, self._read, before._written))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call := as_recurrence(func, args, kwargs):
            result = self._recur(call, tensors_in(args[1]), tensors_in((args[0], args[2:])))
        else:
            result = func(*args, **(kwargs or {}))
            self._follow(getattr(func, "__name__", ""), tensors_in((args, kwargs)), tensors_in(result))
        self.largest = max([self.largest, *(made.nbytes for made in tensors_in(result) if view_base(made) is None)])
        return result

    def _recur(self, call: Recurrence, state: list[Tensor], others: list[Tensor]) -> Any:
        self._leaks |= not self._old.has_all(state) or self._old.has_any(others)
        self._new.add(tensors_in(result := call.through_layers(self._run_cell)))
        return result

    def _run_cell(self, kind: Kind, x: Tensor, state: CellState, weights: Weights) -> CellState:
        new = run_cell(kind, x, state, weights)
        self._read += state
        self._written += map(torch.clone, new)
        return new

    def _follow(self, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        for marked in (self._old, self._new):
            if name in _MOVES and given and marked.has_all(given):
                marked.add(made)
                return
        self._leaks |= self._old.has_any(given) and (bool(made) or name not in _LOOKS)


class _Tensors:
    """A set of tensors by identity. One that has been changed in place since no longer counts for `has_all`."""

    def __init__(self, members: Iterable[Tensor]) -> None:
        self._members: dict[int, tuple[Tensor, int]] = {}
        self.add(members)

    def add(self, members: Iterable[Tensor]) -> None:
        self._members |= {id(tensor): (tensor, version(tensor)) for tensor in members}

    def has_any(self, others: Iterable[Tensor]) -> bool:
        return any(id(tensor) in self._members for tensor in others)

    def has_all(self, others: Iterable[Tensor]) -> bool:
        return all(id(tensor) in self._members and self._members[id(tensor)][1] == version(tensor) for tensor in others)
