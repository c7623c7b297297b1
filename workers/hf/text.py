"""Turns a query's text into a language model's token ids, and its output back into text."""

import json
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.settings import Generate, StageSettings
from stepline.workers.errors import ModelError, refusing
from stepline.workers.hf import stops
from stepline.workers.hf.checkpoint import limits, load_config, load_tokenizer, text_config
from stepline.workers.hf.columns import row_context
from stepline.workers.hf.messages import check_roles, is_conversation, read_messages
from stepline.workers.hf.prompt import MARK, MOST_CHARACTERS_PER_TOKEN, Marks, check_characters, fill, texts_for
from stepline.workers.parts import Part, Parts

_BRACKETED = re.compile(r"<.*[^\W\d_].*>|\[.*[^\W\d_].*\]")
_LETTERS_AND_SIGNS = re.compile(r"(?=.*[^\W\d_]).*[^\w\s].*")
# Some vocabularies add these as ordinary words, for the web pages that they were trained on.
_HTML = re.compile(
    r"</?(a|b|i|u|s|p|br|em|strong|su[bp]|code|pre|h[1-6]|[ou]l|li|div|span|img|html|body|blockquote|iframe|footer"
    r"|table|caption|t(head|body|foot|r|h|d))>"
)


class Text:
    """The tokenizer of one stage, with its prompt and chat template. It loads no weights."""

    def __init__(self, settings: StageSettings) -> None:
        config = load_config(settings)
        self._tokenizer = load_tokenizer(settings)
        self._prompt, self._chat = settings.prompt or "{input}", settings.chat
        self._system, self._has_names = settings.system, bool(settings.prompt_names - {"input"})
        self._vocabulary: int = text_config(config).vocab_size
        self._limits = limits(settings, config)
        self._max_input = self._limits.max_input
        self._controls = ControlTokens(self._tokenizer)
        self._word = self._any_word()
        self._word_length = len(self._decode(self._word))
        self._generate = settings.generate or Generate()
        self._stops, self.gives_text = self._generate.stop_strings, not (self._generate.n or self._generate.logprobs)

        if self._chat and not _is_mistral_common(self._tokenizer):
            self._check_chat_template(settings)

    def encode(self, value: Any, names: Mapping[str, Any] | None = None) -> Any:
        """int64[T], or parts of those. Text and messages are shaped by `prompt`, `system` and `chat`.

        `names` holds the record's values that the stage's settings name.
        """
        is_text = isinstance(value, str) or is_conversation(value) or (isinstance(value, Mapping) and "text" in value)
        values = {**(names or {}), "input": value}
        ids = np.asarray(self._tokenize(values)) if is_text or self._has_names else _as_ids(value)
        if not len(ids):
            raise ValueError("the prompt is empty, so there is nothing to continue")
        if len(ids) > self._max_input:
            raise self._too_long(f"{len(ids)} tokens")
        if len(outside := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise ValueError(f"token id {outside[0]} is outside the vocabulary, 0 to {self._vocabulary - 1}")
        steps, is_reply = torch.from_numpy(ids.astype(np.int64)), is_conversation(value) and not self._chat
        part = Part(steps, row_context(self._generate, values), note=is_reply or None)
        if self._generate.n:
            return Parts([part] * self._generate.n)
        return part if part.context or is_reply else steps

    def join(self, samples: list[Any]) -> list[Any]:
        return samples

    def decode(self, output: Any, is_reply: bool = False) -> Any:
        """The text of the generated tokens, up to any stop string. Under `logprobs`, that is one entry of a mapping."""
        if isinstance(output, dict):
            tokens, logprobs = output["token"].tolist(), output["logprob"].tolist()
            return {"text": self.decode(tokens, is_reply), "tokens": tokens, "logprobs": logprobs}
        ids = output if isinstance(output, list) else output.tolist()
        # A chat model's reply is a text of its own. Any other output continues its prompt.
        is_reply = is_reply or self._chat
        text = self._decode(ids) if is_reply else self.continuation(ids)
        whole = self.continuation(ids) if is_reply and self._stops else text
        at = stops.first_stop(whole, self._stops)
        return text if at is None else text[: max(0, len(text) - len(whole) + at)]

    def settled(self, output: Any) -> Any:
        """The start of an unfinished output whose text is final.

        SentencePiece decodes a run of byte tokens together, and one byte too few would spoil all its characters.
        """
        if isinstance(output, dict):
            end = len(self.settled(output["token"]))
            return {name: steps[:end] for name, steps in output.items()}
        end = len(output)
        while end and self._may_join_bytes(int(output[end - 1])):
            end -= 1
        return output[:end]

    def continuation(self, ids: list[int]) -> str:
        """The text that tokens add to others.

        SentencePiece drops the space at the start of a text, so they are decoded behind a word that is then cut off.
        """
        return self._decode(self._word + ids)[self._word_length :]

    def token_bytes(self) -> list[bytes]:
        """What each of the model's tokens adds to the UTF-8 of a text. It may have more than its tokenizer."""
        known = range(min(self._vocabulary, len(self._tokenizer)))
        found = stops.token_bytes(self._tokenizer, [self.continuation([token]) for token in known])
        return found + [b""] * (self._vocabulary - len(found))

    def _too_long(self, size: str) -> ValueError:
        most = self._limits.context - 1
        way_out = f"or raise max_input, up to {most}" if self._max_input < most else "as the model takes no more"
        return ValueError(f"the prompt has {size}, and max_input is {self._max_input} tokens; shorten it, {way_out}")

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _may_join_bytes(self, token: int) -> bool:
        return not self.continuation([token]) or stops.is_byte(self._tokenizer, token)

    def _any_word(self) -> list[int]:
        """One token whose text no later token changes. A byte would be decoded together with the bytes after it."""
        for token in chain(self._tokenizer.encode("a", add_special_tokens=False), range(len(self._tokenizer))):
            if self._decode([token]).isalnum() and not stops.is_byte(self._tokenizer, token):
                return [token]
        return []

    def _tokenize(self, values: dict[str, Any]) -> list[int]:
        turns, is_chat = [("user", self._prompt)], self._chat
        if is_conversation(values["input"]):
            (turns, values), is_chat = self._conversation(values), True
        if self._system is not None:
            own = [turns.pop(0)[1]] if turns[0][0] == "system" else []  # Many templates take only one.
            turns.insert(0, ("system", "\n\n".join([self._system, *own])))
        texts = texts_for(" ".join(turn for _, turn in turns), values)
        if (size := sum(map(len, texts.values()))) > self._max_input * MOST_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{size} characters")
        for text in texts.values():
            check_characters(text)
        if is_chat and _is_mistral_common(self._tokenizer):
            return self._apply_template(turns, texts)["input_ids"]
        marks = Marks(texts)
        shaped = (
            self._apply_template(turns, marks.texts, tokenize=False) if is_chat else fill(self._prompt, marks.texts)
        )
        return self._controls.tokenize(shaped, marks.restore, add_special_tokens=not is_chat)

    def _conversation(self, values: dict[str, Any]) -> tuple[list[tuple[str, str]], dict[str, Any]]:
        """Each message's role and template, and the values for those. The user's last message is `{input}`."""
        if not (self._tokenizer.chat_template or _is_mistral_common(self._tokenizer)):
            raise ValueError("the model has no chat template, so it cannot take messages; give it text")
        if len(values["input"]) > self._max_input:
            raise self._too_long(f"{len(values['input'])} messages")
        roles, texts = zip(*read_messages(values["input"]), strict=True)
        check_roles(roles, str(self._tokenizer.chat_template))
        last = max((i for i, role in enumerate(roles) if role == "user"), default=None)
        if last is None and self._prompt != "{input}":
            raise ValueError("the stage's prompt goes around the user's last message, and there is none")
        names = ["input" if i == last else f"_{MARK}{i}" for i in range(len(roles))]
        templates = [self._prompt if name == "input" else f"{{{name}}}" for name in names]
        return list(zip(roles, templates, strict=True)), values | {"input": None} | dict(zip(names, texts, strict=True))

    def _apply_template(self, turns: list[tuple[str, str]], texts: Mapping[str, str], **options: Any) -> Any:
        messages = [{"role": role, "content": fill(turn, texts)} for role, turn in turns]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)

    def _check_chat_template(self, settings: StageSettings) -> None:
        way_out = "remove chat: true, and shape the input with prompt:"
        if not self._tokenizer.chat_template:
            raise ModelError(f"{settings.model} has no chat template; {way_out}")
        marks = {"system": f"{MARK}s", "user": f"{MARK}u"} if self._system is not None else {"user": MARK}
        turns = [{"role": role, "content": mark} for role, mark in marks.items()]
        with refusing(f"the chat template of {settings.model} fails on a {' and a '.join(marks)} message"):
            shaped = self._tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        if marks["user"] not in shaped:
            raise ModelError(f"the chat template of {settings.model} does not keep the user's text; {way_out}")
        if marks.get("system", "") not in shaped:
            raise ModelError(f"the chat template of {settings.model} drops a system message; put its text in prompt:")


def _as_ids(value: Any) -> np.ndarray:
    wanted = "an hf: stage takes a string, a list of messages, or a flat list of integer token ids"
    try:
        ids = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted}: {error}") from error
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        way_out = "; join the texts, or send each as a query" if ids.ndim and ids.dtype.kind == "U" else ""
        raise ValueError(f"{wanted}, not {reprlib.repr(value)}{way_out}")
    return ids


def _is_mistral_common(tokenizer: Any) -> bool:
    """Whether this is mistral-common's tokenizer. It has no chat template, and reads no control token from text."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


class ControlTokens:
    """Tokenizes a prompt so that only its template can give control tokens, such as `<|im_end|>` and `</think>`."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids = _control_tokens(tokenizer)
        self._id_set = set(self._ids.values())
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._secret = secrets.token_hex(16)

    def tokenize(self, template: str, restore: Callable[[str], str], add_special_tokens: bool) -> list[int]:
        """Tokenize `template` with the texts that `restore` puts in. A control token in those stays characters."""
        whole = self._tokenizer(
            restore(template),
            add_special_tokens=add_special_tokens,
            return_special_tokens_mask=True,
            verbose=False,
            **({} if _is_mistral_common(self._tokenizer) else {"split_special_tokens": False}),
        )
        ids, is_added = whole["input_ids"], whole["special_tokens_mask"]
        pieces = self._pattern.split(template)  # text, control token, text, ...
        found = [token for token, added in zip(ids, is_added, strict=True) if token in self._id_set and not added]
        if found == [self._ids[piece] for piece in pieces[1::2]]:
            return ids
        pieces[::2] = map(restore, pieces[::2])
        before, after = (len(list(takewhile(bool, mask))) for mask in (is_added, reversed(is_added)))
        return ids[:before] + self._join(pieces) + ids[max(before, len(ids) - after) :]

    def _join(self, pieces: list[str]) -> list[int]:
        """The ids of text and control tokens in turn, with no control token read from the text."""
        if hasattr(self._tokenizer, "backend_tokenizer"):
            # In one pass, since SentencePiece would put a space before each piece that it got alone.
            renamed = (self._secret_name(piece) if index % 2 else piece for index, piece in enumerate(pieces))
            return self._renamed.encode("".join(renamed), add_special_tokens=False).ids
        options = {} if _is_mistral_common(self._tokenizer) else {"split_special_tokens": True}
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


def _control_tokens(tokenizer: Any) -> dict[str, int]:
    """Each control token's id, by its text.

    A checkpoint leaves `special` off those that decoding should keep, so they are told from added words by their looks.
    """
    if _is_mistral_common(tokenizer):
        return dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
    chat_template = str(tokenizer.chat_template or "")

    def is_control(text: str) -> bool:
        if text in chat_template and _LETTERS_AND_SIGNS.fullmatch(text):
            return True
        return bool(_BRACKETED.fullmatch(text.strip())) and not _HTML.fullmatch(text)

    added = tokenizer.added_tokens_decoder
    return {token.content: number for number, token in added.items() if token.special or is_control(token.content)}
