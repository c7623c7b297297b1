"""When a cell may read its state before the previous kernel has ended.

Each of our kernels lets the next one start only once its own predecessor has ended. So when two are launched back to
back, all that the second reads is final, except the outputs of the first. In a stack of cells that is only x, and the
state's half of the product overlaps the layer below. Any doubt means waiting, which is always right.
"""

import torch
from torch import Tensor


class Overlap:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.restart()

    def restart(self) -> None:
        self._stream: torch.cuda.Stream | None = torch.cuda.current_stream(self._device)
        self._in_flight: set[int] = set()
        self._allocations = 0

    def note_other_work(self) -> None:
        self._in_flight = set()
        if self._stream != torch.cuda.current_stream(self._device):
            self._stream = None  # A join with that stream could come unseen, at any later point.

    def note_launch(self, outputs: tuple[Tensor, ...]) -> None:
        self.note_other_work()
        self._in_flight = _storages(outputs)
        self._allocations = self._count_allocations()

    def is_settled(self, state: tuple[Tensor, ...]) -> bool:
        return (
            bool(self._in_flight)
            and self._in_flight.isdisjoint(_storages(state))
            and self._stream == torch.cuda.current_stream(self._device)
            # TorchScript and extensions launch kernels that no mode sees. Their outputs give them away.
            and self._allocations == self._count_allocations()
        )

    def _count_allocations(self) -> int:
        return torch.cuda.memory_stats_as_nested_dict(self._device)["allocation"]["all"]["allocated"]


def _storages(tensors: tuple[Tensor, ...]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
