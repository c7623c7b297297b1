"""A batch's work on the device: gather state and input, take the steps, and scatter the state.

It takes tensors, gives tensors and reads no value on the host, so that a CUDA graph can hold it.
"""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.ipc.control import EngineConfig
from stepline.workers.checks.probe import ProbedSteps
from stepline.workers.checks.trial import sample_context
from stepline.workers.compile.step import TracedStep
from stepline.workers.engine.input_buffer import WindowBuffer
from stepline.workers.engine.scheduler import Mode, Status
from stepline.workers.models.kinds import Call, Cursor, GenerateModel, StepModel, StepResult, is_counter, parked
from stepline.workers.models.kv import PromptKV
from stepline.workers.models.rng import stage_keys
from stepline.workers.state.paged import PagedCache
from stepline.workers.state.store import StateStore
from stepline.workers.values import State, Value, assemble, each, flatten, pack, tensors, unflatten, unpack, where_rows

# A batch's plan is int64[INPUTS + steps, n], a column for each request. Its lines hold:
SOURCE = 0  # the row of the state store to read
TARGET = 1  # and the row to write
COUNT = 2  # the steps of input that the request has
KEY = 3  # the seed of its random draws
POSITION = 4  # the steps that it has taken before
LAST_STEP = 5  # the step of this batch at which it reaches max_steps
REQUEST = 6  # its index, which is its row of the page table
INPUTS = 7  # from here on, each step's row of the input buffer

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

    def __init__(self, model: StepModel, probed: ProbedSteps, config: EngineConfig, traced: TracedStep | None) -> None:
        self._model, self._spec, self._stage, self.traced = model, probed.spec, config.stage, traced
        self._trial, self._idle = probed.trial, probed.idle
        self._needs_active = model.uses_kv or probed.spec.has_emit or any(map(is_counter, self._idle.state.values()))
        self._bounds = probed.spec.bounds if config.checks_tokens else {}
        self._copies_outputs = bool(probed.trial.changed) or model.device.stream is None
        self._keeps_last = model.settings.keep == "last"

    def make_store(self, rows: int, slots: int, max_requests: int, cache: PagedCache | None) -> StateStore:
        with self._model.scope():
            fresh = self._model.initial_state(1, sample_context(self._model, 1)) | self._extras(1, Status.RUNNING)
        idle = self._idle.state | self._extras(1, Status.DONE)
        self._store = StateStore(fresh, idle, self._model.device, rows, slots, max_requests, cache)
        return self._store

    def start(self, rows: Tensor, places: Tensor, context: dict[str, Tensor]) -> None:
        """Give these rows, which stand at `places` in the batch, a fresh state of their own."""
        with self._model.scope():
            state = self._model.initial_state(len(rows), context)
        self._store.scatter(rows, state | self._extras(len(rows), Status.RUNNING), places)

    def run(
        self, plan: Tensor, inputs: WindowBuffer | None, mode: Mode, step: Step, is_trial: bool = False
    ) -> LoopOutput:
        """Take the plan's steps, with the traced step if there is one, and else with `step`.

        A trial always calls `step`, without fused kernels, and changes no request's state.
        """
        steps, n = len(plan) - INPUTS, plan.shape[1]
        state = self._store.gather(plan[SOURCE], copy=is_trial)
        xs, bad = None, None
        if inputs is not None:
            xs, bad = self._checked(unpack(inputs.gather(plan[INPUTS:].flatten()), self._spec.takes, (steps, n)))
        chunk = self._chunk(plan, xs, mode, is_trial)
        result, state = self._run_steps(plan, chunk, state, mode, step, is_trial)

        status = state.get("status")
        if bad is not None:
            status = bad.new_zeros(n, dtype=torch.uint8) if status is None else status
            status = status.masked_fill(bad.any(0), Status.BAD_TOKEN)
        block, real = (None, None) if result is None else self._pack(result)
        if block is not None and real is None and (self._keeps_last or status is not None):
            real = _has_input(plan).T
        if self._keeps_last and block is not None and real is not None:
            _remember_last(state, block, real)
        if not is_trial:
            self._store.scatter(plan[TARGET], state)
        if self._keeps_last or block is None:
            return LoopOutput(None, None if status is None else status[:, None])
        return LoopOutput(block, None if real is None else _report(real, status))

    def finish(self, rows: Tensor) -> LoopOutput:
        """The outputs that are due once the input has ended."""
        state = self._store.gather(rows)
        if self._model.has_flush:
            with self._model.scope():
                block, real = self._pack(
                    _stacked([self._model.flush({path: leaf.clone() for path, leaf in state.items()})])
                )
            assert real is not None
            if not self._keeps_last:
                return LoopOutput(block, _report(real, None))
            _remember_last(state, block, real)
        return LoopOutput(state["last"].contiguous(), _report(state["has_last"][:, None], None))

    def _chunk(self, plan: Tensor, xs: Any, mode: Mode, is_trial: bool) -> Call:
        """What all steps are given, each `[steps, n, ...]`, but for the state and which rows are active."""
        model, cache, chunk = self._model, self._store.cache, Call(xs, {})
        if model.uses_rng or model.uses_kv:
            keys = stage_keys(plan[KEY], self._stage) if model.uses_rng else plan[KEY]
            positions = plan[POSITION] + torch.arange(len(plan) - INPUTS, device=plan.device)[:, None]
            chunk = chunk._replace(cursor=Cursor(keys, positions))
        if cache and not is_trial:
            attend = partial(cache.pages.attend, requests=plan[REQUEST], is_shared=mode is Mode.SHARED)
            chunk = chunk._replace(attend=lambda layer, q, k, v, at: attend(layer, [q, k, v], at))
        return chunk

    def _run_steps(
        self, plan: Tensor, chunk: Call, state: State, mode: Mode, step: Step, is_trial: bool
    ) -> tuple[StepResult | None, State]:
        """From the trace if there is one. Where a check in it fails, `step` raises torch's own error, or handles it."""
        if self.traced and not is_trial:
            with suppress(Exception) if self.traced.checks else nullcontext():
                return self._take_steps(plan, chunk, new := dict(state), mode, self.traced), new
        with self._model.scope(fused=not is_trial):
            return self._take_steps(plan, chunk, state, mode, step), state

    def _take_steps(
        self, plan: Tensor, chunk: Call, state: State, mode: Mode, step: Step | TracedStep
    ) -> StepResult | None:
        """The outputs, as `[n, steps, ...]`. `state` is updated."""
        is_masked = mode is Mode.MASKED and bool(self._idle.state)
        chunk = self._only(chunk, _has_input(plan) if is_masked or self._needs_active else None)
        if isinstance(step, TracedStep) and not is_masked:
            y, new, emit = step.run(chunk._replace(state=state), fused=True)
            state.update(new)
            result = StepResult(each(_rows_first, y), {}, None if emit is None else _rows_first(emit))
        else:
            outputs = []
            for t in range(len(plan) - INPUTS):
                call = _step_of(chunk, t)
                given = parked(state, self._idle.state, call.active, whole=True) if is_masked else state
                y, new, emit = self._step(call._replace(state=given), step)
                if is_masked and call.active is not None:
                    new = {path: where_rows(call.active, leaf, state[path]) for path, leaf in new.items()}
                state.update(new)
                outputs.append(self._output(y, emit))
            result = _stacked(outputs)
        if result.emit is None or chunk.active is None:
            return result
        return result._replace(emit=where_rows(chunk.active.T, result.emit, result.emit.new_zeros(())))

    def _only(self, call: Call, active: Tensor | None) -> Call:
        """Let only some rows be active. The others stand at position 0, which any table of positions has."""
        if active is not None and call.cursor and self._model.uses_kv:
            call = call._replace(cursor=call.cursor._replace(positions=call.cursor.positions * active))
        return call._replace(active=active)

    def _step(self, call: Call, step: Step | TracedStep) -> StepResult:
        if not isinstance(step, TracedStep):
            return step(call._replace(state=parked(call.state, self._idle.state, call.active)))
        y, new, emit = step.run(_each_timed(call, lambda part: part[None]), fused=True)  # A chunk of one step.
        return StepResult(each(lambda part: part[0], y), new, None if emit is None else emit[0])

    def _checked(self, xs: Value) -> tuple[Value, Tensor | None]:
        """The input as the model takes it, and where it had a token id out of range."""
        bad = None
        if self._bounds:
            parts, bad = clamp_tokens(xs, self._bounds)
            xs = assemble(self._spec.takes, parts)
        return self._model.precision.convert_input(xs), bad

    def _output(self, y: Value, emit: Tensor | None) -> StepResult:
        """The next step may overwrite `y`, if the model changes its arguments or answers in a buffer of its own."""
        return StepResult(each(torch.clone, y) if self._copies_outputs else y, {}, emit)

    def _pack(self, result: StepResult) -> tuple[Tensor, Tensor | None]:
        """From `[n, steps, (burst,) ...]`."""
        if result.emit is None:
            return pack(result.y, self._spec.gives, tuple(tensors(result.y)[0].shape[:2])), None
        return pack(result.y, self._spec.gives, tuple(result.emit.shape)), result.emit.flatten(1)

    def _extras(self, n: int, status: Status) -> State:
        """What the loop keeps in a row, beside the model's state."""
        if not self._keeps_last:
            return {}
        last = torch.zeros(n, self._spec.gives.row_bytes, dtype=torch.uint8, device=self._model.device.torch_device)
        return {"last": last, "has_last": last.new_zeros(n, dtype=torch.bool)}


class GenerateLoop(StepLoop):
    """Runs a generating model. A row also holds its next output, as `y`, and its `status`."""

    _model: GenerateModel

    def prefill(
        self,
        plan: Tensor,
        context: dict[str, Tensor],
        xs: Value,
        lengths: list[int],
        step: Step,
        prompts: PromptKV | None = None,
    ) -> None:
        model, n = self._model, len(lengths)
        extras, (xs, bad) = self._extras(n, Status.RUNNING), self._checked(xs)
        if bad is not None:
            extras["status"] = bad.any(1).byte() * Status.BAD_TOKEN
        with model.scope():
            cursor = Cursor(stage_keys(plan[KEY], self._stage), plan[POSITION]) if model.uses_rng else None
            y, state, _ = step(Call(xs, model.initial_state(n, context), cursor, lengths, prompts=prompts))
        self._store.scatter(plan[TARGET], extras | state | flatten(y, "y"))

    def _take_steps(
        self, plan: Tensor, chunk: Call, state: State, mode: Mode, step: Step | TracedStep
    ) -> StepResult | None:
        """Each step hands on the output of the step before, and feeds it back unless the row has a prompt to read."""
        if mode is Mode.PROMPT and self._model.is_trusted:
            y, new, _ = self._model.read_chunk(self._only(chunk, _has_input(plan))._replace(state=state))
            state.update(new | flatten(y, "y"))
            return None
        if mode is Mode.PROMPT:
            result = super()._take_steps(plan, chunk, state, mode, step)
            assert result is not None
            state.update(flatten(each(lambda y: y[:, -1], result.y), "y"))
            return None
        model, steps, outputs = self._model, len(plan) - INPUTS, []
        past_prompt = ~_has_input(plan)
        at_limit = torch.arange(steps, device=plan.device)[:, None] >= plan[LAST_STEP]
        limit_status = at_limit.byte() * Status.TRUNCATED
        y, status = unflatten(self._trial.last.y, state, "y"), state["status"]
        running = status == Status.RUNNING
        for t in range(steps):
            fed = model.feedback(y)
            emit = active = running & past_prompt[t]
            for token in model.stop_tokens:
                emit = emit & (fed.flatten() != token)
            goes_on = emit
            if model.has_done:
                with model.scope() if isinstance(step, TracedStep) else nullcontext():
                    goes_on = emit & ~model.done(y, state).flatten()
            status = torch.where(active, torch.where(goes_on, limit_status[t], Status.DONE), status)
            running = status == Status.RUNNING
            outputs.append(self._output(y, emit))

            fed = model.precision.convert_input(fed)
            x = each(lambda own, idle, running=running: where_rows(running, own, idle), fed, self._idle.x)
            if (xs := chunk.x) is not None:
                x = each(lambda own, prompt, t=t: where_rows(past_prompt[t], own, prompt[t]), x, xs)
            call = self._only(_step_of(chunk._replace(x=None), t), running)
            y, new, _ = self._step(call._replace(x=x, state=state, fed_back=past_prompt[t]), step)
            state.update(new)
        state.update(flatten(y, "y"), status=status)
        return _stacked(outputs)

    def _extras(self, n: int, status: Status) -> State:
        extras = flatten(each(lambda y: y[:1].expand(n, *y.shape[1:]), self._trial.last.y), "y")
        extras["status"] = torch.full((n,), status, dtype=torch.uint8, device=self._model.device.torch_device)
        return extras | super()._extras(n, status)


def _step_of(chunk: Call, t: int) -> Call:
    return _each_timed(chunk, lambda part: part[t])


def _each_timed(call: Call, function: Callable[[Tensor], Tensor]) -> Call:
    """Apply a function to the tensors of a call that differ from step to step."""
    return call._replace(
        x=None if call.x is None else each(function, call.x),
        cursor=call.cursor and call.cursor._replace(positions=function(call.cursor.positions)),
        active=None if call.active is None else function(call.active),
    )


def _stacked(outputs: list[StepResult]) -> StepResult:
    emits = [output.emit for output in outputs if output.emit is not None]
    ys = each(lambda *steps: torch.stack(steps, 1), *(output.y for output in outputs))
    return StepResult(ys, {}, torch.stack(emits, 1) if emits else None)


def _rows_first(steps: Tensor) -> Tensor:
    return steps.transpose(0, 1)


def _has_input(plan: Tensor) -> Tensor:
    return torch.arange(len(plan) - INPUTS, device=plan.device)[:, None] < plan[COUNT]  # [steps, n]


def _remember_last(state: State, block: Tensor, real: Tensor) -> None:
    n, columns = real.shape
    found = real.any(1)
    newest = (real * torch.arange(columns, device=real.device)).amax(1)
    rows = block.view(n, columns, -1)[torch.arange(n, device=real.device), newest]
    state.update(last=where_rows(found, rows, state["last"]), has_last=state["has_last"] | found)


def _report(real: Tensor, status: Tensor | None) -> Tensor:
    last = real.new_zeros(len(real), dtype=torch.uint8) if status is None else status
    return torch.cat([real.byte(), last[:, None]], 1)
