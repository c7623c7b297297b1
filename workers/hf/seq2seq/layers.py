"""Takes transformers' encoder-decoders apart into one form. Their forward has one position for the whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

T5_FAMILIES = ("t5", "mt5")
FAMILIES = (*T5_FAMILIES, "bart", "mbart", "marian", "m2m_100", "pegasus", "whisper")


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, *parts: Any) -> "Linear":
        """One product that gives the outputs of these modules side by side."""
        if len(parts) == 1:
            return cls(parts[0].weight, parts[0].bias)
        weight = torch.cat([part.weight for part in parts])
        biases = [weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        return cls.constant(weight, None if all(part.bias is None for part in parts) else torch.cat(biases))

    @classmethod
    def constant(cls, weight: Tensor, bias: Tensor | None) -> "Linear":
        """`Fuser` packs only parameters."""
        return cls(nn.Parameter(weight, False), None if bias is None else nn.Parameter(bias, False))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class CrossAttention(NamedTuple):
    q: Linear
    kv: Linear
    out: Linear


class Layer(NamedTuple):
    qkv: Linear
    out: Linear
    cross: CrossAttention | None
    feed_forward: Callable[[Tensor], Tensor]
    before_gelu: Linear | None = None
    """If set, the feed-forward network starts with this and a GELU, and `feed_forward` is the rest of it."""


class Stack(NamedTuple):
    """An encoder or a decoder."""

    layers: list[Layer]
    heads: int
    scale: float
    norms: list[Any]
    """The norm that follows each residual sum."""
    first_norm: Any
    """Before the first layer. With None the norms are on the residual path, as in BART, and not beside it."""
    tokens: Tensor | None
    token_scale: float = 1.0
    positions: Tensor | None = None
    unplaced_token: int | None = None
    """NLLB gives its pad token no position."""
    embedding_norm: Any = None
    position_bias: Callable[[int, int], Tensor] | None = None
    """T5's, as `[1, heads, queries, keys]`."""

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        assert self.tokens is not None
        x = functional.embedding(ids, self.tokens)
        x = x if self.token_scale == 1 else x * self.token_scale
        if self.positions is not None:
            placed = functional.embedding(positions, self.positions)
            x = x + (placed if self.unplaced_token is None else placed * (ids != self.unplaced_token)[:, None])
        return self.embedding_norm(x) if self.embedding_norm else x


def take_apart(model: Any) -> tuple[Stack, Stack]:
    """The encoder and the decoder."""
    stack = _t5_stack if model.config.model_type in T5_FAMILIES else _bart_stack
    return stack(model.get_encoder()), stack(model.get_decoder())


def _t5_stack(module: Any) -> Stack:
    layers, norms = [], list[Any]()
    for block in module.block:
        own, cross, feed_forward = block.layer[0].SelfAttention, None, block.layer[-1].DenseReluDense
        if other := getattr(block.layer[1], "EncDecAttention", None):
            cross = CrossAttention(Linear.of(other.q), Linear.of(other.k, other.v), Linear.of(other.o))
        if module.config.dense_act_fn == "gelu_new":  # transformers spells it out in eight operations.
            feed_forward.act = nn.GELU("tanh")
        layers.append(Layer(Linear.of(own.q, own.k, own.v), Linear.of(own.o), cross, feed_forward))
        norms += [part.layer_norm for part in block.layer]
    first = module.block[0].layer[0].SelfAttention
    norms.append(module.final_layer_norm)
    return Stack(
        layers, first.n_heads, 1.0, norms[1:], norms[0], module.embed_tokens.weight, position_bias=first.compute_bias
    )


def _bart_stack(module: Any) -> Stack:
    layers, norms = [], list[Any]()
    for block in module.layers:
        own, cross = block.self_attn, None
        norms.append(block.self_attn_layer_norm)
        if other := getattr(block, "encoder_attn", None):
            kv = Linear.of(other.k_proj, other.v_proj)
            cross = CrossAttention(Linear.of(other.q_proj), kv, Linear.of(other.out_proj))
            norms.append(block.encoder_attn_layer_norm)
        norms.append(block.final_layer_norm)
        qkv, out = Linear.of(own.q_proj, own.k_proj, own.v_proj), Linear.of(own.out_proj)
        if module.config.activation_function == "gelu":
            layers.append(Layer(qkv, out, cross, block.fc2, before_gelu=Linear.of(block.fc1)))
        else:
            layers.append(Layer(qkv, out, cross, nn.Sequential(block.fc1, block.activation_fn, block.fc2)))
    first_norm, *norms = [*norms, module.layer_norm] if hasattr(module, "layer_norm") else [None, *norms]

    tokens, table, family = getattr(module, "embed_tokens", None), module.embed_positions, module.config.model_type
    unplaced = table.padding_idx if family == "m2m_100" else None
    positions = table.weight[getattr(table, "offset", 0) :] if unplaced is None else table.weights[unplaced + 1 :]
    token_scale = 1.0 if family == "whisper" else getattr(tokens, "embed_scale", None) or module.embed_scale
    return Stack(
        layers=layers,
        heads=own.num_heads,
        scale=own.head_dim**-0.5,
        norms=norms,
        first_norm=first_norm,
        tokens=None if tokens is None else tokens.weight,
        token_scale=token_scale,
        positions=positions.to(layers[0].qkv.weight.dtype),
        unplaced_token=unplaced,
        embedding_norm=getattr(module, "layernorm_embedding", None),
    )
