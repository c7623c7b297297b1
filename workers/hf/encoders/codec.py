"""The `encode` and `decode` of classifiers and embedders."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from stepline.ipc.settings import StageSettings
from stepline.workers.hf.checkpoint import load_config
from stepline.workers.hf.encoders.recipe import read_recipe
from stepline.workers.hf.messages import is_conversation
from stepline.workers.hf.source_text import SourceText, most_tokens


def has_token_types(config: Any) -> bool:
    return getattr(config, "type_vocab_size", 0) > 1


class ClassifierCodec:
    gives_text = False

    def __init__(self, settings: StageSettings) -> None:
        config = load_config(settings)
        self._source = SourceText(settings, most_tokens(settings, config))
        self._labels = [config.id2label[number] for number in range(config.num_labels)]
        self._has_types, self._has_prompt = has_token_types(config), settings.prompt is not None
        self._gives_types = "token_type_ids" in self._source.tokenizer.model_input_names

    def encode(self, value: Any, names: Mapping[str, Any] | None = None) -> Any:
        """A text, or a pair: a list of two texts, or a mapping of two."""
        if isinstance(value, Mapping) and "text_pair" in value:
            value = [value.get("text"), value["text_pair"]]
        elif isinstance(value, Mapping) and len(value) == 2 and not self._has_prompt:
            value = list(value.values())
        has_roles = is_conversation(value) and "role" in value[0]
        texts = value if isinstance(value, list | tuple) and not has_roles else [value]
        if texts is value and len(texts) != 2:
            raise ValueError(f"a classifier takes a text or a pair of texts, not a list of {len(texts)}")
        if texts is value and self._has_prompt:
            raise ValueError("prompt shapes one text, and this is a pair; remove it")
        ids, types = self._source.tokenize(*(self._source.text(text, names) for text in texts))
        return {"ids": ids, "types": np.array(types, np.int64) * self._gives_types} if self._has_types else ids

    def decode(self, steps: Tensor) -> dict[str, Any]:
        scores = steps[0].tolist()
        best = scores.index(max(scores))
        by_label = dict(zip(self._labels, scores, strict=True))
        return {"label": self._labels[best], "score": scores[best], "scores": by_label}


class EmbedderCodec:
    """Where sentence-transformers would cut a long text, so does this, unless the stage sets `max_input`."""

    gives_text = False

    def __init__(self, settings: StageSettings) -> None:
        self._recipe = recipe = read_recipe(settings)
        self._source = SourceText(settings, limit := most_tokens(settings, load_config(settings)))
        if recipe.truncates and not settings.max_input:
            limit = min(limit, recipe.most_tokens or self._source.tokenizer.model_max_length)
            self._source.truncate_at(limit)

    def encode(self, value: Any, names: Mapping[str, Any] | None = None) -> np.ndarray:
        text = self._recipe.prefix + self._source.text(value, names)
        return self._source.tokenize(text.lower() if self._recipe.lower_case else text)[0]

    def decode(self, steps: Tensor) -> Tensor:
        return steps[0]
