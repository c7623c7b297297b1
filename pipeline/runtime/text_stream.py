"""The text of a streamed output. It comes from drafts of the last stage's value, as far as they are final."""

import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

import numpy as np

from stepline.config.graph import Node
from stepline.ipc.control import Kind
from stepline.ipc.layout import Steps
from stepline.runtime.parts import Draft, concatenate
from stepline.workers.hf.stops import open_stop

# A tokenizer may close up the spaces around short pieces, as in "do n't" and "it ' s".
_LOOSE_END, _LOOSE_CHARACTERS = re.compile(r"(\s+\S{0,3}){1,2}\Z"), 16


class TextStream(Draft):
    """`add` takes the stage's steps. They wait for the draft that holds them, and go to `send` with its new text."""

    is_streamed = True

    def __init__(self, node: Node, kind: Kind | None, send: Callable[[Steps, str | None], None]) -> None:
        super().__init__()
        generate = node.settings.generate
        self._kind, self._send, self._stops = kind, send, generate.stop_strings if generate else []
        self._has_parts = node.joins or bool(node.settings.split)
        self._is_text = True if kind and kind.generates and not (generate and generate.n) else None
        """None until a draft has shown it."""
        self._held: list[Steps] = []
        self._sent = self._previous = ""

    def add(self, steps: Steps) -> None:
        self._held.append(steps)
        if self._has_parts or self._is_text is False:  # Parts give a draft only as they end.
            self._flush()

    def is_due(self, size: int) -> bool:
        if not (is_due := self._is_text is not False and super().is_due(size)):
            self._flush()
        return is_due

    def skip(self) -> None:
        self._flush()

    def publish(self, value: Any, is_final: bool = False) -> None:
        text = text_of(value)
        self._is_text, self.is_final = text is not None, is_final
        settled = text or "" if is_final else self._settled(text or "")
        new = settled[len(self._sent) :] if settled.startswith(self._sent) else ""
        self._sent += new
        self._flush(new)

    def _settled(self, text: str) -> str:
        text = text.rstrip("\ufffd")  # It may be the start of a character.
        if self._has_parts:
            return text.rstrip()
        if self._kind is Kind.CAUSAL:
            # A reply has lost its first space, with which a stop string may start.
            return text[: max(0, len(text) - open_stop(f" {text}", self._stops))]
        if self._kind:
            loose = _LOOSE_END.search(text, max(0, len(text) - _LOOSE_CHARACTERS))
            return text[: loose.start()] if loose else text
        # Nothing is known of a user's `decode`, so text must first be the same in two drafts.
        before, self._previous = self._previous, text
        return before if text.startswith(before) else commonprefix([before, text])  # noqa: RUF071

    def _flush(self, text: str = "") -> None:
        if self._held or text:
            steps, self._held = concatenate(self._held or [np.zeros(0)]), []
            self._send(steps, text if self._is_text else None)


def text_of(value: Any) -> str | None:
    """The value itself, or a mapping's `text`."""
    text = value.get("text") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
