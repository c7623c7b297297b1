"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepline.errors import PipelineError, SetupError
from stepline.signals import Signals
from stepline.supervisor.fork_server import head_start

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
        starts_workers = "config_path" in options and not options.get("ray_address")
        try:
            with signals, head_start() if starts_workers else nullcontext():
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

            Console().note(f"Error: {error}", "red")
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


def once(*names: str, default: str | None = None, **settings: Any) -> Callable[[Command], Command]:
    """An option that is refused if it is repeated. click would keep the last value and drop the others."""

    def only_value(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.BadParameter(f"it takes one path, and was given {len(values)}: {', '.join(values)}. Keep one.")
        return values[0] if values else default

    return click.option(*names, multiple=True, callback=only_value, **settings)


def with_input(function: Command) -> Command:
    """Take `-i`. It goes right under `@with_config`."""

    @once("-i", "--input", "path", metavar="FILE", help="Read this file instead of the config's input.")
    @functools.wraps(function)
    def replacing(config: "Config", path: str | None, **options: Any) -> int | None:
        if path is not None:
            config = config.model_copy(update={"input": Path(path).absolute()})
        return function(config=config, **options)

    return replacing


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SetupError(
            f"this needs the extra `{extra}`; install it with `pip install {' '.join(missing)}`, "
            f"or with `pip install '.[{extra}]'` in stepline's source folder"
        )


@command
@with_config
@with_input
@once("-o", "--output", "output_path", metavar="FILE", help="Write this .jsonl or .parquet file instead.")
@click.option("--overwrite", is_flag=True, help="Start again, and replace the output.")
@click.option("--retry-failed", is_flag=True, help="Run the queries that failed again, and keep the other results.")
@click.option(
    "--shard", metavar="I/N", help="Run every Nth row from row I, into results.I-of-N.jsonl. I counts from 0."
)
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts one here.")
def run(
    config: "Config",
    console: "Console",
    signals: Signals,
    output_path: str | None,
    overwrite: bool,
    retry_failed: bool,
    shard: str | None,
    ray_address: str | None,
) -> int:
    """Run every query of the input file, and write the results.

    After a stop or a crash, the same command resumes. Exit status: 0 every query succeeded, 1 the job failed, 2 bad
    command, config, model or input file, 3 some queries failed, 128+N stopped by signal N.
    """
    from stepline.job import Job, Shard
    from stepline.runtime import Runtime

    if output_path is not None:
        config = config.model_copy(update={"output": Path(output_path).absolute()})
    job = Job(config, console, signals, None if shard is None else Shard.parse(shard))
    if ray_address is None:
        summary = job.run(lambda files: Runtime(config, console.note, job_files=files), overwrite, retry_failed)
    else:
        require_extra("ray", "ray")
        from stepline.cluster import ray_backend

        summary = job.run(lambda files: ray_backend(config, console.note, files, ray_address), overwrite, retry_failed)
    summary.show(console)
    return EXIT_SOME_QUERIES_FAILED if summary.failed else 0


@command
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def init(console: "Console", signals: Signals, folder: Path) -> None:
    """Write a working example to start from. It never overwrites a file."""
    from stepline.tools.init import write_example

    write_example(folder, console)


@command
@with_config
@with_input
def check(config: "Config", console: "Console", signals: Signals) -> None:
    """Load and check the models; print shapes, placement and memory."""
    from stepline.tools.session import check_config

    check_config(config, console, signals)


@command
@with_config
@with_input
@click.option("--queries", type=click.IntRange(1), default=16, show_default=True, help="The size of the sample.")
def verify(config: "Config", console: "Console", signals: Signals, queries: int) -> int:
    """Compare the pipeline with a plain loop, on the first queries.

    Prints the largest difference, or the first divergent step. Exit status: 0 they match, 1 they do not.
    """
    from stepline.tools.verify.command import verify_config

    return 0 if verify_config(config, queries, console, signals) else EXIT_FAILED


@command
@with_config
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs STEPLINE_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--max-streams", type=click.IntRange(1), default=64, show_default=True, help="WebSockets that may be open at once."
)
def serve(config: "Config", console: "Console", signals: Signals, host: str, port: int, max_streams: int) -> None:
    """Answer queries over HTTP: /run, /stream, /health and /metrics.

    If STEPLINE_TOKEN is set, requests must bear it. A signal stops the server once its open requests are answered.
    """
    require_extra("serve", "aiohttp", "prometheus_client")
    from stepline.serve import Server

    Server(config, console.note, host, port, max_streams).run(signals)


@command
@with_config
@with_input
@click.option("--queries", type=click.IntRange(1), help="The size of the sample.  [default: 4 x what runs at once]")
@once(
    "-o", "--output", "folder", default="stepline-profile", metavar="DIR", help="Write the trace and the picture here."
)
def profile(config: "Config", console: "Console", signals: Signals, queries: int | None, folder: str) -> None:
    """Time each stage and the pipeline, and name the bottleneck."""
    from stepline.tools.profile.command import profile_config

    profile_config(config, queries, Path(folder), console, signals)
