"""Running a step model's batches: from a `Batch` to a plan, and through a CUDA graph or the eager loop."""

import time
from bisect import bisect_left
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stepline.ipc.arrays import all_of, largest
from stepline.ipc.control import EngineConfig
from stepline.ipc.layout import Layout
from stepline.workers.checks.probe import ProbedSteps
from stepline.workers.checks.rows import RowMonitor
from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.checks.tracing import eagerly
from stepline.workers.checks.trial import sample
from stepline.workers.compile.step import TracedStep
from stepline.workers.cuda.graphs import CaptureError, GraphCache
from stepline.workers.engine.input_buffer import InputBuffer, WholeBuffer, WindowBuffer
from stepline.workers.engine.prompt_graphs import PromptGraphs
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.scheduler import Batch, Mode, Phase
from stepline.workers.engine.step_loop import (
    COUNT,
    INPUTS,
    KEY,
    LAST_STEP,
    POSITION,
    REQUEST,
    SOURCE,
    TARGET,
    GenerateLoop,
    LoopOutput,
    Step,
    StepLoop,
)
from stepline.workers.errors import ModelError
from stepline.workers.models.kinds import Call, GenerateModel, StepModel, StepResult
from stepline.workers.state import store
from stepline.workers.state.paged import PagedCache
from stepline.workers.state.pages import TritonPages
from stepline.workers.values import pack, tensors, unpack

_CAPTURE_AHEAD_SECONDS = 3.0
# A shorter graph is made only once the lack of it has cost as long as a capture takes.
_CAPTURE_SECONDS = 0.015


class Output(NamedTuple):
    """What a batch hands to the next stage. It is valid until the next batch runs."""

    counts: np.ndarray
    """The outputs of each request. Where there is a report, the most that it may show."""
    block: Tensor | None
    columns: int | None = None
    """The block's rows for each request, padding included. None if it has no padding."""
    report: np.ndarray | None = None
    """A `LoopOutput.report`, to be read once the device is past the batch."""


class Runner(Protocol):
    def run(self, batch: Batch) -> Output | None:
        """Launch the batch. None if it has nothing to hand on yet."""


class StepRunner:
    """Owns a step model's state store and input buffer, and runs batches over them."""

    def __init__(
        self,
        model: StepModel,
        probed: ProbedSteps,
        config: EngineConfig,
        table: RequestTable,
        traced: TracedStep | None,
        cache: PagedCache | None,
    ) -> None:
        self._model, self._probed, self._config, self._table = model, probed, config, table
        self._device = device = model.device
        self._generates = isinstance(model, GenerateModel)
        loop = GenerateLoop if self._generates else StepLoop
        self._loop = loop(model, probed, config, None if model.is_trusted else traced)
        self._traced = traced
        link, takes = config.input_link, probed.spec.takes
        own_requests = -(-link.max_requests // len(link.consumers))
        self.store = self._loop.make_store(own_requests, config.slots, link.max_requests, cache)
        self._window = None
        if not model.reads_whole_input:
            self._window = WindowBuffer(link, device, pack(sample(takes, 1, 1, device.torch_device), takes, (1, 1)))
        self.inputs: InputBuffer = self._window or WholeBuffer(link, device, keeps_on_host=model.fills_kv)

        self._monitor = None if model.is_trusted else RowMonitor(model, probed.rows, probed.trial, config.slots)
        self._eager_step: Step = self._monitor.watch if self._monitor and self._monitor.needs_watching else model.run
        self._graphs: GraphCache[LoopOutput] | None = None
        self._prompt_graphs: PromptGraphs | None = None
        self._widths: list[int] = []
        self._is_starting = True
        self._columns = cache and cache.columns
        self._seconds_lost = defaultdict[tuple[int, int], float](float)

    def run(self, batch: Batch) -> Output | None:
        self._is_starting = False
        if batch.phase is Phase.PREFILL:
            self._prefill(batch)
            return None
        requests, n = batch.requests, len(batch.requests)
        if batch.phase is Phase.FINISH:
            block, report = self._loop.finish(self._device.upload(self.store.rows[requests]))
        else:
            self._drop_void_graphs()
            plan = self._plan(batch)
            if not all_of(plan[POSITION]):
                self._start(plan, requests, plan[POSITION] == 0)
            if self._monitor and self._monitor.is_due(n):
                self._check_rows(self._monitor, plan)
            block, report = self.execute(plan, batch.mode)
        columns = 0 if block is None else block.shape[0] // n
        if report is None:
            return Output(batch.counts if columns else 0 * batch.counts, block, columns)
        return Output(np.full(n, columns), block, columns, self._device.download(report))

    def execute(self, plan: np.ndarray, mode: Mode = Mode.PLAIN) -> LoopOutput:
        """Replay the narrowest graph that fits the plan, or run it eagerly."""
        if self._graphs is None:
            return self._loop.run(self._device.upload(plan), self._window, mode, self._eager_step)
        n = plan.shape[1]
        width = self._width_for(n)
        if graph := self._graphs.get(key := (width, len(plan) - INPUTS, mode)):
            self._device.copy(graph.input, self._padded(plan, width))
            graph.graph.replay()
            block, report = graph.output
        else:
            # A graph's first batch runs eagerly, which also compiles and loads its kernels. Capturing runs nothing.
            work = partial(self._loop.run, inputs=self._window, mode=mode, step=self._model.run)
            block, report = work(given := self._device.upload(self._padded(plan, width)))
            try:
                self._graphs.capture(key, work, given.clone(memory_format=torch.contiguous_format))
            except CaptureError:
                if self._is_starting:  # Later, the batch has run, and must not fail.
                    raise
        if n == width:
            return LoopOutput(block, report)
        return LoopOutput(None if block is None else block[: block.shape[0] // width * n], _first(report, n))

    def steps_for(self, counts: np.ndarray) -> int:
        """How many steps to take with rows that have `counts` steps of input, none more than a chunk."""
        chunk, costs = self._config.chunk, self._config.costs
        if (most := largest(counts)) == 1:
            return 1
        longest = most if self._graphs is None else chunk
        if costs is None:
            return longest
        steps = costs.best_steps(counts, longest)
        if self._graphs is not None and 1 < steps < chunk:
            width = self._width_for(len(counts))
            if self._seconds_lost[width, steps] < _CAPTURE_SECONDS:
                usual = costs.best_steps(counts, chunk, halvings=0)
                share = np.minimum(counts, steps).sum() / np.minimum(counts, usual).sum()
                lost = share * costs.seconds(width, usual) - costs.seconds(width, steps)
                self._seconds_lost[width, steps] += max(0.0, lost)
                return usual
        return steps

    def idle_plan(self, width: int, steps: int) -> np.ndarray:
        """A plan that reads and writes no request's data."""
        plan = np.zeros((INPUTS + steps, width), np.int64)
        plan[SOURCE], plan[TARGET] = store.IDLE, store.TRASH
        plan[INPUTS:] = 0 if self._window is None else self._window.idle_index
        return plan

    def use_graphs(self, widths: list[int] | None) -> None:
        """From now on, pad each batch to the next of these widths and replay a graph. With None, run eagerly."""
        stream = self._device.stream
        self._graphs, self._widths = (GraphCache(stream), widths) if widths and stream else (None, [])
        self._prompt_graphs, pages = None, self.store.cache and self.store.cache.pages
        if widths and stream and isinstance(pages, TritonPages):
            self._prompt_graphs = PromptGraphs(pages, self._device, GraphCache(stream), self._model.launch_bound_tokens)
        if large := self.store.large:
            large.is_shared, large.width_for = (True, self._width_for) if self._widths else (False, int)

    def capture_ahead(self) -> None:
        """Capture the usual graphs, widest first, while that stays quick, and compare one with the eager loop."""
        if reason := self._probed.rows.structure.against_graphs:
            raise CaptureError(reason)
        expected = self._sample_step()
        self.use_graphs(_ladder(self._config.slots))
        deadline = None
        for width in reversed(self._widths):
            if (width, self._config.chunk, Mode.PLAIN) not in (self._graphs or ()):
                self.execute(self.idle_plan(width, self._config.chunk))
            deadline = deadline or time.monotonic() + _CAPTURE_AHEAD_SECONDS
            if time.monotonic() > deadline:
                break
        limit = tolerance(coarsest(self._model.dtype, *(tensor.dtype for tensor in expected)))
        if expected and not self._probed.draws_globally and row_distances(expected, self._sample_step()).max() > limit:
            raise ModelError(
                "its CUDA graph gives other results than its eager step. A graph replays only GPU work, so look "
                "for a Python value that changes between steps, or for tensors that the step keeps on the CPU"
            )

    def _sample_step(self) -> list[Tensor]:
        plan = self.idle_plan(1, self._config.chunk)
        # One real step only: the idle state is known to be good for one, and more could run a counter off its table.
        plan[TARGET], plan[COUNT] = store.SPARE, 1
        with self.store.cache.pages_for_a_trial() if self.store.cache else nullcontext():
            for _ in range(1 if self._graphs is None else 2):  # A graph's first batch is no replay.
                self.store.reset(self._config.slots)
                block, _ = self.execute(plan)
        state = self.store.gather(self._device.upload(plan[TARGET]), copy=True)
        outputs = [] if block is None else tensors(unpack(block.clone(), self._probed.spec.gives, (1, len(block))))
        return [*outputs, *(state[path] for path in self._probed.idle.state)]

    def _drop_void_graphs(self) -> None:
        """Graphs are captured anew once kernels have been compiled, or the page table has moved."""
        cache, traced = self.store.cache, self._traced
        if (traced and traced.poll()) or (cache and cache.columns != self._columns):
            self._columns = cache and cache.columns
            if self._device.stream is not None:
                self._device.stream.synchronize()  # The old graphs may still be running.
            self.use_graphs(self._widths)

    def _width_for(self, rows: int) -> int:
        return self._widths[bisect_left(self._widths, rows)]

    def _padded(self, plan: np.ndarray, width: int) -> np.ndarray:
        if plan.shape[1] == width:
            return plan
        padded = self.idle_plan(width, len(plan) - INPUTS)
        padded[:, : plan.shape[1]] = plan
        return padded

    def _plan(self, batch: Batch) -> np.ndarray:
        table, requests = self._table, batch.requests
        plan = np.zeros((INPUTS + batch.steps, len(requests)), np.int64)
        plan[SOURCE] = plan[TARGET] = self.store.rows[requests]
        plan[COUNT], plan[KEY], plan[POSITION] = batch.counts, table.key[requests], table.position[requests]
        plan[REQUEST] = requests
        if self._generates:
            plan[LAST_STEP] = table.most_steps(requests, self._probed.spec.most_steps) - plan[POSITION]
        if self._window is not None:
            plan[INPUTS:] = self._window.indices(requests, batch.counts, batch.steps)
        return plan

    def _start(self, plan: np.ndarray, requests: np.ndarray, new: np.ndarray) -> None:
        if self._model.settings.context or self._probed.draws_globally:
            rows, places = self._device.upload(np.stack([plan[TARGET, new], new.nonzero()[0]]))
            self._loop.start(rows, places, self._context(requests[new]))
        else:
            plan[SOURCE, new] = store.FRESH

    def _prefill(self, batch: Batch) -> None:
        assert isinstance(self._loop, GenerateLoop) and isinstance(self.inputs, WholeBuffer)
        requests = batch.requests
        padded = pad_sequence([self.inputs.whole(request) for request in requests.tolist()], batch_first=True)
        xs = unpack(padded.flatten(0, 1), self._probed.spec.takes, tuple(padded.shape[:2]))
        n, step = len(requests), self._eager_step
        if self._monitor and self._monitor.is_due(n):
            step = partial(self._timed_check, self._monitor, n)
        plan = self._device.upload(self._plan(batch))
        cache = self.store.cache if self._model.fills_kv else None
        with cache.filling(requests) if cache else nullcontext() as prompts:
            self._drop_void_graphs()
            if prompts and (graphs := self._prompt_graphs):
                prompts = prompts._replace(replay=lambda read, xs, rows, at: graphs.run(read, xs, requests[rows], at))
            self._loop.prefill(plan, self._context(requests), xs, batch.counts.tolist(), step, prompts)

    def _check_rows(self, monitor: RowMonitor, plan: np.ndarray) -> None:
        """Take the plan's first step once more, under the row check, and throw the results away."""
        trial = plan[: INPUTS + 1, : monitor.most_rows].copy()
        live = trial.shape[1]
        if self._graphs is not None:  # Start-up has run this width eagerly. At another, CUDA would first load kernels.
            trial = self._padded(trial, monitor.most_rows)

        def step(call: Call) -> StepResult:
            monitor.check(call, live)
            return self._model.run(call)

        with monitor.timed(), eagerly():
            self._loop.run(self._device.upload(trial), self._window, Mode.PLAIN, step, is_trial=True)

    def _timed_check(self, monitor: RowMonitor, live: int, call: Call) -> StepResult:
        with monitor.timed():
            monitor.check(call, live)
        return self._model.run(call)

    def _context(self, requests: np.ndarray) -> dict[str, Tensor]:
        context = {}
        for name, text in self._model.settings.context.items():
            values = self._table.context(requests, self._config.stage, name, self._model.usual_context.get(name, b""))
            rows = self._device.upload(np.frombuffer(values, np.uint8).reshape(len(requests), -1))
            context[name] = torch.as_tensor(unpack(rows, Layout.parse(text), (len(requests),)))
        return context


def _first(tensor: Tensor | None, n: int) -> Tensor | None:
    return None if tensor is None else tensor[:n]


def _ladder(slots: int) -> list[int]:
    """The graphs' widths: far apart where a step's cost hardly depends on its width, and close where it does."""
    ladder = (1, 4, 16, 32, 64, 128, *(base * quarters // 4 for base in (128, 256, 512, 1024) for quarters in (6, 8)))
    return [width for width in (*ladder, *(2**power for power in range(12, 17))) if width < slots] + [slots]
