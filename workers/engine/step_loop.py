"""A batch's work on the device: gather state and input, take the steps, and scatter the state.

It takes tensors, gives tensors and reads no value on the host, so that a CUDA graph can hold it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.workers.checks.probe import ProbedSteps
from stepline.workers.checks.trial import sample_context
from stepline.workers.compile.fold import foldable_rows, take_folded
from stepline.workers.engine.input_buffer import WindowBuffer
from stepline.workers.engine.scheduler import Status
from stepline.workers.models.kinds import Call, Draws, GenerateModel, StepModel, StepResult
from stepline.workers.models.rng import stage_keys
from stepline.workers.state.dense import StateStore
from stepline.workers.values import State, Value, assemble, each, flatten, pack, tensors, unflatten, unpack

# A batch's plan is int64[INPUTS + steps, n], a column for each request. Its lines hold:
SOURCE = 0  # the row of the state store to read
TARGET = 1  # and the row to write
COUNT = 2  # the steps of input that the request has
KEY = 3  # the seed of its random draws
POSITION = 4  # the steps that it has taken before
LAST_STEP = 5  # the step of this batch at which it reaches max_steps
INPUTS = 6  # from here on, each step's row of the input buffer

# Folding saves launches and reading weights, which a wider batch does not wait on.
_WIDEST_FOLDED = 64

Step = Callable[[Call], StepResult]


class LoopOutput(NamedTuple):
    block: Tensor | None
    """`uint8[n * columns, row_bytes]`, request by request."""
    report: Tensor | None
    """`uint8[n, columns + 1]`: which outputs are real, then the row's `Status`. None where the host can tell."""


def clamp_tokens(xs: Value, bounds: dict[int, tuple[int, int]]) -> tuple[list[Tensor], Tensor]:
    """The tensors of `[a, b, ...]` with their token ids forced into range, and `bool[a, b]` where one was not."""
    parts = tensors(xs)
    bad = parts[0].new_zeros(parts[0].shape[:2], dtype=torch.bool)
    for i, (low, high) in bounds.items():
        clamped = parts[i].clamp(low, high - 1)
        bad |= (clamped != parts[i])[..., None].flatten(2).any(2)
        parts[i] = clamped
    return parts, bad


class StepLoop:
    """Runs a step model on rows of its state store.

    Under `keep: last`, a row also holds its newest output, packed, as `last` and `has_last`.
    """

    def __init__(self, model: StepModel, probed: ProbedSteps, stage: int, checks_tokens: bool) -> None:
        self._model, self._spec, self._stage = model, probed.spec, stage
        self._trial, self._idle = probed.trial, probed.idle
        self._counters = {
            path for path, leaf in self._idle.state.items() if not leaf.is_floating_point() or leaf.numel() == 1
        }
        self._bounds = probed.spec.bounds if checks_tokens else {}
        self._copies_outputs = bool(probed.trial.changed) or model.device.stream is None
        self._foldable = foldable_rows(model, probed.trial) if model.fuser and model.device.stream is not None else 0
        self._keeps_last = model.settings.keep == "last"

    def make_store(self, rows: int, max_requests: int) -> StateStore:
        with self._model.scope():
            fresh = self._model.initial_state(1, sample_context(self._model, 1))
        idle = self._idle.state | self._extras(1, Status.DONE)
        self._store = StateStore(fresh | self._extras(1, Status.RUNNING), idle, rows, max_requests)
        return self._store

    def start(self, rows: Tensor, context: dict[str, Tensor]) -> None:
        """Give these rows a fresh state of their own."""
        with self._model.scope():
            state = self._model.initial_state(len(rows), context)
        self._store.scatter(rows, state | self._extras(len(rows), Status.RUNNING))

    def run(self, plan: Tensor, inputs: WindowBuffer | None, masked: bool, step: Step, fused: bool) -> LoopOutput:
        """Take the plan's steps. Only with `masked` is the state right in rows that stop short of them."""
        steps, n = len(plan) - INPUTS, plan.shape[1]
        state = self._store.gather(plan[SOURCE])
        xs, bad = None, None
        if inputs is not None:
            xs, bad = self._checked(unpack(inputs.gather(plan[INPUTS:].flatten()), self._spec.takes, (steps, n)))

        with self._model.scope(fused):
            outputs = self._take_steps(plan, xs, state, masked, step)

        status = state.get("status")
        if bad is not None:
            status = bad.new_zeros(n, dtype=torch.uint8) if status is None else status
            status = status.masked_fill(bad.any(0), Status.BAD_TOKEN)
        block, real = self._pack(outputs, n)
        if real is None and (self._keeps_last or status is not None):
            real = _has_input(plan).T
        if self._keeps_last and real is not None:
            _remember_last(state, block, real)
        self._store.scatter(plan[TARGET], state)
        if self._keeps_last:
            return LoopOutput(None, None if status is None else status[:, None])
        return LoopOutput(block, None if real is None else _report(real, status))

    def finish(self, rows: Tensor) -> LoopOutput:
        """The outputs that are due once the input has ended."""
        state = self._store.gather(rows)
        if self._model.has_flush:
            with self._model.scope():
                block, real = self._pack([self._model.flush(state)], len(rows))
            assert real is not None
            if not self._keeps_last:
                return LoopOutput(block, _report(real, None))
            _remember_last(state, block, real)
        return LoopOutput(state["last"].contiguous(), _report(state["has_last"][:, None], None))

    def folds(self, n: int, masked: bool) -> bool:
        """Whether a batch of `n` rows takes many steps in one call. A stage without graphs has lost its fuser."""
        return self._model.fuser is not None and not masked and n <= min(_WIDEST_FOLDED, self._foldable // 2)

    def _take_steps(self, plan: Tensor, xs: Any, state: State, masked: bool, step: Step) -> list[StepResult]:
        """Each step's output. `state` is updated."""
        steps, n, outputs = len(plan) - INPUTS, plan.shape[1], []
        if steps > 1 and self.folds(n, masked):
            return self._take_folded(xs, state, steps, span=self._foldable // n)
        has_input = _has_input(plan) if masked or self._spec.has_emit or self._counters else None
        for t, draws in enumerate(self._draws(plan, steps)):
            given = state if has_input is None else self._parked(state, has_input[t], whole=masked)
            y, new, emit = step(Call(each(lambda x, t=t: x[t], xs), self._own(given), draws))
            if has_input is not None:
                emit = None if emit is None else _where(has_input[t], emit, emit.new_zeros(()))
                new = {path: _where(has_input[t], leaf, state[path]) for path, leaf in new.items()} if masked else new
            state.update(new)
            outputs.append(self._output(y, emit))
        return outputs

    def _take_folded(self, xs: Any, state: State, steps: int, span: int) -> list[StepResult]:
        outputs = []
        for start in range(0, steps, span):
            some = each(lambda x, start=start: x[start : start + span], xs)
            ys, new = take_folded(self._model, self._trial, some, state, fused=True)
            state.update(new)
            outputs += [StepResult(each(lambda y, t=t: y[t], ys), {}) for t in range(min(span, steps - start))]
        return outputs

    def _checked(self, xs: Value) -> tuple[Value, Tensor | None]:
        """The input as the model takes it, and where it had a token id out of range."""
        bad = None
        if self._bounds:
            parts, bad = clamp_tokens(xs, self._bounds)
            xs = assemble(self._spec.takes, parts)
        return self._model.precision.convert_input(xs), bad

    def _own(self, state: State) -> State:
        return {path: state[path] for path in self._idle.state}

    def _parked(self, state: State, busy: Tensor, whole: bool) -> State:
        """A row with no work keeps stepping, and a counter left to run on would index past its table."""
        return {
            path: _where(busy, state[path], idle) if whole or path in self._counters else state[path]
            for path, idle in self._idle.state.items()
        }

    def _output(self, y: Value, emit: Tensor | None) -> StepResult:
        """The next step may overwrite `y`, if the model changes its arguments or answers in a buffer of its own."""
        return StepResult(each(torch.clone, y) if self._copies_outputs else y, {}, emit)

    def _draws(self, plan: Tensor, steps: int) -> list[Any]:
        if not self._model.uses_rng:
            return [None] * steps
        keys = stage_keys(plan[KEY], self._stage)
        return [Draws(keys, row) for row in plan[POSITION] + torch.arange(steps, device=plan.device)[:, None]]

    def _pack(self, outputs: list[StepResult], n: int) -> tuple[Tensor, Tensor | None]:
        ys = each(lambda *steps: torch.stack(steps, 1), *(output.y for output in outputs))  # [n, steps, (burst,) ...]
        if outputs[0].emit is None:
            return pack(ys, self._spec.gives, (n, len(outputs))), None
        emit = torch.stack([output.emit for output in outputs if output.emit is not None], 1)
        return pack(ys, self._spec.gives, tuple(emit.shape)), emit.view(n, -1)

    def _extras(self, n: int, status: Status) -> State:
        """What the loop keeps in a row, beside the model's state."""
        if not self._keeps_last:
            return {}
        last = torch.zeros(n, self._spec.gives.row_bytes, dtype=torch.uint8, device=self._model.device.torch_device)
        return {"last": last, "has_last": last.new_zeros(n, dtype=torch.bool)}


class GenerateLoop(StepLoop):
    """Runs a generating model. A row also holds its next output, as `y`, and its `status`."""

    _model: GenerateModel

    def prefill(self, plan: Tensor, context: dict[str, Tensor], xs: Value, lengths: list[int], step: Step) -> None:
        model, n = self._model, len(lengths)
        extras, (xs, bad) = self._extras(n, Status.RUNNING), self._checked(xs)
        if bad is not None:
            extras["status"] = bad.any(1).byte() * Status.BAD_TOKEN
        with model.scope():
            y, state, _ = step(Call(xs, model.initial_state(n, context), self._draws(plan, 1)[0], lengths))
        self._store.scatter(plan[TARGET], extras | state | flatten(y, "y"))

    def _take_steps(self, plan: Tensor, xs: Any, state: State, masked: bool, step: Step) -> list[StepResult]:
        """Each step hands on the output of the step before, and feeds it back unless the row has a prompt to read."""
        model, steps, outputs = self._model, len(plan) - INPUTS, []
        past_prompt = ~_has_input(plan)
        at_limit = torch.arange(steps, device=plan.device)[:, None] >= plan[LAST_STEP]
        limit_status = at_limit.byte() * Status.TRUNCATED
        y, status = unflatten(self._trial.last.y, state, "y"), state["status"]
        running = status == Status.RUNNING
        for t, draws in enumerate(self._draws(plan, steps)):
            fed = model.feedback(y)
            emit = active = running & past_prompt[t]
            for token in model.stop_tokens:
                emit = emit & (fed.flatten() != token)
            goes_on = emit & ~model.done(y, state).flatten() if model.has_done else emit
            status = torch.where(active, torch.where(goes_on, limit_status[t], Status.DONE), status)
            running = status == Status.RUNNING
            outputs.append(self._output(y, emit))

            fed = model.precision.convert_input(fed)
            x = each(lambda own, idle, running=running: _where(running, own, idle), fed, self._idle.x)
            if xs is not None:
                x = each(lambda own, prompt, t=t: _where(past_prompt[t], own, prompt[t]), x, xs)
            y, new, _ = step(Call(x, self._parked(state, running, whole=False), draws))
            state.update(new)
        state.update(flatten(y, "y"), status=status)
        return outputs

    def _extras(self, n: int, status: Status) -> State:
        extras = flatten(each(lambda y: y[:1].expand(n, *y.shape[1:]), self._trial.last.y), "y")
        extras["status"] = torch.full((n,), status, dtype=torch.uint8, device=self._model.device.torch_device)
        return extras | super()._extras(n, status)


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Rows are selected, never multiplied by a mask: that would keep a NaN."""
    return torch.where(mask.view(*mask.shape, *[1] * (max(chosen.dim(), other.dim()) - mask.dim())), chosen, other)


def _has_input(plan: Tensor) -> Tensor:
    return torch.arange(len(plan) - INPUTS, device=plan.device)[:, None] < plan[COUNT]  # [steps, n]


def _remember_last(state: State, block: Tensor, real: Tensor) -> None:
    n, columns = real.shape
    found = real.any(1)
    newest = (real * torch.arange(columns, device=real.device)).amax(1)
    rows = block.view(n, columns, -1)[torch.arange(n, device=real.device), newest]
    state.update(last=_where(found, rows, state["last"]), has_last=state["has_last"] | found)


def _report(real: Tensor, status: Tensor | None) -> Tensor:
    last = real.new_zeros(len(real), dtype=torch.uint8) if status is None else status
    return torch.cat([real.byte(), last[:, None]], 1)
