"""Building a stage's model from its settings."""

import hashlib
import importlib
import importlib.util
import inspect
import io
import random
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from stepline.workers.errors import ModelError, refusing
from stepline.workers.settings import Pickled, StageSettings


def load_model(settings: StageSettings, seed: int) -> Any:
    """The module or function, on the CPU, with its weights. Paths are relative to the working directory."""
    # Replicas and replacements must agree on any weights that the constructor draws.
    for reseed in (random.seed, np.random.seed, torch.manual_seed):
        reseed(seed % 2**32)
    with refusing("the model failed to load"):
        if isinstance(settings.model, Pickled):
            # Our own caller made these bytes from a live object.
            target = torch.load(io.BytesIO(settings.model.data), map_location="cpu", weights_only=False)
        else:
            target = _resolve(settings.model)
        model = target(**settings.args) if _is_factory(target, settings) else _bind(target, settings.args)
    if settings.weights:
        _load_weights(model, settings.weights)
    if isinstance(model, nn.Module):
        for weight in model.eval().parameters():  # A TorchScript module has no requires_grad_ of its own.
            weight.requires_grad_(False)
    return model


def _resolve(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ModelError(f"model {reference!r} should be FILE.py:Name, package.module:name or hf:NAME")
    target: Any = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    for part in name.split("."):
        if not hasattr(target, part):
            raise ModelError(f"{source} has no {name!r}")
        target = getattr(target, part)
    return target


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file():
        raise ModelError(f"there is no model file {path}")
    # Two stages may each have a models.py, and a user's file may share its name with a library.
    name = f"stepline_model_{hashlib.sha1(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ModelError(f"{path} cannot be imported")
        sys.path.insert(0, str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _is_factory(target: Any, settings: StageSettings) -> bool:
    if inspect.isclass(target):
        return True
    if isinstance(target, nn.Module) or not callable(target):
        return False
    try:
        inspect.signature(target).bind(**settings.args)
    except (TypeError, ValueError):
        # It wants an input, so it is the stage's own function. In a config, only `per:` says so.
        return settings.per is None and not isinstance(settings.model, Pickled)
    return settings.per is None or inspect.isfunction(target)


def _bind(target: Any, args: dict[str, Any]) -> Any:
    if not args:
        return target
    if isinstance(target, nn.Module):
        raise ModelError("args are for a class or a function, and this model is already built; remove them")
    return lambda x: target(x, **args)


def _load_weights(model: Any, reference: str) -> None:
    file, _, keys = (reference, "", "") if Path(reference).exists() else reference.partition(":")
    if not Path(file).is_file():
        raise ModelError(f"there is no weights file {Path(file).resolve()}")
    if not isinstance(model, nn.Module):
        raise ModelError(f"weights need an nn.Module, and the model is a {type(model).__name__}")
    with refusing(f"the weights {reference} failed to load"):
        if file.lower().endswith(".safetensors"):
            safetensors.torch.load_model(model, file)
            return
        weights = torch.load(file, map_location="cpu", weights_only=True)
        for key in [keys] if keys in weights else filter(None, keys.split(".")):
            if key not in weights:
                raise ModelError(f"{file} has no key {key!r}; it has {', '.join(map(str, weights))}")
            weights = weights[key]
        if nested := [key for key, value in weights.items() if isinstance(value, dict) and "_extra_state" not in key]:
            raise ModelError(f"{file} is a checkpoint; name the weights in it, as in weights: {file}:{nested[0]}")
        model.load_state_dict(weights)
