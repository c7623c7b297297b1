"""Tokenizes the text that an encoder reads, just as transformers does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepline.ipc.settings import StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import load_tokenizer
from stepline.workers.hf.messages import is_conversation
from stepline.workers.hf.prompt import MOST_CHARACTERS_PER_TOKEN, check_characters, fill, text_in, texts_for


def most_tokens(settings: StageSettings, config: Any, otherwise: int = 2**20) -> int:
    """`max_input`, or else as many tokens as the model has positions, if it has a table of them."""
    positions = max(0, getattr(config, "max_position_embeddings", 0))
    if settings.max_input and 0 < positions < settings.max_input:
        raise ModelError(f"max_input is {settings.max_input}, but {settings.model} has {positions} positions; lower it")
    return settings.max_input or positions or otherwise


class SourceText:
    """A stage's tokenizer and prompt. A text of more than `most_tokens` is refused, or cut under `truncate`."""

    def __init__(self, settings: StageSettings, most_tokens: int) -> None:
        self.tokenizer = load_tokenizer(settings)
        self._prompt, self._most_tokens, self._truncates = settings.prompt, most_tokens, False
        # A call of the tokenizer takes several times as long as its backend does.
        self._backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if self._backend:
            self._backend.no_padding()
            self._backend.no_truncation()
        if settings.truncate:  # RoBERTa and its kin take fewer tokens than they have positions.
            self.truncate_at(settings.max_input or min(most_tokens, self.tokenizer.model_max_length))

    def truncate_at(self, most_tokens: int) -> None:
        """From now on, a longer text is cut."""
        self._most_tokens, self._truncates = most_tokens, True
        if self._backend:
            self._backend.enable_truncation(most_tokens, direction=self.tokenizer.truncation_side)

    def text(self, value: Any, names: Mapping[str, Any] | None = None) -> str:
        """The value's text, inside the stage's prompt. `names` are the other values that the prompt names."""
        if self._prompt:
            return fill(self._prompt, texts_for(self._prompt, {**(names or {}), "input": value}))
        if is_conversation(value):
            raise ValueError(
                "the model takes text, not messages; turn them into text in a per: value stage before it, "
                "as with tokenizer.apply_chat_template(messages, tokenize=False)"
            )
        value = text_in(value)
        if not isinstance(value, str):
            raise ValueError(f"the model takes text, not {type(value).__name__}")
        return value

    def tokenize(self, *texts: str) -> tuple[np.ndarray, list[int]]:
        """The ids of a text or a pair, as `int64[T]`, and their token types."""
        characters, longest = self._most_tokens * MOST_CHARACTERS_PER_TOKEN, max(map(len, texts))
        if self._truncates:
            keeps_end = self.tokenizer.truncation_side == "left"
            texts = tuple(text[-characters:] if keeps_end else text[:characters] for text in texts)
        elif sum(map(len, texts)) > characters:
            raise self._too_long(f"{sum(map(len, texts))} characters")
        for text in texts:
            check_characters(text)
        if self._backend:
            (encoding,) = self._backend.encode_batch_fast([texts if texts[1:] else texts[0]])  # It finds no offsets.
            ids, types = encoding.ids, encoding.type_ids
        else:
            cut = {"truncation": True, "max_length": self._most_tokens} if self._truncates else {}
            encoding = self.tokenizer(*texts, return_token_type_ids=True, verbose=False, **cut)
            ids, types = encoding["input_ids"], encoding["token_type_ids"]
        if longest > characters and len(ids) < self._most_tokens:  # Tokens that would have fitted may have been cut.
            raise ValueError(
                f"the text has {longest} characters, and {characters} of them make only {len(ids)} tokens; "
                "remove its padding, or split it into parts"
            )
        if not ids:
            raise ValueError("the text is empty, and this tokenizer makes no token of that")
        if len(ids) > self._most_tokens:
            raise self._too_long(f"{len(ids)} tokens")
        return np.array(ids, np.int64), types

    def _too_long(self, size: str) -> ValueError:
        return ValueError(
            f"the text has {size}, and the stage takes {self._most_tokens} tokens; "
            "split it into parts, or set truncate: true to cut it"
        )
