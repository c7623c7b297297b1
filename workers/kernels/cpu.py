"""Cells and linear layers on a CPU, over weights packed once for oneDNN."""

import torch
from torch import Tensor

from stepline.workers.kernels.cache import packed_copy
from stepline.workers.kernels.layer import Kind, Weights, fits

# The checks and the oneDNN call cost about 25 µs, which fewer multiplications than this do not repay.
_MIN_WORK = 2**22
# A batch thinner than this waits for the weights to arrive, and costs as much.
_THIN_BATCH = 4
# oneDNN picks a layout for one batch width. Any other width runs on it too.
_TYPICAL_BATCH = 64

_Affine = tuple[Tensor, Tensor | None]


class CpuLayers:
    def __init__(self) -> None:
        self._dtypes = set()
        if torch.backends.mkldnn.is_available():
            self._dtypes.add(torch.float32)
            if torch.ops.mkldnn._is_mkldnn_bf16_supported():
                self._dtypes.add(torch.bfloat16)

    def run(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None:
        """The layer's outputs, or None where the plain operation is the better one."""
        count = weights.w_ih.numel() + (0 if weights.w_hh is None else weights.w_hh.numel())
        if x.dim() != 2 or count * max(x.size(0), _THIN_BATCH) < _MIN_WORK:
            return None
        if x.dtype not in self._dtypes or not fits(kind, x, state, weights):
            return None
        packed = packed_copy(weights, kind, count * x.element_size(), lambda: _pack(kind, weights))
        if packed is None:
            return None
        if kind == "linear":
            return (_apply(packed[0], x),)
        if kind == "gru_cell":
            of_input, of_state = _apply(packed[0], x), _apply(packed[1], state[0])
            cut = 2 * state[0].shape[1]
            reset, update = (of_input[:, :cut] + of_state[:, :cut]).sigmoid_().chunk(2, 1)
            candidate = torch.addcmul(of_input[:, cut:], reset, of_state[:, cut:]).tanh_()
            return (candidate.add_((state[0] - candidate).mul_(update)),)
        gates = _apply(packed[0], torch.cat([x, state[0]], 1))
        if kind != "lstm_cell":
            return (gates.tanh_() if kind == "rnn_tanh_cell" else gates.relu_(),)
        admit, forget, candidate, expose = gates.chunk(4, 1)
        cell = torch.addcmul(forget.sigmoid_() * state[1], admit.sigmoid_(), candidate.tanh_())
        return cell.tanh().mul_(expose.sigmoid_()), cell


def _pack(kind: Kind, weights: Weights) -> list[_Affine]:
    """One product over `[x, h]`. A GRU needs two, since its reset gate scales only the state's share."""
    halves = [(w, b) for w, b in zip(weights[:2], weights[2:], strict=True) if w is not None]
    if kind != "gru_cell":
        biases = [b for _, b in halves if b is not None]
        halves = [(torch.cat([w for w, _ in halves], 1), torch.stack(biases).sum(0) if biases else None)]
    reorder = torch.ops.mkldnn._reorder_linear_weight
    return [(reorder(w.detach().contiguous(), _TYPICAL_BATCH), b if b is None else b.clone()) for w, b in halves]


def _apply(affine: _Affine, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), *affine, "none", [], "")
