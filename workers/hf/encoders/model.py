"""Classifiers and embedders as `per: batch` models. transformers' own forward runs, on batches of like length."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stepline.ipc.control import Kind, Load, ModelInfo, Traits
from stepline.ipc.layout import Layout
from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import load_config, load_model
from stepline.workers.hf.encoders.codec import has_token_types
from stepline.workers.hf.encoders.recipe import Pooler, read_recipe
from stepline.workers.hf.source_text import most_tokens
from stepline.workers.models.batch import BatchModel, is_real
from stepline.workers.models.plain_loop import join
from stepline.workers.values import Value, each


class Encoder(nn.Module):
    """`forward(xs, lengths)` gives one vector for each query. `alone` gives it for one query, without padding."""

    runs_as_written = True
    takes = Layout.parse("int64")

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, model.config.use_cache = model, False


class Classifier(Encoder):
    """Gives the scores that transformers' text-classification pipeline does."""

    def __init__(self, settings: StageSettings) -> None:
        super().__init__(load_model(settings, "AutoModelForSequenceClassification"))
        if has_token_types(self.model.config):
            self.takes = Layout.parse({"ids": "int64", "types": "int64"})

    def forward(self, xs: Value, lengths: Tensor) -> Tensor:
        model, inputs = self.model, _named(xs)
        ids, pad = inputs["input_ids"], getattr(model.config, "pad_token_id", None)
        mask = is_real(lengths, ids.shape[1])
        inputs |= {"attention_mask": mask.long(), "input_ids": ids if pad is None else ids.where(mask, pad)}
        # These heads read the last token. To find it, they would wait for the device, or need a pad token.
        if model.config.is_encoder_decoder or (pad is None and hasattr(model, "score")):
            last = model.base_model(**inputs)[0].take_along_dim(lengths[:, None, None] - 1, 1)[:, 0]
            return self._scores((model.classification_head if model.config.is_encoder_decoder else model.score)(last))
        return self._scores(model(**inputs).logits)

    def alone(self, xs: Value) -> Tensor:
        return self._scores(self.model(**_named(xs)).logits)

    def _scores(self, logits: Tensor) -> Tensor:
        problem, logits = self.model.config.problem_type, logits.float()
        if problem == "regression":
            return logits
        is_each_apart = problem == "multi_label_classification" or logits.shape[1] == 1
        return logits.sigmoid() if is_each_apart else logits.softmax(1)


class Embedder(Encoder):
    def __init__(self, settings: StageSettings) -> None:
        saved_as = (load_config(settings).architectures or [""])[0]
        auto_class = "AutoModelForTextEncoding" if saved_as.endswith("EncoderModel") else "AutoModel"
        super().__init__(load_model(settings, auto_class, unused="pooler."))
        self.pooler = Pooler(settings, read_recipe(settings))

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        mask = is_real(lengths, ids.shape[1])
        return self.pooler(self.model(input_ids=ids, attention_mask=mask.long())[0], mask)

    def alone(self, ids: Tensor) -> Tensor:
        return self.pooler(self.model(input_ids=ids)[0], torch.ones_like(ids, dtype=torch.bool))


class EncoderModel(BatchModel):
    """The stage. It passes the checks of any `per: batch` model, which compare padded queries with lone ones."""

    is_watched = False

    def __init__(self, build: Callable[[StageSettings], Encoder], load: Load, device: Device) -> None:
        settings = load.settings
        for key in ("generate", "chat", "kv_bytes"):
            if getattr(settings, key):
                raise ModelError(f"{key} cannot apply, as {settings.model} generates nothing; remove it")
        if settings.compile == "on":
            raise ModelError("compile: on cannot apply to a classifier or an embedder; remove it")
        module = build(settings)
        limit = most_tokens(settings, module.model.config)
        for name, table in module.named_modules():
            # RoBERTa and its kin count positions from the pad token's id.
            if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
                limit = min(limit, table.num_embeddings - table.padding_idx - 1)
        # transformers has applied the dtype.
        batched = {"per": "batch", "pad": "auto", "dtype": None, "max_input": limit}
        super().__init__(module, settings.model_copy(update=batched), device)

    def describe(self, sharers: int) -> ModelInfo:
        info = replace(super().describe(sharers), traits=Traits(Kind.ENCODER))
        return replace(info, takes_guess=self.module.takes, takes_is_certain=True, encodes=True, decodes=True)


class PlainEncoder:
    """The plain loop: the model's own forward, on one query. It is called as a `PlainLoop` is."""

    truncated = can_be_steered = False

    def __init__(
        self, build: Callable[[StageSettings], Encoder], settings: StageSettings, index: int, device: torch.device
    ) -> None:
        self._module: Any = build(settings).to(device)
        self.dtype: torch.dtype = self._module.model.dtype

    def outputs(self, xs: list[Value], key: int, context: dict[str, Tensor], max_steps: int | None) -> Iterator[Value]:
        yield self._module.alone(each(lambda x: x[None], join(xs)))


def _named(xs: Value) -> dict[str, Tensor]:
    return {"input_ids": xs} if isinstance(xs, Tensor) else {"input_ids": xs["ids"], "token_type_ids": xs["types"]}
