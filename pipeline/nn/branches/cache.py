"""Choosing, call by call, between a graph and the loop, and bounding what the graphs cost."""

from collections import Counter
from collections.abc import Hashable
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from stepline.nn import gpu
from stepline.nn.branches.loop import Loop
from stepline.nn.branches.planner import Plan, Planner, planning
from stepline.nn.watch import Opaque, is_plain

MOST_PLANS = 16
MOST_AWAITING_BACKWARD = 4
PATIENCE = 2
"""How often a kind of call runs as the loop before it is planned. Lazy set-up is over by then."""
_MOST_PATIENCE = 4096
_MOST_COUNTED = 1024
_REST = 127  # A prime, so that calls which alternate all get their look.


class Cache(Opaque):
    def __init__(self) -> None:
        self._plans: dict[Hashable, list[Plan]] = {}
        self._misses: Counter[int] = Counter()
        self._patience = PATIENCE
        self._clock = count()
        self._rest = 0
        self._graphed: set[Hashable] = set()  # How the calls that have graphs look at a glance.

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()  # Copies and saved modules start afresh.

    def is_resting(self, inputs: tuple[Any, ...]) -> bool:
        """Whether to take the loop without a look. Where no graph pays, the loop may be so short that a look shows."""
        self._rest -= 1
        return self._rest > 0 and not (self._graphed and _glance(inputs) in self._graphed)

    def call(self, loop: Loop, inputs: tuple[Any, ...]) -> Any:
        streams = _streams_on(inputs[0].device) if inputs and isinstance(inputs[0], Tensor) else None
        if streams is None or planning.active or (key := _key(loop, inputs, streams)) is None:
            return loop(inputs)
        with streams:
            plan = self._find(key)
            if plan and plan.recording:
                return plan.recording(inputs)
            if plan is None and self._is_due(key):
                result, plan = Planner(loop, inputs, streams, lambda: hash(_key(loop, inputs, streams))).run()
                self._add(key, plan, streams.budget)
                if plan.recording:
                    self._graphed.add(_glance(inputs))
                streams.tidy()
                return result
            if plan:
                self._rest = _REST
        return loop(inputs)

    def explain(self) -> list[str]:
        return [plan.description for plan in self._all()]

    def drop_stale(self) -> None:
        self._keep([plan for plan in self._all() if plan.watch and plan.watch.holds()])
        self._rest = 0

    def _find(self, key: Hashable) -> Plan | None:
        for plan in reversed(self._plans.get(key, ())):  # Newest first: an older one may never hold again.
            if not plan.busy and (plan.watch is None or plan.watch.holds()):
                plan.used = next(self._clock)
                return plan
        return None

    def _is_due(self, key: Hashable) -> bool:
        if sum(plan.busy for plan in self._plans.get(key, ())) >= MOST_AWAITING_BACKWARD:
            return False
        if len(self._misses) > _MOST_COUNTED:
            self._misses.clear()
        self._misses[hash(key)] += 1
        # Inside a backward pass, as under reentrant checkpointing, a capture's own backward would run others' nodes.
        return self._misses[hash(key)] > self._patience and torch._C._current_graph_task_id() == -1

    def _add(self, key: Hashable, plan: Plan, budget: int) -> None:
        del self._misses[hash(key)]
        plan.used = next(self._clock)
        self._plans.setdefault(key, []).append(plan)
        plans = sorted(self._all(), key=lambda plan: plan.used)
        if crowded := len(plans) > MOST_PLANS or sum(plan.bytes for plan in plans) > budget:
            # Shapes or settings keep changing. Plan ever more rarely, so that it never costs more than it saves.
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
        while crowded:
            del plans[0]
            crowded = sum(plan.bytes for plan in plans) > budget
        self._keep(plans)

    def _all(self) -> list[Plan]:
        return [plan for plans in self._plans.values() for plan in plans]

    def _keep(self, wanted: list[Plan]) -> None:
        kept = {key: [plan for plan in plans if plan in wanted] for key, plans in self._plans.items()}
        self._plans = {key: plans for key, plans in kept.items() if plans}


@cache
def _streams_on(device: torch.device) -> gpu.Streams | None:
    """One set for every Branches on the device, since each stream costs a cuBLAS workspace."""
    return gpu.streams_on(device)


def _key(loop: Loop, inputs: tuple[Any, ...], streams: gpu.Streams) -> Hashable | None:
    """Equal for calls that one plan may serve; None for a call that only the loop can."""
    if not all(map(is_plain, inputs)) or _intercepted() or streams.capturing():
        return None
    layouts = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs]
    return loop, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), gpu.settings(streams.device), *layouts


def _glance(inputs: tuple[Any, ...]) -> Hashable:
    return (inputs[0].numel(), torch.is_grad_enabled()) if inputs and isinstance(inputs[0], Tensor) else None


def _intercepted() -> bool:
    """Whether something is observing or transforming the operations, and so has to see each of them."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch.is_anomaly_enabled()
        or forward_ad._current_level >= 0
        or parametrize._cache_enabled
        or (
            torch._C._len_torch_function_stack()
            and not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
        )
    )
