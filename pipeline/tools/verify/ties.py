"""Finds a model's near ties, the choices that rounding could flip, and flips them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CHOICES = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_THRESHOLDS = {"gt", "ge", "lt", "le", "round", "floor", "ceil", "sign"}
_CASTS = {"to", "type", "long", "int", "short"}
_RIVALS = 3
_SHIFTS = [2.0**-power for power in range(10, -1, -1)]
_MOST_PER_SHIFT = 256

_Alternative = tuple[float, list[int], Tensor, tuple[Any, Any], str]
"""The fields of a `Tie` from `closeness` on."""


@dataclass(frozen=True, eq=False)
class Tie:
    """Another result that one call of a torch function could have had: `values` at the flat indices `places`."""

    step: int
    """The outputs that the stage had given by then."""
    call: int
    closeness: float
    """How far the call's input would have to move, as a share of the tolerance."""
    places: list[int]
    values: Tensor
    change: tuple[Any, Any]
    """The result, and what it would become."""
    text: str


class NearTies(TorchFunctionMode):
    """Watches each call that turns floats into a choice. It collects the near ties, and applies the `flipped` ones."""

    def __init__(self, tolerance: float, flipped: Sequence[Tie], outputs: Sequence[Any]) -> None:
        super().__init__()
        self.found: list[Tie] = []
        self._tolerance, self._flipped, self._outputs = tolerance, flipped, outputs
        self._calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if not (args and isinstance(args[0], Tensor) and args[0].is_floating_point() and args[0].numel()):
            return result
        x, *rest = args
        decided: Any = getattr(result, "indices", None) if isinstance(result, tuple) else result
        if name in _CHOICES and not decided.is_floating_point():
            alternatives = self._rivals(name, x, kwargs.get("dim", rest[0] if rest else None), decided)
        elif (name in _THRESHOLDS and result is not x) or (name in _CASTS and _is_discrete(result)):
            at_zero = name == "sign" or any(not isinstance(other, Tensor) and other == 0 for other in rest)
            alternatives = self._crossings(
                name, x, lambda shift: func(x.double() + shift, *rest, **kwargs), decided, at_zero
            )
        else:
            return result
        self._calls += 1
        self.found += [Tie(len(self._outputs), self._calls, *each) for each in alternatives]
        for tie in self._flipped:
            if tie.call == self._calls:
                decided.put_(torch.tensor(tie.places, device=decided.device), tie.values.to(decided))
        return result

    def _rivals(self, name: str, x: Tensor, dim: int | None, chosen: Tensor) -> Iterator[_Alternative]:
        """The runners-up of an argmax or argmin whose scores are within the tolerance of the winner's."""
        rows = x.reshape(1, -1) if dim is None else x.movedim(dim, -1).reshape(-1, x.shape[dim])
        scores, winners = rows.cpu().double(), chosen.cpu().reshape(-1, 1)
        margins = _CHOICES[name] * (scores.gather(1, winners) - scores)
        margins, rivals = margins.scatter(1, winners, torch.inf).topk(min(_RIVALS, scores.shape[1]), largest=False)
        closeness = margins / (self._tolerance * _size(scores, 1)[:, None]).clamp(min=1e-30)
        for row, rank in (closeness <= 1).nonzero().tolist():
            winner, rival = int(winners[row]), int(rivals[row, rank])
            text = describe_choice(name, scores[row], winner, rival)
            yield float(closeness[row, rank]), [row], rivals[row, rank : rank + 1], (winner, rival), text

    def _crossings(
        self, name: str, x: Tensor, decide: Callable[[float], Tensor], decided: Tensor, at_zero: bool
    ) -> Iterator[_Alternative]:
        """The results of a comparison or a rounding that change if `x` moves within the tolerance."""
        x = x.double()
        if torch.equal(x, x.round()):
            return  # Masks and counters are exact.
        # Next to zero, a value's own size says nothing of the terms that cancelled in it.
        reach = self._tolerance * max(float(_size(x.flatten(), 0)), float(at_zero))
        before = decided.flatten().cpu()
        # A draw counts the classes of a cumulative sum that lie below it, so its results move together.
        is_draw = before.dtype == torch.bool and len(before) > 1 and x.numel() == len(before)
        is_draw = is_draw and bool((x.flatten().diff() >= 0).all())
        for sign in (1, -1):
            crossed: set[int] = set()
            for share in _SHIFTS if (decide(sign * reach) != decided).any() else ():
                after = decide(sign * share * reach).flatten().cpu()
                places = (after != before).nonzero().flatten().tolist()
                new = [place for place in places if place not in crossed]
                crossed.update(new)
                text = f"{'a draw' if is_draw else name} was within {share * reach:.1e} of another result"
                if not is_draw:
                    for place in new[:_MOST_PER_SHIFT]:
                        yield share, [place], after[[place]], (before[place].item(), after[place].item()), text
                elif new and not after.all():  # Past the last class lies an index out of range.
                    yield share, places, after[places], (int(before.sum()), int(after.sum())), text


def describe_choice(name: str, scores: Tensor, winner: int, rival: int) -> str:
    return f"{name} chose {rival} (score {float(scores[rival]):.7g}) over {winner} (score {float(scores[winner]):.7g})"


def _size(x: Tensor, dim: int) -> Tensor:
    """The largest magnitude, leaving out what stands for minus infinity in a mask."""
    return x.abs().where(x.abs() < 1e4, 0).amax(dim)


def _is_discrete(result: Any) -> bool:
    return isinstance(result, Tensor) and not (result.is_floating_point() or result.is_complex())
