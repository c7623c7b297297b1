"""Learning what a program gives for a given input, and refusing it if it would run wrongly."""

from dataclasses import dataclass, field
from typing import Any

import torch

from stepline.ipc.layout import Layout
from stepline.workers.errors import ModelError, refusing
from stepline.workers.models.checks import allowance, check_rows, results
from stepline.workers.models.compare import row_distances
from stepline.workers.models.program import Program
from stepline.workers.models.trial import Call, Trial, sample
from stepline.workers.models.watch import Tracer
from stepline.workers.plans import Traits
from stepline.workers.values import layout_of, tensors

# Two sizes, so that no other dimension passes for the batch by chance.
BATCH_SIZES = (3, 5)
_QUERY_LENGTHS = (16, 256, 4096)


@dataclass
class Probed:
    traits: Traits
    trial: Trial | None = None
    idle: Call | None = None
    """One row of input and state that the model is known to accept, for the rows that have no work."""
    random: bool = False
    """The model draws from torch's global generator."""
    notes: list[str] = field(default_factory=list)


def probe(program: Program, takes: Layout, fuser: Any) -> Probed:
    """`fuser` is installed in the program if it gives the plain results."""
    before, program.fuser = program.device.rng_state(), None
    try:
        with refusing(f"the model fails on input of type {takes}{_state_hint(program)}"):
            probed = (_probe_query if program.settings.per == "query" else _probe_steps)(program, takes, before)
            if fuser and probed.trial and not program.checks_itself and not _try_fusing(program, probed.trial, fuser):
                probed.notes.append("runs its plain cells, because the fused ones gave other results")
    finally:
        torch.seed()
    if probed.random:
        probed.notes.append("draws from torch's global generator, so its results will not repeat; take rng instead")
    return probed


def _state_hint(program: Program) -> str:
    """An unlisted attribute keeps its one row, which often breaks a step before its change can be seen."""
    return " (is every attribute that step changes listed under state:?)" if program.keeps_state_on_self else ""


def _probe_steps(program: Program, takes: Layout, rng_before: torch.Tensor) -> Probed:
    program.state_dtypes = {}
    with program.scope():
        with program.attributes.unchanged():
            first = Trial(program, takes, BATCH_SIZES[0])
        random = not torch.equal(rng_before, program.device.rng_state())
        program.state_dtypes = {path: leaf.dtype for path, leaf in first.last.state.items()}
        trial = Trial(program, takes, BATCH_SIZES[1])
        if (first.gives, first.burst) != (trial.gives, trial.burst):
            raise ModelError(f"the output's type depends on the batch size: {first.gives}, then {trial.gives}")
        if not program.checks_itself:
            check_rows(program, trial, random)
        idle = trial.calls[-1].rows([0])
        idle.state = program.idle_state(idle.state)
    traits = Traits(
        takes=takes,
        gives=trial.gives,
        bounds=program.token_bounds(trial.bounds),
        whole_input=program.whole_input,
        burst=trial.burst,
        has_emit=trial.last.emit is not None or program.flushes,
        flush_width=trial.flush_width,
        uses_rng=program.uses_rng,
        operations=trial.operations,
        state_bytes=sum(leaf[0].nbytes for leaf in trial.fresh.values()),
    )
    return Probed(traits, trial, idle, random)


def _probe_query(program: Program, takes: Layout, rng_before: torch.Tensor) -> Probed:
    # A convolution refuses a sequence shorter than its kernel, and a position table one that is too long.
    limit = program.settings.max_input or _QUERY_LENGTHS[-1]
    errors = []
    for length in (*_QUERY_LENGTHS, 2):
        xs = program.cast(sample(takes, 1, min(length, limit), program.device.torch_device))
        try:
            with program.scope(), program.attributes.unchanged(), Tracer(tensors(xs)) as tracer:
                y = program.model(xs)
        except (RuntimeError, ValueError, IndexError) as error:
            errors.append(error)
            continue
        traits = Traits(takes, layout_of(y, query_dimensions(y)), tracer.bounds, whole_input=True)
        return Probed(traits, random=not torch.equal(rng_before, program.device.rng_state()))
    raise errors[0]


def query_dimensions(y: Any) -> tuple[int, int]:
    """`(1, T)` for the result of a per-query stage."""
    first = next(iter(y.values()), None) if isinstance(y, dict) else y
    if not isinstance(first, torch.Tensor) or first.dim() < 2:
        raise ModelError("a per: query stage should return [1, T, ...]: a tensor, or a dict of them")
    return 1, first.shape[1]


def _try_fusing(program: Program, trial: Trial, fuser: Any) -> bool:
    call, everyone = trial.calls[-1], list(range(trial.n))
    with program.scope():
        plain = results(program, call, everyone)
        limits = allowance(program, call, plain)
    program.fuser = fuser
    with program.scope(fused=True):
        fused = results(program, call, everyone)
    if (row_distances(list(plain.values()), list(fused.values())) > limits).sum() > trial.n / 2:
        program.fuser = None
    return program.fuser is not None
