"""Reads the files in which sentence-transformers says how a model's token vectors become one vector."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from stepline.ipc.settings import StageSettings
from stepline.workers.errors import ModelError
from stepline.workers.hf.checkpoint import find_file

# In the order in which their vectors are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_AFTER_POOLING = ("Dense", "Normalize", "LayerNorm", "Dropout")
_VECTOR = "sentence_embedding"


@dataclass(frozen=True)
class Recipe:
    """The defaults are for a checkpoint without such files: the mean over all tokens."""

    pooling: tuple[str, ...] = ("mean",)
    layers: tuple[tuple[str, str], ...] = ()
    """The type and the folder of each module after the pooling."""
    truncates: bool = False
    most_tokens: int | None = None
    lower_case: bool = False
    prefix: str = ""
    """The default prompt."""
    dimensions: int | None = None


def read_recipe(settings: StageSettings) -> Recipe:
    if not (listed := _read(settings, "modules.json")):
        return Recipe()
    types = [module["type"].rpartition(".")[2] for module in listed]
    is_standard = all(module["type"].startswith("sentence_transformers.") for module in listed)
    if not is_standard or types[:2] != ["Transformer", "Pooling"] or set(types[2:]) - set(_AFTER_POOLING):
        raise ModelError(
            f"{settings.model} has the modules {', '.join(module['type'] for module in listed)}, and hf: runs a "
            f"Transformer, a Pooling and then {', '.join(_AFTER_POOLING)}; write a per: batch model for it"
        )
    transformer = _read(settings, "sentence_bert_config.json") or {}
    overall = _read(settings, "config_sentence_transformers.json") or {}
    pooling = _read(settings, f"{listed[1]['path']}/config.json")
    if not pooling:
        raise ModelError(f"{settings.model} lacks {listed[1]['path']}/config.json, which its modules.json names")
    modes = pooling.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
    prefix = "" if settings.prompt else (overall.get("prompts") or {}).get(overall.get("default_prompt_name"), "")
    unsupported = {
        f"the pooling mode {' and '.join(modes)}": set(modes) - set(_POOLING_FLAGS.values()),
        "a prompt that its pooling leaves out": (prefix or settings.prompt) and not pooling.get("include_prompt", True),
        "a task other than feature-extraction": transformer.get("transformer_task") not in (None, "feature-extraction"),
        "inputs that go through a chat template": "message" in (transformer.get("modality_config") or {}),
        "its own arguments for the model or the tokenizer": any(
            value for key, value in transformer.items() if key.endswith(("_args", "_kwargs"))
        ),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ModelError(f"{settings.model} has {feature}, which hf: lacks; write a per: batch model for it")
    return Recipe(
        pooling=modes,
        layers=tuple((kind, module["path"]) for kind, module in zip(types[2:], listed[2:], strict=True)),
        truncates=True,
        most_tokens=transformer.get("max_seq_length"),
        lower_case=bool(transformer.get("do_lower_case")),
        prefix=prefix,
        dimensions=overall.get("truncate_dim"),
    )


class Pooler(nn.Module):
    """From token vectors to one vector for each text, in float32."""

    def __init__(self, settings: StageSettings, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe
        self.layers = nn.Sequential(*(_layer(settings, *each) for each in recipe.layers)).requires_grad_(False)

    def forward(self, hidden: Tensor, is_real: Tensor) -> Tensor:
        """hidden: [n, T, width], and is_real: bool[n, T]."""
        pooled = [_pool(mode, hidden, is_real[..., None]).float() for mode in self._recipe.pooling]
        return self.layers(torch.cat(pooled, 1))[:, : self._recipe.dimensions]


def _pool(mode: str, hidden: Tensor, is_real: Tensor) -> Tensor:
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return hidden.where(is_real, -torch.inf).amax(1)
    if mode == "lasttoken":
        return hidden.take_along_dim(is_real.sum(1, keepdim=True) - 1, 1)[:, 0]
    weights = is_real
    if mode == "weightedmean":
        weights = (is_real.cumsum(1) * is_real).float()
        hidden = hidden * weights
    total = weights.sum(1, dtype=torch.float32)
    summed = hidden.where(is_real, 0).sum(1, dtype=torch.float32)
    return summed / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors)


def _layer(settings: StageSettings, kind: str, folder: str) -> nn.Module:
    config = _read(settings, f"{folder}/config.json") or {}
    name = config.get("activation_function", "torch.nn.Tanh")
    activation = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    reads_vector = {config.get("module_input_name"), config.get("module_output_name")} <= {None, _VECTOR}
    if not (activation and reads_vector) or config.get("use_residual"):
        raise ModelError(f"{settings.model} has a layer that hf: lacks, in {folder}; write a per: batch model for it")
    if kind in ("Normalize", "Dropout"):
        return _Normalize() if kind == "Normalize" else nn.Identity()

    if path := find_file(settings, f"{folder}/model.safetensors"):
        weights = load_file(path)
    elif path := find_file(settings, f"{folder}/pytorch_model.bin"):
        weights = torch.load(path, "cpu", weights_only=True)
    else:
        raise ModelError(f"{settings.model} lacks {folder}/model.safetensors, which its modules.json needs")
    layer: nn.Module
    if kind == "Dense":
        layer = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    else:
        layer = nn.LayerNorm(config["dimension"])
    layer.load_state_dict({key.partition(".")[2]: weight for key, weight in weights.items()})
    return nn.Sequential(layer, activation()) if kind == "Dense" else layer


def _read(settings: StageSettings, name: str) -> Any:
    path = find_file(settings, name)
    return path and json.loads(Path(path).read_bytes())
