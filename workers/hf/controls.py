"""A tokenizer's control tokens, and tokenizing a prompt in which only the template may give them."""

import json
import re
import secrets
from functools import cached_property
from itertools import takewhile
from typing import Any

_BRACKETED = re.compile(r"<.*[^\W\d_].*>|\[.*[^\W\d_].*\]")
_LETTERS_AND_SIGNS = re.compile(r"(?=.*[^\W\d_]).*[^\w\s].*")
# Some vocabularies add these as ordinary words, for the web pages that they were trained on.
_HTML = re.compile(
    r"</?(a|b|i|u|s|p|br|em|strong|su[bp]|code|pre|h[1-6]|[ou]l|li|div|span|img|html|body|blockquote|iframe|footer"
    r"|table|caption|t(head|body|foot|r|h|d))>"
)


def is_mistral_common(tokenizer: Any) -> bool:
    """Whether this is mistral-common's tokenizer. It has no chat template, and reads no control token from text."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


class ControlTokens:
    """The tokens that structure a prompt, such as `<|im_end|>` and `</think>`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids = _find(tokenizer)
        self._id_set = set(self._ids.values())
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._secret = secrets.token_hex(16)

    def tokenize(self, template: str, mark: str, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize `template` with `text` in place of `mark`. A control token that `text` spells stays characters."""
        whole = self._tokenizer(
            template.replace(mark, text),
            add_special_tokens=add_special_tokens,
            return_special_tokens_mask=True,
            verbose=False,
            **({} if is_mistral_common(self._tokenizer) else {"split_special_tokens": False}),
        )
        ids, is_added = whole["input_ids"], whole["special_tokens_mask"]
        pieces = self._pattern.split(template)  # text, control token, text, ...
        found = [token for token, added in zip(ids, is_added, strict=True) if token in self._id_set and not added]
        if found == [self._ids[piece] for piece in pieces[1::2]]:
            return ids
        pieces[::2] = [piece.replace(mark, text) for piece in pieces[::2]]
        before, after = (len(list(takewhile(bool, mask))) for mask in (is_added, reversed(is_added)))
        return ids[:before] + self._join(pieces) + ids[max(before, len(ids) - after) :]

    def _join(self, pieces: list[str]) -> list[int]:
        """The ids of text and control tokens in turn, with no control token read from the text."""
        if hasattr(self._tokenizer, "backend_tokenizer"):
            # In one pass, since SentencePiece would put a space before each piece that it got alone.
            renamed = (self._secret_name(piece) if index % 2 else piece for index, piece in enumerate(pieces))
            return self._renamed.encode("".join(renamed), add_special_tokens=False).ids
        options = {} if is_mistral_common(self._tokenizer) else {"split_special_tokens": True}
        ids: list[int] = []
        for index, piece in enumerate(pieces):
            ids += (
                [self._ids[piece]] if index % 2 else self._tokenizer.encode(piece, add_special_tokens=False, **options)
            )
        return ids

    def _secret_name(self, token: str) -> str:
        return f"<{self._secret}{self._ids[token]}>" if token in self._ids else token

    @cached_property
    def _renamed(self) -> Any:
        """A copy of the tokenizer in which each control token keeps its id, under a name that no query can spell."""
        backend = self._tokenizer.backend_tokenizer
        state = json.loads(backend.to_str())
        for token in state["added_tokens"]:
            if token["content"] in self._ids:
                token.update(content=self._secret_name(token["content"]), normalized=False, single_word=False)
        # The model beneath the added tokens may list them too, and would find them by itself.
        model = state["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {self._secret_name(token): number for token, number in model["vocab"].items()}
        else:
            model["vocab"] = [[self._secret_name(token), score] for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = self._secret_name(model["unk_token"])
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if self._ids.keys().isdisjoint([*pair, "".join(pair)])]
        return type(backend).from_str(json.dumps(state))


def _find(tokenizer: Any) -> dict[str, int]:
    """Each control token's id, by its text.

    A checkpoint leaves `special` off those that decoding should keep, so they are told from added words by their looks.
    """
    if is_mistral_common(tokenizer):
        return dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    chat_template = str(tokenizer.chat_template or "")

    def is_control(text: str) -> bool:
        if text in chat_template and _LETTERS_AND_SIGNS.fullmatch(text):
            return True
        return bool(_BRACKETED.fullmatch(text.strip())) and not _HTML.fullmatch(text)

    added = tokenizer.added_tokens_decoder
    return {token.content: number for number, token in added.items() if token.special or is_control(token.content)}
