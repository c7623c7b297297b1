"""The guarantee rests on rows that do not affect each other. These checks refuse a model whose rows do."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stepline.workers.errors import ModelError
from stepline.workers.models.compare import row_distances, tolerance
from stepline.workers.models.nests import State
from stepline.workers.models.program import Program
from stepline.workers.models.trial import Call, Trial, sample_context
from stepline.workers.values import Value, each, tensors

_MIXING = (
    "rows of the batch affect each other: {what} changes {when}. Every operation must treat rows separately. Look for "
    "a reduction, softmax or reshape over dimension 0, or an RNN that reads the batch as time. "
    "A model of whole sequences needs per: query"
)


def results(program: Program, call: Call, index: list[int]) -> State:
    """All that `call` gives for some of its rows, by name, with torch's own random draws held fixed."""
    torch.manual_seed(0)
    y, state, emit = call.rows(index).run(program)
    found = {**state, **_named("the output", y, emit)}
    if program.has_done:
        found["done"] = program.done(y, state)
    if program.flushes:
        y, _, emit = program.flush({path: leaf.clone() for path, leaf in state.items()})
        found.update(_named("flush's output", y, emit))
    return found


def _named(label: str, y: Value, emit: Tensor | None) -> State:
    named = {f"{label} {name!r}": part for name, part in y.items()} if isinstance(y, dict) else {label: y}
    return named if emit is None else {**named, f"the emit mask of {label}": emit}


def allowance(program: Program, call: Call, found: State) -> Tensor:
    """How far each row of `found`, the results of `call`, may move through rounding alone.

    A step that samples in a loop turns one rounded bit into a different output, so this is measured:
    the call is repeated with its floats nudged by a few bits.
    """

    def nudge(tensor: Tensor) -> Tensor:
        return tensor * (1 + 2 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else tensor

    everyone = list(range(len(call.draws.keys)))
    nudged = replace(call, x=each(nudge, call.x), state={path: nudge(leaf) for path, leaf in call.state.items()})
    plain = list(found.values())
    floats = [tensor.dtype for tensor in (*plain, *tensors(call.x)) if tensor.is_floating_point()]
    base = max(tolerance(dtype) for dtype in (*floats, program.dtype or torch.float64))
    if torch.backends.cuda.matmul.allow_tf32:
        base = max(base, tolerance(torch.float16))
    return (4 * row_distances(plain, list(results(program, nudged, everyone).values()))).clamp(min=base)


def check_rows(program: Program, trial: Trial, random: bool) -> None:
    """`random` says that the model draws from torch's generator, whose draws change with the batch's size."""
    _check_start(program, trial.n, random)
    everyone = list(range(trial.n))
    suspects: list[str | None] = []
    for call in trial.calls:
        together = results(program, call, everyone)
        limits = allowance(program, call, together)
        again = results(program, call, everyone)
        # The same shapes run the same kernels, so only those that add in no fixed order may differ at all.
        strict = max(tolerance(torch.float32), 4 * float(row_distances([*together.values()], [*again.values()]).max()))
        if what := _first_difference(together, again, _all_rows, tolerance(program.dtype or torch.float32)):
            raise ModelError(
                f"{what} differs between two calls with the same arguments, so the model keeps state somewhere else "
                "or draws random numbers outside torch. Return all state from step, and draw through its rng parameter"
            )
        for row in (0, trial.n - 1):
            # Row 0 is the longest prompt, so keeping it keeps the padded length.
            crowd = results(program, call, [0, *[row] * (trial.n - 1)])
            if what := _first_difference(together, crowd, _row(row), strict):
                raise ModelError(_MIXING.format(what=what, when="when only other rows do"))
        for row in () if random else everyone:
            mine = {name: tensor[row : row + 1] for name, tensor in together.items()}
            suspects.append(_first_difference(mine, results(program, call, [row]), _all_rows, float(limits[row])))
        if call.sizes and not random:
            padded = [what for what, size in zip(suspects[-trial.n :], call.sizes, strict=True) if size < call.sizes[0]]
            if len(padded) > 1 and all(padded):
                raise ModelError(f"prefill reads padding: {padded[0]} changes with it. Use lengths to mask it out")
    # Other sizes run other kernels, whose rounding may flip a near tie in a row or two.
    if sum(map(bool, suspects)) > len(suspects) / 2:
        raise ModelError(_MIXING.format(what=next(filter(None, suspects)), when="when a row runs alone"))


def _check_start(program: Program, n: int, random: bool) -> None:
    if random:
        return
    context = sample_context(program, n)
    last = {path: leaf[-1:] for path, leaf in program.start(n, context).items()}
    alone = program.start(1, {name: value[-1:] for name, value in context.items()})
    if what := _first_difference(last, alone, _all_rows, tolerance(program.dtype or torch.float32)):
        raise ModelError(f"initial_state gives {what} a value that depends on the row's place in the batch")


def _all_rows(tensor: Tensor) -> Tensor:
    return tensor


def _row(row: int) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor[row : row + 1]


def _first_difference(first: State, second: State, pick: Callable[[Tensor], Tensor], limit: float) -> str | None:
    for name, tensor in first.items():
        if tensor.shape != second[name].shape:
            raise ModelError(
                f"{name} has shape {list(second[name].shape)} where {list(tensor.shape)} is due, for this batch size "
                "alone. Look for a squeeze() without a dimension"
            )
        if row_distances([pick(tensor)], [pick(second[name])]).max() > limit:
            return name
    return None
