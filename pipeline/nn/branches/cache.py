"""Choosing between a CUDA graph and the plain loop for each call, and bounding what the graphs cost.

Calls with the same shapes, dtypes and modes have the same *signature*. Once a signature has come often enough, the
`Planner` observes a call, captures the candidates, and keeps the fastest that gives the loop's results.
"""

import logging
import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from stepline.nn import gpu
from stepline.nn.branches.context import CaptureContext, join, run_loop
from stepline.nn.branches.graphs import BranchGraphs
from stepline.nn.branches.rewrite import find_rewrites
from stepline.nn.capture_check import CaptureCheck, address
from stepline.workers.checks.mutation import StateGuard, Unguarded
from stepline.workers.checks.tolerance import agree_in_norm
from stepline.workers.cuda.graphs import CaptureError
from stepline.workers.torch_internals import backward_pass_id, operations_are_intercepted, tree_leaves
from stepline.workers.values import dtype_name, is_plain

_log = logging.getLogger(__name__)

MOST_PLANS = 16
MOST_AWAITING_BACKWARD = 4
WARMUP_CALLS = 2
"""How often a signature runs as the loop before it is planned. Lazy set-up is over by then."""
_MOST_WARMUP_CALLS = 4096
_MOST_COUNTED = 1024
_SKIPPED_LOOKUPS = 127  # It is a prime, so that signatures which alternate all get looked up in time.

Modules = tuple[nn.Module, ...]


class _Planning(threading.local):
    active = False
    """This thread is capturing a Branches, so one that is nested in it runs as the loop."""


_planning = _Planning()


@dataclass(eq=False)
class Plan:
    """How the calls of one signature run: on `graphs`, or as the loop if there are none."""

    description: str
    guard: StateGuard | None
    """The plan is valid while this holds. Without a guard it is always valid."""
    graphs: BranchGraphs | None = None
    bytes: int = 0
    last_used: int = 0

    @property
    def busy(self) -> bool:
        return self.graphs is not None and self.graphs.busy


class Cache(Unguarded):
    """The plans of one Branches. Files written by `torch.save` name this class, so it must stay where it is."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, list[Plan]] = {}
        self._misses: Counter[int] = Counter()
        self._warmup_calls = WARMUP_CALLS
        self._clock = count()
        self._skips = 0
        self._graphed: set[Hashable] = set()  # The rough signatures of the calls that have graphs.

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()  # Copies and saved modules start without plans.

    def skips_lookup(self, inputs: tuple[Any, ...]) -> bool:
        """Whether to run the loop at once. Where no graph pays, the loop may be so short that a lookup slows it."""
        self._skips -= 1
        return self._skips > 0 and not (self._graphed and _rough_signature(inputs) in self._graphed)

    def call(self, modules: Modules, dim: int | None, inputs: tuple[Any, ...]) -> Any:
        streams = _streams_on(inputs[0].device) if inputs and isinstance(inputs[0], Tensor) else None
        if streams is None or _planning.active or (signature := _signature(modules, dim, inputs, streams)) is None:
            return run_loop(modules, dim, inputs)
        with streams:
            plan = self._find(signature)
            if plan and plan.graphs:
                return plan.graphs(inputs)
            if plan is None and self._is_due(signature):
                with gpu.autocast(streams.device, gpu.autocast_dtype(streams.device)):
                    result, plan = Planner(modules, dim, inputs, streams).run()
                self._add(signature, plan, streams)
                if plan.graphs:
                    self._graphed.add(_rough_signature(inputs))
                streams.empty_cache()
                return result
            if plan:
                self._skips = _SKIPPED_LOOKUPS
        return run_loop(modules, dim, inputs)

    def explain(self) -> list[str]:
        return [plan.description for plan in self._all()]

    def drop_stale(self) -> None:
        self._keep([plan for plan in self._all() if plan.guard and plan.guard.holds()])
        self._skips = 0

    def _find(self, signature: Hashable) -> Plan | None:
        for plan in reversed(self._plans.get(signature, ())):  # Newest first: an older one may never hold again.
            if not plan.busy and (plan.guard is None or plan.guard.holds()):
                plan.last_used = next(self._clock)
                return plan
        return None

    def _is_due(self, signature: Hashable) -> bool:
        if sum(plan.busy for plan in self._plans.get(signature, ())) >= MOST_AWAITING_BACKWARD:
            return False
        if len(self._misses) > _MOST_COUNTED:
            self._misses.clear()
        self._misses[hash(signature)] += 1
        # Inside a backward pass, as under reentrant checkpointing, a capture's own backward would run others' nodes.
        return self._misses[hash(signature)] > self._warmup_calls and backward_pass_id() == -1

    def _add(self, signature: Hashable, plan: Plan, streams: gpu.Streams) -> None:
        del self._misses[hash(signature)]
        plan.last_used = next(self._clock)
        self._plans.setdefault(signature, []).append(plan)
        plans = sorted(self._all(), key=lambda plan: plan.last_used, reverse=True)
        if (kept := streams.how_many_fit([plan.bytes for plan in plans], MOST_PLANS)) < len(plans):
            # Shapes or settings keep changing. Plan ever more rarely, so that it never costs more than it saves.
            self._warmup_calls = min(4 * self._warmup_calls, _MOST_WARMUP_CALLS)
            self._keep(plans[:kept])

    def _all(self) -> list[Plan]:
        return [plan for plans in self._plans.values() for plan in plans]

    def _keep(self, wanted: list[Plan]) -> None:
        kept = {signature: [plan for plan in plans if plan in wanted] for signature, plans in self._plans.items()}
        self._plans = {signature: plans for signature, plans in kept.items() if plans}


class Planner:
    """Makes the plan for one signature, from one real call."""

    def __init__(self, modules: Modules, dim: int | None, inputs: Sequence[Tensor], streams: gpu.Streams) -> None:
        self._modules, self._dim, self._inputs, self._streams = modules, dim, inputs, streams
        self._check = CaptureCheck(modules, inputs)
        self._generator_before = streams.generator().get_state()

    def run(self) -> tuple[Any, Plan]:
        """Make the call as the loop, and return its result with a plan for the calls to come."""
        check, inputs = self._check, self._inputs
        outputs = [check.run(module, inputs[branch % len(inputs)]) for branch, module in enumerate(self._modules)]
        result = join(outputs, self._dim)

        shapes = ", ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in inputs)
        title = f"{shapes} {'with' if torch.is_grad_enabled() else 'without'} gradients"
        guard = None if check.changes_state else check.guard
        size = check.bytes * (2 if torch.is_grad_enabled() else 1) + sum(x.nbytes for x in inputs)
        try:
            self._require_capturable(tree_leaves(result), size)
            with self._without_side_effects():
                how, graphs = self._fastest(tree_leaves(result))
            plan = Plan(f"{title}: {how}", guard, graphs, size)
        except Exception as error:  # The loop has just run, so whatever failed here is no fault of the caller's.
            _log.debug("no graph for %s", title, exc_info=True)
            plan = Plan(f"{title}: plain loop, because {error}".partition("\n")[0], guard)
        _log.info("Branches, %s", plan.description)
        return result, plan

    def _require_capturable(self, outputs: list[Any], size: int) -> None:
        if self._check.blocker:
            raise CaptureError(self._check.blocker)
        if not all(isinstance(y, Tensor) and y.device == self._streams.device for y in outputs):
            raise CaptureError(f"it returns something other than tensors on {self._streams.device}")
        addresses = {address(y) for y in outputs}
        if len(addresses) < len(outputs) or addresses & set(map(address, [*self._inputs, *self._check.guard.tensors])):
            raise CaptureError("an output shares memory with an input, a weight or another output")
        if size > self._streams.budget:
            raise CaptureError("a graph would hold too much memory")

    def _fastest(self, expected: list[Tensor]) -> tuple[str, BranchGraphs]:
        modules, dim, inputs, streams = self._modules, self._dim, self._inputs, self._streams
        agree = partial(agree_in_norm, autocast=gpu.autocast_dtype(streams.device))
        context = CaptureContext(modules, dim, inputs, self._check, streams)
        plain = BranchGraphs(context, None)
        outputs, gradients = self._sample(plain)
        if not agree(outputs, expected, gradients=False):
            raise CaptureError("its graph gave other results")

        # Without the host's share, the graph's backward is a lower bound on the loop's.
        loop_seconds = streams.seconds(lambda: run_loop(modules, dim, inputs)) + plain.backward_seconds(bare=True)
        candidates = [(plain.seconds(inputs), "one graph", plain)]
        for name, rewrite in () if gpu.is_deterministic() else find_rewrites(context.traces, context.sources):
            try:
                graphs = BranchGraphs(context, rewrite)
                its_outputs, its_gradients = self._sample(graphs)
            except Exception:  # Triton may be missing, or its compiler, or memory.
                _log.debug("%s failed", name, exc_info=True)
                continue
            if agree(its_outputs, outputs, gradients=False) and agree(its_gradients, gradients, gradients=True):
                candidates.append((graphs.seconds(inputs), f"one graph, {name}", graphs))
        _log.debug("loop at least %.0f µs, %s", loop_seconds * 1e6, [(name, t * 1e6) for t, name, _ in candidates])
        best_seconds, name, best = min(candidates, key=lambda candidate: candidate[0])
        lookup = streams.seconds(lambda: (hash(_signature(modules, dim, inputs, streams)), self._check.guard.holds()))
        if best_seconds + 3 * lookup >= loop_seconds:  # Among other work, with cold caches, it costs that much more.
            raise CaptureError("a graph measured no faster")
        return name, best

    def _sample(self, graphs: BranchGraphs) -> tuple[list[Tensor], list[Tensor]]:
        """Outputs and gradients from the state in which the real call began."""
        self._restore(self._check.written, self._generator_before)
        return graphs.sample(self._inputs)

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Undo what runs inside do to the modules' buffers and to the random generator."""
        values = {tensor: tensor.clone() for tensor in self._check.written}
        generator = self._streams.generator().get_state()
        _planning.active = True
        try:
            # Backward then runs in this thread, whose cuBLAS workspaces are the pinned ones.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _planning.active = False
            self._restore(values, generator)

    def _restore(self, values: dict[Tensor, Tensor], generator: Tensor) -> None:
        for tensor, value in values.items():
            tensor.data.copy_(value)  # Without `.data`, the real call's backward would see a new version.
        if self._check.draws:
            self._streams.generator().set_state(generator)


@cache
def _streams_on(device: torch.device) -> gpu.Streams | None:
    """One set for every Branches on the device, since each stream costs a cuBLAS workspace."""
    return gpu.streams_on(device)


def _signature(modules: Modules, dim: int | None, inputs: Sequence[Any], streams: gpu.Streams) -> Hashable | None:
    """A value that is equal for calls that one plan may serve, or None for a call that only the loop can."""
    if not all(map(is_plain, inputs)) or operations_are_intercepted() or streams.is_capturing():
        return None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), gpu.autocast_dtype(streams.device)
    layouts = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs]
    return modules, dim, modes, gpu.backend_settings(), *layouts


def _rough_signature(inputs: tuple[Any, ...]) -> Hashable:
    return (inputs[0].numel(), torch.is_grad_enabled()) if inputs and isinstance(inputs[0], Tensor) else None
