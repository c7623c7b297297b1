"""An encoder-decoder's arithmetic: the encoder on inputs packed end to end, and one step of the decoder."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stepline.workers.compile.fuse import Fuser, runs_triton
from stepline.workers.cuda.device import Device
from stepline.workers.hf.seq2seq import ops
from stepline.workers.hf.seq2seq.layers import Layer, Linear, Stack, take_apart
from stepline.workers.hf.seq2seq.ops import GROUP, Places
from stepline.workers.models.batch import without_cudnn_attention

_WIDEST_HEAD = 256
# The positions in one batch of the encoder. A CPU's should stay in its cache.
_GPU_PREFILL, _CPU_PREFILL = 24576, 2048


class Network:
    """A model of text. Its decoder takes at most `capacity` steps."""

    input_dtype = torch.int64
    _is_long = False

    def __init__(self, model: Any, device: Device, capacity: int, fuses: bool) -> None:
        self.device, self.dtype = device, model.dtype
        self._encoder, self._decoder = take_apart(model)
        self._layers, self._heads = self._decoder.layers, self._decoder.heads
        self._width = len(self._layers[0].qkv.weight) // (3 * self._heads)
        self.place_bytes = 2 * len(self._layers) * self._heads * self._width * self.dtype.itemsize
        """The keys and values of one position, in all layers."""
        self._pool = torch.empty(0)
        self.known_ids = 0 if self._encoder.tokens is None else len(self._encoder.tokens)
        """The size of the encoder's vocabulary, if it reads tokens."""
        self.prefill_positions = _CPU_PREFILL if device.stream is None else _GPU_PREFILL
        self._encoder_bias = self._decoder_bias = None
        if self._encoder.position_bias and self._decoder.position_bias:
            reach = model.config.relative_attention_max_distance
            self._encoder_bias = self._encoder.position_bias(reach + 1, 2 * reach + 1)[0, :, reach].contiguous()
            self._decoder_bias = self._decoder.position_bias(capacity, 1)[0, :, :, 0].contiguous()

        head = model.get_output_embeddings().weight
        self.vocabulary, padding = len(head), GROUP - len(head) % GROUP
        shift = getattr(model, "final_logits_bias", head.new_zeros(len(head))).flatten().to(head.dtype)
        head_weight, shift = (
            functional.pad(head, (0, 0, 0, padding)),
            functional.pad(shift, (0, padding), value=-np.inf),
        )
        self._head = Linear.constant(head_weight, shift)
        head.data = head_weight[: self.vocabulary]  # Embeddings that are tied to it need no copy of their own.
        self._cpu_fuser = Fuser(device.torch_device) if fuses and device.stream is None else nullcontext()
        scales = getattr(model.config, "scale_decoder_outputs", False)
        self._output_scale = model.config.d_model**-0.5 if scales else 1.0

        fits = self.dtype != torch.float64 and self._width <= _WIDEST_HEAD
        self.is_fused = bool(fuses and fits and runs_triton(device.torch_device))
        """It runs Triton kernels, and CUDA graphs can hold `encode` and `step`."""
        self.ops: Any = import_module("stepline.workers.hf.seq2seq.kernels") if self.is_fused else ops

    def allocate(self, places: int) -> None:
        """Make the pool, in place of any earlier one. It is never cleared, as nothing reads what it has not written."""
        self._pool = self._head.weight.new_empty(len(self._layers), 2, self._heads, places + 1, self._width)

    def sources(self, lengths: np.ndarray) -> np.ndarray:
        """The positions that the encoder gives for inputs of so many steps."""
        return lengths

    def prefill_count(self, sources: np.ndarray) -> int:
        """How many of these inputs go through the encoder together."""
        return max(1, int(np.count_nonzero(sources.cumsum() <= self.prefill_positions)))

    def prefill_sizes(self) -> list[int]:
        """The counts of positions for which the encoder gets a graph. From 512 on, padding adds at most a quarter."""
        sizes = (64, 256, *(quarters << power for power in range(7, 16) for quarters in (4, 5, 6, 7)))
        return [size for size in sizes if size < self.prefill_positions] + [self.prefill_positions]

    def embed(self, xs: Tensor, lengths: np.ndarray, starts: np.ndarray) -> tuple[Tensor, Tensor]:
        """The arguments of `encode`, for inputs that lie end to end, longest first. `starts` are in the pool."""
        sources = self.sources(lengths)
        positions = np.arange(sources.sum()) - (sources.cumsum() - sources).repeat(sources)
        table = self.device.upload(np.stack([positions, sources.repeat(sources), positions + starts.repeat(sources)]))
        with self._cpu_fuser:
            return self._embed_source(xs, lengths, table[0]), table

    def padding(self, size: int) -> tuple[Tensor, Tensor]:
        """Rows for `encode` that belong to no input. They go to the pool's last place, which no query has."""
        x, row = self._pool.new_zeros(size, self._head.weight.shape[1]), np.array([[0], [0], [self._pool.shape[3] - 1]])
        return x, self.device.upload(row.repeat(size, 1))

    def encode(self, x: Tensor, table: Tensor) -> None:
        """Run the encoder, and store the keys and values of its output.

        `table` is `[3, len(x)]`: each row's position in its input, that input's length, and its place in the pool.
        """
        positions, lengths, places = table
        with self._attention_scope(), self._cpu_fuser:
            memory = self._run(self._encoder, x, self._encoder_attention(positions, lengths))
            for layer, pool in zip(self._layers, self._pool, strict=True):
                assert layer.cross is not None
                new = layer.cross.kv(memory).view(len(memory), 2, self._heads, self._width)
                # Indexing costs by the element, not by the byte.
                word = self.dtype if self._width * self.dtype.itemsize % 8 else torch.int64
                pool.view(word).index_copy_(2, places, new.view(word).permute(1, 2, 0, 3))

    def step(self, tokens: Tensor, places: Places) -> Tensor:
        """From `int64[n, beams]` to the logits of the next tokens, `[n * beams, padded vocabulary]`."""
        positions = places.positions.clamp(min=0)[:, None].expand_as(tokens)
        x = self._decoder.embed(tokens.flatten(), positions.flatten())
        places = places._replace(is_long=self._is_long)
        attention = self.ops.Attention(self._pool, places, self._decoder.scale, self._decoder_bias)
        with without_cudnn_attention(), self._cpu_fuser:
            hidden = self._run(self._decoder, x, attention)
            return self._head(hidden if self._output_scale == 1 else hidden * self._output_scale)

    def _attention_scope(self) -> AbstractContextManager[Any]:
        return without_cudnn_attention()

    def _encoder_attention(self, positions: Tensor, lengths: Tensor) -> Any:
        return self.ops.PackedAttention(
            positions, lengths, self._encoder.heads, self._encoder.scale, self._encoder_bias
        )

    def _embed_source(self, ids: Tensor, lengths: np.ndarray, positions: Tensor, /) -> Tensor:
        if (unplaced := self._encoder.unplaced_token) is not None:
            skipped = functional.pad((ids == unplaced).cumsum(0), (1, 0))
            firsts = torch.arange(len(ids), device=ids.device) - positions
            positions = positions - (skipped[:-1] - skipped[firsts])
        return self._encoder.embed(ids, positions)

    def _run(self, stack: Stack, x: Tensor, attention: Any) -> Tensor:
        hidden = stack.first_norm(x) if stack.first_norm else x
        for sublayer, norm in zip(self._sublayers(stack, attention), stack.norms, strict=True):
            x, hidden = self.ops.add_norm(x if stack.first_norm else hidden, sublayer(hidden), norm)
        return hidden

    def _sublayers(self, stack: Stack, attention: Any) -> Iterator[Callable[[Tensor], Tensor]]:
        def attend(before: Linear, over: Callable[..., Tensor], number: int, after: Linear, x: Tensor) -> Tensor:
            return after(over(number, before(x)))

        def feed_forward(layer: Layer, x: Tensor) -> Tensor:
            return layer.feed_forward(self.ops.linear_gelu(x, *layer.before_gelu) if layer.before_gelu else x)

        for number, layer in enumerate(stack.layers):
            yield partial(attend, layer.qkv, attention.over_own, number, layer.out)
            if layer.cross:
                yield partial(attend, layer.cross.q, attention.over_source, number, layer.cross.out)
            yield partial(feed_forward, layer)
