"""The files on which a job's results depend, found without importing or running any of them."""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepline.config import Config

# What counts in a folder: weights, and a language model's configuration and tokenizer.
_MODEL_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json", ".txt", ".model", ".jinja"}


def model_files(config: Config) -> dict[str, Path]:
    """By what messages call them, which stays the same when the whole folder moves."""
    files = {}
    for stage in config.stages:
        # An argument may be `.` or `..`, which hold much that is no part of a model.
        named = [text for text in _texts(stage.args) if text.strip("./")]
        weights = stage.weights or ""
        named += filter(None, (stage.hf_name, weights, weights.rpartition(":")[0]))
        paths = [config.folder / os.path.expanduser(text) for text in named]  # noqa: PTH111  (Path's raises on `~text`)
        if stage.hf_name:
            paths += _hub_revision(stage.hf_name)
        elif isinstance(stage.model, str):
            paths += _code(stage.model.rpartition(":")[0], config.folder)
        for path in paths:
            for file in _files_at(path):
                files[str(file.relative_to(config.folder) if file.is_relative_to(config.folder) else file)] = file
    return files


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)


def _files_at(path: Path) -> list[Path]:
    """Any text in `args` comes here, so one that cannot be a path, or cannot be read, gives nothing."""
    try:
        found = [each for each in sorted(path.iterdir()) if each.suffix in _MODEL_SUFFIXES] if path.is_dir() else [path]
        return [each for each in found if each.is_file() and os.access(each, os.R_OK)]
    except (OSError, ValueError):
        return []


def _hub_revision(name: str) -> list[Path]:
    """The file in which the hub's cache notes the commit that a name stands for."""
    if not find_spec("huggingface_hub"):
        return []
    from huggingface_hub.constants import HF_HUB_CACHE

    return [Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "refs", "main")]


def _code(source: str, folder: Path) -> list[Path]:
    """A model's file or module, and those that it imports from its own folder or the config's."""
    if source.endswith(".py"):
        waiting = [folder / source]
        roots = [str(waiting[0].parent), str(folder)]
    else:
        roots = [str(folder)]
        waiting = _modules(source, roots)
        if not waiting:  # An installed package: its own imports are a library's business.
            return _modules(source, sys.path)[-1:]
    found: list[Path] = []
    while waiting:
        if (file := waiting.pop()) not in found:
            found.append(file)
            for name, level in _imports(file):
                waiting += _modules(
                    name, [str(parent) for parent in file.parents[level - 1 : level]] if level else roots
                )
    return found


def _imports(file: Path) -> Iterator[tuple[str, int]]:
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # The worker that loads it reports that.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((".".join(filter(None, (node.module, alias.name))), node.level) for alias in node.names)


def _modules(name: str, roots: list[str]) -> list[Path]:
    """The files that `import a.b.c` would run, as far as they are under `roots`."""
    files = []
    for part in name.split("."):
        spec = PathFinder.find_spec(part, roots) if part else None
        if spec is None:
            break
        if spec.origin:
            files.append(Path(spec.origin))
        # A namespace package's own list of folders would look for its parent among the imported modules.
        roots = [str(Path(root, part)) for root in roots] if spec.submodule_search_locations is not None else []
    return files
