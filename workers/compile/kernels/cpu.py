"""Cells and linear layers on a CPU, over weights that are packed once for oneDNN.

The operators are private to torch. None is looked up before a layer needs it, and `Fuser` steps aside if one fails.
"""

import torch
from torch import Tensor

from stepline.workers.compile.kernels.layer import Kind, Weights, fits, packed_copy
from stepline.workers.torch_internals import onednn_operator

# The checks and the oneDNN call cost about 25 µs, which fewer multiplications than this do not repay.
_MIN_WORK = 2**21
# A batch thinner than this waits for the weights to arrive, and costs as much.
_THIN_BATCH = 4
# oneDNN picks a layout for one batch width. Any other width runs on it too.
_TYPICAL_BATCH = 64

_LSTM_MODE = 2

_Affine = tuple[Tensor, Tensor | None]


class CpuLayers:
    """Runs cells and linear layers with oneDNN."""

    def run(self, kind: Kind, x: Tensor, state: tuple[Tensor, ...], weights: Weights) -> tuple[Tensor, ...] | None:
        """The layer's outputs, or None where the plain operation is the better one."""
        count = weights.w_ih.numel() + (0 if weights.w_hh is None else weights.w_hh.numel())
        if x.dim() != 2 or count * max(x.size(0), _THIN_BATCH) < _MIN_WORK:
            return None
        if not _is_supported(x.dtype) or not fits(kind, x, state, weights):
            return None
        size = count * x.element_size()
        if kind == "lstm_cell":
            layer = packed_copy(weights, kind, size, lambda: _pack_lstm(weights))
            return _lstm(layer, x, *state) if layer else None
        packed = packed_copy(weights, kind, size, lambda: _pack(kind, weights))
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
        return (gates.tanh_() if kind == "rnn_tanh_cell" else gates.relu_(),)


def _is_supported(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_operator("has_bfloat16")())


def _pack_lstm(weights: Weights) -> tuple[Tensor, ...]:
    rows, inputs = weights.w_ih.shape
    matrices = (w.detach().contiguous() for w in weights[:2] if w is not None)
    shape = [1, _TYPICAL_BATCH, inputs]
    packed = onednn_operator("pack_lstm")(*matrices, rows // 4, False, True, False, shape)
    return *packed, *(weights.w_ih.new_zeros(rows) if b is None else b.clone() for b in weights[2:])


def _lstm(layer: tuple[Tensor, ...], x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    """Take one step with oneDNN's LSTM layer, which applies the gates while their products are still in the cache."""
    if len(x) == 1:  # Without AVX-512, a lone row would have the weights laid out anew in each call.
        return tuple(pair[:1] for pair in _lstm(layer, *(torch.cat([row, row]) for row in (x, h, c))))
    x, h, c = x.contiguous()[None], h.contiguous(), c.contiguous()
    step = onednn_operator("lstm")
    return step(x, *layer, h, c, False, [], _LSTM_MODE, h.size(1), 1, True, False, False, False)[1:3]


def _pack(kind: Kind, weights: Weights) -> list[_Affine]:
    """Pack for one product over `[x, h]`. A GRU needs two, since its reset gate scales only the state's part."""
    halves = [(w, b) for w, b in zip(weights[:2], weights[2:], strict=True) if w is not None]
    if kind != "gru_cell":
        biases = [b for _, b in halves if b is not None]
        halves = [(torch.cat([w for w, _ in halves], 1), torch.stack(biases).sum(0) if biases else None)]
    reorder = onednn_operator("pack_linear")
    return [(reorder(w.detach().contiguous(), _TYPICAL_BATCH), b if b is None else b.clone()) for w, b in halves]


def _apply(affine: _Affine, x: Tensor) -> Tensor:
    return onednn_operator("linear").default(x.contiguous(), *affine, "none", [], "")
