"""`stepline init`: a working job to start from. Each template is a folder in `templates/`."""

import os
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stepline.errors import SetupError

if TYPE_CHECKING:
    from stepline.console import Console

FOLDER = Path(__file__).with_name("templates")


class Template(NamedTuple):
    does: str
    libraries: tuple[str, ...] = ()
    download: str | None = None


TEMPLATES = {
    "morse": Template("decodes Morse code with two models of your own"),
    "recordings": Template("transcribes recordings and translates them", ("transformers", "av", "soxr"), "1.2 GB"),
    "judge": Template("answers questions with a language model, and judges the answers", ("transformers",), "1.3 GB"),
    "transformer": Template("writes dates in words with a transformer of your own"),
}


def write_template(name: str, folder: Path, console: "Console") -> None:
    template, source = TEMPLATES[name], FOLDER / name
    # pip compiles every .py file that it installs.
    files = sorted(str(file.relative_to(source)) for file in source.rglob("*.*") if file.parent.name != "__pycache__")
    if taken := [file for file in files if os.path.lexists(folder / file)]:
        raise SetupError(f"{folder} already has {', '.join(taken)}, so nothing was written; name another folder")
    try:
        for parent in {(folder / file).parent for file in files}:
            parent.mkdir(parents=True, exist_ok=True)
        for file in files:
            with (folder / file).open("xb") as copy:
                copy.write((source / file).read_bytes())
    except OSError as error:
        raise SetupError(f"cannot write the job to {folder}: {error.strerror}; name another folder") from None

    config = shlex.quote(str(folder / "job.yaml"))
    downloads = f" Its first run downloads {template.download} from Hugging Face." if template.download else ""
    console.say(f"Wrote {', '.join(files)} to {folder}.\nThe job {template.does}.{downloads} Next:")
    if missing := [library for library in template.libraries if not find_spec(library)]:
        console.say(f"  pip install {' '.join(missing)}")
    console.say(f"  stepline run {config}     # writes results.jsonl beside it")
    console.say(f"  stepline verify {config}  # compares the pipeline with a plain loop")
