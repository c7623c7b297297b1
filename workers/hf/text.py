"""Between a query's text and a language model's token ids."""

import re
import secrets
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import limits, load_config, load_tokenizer
from stepline.workers.settings import StageSettings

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

        added = self._tokenizer.added_tokens_decoder
        self._controls = {token.content: number for number, token in added.items() if token.special}
        self._control_ids = set(self._controls.values())
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

        # Stands for the query while the templates run, so that they never see its text.
        self._mark = secrets.token_hex(16)
        if self._chat:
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
        ids = tokens if isinstance(tokens, list) else tokens.tolist()
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > self._max_input * _MOST_CHARACTERS_PER_TOKEN:
            raise ValueError(f"the prompt has {len(text)} characters, and max_input is {self._max_input} tokens")
        text.encode()  # names a lone surrogate, where the tokenizer would only say that this is no string
        # The outer white space goes through the template, which may trim it.
        core = text.strip()
        template = self._shape(text.replace(core, self._mark, 1) if core else text)
        whole = self._tokenizer(
            template.replace(self._mark, core),
            add_special_tokens=not self._chat,
            split_special_tokens=False,
            return_special_tokens_mask=True,
            verbose=False,
        )
        ids, is_added = whole["input_ids"], whole["special_tokens_mask"]
        pieces = self._control.split(template)  # text, control token, text, ...
        found = [token for token, added in zip(ids, is_added, strict=True) if token in self._control_ids and not added]
        if found == [self._controls[piece] for piece in pieces[1::2]]:
            return ids

        # The query spells a control token. Only the template may give those: spell the rest as text.
        before, after = (len(list(takewhile(bool, mask))) for mask in (is_added, reversed(is_added)))
        inner: list[int] = []
        for index, piece in enumerate(pieces):
            inner += [self._controls[piece]] if index % 2 else self._spell(piece.replace(self._mark, core))
        return ids[:before] + inner + ids[len(ids) - after :]

    def _spell(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def _shape(self, text: str) -> str:
        content = self._prompt.replace("{input}", text)
        if not self._chat:
            return content
        turn = {"role": "user", "content": content}
        return self._tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)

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
