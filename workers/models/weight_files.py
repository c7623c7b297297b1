"""Reads the tensors of a weights file, of its shards or of a folder, without running any code that they name."""

import json
import pickle
import re
import warnings
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch

from stepline.workers.errors import ModelError
from stepline.workers.torch_internals import tensor_builder

SAVE_AGAIN = "in the program that wrote it, save the weights alone, with torch.save(model.state_dict(), FILE)"

# Where a folder has several kinds of file, the first pattern that matches wins.
_FOLDER_PATTERNS = (r".*\.safetensors", r"pytorch_model.*\.bin", r".*\.(pt|pth|ckpt|bin)")
# What a pickle names to rebuild a NumPy number, such as one in a module's extra state.
_NUMPY_NUMBERS: list[Any] = [np.int8().__reduce__()[0], np.dtype, *{type(np.dtype(code)) for code in "?bhilBHILefd"}]
_SHARD = re.compile(r"(.*-)\d{5}(-of-\d{5,}\.\w+)")


def read_weights(path: Path) -> Any:
    """What was saved at `path`. An object that only the file's own code could rebuild comes back as an `Unread`."""
    files = _shards(_choose_in(path) if path.is_dir() else path)
    if len(files) == 1:
        return _read(files[0])
    whole: dict[str, Any] = {}
    for file in files:
        shard = _read(file)
        if repeated := whole.keys() & shard.keys():
            raise ModelError(f"{file} and another shard both hold {min(repeated)}; join them into one state dict")
        whole |= shard
    return whole


def _choose_in(folder: Path) -> Path:
    if (folder / ".metadata").exists():
        raise ModelError(
            f"{folder} is a distributed checkpoint; make one file of it, with "
            f"`python -m torch.distributed.checkpoint.format_utils dcp_to_torch {folder} weights.pt`"
        )
    for pattern in _FOLDER_PATTERNS:
        indexes, files = (
            [file for file in sorted(folder.iterdir()) if re.fullmatch(pattern + suffix, file.name)]
            for suffix in (r"\.index\.json", "")
        )
        in_an_index = {shard for index in indexes for shard in _shards(index)}
        choices = indexes + sorted({_shards(file)[0] for file in files if file not in in_an_index})
        if len(choices) > 1:
            names = ", ".join(file.name for file in choices[:5])
            raise ModelError(f"{folder} holds several sets of weights ({names}); name one, as in weights: {choices[0]}")
        if choices:
            return choices[0]
    raise ModelError(f"the folder {folder} holds no .safetensors, .pt, .pth, .ckpt or .bin file; name the weights file")


def _shards(file: Path) -> list[Path]:
    """The files that an index lists, or all those numbered like `model-00001-of-00003.safetensors`, or just `file`."""
    if file.suffix == ".json":
        index = json.loads(file.read_bytes())
        if "weight_map" not in index:
            raise ModelError(f"{file} has no weight_map, so it is no index of shards; name the weights file")
        return [file.parent / name for name in sorted(set(index["weight_map"].values()))]
    if match := _SHARD.fullmatch(file.name):
        pattern = re.escape(match[1]) + r"\d+" + re.escape(match[2])
        return sorted(other for other in file.parent.iterdir() if re.fullmatch(pattern, other.name))
    return [file]


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise ModelError(f"{path} is only a pointer of Git LFS; fetch the weights with `git lfs pull`")
        if start[8:9] == b"{":  # The header's length, and then its JSON.
            return safetensors.torch.load_file(path)
        try:
            return _unpickle(file)
        except MemoryError:
            raise
        except Exception as error:
            # The rest of torch's message advises a way of loading that would run the file's code.
            cause = re.split(r"\. |\n", str(error))[0] or type(error).__name__
            if "TorchScript" in cause:
                raise ModelError(
                    f"{path} is a TorchScript program; return torch.jit.load of it from a function, and name that "
                    "function as the model"
                ) from None
            raise ModelError(f"{path} is damaged, or torch.save did not write it ({cause}); {SAVE_AGAIN}") from None


def _unpickle(file: BinaryIO) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They are about the first attempt, or the classes left unread.
        try:
            file.seek(0)
            with torch.serialization.safe_globals(_NUMPY_NUMBERS):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            # The file holds more than tensors. TorchScript, which torch.load would now run, has raised another error.
            file.seek(0)
            module = SimpleNamespace(__name__=__name__, Unpickler=_TensorUnpickler, load=_TensorUnpickler.read)
            return torch.load(file, map_location="cpu", pickle_module=module, weights_only=False)


class Unread(dict[Any, Any]):
    """Stands for any class, function or object that a checkpoint names, such as its training settings.

    It keeps only the items of a mapping, since a state dict may be among them.
    """

    origin = ""
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *args: Any) -> "Unread":
        return type(self)()

    def _drop(self, value: Any) -> None:
        pass

    __setstate__ = append = extend = add = _drop


def _unread_class(origin: str) -> type:
    # torch compares the source of classes in old files, and leaves alone one whose source it cannot find.
    return type("<unread>", (Unread,), {"origin": origin})


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers. It imports nothing and calls nothing else, whatever the file asks for."""

    @classmethod
    def read(cls, file: BinaryIO, **options: Any) -> Any:
        return cls(file, **options).load()

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # Functions are wrapped, since a pickle can set attributes on whatever it is given.
        if builder := tensor_builder(module, name):
            return partial(builder)
        if module in ("builtins", "__builtin__") and name == "getattr":  # This is how a pickle names a nested class.
            return partial(lambda owner, member: _unread_class(str(member)))
        if (module, name) == ("torch.storage", "UntypedStorage"):  # torch.load asks a storage's class only for this.
            return SimpleNamespace(dtype=torch.uint8)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return _unread_class(f"{module}.{name}")
