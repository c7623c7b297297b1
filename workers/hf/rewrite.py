"""Changes to a transformers model that keep its results, and let it be traced, captured and run in fewer kernels."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import accumulate, count
from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

# Experts sort the rows of a batch, which no trace can follow. As an operator, they stay whole in it.
_experts, _numbers = WeakValueDictionary[int, nn.Module](), count()
_library = torch.library.Library("stepline_hf", "DEF")
_library.impl(
    _library.define("experts(int number, Tensor x, Tensor chosen, Tensor weights) -> Tensor"),
    lambda number, *inputs: type(_experts[number]).forward(_experts[number], *map(Tensor.contiguous, inputs)),
    "CompositeExplicitAutograd",
)


def rewrite(model: nn.Module) -> None:
    for module in list(model.modules()):
        for names in _SAME_INPUT:
            parts: list[Any] = [getattr(module, name, None) for name in names]
            if all(type(part) is nn.Linear for part in parts):
                _MergedLinear.install(parts)
        if isinstance(module, PreTrainedModel):  # To decide on this warning, it would read the tokens on the host.
            module.warn_if_padding_and_no_attention_mask = lambda *_: None  # type: ignore[method-assign]
        if hasattr(module, "rope_type") and hasattr(module, "original_max_seq_len"):
            # Its decorator changes the angles once any row is past a length which the stage's limits rule out.
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)
        if hasattr(module, "_apply_gate") and hasattr(module, "is_transposed"):
            _experts[number := next(_numbers)] = module
            module.forward = _as_operator(module, number)


def _as_operator(experts: nn.Module, number: int) -> Callable[..., Tensor]:
    signature = inspect.signature(experts.forward)
    return lambda *args, **kwargs: torch.ops.stepline_hf.experts(number, *signature.bind(*args, **kwargs).args)


class _MergedLinear:
    """Linear layers that read the same input, as one product. The first to be called computes it for all."""

    def __init__(self, parts: list[nn.Linear]) -> None:
        self._weight = torch.cat([part.weight for part in parts])
        self._bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        self._ends = [0, *accumulate(part.out_features for part in parts)]
        self._input: Tensor | None = None
        self._unread: dict[int, Tensor] = {}

    @classmethod
    def install(cls, parts: list[nn.Linear]) -> None:
        if len({(part.in_features, part.weight.dtype, part.bias is None) for part in parts}) == 1:
            merged = cls(parts)
            for i, part in enumerate(parts):
                part.weight.data = merged._weight[merged._ends[i] : merged._ends[i + 1]]
                part.forward = partial(merged.part, i)  # type: ignore[method-assign]

    def part(self, i: int, x: Tensor) -> Tensor:
        if x is not self._input or i not in self._unread:
            y, ends = functional.linear(x, self._weight, self._bias), self._ends
            self._input, self._unread = x, {j: y[..., ends[j] : ends[j + 1]] for j in range(len(ends) - 1)}
        y = self._unread.pop(i)
        self._input = x if self._unread else None
        return y
