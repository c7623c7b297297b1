"""Which batches of a running model to check: some by the clock, and those in which something new happens."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A fault may do no harm the first time, as when a rare token meets a state of zeros.
_TIMES_NEW = 3
# Between a few rows, a fault is more often harmless by chance.
_FEW_ROWS = 8
_MOST_REPEATS = 32
# The first checks of a running model may take this long in all. After that, checks get this share of the time.
_OPENING_SECONDS, _SHARE = 0.02, 1 / 300


class CheckTimer:
    """When to check a running model on its real batches, since start-up cannot foresee every input."""

    def __init__(self) -> None:
        self._batches, self._next_batch = 0, 1
        self._opening_left, self._next_time = _OPENING_SECONDS, 0.0

    def is_due(self, rows: int) -> bool:
        """Call for every batch. The first, second, fourth and so on are checked, and later ones by the clock."""
        self._batches += rows > 1
        return rows > 1 and self._batches >= self._next_batch and time.monotonic() >= self._next_time

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Charge what happens inside to the checks' share of the time."""
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self._opening_left -= seconds
        if self._opening_left > 0:
            self._next_batch = 2 * self._batches
        else:
            self._next_time = began + seconds / _SHARE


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
