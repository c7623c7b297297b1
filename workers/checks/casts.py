"""Finding the casts that a model needs: none if it runs as written, and else only those without which it raises."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stepline.ipc.layout import Layout
from stepline.workers.checks.counters import Accumulators, refuse_rounded_counters, stalls
from stepline.workers.checks.trial import BATCH_SIZES, Trial, all_results
from stepline.workers.errors import ModelError, is_fatal
from stepline.workers.models.kinds import Model, StepModel
from stepline.workers.models.precision import (
    CastOnError,
    CastOnErrorInScript,
    Precision,
    cast_before_rnns,
    holds,
    writes_in_place,
)
from stepline.workers.torch_internals import tensors_in
from stepline.workers.values import dtype_name, named

T = TypeVar("T")

# Operations that only move values, or only look at a tensor's shape or place.
_MOVES = {
    *("__getitem__", "__setitem__", "cat", "chunk", "clone", "contiguous", "copy", "detach", "expand", "flatten"),
    *("gather", "index_copy", "index_put", "index_select", "masked_fill", "movedim", "narrow", "permute", "reshape"),
    *("roll", "scatter", "select", "split", "squeeze", "stack", "transpose", "unbind", "unflatten", "unsqueeze"),
    *("view", "where", "T", "mT"),
}
_LOOKS = {"__len__", "dim", "size", "numel", "shape", "ndim", "device", "is_cuda", "is_cpu", "is_floating_point"}


def with_casts(model: Model, takes: Layout, attempt: Callable[[], T], wide: Collection[str] = ()) -> T:
    """The result of `attempt`, which runs the model, under the fewest casts that let it. `wide` state is float32."""
    precision = model.precision = Precision(model.dtype, is_chosen=model.settings.dtype is not None)
    precision.pinned = dict.fromkeys(wide, torch.float32)
    if model.dtype and not model.has_weights:
        _convert_inputs(precision, takes)
    try:
        return attempt()
    except Exception as error:
        if isinstance(error, ModelError) or is_fatal(error):
            raise
    cast_before_rnns(model.module)
    precision.mode = CastOnError(model.dtype)
    try:
        return attempt()
    except RuntimeError as error:
        if "TorchScript" not in str(error):
            raise
    precision.mode = CastOnErrorInScript(model.dtype)
    return attempt()


def _convert_inputs(precision: Precision, takes: Layout) -> None:
    """A model without weights has only its input for `dtype:` to apply to."""
    floats = [field for field in takes.fields if field.is_float]
    name = dtype_name(precision.dtype or torch.float32)
    if name != "float64" and any(field.dtype == "float64" for field in floats):
        raise ModelError(f"dtype: {name} would round its float64 input, and it has no weights to convert; remove dtype")
    if not floats and name not in ("float32", "float64"):
        raise ModelError(f"dtype: {name} cannot apply, as it has neither weights nor float input; remove dtype")
    precision.inputs = {field.name for field in floats}


def first_trial(model: StepModel, takes: Layout) -> Trial:
    """A trial under the casts that the model keeps from now on. Its counters keep float32, or it is refused."""
    trial = _settled_trial(model, takes, wide=())
    if model.is_trusted or not (model.settings.dtype and model.dtype and model.dtype.itemsize == 2):
        return trial
    accumulators = Accumulators(model, trial)
    if any(trial.fresh[path].itemsize == 2 for path in accumulators.paths):
        wide = [path for path in accumulators.paths if trial.fresh[path].itemsize <= 4]
        trial = _settled_trial(model, takes, wide)
    if rounded := accumulators.rounded(trial):
        raise stalls(rounded[0], model.dtype)
    refuse_rounded_counters(model, trial, accumulators)
    return trial


def _settled_trial(model: StepModel, takes: Layout, wide: Collection[str]) -> Trial:
    def attempt() -> Trial:
        torch.manual_seed(0)
        return Trial(model, takes, BATCH_SIZES[0])

    trial = with_casts(model, takes, attempt, wide)
    precision = model.precision
    if isinstance(precision.mode, CastOnError) and model.dtype:
        trial = _convert_ahead(model, model.dtype, trial, attempt)
    while _settle_state(model, trial):
        trial = attempt()
    # The mode costs time on a CPU. A model that branches on a value keeps it, for the branches that no trial took.
    if isinstance(mode := precision.mode, CastOnError) and not trial.has_scalars:
        precision.mode = nullcontext()
        try:
            return attempt()
        except (RuntimeError, ValueError):
            precision.mode = mode
    return trial


def _convert_ahead(model: StepModel, dtype: torch.dtype, trial: Trial, attempt: Callable[[], Trial]) -> Trial:
    """Convert, once and for all, each input, state tensor and buffer whose every use would cast it.

    That changes no result. It lets cells be fused, and keeps a large cache from being cast at every step.
    """
    precision, mode = model.precision, model.precision.mode
    buffers = dict(model.module.named_buffers()) if isinstance(model.module, nn.Module) else {}
    uses = precision.mode = _Uses(dtype)
    for call in (each.copy() for each in trial.calls):
        uses.begin({"input": named(call.x), "state": call.state, "buffer": buffers})
        with model.scope():
            results = all_results(model, call)
        uses.end(results, is_state=call.state.__contains__)
    precision.mode = mode

    found = uses.only_cast()
    originals = {name: buffers[name].data for kind, name in found if kind == "buffer"}
    before = precision.inputs.copy(), precision.pinned
    precision.inputs |= {name for kind, name in found if kind == "input"}
    precision.pinned = {name: dtype for kind, name in found if kind == "state"} | precision.pinned
    for name, original in originals.items():
        buffers[name].data = original.to(dtype)
    converted = attempt()
    pairs = zip(*(tensors_in([result.y for result in each.results]) for each in (trial, converted)), strict=True)
    if all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs):
        return converted
    # Some use was out of the mode's sight, as in an extension.
    precision.inputs, precision.pinned = before
    for name, original in originals.items():
        buffers[name].data = original
    return trial


def _settle_state(model: StepModel, trial: Trial) -> bool:
    """Give each state tensor one type that holds all its values. Returns whether any has changed."""
    precision, changed = model.precision, False
    for path, fresh in trial.fresh.items():
        stepped = {result.state[path].dtype for result in trial.results}
        if stepped == {fresh.dtype}:
            continue
        changed, dtype = True, reduce(torch.promote_types, stepped)
        # A real context value may not survive a conversion that the made-up one does.
        survives = not model.settings.context and torch.equal(fresh.to(dtype).to(fresh.dtype), fresh)
        if len(stepped) == 1 and path not in precision.fresh and (survives or holds(dtype, fresh.dtype)):
            precision.fresh[path] = dtype
        else:
            precision.pinned[path] = torch.promote_types(dtype, fresh.dtype)
    return changed


class _Uses(CastOnError):
    """Follows a step's arguments through the operations that only move values, to those that compute with them."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._cast: set[Hashable] = set()
        self._computed: set[Hashable] = set()
        self._becomes = defaultdict[Hashable, set[Hashable]](set)
        """The state tensors into which each source's values move."""
        self._sources = defaultdict[int, set[Hashable]](set)
        """By the address of a storage, which its views share."""
        self._alive: list[Tensor] = []

    def begin(self, groups: dict[str, Any]) -> None:
        self._sources.clear()
        self._alive.clear()
        for kind, group in groups.items():
            for name, tensor in group.items():
                self._mark([tensor], {(kind, name)})

    def end(self, results: dict[str, Tensor], is_state: Callable[[str], bool]) -> None:
        for name, tensor in results.items():
            for source in self._of([tensor]):
                if is_state(name):
                    self._becomes[source].add(("state", name))
                else:
                    self._computed.add(source)

    def only_cast(self) -> set[Any]:
        """The sources that are cast somewhere, and whose values are nowhere computed with or handed on as they are."""
        computed, cast = self._computed, self._cast
        for _ in self._becomes:
            computed |= {source for source, targets in self._becomes.items() if targets & computed}
            cast |= {source for source, targets in self._becomes.items() if targets & cast}
        return cast - computed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, cast_to = self.call(func, args, kwargs or {})
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        sources = self._of(tensors_in((args, kwargs)))
        if name in _MOVES or name.removesuffix("_") in _MOVES:
            self._mark(tensors_in((result, args[:1] if writes_in_place(func) else ())), sources)
        elif cast_to == self._dtype or (name == "to" and result.dtype == self._dtype):
            self._cast |= sources
        elif name not in _LOOKS:
            self._computed |= sources
        return result

    def _mark(self, tensors: list[Tensor], sources: set[Hashable]) -> None:
        for tensor in tensors:
            if sources and tensor.is_floating_point() and tensor.dtype != self._dtype:
                self._sources[tensor.untyped_storage().data_ptr()] |= sources
                self._alive.append(tensor)  # Or another tensor could take its address.

    def _of(self, tensors: list[Tensor]) -> set[Hashable]:
        dense = (tensor for tensor in tensors if tensor.layout == torch.strided)
        return {source for tensor in dense for source in self._sources.get(tensor.untyped_storage().data_ptr(), ())}
