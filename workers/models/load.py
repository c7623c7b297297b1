"""Builds a stage's model from its settings."""

import functools
import inspect
import io
import os
import random
import signal
from typing import Any

import numpy as np
import torch
from torch import nn

from stepline.ipc.settings import Pickled, StageSettings
from stepline.workers.cuda.device import Device
from stepline.workers.errors import ModelError, blaming, refusing
from stepline.workers.models import pickling
from stepline.workers.models.batch import BatchModel
from stepline.workers.models.importing import imported
from stepline.workers.models.kinds import GenerateModel, Model, StepModel
from stepline.workers.models.weights import load_weights
from stepline.workers.torch_internals import COMPILED_MODULE


def seed_host_generators(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and torch's CPU. It is quick enough to do for every query."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def load_model(settings: StageSettings, seed: int) -> Any:
    """The module or function, on the CPU, with its weights. Paths are relative to the working directory."""
    # Replicas and replacements must agree on any weights that the constructor draws.
    seed_host_generators(seed % 2**32)
    torch.manual_seed(seed % 2**32)  # For the GPUs.
    _let_forks_be_terminated()
    with blaming("model"), refusing("the model failed to load"):
        try:
            model = _build(settings)
        except SystemExit as error:
            raise ModelError(
                f"the model's code called sys.exit({error.code!r}) as it loaded. It gets no command line, so give each "
                'option a default, and move what only a script needs under `if __name__ == "__main__":`'
            ) from error
    if settings.weights:
        with blaming("weights"):
            load_weights(model, settings.weights)
    # A stock RNN is recognized by its class and stepped cell by cell, so its compiled forward would never run.
    if not settings.per and isinstance(inner := getattr(model, COMPILED_MODULE, None), nn.RNNBase | nn.RNNCellBase):
        model = inner
    if isinstance(model, nn.Module):
        for weight in model.eval().parameters():  # A TorchScript module has no requires_grad_ of its own.
            weight.requires_grad_(False)
    return model


def as_model(module: Any, settings: StageSettings, device: Device) -> Model:
    """Move a user's module or function to the device, as the kind of model that the settings ask for."""
    kind = BatchModel if settings.runs_whole else GenerateModel if settings.generate else StepModel
    return kind(module, settings, device)


@functools.cache
def _let_forks_be_terminated() -> None:
    """Give the processes that a model forks the default SIGTERM, with which a pool ends them.

    They would inherit our handler, which leaves it to the supervisor to stop. The signal is held until that is gone.
    """
    hold, release = (
        functools.partial(signal.pthread_sigmask, how, {signal.SIGTERM})
        for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK)
    )

    def reset() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=reset)


def _build(settings: StageSettings) -> Any:
    if isinstance(settings.model, Pickled):
        with imported(None):
            return _instantiate(pickling.load(io.BytesIO(settings.model.data)), settings)
    source, _, name = settings.model.rpartition(":")
    if not source or not name:
        is_checkpoint = ":" not in settings.model and not settings.model.endswith(".py")
        hint = f"; for a Hugging Face checkpoint, write hf:{settings.model}" if is_checkpoint else ""
        raise ModelError(f"model {settings.model!r} should be FILE.py:Name, package.module:name or hf:NAME{hint}")
    with imported(source) as target:
        for part in name.split("."):
            if not hasattr(target, part):
                raise ModelError(f"{source} has no {name!r}")
            target = getattr(target, part)
        return _instantiate(target, settings)


def _instantiate(target: Any, settings: StageSettings) -> Any:
    """Call a class or a factory with `args`. The stage's own function gets them with each input."""
    if _is_factory(target, settings):
        if inspect.isfunction(target) and not settings.args and not _accepts(target, {}):
            raise ModelError(
                f"{target.__name__} needs arguments. If it builds a model, give them in args. If it is a function "
                "of each query's value, set per: value"
            )
        return target(**settings.args)
    if not settings.args:
        return target
    if isinstance(target, nn.Module):
        raise ModelError("args are for a class or a function, and this model is already built; remove them")
    return lambda *inputs: target(*inputs, **settings.args)


def _accepts(function: Any, args: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**args)
    except (TypeError, ValueError):
        return False
    return True


def _is_factory(target: Any, settings: StageSettings) -> bool:
    if inspect.isclass(target):
        return True
    if isinstance(target, nn.Module) or not callable(target):
        return False
    if not _accepts(target, settings.args):
        # It wants an input, so it is the stage's own function. In a config, only `per:` says so.
        return settings.per is None and not isinstance(settings.model, Pickled)
    return settings.per is None or inspect.isfunction(target)
