"""Finding the layers in a branch's trace, each with the activation and the max pool that could be fused with it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepline.nn.branches.swap import Edits, Operation

_CONVOLUTIONS = (torch.conv1d, torch.conv2d)
_LAYER_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_POOL_DEFAULTS = {"input": None, "kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
# These never decrease, so they may follow the pool instead, on fewer values.
_ACTIVATIONS = {
    function: name
    for name in ("relu", "tanh", "sigmoid")
    for space in (torch, Tensor, F)
    for function in (getattr(space, name), getattr(space, f"{name}_", getattr(space, name)))
}


@dataclass(frozen=True)
class Site:
    """A layer in one branch, and the operations after it that it takes in."""

    branch: int
    steps: tuple[int, ...]
    layer: Operation
    activation: str | None = None
    window: tuple[int, int] | None = None
    direct: str | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        return _bind(self.layer, _LAYER_DEFAULTS)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.window is None:
            options = [] if self.layer.function is F.linear else list(self.arguments.values())[3:]
            return self.layer.function(x, weight, bias, *options)
        from stepline.nn.branches.conv_pool import conv_pool  # Needs Triton.

        x, weight = x.to(self.layer.result.dtype), weight.to(self.layer.result.dtype)
        return conv_pool(x, weight, bias, self._padding, self.window, self.activation, self.direct)

    @property
    def _padding(self) -> tuple[int, int]:
        return _pair(self.arguments["padding"], self.layer.result.ndim, 0)

    def made_direct(self) -> "Site":
        """With its convolution in the pool's kernel, if nothing needs its gradient."""
        if self.window is None or self.layer.result.requires_grad:
            return self
        from stepline.nn.branches.direct_conv import precision_of

        x, weight = (self.arguments[name].to(self.layer.result.dtype) for name in ("input", "weight"))
        x, weight = (x.unsqueeze(2), weight.unsqueeze(2)) if x.ndim == 3 else (x, weight)
        return replace(self, direct=precision_of(x.detach(), weight.detach(), self._padding))

    def edits(self, make: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Edits:
        """Have the last step return what `make` does. The steps before it pass on a blank that nothing reads."""
        like, made = (self.layer.result.shape, self.layer.result.dtype), []

        def first(*args: Any, **kwargs: Any) -> Tensor:
            x, weight, bias, *_ = _bind(self.layer._replace(args=args, kwargs=kwargs), _LAYER_DEFAULTS).values()
            made.append(make(x, weight, bias))
            return made[0] if len(self.steps) == 1 else x.new_empty((), dtype=like[1]).expand(like[0])

        middle = {step: lambda blank, *_, **__: blank for step in self.steps[1:-1]}
        return {self.steps[-1]: lambda *_, **__: made[0], **middle, self.steps[0]: first}


def find_sites(branch: int, trace: list[Operation]) -> list[Site]:
    readers = defaultdict(list)
    for step, operation in enumerate(trace):
        if not _asks_about_shape(operation):
            for tensor in operation.reads():
                readers[id(tensor)].append(step)

    def only_reader(step: int) -> int | None:
        later = [reader for reader in readers[id(trace[step].result)] if reader > step]
        in_place = later and trace[later[0]].result is trace[step].result
        usable = (len(later) == 1 or in_place) and trace[later[0]].modes == trace[step].modes
        return later[0] if usable and trace[later[0]].args else None

    sites = []
    for step, operation in enumerate(trace):
        if operation.modes != trace[-1].modes or not _is_simple_layer(operation):
            continue
        site = longer = Site(branch, (step,), operation)
        following = only_reader(step) if _can_pool(operation) else None
        if following and (activation := _ACTIVATIONS.get(trace[following].function)):
            longer = replace(site, steps=(step, following), activation=activation)
            following = only_reader(following)
        if following and (window := _window(trace[following])):
            site = replace(longer, steps=(*longer.steps, following), window=window)
        sites.append(site)
    return sites


def _asks_about_shape(operation: Operation) -> bool:
    return operation.function in (Tensor.size, Tensor.dim, Tensor.shape.__get__, Tensor.ndim.__get__)  # type: ignore[attr-defined]


def _is_simple_layer(operation: Operation) -> bool:
    if operation.function not in (*_CONVOLUTIONS, F.linear) or not operation.result.is_contiguous():
        return False
    x, weight, *_, groups = _bind(operation, _LAYER_DEFAULTS).values()
    return weight.ndim == 2 if operation.function is F.linear else groups == 1 and x.ndim == weight.ndim


def _can_pool(operation: Operation) -> bool:
    x, _, _, stride, padding, dilation, _ = _bind(operation, _LAYER_DEFAULTS).values()
    return (
        operation.function in _CONVOLUTIONS
        and operation.result.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and 0 < max(x.numel(), operation.result.numel()) < 2**30  # The kernels count in 32 bits.
        and not isinstance(padding, str)
        and _pair(stride, x.ndim, 1) == _pair(dilation, x.ndim, 1) == (1, 1)
    )


def _window(operation: Operation) -> tuple[int, int] | None:
    """The window of a max pool whose windows tile its input. A row is an image of height 1."""
    if operation.function is F.adaptive_max_pool1d and operation.result.shape[-1] == 1:
        return 1, operation.args[0].shape[-1]
    if (ndim := {F.max_pool1d: 3, F.max_pool2d: 4}.get(operation.function)) is None:
        return None
    x, size, stride, padding, dilation, ceil_mode = list(_bind(operation, _POOL_DEFAULTS).values())[:6]
    window = _pair(size, ndim, 1)
    tiles = _pair(stride or size, ndim, 1) == window and not ceil_mode
    plain = _pair(padding, ndim, 0) == (0, 0) and _pair(dilation, ndim, 1) == (1, 1)
    return window if tiles and plain and x.ndim == ndim else None


def _bind(operation: Operation, defaults: dict[str, Any]) -> dict[str, Any]:
    return defaults | dict(zip(defaults, operation.args, strict=False)) | operation.kwargs


def _pair(option: Any, ndim: int, across_rows: int) -> tuple[int, int]:
    values = [option] if isinstance(option, int) else list(option)
    return (across_rows if ndim == 3 else values[0]), values[-1]
