"""Other ways to compute the layers of the branches, with fewer or faster kernels.

These rewrites are tried, and kept only where they give the loop's results and measure faster:
- a convolution, its bias, an activation and a max pool become one `conv_pool`, which in inference can be one kernel;
- an input of many channels is made channels-last once, where cuDNN would do so for each convolution and each gradient;
- convolutions or linear layers that read the same input, in different branches, become one wider layer.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepline.nn.branches.context import Operation, Proxies, Replacements, Rewrite
from stepline.workers.torch_internals import tensors_in

SMALLEST = 2**20
"""Values that the layers must compute in all. Below that a call's time goes to the host, whatever the kernels."""
MANY_CHANNELS = 16

_CONVOLUTIONS = (torch.conv1d, torch.conv2d)
_LAYER_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_POOL_DEFAULTS = {"input": None, "kernel_size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
# These functions never decrease, so they may follow the pool instead, on fewer values.
_ACTIVATIONS = {
    function: name
    for name in ("relu", "tanh", "sigmoid")
    for space in (torch, Tensor, F)
    for function in (getattr(space, name), getattr(space, f"{name}_", getattr(space, name)))
}


@dataclass(frozen=True)
class Layer:
    """A convolution or linear layer in one branch, with the activation and max pool that can be fused with it."""

    branch: int
    steps: tuple[int, ...]
    """The numbers of those operations in the branch's trace."""
    operation: Operation
    activation: str | None = None
    window: tuple[int, int] | None = None
    direct: str | None = None
    """The precision in which the convolution runs inside the pool's kernel, if it does."""

    @property
    def arguments(self) -> dict[str, Any]:
        return _bind(self.operation, _LAYER_DEFAULTS)

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.window is None:
            options = [] if self.operation.function is F.linear else list(self.arguments.values())[3:]
            return self.operation.function(x, weight, bias, *options)
        from stepline.nn.branches.conv_kernels import conv_pool  # Needs Triton.

        x, weight = x.to(self.operation.result.dtype), weight.to(self.operation.result.dtype)
        return conv_pool(x, weight, bias, self._padding, self.window, self.activation, self.direct)

    @property
    def _padding(self) -> tuple[int, int]:
        return _pair(self.arguments["padding"], self.operation.result.ndim, 0)

    def with_direct_kernel(self) -> "Layer":
        """The layer with its convolution inside the pool's kernel, if nothing needs its gradient."""
        if self.window is None or self.operation.result.requires_grad:
            return self
        from stepline.nn.branches.conv_kernels import precision_of

        x, weight = (self.arguments[name].to(self.operation.result.dtype) for name in ("input", "weight"))
        x, weight = (x.unsqueeze(2), weight.unsqueeze(2)) if x.ndim == 3 else (x, weight)
        return replace(self, direct=precision_of(x.detach(), weight.detach(), self._padding))

    def replacements(self, make: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Replacements:
        """The last step returns what `make` does. The steps before it pass on a placeholder that nothing reads."""
        like, made = (self.operation.result.shape, self.operation.result.dtype), []

        def first(*args: Any, **kwargs: Any) -> Tensor:
            x, weight, bias, *_ = _bind(self.operation._replace(args=args, kwargs=kwargs), _LAYER_DEFAULTS).values()
            made.append(make(x, weight, bias))
            return made[0] if len(self.steps) == 1 else x.new_empty((), dtype=like[1]).expand(like[0])

        middle = {step: lambda placeholder, *_, **__: placeholder for step in self.steps[1:-1]}
        by_step = {self.steps[-1]: lambda *_, **__: made[0], **middle, self.steps[0]: first}
        return {(self.branch, step): function for step, function in by_step.items()}

    def merge_key(self, sources: set[int]) -> Hashable:
        """A value that is equal for layers that do the same with the same input, where all they read are sources."""
        x, weight, bias, *options = self.arguments.values()
        if not all(tensor is None or id(tensor) in sources for tensor in (x, weight, bias)):
            return self.branch, self.steps
        shared = (id(x), weight.shape[1:], weight.dtype, bias is None, repr(options))
        return self.operation.function, self.activation, self.window, self.direct, shared


def find_rewrites(traces: list[list[Operation]], sources: Sequence[Tensor]) -> list[tuple[str, Rewrite]]:
    """The rewrites that apply to these branches, each with its name."""
    layers = [layer for branch, trace in enumerate(traces) for layer in _find_layers(branch, trace)]
    if sum(layer.operation.result.numel() for layer in layers) < SMALLEST:
        return []
    if not find_spec("triton"):
        layers = [Layer(layer.branch, layer.steps[:1], layer.operation) for layer in layers]
    fixed = {id(source) for source in sources}
    inputs = [layer.arguments["input"] for layer in layers if layer.window]
    wide = frozenset(id(x) for x in inputs if id(x) in fixed and x.shape[1] >= MANY_CHANNELS)
    found = [_pooled("fused with", layers, each) for each in dict.fromkeys([frozenset(), wide])] if inputs else []
    layers = [layer.with_direct_kernel() for layer in layers]
    if any(layer.direct for layer in layers):
        found.append(_pooled("inside", layers, wide))

    alike: dict[Hashable, list[Layer]] = defaultdict(list)
    for layer in layers:
        alike[layer.merge_key(fixed)].append(layer)
    if len(alike) < len(layers):
        groups = [group for group in alike.values() if len(group) > 1 or group[0].window]
        found.append(("branches merged", partial(_apply, groups, frozenset())))
    return found


def _pooled(how: str, layers: list[Layer], channels_last: frozenset[int]) -> tuple[str, Rewrite]:
    name = f"convolutions {how} their pools{', channels last' if channels_last else ''}"
    return name, partial(_apply, [[layer] for layer in layers if layer.window], channels_last)


def _apply(groups: list[list[Layer]], channels_last: frozenset[int], proxies: Proxies) -> Replacements:
    """Run each group as one layer, and read the sources whose ids are in `channels_last` in that layout.

    The replacements keep the results of the shared work alive, since other streams read them.
    """
    transposed = {source: _to_channels_last(proxies[source]) for source in channels_last}
    replacements: dict[tuple[int, int], Any] = {}
    for group in groups:
        if len(group) > 1:
            makers = _merge(group, proxies)
        else:
            makers = [partial(_compute, group[0], transposed.get(id(group[0].arguments["input"])))]
        for layer, make in zip(group, makers, strict=True):
            replacements |= layer.replacements(make)
    return replacements


def _to_channels_last(x: Tensor) -> Tensor:
    from stepline.nn.branches.conv_kernels import ToChannelsLast  # Needs Triton.

    return ToChannelsLast.apply(x)


def _compute(layer: Layer, transposed: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return layer.compute(x.contiguous() if transposed is None else transposed, weight, bias)


def _merge(group: list[Layer], proxies: Proxies) -> list[Callable[..., Tensor]]:
    x, weight, bias = ([proxies.get(id(s.arguments[name])) for s in group] for name in ("input", "weight", "bias"))
    whole = group[0].compute(x[0], torch.cat(weight), None if bias[0] is None else torch.cat(bias))  # type: ignore[arg-type]
    channels = -1 if group[0].operation.function is F.linear else 1
    parts = whole.split([len(layer.arguments["weight"]) for layer in group], channels)
    return [partial(lambda part, *_: part.clone(memory_format=torch.contiguous_format), part) for part in parts]


def _find_layers(branch: int, trace: list[Operation]) -> list[Layer]:
    readers = defaultdict(list)
    for step, operation in enumerate(trace):
        if not _asks_about_shape(operation):
            for tensor in tensors_in((operation.args, operation.kwargs)):
                readers[id(tensor)].append(step)

    def only_reader(step: int) -> int | None:
        later = [reader for reader in readers[id(trace[step].result)] if reader > step]
        in_place = later and trace[later[0]].result is trace[step].result
        usable = (len(later) == 1 or in_place) and trace[later[0]].modes == trace[step].modes
        return later[0] if usable and trace[later[0]].args else None

    layers = []
    for step, operation in enumerate(trace):
        if operation.modes != trace[-1].modes or not _is_simple_layer(operation):
            continue
        layer = longer = Layer(branch, (step,), operation)
        following = only_reader(step) if _can_pool(operation) else None
        if following and (activation := _ACTIVATIONS.get(trace[following].function)):
            longer = replace(layer, steps=(step, following), activation=activation)
            following = only_reader(following)
        if following and (window := _window(trace[following])):
            layer = replace(longer, steps=(*longer.steps, following), window=window)
        layers.append(layer)
    return layers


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
