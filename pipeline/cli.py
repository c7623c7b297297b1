"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepline.errors import PipelineError, SetupError
from stepline.signals import Signals

if TYPE_CHECKING:
    from stepline.config import Config
    from stepline.console import Console

EXIT_FAILED = 1
EXIT_BAD_SETUP = 2
EXIT_SOME_QUERIES_FAILED = 3

Command = Callable[..., int | None]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="stepline")
def main() -> None:
    """Run a chain of step-by-step PyTorch models as a pipeline."""


def command(function: Command) -> click.Command:
    """Add a command. It is given `console` and `signals`, and what it returns or raises becomes the exit status."""

    @functools.wraps(function)
    def guarded(**options: Any) -> None:
        signals = Signals()
        try:
            with signals:
                from stepline.console import Console

                sys.exit(function(console=Console(), signals=signals, **options))
        except Exception as error:
            # A signal to the whole group also ends workers, so any error may be its echo.
            if signals.received:
                click.echo(f"Stopped by {signals.received.name}.", err=True)
                sys.exit(128 + signals.received)
            if not isinstance(error, SetupError | PipelineError | OSError):
                raise
            from stepline.console import Console

            Console().error(str(error))
            sys.exit(EXIT_BAD_SETUP if isinstance(error, SetupError) else EXIT_FAILED)

    return main.command()(guarded)


def with_config(function: Command) -> Command:
    """Take CONFIG and `--set`, and give the command the loaded `config`. It goes right under `@command`."""

    @click.argument("config_path", metavar="CONFIG")
    @click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting: stages.0.slots=64.")
    @functools.wraps(function)
    def loading(config_path: str, overrides: tuple[str, ...], **options: Any) -> int | None:
        from stepline.config import load_config

        return function(config=load_config(config_path, overrides), **options)

    return loading


@command
@with_config
@click.option("-i", "--input", "input_path", metavar="FILE", help="Read this file instead of the config's input.")
@click.option("-o", "--output", "output_path", metavar="FILE", help="Write this .jsonl or .parquet file instead.")
@click.option("--overwrite", is_flag=True, help="Start again, and replace the output.")
@click.option("--retry-failed", is_flag=True, help="Run the queries that failed again, and keep the other results.")
@click.option(
    "--shard", metavar="I/N", help="Run every Nth row from row I, into results.I-of-N.jsonl. I counts from 0."
)
def run(
    config: "Config",
    console: "Console",
    signals: Signals,
    input_path: str | None,
    output_path: str | None,
    overwrite: bool,
    retry_failed: bool,
    shard: str | None,
) -> int:
    """Run every query of the input file, and write the results.

    After a stop or a crash, the same command resumes. Exit status: 0 every query succeeded, 1 the job failed, 2 bad
    command, config, model or input file, 3 some queries failed, 128+N stopped by signal N.
    """
    from stepline.job import Job, Shard
    from stepline.runtime import Runtime

    paths = {"input": input_path, "output": output_path}
    config = config.model_copy(update={key: Path(path).absolute() for key, path in paths.items() if path is not None})
    job = Job(config, console, signals, None if shard is None else Shard.parse(shard))
    summary = job.run(lambda: Runtime(config, console.note), overwrite, retry_failed)
    console.summary(summary)
    return EXIT_SOME_QUERIES_FAILED if summary.failed else 0
