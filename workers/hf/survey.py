"""Finds out how a transformers model attends, and refuses one whose tokens meet in any way that a `Network` lacks.

Comparing logits reaches only a few positions, and in 16 bits it misses small effects. These checks have neither limit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stepline.workers.checks.tolerance import row_distances, tolerance
from stepline.workers.errors import ModelError
from stepline.workers.hf.network import Network, attending, attention_hook, call_body
from stepline.workers.hf.recurrent import RecurrentState, StateOnlyCache
from stepline.workers.models.kv import AttentionLayer

_SURVEY = "stepline_survey"
# What models hand on to attention, and which does not change its result. The mask says what the last two mean.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "dropout", "return_dict", "is_causal", "sliding_window"}


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask. A model that would add a bias to it, or read it, fails."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """From the row, the head, and the positions of a query and a key."""


class _LikeTheLastToken(TorchFunctionMode):
    """Keeps indices in range. A mask may look up whether a token belongs to an image, and it has seen only one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(each, Tensor) for each in index):
                args = table, tuple(each.clamp(max=size - 1) for each, size in zip(index, table.shape, strict=False))
        return func(*args, **(kwargs or {}))


transformers.AttentionInterface.register(_SURVEY, attention_hook)
transformers.AttentionMaskInterface.register(_SURVEY, lambda mask_function, **_: _Mask(mask_function))


def survey(model: Any, positions: int) -> Network:
    """The model as a `Network` for this many positions. A refusal's message is a clause."""
    body, output = _find_body(model)
    model.set_attn_implementation(_SURVEY)
    far, layers, seen = positions - 1, list[AttentionLayer](), list[Tensor]()

    def record(q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **options: Any) -> Tensor:
        layers.append(_describe(q, k, v, options.pop("attention_mask", mask), options, positions))
        seen.append(q[:1])
        return _own_values(q, k, v)

    def step(at: list[int], length: int) -> tuple[Tensor, StateOnlyCache]:
        """One step of two rows, whose cache claims to have this length."""
        cache, tokens = StateOnlyCache(config=model.config), torch.ones(2, 1, dtype=torch.int64, device=model.device)
        cache.length = length
        layers.clear()
        seen.clear()
        with attending(record):
            return call_body(body, tokens, tokens.new_tensor(at)[:, None], cache), cache

    _, cache = step([min(1, far)] * 2, 0)
    among_young, recurrent = seen[:1], RecurrentState(cache) or None
    if not (layers or recurrent):
        raise ModelError("it has attention or state of its own making, outside transformers' interfaces")
    hidden, _ = step([min(1, far), far], 0)
    for length in (min(1, far), far):  # The short one first: on a GPU, an index past a table would end the process.
        if not torch.equal(hidden.nan_to_num(), step([min(1, far), far], length)[0].nan_to_num()):
            raise ModelError("it takes positions from the length of its cache, which is one number for a whole batch")
    if layers and row_distances(among_young, seen[:1]).max() > tolerance(model.dtype):
        raise ModelError("a token's position changes the other rows of its batch")
    kept = {getattr(layer, "sliding_window", None) or positions for layer in cache.layers}
    if unmasked := {each for each in kept if each < positions} - {layer.window for layer in layers}:
        raise ModelError(
            f"its cache keeps {min(unmasked)} positions and its mask more, so max_input and max_steps together must be "
            "no more than that"
        )
    if not recurrent:
        _check_only_attention_mixes(model, body)
    return Network(model, body, output, layers, recurrent)


def _find_body(model: Any) -> tuple[nn.Module, type]:
    """The outermost model that the forward calls inside itself, and the class of its output."""
    called: list[tuple[nn.Module, type]] = []
    inner = [each for each in model.modules() if isinstance(each, transformers.PreTrainedModel) and each is not model]
    hooks = [each.register_forward_hook(lambda body, _, output: called.append((body, type(output)))) for each in inner]
    model(input_ids=torch.ones(1, 1, dtype=torch.int64, device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    if not called:
        raise ModelError("it has no inner model that gives hidden states")
    return called[-1]


def _describe(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any], positions: int) -> AttentionLayer:
    scale, softcap, sinks = (options.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
    for name, value in options.items():
        if not (value is None or value is False or name in _HARMLESS):
            raise ModelError(f"its attention takes {name}")
    if q.shape[2] != 1 or k.shape[2] != 1:
        raise ModelError("its attention has keys that belong to no token")
    return AttentionLayer(
        heads=q.shape[1],
        key_heads=k.shape[1],
        width=max(k.shape[3], v.shape[3]),
        dtype=v.dtype,
        scale=q.shape[3] ** -0.5 if scale is None else float(scale),
        window=_window(mask, positions, q.device),
        softcap=softcap,
        sinks=None if sinks is None else tuple(sinks.flatten().tolist()),
    )


def _window(mask: Any, positions: int, device: torch.device) -> int | None:
    """How far back the mask lets a token see. None if that is all positions."""
    if not isinstance(mask, _Mask):
        raise ModelError("its attention has a mask or a bias of its own making")
    keys, first = torch.arange(positions, device=device), torch.zeros((), dtype=torch.int64, device=device)
    queries = torch.tensor([0, positions // 3, positions // 2, positions - 1], device=device)[:, None]
    with _LikeTheLastToken():
        sees = mask.sees(first, first, queries, keys).expand(len(queries), positions)
    window = int(sees[-1].sum())
    if not torch.equal(sees, (keys <= queries) & (keys > queries - window)):
        raise ModelError("its attention is neither causal nor a sliding window")
    return window if window < positions else None


def _own_values(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
    """Attention in which each token sees only itself, as `[n, steps, heads, width]`."""
    mixed = v.repeat_interleave(q.shape[1] // v.shape[1], 1) * (q.mean(3, keepdim=True).tanh() + 1)
    return mixed.transpose(1, 2).contiguous()


def _check_only_attention_mixes(model: Any, body: nn.Module) -> None:
    """With attention cut off, no token may notice the one before it. Unlike rounding, a NaN leaves no doubt."""

    def poison(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        return functional.pad(embedded[:, 1:], (0, 0, 1, 0), value=torch.nan)

    tokens = torch.ones(1, 2, dtype=torch.int64, device=model.device)
    with model.get_input_embeddings().register_forward_hook(poison), attending(_own_values):
        hidden = call_body(body, tokens, tokens.cumsum(1) - 1, None)
    if hidden[0, 1].isnan().any():
        raise ModelError("it carries state from token to token outside attention and transformers' cache")
