"""Finds the files that a job's `input` names: files, folders, globs and pipes."""

# A folder may hold a million recordings, and making a `Path` of each would be most of the cost.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH116, PTH118, PTH119, PTH207

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from stepline.config import Config
from stepline.config.schema import STANDARD_STREAM
from stepline.errors import SetupError
from stepline.workers.audio import SUFFIXES as AUDIO

TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
BINARY = (".parquet", ".npz", ".safetensors")
_ENDINGS = f"{' '.join(TEXT)} (each also with .gz), {' '.join(BINARY)} or {' '.join(AUDIO)}"
# A folder gives only the first of these kinds that it has. The others describe its data, as a README.txt does.
_KINDS = (AUDIO, (*TEXT[:-1], *BINARY), (".txt",))
_GLOB = re.compile(r"[*?[]")


class InputPath(NamedTuple):
    """One file of the input."""

    path: str
    name: str
    """The path from its folder, or from its glob's fixed part. A file that is named outright has its bare name."""
    ending: str
    """That of its format, without `.gz`."""
    is_pipe: bool = False


def find_inputs(config: Config, notify: Callable[[str], None] = lambda note: None) -> list[InputPath]:
    """Every file of the input, once, in the order of the paths."""
    if not config.inputs:
        raise SetupError("there is no input file; name one with `input:` in the config, or with -i")
    is_written = _written_by_job(config)
    found: dict[str, InputPath] = {}
    for given in config.inputs:
        if given == STANDARD_STREAM or (os.path.exists(given) and not os.path.isdir(given)):
            files = [_named_outright(given)]
        else:
            folder, paths = _search(given)
            files = _data_among(given, folder, paths, is_written, notify)
        found |= {os.path.normpath(file.path): file for file in files}
    return [found[path] for path in sorted(found)]


def is_on_disk(config: Config) -> bool:
    """Whether the config has an input that exists, and that can be read without using it up."""
    try:
        return not any(file.is_pipe for file in find_inputs(config))
    except SetupError:
        return False


def is_pipe(path: Path) -> bool:
    """Whether the path is `-`, a named pipe or the like. Such a file can be read or written only once."""
    try:
        return path == STANDARD_STREAM or stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)
    except OSError:
        return False


def ending_of(path: str) -> str:
    """The ending of a file's input format, or nothing if it has none."""
    name = os.path.basename(path).lower()
    ending = "." + name.removesuffix(".gz").rpartition(".")[2] if "." in name else ""
    return ending if ending in TEXT or (ending in (*BINARY, *AUDIO) and not name.endswith(".gz")) else ""


def _named_outright(path: Path) -> InputPath:
    ending = ending_of(str(path))
    if not is_pipe(path):
        if not ending:
            raise SetupError(f"cannot tell the format of {path} from its name; it must end in {_ENDINGS}")
        return InputPath(str(path), path.name, ending)
    if ending not in ("", ".jsonl", ".ndjson", ".txt"):
        raise SetupError(f"{path} is a pipe, which must carry .jsonl or .txt; save {ending} data as a file first")
    return InputPath(str(path), path.name, ending or ".jsonl", is_pipe=True)


def _search(given: Path) -> tuple[str, Iterator[str]]:
    """The fixed part of a folder or glob, and the files in it. A part that exists as it is spelled is no pattern."""
    if os.path.isdir(given):
        return str(given), _walk(str(given), ())
    folder = next((each for each in given.parents if os.path.isdir(each)), given)
    if not _GLOB.search(pattern := str(given.relative_to(folder))):
        raise SetupError(f"the input {given} does not exist")
    matches = glob.iglob(pattern, root_dir=folder, recursive=True)
    paths = (os.path.join(folder, match) for match in matches if ".job/" not in f"{match}/")
    return str(folder), (file for path in paths for file in (_walk(path, ()) if os.path.isdir(path) else [path]))


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """The files at any depth, but for hidden ones and those of job folders. `above` stops a loop of links."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = [each for each in os.scandir(folder) if not (each.name.startswith(".") or each.name.endswith(".job"))]
    except OSError as error:
        raise SetupError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in entries:
        if os.path.isdir(entry):
            yield from _walk(entry.path, (*above, real))
        else:
            yield entry.path


def _data_among(
    given: Path, folder: str, paths: Iterable[str], is_written: Callable[[str], object], notify: Callable[[str], None]
) -> list[InputPath]:
    start = len(os.path.join(folder, ""))
    # A broken link stays, so that it is reported. Opening a pipe would wait for a writer.
    files = [InputPath(path, path[start:], ending_of(path)) for path in dict.fromkeys(paths)]
    files = [file for file in files if os.path.isfile(file.path) or not os.path.exists(file.path)]
    if files and all(is_written(file.path) for file in files):
        raise SetupError(
            f"every file of the input {given} has a name that this job writes; choose another output or save"
        )
    files = [file for file in files if not is_written(file.path)]
    endings = {file.ending for file in files}
    kind = next((each for each in _KINDS if endings.intersection(each)), None)
    if kind is None:
        if not files and not os.path.isdir(given):
            raise SetupError(f"the input {given} does not exist, and as a glob it matches no file")
        raise SetupError(f"the input {given} has no file that ends in {_ENDINGS}")
    if others := [file.name for file in files if file.ending not in kind and file.name != "_SUCCESS"]:
        more = f" and {len(others) - 1:,} more files" if len(others) > 1 else ""
        notify(
            f"Of {given}, {min(others)}{more} will not be read: the job takes {' '.join(sorted(endings & {*kind}))}."
        )
    return [file for file in files if file.ending in kind]


def _written_by_job(config: Config) -> Callable[[str], object]:
    """A test for the job's own output, its shards and its saved values, which may lie among its inputs."""
    patterns = []
    if output := config.output:
        stem, dot, ending = output.name.partition(".")
        shard = r"(\.\d+-of-\d+)?"
        name = re.escape(stem) + "".join(shard + re.escape(dot + part) for part in ending.split("."))
        patterns.append(re.escape(os.path.join(os.path.realpath(output.parent), "")) + name)
    for template in (os.path.expanduser(stage.save) for stage in config.stages if stage.save):
        start, _, end = template.partition("{id}")
        folder, name = os.path.split(os.path.join(config.folder, start))
        patterns.append(re.escape(os.path.join(os.path.realpath(folder), name)) + "[^/]+" + re.escape(end))
    written = re.compile("|".join(patterns) or "(?!)")
    real_folders: dict[str, str] = {}

    def is_written(path: str) -> object:
        folder, name = os.path.split(path)
        if folder not in real_folders:
            real_folders[folder] = os.path.realpath(folder)
        return written.fullmatch(os.path.join(real_folders[folder], name))

    return is_written
