"""A tokenizer process: it reads a batch's items, tokenizes the texts and collates the labels."""

import random
from itertools import chain
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import default_collate

from stepline.workers.errors import ModelError, refusing
from stepline.workers.feed.tokens import Tokens
from stepline.workers.models import pickling

_SAMPLE = "It was the first day of the week, and nobody in the house had yet come down to open the door for him."


class Reader:
    def __init__(self, file: Path, max_length: int) -> None:
        with refusing("the dataset or the tokenizer failed to load"):
            self._dataset, self._tokenizer = pickling.load(file)
        self._max_length = max_length

    def sample(self) -> Tokens:
        """A short text and a longer one, to try the encoder on."""
        with refusing("the tokenizer failed"):
            return self._tokenize([_SAMPLE[:10], _SAMPLE])

    def read(self, indices: list[Any], seed: int) -> tuple[Tokens, bytes]:
        # A dataset that draws gives the same batch, whichever process reads it.
        for reseed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            reseed(seed)
        texts, labels = zip(*map(self._item, indices), strict=True)
        with refusing("the labels cannot be collated"):
            collated = cloudpickle.dumps(default_collate(list(labels)))
        with refusing("the tokenizer failed"):
            return self._tokenize(list(texts)), collated

    def close(self) -> None:
        pass

    def _item(self, index: Any) -> tuple[Any, Any]:
        try:
            item = self._dataset[index]
        except Exception as error:
            raise ModelError(f"dataset[{index}] raised {type(error).__name__}: {error}") from error
        match item:
            case (str() as text, label):
                return text, label
            case ((str() as first, str() as second), label):
                return (first, second), label
        raise ModelError(f"dataset[{index}] should be (text, label) or ((text, text), label), not {item!r:.200}")

    def _tokenize(self, texts: list[Any]) -> Tokens:
        encoded = self._tokenizer(texts, truncation=True, max_length=self._max_length)
        names = ("input_ids", *(name for name in encoded if name not in ("input_ids", "attention_mask")))
        values = np.stack([np.fromiter(chain.from_iterable(encoded[name]), np.int32) for name in names])
        lengths = np.fromiter(map(len, encoded["input_ids"]), np.int64)
        if any(0 in mask for mask in encoded.get("attention_mask", ())):  # A wrapper round the tokenizer pads.
            real = [np.asarray(mask, bool) for mask in encoded["attention_mask"]]
            values, lengths = values[:, np.concatenate(real)], np.array([mask.sum() for mask in real])
        return Tokens(names, values, lengths)
