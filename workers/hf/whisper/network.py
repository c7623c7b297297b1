"""Whisper's arithmetic. Its encoder reads log-mel features, which are computed from the samples on the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepline.workers.cuda.device import Device
from stepline.workers.hf.seq2seq import ops
from stepline.workers.hf.seq2seq.layers import Linear
from stepline.workers.hf.seq2seq.network import Network
from stepline.workers.hf.whisper.options import FRAME, FRAMES_PER_POSITION

_DYNAMIC_RANGE = 8.0  # in powers of ten


def feature_extractor(config: Any) -> Any:
    """transformers' own, for one window."""
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
    extractor.n_samples = config.max_source_positions * FRAMES_PER_POSITION * FRAME
    return extractor


class SpeechNetwork(Network):
    """A step of its input is a frame of samples."""

    input_dtype = torch.float32
    _is_long = True

    def __init__(self, model: Any, device: Device, capacity: int, fuses: bool) -> None:
        super().__init__(model, device, capacity, fuses)
        extractor, encoder = feature_extractor(model.config), model.get_encoder()
        self._positions = model.config.max_source_positions
        self._convolutions = [
            (Linear.constant(each.weight.transpose(1, 2).flatten(1), each.bias), each.stride[0])
            for each in (encoder.conv1, encoder.conv2)
        ]
        self._filters = torch.tensor(extractor.mel_filters, dtype=torch.float32, device=device.torch_device)
        self._taper = torch.hann_window(extractor.n_fft, device=device.torch_device)

    def sources(self, lengths: np.ndarray) -> np.ndarray:
        return np.full_like(lengths, self._positions)

    def prefill_count(self, sources: np.ndarray) -> int:
        """A power of two, since cuDNN and cuFFT make a plan for each size of batch."""
        return 1 << super().prefill_count(sources).bit_length() - 1

    def prefill_sizes(self) -> list[int]:
        most = self.prefill_count(np.full(self.prefill_positions, self._positions))
        return [self._positions << power for power in range(most.bit_length())]

    def warm_up(self) -> None:
        """Have cuFFT's plans made. cuDNN makes its own as the graphs are captured."""
        for count in (size // self._positions for size in self.prefill_sizes()):
            self.embed(self._taper.new_zeros(count, FRAME), np.ones(count, np.int64), np.zeros(count, np.int64))

    def _attention_scope(self) -> AbstractContextManager[Any]:
        """cuDNN's attention is the fastest where torch prefers it, and here it meets few shapes."""
        return nullcontext()

    def _encoder_attention(self, positions: Tensor, lengths: Tensor) -> Any:
        """All windows have one length. It is known on the host, so a graph can hold torch's own attention."""
        lengths = torch.full(lengths.shape, self._positions, device="cpu")
        return ops.PackedAttention(positions, lengths, self._encoder.heads, self._encoder.scale, None)

    def _embed_source(self, frames: Tensor, lengths: np.ndarray, positions: Tensor) -> Tensor:
        length = self._positions * FRAMES_PER_POSITION
        spots = np.arange(len(frames)) + (np.arange(len(lengths)) * length - lengths.cumsum() + lengths).repeat(lengths)
        samples = frames.new_zeros(len(lengths) * length, FRAME).index_copy_(0, self.device.upload(spots), frames)
        spectra = torch.stft(
            samples.view(len(lengths), -1), len(self._taper), FRAME, window=self._taper, return_complex=True
        )
        x = (self._filters.T @ spectra[..., :-1].abs().square()).clamp(min=1e-10).log10()  # [n, mel bins, frames]
        x = ((x.maximum(x.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE) + 4) / 4).to(self.dtype).transpose(1, 2)
        for linear, stride in self._convolutions:
            # As a product over three neighbouring frames, a convolution needs no change of layout.
            threes = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).transpose(2, 3).flatten(2)
            x = self.ops.linear_gelu(threes.flatten(0, 1).contiguous(), *linear).unflatten(0, threes.shape[:2])
        assert self._encoder.positions is not None
        return (x + self._encoder.positions).flatten(0, 1)
