"""One replica of a stage. The supervisor brings it up by calling, in order: load, probe, measure, build, connect."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stepline.ipc.cuda import CudaReader
from stepline.ipc.host import HostReader
from stepline.ipc.layout import Layout
from stepline.ipc.link import Inlet, Outlet
from stepline.ipc.mailbox import Mailbox
from stepline.ipc.ring import NoRing, Reader
from stepline.workers.codec import Retokenizer
from stepline.workers.costs import Timing
from stepline.workers.device import Cpu, Gpu
from stepline.workers.engine import pool
from stepline.workers.engine.batch import Batcher
from stepline.workers.engine.engine import Engine
from stepline.workers.engine.querying import QueryBatcher
from stepline.workers.engine.recorder import Recorder
from stepline.workers.engine.runner import GraphRunner
from stepline.workers.engine.seats import Seats
from stepline.workers.engine.stepping import StepBatcher
from stepline.workers.engine.tap import Tap
from stepline.workers.engine.unroll import COUNT, TARGET, Unroller
from stepline.workers.errors import ModelError, refusing
from stepline.workers.fuse import Fuser
from stepline.workers.graphs import CaptureError
from stepline.workers.models.compare import row_distances, tolerance
from stepline.workers.models.load import load_model
from stepline.workers.models.precision import place
from stepline.workers.models.probe import Probed, probe
from stepline.workers.models.program import Program
from stepline.workers.plans import MAX_QUERY_BYTES, Assignment, Blueprint, Built, Loaded, Recording, Traits, Usage
from stepline.workers.stopwatch import Stopwatch, search
from stepline.workers.timing_cache import TimingCache
from stepline.workers.values import tensors, unpack


class Stage:
    def __init__(self, assignment: Assignment, mailbox: Mailbox) -> None:
        self._assignment, self._settings, self._mailbox = assignment, assignment.settings, mailbox
        if assignment.on_gpu and self._settings.fuse == "auto" and not self._settings.hf_name:
            _warm_triton()
        self.device = Gpu(assignment.gpu_index) if assignment.on_gpu else Cpu()
        self.engine: Engine | None = None
        self._outlet: Outlet | None = None
        self._probed: Probed
        self._passed: Layout | None = None
        """The type of the last probe, if it passed."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = assignment.tf32

    def load(self) -> Loaded:
        with refusing("the model failed to load"):
            self._program = self._load_program()
        self._loaded = self._program.describe(self._assignment.sharers)
        return self._loaded

    def rehearse(self, guess: Layout) -> None:
        """Probe while the stages before this one do. Even a wrong guess loads libraries and compiles kernels."""
        with suppress(ModelError):
            self.probe(guess)

    def probe(self, takes: Layout) -> Traits:
        assignment = self._assignment
        if takes == self._passed:
            return self._probed.traits
        self._passed = None
        if assignment.between:
            self._probed = Probed(Traits(takes, takes, {}, whole_input=True))
        else:
            fuser = Fuser(self.device.torch_device, tf32=assignment.tf32, neighbours=assignment.sharers - 1)
            self._probed = probe(self._program, takes, fuser if self._settings.fuse == "auto" else None)
        self._passed = takes
        return self._probed.traits

    def measure(self, plan: Blueprint, widths: list[int], turns: Path) -> tuple[Timing, ...]:
        """Timings for as many of `widths` as are worth having."""
        assignment, program = self._assignment, self._program
        if not widths or self._probed.trial is None or not program.can_be_timed_idle:
            return ()
        with refusing("the model fails in a full batch"):
            stopwatch = Stopwatch(self._step_batcher(plan, Seats(1)), plan.chunk, self.device.stream, turns)
        cache = TimingCache(program, self._probed.traits, assignment.tf32, assignment.sharers)
        return search(widths, lambda width: cache.timing(width, stopwatch.timing))

    def build(self, plan: Blueprint) -> Built:
        program, probed = self._program, self._probed
        torch.set_num_threads(plan.threads)
        self._plan, self._table = plan, Seats(plan.inlet.seats)
        self._batcher: Batcher
        graphs = False
        if probed.trial is None:
            self._batcher = QueryBatcher(program, probed.traits, plan, self._table)
        else:
            with refusing("the model fails in a full batch"):
                self._batcher = batcher = self._step_batcher(plan, self._table)
                graphs = self.device.stream is not None and self._use_graphs(batcher, self.device.stream)
        torch.cuda.empty_cache()  # What loading and the trials needed is of more use to the neighbours.
        readers = [self._reader(plan, lane) for lane in range(len(plan.inlet.producers))]
        self._inlet = Inlet(plan.inlet, self._assignment.replica, self._mailbox, readers)
        return Built(self._inlet.offers(), graphs, probed.notes)

    def connect(self, offers: list[Any]) -> list[Any]:
        writers = [NoRing() if offer is None else self.device.writer(offer) for offer in offers]
        self._outlet = Outlet(self._plan.outlet, self._assignment.replica, self._mailbox, writers)
        max_input = self._loaded.max_input
        if self._probed.traits.whole_input:
            max_input = min(max_input or MAX_QUERY_BYTES, MAX_QUERY_BYTES // self._probed.traits.takes.row_bytes)
        label = self._settings.label
        self.engine = Engine(label, self.device, self._inlet, self._outlet, self._table, self._batcher, max_input)
        return [writer.answer() for writer in writers]

    def accept(self, answers: list[Any]) -> bool:
        return self._inlet.accept(answers)

    def usage(self) -> Usage:
        fused = sorted(self._program.fuser.used) if self._program.fuser else []
        return Usage(self._batcher.steps, self._batcher.slot_steps, self.device.held_bytes(), fused)

    def start_tap(self) -> None:
        if self.engine:
            self.engine.tap = Tap(self._table)

    def tapped(self) -> dict[int | None, np.ndarray]:
        return self.engine.tap.rows() if self.engine and self.engine.tap else {}

    def start_recording(self, turns: Path | None) -> None:
        if self.engine:
            burst = self._probed.traits.burst
            self.engine.recorder = Recorder(self.device.stream, self._batcher, self._table, self._plan, burst, turns)

    def stop_recording(self) -> Recording | None:
        if not (self.engine and self.engine.recorder):
            return None
        recorder, self.engine.recorder = self.engine.recorder, None
        return recorder.recording()

    def close(self) -> None:
        """Let the device finish, and give up other processes' memory."""
        self.device.activate()
        if self.device.stream is not None:
            self.device.stream.synchronize()
        if self._outlet:
            self._outlet.close()

    def _load_program(self) -> Program:
        assignment, settings = self._assignment, self._settings
        if settings.hf_name:
            from stepline.workers.hf.program import LanguageProgram  # Imports transformers, which may be absent.

            return LanguageProgram(assignment, self.device)
        model = Retokenizer(*assignment.between) if assignment.between else load_model(settings, assignment.seed)
        return Program(model, settings, self.device, place(model, self.device.torch_device, settings.dtype))

    def _reader(self, plan: Blueprint, lane: int) -> Reader:
        if not plan.inlet.joins(lane, self._assignment.replica):
            return NoRing()
        return (CudaReader if plan.gpu_lanes[lane] else HostReader)(plan.inlet.ring)

    def _step_batcher(self, plan: Blueprint, table: Seats) -> StepBatcher:
        program, probed, stage = self._program, self._probed, self._assignment.index
        if probed.trial is None or probed.idle is None:
            raise TypeError("a per: query stage does not step")
        unroller = Unroller(program, probed, probed.trial, probed.idle, stage, plan.checks_tokens)
        return StepBatcher(program, probed, unroller, plan, table, stage)

    def _use_graphs(self, batcher: StepBatcher, stream: torch.cuda.Stream) -> bool:
        runner = GraphRunner(
            batcher.work, batcher.warm_up, stream, batcher.idle_plan(), self._plan.slots, self._plan.costs
        )
        try:
            runner.capture_ahead()
        except CaptureError as error:
            self._probed.notes.append(f"runs without CUDA graphs, which is slower, because {error}")
            self._program.fuser = None
            return False
        if not self._probed.random:
            eager, replayed = (self._sample_chunk(batcher, each) for each in (batcher.runner, runner))
            if eager and row_distances(eager, replayed).max() > tolerance(self._program.dtype or torch.float32):
                raise ModelError(
                    "its CUDA graph gives other results than its eager step. A graph replays only GPU work, so look "
                    "for a Python value that changes between steps, or for tensors that the step keeps on the CPU"
                )
        batcher.runner = runner
        return True

    def _sample_chunk(self, batcher: StepBatcher, runner: Any) -> list[torch.Tensor]:
        plan = batcher.idle_plan()
        # One real step only: the idle state is known to be good for one, and more could run a counter off its table.
        plan[TARGET], plan[COUNT] = pool.RESERVED, 1
        block, _ = runner.run(plan, False)
        state = batcher.pool.gather(self.device.upload(np.array([pool.RESERVED])))
        outputs = [] if block is None else tensors(unpack(block.clone(), self._probed.traits.gives, (1, len(block))))
        return [*outputs, *(leaf for path, leaf in state.items() if path.startswith("state"))]


def _warm_triton() -> None:
    """Before its first kernel, Triton hashes its own library. That can go on while CUDA starts and the model loads."""
    with suppress(Exception):  # The fuser reports a Triton that is absent or broken.
        from triton.runtime.cache import triton_key

        threading.Thread(target=triton_key, daemon=True).start()
