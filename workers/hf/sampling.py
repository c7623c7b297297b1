"""Choosing the next token from the logits. On a GPU nothing here waits for a value, so a CUDA graph can hold it."""

import math

import torch
from torch import Tensor

from stepline.ipc.settings import Generate
from stepline.workers.models.rng import Rng

KEYS = ("temperature", "top_k", "top_p")

_DIGIT_BITS = 16
_TINY = torch.finfo(torch.float32).tiny


def penalize(logits: Tensor, history: Tensor, positions: Tensor, penalty: float | Tensor) -> Tensor:
    """Lower the logits of the tokens in history: [n, capacity], which is stale past each row's position."""
    stale = torch.arange(history.shape[1], device=history.device) > positions[:, None]
    seen = torch.where(stale, history[:, :1], history).long()
    scores, by = logits.gather(1, seen).float(), penalty[:, None] if isinstance(penalty, Tensor) else penalty
    return logits.float().scatter(1, seen, torch.where(scores < 0, scores * by, scores / by))


def ban_repeats(logits: Tensor, history: Tensor, positions: Tensor, size: int) -> Tensor:
    """Rule out each token that would complete a run of `size` tokens which the row's history already has."""
    if size > history.shape[1]:
        return logits
    runs = history.unfold(1, size, 1)  # [n, capacity - size + 1, size]
    newest = history.gather(1, (positions[:, None] + torch.arange(2 - size, 1, device=history.device)).clamp(min=0))
    ends = torch.arange(size - 1, history.shape[1], device=history.device)
    repeats = (runs[..., :-1] == newest[:, None]).all(2) & (ends <= positions[:, None])
    ceilings = torch.where(repeats, -math.inf, math.inf).to(logits.dtype)
    return logits.scatter_reduce(1, runs[..., -1].long(), ceilings, "amin")


def choose(logits: Tensor, generate: Generate, rng: Rng, fused: bool = False, **own: Tensor) -> Tensor:
    """Greedy, unless there is a temperature, top_k or top_p; they apply in that order. `fused` needs Triton.

    The draw goes through the vocabulary in order. In order of rank, rounding that swaps two near ties would swap
    their draws. `own` has the settings that each row has for itself, as `[n]`.
    """
    temperature, top_k, top_p = settings = [own.get(key, getattr(generate, key)) for key in KEYS]
    if isinstance(top_p, Tensor) and top_p.is_cpu and (top_p >= 1).all():
        top_p = None
    is_greedy = (
        temperature.is_cpu and not (temperature > 0).any() if isinstance(temperature, Tensor) else temperature == 0
    )
    if is_greedy or all(each is None for each in settings):
        return logits.argmax(-1)
    temperatures = _for_each_row(1.0 if temperature is None else temperature, logits).clamp(min=_TINY)
    top_ks, top_ps = (None if each is None else _for_each_row(each, logits) for each in (top_k, top_p))
    if fused:
        from stepline.workers.hf.sampling_kernel import draw

        tokens = draw(logits, temperatures, top_ks, top_ps, rng.uniform().float())
    else:
        tokens = rng.categorical(_truncated(logits, temperatures, top_ks, top_ps))
    return tokens.where(temperature > 0, logits.argmax(-1)) if isinstance(temperature, Tensor) else tokens


def _for_each_row(setting: float | Tensor, logits: Tensor) -> Tensor:
    if isinstance(setting, Tensor):
        return setting.float().contiguous()
    return logits.new_full([len(logits)], setting, dtype=torch.float32)


def _truncated(logits: Tensor, temperatures: Tensor, top_ks: Tensor | None, top_ps: Tensor | None) -> Tensor:
    # With the best logit at 0, no temperature is small enough to overflow.
    scaled = (logits.float() - logits.amax(-1, keepdim=True).float()) / temperatures[:, None]
    if top_ks is not None:
        scaled.masked_fill_(~_highest(logits, scaled.new_ones(1).expand_as(scaled), top_ks), -math.inf)
    if top_ps is not None:
        scaled.masked_fill_(~_highest(logits, scaled.softmax(-1), top_ps) & (top_ps < 1)[:, None], -math.inf)
    return scaled


def _highest(logits: Tensor, weights: Tensor, budgets: Tensor) -> Tensor:
    """Which logits are among the fewest of the highest whose weights reach the row's budget, with all that tie.

    It finds the lowest of them digit by digit, from a histogram of the weights, which costs far less than a sort.
    """
    integers = logits.view(torch.int16) if logits.itemsize == 2 else logits.float().view(torch.int32)
    bits, values = 8 * integers.itemsize, integers.long()
    ranks = 2 ** (bits - 1) - 1 - torch.where(values < 0, -(2 ** (bits - 1)) - values, values)  # 0 is the highest
    # Small vocabularies take more and narrower digits, as a histogram should not outgrow what it counts.
    width = _DIGIT_BITS if logits.shape[1] > 2**14 else _DIGIT_BITS // 2
    lowest, left, weights = torch.zeros_like(ranks[:, :1]), budgets[:, None].double(), weights.double()
    for shift in range(bits - width, -1, -width):
        # The first bin and the last take what is higher and lower than the digits so far allow.
        bins = ((ranks - lowest) >> shift).clamp_(-1, 2**width).add_(1)
        reached = weights.new_zeros(len(ranks), 2**width + 2).scatter_add_(1, bins, weights).cumsum_(1)
        lowest += (reached[:, 1:-2] < left).sum(1, keepdim=True) << shift
    return ranks <= lowest
