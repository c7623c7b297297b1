"""Prompts packed end to end, and CUDA graphs for batches so small that launching them costs more than running them."""

import torch
from torch import Tensor

from stepline.workers.cuda.graphs import GraphCache
from stepline.workers.hf.decoder import Decoder
from stepline.workers.hf.layers import Places

# A batch is padded to the next of these, by a fifth at most past the first few.
_SIZES = [32, 64, 96, *(quarters << shift for shift in range(5, 11) for quarters in (4, 5, 6, 7)), 8192]
# Up to this many multiply-adds in a layer, a fast GPU finishes it before Python has launched the next.
_LAUNCH_BOUND = 3e10


def pack(xs: Tensor, lengths: Tensor, rows: Tensor, total: int) -> tuple[Tensor, Places, Tensor]:
    """Return the `total` real tokens of xs: [n, T], their places, and the index of each prompt's last."""
    ends = lengths.cumsum(0)
    index = torch.arange(total, device=xs.device)
    owners = torch.searchsorted(ends, index, right=True)
    positions = index - (ends - lengths)[owners]
    return xs[owners, positions], Places(rows[owners], positions, prompts=True), ends - 1


class PrefillGraphs:
    """`Decoder.hidden` over one cache, captured at several sizes. The padding goes to the scratch row."""

    def __init__(self, decoder: Decoder, cache: Tensor, most_tokens: int) -> None:
        layer = decoder.layers[0]
        per_token = sum(linear.weight.numel() for linear in (layer.qkv, layer.out, layer.up, layer.down))
        sizes = [size for size in _SIZES if size <= max(_SIZES[0], min(most_tokens, _LAUNCH_BOUND / per_token))]
        self.most_tokens = sizes[-1]
        self._inputs = torch.zeros(3, self.most_tokens, dtype=torch.int64, device=cache.device)
        self._hidden = cache.new_empty(self.most_tokens, decoder.embedding.shape[1])

        def run(inputs: Tensor) -> None:
            tokens, rows, positions = inputs
            self._hidden[: len(tokens)] = decoder.hidden(tokens, Places(rows, positions, prompts=True), cache)

        caller = torch.cuda.current_stream(cache.device)
        stream = torch.cuda.Stream(cache.device)
        stream.wait_stream(caller)
        self._graphs = GraphCache[None](stream)
        for size in reversed(sizes):
            with torch.cuda.stream(stream):
                run(self._inputs[:, :size])
            self._graphs.capture(size, run, self._inputs[:, :size])
        caller.wait_stream(stream)

    def hidden(self, tokens: Tensor, places: Places) -> Tensor:
        """The next call overwrites the result."""
        count = len(tokens)
        self._inputs.zero_()
        self._inputs[:, :count] = torch.stack([tokens, places.rows, places.positions])
        self._graphs.fitting(count).graph.replay()
        return self._hidden[:count]
