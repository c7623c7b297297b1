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
    runs as the plain loop; `explain()` says which is which.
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
