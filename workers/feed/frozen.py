"""The user's encoder: calling it on a block, and finding out what it can be trusted with."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.workers.checks.tolerance import row_distances, tolerance
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError, refusing
from stepline.workers.feed.groups import MASK, TARGET, Blocks, Group
from stepline.workers.feed.tokens import Tokens


class Frozen:
    def __init__(self, model: Any, device: Device, pool: str | None, sample: Tokens, pad_id: int) -> None:
        """`sample` is a short text and a longer one."""
        self._model, self._device, self._names, self.pool = model, device, sample.names, pool
        self._vocabulary = _vocabulary(model)
        self.check(sample)
        self.pad_id = pad_id if pad_id < self._vocabulary else 0
        blocks = Blocks(sample, sample.starts, self.pad_id)
        short, long = map(int, sample.lengths)
        alone = blocks.of(Group(np.array([0]), short))
        first = self.hidden(device.upload(alone))
        self.width, self.dtype = first.shape[2], first.dtype
        self.tolerance = max(tolerance(weight.dtype) for weight in (first, *_weights(model)))
        if not self._ignores_the_rest(first, np.concatenate([alone, alone], axis=1), alone[0, 0]):
            raise ModelError(
                "the encoder's features for a text change from call to call, or with the other texts in its batch, "
                "so they cannot be computed ahead; run this encoder in the training loop"
            )
        padded = blocks.of(Group(np.array([0, 1]), long))
        self.ignores_padding = self._ignores_the_rest(first, padded, padded[0, 1])

    def check(self, tokens: Tokens) -> None:
        """On a GPU, an id past the table's end is a fault that ends every process of an MPS server."""
        if (largest := tokens.values[0].max(initial=0)) >= self._vocabulary:
            raise ModelError(
                f"the tokenizer gave id {largest}, and the encoder has {self._vocabulary} embeddings; "
                "use the encoder's own tokenizer, or call encoder.resize_token_embeddings(len(tokenizer))"
            )

    def hidden(self, block: Tensor) -> Tensor:
        with refusing("the encoder failed"):
            output = self._model(**dict(zip(self._names, block[:MASK], strict=True)), attention_mask=block[MASK])
        hidden = output[0] if isinstance(output, tuple) else getattr(output, "last_hidden_state", output)
        if not isinstance(hidden, Tensor) or hidden.dim() != 3 or hidden.shape[:2] != block.shape[1:]:
            found = f"shape {list(hidden.shape)}" if isinstance(hidden, Tensor) else f"a {type(hidden).__name__}"
            raise ModelError(
                f"the encoder should give a last_hidden_state of [texts, tokens, features], and it gave {found}; "
                "pass the model without its head, as AutoModel loads it, and pool with pool="
            )
        return hidden

    def write(self, block: Tensor, window: Tensor) -> None:
        """Put the block's features in their rows of `window`."""
        hidden = self.hidden(block)
        if self.pool is None:
            window[block[TARGET].flatten()] = hidden.flatten(0, 1)
        elif self.pool == "cls":
            window[block[TARGET, :, 0]] = hidden[:, 0]
        else:
            real = block[MASK, :, :, None].bool()
            total = hidden.masked_fill(~real, 0).sum(1, dtype=torch.promote_types(hidden.dtype, torch.float32))
            window[block[TARGET, :, 0]] = (total / real.sum(1)).to(hidden.dtype)

    def _ignores_the_rest(self, alone: Tensor, block: np.ndarray, ids: np.ndarray) -> bool:
        """Whether the block's first text has its own features, whatever lies beside it."""
        length = alone.shape[1]
        other = block.copy()
        other[0, 0, length:], other[0, 1] = ids[length:], np.roll(ids, 1)
        found, again = (self.hidden(self._device.upload(each))[:1, :length] for each in (block, other))
        # Equal shapes round alike, so the second comparison sees a leak that 16-bit rounding hides from the first.
        is_close = row_distances([alone], [found]).item() <= self.tolerance
        return is_close and row_distances([found], [again]).item() <= tolerance(torch.float32)


def _weights(model: Any) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.is_floating_point()]


def _vocabulary(model: Any) -> float:
    try:
        return model.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):
        return np.inf
