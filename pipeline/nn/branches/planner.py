"""Deciding how one kind of call will run: audit it, capture the candidates, keep the fastest that is faithful."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stepline.nn import gpu
from stepline.nn.audit import Audit, address
from stepline.nn.branches import rewrite
from stepline.nn.branches.agreement import agree
from stepline.nn.branches.loop import Loop, join
from stepline.nn.branches.recording import Recording
from stepline.nn.branches.rig import Rig
from stepline.nn.watch import Watch
from stepline.workers.cuda.graphs import CaptureError

_log = logging.getLogger(__name__)

MOST_STREAMS = 8


class _Planning(threading.local):
    active = False


planning = _Planning()


@dataclass(eq=False)
class Plan:
    description: str
    watch: Watch | None
    """The plan stands while this holds. Without one it stands for good."""
    recording: Recording | None = None
    bytes: int = 0
    used: int = 0

    @property
    def busy(self) -> bool:
        return self.recording is not None and self.recording.busy


class Planner:
    def __init__(self, loop: Loop, inputs: Sequence[Tensor], streams: gpu.Streams, look_up: Callable[[], object]):
        """`look_up` does what each call has to do to find its plan."""
        self._look_up = look_up
        self._loop, self._inputs, self._streams = loop, inputs, streams
        self._audit = Audit(loop.modules, inputs)
        self._touched: list[set[int]] = []
        self._generator_before = streams.generator().get_state()

    def run(self) -> tuple[Any, Plan]:
        """Make the call as the loop, and return its result with a plan for the calls to come."""
        with gpu.autocast(self._streams.device, gpu.settings(self._streams.device)[0]):
            return self._run()

    def _run(self) -> tuple[Any, Plan]:
        outputs = []
        for module, x in self._loop.pairs(self._inputs):
            outputs.append(self._audit.run(module, x))
            self._touched.append(self._audit.touched)
        result = join(outputs, self._loop.dim)

        watch = None if self._audit.restless else self._audit.watch
        size = self._audit.bytes * (2 if torch.is_grad_enabled() else 1) + sum(x.nbytes for x in self._inputs)
        try:
            self._check(result, size)
            with self._rehearsing():
                how, recording = self._choose(tree_leaves(result))
            plan = Plan(f"{self._title()}: {how}", watch, recording, size)
        except Exception as error:  # The loop has just run, so whatever failed here is no fault of the caller's.
            _log.debug("no graph for %s", self._title(), exc_info=True)
            plan = Plan(f"{self._title()}: plain loop, because {error}".partition("\n")[0], watch)
        _log.info("Branches, %s", plan.description)
        return result, plan

    def _check(self, result: Any, size: int) -> None:
        outputs = tree_leaves(result)
        if self._audit.obstacle:
            raise CaptureError(self._audit.obstacle)
        if not all(isinstance(y, Tensor) and y.device == self._streams.device for y in outputs):
            raise CaptureError(f"it returns something other than tensors on {self._streams.device}")
        addresses = {address(y) for y in outputs}
        if len(addresses) < len(outputs) or addresses & set(map(address, [*self._inputs, *self._audit.watch.tensors])):
            raise CaptureError("an output shares memory with an input, a weight or another output")
        if size > self._streams.budget:
            raise CaptureError("a graph would hold too much memory")

    def _choose(self, expected: list[Tensor]) -> tuple[str, Recording]:
        inputs, seconds = self._inputs, self._streams.seconds
        rig = Rig(self._loop, inputs, self._audit, self._streams, self._lanes())
        plain = Recording(rig, rewrite.NOTHING)
        outputs, gradients = self._sample(plain)
        if not agree(outputs, expected, gradients=False):
            raise CaptureError("its graph gave other results")

        # Without the host's share, the graph's backward is a lower bound on the loop's.
        loop_seconds = seconds(lambda: self._loop(inputs)) + plain.backward_seconds(bare=True)
        candidates = [(plain.seconds(inputs), "one graph", plain)]
        for script in [] if gpu.wants_repeatability() else rewrite.scripts(rig.traces, rig.sources):
            try:
                recording = Recording(rig, script)
                its_outputs, its_gradients = self._sample(recording)
            except Exception:  # Triton may be missing, or its compiler, or memory.
                _log.debug("%s failed", script.name, exc_info=True)
                continue
            if agree(its_outputs, outputs, gradients=False) and agree(its_gradients, gradients, gradients=True):
                candidates.append((recording.seconds(inputs), f"one graph, {script.name}", recording))
        _log.debug("loop at least %.0f µs, %s", loop_seconds * 1e6, [(name, t * 1e6) for t, name, _ in candidates])
        best_seconds, name, best = min(candidates, key=lambda candidate: candidate[0])
        overhead = seconds(lambda: (self._look_up(), self._audit.watch.holds()))
        if best_seconds + 3 * overhead >= loop_seconds:  # Among other work, with cold caches, it costs that much more.
            raise CaptureError("a graph measured no faster")
        return name, best

    def _lanes(self) -> list[int]:
        """Each branch's stream, from 1. Branches that use a buffer which one of them writes keep their order."""
        written = set(map(address, self._audit.written))
        ordered = [bool(touched & written & set().union(*self._others(i))) for i, touched in enumerate(self._touched)]
        return [1 + (ordered.index(True) if tied else i) % MOST_STREAMS for i, tied in enumerate(ordered)]

    def _others(self, branch: int) -> list[set[int]]:
        return self._touched[:branch] + self._touched[branch + 1 :]

    def _sample(self, recording: Recording) -> tuple[list[Tensor], list[Tensor]]:
        """Outputs and gradients from the state in which the audited call began."""
        self._restore(self._audit.written, self._generator_before)
        return recording.sample(self._inputs)

    @contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """Runs in here leave no trace in buffers or in the random generator."""
        values = {tensor: tensor.clone() for tensor in self._audit.written}
        generator = self._streams.generator().get_state()
        planning.active = True
        try:
            # Backward then runs in this thread, whose cuBLAS workspaces are the pinned ones.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            planning.active = False
            self._restore(values, generator)

    def _restore(self, values: dict[Tensor, Tensor], generator: Tensor) -> None:
        for tensor, value in values.items():
            tensor.data.copy_(value)  # Through `.data`, or the audited call's backward would see a new version.
        if self._audit.draws:
            self._streams.generator().set_state(generator)

    def _title(self) -> str:
        shapes = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in self._inputs)
        return f"{shapes} {'with' if torch.is_grad_enabled() else 'without'} gradients"
