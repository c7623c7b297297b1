"""Running all the start-up checks on a model, and learning what it gives for a given type of input."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from stepline.ipc.control import ModelSpec
from stepline.ipc.layout import Layout
from stepline.workers.checks.batches import QUERIES, BatchCheck, batch_results
from stepline.workers.checks.casts import first_trial, with_casts
from stepline.workers.checks.history import History
from stepline.workers.checks.rows import ModelComparer, RowCheck
from stepline.workers.checks.tolerance import coarsest
from stepline.workers.checks.tracing import Tracer, eagerly
from stepline.workers.checks.trial import BATCH_SIZES, Trial, all_results, sample
from stepline.workers.errors import USE_KV, ModelError, refusing, summary
from stepline.workers.models.adapters import StateOnSelf
from stepline.workers.models.batch import BatchModel
from stepline.workers.models.kinds import Call, Model, StepModel
from stepline.workers.models.kv import PAGE, page_bytes
from stepline.workers.values import layout_of, tensors

_NEEDS_ONE_VALUE = re.compile("cannot be converted to Scalar|one element tensors|a single element|more than one value")
_QUERY_LENGTHS = (16, 256, 4096)
_RANDOM = "draws from torch's global generator, so its results will not repeat"
_GLOBAL_DRAWS = f"{_RANDOM}; take rng instead"
_NO_PADDING = "is changed by padding, so only inputs of equal length run together"
# The steps in a batch that are enough for full-speed matrix products, where a step's activations are of the usual size.
# A larger batch would only mix more lengths.
_GPU_BATCH_STEPS, _CPU_BATCH_STEPS = 4096, 2048
_USUAL_ACTIVATION, _MOST_FACTOR = 2048, 64


@dataclass(frozen=True)
class Probed:
    spec: ModelSpec
    notes: list[str]
    draws_globally: bool


@dataclass(frozen=True)
class ProbedSteps(Probed):
    trial: Trial
    rows: RowCheck
    idle: Call
    """One row of input and state that the model is known to accept, for the rows that pad a batch."""


@dataclass(frozen=True)
class ProbedBatches(Probed):
    check: BatchCheck | None
    """None under `per: query`, where there is neither padding nor a neighbour."""
    comparer: ModelComparer


class Prober:
    """Probes one model. It may be given several types of input, until one fits."""

    def __init__(self, model: Model) -> None:
        self._model = model
        is_stepped = isinstance(model, StepModel) and not model.is_trusted
        is_watched = is_stepped or (isinstance(model, BatchModel) and model.is_watched)
        self._history = History(model.module if is_watched else None)

    def probe(self, takes: Layout, fuser: Any = None, extremes: bool = True) -> Probed:
        """`fuser` is installed in the model if it gives the plain results."""
        model, hint = self._model, ""
        model.fuser = None
        if isinstance(model, StepModel) and isinstance(model.adapter, StateOnSelf):
            # An unlisted attribute keeps its one row, which often breaks a step before its change can be seen.
            hint = " (is every attribute that step changes listed under state:?)"
        elif model.settings.per == "batch":
            hint = ", called as forward(xs, lengths)"
        try:
            with refusing(f"the model fails on input of type {takes}{hint}"), _explaining_single_values(), eagerly():
                if isinstance(model, StepModel):
                    return self._probe_steps(model, takes, fuser, extremes)
                assert isinstance(model, BatchModel)
                return self._probe_whole(model, takes, fuser, extremes)
        finally:
            torch.seed()

    def _probe_steps(self, model: StepModel, takes: Layout, fuser: Any, extremes: bool) -> ProbedSteps:
        first = first_trial(model, takes)
        with model.scope():
            self._history.refuse_changes(partial(all_results, model), [first.calls[0], first.calls[-1].rows([2, 1])])
        before = model.device.rng_state()
        trial = Trial(model, takes, BATCH_SIZES[1])
        draws_globally = not torch.equal(before, model.device.rng_state())
        trial.check_types()
        trial.check_aliases()
        if (first.gives, first.burst) != (trial.gives, trial.burst):
            raise ModelError(f"the output's type depends on the batch size: {first.gives}, then {trial.gives}")

        rows, notes = RowCheck(model, draws_globally, self._history), [_GLOBAL_DRAWS] if draws_globally else []
        if not model.is_trusted:
            rows.at_start(trial, trial.bounds, extremes)
            if fuser and not _try_fusing(model, trial, rows, fuser):
                notes.append("runs its plain cells, because the fused ones gave other results")
        spec = ModelSpec(
            takes=takes,
            gives=trial.gives,
            bounds=model.token_bounds(trial.bounds),
            whole_input=model.reads_whole_input,
            burst=trial.burst,
            has_emit=trial.last.emit is not None or model.has_flush,
            flush_width=trial.flush_width,
            uses_rng=model.uses_rng,
            operations=trial.operations,
            state_bytes=sum(leaf[0].nbytes for leaf in trial.fresh.values()),
            kv_step_bytes=page_bytes(model.attention or ()) // PAGE,
            most_steps=trial.most_steps,
            position_table=trial.position_table,
        )
        return ProbedSteps(spec, notes, draws_globally, trial, rows, trial.calls[-1].rows([0]))

    def _probe_whole(self, model: BatchModel, takes: Layout, fuser: Any, extremes: bool) -> ProbedBatches:
        before = model.device.rng_state()
        spec, length = self._first_call(model, takes)
        draws_globally = not torch.equal(before, model.device.rng_state())
        if not model.takes_batches:
            comparer = self._probe_queries(model, takes, length, draws_globally)
            return ProbedBatches(spec, [_GLOBAL_DRAWS] if draws_globally else [], draws_globally, None, comparer)

        check = BatchCheck(model, takes, length, draws_globally, self._history)
        check.at_start(spec.bounds, extremes)
        # At these sizes the fused kernels beat cuBLAS only in float32, where that leaves the tensor cores idle.
        model.fuser = fuser if coarsest(model.dtype) == torch.float32 else None
        # A model with smaller activations needs more steps to keep the device as busy.
        factor = 2 ** int(math.log2(min(max(_USUAL_ACTIVATION / check.widest_activation, 1), _MOST_FACTOR)))
        steps = factor * (_GPU_BATCH_STEPS if model.device.stream else _CPU_BATCH_STEPS)
        notes = [_RANDOM] if check.is_random else []
        if model.settings.pad == "auto" and not check.pads:
            notes.append(_NO_PADDING)
        return ProbedBatches(
            replace(spec, batch_steps=steps, is_random=check.is_random), notes, draws_globally, check, check
        )

    def _probe_queries(self, model: BatchModel, takes: Layout, length: int, draws_globally: bool) -> ModelComparer:
        """Under `per: query`, only Python state can lead from one query to another."""
        comparer = ModelComparer(model, draws_globally, partial(batch_results, model), self._history)
        if model.is_watched:
            queries = Call(sample(takes, 2, length, model.device.torch_device), {})
            with model.scope():
                self._history.refuse_changes(partial(batch_results, model), [queries.rows([0]), queries.rows([1])])
            comparer.remember(queries.rows([0]))
        return comparer

    def _first_call(self, model: BatchModel, takes: Layout) -> tuple[ModelSpec, int]:
        """What the model gives, and a length of input that it accepts."""
        device, n = model.device.torch_device, QUERIES if model.takes_batches else 1

        def attempt(length: int) -> ModelSpec:
            xs = sample(takes, n, length, device)
            lengths = torch.full((n,), length, device=device) if model.takes_batches else None
            with model.scope(), Tracer(tensors(xs)) as tracer:
                result = model.forward(xs, lengths)
            gives, gives_one = layout_of(result.ys, result.shape), model.takes_batches and result.lengths is None
            return ModelSpec(takes, gives, tracer.bounds, whole_input=True, gives_one=gives_one)

        # A convolution refuses a sequence shorter than its kernel, and a position table one that is too long.
        errors = []
        for length in (min(each, model.settings.max_input or each) for each in (*_QUERY_LENGTHS, 2)):
            try:
                return with_casts(model, takes, partial(attempt, length)), length
            except (RuntimeError, ValueError, IndexError) as error:
                errors.append(error)
        raise errors[0]


@contextmanager
def _explaining_single_values() -> Iterator[None]:
    """Explain torch's error for a model that was written for a batch of one."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        if not _NEEDS_ONE_VALUE.search(str(error)):
            raise
        raise ModelError(
            "the model reads a tensor as one number, as t.item(), int(t) and `if t` do, but it has one for each row "
            f"of the batch ({summary(error)}). Keep it a tensor: choose with torch.where, and index with "
            f"cache[torch.arange(len(t)), t]. {USE_KV}"
        ) from error


def _try_fusing(model: StepModel, trial: Trial, rows: RowCheck, fuser: Any) -> bool:
    call, found = trial.calls[-1], []
    model.fuser = fuser
    for fused in (False, True):
        torch.manual_seed(0)
        with model.scope(fused):
            found.append(all_results(model, call.copy()))
    with model.scope():
        differing = [
            rows.differs_beyond_rounding(call.rows([row]), *({k: v[[row]] for k, v in each.items()} for each in found))
            for row in range(trial.n)
        ]
    if sum(map(bool, differing)) > trial.n / 2:
        model.fuser = None
    return model.fuser is not None
