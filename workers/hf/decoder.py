"""One decoder for every family, and how each family's weights map onto it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepline.workers.hf import layers as plain
from stepline.workers.hf.layers import Attention, Layer, Linear, Norm, Places

# Where torch has one kernel for what transformers spells out in several.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"silu": F.silu, "gelu_new": partial(F.gelu, approximate="tanh")}
_ALIGNMENT = 64


@dataclass
class Decoder:
    vocabulary: int
    embedding: Tensor
    position_embedding: Tensor | None
    layers: list[Layer]
    norm: Norm
    head: Tensor
    ops: ModuleType = plain  # or `kernels`

    def cache_shape(self, rows: int, capacity: int) -> tuple[int, ...]:
        attention = self.layers[0].attention
        return len(self.layers), rows, 2, attention.key_heads, capacity, attention.width

    def hidden(self, tokens: Tensor, places: Places, cache: Tensor) -> Tensor:
        """[T, hidden] for int64[T], whose keys and values go into the cache."""
        x = F.embedding(tokens, self.embedding)
        if self.position_embedding is not None:
            x += F.embedding(places.positions, self.position_embedding)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            queries = self.ops.store(layer.attention, layer.qkv(layer.attention_norm(x)), places, layer_cache)
            layer.out.add_to(x, self.ops.attend(layer.attention, queries, places, layer_cache).flatten(1))
            layer.down.add_to(x, self.ops.activate(layer, layer.up(layer.mlp_norm(x))))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(self.norm(hidden), self.head)[:, : self.vocabulary]


def take_apart(model: Any, capacity: int) -> Decoder:
    """Move a transformers model's weights into a Decoder. Each layer is dropped once read, so none is held twice."""
    config, body = model.config, model.base_model
    if config.model_type == "gpt2":
        blocks, read = body.h, partial(_gpt2_layer, config)
        position_embedding, norm = body.wpe.weight, _layer_norm(body.ln_f)
    else:
        like = body.norm.weight
        cos, sin = body.rotary_emb(like, torch.arange(capacity, device=like.device)[None])
        blocks, read = body.layers, partial(_llama_layer, config, torch.stack([cos[0], sin[0]], 1))
        position_embedding, norm = None, _rms_norm(body.norm)
    layers = [read(blocks.pop(0)) for _ in range(len(blocks))]

    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    # A product over GPT-2's 50,257 outputs would miss cuBLAS's fast kernels, which need aligned rows.
    spare = -len(head) % _ALIGNMENT
    aligned = F.pad(head, (0, 0, 0, spare)) if spare else head
    return Decoder(len(head), aligned if embedding is head else embedding, position_embedding, layers, norm, aligned)


def _gpt2_layer(config: Any, block: Any) -> Layer:
    attention, mlp = block.attn, block.mlp
    scale = attention.head_dim**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= attention.layer_idx + 1
    return Layer(
        attention_norm=_layer_norm(block.ln_1),
        qkv=_transposed(attention.c_attn),
        attention=Attention(config.n_head, config.n_head, attention.head_dim, scale),
        out=_transposed(attention.c_proj),
        mlp_norm=_layer_norm(block.ln_2),
        up=_transposed(mlp.c_fc),
        activation=_ACTIVATIONS.get(config.activation_function, mlp.act),
        gated=False,
        down=_transposed(mlp.c_proj),
    )


def _llama_layer(config: Any, rotary: Tensor, block: Any) -> Layer:
    attention, mlp = block.self_attn, block.mlp
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    gains = None
    if hasattr(attention, "q_norm"):
        gains = torch.cat([attention.q_norm.weight.expand(heads, -1), attention.k_norm.weight.expand(key_heads, -1)])
    return Layer(
        attention_norm=_rms_norm(block.input_layernorm),
        qkv=_merged(attention.q_proj, attention.k_proj, attention.v_proj),
        attention=Attention(
            heads, key_heads, attention.head_dim, attention.scaling, rotary, gains, config.rms_norm_eps
        ),
        out=_merged(attention.o_proj),
        mlp_norm=_rms_norm(block.post_attention_layernorm),
        up=_merged(mlp.gate_proj, mlp.up_proj),
        activation=_ACTIVATIONS.get(config.hidden_act, mlp.act_fn),
        gated=True,
        down=_merged(mlp.down_proj),
    )


def _layer_norm(module: Any) -> Norm:
    return Norm(module.weight, module.bias, module.eps)


def _rms_norm(module: Any) -> Norm:
    return Norm(module.weight, None, module.variance_epsilon)


def _transposed(module: Any) -> Linear:
    return Linear(module.weight.T.contiguous(), module.bias)


def _merged(*modules: Any) -> Linear:
    bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
    return Linear(torch.cat([module.weight for module in modules]), bias)
