"""Every use of torch's private names, so that a new release of torch has one file to check."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = ["DispatchMode", "spin_gpu", "tree_flatten", "tree_leaves", "tree_map_only", "version"]


class DispatchMode(TorchDispatchMode):
    """A mode that sees ATen's operations, also those of TorchScript, which no `TorchFunctionMode` does."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch._dynamo, which takes seconds.


def version(tensor: Tensor) -> int:
    """Counts a tensor's changes in place. One made under `inference_mode` has no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def spin_gpu(cycles: int) -> None:
    """Keep the current stream busy, so that what is queued behind it runs without waiting for the host."""
    torch.cuda._sleep(cycles)
