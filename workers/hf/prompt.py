"""Fills a record's values into a stage's `prompt` and `system`, so that they stay text."""

import json
import re
import secrets
from collections.abc import Mapping
from typing import Any

from stepline.ipc.settings import PROMPT_FIELD

# Far beyond any real text, so that a huge query is never tokenized whole.
MOST_CHARACTERS_PER_TOKEN = 256
# Stands for a value while templates run, so that they never see its text.
MARK = secrets.token_hex(16)
_MARKED = re.compile(rf"{MARK}(\d+){MARK}")


def fill(template: str, texts: Mapping[str, str]) -> str:
    """It takes one pass, so braces in a text are never read as a name."""
    return PROMPT_FIELD.sub(lambda found: found[1] or texts[found[2]], template)


def texts_for(templates: str, values: Mapping[str, Any]) -> dict[str, str]:
    """The text of each value that the templates name. That of a mapping is its `text`, and anything else is JSON."""
    return {name: _as_text(name, values[name]) for _, name in PROMPT_FIELD.findall(templates) if name}


class Marks:
    """A mark in place of each text. Its outer white space stays, since a chat template may trim that."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._cores = [text.strip() for text in texts.values()]
        self.texts = {
            name: text.replace(core, f"{MARK}{number}{MARK}", 1) if core else text
            for number, ((name, text), core) in enumerate(zip(texts.items(), self._cores, strict=True))
        }

    def restore(self, marked: str) -> str:
        return _MARKED.sub(lambda found: self._cores[int(found[1])], marked)


def text_in(value: Any) -> Any:
    """A mapping's `text`, if it has one. Any other value stays as it is."""
    if not (isinstance(value, Mapping) and isinstance(value.get("text"), str)):
        return value
    if value.get("text_pair") is not None:
        raise ValueError(
            "text_pair would be lost, as only a classifier takes a pair; join the texts, or send each alone"
        )
    return value["text"]


def check_characters(text: str) -> None:
    """Of a lone surrogate, a tokenizer would only say that the text is no string."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text has a lone surrogate, {text[error.start]!a}, at character {error.start + 1}; "
            "save the input as UTF-8, or remove that character"
        ) from None


def _as_text(name: str, value: Any) -> str:
    value = text_in(value)
    if value is None:
        raise ValueError(f"the record has no {name} for the prompt")
    if isinstance(value, dict | list | tuple | bool) or hasattr(value, "tolist"):
        return json.dumps(value, ensure_ascii=False, default=lambda each: getattr(each, "tolist", each.__str__)())
    return str(value)
