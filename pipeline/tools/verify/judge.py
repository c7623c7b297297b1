"""Telling rounding from a fault, in one stage, on the input that it had in the pipeline.

A near tie explains a difference only if the plain loop, made to take that tie the other way, then agrees for longer.
"""

from dataclasses import dataclass, field

from torch import Tensor

from stepline.runtime import Request
from stepline.tools.verify.difference import Difference
from stepline.tools.verify.plain import PlainStage, Run
from stepline.tools.verify.ties import Tie, Ties, choice_story
from stepline.workers.values import Value, tensors

# Each try runs the plain loop again.
_TIES_FOLLOWED, _TRIES_PER_TIE, _NUDGES = 8, 12, 4
# The pipeline may stray this many times as far as a nudged plain loop does.
_NUDGE_MARGIN = 4


@dataclass
class Finding:
    difference: Difference
    """From the plain loop, once that has followed the ties."""
    truncated: bool
    ties: list[str] = field(default_factory=list)
    excuse: str | None = None
    """Why the steps from the divergent one on cannot be compared."""

    @property
    def is_fault(self) -> bool:
        return self.difference.step is not None and self.excuse is None


def judge(stage: PlainStage, xs: list[Value], actual: list[Value], query: Request) -> Finding:
    return (
        _follow_tokens(stage, xs, actual, query) if stage.settings.hf_name else _Search(stage, xs, actual, query).run()
    )


class _Search:
    def __init__(self, stage: PlainStage, xs: list[Value], actual: list[Value], query: Request) -> None:
        self._stage, self._xs, self._actual, self._query = stage, xs, actual, query
        self._tipped: list[Tie] = []
        self._run, self._difference, self._near = self._replay([])

    def run(self) -> Finding:
        excuse, ties = None, []
        while (step := self._difference.step) is not None and not self._stage.draws_globally:
            if not self._tip_one(step):
                excuse = "rounding alone moves the plain loop as far" if self._is_unstable(step) else None
                break
            ties.append(f"step {step}: {self._tipped[-1].story}")
            if len(ties) == _TIES_FOLLOWED and self._difference.step is not None:
                excuse = f"only {_TIES_FOLLOWED} ties are followed"
                break
        return Finding(self._difference, self._run.truncated, ties, excuse)

    def _replay(self, tipped: list[Tie]) -> tuple[Run, Difference, list[Tie]]:
        run = Run()
        with Ties(self._stage.tolerance, tipped, run.steps) as ties:
            self._stage.run(self._xs, self._query, into=run)
        return run, Difference(self._actual, run.steps, self._stage.tolerance), ties.found

    def _tip_one(self, step: int) -> bool:
        taken = {(tie.call, *tie.places) for tie in self._tipped}
        earlier = [tie for tie in self._near if tie.step <= step and (tie.call, *tie.places) not in taken]
        latest, change = max((tie.step for tie in earlier), default=0), self._difference.change

        def likelihood(tie: Tie) -> tuple[bool, bool, float]:
            # A stage of whole queries makes all its choices before its first output, usually one for each step.
            is_at_step = tie.places == [step] if self._stage.settings.runs_whole else tie.step == latest
            return not is_at_step, tie.change != change, tie.closeness

        for tie in sorted(earlier, key=likelihood)[:_TRIES_PER_TIE]:
            try:
                run, difference, near = self._replay([*self._tipped, tie])
            except (RuntimeError, IndexError, ValueError):
                continue  # The model cannot have gone that way.
            if difference.reach > self._difference.reach:
                self._tipped.append(tie)
                self._run, self._difference, self._near = run, difference, near
                return True
        return False

    def _is_unstable(self, step: int) -> bool:
        for seed in range(_NUDGES):
            with Ties(self._stage.tolerance, self._tipped, []):
                nudged = self._stage.run_nudged(self._xs, self._query, seed)
            moved = Difference(nudged.steps, self._run.steps, self._stage.tolerance).at(step)
            if _NUDGE_MARGIN * moved >= self._difference.at(step):
                return True
        return False


def _follow_tokens(stage: PlainStage, xs: list[Value], actual: list[Value], query: Request) -> Finding:
    """A language model shows each of its choices, so one pass of `generate` can follow them all."""
    tokens, ties = [int(tensors(step)[0]) for step in actual], []
    on_track = stage.settings.keep == "all"

    def steer(step: int, chosen: int, logits: Tensor, draw: float | None) -> int:
        nonlocal on_track
        wanted = tokens[step : step + 1] or stage.loop.stop_tokens
        if not on_track or chosen in wanted:
            return chosen
        for token in wanted:
            if story := _near_tie(logits, chosen, token, draw, stage.tolerance):
                ties.append(f"step {step}: {story}")
                return token
        on_track = False
        return chosen

    stage.loop.steer = steer
    try:
        run = stage.run(xs, query)
    finally:
        stage.loop.steer = None
    return Finding(Difference(actual, run.steps, stage.tolerance), run.truncated, ties)


def _near_tie(logits: Tensor, chosen: int, rival: int, draw: float | None, tolerance: float) -> str | None:
    reach = tolerance * max(abs(float(logits[chosen])), 1)
    if draw is None:
        return choice_story("argmax", logits, chosen, rival) if logits[chosen] - logits[rival] <= reach else None
    shares = logits.double().softmax(0)
    low = float(shares[:rival].sum())
    miss = max(low - draw, draw - low - float(shares[rival]), 0)
    # Logits that each move by up to r move a cumulative share by up to r / 2, and `reach` is for a gap between two.
    return f"the draw fell {miss:.1e} from token {rival}, on token {chosen}" if miss <= reach / 4 else None
