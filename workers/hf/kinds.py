"""Which kind of model a checkpoint holds, and the classes that run that kind. Import it only for an `hf:` stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stepline.ipc.control import Load
from stepline.ipc.settings import StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import FAMILIES, load_config
from stepline.workers.hf.reference import PlainGeneration
from stepline.workers.hf.stage import CausalModel
from stepline.workers.hf.text import Text
from stepline.workers.models.kinds import Model


class Kind(NamedTuple):
    model: Callable[[Load, Device], Model]
    codec: Callable[[StageSettings], Any]
    """Has `encode` and `decode`, and loads no weights."""
    reference: Callable[[StageSettings, int, torch.device], Any]
    """transformers' own result for one query, which `verify` compares with. It is called as a `PlainLoop` is."""


CAUSAL = Kind(CausalModel, Text, PlainGeneration)


def kind_of(settings: StageSettings) -> Kind:
    config = load_config(settings)
    if config.model_type not in FAMILIES:
        raise ModelError(
            f"{settings.model} is a {config.model_type!r} model, and hf: runs {', '.join(FAMILIES)}; "
            "for another, write a model file with step()"
        )
    return CAUSAL
