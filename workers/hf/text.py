"""Turning a query's text into a language model's token ids, and its output back into text."""

import secrets
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.settings import PROMPT_FIELD, StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import limits, load_config, load_tokenizer
from stepline.workers.hf.controls import ControlTokens, is_mistral_common

# Far beyond any real text, so that a huge query is refused without being tokenized.
_MOST_CHARACTERS_PER_TOKEN = 256


class Text:
    """The tokenizer of one stage, with its prompt and chat template. It loads no weights."""

    def __init__(self, settings: StageSettings) -> None:
        config = load_config(settings)
        self._tokenizer = load_tokenizer(settings)
        self._prompt, self._chat = settings.prompt or "{input}", settings.chat
        self._vocabulary: int = config.vocab_size
        self._max_input = limits(settings, config).max_input
        self._controls = ControlTokens(self._tokenizer)
        # A chat model's reply is a text of its own. Any other output continues its prompt.
        self._lead_in = [] if self._chat else self._any_word()
        self._lead_in_length = len(self._decode(self._lead_in))

        # Stands for the query while the templates run, so that they never see its text.
        self._mark = secrets.token_hex(16)
        if self._chat and not is_mistral_common(self._tokenizer):
            self._check_chat_template(settings)

    def encode(self, value: Any) -> Tensor:
        """int64[T]. Text is shaped by `prompt` and `chat`; token ids are taken as they are."""
        ids = np.asarray(self._tokenize(value)) if isinstance(value, str) else _as_ids(value)
        if not len(ids):
            raise ValueError("the prompt is empty, so there is nothing to continue")
        if len(ids) > self._max_input:
            raise ValueError(f"the prompt has {len(ids)} tokens, and max_input is {self._max_input}")
        if len(outside := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise ValueError(f"token id {outside[0]} is outside the vocabulary, 0 to {self._vocabulary - 1}")
        return torch.from_numpy(ids.astype(np.int64))

    def decode(self, tokens: Tensor | np.ndarray | list[int]) -> str:
        """The text that generated tokens add to their prompt.

        SentencePiece drops the space at the start of a text, so they are decoded behind a word that is then cut off.
        """
        ids = tokens if isinstance(tokens, list) else tokens.tolist()
        return self._decode(self._lead_in + ids)[self._lead_in_length :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _any_word(self) -> list[int]:
        """One token whose text no later token changes. A byte would be decoded together with the bytes after it."""
        for token in chain(self._tokenizer.encode("a", add_special_tokens=False), range(len(self._tokenizer))):
            if self._decode([token]).isalnum() and not self._tokenizer.convert_ids_to_tokens(token).startswith("<0x"):
                return [token]
        return []

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > self._max_input * _MOST_CHARACTERS_PER_TOKEN:
            raise ValueError(f"the prompt has {len(text)} characters, and max_input is {self._max_input} tokens")
        text.encode()  # names a lone surrogate, where the tokenizer would only say that this is no string
        if self._chat and is_mistral_common(self._tokenizer):
            return self._tokenizer.apply_chat_template(self._turns(text), add_generation_prompt=True)["input_ids"]
        # The outer white space goes through the template, which may trim it.
        core = text.strip()
        template = self._shape(text.replace(core, self._mark, 1) if core else text)
        return self._controls.tokenize(template, self._mark, core, add_special_tokens=not self._chat)

    def _shape(self, text: str) -> str:
        if not self._chat:
            return self._fill(text)
        return self._tokenizer.apply_chat_template(self._turns(text), add_generation_prompt=True, tokenize=False)

    def _turns(self, text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": self._fill(text)}]

    def _fill(self, text: str) -> str:
        return PROMPT_FIELD.sub(lambda found: found[1] or text, self._prompt)

    def _check_chat_template(self, settings: StageSettings) -> None:
        way_out = "remove chat: true, and shape the input with prompt:"
        if not self._tokenizer.chat_template:
            raise ModelError(f"{settings.model} has no chat template; {way_out}")
        if self._mark not in self._shape(self._mark):
            raise ModelError(f"the chat template of {settings.model} does not keep the user's text; {way_out}")


def _as_ids(value: Any) -> np.ndarray:
    wanted = "an hf: stage takes a string or a flat list of integer token ids"
    try:
        ids = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted}: {error}") from error
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        found = f"{ids.dtype}{list(ids.shape)}" if ids.ndim else type(value).__name__
        raise ValueError(f"{wanted}, not {found}")
    return ids
