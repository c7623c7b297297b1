"""Other ways to compute the layers of the branches, with fewer or faster kernels.

These rewrites are tried, and kept only where they give the loop's results and measure faster:
- a convolution, its bias, an activation and a max pool become one `conv_pool`, which in inference can be one kernel;
- an input of many channels is made channels-last once, where cuDNN would do so for each convolution and each gradient;
- convolutions or linear layers that read the same input, in different branches, become one wider layer.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepline.nn.branches.sites import Site, find_sites
from stepline.nn.branches.swap import Edits, Operation

SMALLEST = 2**20
"""Values that the layers must compute in all. Below that a call's time goes to the host, whatever the kernels."""
MANY_CHANNELS = 16


@dataclass(frozen=True)
class Script:
    name: str
    groups: Sequence[Sequence[Site]]
    """The sites of a group run as one layer."""
    channels_last: frozenset[int] = frozenset()
    """The ids of the sources that the sites read in that layout."""

    def begin(self, stand_ins: dict[int, Tensor]) -> dict[int, Edits]:
        """Do what branches share, and return each one's edits. They hold the results, which other streams read."""
        turned = {source: _turn(stand_ins[source]) for source in self.channels_last}
        edits: dict[int, Any] = defaultdict(dict)
        for group in self.groups:
            if len(group) > 1:
                makers = _merge(group, stand_ins)
            else:
                makers = [partial(_compute, group[0], turned.get(id(group[0].arguments["input"])))]
            for site, make in zip(group, makers, strict=True):
                edits[site.branch] |= site.edits(make)
        return edits


NOTHING = Script("unchanged", [])


def scripts(traces: list[list[Operation]], sources: Sequence[Tensor]) -> list[Script]:
    sites = [site for branch, trace in enumerate(traces) for site in find_sites(branch, trace)]
    if sum(site.layer.result.numel() for site in sites) < SMALLEST:
        return []
    if not find_spec("triton"):
        sites = [Site(site.branch, site.steps[:1], site.layer) for site in sites]
    fixed = {id(source) for source in sources}
    inputs = [site.arguments["input"] for site in sites if site.window]
    wide = frozenset(id(x) for x in inputs if id(x) in fixed and x.shape[1] >= MANY_CHANNELS)
    found = [_pooled("fused with", sites, each) for each in dict.fromkeys([frozenset(), wide])] if inputs else []
    sites = [site.made_direct() for site in sites]
    if any(site.direct for site in sites):
        found.append(_pooled("inside", sites, wide))

    alike: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        alike[_kind(site, fixed)].append(site)
    if len(alike) < len(sites):
        groups = [group for group in alike.values() if len(group) > 1 or group[0].window]
        found.append(Script("branches merged", groups))
    return found


def _pooled(how: str, sites: list[Site], channels_last: frozenset[int]) -> Script:
    name = f"convolutions {how} their pools{', channels last' if channels_last else ''}"
    return Script(name, [[site] for site in sites if site.window], channels_last)


def _turn(x: Tensor) -> Tensor:
    from stepline.nn.branches.layout import ToChannelsLast  # Needs Triton.

    return ToChannelsLast.apply(x)


def _compute(site: Site, turned: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return site.compute(x.contiguous() if turned is None else turned, weight, bias)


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
