"""Compares a stage's outputs with the plain loop's, and tells rounding from a fault.

Rounding can flip a near tie, such as an argmax of two almost equal scores. That explains a difference only if the plain
loop, made to flip the same tie, then agrees for longer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepline.tools.verify.plain import PlainRow, PlainStage, Run
from stepline.tools.verify.ties import NearTies, Tie, describe_choice
from stepline.workers.checks.tolerance import SMALLEST_SCALE, row_scales, value_distances
from stepline.workers.models.plain_loop import join
from stepline.workers.values import Value, named, tensors

# Each try runs the plain loop again.
_TIES_FOLLOWED, _TRIES_PER_TIE, _NOISE_TRIES = 8, 12, 4
# The pipeline may differ this many times as much as a plain loop with added noise does.
_NOISE_MARGIN = 4
# A log-probability near 0 still has the rounding of its logits, which are about this large.
_LOGIT_SCALE = 10.0


class Difference:
    """Where the pipeline's outputs first differ from the plain loop's by more than the tolerance.

    Floats differ relative to their step's largest value. Integers, NaN and missing steps are equal or 1 apart.
    """

    def __init__(
        self, actual: Sequence[Value], expected: Sequence[Value], tolerance: float, floor: float = SMALLEST_SCALE
    ) -> None:
        shared = min(len(actual), len(expected))
        ours, theirs = (named(join(list(steps[:shared]))) if shared else {} for steps in (actual, expected))
        gaps = {name: _gaps(ours[name], theirs[name], floor) for name in ours}
        self._distances = torch.ones(max(len(actual), len(expected)), dtype=torch.float64)
        if shared:
            self._distances[:shared] = torch.cat([*gaps.values()], 1).amax(1)
        self.step = step = next(iter((self._distances > tolerance).nonzero().flatten().tolist()), None)
        self.largest = max(self._distances[:step].tolist(), default=0.0)
        """The largest difference before that step."""
        self.position: tuple[float, ...] = (torch.inf if step is None else step,)
        """The step, the field and the element. Outputs that agree for longer have a greater one."""
        self.values: tuple[Any, Any] | None = None
        """The plain loop's value there, and the pipeline's. None if only the lengths differ."""
        self.text = f"the pipeline gave {len(actual)} steps and the plain loop {len(expected)}"
        for number, name in enumerate(gaps if step is not None and step < shared else ()):
            if beyond := (gaps[name][step] > tolerance).view(ours[name].shape[1:]).nonzero().tolist():
                index = beyond[0]
                self.position += (number, *index)
                self.values = theirs[name][step][*index].item(), ours[name][step][*index].item()
                due, given = (f"{value:.7g}" if isinstance(value, float) else value for value in self.values)
                where = f" in {name or 'y'}{index or ''}" if name or index else ""
                self.text = f"the pipeline gave {given} and the plain loop {due}{where}"
                break

    def at(self, step: int) -> float:
        return float(self._distances[step]) if step < len(self._distances) else 0.0


def _gaps(actual: Tensor, expected: Tensor, floor: float) -> Tensor:
    """`[T, ...]` twice gives `float64[T, values in a step]`."""
    scales = row_scales(expected)
    # A value that passes through zero keeps the rounding of the terms that cancelled there.
    return value_distances(actual, expected, scales.maximum(scales.median()).clamp(min=floor))


class Comparison(NamedTuple):
    """How one stage did on one query, once the plain loop has flipped the same `ties`."""

    difference: Difference
    truncated: bool
    ties: list[str]
    skip_reason: str | None = None
    """Why the steps from the first difference on cannot be compared."""

    @property
    def is_fault(self) -> bool:
        return self.difference.step is not None and self.skip_reason is None


def compare_stage(stage: PlainStage, xs: list[Value], actual: list[Value], row: PlainRow) -> Comparison:
    """`xs` and `actual` are the stage's input and output in the pipeline."""
    if stage.settings.hf_name:
        compare = _compare_tokens if getattr(stage.loop, "can_be_steered", True) else _compare_once
        return compare(stage, xs, actual, row)

    def replay(flipped: list[Tie]) -> tuple[Run, Difference, list[Tie]]:
        run = Run()
        with NearTies(stage.tolerance, flipped, run.steps) as ties:
            stage.run(xs, row, into=run)
        return run, Difference(actual, run.steps, stage.tolerance), ties.found

    def is_unstable(step: int, seed: int) -> bool:
        with NearTies(stage.tolerance, flipped, []):
            noisy = stage.run_with_noise(xs, row, seed)
        return _NOISE_MARGIN * Difference(noisy.steps, run.steps, stage.tolerance).at(step) >= difference.at(step)

    flipped: list[Tie] = []
    (run, difference, found), notes, skip_reason = replay(flipped), list[str](), None
    while (step := difference.step) is not None and not stage.draws_globally:
        if len(flipped) == _TIES_FOLLOWED:
            skip_reason = f"only {_TIES_FOLLOWED} ties are followed"
            break
        for tie in _likeliest(found, flipped, step, difference.values, stage.settings.runs_whole):
            try:
                tried = replay([*flipped, tie])
            except (RuntimeError, IndexError, ValueError):
                continue  # The model cannot have gone that way.
            if tried[1].position > difference.position:
                run, difference, found = tried
                flipped.append(tie)
                notes.append(f"step {step}: {tie.text}")
                break
        else:
            if any(is_unstable(step, seed) for seed in range(_NOISE_TRIES)):
                skip_reason = "rounding alone moves the plain loop as far"
            break
    return Comparison(difference, run.truncated, notes, skip_reason)


def _likeliest(found: list[Tie], flipped: list[Tie], step: int, values: Any, per_query: bool) -> list[Tie]:
    """The ties that are most likely to have caused a difference between these `values` at `step`."""
    taken = {(tie.call, *tie.places) for tie in flipped}
    earlier = [tie for tie in found if tie.step <= step and (tie.call, *tie.places) not in taken]
    latest = max((tie.step for tie in earlier), default=0)

    def rank(tie: Tie) -> tuple[bool, bool, float]:
        # A per-query stage makes all its choices before its first output, usually one for each step.
        is_at_step = tie.places == [step] if per_query else tie.step == latest
        return not is_at_step, tie.change != values, tie.closeness

    return sorted(earlier, key=rank)[:_TRIES_PER_TIE]


def _compare_once(stage: PlainStage, xs: list[Value], actual: list[Value], row: PlainRow) -> Comparison:
    """Beam search cannot be made to take another side of a tie. It can say whether there was one."""
    run, reason = stage.run(xs, row), None
    difference = Difference(actual, run.steps, stage.tolerance)
    if difference.step is not None and hasattr(stage.loop, "near_tie"):
        reason = stage.loop.near_tie([int(tensors(step)[0]) for step in actual], difference.step, stage.tolerance)
    return Comparison(difference, run.truncated, [], reason)


def _compare_tokens(stage: PlainStage, xs: list[Value], actual: list[Value], row: PlainRow) -> Comparison:
    """A language model's outputs are its choices, so one pass of `generate` can flip every tie that it flipped."""
    tokens, ties = [int(tensors(step)[0]) for step in actual], []
    agrees = stage.settings.keep == "all"

    def steer(step: int, chosen: int, logits: Tensor, draw: float | None) -> int:
        nonlocal agrees
        wanted = tokens[step : step + 1] or stage.loop.stop_tokens
        if not agrees or chosen in wanted:
            return chosen
        for token in wanted:
            if text := _token_tie(logits, chosen, token, draw, stage.tolerance):
                ties.append(f"step {step}: {text}")
                return token
        agrees = False
        return chosen

    stage.loop.steer = steer
    try:
        run = stage.run(xs, row)
    finally:
        stage.loop.steer = None
    return Comparison(Difference(actual, run.steps, stage.tolerance, _LOGIT_SCALE), run.truncated, ties)


def _token_tie(logits: Tensor, chosen: int, rival: int, draw: float | None, tolerance: float) -> str | None:
    """Describes the near tie between two tokens, if there is one. `draw` is a sampled token's uniform number."""
    reach = tolerance * max(abs(float(logits[chosen])), 1)
    if draw is None:
        return describe_choice("argmax", logits, chosen, rival) if logits[chosen] - logits[rival] <= reach else None
    shares = logits.double().softmax(0)
    low = float(shares[:rival].sum())
    miss = max(low - draw, draw - low - float(shares[rival]), 0)
    # Logits that each move by up to r move a cumulative share by up to r / 2, and `reach` is for a gap between two.
    return f"the draw fell {miss:.1e} from token {rival}, on token {chosen}" if miss <= reach / 4 else None
