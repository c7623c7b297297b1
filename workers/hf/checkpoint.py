"""Loads a checkpoint through transformers, and refuses one that an `hf:` stage could not run exactly."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from stepline.ipc.settings import HF_MAX_STEPS, StageSettings
from stepline.workers.errors import ModelError

DEFAULT_MAX_INPUT = 2048

_LONGEST_CONTEXT = 2**30
_ROTARY_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_HUB_ARGS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# from_pretrained accepts these, but only `generate:` decides how a stage generates.
_GENERATION_ARGS = {
    "max_new_tokens": "max_steps",
    "max_length": "max_steps",
    "do_sample": "temperature",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
}
# The only value that each of these may have, and what to tell a user who gives another. An attention implementation or
# a kernel can name a repository, whose code would then run.
_NO_CODE = "code that comes with a checkpoint never runs; remove it, or write a model file with step()"
_OWN_KERNELS = "the stage has its own attention and kernels; remove it, and set fuse: off for plain torch"
FIXED_ARGS = {
    "trust_remote_code": (False, _NO_CODE),
    "weights_only": (True, _NO_CODE),
    "attn_implementation": ("sdpa", _OWN_KERNELS),
    "use_kernels": (False, _OWN_KERNELS),
    "kernel_config": (None, _OWN_KERNELS),
    "device_map": (None, "a model runs on one device; remove it, and set the stage's device"),
    "output_loading_info": (True, "the stage checks the loaded weights itself; remove it"),
}


@dataclass(frozen=True)
class Limits:
    """How many tokens a query may have."""

    max_input: int
    capacity: int  # positions of its prompt and its output together
    context: int  # positions that the model runs


def load_config(settings: StageSettings) -> Any:
    """The checkpoint's configuration, with `args` applied to it."""
    _check_args(settings)
    with _loading(settings) as transformers:
        found, _ = transformers.PreTrainedConfig.get_config_dict(settings.hf_name, **_hub_args(settings))
        if not found:
            raise ModelError(f"{settings.model} has no config.json; name a folder that save_pretrained wrote")
        if found.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ModelError(
                f"{settings.model} is a {found.get('model_type')!r} model, and hf: runs those that transformers has; "
                "for another, write a model file with step()"
            )
        args = {**settings.args, "trust_remote_code": False, "attn_implementation": None}
        config = transformers.AutoConfig.from_pretrained(settings.hf_name, **args)
    if getattr(config, "quantization_config", None) or "quantization_config" in settings.args:
        raise ModelError(f"{settings.model} is quantized (quantization_config); use its unquantized checkpoint")
    for rotary in _rotaries(config):
        if (kind := rotary.get("rope_type", "default")) not in _ROTARY_TYPES:
            raise ModelError(f"{settings.model} has rope_type {kind!r}, and hf: runs {', '.join(_ROTARY_TYPES)}")
    return config


def text_config(config: Any) -> Any:
    """The decoder's part of a configuration that also has one for images or sound."""
    return config.get_text_config(decoder=True)


def load_generation_config(settings: StageSettings) -> Any:
    with _loading(settings) as transformers:
        return transformers.GenerationConfig.from_pretrained(settings.hf_name, **_hub_args(settings))


def load_tokenizer(settings: StageSettings) -> Any:
    with _loading(settings) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings.hf_name, trust_remote_code=False, **_hub_args(settings)
        )
    # Where the files are missing, transformers makes a tokenizer that turns every text into nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{settings.model} has no tokenizer; save one there with tokenizer.save_pretrained")
    return tokenizer


def load_model(settings: StageSettings, auto_class: str = "AutoModelForCausalLM", unused: str | None = None) -> Any:
    """The model as this class of transformers builds it, on the CPU. Weights under the prefix `unused` may lack."""
    fixed = {key: value for key, (value, _) in FIXED_ARGS.items()} | (
        {"dtype": settings.dtype} if settings.dtype else {}
    )
    # The stage applies `args.generation_config` itself, on top of the checkpoint's.
    args = {**settings.args, **fixed, "generation_config": None}
    # transformers takes sdpa where the model has it, although that leaves out a soft cap.
    is_capped = getattr(text_config(load_config(settings)), "attn_logit_softcapping", None)
    args["attn_implementation"] = "eager" if is_capped else None
    with _loading(settings) as transformers:
        model, report = getattr(transformers, auto_class).from_pretrained(settings.hf_name, **args)
    missing = [key for key in report["missing_keys"] if not (unused and key.startswith(unused))]
    if lacking := sorted([*missing, *(key for key, *_ in report["mismatched_keys"])]):
        raise ModelError(
            f"{settings.model} lacks {len(lacking)} of its weights, such as {lacking[0]}, which would be random; "
            f"use a checkpoint saved from a {type(model).__name__}"
        )
    # An adapter's layer shows the weights beneath it, and in 16 bits its effect could pass for rounding.
    for name, module in model.named_modules():
        if (package := type(module).__module__.partition(".")[0]) not in ("torch", "transformers"):
            raise ModelError(f"{settings.model} has a layer from {package} at {name}; merge adapters into the weights")
    return model.eval().requires_grad_(False)


def find_file(settings: StageSettings, name: str) -> str | None:
    """The local path of one of the checkpoint's files. None if it has no such file."""
    with _loading(settings) as transformers:
        return transformers.utils.cached_file(
            settings.hf_name, name, _raise_exceptions_for_missing_entries=False, **_hub_args(settings)
        )


def limits(settings: StageSettings, config: Any) -> Limits:
    """The stage's limits, within the longest context that the model runs exactly."""
    context, cause = min(_contexts(text_config(config)))
    if settings.max_input and settings.max_input > context:
        raise ModelError(
            f"max_input is {settings.max_input}, but {settings.model} runs at most {context} positions ({cause}); "
            "lower max_input"
        )
    max_input = min(settings.max_input or DEFAULT_MAX_INPUT, context - 1)
    return Limits(max_input, min(context, max_input + (settings.max_steps or HF_MAX_STEPS)), context)


def _check_args(settings: StageSettings) -> None:
    """Refuse the arguments of `from_pretrained` that the stage would otherwise ignore or override."""
    for key, value in settings.args.items():
        if key in _GENERATION_ARGS:
            raise ModelError(f"{key} has no effect in args; set {_GENERATION_ARGS[key]} under the stage's generate")
        if key in FIXED_ARGS and value != FIXED_ARGS[key][0]:
            raise ModelError(f"args cannot set {key} to {value!r}, as {FIXED_ARGS[key][1]}")
        if key in ("dtype", "torch_dtype") and settings.dtype not in (None, str(value).removeprefix("torch.")):
            raise ModelError(f"args sets {key} to {value}, and the stage's dtype is {settings.dtype}; keep one")


def _contexts(config: Any) -> Iterator[tuple[int, str]]:
    """Lengths up to which the model is causal attention, whole or in a sliding window, with fixed rotary angles."""
    yield _LONGEST_CONTEXT, "the most that a stage counts"
    for name in ("max_position_embeddings", "max_target_positions", "attention_chunk_size"):
        if (getattr(config, name, None) or 0) > 0:
            yield getattr(config, name), name
    for rotary in _rotaries(config):
        if rotary.get("rope_type") == "longrope":
            yield rotary["original_max_position_embeddings"], "longrope's original_max_position_embeddings"


def _rotaries(config: Any) -> list[dict[str, Any]]:
    """The settings of rotary embeddings: one, or one for each type of layer."""
    given = getattr(text_config(config), "rope_parameters", None) or {}
    return [each for each in given.values() if isinstance(each, dict)] or [given]


def _hub_args(settings: StageSettings) -> dict[str, Any]:
    return {key: value for key, value in settings.args.items() if key in _HUB_ARGS}


@contextmanager
def _loading(settings: StageSettings) -> Iterator[ModuleType]:
    """Yield transformers, and turn its errors into refusals that name the checkpoint."""
    try:
        import transformers

        from stepline.workers.hf.downloads import reporting_downloads
    except ImportError as error:
        raise ModelError("hf: models need transformers; install it with `pip install transformers`") from error
    transformers.logging.disable_progress_bar()
    logging.getLogger("transformers.modeling_utils").addFilter(_concerns_the_user)
    try:
        with reporting_downloads(str(settings.hf_name)):
            yield transformers
    except ModelError:
        raise
    except OSError as error:  # A file or a repository is missing, to which a traceback adds nothing.
        name, folder = str(settings.hf_name), Path(str(settings.hf_name)).resolve()
        if not folder.is_dir() and name.startswith((".", "/", "~")):
            raise ModelError(f"cannot load {settings.model}, as there is no folder {folder}") from None
        where = "" if folder.is_dir() else f" (there is no folder {folder}, so it was taken as a name on the Hub)"
        raise ModelError(f"cannot load {settings.model}{where}: {error}") from None
    except Exception as error:
        for key in settings.args:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise ModelError(
                    f"args has {key}, which is neither an argument of from_pretrained nor an entry of the config of "
                    f"{settings.model}; remove it"
                ) from None
        raise ModelError(f"cannot load {settings.model}: {error}") from error


def _concerns_the_user(record: logging.LogRecord) -> bool:
    """transformers tells a checkpoint's author to correct its config, although it loads the weights as they are."""
    return "so we will NOT tie them" not in record.getMessage()
