"""Noticing the batches in which something happens for the first time, since those are the ones worth checking."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A fault may do no harm the first time, as when a rare token meets a state of zeros.
_TIMES_NEW = 3
# Between a few rows, a fault is more often harmless by chance.
_FEW_ROWS = 8
_MOST_REPEATS = 32


class OutcomeWatch(TorchFunctionMode):
    """Notices when a mask, a single number, or a number for each row comes out as it has hardly ever done.

    That is how rows start to mix long after start-up, as in `if (x == STOP).any():` or `x / x.max().clamp(min=1)`.
    Outcomes are told apart only by their signs and magnitudes, so a model soon runs out of new ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self._rows = 1
        self._found: list[tuple[Hashable, Tensor]] = []
        self._seen = Counter[Hashable]()

    def __call__(self, rows: int, inputs: Iterable[Tensor]) -> "OutcomeWatch":
        """Enter this around a call on so many rows. The range of the `inputs` counts as an outcome too."""
        self._rows, self._found = rows, [("input", x) for x in inputs]
        return self

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or type(result) is not Tensor:
            return result
        if result.dtype == torch.bool or result.numel() in (1, self._rows):
            constants = [_magnitude(each) for each in args if isinstance(each, int | float)]
            self._found.append(((getattr(func, "__name__", ""), *constants), result))
        return result

    def found_new(self) -> bool:
        """Ask after each call."""
        found, self._found, repeats, outcomes = self._found, [], Counter[Hashable](), set()
        for place, tensor in found:
            repeats[place] += 1
            outcomes.add((place, min(repeats[place], _MOST_REPEATS), min(self._rows, _FEW_ROWS) // 2, _outcome(tensor)))
        self._seen.update(outcomes)
        return any(self._seen[outcome] <= _TIMES_NEW for outcome in outcomes)

    def forget(self) -> None:
        self._seen.clear()


def _outcome(tensor: Tensor) -> Hashable:
    if not tensor.numel() or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if tensor.numel() == 1:
        return _magnitude(tensor.item())
    if tensor.dtype == torch.bool:
        true = int(tensor.count_nonzero())
        return min(true, 16).bit_length(), min(tensor.numel() - true, 2)
    low, high = (tensor if tensor.is_floating_point() else tensor.real.float()).aminmax()
    return _magnitude(low.item()), _magnitude(high.item())


def _magnitude(number: complex) -> Hashable:
    """Small numbers come in many sizes that mean the same, so they are told apart coarsely."""
    real = number.real
    if not (real and math.isfinite(real)):
        return str(float(real))
    exponent = math.frexp(real)[1]
    return real > 0, exponent if exponent > 0 else -(-exponent // 8)
