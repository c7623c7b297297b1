"""`stepline init`: a working example to start from."""

import os
import shlex
from importlib.resources import files
from pathlib import Path

from stepline.console import Console
from stepline.errors import SetupError

_FILES = ("models.py", "queries.jsonl", "job.yaml")


def write_example(folder: Path, console: Console) -> None:
    if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
        raise SetupError(f"{folder} already has {', '.join(taken)}, so nothing was written; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            with (folder / name).open("xb") as file:
                file.write((files("stepline.tools") / "example" / name).read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write the example to {folder}: {error.strerror}; name another folder") from None
    config = shlex.quote(str(folder / "job.yaml"))
    console.say(f"Wrote {', '.join(_FILES)} to {folder}. Next:")
    console.say(f"  stepline run {config}     # decodes Morse code into results.jsonl")
    console.say(f"  stepline verify {config}  # compares the pipeline with a plain loop")
