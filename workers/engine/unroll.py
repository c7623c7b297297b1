"""The device's share of the work: tensors in, tensors out, and no reading of values, so that a graph can hold it."""

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.workers.engine.inbox import WindowInbox
from stepline.workers.engine.pool import Pool
from stepline.workers.models.fold import foldable_rows, take_folded
from stepline.workers.models.nests import State, flatten, rebuild
from stepline.workers.models.probe import Probed
from stepline.workers.models.program import Draws, Program, Stepped
from stepline.workers.models.trial import Call, Trial, sample_context
from stepline.workers.rng import stage_keys
from stepline.workers.values import Value, assemble, each, pack, tensors, unpack

# A chunk's plan is int64[INPUTS + steps, n]. After these lines come the inbox rows of each step.
SOURCE, TARGET, COUNT, KEY, POSITION, LAST_STEP, INPUTS = range(7)
# Folding saves launches and reading weights, which a wider batch does not wait on.
_WIDEST_FOLDED = 64


class Status(IntEnum):
    RUNNING = 0
    DONE = 1
    TRUNCATED = 2
    BAD_TOKEN = 3


class Output(NamedTuple):
    block: Tensor | None
    """`uint8[n * columns, row_bytes]`, row by row."""
    report: Tensor | None
    """`uint8[n, columns + 1]`: which outputs are real, then the row's status. None where the host can tell."""


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Rows are selected, never multiplied by a mask: that would keep a NaN."""
    return torch.where(mask.view(*mask.shape, *[1] * (max(chosen.dim(), other.dim()) - mask.dim())), chosen, other)


def clamp_tokens(xs: Value, bounds: dict[int, tuple[int, int]]) -> tuple[list[Tensor], Tensor]:
    """The tensors of `[a, b, ...]` with their token ids forced into range, and `bool[a, b]` where one was not."""
    parts = tensors(xs)
    bad = parts[0].new_zeros(parts[0].shape[:2], dtype=torch.bool)
    for i, (low, high) in bounds.items():
        clamped = parts[i].clamp(low, high - 1)
        bad |= (clamped != parts[i])[..., None].flatten(2).any(2)
        parts[i] = clamped
    return parts, bad


class Unroller:
    """Runs a program over rows of the pool. Beside the model's state, a row may hold these leaves:

    - `y` and `status`: a generating row's next output, and whether it has finished;
    - `last` and `has_last`: the newest output, packed, under `keep: last`.
    """

    def __init__(self, program: Program, probed: Probed, trial: Trial, idle: Call, stage: int, check: bool) -> None:
        self._program, self._traits, self._stage = program, probed.traits, stage
        self._trial, self._idle = trial, idle
        self._counters = {
            path for path, leaf in idle.state.items() if not leaf.is_floating_point() or leaf.numel() == 1
        }
        self._idle_x = each(lambda x: x[0], idle.x)
        self._y_like = each(lambda y: y[:1], trial.last.y)
        self._bounds = probed.traits.bounds if check else {}
        self._copies_outputs = trial.changes_in_place or program.device.stream is None
        self._foldable = foldable_rows(program, trial) if program.fuser and program.device.stream is not None else 0
        self.keeps_last = program.settings.keep == "last"
        self.has_emit = trial.last.emit is not None
        self.closes = self.keeps_last or program.flushes

    def make_pool(self, rows: int) -> Pool:
        with self._program.scope():
            fresh = self._program.start(1, sample_context(self._program, 1))
        return Pool(
            {**fresh, **self._extras(1, Status.RUNNING)}, {**self._idle.state, **self._extras(1, Status.DONE)}, rows
        )

    def start(self, pool: Pool, rows: Tensor, context: dict[str, Tensor]) -> None:
        with self._program.scope():
            state = self._program.start(len(rows), context)
        pool.scatter(rows, {**state, **self._extras(len(rows), Status.RUNNING)})

    def prefill(self, pool: Pool, plan: Tensor, context: dict[str, Tensor], xs: Value, sizes: list[int]) -> None:
        program, n = self._program, len(sizes)
        extras = self._extras(n, Status.RUNNING)
        if self._bounds:
            parts, bad = clamp_tokens(xs, self._bounds)
            xs, extras["status"] = assemble(self._traits.takes, parts), bad.any(1).byte() * Status.BAD_TOKEN
        with program.scope():
            state = program.start(n, context)
            y, state, _ = program.prefill(program.cast(xs), sizes, plan[COUNT], state, self._draws(plan, 1)[0])
        pool.scatter(plan[TARGET], {**extras, **state, **flatten(y, "y")})

    def chunk(self, pool: Pool, inbox: WindowInbox | None, plan: Tensor, masked: bool) -> Output:
        """Take the plan's steps. Only with `masked` is the state right in rows that stop short of them."""
        program, steps, n = self._program, len(plan) - INPUTS, plan.shape[1]
        state = pool.gather(plan[SOURCE])
        xs, bad = None, None
        if inbox is not None:
            xs = unpack(inbox.gather(plan[INPUTS:].flatten()), self._traits.takes, (steps, n))
            if self._bounds:
                parts, bad = clamp_tokens(xs, self._bounds)
                xs = assemble(self._traits.takes, parts)
            xs = program.cast(xs)
        with program.scope(fused=True):
            if program.generates:
                outputs = self._generate(plan, xs, state)
            elif steps > 1 and self.folds(n, masked):
                outputs = self._folded_steps(xs, state, steps, span=self._foldable // n)
            else:
                outputs = self._steps(plan, xs, state, masked)
        status = state.get("status")
        if bad is not None:
            status = (
                bad.any(0).byte() * Status.BAD_TOKEN
                if status is None
                else status.masked_fill(bad.any(0), Status.BAD_TOKEN)
            )
        block, real = self._pack(outputs, n)
        if real is None and (self.keeps_last or status is not None):
            real = self._has_input(plan).T
        if self.keeps_last and real is not None:
            self._remember_last(state, block, real)
        pool.scatter(plan[TARGET], state)
        if self.keeps_last:
            return Output(None, None if status is None else status[:, None])
        return Output(block, None if real is None else self._report(real, status))

    def close(self, pool: Pool, rows: Tensor) -> Output:
        """The outputs that are due once the input has ended."""
        state, n = pool.gather(rows), len(rows)
        if self._program.flushes:
            with self._program.scope():
                flushed = self._program.flush(state)
            block, real = self._pack([flushed], n)
            if real is None:
                raise TypeError("flush should return (y, emit), where emit is bool[n] or bool[n, K]")
            if not self.keeps_last:
                return Output(block, self._report(real, None))
            self._remember_last(state, block, real)
        return Output(state["last"].contiguous(), self._report(state["has_last"][:, None], None))

    def folds(self, n: int, masked: bool) -> bool:
        """Whether a chunk of `n` rows takes many steps in a call. A stage that cannot use graphs has lost its fuser."""
        return self._program.fuser is not None and not masked and n <= min(_WIDEST_FOLDED, self._foldable // 2)

    def _folded_steps(self, xs: Any, state: State, steps: int, span: int) -> list[Stepped]:
        outputs = []
        for start in range(0, steps, span):
            some = each(lambda x, start=start: x[start : start + span], xs)
            ys, new = take_folded(self._program, self._trial, some, state, fused=True)
            state.update(new)
            outputs += [Stepped(each(lambda y, t=t: y[t], ys), {}) for t in range(min(span, steps - start))]
        return outputs

    def _steps(self, plan: Tensor, xs: Any, state: State, masked: bool) -> list[Stepped]:
        outputs = []
        needs_mask = masked or self.has_emit or bool(self._counters)
        has_input = self._has_input(plan) if needs_mask else None
        for t, draws in enumerate(self._draws(plan, len(plan) - INPUTS)):
            given = state if has_input is None else self._parked(state, has_input[t], whole=masked)
            y, new, emit = self._program.step(each(lambda x, t=t: x[t], xs), given, draws)
            if has_input is not None:
                emit = None if emit is None else _where(has_input[t], emit, emit.new_zeros(()))
                new = {path: _where(has_input[t], leaf, state[path]) for path, leaf in new.items()} if masked else new
            state.update(new)
            outputs.append(Stepped(each(torch.clone, y) if self._copies_outputs else y, {}, emit))
        return outputs

    def _generate(self, plan: Tensor, xs: Any, state: State) -> list[Stepped]:
        """Each step hands on the output of the step before, and feeds it back unless the row has a prompt to read."""
        program, outputs = self._program, []
        steps = len(plan) - INPUTS
        past_prompt = ~self._has_input(plan)
        at_limit = torch.arange(steps, device=plan.device)[:, None] >= plan[LAST_STEP]
        limit_status = at_limit.byte() * Status.TRUNCATED
        y, status = rebuild(self._y_like, state, "y"), state["status"]
        running = status == Status.RUNNING
        for t, draws in enumerate(self._draws(plan, steps)):
            fed: Any = program.fed(y)
            emit = active = running & past_prompt[t]
            for token in program.stop_tokens:
                emit = emit & (fed.flatten() != token)
            goes_on = emit & ~program.done(y, state).flatten() if program.has_done else emit
            status = torch.where(active, torch.where(goes_on, limit_status[t], Status.DONE), status)
            running = status == Status.RUNNING
            outputs.append(Stepped(each(torch.clone, y) if self._copies_outputs else y, {}, emit))

            x = each(lambda own, idle, running=running: _where(running, own, idle), program.cast(fed), self._idle_x)
            if xs is not None:
                x = each(lambda own, prompt, t=t: _where(past_prompt[t], own, prompt[t]), x, xs)
            y, new, _ = program.step(x, self._parked(state, running, whole=False), draws)
            state.update(new)
        state.update(flatten(y, "y"), status=status)
        return outputs

    def _parked(self, state: State, busy: Tensor, whole: bool) -> State:
        """A row with no work keeps stepping, and a counter left to run on would index past its table."""
        return {
            path: _where(busy, state[path], idle) if whole or path in self._counters else state[path]
            for path, idle in self._idle.state.items()
        }

    def _has_input(self, plan: Tensor) -> Tensor:
        return torch.arange(len(plan) - INPUTS, device=plan.device)[:, None] < plan[COUNT]  # [steps, n]

    def _draws(self, plan: Tensor, steps: int) -> list[Any]:
        if not self._program.uses_rng:
            return [None] * steps
        keys = stage_keys(plan[KEY], self._stage)
        return [Draws(keys, row) for row in plan[POSITION] + torch.arange(steps, device=plan.device)[:, None]]

    def _pack(self, outputs: list[Stepped], n: int) -> tuple[Tensor, Tensor | None]:
        ys = each(lambda *steps: torch.stack(steps, 1), *(output.y for output in outputs))  # [n, steps, (burst,) ...]
        if outputs[0].emit is None:
            return pack(ys, self._traits.gives, (n, len(outputs))), None
        emit = torch.stack([output.emit for output in outputs if output.emit is not None], 1)
        return pack(ys, self._traits.gives, tuple(emit.shape)), emit.view(n, -1)

    def _remember_last(self, state: State, block: Tensor, real: Tensor) -> None:
        n, columns = real.shape
        found = real.any(1)
        newest = (real * torch.arange(columns, device=real.device)).amax(1)
        rows = block.view(n, columns, -1)[torch.arange(n, device=real.device), newest]
        state.update(last=_where(found, rows, state["last"]), has_last=state["has_last"] | found)

    def _report(self, real: Tensor, status: Tensor | None) -> Tensor:
        last = real.new_zeros(len(real), dtype=torch.uint8) if status is None else status
        return torch.cat([real.byte(), last[:, None]], 1)

    def _extras(self, n: int, status: Status) -> State:
        device, extras = self._program.device.torch_device, {}
        if self._program.generates:
            extras = flatten(each(lambda y: y.expand(n, *y.shape[1:]), self._y_like), "y")
            extras["status"] = torch.full((n,), status, dtype=torch.uint8, device=device)
        if self.keeps_last:
            extras["last"] = torch.zeros(n, self._traits.gives.row_bytes, dtype=torch.uint8, device=device)
            extras["has_last"] = torch.zeros(n, dtype=torch.bool, device=device)
        return extras
