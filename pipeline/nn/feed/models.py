"""What a feed's workers run: the user's encoder as a `per: batch` model, and the dataset and tokenizer as a codec."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from stepline.api.snapshot import copy_value
from stepline.workers.errors import ModelError, summary
from stepline.workers.models.batch import is_real
from stepline.workers.models.load import seed_host_generators

_SAMPLE = "It was the first day of the week."


class Encoder(nn.Module):
    """Calls a Hugging Face encoder with the tokenizer's keywords, and pools its features."""

    runs_as_written = True
    """As in a training loop: scalars that transformers makes stay on the CPU, and the encoder may count its calls."""

    def __init__(self, encoder: nn.Module, pool: str | None) -> None:
        super().__init__()
        self.encoder, self._pool = encoder, pool
        self.table_sizes = _table_sizes(encoder)

    def forward(self, xs: dict[str, Tensor], lengths: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        keywords = {name: x.long() for name, x in xs.items()}
        if self.table_sizes.get("token_type_ids") == 1 and "token_type_ids" in keywords:
            keywords["token_type_ids"].zero_()  # Real texts have no other type, but the checks' made-up ones do.
        real = is_real(lengths, xs["input_ids"].shape[1])
        with _reporting("it"):
            output = self.encoder(**keywords, attention_mask=real.long())
        hidden = output[0] if isinstance(output, tuple) else getattr(output, "last_hidden_state", output)
        if not isinstance(hidden, Tensor) or hidden.dim() != 3 or hidden.shape[:2] != real.shape:
            found = f"shape {list(hidden.shape)}" if isinstance(hidden, Tensor) else f"a {type(hidden).__name__}"
            raise ModelError(
                f"it should give a last_hidden_state of [texts, tokens, features], and it gave {found}; "
                "pass the model without its head, as AutoModel loads it, and pool with pool="
            )
        if self._pool is None:
            return hidden, lengths
        if self._pool == "cls":
            return hidden[:, 0]
        total = hidden.masked_fill(~real[..., None], 0).sum(1, dtype=torch.promote_types(hidden.dtype, torch.float32))
        return (total / lengths[:, None]).to(hidden.dtype)


class Read(NamedTuple):
    """Asks a `Reader` for one batch."""

    indices: list[Any]
    seed: int
    table_sizes: dict[str, int | None]
    """The encoder's keywords in their order in a row, each with the size of the table that it indexes, if known."""


class Texts(NamedTuple):
    """One batch, tokenized."""

    tokens: np.ndarray
    """`int32[tokens, keywords]`: the texts end to end, without padding."""
    lengths: np.ndarray
    labels: bytes
    """Collated and pickled."""
    keys: list[bytes]
    """A hash of each text's tokens, if there is a cache."""


class Reader:
    """Reads a batch's items, tokenizes the texts and collates the labels, so that the training process need not."""

    def __init__(self, dataset: Any, tokenizer: Any, max_length: int, makes_keys: bool) -> None:
        self._dataset, self._tokenizer, self._max_length, self._makes_keys = dataset, tokenizer, max_length, makes_keys

    def encode(self, read: Read | None) -> Texts | list[str]:
        """Given None, returns the keywords that the tokenizer has for the encoder."""
        if read is None:
            return list(self._tokenize([_SAMPLE])[0])
        # A dataset that draws gives the same batch, whichever process reads it.
        seed_host_generators(read.seed)
        texts, labels = zip(*map(self._item, read.indices), strict=True)
        with _reporting("collating the labels"):
            collated = copy_value(default_collate(list(labels))).data
        columns, lengths = self._tokenize(list(texts))
        _check_ids(columns, read.table_sizes)
        tokens = np.stack([columns[name] for name in read.table_sizes], axis=1)
        pieces = np.split(tokens, lengths.cumsum()[:-1]) if self._makes_keys else []
        return Texts(tokens, lengths, collated, [blake2b(each.tobytes(), digest_size=16).digest() for each in pieces])

    def _item(self, index: Any) -> tuple[Any, Any]:
        with _reporting(f"dataset[{index}]"):
            item = self._dataset[index]
        match item:
            case (str() as text, label):
                return text, label
            case ((str() as first, str() as second), label):
                return (first, second), label
        raise ModelError(f"dataset[{index}] should be (text, label) or ((text, text), label), not {item!r:.200}")

    def _tokenize(self, texts: list[Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        with _reporting("the tokenizer"):
            encoded = self._tokenizer(texts, truncation=True, max_length=self._max_length)
            columns = {name: np.fromiter(chain.from_iterable(encoded[name]), np.int32) for name in encoded}
            lengths = np.fromiter(map(len, encoded["input_ids"]), np.int64)
        mask = columns.pop("attention_mask", None)
        if mask is not None and not mask.all():  # A wrapper round the tokenizer pads.
            columns = {name: values[mask != 0] for name, values in columns.items()}
            lengths = np.array([np.count_nonzero(each) for each in encoded["attention_mask"]])
        if lengths.max() > self._max_length:
            raise ModelError("the tokenizer gave a text more than max_length tokens; it must truncate")
        return columns, lengths


def _check_ids(columns: dict[str, np.ndarray], table_sizes: dict[str, int | None]) -> None:
    """On a GPU, an id past a table's end is a fault that ends every process of an MPS server."""
    if columns.keys() != table_sizes.keys():
        raise ModelError(f"the tokenizer gave {list(columns)}, and earlier {list(table_sizes)}; it must not change")
    for name, size in table_sizes.items():
        if size and (largest := columns[name].max(initial=0)) >= size:
            raise ModelError(
                f"the tokenizer gave id {largest}, and the encoder has {size} embeddings for {name}; "
                "use the encoder's own tokenizer, or call encoder.resize_token_embeddings(len(tokenizer))"
            )


def _table_sizes(encoder: Any) -> dict[str, int]:
    types = (layer for name, layer in encoder.named_modules() if name.endswith("token_type_embeddings"))
    tables = {"token_type_ids": next(types, None)}
    with suppress(AttributeError, NotImplementedError):
        tables["input_ids"] = encoder.get_input_embeddings()
    return {name: table.num_embeddings for name, table in tables.items() if isinstance(table, nn.Embedding)}


@contextmanager
def _reporting(what: str) -> Iterator[None]:
    """Put the user's traceback into the message, since only that reaches the training loop."""
    try:
        yield
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
        raise ModelError(f"{what} raised {summary(error)}\n\n{''.join(report.format()).rstrip()}") from None
