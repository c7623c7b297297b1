"""A tokenizer and an encoder of bytes, which need no transformers."""

import random
import string

import torch
from torch import nn


def tokenize(texts, truncation, max_length):
    return {"input_ids": [list(text.encode()[:max_length]) for text in texts]}


def make_items(count):
    """Each label is its item's index."""
    draws = random.Random(0)
    return [("".join(draws.choices(string.ascii_letters, k=draws.randint(4, 120))), i) for i in range(count)]


class Bytes(nn.Module):
    """A token's features are the running sum of whole numbers, so any slip shows exactly."""

    def __init__(self, width=8, after=lambda x: x):
        super().__init__()
        self.width, self.after = width, after
        self.table = nn.Embedding.from_pretrained(torch.arange(256.0)[:, None] + torch.arange(width))

    def forward(self, input_ids, attention_mask):
        if (input_ids == ord("!")).any():
            raise ValueError("too loud")
        return self.after(self.table(input_ids).cumsum(1))


def assert_right(batches, items, pool=None, **options):
    """Returns the indices that were served."""
    served = []
    for features, mask, labels in batches:
        model, served = Bytes(features.shape[-1], **options), served + labels.tolist()
        for found, real, index in zip(features.cpu(), mask.cpu().bool(), labels.tolist(), strict=True):
            expected = model(torch.tensor([list(items[index][0].encode()[: len(real)])], dtype=torch.long), None)[0]
            assert real.sum() == len(expected)
            if pool:
                torch.testing.assert_close(found, expected.sum(0) / max(1, len(expected)))
            else:
                assert torch.equal(found[real], expected) and not found[~real].any()
    return served
