"""The `encode` and `decode` of an encoder-decoder of text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import DEFAULT_MAX_INPUT, load_config
from stepline.workers.hf.seq2seq.options import language_token
from stepline.workers.hf.source_text import SourceText, most_tokens
from stepline.workers.parts import Parts


class Seq2SeqCodec:
    def __init__(self, settings: StageSettings) -> None:
        self._source = SourceText(settings, most_tokens(settings, load_config(settings), DEFAULT_MAX_INPUT))
        self._samples = settings.generate and settings.generate.n
        self.gives_text = not (self._samples or (settings.generate and settings.generate.logprobs))
        if language := settings.generate and settings.generate.source_language:
            if not hasattr(self._source.tokenizer, "src_lang"):
                raise ModelError(f"the tokenizer of {settings.model} takes no source_language; remove it")
            language_token(settings, self._source.tokenizer, language)
            self._source.tokenizer.src_lang = language

    def encode(self, value: Any, names: Mapping[str, Any] | None = None) -> np.ndarray | Parts:
        ids = self._source.tokenize(self._source.text(value, names))[0]
        return Parts([ids] * self._samples) if self._samples else ids

    def join(self, samples: list[Any]) -> list[Any]:
        return samples

    def decode(self, steps: Tensor | dict[str, Tensor]) -> Any:
        if isinstance(steps, dict):
            tokens = steps["token"]
            return {"text": self.decode(tokens), "tokens": tokens.tolist(), "logprobs": steps["logprob"].tolist()}
        return self._source.tokenizer.decode(steps.tolist(), skip_special_tokens=True)
