"""Modules that run side by side."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from stepline.nn.branches.cache import Cache
from stepline.nn.branches.context import run_loop
from stepline.workers.torch_internals import MoveAwareModuleList


class Branches(MoveAwareModuleList):
    """A `ModuleList` that calls its modules in parallel, forward and backward.

    `Branches(convs, dim=1)(x)` is `torch.cat([m(x) for m in convs], 1)`. Without `dim` the outputs come as a tuple.
    Pass one input for all the modules, or one for each.

    On a GPU, calls that repeat are replayed from CUDA graphs. Whatever a graph would not do faithfully and faster
    runs as the plain loop; `explain()` says which is which. The third call with the same shapes, dtypes and modes is
    observed. Candidates are then captured with a stream for each branch, checked against the loop, and timed:

    - the branches as they are;
    - `Conv1d` or `Conv2d`, an optional ReLU, tanh or sigmoid, and a max pool whose windows tile, fused; also
      channels-last, from 16 channels;
    - convolutions or linear layers of one kernel size that read the same input, merged.

    All but the first match operations and not modules. They are tried from a million values, and never under
    `torch.use_deterministic_algorithms`. Triton takes a few seconds to compile them. Each time that the least recently
    used capture must be dropped, the next waits for four times as many calls.

    Results are the loop's under gradient accumulation, several calls before one backward, a backward for each output,
    `retain_graph`, `create_graph`, frozen parameters, `.to()`, `deepcopy` and `torch.save`. Hooks on parameters and on
    this module fire as usual. Each call is ordered on the current stream, and checks the attributes, containers,
    globals and closures that its graph froze.
    """

    def __init__(self, modules: Iterable[nn.Module] | None = None, dim: int | None = None) -> None:
        super().__init__(modules)
        if dim is not None and type(dim) is not int:
            raise TypeError(f"dim must be the dimension to concatenate along, or None for a tuple; got {dim!r}")
        self.dim = dim
        self._cache = Cache()

    def forward(self, *inputs: Any) -> Any:
        modules = tuple(self)
        if len(inputs) not in (1, len(modules)):
            raise TypeError(f"{len(modules)} branches take one input for all or one each; got {len(inputs)} inputs")
        if is_compiling() or self._cache.skips_lookup(inputs):
            return run_loop(modules, self.dim, inputs)
        return self._cache.call(modules, self.dim, inputs)

    def explain(self) -> list[str]:
        """A line for each signature of call that has come often enough: how it runs, and why."""
        return self._cache.explain()

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def __repr__(self) -> str:
        return nn.Module.__repr__(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if isinstance(index, slice):
            item.dim = self.dim
        return item

    def _after_move(self) -> None:
        # Graphs hold on to the weights, which `.cpu()` is expected to free. A move to where they are changes nothing.
        self._cache.drop_stale()
