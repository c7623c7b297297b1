"""A user's step, traced and checked, which takes a whole chunk in one call."""

import logging
import time
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepline.ipc.control import Progress
from stepline.workers import progress
from stepline.workers.checks.probe import ProbedSteps
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import eagerly
from stepline.workers.checks.trial import BATCH_SIZES
from stepline.workers.compile import trace as tracing
from stepline.workers.compile.compiler import CompileError, Compiler
from stepline.workers.compile.fission import split_step
from stepline.workers.compile.fuse import Fuser
from stepline.workers.compile.kernels.calls import run_cell
from stepline.workers.compile.kernels.layer import Kind, Weights
from stepline.workers.compile.program import Program
from stepline.workers.compile.trace import TraceError
from stepline.workers.errors import is_fatal
from stepline.workers.models.kinds import Call, Cursor, StepModel, StepResult, parked
from stepline.workers.models.kv import Attend
from stepline.workers.torch_internals import is_dynamo_imported
from stepline.workers.values import each, flatten, tensors, unflatten

log = logging.getLogger(__name__)

# A chunk is taken in spans whose largest value has at most this many bytes. A CPU wants them in its cache.
_SPAN_BYTES = {"cuda": 2**28, "cpu": 2**24}
# A cell's input part is computed ahead to save reading weights, which a wider batch does not wait on.
_WIDEST_AHEAD = 64
_CHECKED_ROWS, _CHECKED_STEPS = 7, 3
_LARGE_STATE_BYTES = 2**18
# Under `compile: auto`, the compiler starts once the stage has worked this long. A pause counts for no more than this.
_SECONDS_BEFORE_COMPILING, _LONGEST_PAUSE = 2.0, 0.25


class TracedStep:
    """The constructor raises `TraceError` for a step that cannot be traced, or whose trace gives other results."""

    checks: int
    """How many of torch's own checks wait for the end of `run`. If it then raises, run the step itself instead."""

    def __init__(self, model: StepModel, probed: ProbedSteps) -> None:
        self.model, self.trial, self._idle = model, probed.trial, probed.idle
        self._steps = [call for call in probed.trial.calls if call.lengths is None]
        self._paths = list(self._idle.state)
        if probed.draws_globally:
            raise TraceError("it draws from torch's global generator")
        if model.settings.compile == "auto" and self._is_under_torch_compile():
            raise TraceError("it has its own torch.compile; remove that, or set compile: on to trace through it")
        try:
            self.program = self._trace()
            if combines := probed.rows.structure.combines:
                raise TraceError(f"it combines the rows of its batch ({combines})")
            self._check()
        except Exception as error:
            if isinstance(error, TraceError) or is_fatal(error):
                raise
            # torch explains its failures at length, and in terms of its own internals.
            line = tracing.users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            raise TraceError("it does something that torch cannot trace", line) from None
        self._compiler = Compiler(self.program.pieces.values(), model.device)
        self._worked, self._polled_at = 0.0, time.monotonic()
        self._phase = "waiting" if self.program.pieces else "finished"

    @property
    def is_waiting(self) -> bool:
        """Whether it has pieces that the compiler has yet to be asked for."""
        return self._phase == "waiting"

    @property
    def compiled(self) -> str:
        """What runs as compiled kernels, in words."""
        pieces, missing = len(self.program.pieces), len(self._compiler.missing)
        if not missing:
            return "yes" if pieces else "not needed"
        if self._phase != "finished":
            return "not yet"
        return f"{pieces - missing} of {pieces} pieces" if missing < pieces else "no"

    def run(self, call: Call, fused: bool) -> StepResult:
        """Take several steps. The call's input, positions and `active`, and the outputs, are `[steps, n, ...]`.

        Rows keep stepping where they are not `active`, with their counters parked. What is never read may be None.
        """
        steps, n = tensors(call.x)[0].shape[:2]
        cursor = call.cursor and (
            call.cursor.keys.expand(steps, n) if self.model.uses_rng else None,
            call.cursor.positions,
        )
        inputs = [*tensors(call.x), call.active, *(cursor or (None, None))]
        layers = _Layers(self.model.fuser if fused else None, call.attend)
        fitting = _SPAN_BYTES[self.model.device.torch_device.type] // (n * self.program.row_bytes)
        span, spans, state = 1 << max(1, fitting).bit_length() - 1, [], [call.state[path] for path in self._paths]
        for start in range(0, steps, span):
            xs = [None if x is None else x[start : start + span].flatten(0, 1) for x in inputs]
            outputs, state = self.program.run(layers, xs, state)
            if not all(outputs.pop().all() for _ in range(self.checks)):
                raise ValueError("a check of torch.distributions or torch.linalg failed")
            spans.append(outputs)
        ys = [
            (torch.cat(parts) if len(parts) > 1 else parts[0]).unflatten(0, (steps, n))
            for parts in zip(*spans, strict=True)
        ]
        y, emit = unflatten(self._outputs, dict(zip(flatten(self._outputs), ys, strict=True)))
        return StepResult(y, dict(zip(self._paths, state, strict=True)), emit)

    def prepare(self, wait: bool) -> None:
        """Take what the cache has, and with `wait` compile the rest."""
        self._load()
        if wait and self._phase == "waiting":
            label = self.model.settings.label
            log.warning("%s is compiling, which can take minutes; later runs load its kernels from the cache", label)
            with progress.reporting(lambda: Progress(f"Compiling {label}", *self._compiler.counts(), "pieces")):
                self._start(in_background=False)
                self._finish()

    def poll(self) -> bool:
        """Call for every batch, to compile in the background. Returns True once the step has become faster."""
        if self._phase == "finished":
            return False
        now = time.monotonic()
        self._worked, self._polled_at = self._worked + min(now - self._polled_at, _LONGEST_PAUSE), now
        if self._phase == "waiting" and self._worked > _SECONDS_BEFORE_COMPILING:
            self._start(in_background=True)
        return self._phase == "compiling" and not self._compiler.is_running and self._finish()

    def close(self) -> None:
        self._compiler.close()

    def _start(self, in_background: bool) -> None:
        try:
            self._compiler.start(in_background)
            self._phase = "compiling"
        except CompileError as error:
            self._give_up(error)

    def _finish(self) -> bool:
        try:
            if self._phase == "compiling":
                self._compiler.finish()
        except CompileError as error:
            self._give_up(error)
        self._phase = "finished"
        return self._load()

    def _load(self) -> bool:
        if not self._compiler.load():
            return False
        try:
            self._check()
        except TraceError:
            self._compiler.unload()
            self._give_up("the compiled code gave other results")
        if not self._compiler.missing:
            self._phase = "finished"
        return True

    def _give_up(self, reason: object) -> None:
        self._phase = "finished"
        log.warning("%s runs without compiled kernels, which is slower, because %s", self.model.settings.label, reason)

    def _is_under_torch_compile(self) -> bool:
        """The checks have run it eagerly, so any compiled function in it has yet to compile."""
        if not is_dynamo_imported():
            return False
        try:
            with torch.compiler.set_stance("fail_on_recompile"), self.model.scope():
                self.model.run(self._steps[0].copy())
        except RuntimeError as error:
            return "fail_on_recompile" in str(error)
        return False

    def _trace(self) -> Program:
        model, last = self.model, self.trial.last
        self._outputs = last.y, last.emit
        fields = len(tensors(self._steps[0].x))

        def step(*values: Tensor) -> list[Tensor]:
            x = unflatten(self._steps[0].x, dict(zip(flatten(self._steps[0].x), values, strict=False)))
            active, keys, positions, *leaves = values[fields:]
            state = parked(dict(zip(self._paths, leaves, strict=True)), self._idle.state, active)
            y, new, emit = model.run(Call(x, state, Cursor(keys, positions), None, active, tracing.attend))
            found = flatten((y, emit))
            return [*map(found.__getitem__, flatten(self._outputs)), *map(new.__getitem__, self._paths)]

        with eagerly(), model.scope(), tracing.without_side_effects():
            model.run(self._steps[0].copy())
        examples = []
        for call in (self._rows(self._steps[-1], n) for n in BATCH_SIZES):
            assert call.cursor is not None
            examples.append(
                [*tensors(call.x), call.cursor.positions >= 0, *call.cursor, *map(call.state.__getitem__, self._paths)]
            )
        with eagerly():
            trace = tracing.trace(step, examples, model.scope_with)
        graph, self.checks = split_step(trace, len(self._paths)), len(trace.checks)
        # A GPU may not survive running on past a failed check, and state that was overwritten allows no second run.
        if trace.checks and (model.device.stream is not None or graph.written_in_place):
            raise next(iter(trace.checks.values()))
        for path, (olds, _) in zip(self._paths, graph.leaves, strict=True):
            is_large = self._idle.state[path].nbytes >= _LARGE_STATE_BYTES
            if is_large and path in self.trial.changed and not graph.written_in_place.issuperset(olds):
                reason = f"it changes {path} in place, in a way that would copy all of it at every step"
                raise TraceError(reason, graph.becomes[olds[0]].line)
        return Program(graph)

    def _rows(self, call: Call, n: int) -> Call:
        return call.rows([row % call.size for row in range(n)])

    def _check(self) -> None:
        """Compare a chunk with single steps of the model itself, at a batch size that the trace has not seen."""
        model, calls = self.model, [self._rows(call, _CHECKED_ROWS) for call in self._steps[:_CHECKED_STEPS]]
        state, wanted = calls[0].copy().state, []
        with eagerly(), model.scope():
            for call in calls:
                y, state, emit = model.run(call.copy()._replace(state=state))
                wanted.append(each(torch.clone, flatten((y, emit))))
        positions = torch.stack([call.cursor.positions for call in calls if call.cursor])
        chunk = calls[0]._replace(x=each(lambda *xs: torch.stack(xs), *(call.x for call in calls)))
        assert chunk.cursor is not None
        found = self.run(
            chunk._replace(cursor=chunk.cursor._replace(positions=positions), active=positions >= 0), fused=False
        )
        outputs = flatten((found.y, found.emit))
        pairs = [(state[path], found.state[path]) for path in self._paths]
        pairs += [(part, outputs[name][t]) for t, parts in enumerate(wanted) for name, part in parts.items()]  # type: ignore[union-attr]
        limit = len(calls) * tolerance(coarsest(model.dtype, *(a.dtype for a, _ in pairs)))
        is_alike = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
        # Other kernels round otherwise, which may flip a near tie in a row or two.
        if not is_alike or row_distances([a for a, _ in pairs], [b for _, b in pairs]).median() > limit:
            raise TraceError("its trace gave other results than the step itself")


class _Layers:
    """Runs a graph's large operations on our kernels, where the fuser has one."""

    def __init__(self, fuser: Fuser | None, attend: Attend) -> None:
        self._fuser, self.attend = fuser, attend

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self._fuser.linear(x, weight, bias) if self._fuser else None
        return functional.linear(x, weight, bias) if y is None else y

    def cell(self, kind: Kind, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any]) -> Sequence[Tensor]:
        arguments = kind, x, tuple(state), Weights(*weights)
        return (self._fuser and self._fuser.cell(*arguments)) or run_cell(*arguments)

    def with_residual(
        self, kind: Kind, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], residual: Tensor
    ) -> Sequence[Tensor]:
        if self._fuser and (fused := self._fuser.with_residual(kind, x, tuple(state), Weights(*weights), residual)):
            return fused
        outputs = [self.linear(x, weights[0], weights[2])] if kind == "linear" else self.cell(kind, x, state, weights)
        return [*outputs, outputs[0] + residual]

    def cell_steps(self, kind: Kind, xs: Tensor, state: Sequence[Tensor], weights: Sequence[Any]) -> Any:
        if self._fuser and len(state[0]) <= _WIDEST_AHEAD and len(xs) > len(state[0]):
            return self._fuser.cell_steps(kind, xs, tuple(state), Weights(*weights))
        return None
