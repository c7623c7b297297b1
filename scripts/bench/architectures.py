"""Step models that no fused cell covers, written as their users would write them, with random weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOKENS, BETWEEN, FEATURES = 256, 256, 32


class StockCell(nn.Module):
    """An `nn.LSTMCell` or an `nn.GRUCell`, with a residual connection."""

    def __init__(self, width: int, kind: type[nn.Module]) -> None:
        super().__init__()
        self.cell, self.shapes = kind(width, width), [(width,)] * (2 if kind is nn.LSTMCell else 1)

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        new = list(self.cell(x, tuple(state))) if len(state) == 2 else [self.cell(x, state[0])]
        return x + new[0], new


class NormLstm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_input, self.of_state = (
            nn.Sequential(nn.Linear(width, 4 * width, bias=False), nn.LayerNorm(4 * width)) for _ in range(2)
        )
        self.norm, self.shapes = nn.LayerNorm(width), [(width,), (width,)]

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        write, keep, candidate, show = (self.of_input(x) + 0.3 * self.of_state(state[0])).chunk(4, 1)
        cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        hidden = show.sigmoid() * self.norm(cell).tanh()
        return x + hidden, [hidden, cell]


class Mamba(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner, self.sizes = 2 * width, [max(1, width // 16), 16, 16]
        self.norm, self.into = nn.RMSNorm(width), nn.Linear(width, 2 * inner, bias=False)
        self.select, self.delta = nn.Linear(inner, sum(self.sizes), bias=False), nn.Linear(self.sizes[0], inner)
        self.taps, self.skip = nn.Parameter(torch.randn(inner, 4) / 2), nn.Parameter(torch.ones(inner))
        self.log_rates = nn.Parameter(torch.arange(1.0, 17).log().expand(inner, 16).clone())
        self.out, self.shapes = nn.Linear(inner, width, bias=False), [(inner, 4), (inner, 16)]

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        signal, gate = self.into(self.norm(x)).chunk(2, 1)
        recent = torch.cat([state[0][..., 1:], signal[..., None]], 2)
        signal = F.silu((recent * self.taps).sum(2))
        low, write, read = self.select(signal).split(self.sizes, 1)
        delta = F.softplus(self.delta(low))[..., None]
        hidden = state[1] * (-delta * self.log_rates.exp()).exp() + delta * write[:, None] * signal[..., None]
        y = (hidden * read[:, None]).sum(2) + self.skip * signal
        return x + self.out(y * F.silu(gate)), [recent, hidden]


class LinearAttention(nn.Module):
    """As in RWKV: a token shift, and for each head a matrix that decays."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads, self.shapes = width // 32, [(width,), (width // 32, 32, 32)]
        self.norm, self.shift = nn.LayerNorm(width), nn.Parameter(torch.rand(width))
        self.project, self.out = nn.Linear(width, 4 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.ReLU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        normed = self.norm(x)
        r, k, v, w = self.project(torch.lerp(normed, state[0], self.shift)).view(len(x), 4, self.heads, 32).unbind(1)
        matrix = state[1] * (w + 2).sigmoid()[..., None] + k[..., None] * v[..., None, :]
        x = x + self.out(torch.einsum("bhk,bhkv->bhv", r, matrix).flatten(1) / 8)
        return x + self.mlp(x), [normed, matrix]


class CausalConvolution(nn.Module):
    """As in a streaming Conformer: a gated depthwise convolution over the last 15 steps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.into, self.out = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.convolution, self.shapes = nn.Conv1d(width, width, 15, groups=width), [(width, 14)]
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        recent = torch.cat([state[0], F.glu(self.into(self.norm(x)))[..., None]], 2)
        x = x + self.out(F.silu(self.convolution(recent)[..., 0]))
        return x + self.mlp(x) / 2, [recent[..., 1:]]


class Transformer(nn.Module):
    """As in GPT-2."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.key_heads, self.shapes = width // 64, []

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.qkv(self.norm(x)).view(len(x), 3, -1, 64).unbind(1)
        x = x + self.out(memory.attend(q, k, v).flatten(1))
        return x + self.mlp(x), []


class Llama(nn.Module):
    """Rotary positions, four queries to a key, and a gated MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = [width // 64, max(1, width // 256), max(1, width // 256)]
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 64 * sum(self.heads), bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)
        self.key_heads, self.shapes = self.heads[1], []

    def forward(self, x: Tensor, state: list[Tensor], memory: Any) -> tuple[Tensor, list[Tensor]]:
        q, k, v = self.qkv(self.norms[0](x)).view(len(x), -1, 64).split(self.heads, 1)
        angles = memory.position[:, None, None] * 1e4 ** -(torch.arange(32, device=x.device) / 32)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], 2) for a, b in (q.chunk(2, 2), k.chunk(2, 2)))
        x = x + self.out(memory.attend(q, k, v).flatten(1))
        gate, value = self.up(self.norms[1](x)).chunk(2, 1)
        return x + self.down(F.silu(gate) * value), []


class Layers(nn.Module):
    """A stack of blocks between two linear layers. With `feedback`, its last output is added to its next input."""

    def __init__(self, blocks: list[nn.Module], width: int, is_first: bool, feedback: bool, positions: int) -> None:
        super().__init__()
        self.positions, gives = positions, BETWEEN if is_first else FEATURES
        self.front = nn.Embedding(TOKENS, width) if is_first else nn.Linear(BETWEEN, width)
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(width, gives)
        self.back = nn.Linear(gives, width) if feedback else None
        self.place = nn.Embedding(positions, width) if isinstance(blocks[0], Transformer) else None

    def initial_state(self, n: int) -> dict[str, Any]:
        zeros = self.head.weight.new_zeros
        state = {"blocks": [[zeros(n, *shape) for shape in block.shapes] for block in self.blocks]}
        return state | ({"y": zeros(n, self.head.out_features)} if self.back is not None else {})

    def step(self, x: Tensor, state: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        return self.through_blocks(x, state, None)

    def through_blocks(self, x: Tensor, state: dict[str, Any], memory: Any) -> tuple[Tensor, dict[str, Any]]:
        x, new = self.front(x), []
        if self.place is not None:
            x = x + self.place(memory.position)
        if self.back is not None:
            x = x + self.back(state["y"])
        for block, old in zip(self.blocks, state["blocks"], strict=True):
            x, kept = block(x, old, memory)
            new.append(kept)
        y = self.head(x).tanh()
        return y, {"blocks": new} | ({"y": y} if self.back is not None else {})


class OnKv(Layers):
    def step(self, x: Tensor, state: dict[str, Any], kv: Any) -> tuple[Tensor, dict[str, Any]]:
        return self.through_blocks(x, state, kv)


class OnBuffers(Layers):
    """The same model over buffers of a fixed size, which is how PyTorch's graphs need it."""

    def initial_state(self, n: int) -> dict[str, Any]:
        zeros = self.head.weight.new_zeros
        caches = [[zeros(n, block.key_heads, self.positions, 64) for _ in range(2)] for block in self.blocks]
        return super().initial_state(n) | {"position": zeros(n, dtype=torch.long), "caches": caches}

    def step(self, x: Tensor, state: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        buffers = Buffers(state["position"].clamp(max=self.positions - 1), state["caches"])
        y, new = self.through_blocks(x, state, buffers)
        return y, new | {"position": buffers.position + 1, "caches": state["caches"]}


class Buffers:
    def __init__(self, position: Tensor, caches: list[list[Tensor]]) -> None:
        self.position, self.caches, self.layer = position, caches, 0
        self.rows = torch.arange(len(position), device=position.device)
        self.is_seen = (torch.arange(caches[0][0].shape[2], device=position.device) <= position[:, None])[:, None, None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        (keys, values), self.layer = self.caches[self.layer], self.layer + 1
        keys[self.rows, :, self.position], values[self.rows, :, self.position] = k, v
        grouped = q.view(len(q), k.shape[1], -1, 64)  # The queries that share a key attend side by side.
        return F.scaled_dot_product_attention(grouped, keys, values, self.is_seen).reshape(q.shape)


# Each kind's block, width and depth, for the first model and for the second.
KINDS: dict[str, list[tuple[Any, int, int]]] = {
    "residual": [
        (lambda width: StockCell(width, nn.LSTMCell), 1280, 2),
        (lambda width: StockCell(width, nn.GRUCell), 896, 3),
    ],
    "norm-lstm": [(NormLstm, 1024, 3)] * 2,
    "mamba": [(Mamba, 768, 12)] * 2,
    "transformer": [(Transformer, 768, 12)] * 2,
    "linear-attention": [(LinearAttention, 512, 8)] * 2,
    "convolution": [(CausalConvolution, 512, 10)] * 2,
    "llama": [(Llama, 1024, 6)] * 2,
}


def link(
    index: int, kind: str, feedback: bool = False, buffers: bool = False, shrink: int = 1, positions: int = 1024
) -> nn.Module:
    """The first or the second model of a pair, with the same weights in any process, on `kv` or on `buffers`."""
    torch.manual_seed(index)
    block, width, depth = KINDS[kind][index]
    width, depth = max(64, width // shrink // 64 * 64), max(1, depth // shrink)
    blocks = [block(width) for _ in range(depth)]
    form = Layers if not hasattr(blocks[0], "key_heads") else OnBuffers if buffers else OnKv
    return form(blocks, width, index == 0, feedback, positions).eval().requires_grad_(False)


def token_queries(count: int, longest: int = 1000) -> list[Tensor]:
    """Most are near 220 steps, and some are far shorter or longer, as in real work."""
    generator = torch.Generator().manual_seed(0)
    lengths = (0.22 * longest * (0.7 * torch.randn(count, generator=generator)).exp()).long().clamp(8, longest)
    return list(torch.randint(TOKENS, (int(lengths.sum()),), generator=generator).split(lengths.tolist()))
