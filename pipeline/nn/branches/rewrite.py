"""Finding, in the traces of the branches, operations that can become one.

These rewrites are tried, and kept only where they give the loop's results and measure faster:
- a convolution, its bias, an activation and a max pool become one `conv_pool`, which in inference can be one kernel;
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

from stepline.nn.branches.swap import Edits, Operation

SMALLEST = 2**20
"""Values that the layers must compute in all. Below that a call's time goes to the host, whatever the kernels."""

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


@dataclass(frozen=True)
class Script:
    name: str
    groups: Sequence[Sequence[Site]]
    """The sites of a group run as one layer."""

    def begin(self, stand_ins: dict[int, Tensor]) -> dict[int, Edits]:
        """Run the merged layers, and return each branch's edits. They hold the results, which other streams read."""
        edits: dict[int, Any] = defaultdict(dict)
        for group in self.groups:
            makers = _merge(group, stand_ins) if len(group) > 1 else [group[0].compute]
            for site, make in zip(group, makers, strict=True):
                edits[site.branch] |= site.edits(make)
        return edits


NOTHING = Script("unchanged", [])


def scripts(traces: list[list[Operation]], sources: Sequence[Tensor]) -> list[Script]:
    sites = [site for branch, trace in enumerate(traces) for site in _sites(branch, trace)]
    if sum(site.layer.result.numel() for site in sites) < SMALLEST:
        return []
    if not find_spec("triton"):
        sites = [Site(site.branch, site.steps[:1], site.layer) for site in sites]
    found = []
    if any(site.window for site in sites):
        found.append(Script("convolutions fused with their pools", [[site] for site in sites if site.window]))
    sites = [site.made_direct() for site in sites]
    if any(site.direct for site in sites):
        found.append(Script("convolutions inside their pools", [[site] for site in sites if site.window]))

    alike: dict[Hashable, list[Site]] = defaultdict(list)
    fixed = {id(source) for source in sources}
    for site in sites:
        alike[_kind(site, fixed)].append(site)
    if len(alike) < len(sites):
        groups = [group for group in alike.values() if len(group) > 1 or group[0].window]
        found.append(Script("branches merged", groups))
    return found


def _merge(group: Sequence[Site], stand_ins: dict[int, Tensor]) -> list[Callable[..., Tensor]]:
    x, weight, bias = ([stand_ins.get(id(s.arguments[name])) for s in group] for name in ("input", "weight", "bias"))
    whole = group[0].compute(x[0], torch.cat(weight), None if bias[0] is None else torch.cat(bias))  # type: ignore[arg-type]
    channels = -1 if group[0].layer.function is F.linear else 1
    parts = whole.split([len(site.arguments["weight"]) for site in group], channels)
    return [partial(lambda part, *_: part.clone(memory_format=torch.contiguous_format), part) for part in parts]


def _kind(site: Site, fixed: set[int]) -> Hashable:
    """Equal for sites that can merge: the same computation on the same input, with weights that exist beforehand."""
    x, weight, bias, *options = site.arguments.values()
    if not all(tensor is None or id(tensor) in fixed for tensor in (x, weight, bias)):
        return site.branch, site.steps
    shared = (id(x), weight.shape[1:], weight.dtype, bias is None, repr(options))
    return site.layer.function, site.activation, site.window, site.direct, shared


def _sites(branch: int, trace: list[Operation]) -> list[Site]:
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
