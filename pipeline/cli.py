"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import functools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stepline.errors import PipelineError, SetupError
from stepline.signals import Signals
from stepline.supervisor.fork_server import drop_head_start, head_start
from stepline.tools.init import TEMPLATES, write_template

if TYPE_CHECKING:
    from stepline.config import Config
    from stepline.console import Console
    from stepline.job import Backend
    from stepline.runtime.model_files import ModelFiles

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
            if isinstance(error, BrokenPipeError):  # As after `| head`, where other programs end in silence too.
                sys.exit(128 + signal.SIGPIPE)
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

    @click.option(
        "-i", "--input", "paths", multiple=True, metavar="PATH", help="Read these files, folders or globs; - is stdin."
    )
    @click.argument("more_paths", nargs=-1, metavar="")  # A shell turns `-i *.wav` into several words.
    @functools.wraps(function)
    def replacing(config: "Config", paths: tuple[str, ...], more_paths: tuple[str, ...], **options: Any) -> int | None:
        if more_paths and not paths:
            raise SetupError(f"got {more_paths[0]} after the config; put -i before an input")
        return function(config=config.with_files(paths + more_paths, None, Path.cwd()), **options)

    return replacing


def reserve_stdout() -> int:
    """Return a descriptor of stdout, and send all else that this process and its workers print there to stderr."""
    reserved = os.dup(1)
    os.dup2(2, 1)
    drop_head_start()  # That process has the real stdout.
    return reserved


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SetupError(
            f"this needs the extra `{extra}`; install it with `pip install {' '.join(missing)}`, "
            f"or with `pip install '.[{extra}]'` in stepline's source folder"
        )


@command
@with_config
@with_input
@once("-o", "--output", "output_path", metavar="FILE", help="A .jsonl, .jsonl.gz, .csv or .parquet file; - is stdout.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Run only the first N queries.")
@click.option("--overwrite", is_flag=True, help="Start again, and replace the output.")
@click.option("--retry-failed", is_flag=True, help="Run the queries that failed again, and keep the other results.")
@click.option("--prune", is_flag=True, help="Drop the results of records that have changed or gone, and keep the rest.")
@click.option(
    "--shard", metavar="I/N", help="Run every Nth row from row I, into results.I-of-N.jsonl. I counts from 0."
)
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts one here.")
def run(
    config: "Config",
    console: "Console",
    signals: Signals,
    output_path: str | None,
    limit: int | None,
    overwrite: bool,
    retry_failed: bool,
    prune: bool,
    shard: str | None,
    ray_address: str | None,
) -> int:
    """Run every query of the input, and write the results.

    After a stop or a crash, the same command resumes. Exit status: 0 every query succeeded, 1 the job failed, 2 bad
    command, config, model or input file, 3 some queries failed, 128+N stopped by signal N.
    """
    from stepline.job import Job, PipedJob, Shard, uses_a_pipe
    from stepline.job.piped import STDOUT
    from stepline.runtime import Runtime

    def make_backend(files: "ModelFiles") -> "Backend":
        if ray_address is None:
            return Runtime(config, console.note, job_files=files)
        from stepline.cluster import ray_backend

        return ray_backend(config, console.note, files, ray_address)

    if ray_address is not None:
        require_extra("ray", "ray")
    config, rows = config.with_files((), output_path, Path.cwd()), None if shard is None else Shard.parse(shard)
    if resumes := not uses_a_pipe(config):
        summary = Job(config, console, signals, rows, limit).run(make_backend, overwrite, retry_failed, prune)
    elif retry_failed or prune:
        raise SetupError("a job that reads or writes a pipe keeps no results; remove --retry-failed and --prune")
    else:
        stdout = reserve_stdout() if config.output in STDOUT else 1
        summary = PipedJob(config, console, signals, rows, limit).run(make_backend, overwrite, stdout)
    summary.show(console, resumes)
    return EXIT_SOME_QUERIES_FAILED if summary.failed else 0


@command
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--template",
    type=click.Choice(list(TEMPLATES)),
    default="morse",
    show_default=True,
    help=" ".join(f"`{name}` {template.does}." for name, template in TEMPLATES.items()),
)
def init(console: "Console", signals: Signals, folder: Path, template: str) -> None:
    """Write a working job to start from. It never overwrites a file."""
    write_template(template, folder, console)


@command
@with_config
@with_input
def check(config: "Config", console: "Console", signals: Signals) -> None:
    """Load and check the models; print shapes, placement and memory.

    It starts the workers as `run` would, and runs no query. The first queries, or `takes`, give the input's type.
    `memory` is what a stage's processes hold after start-up: resident memory on a CPU, and what torch has reserved on
    a GPU. Stages that share a process each show the whole of it. In the graph, a name in brackets is a part of the
    result.
    """
    from stepline.tools.session import check_config

    check_config(config, console, signals)


@command
@with_config
@with_input
@click.option("--queries", type=click.IntRange(1), default=16, show_default=True, help="The size of the sample.")
def verify(config: "Config", console: "Console", signals: Signals, queries: int) -> int:
    """Compare the pipeline with a plain loop, on the first queries.

    Prints the largest difference, or the first divergent step. The tolerance is the coarsest stage's: 2.2e-10 in
    float64, 2.4e-4 in float32, 1.6e-2 in float16 or with tf32, and 6.2e-2 in bfloat16. A query that fails both ways
    is no mismatch. Exit status: 0 they match, 1 they do not or every query fails, 2 bad config, model or input file.
    """
    from stepline.tools.verify.command import verify_config

    return 0 if verify_config(config, queries, console, signals) else EXIT_FAILED


@command
@with_config
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs STEPLINE_TOKEN.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--max-streams", type=click.IntRange(1), default=256, show_default=True, help="WebSockets that may be open at once."
)
@click.option("--http-processes", "processes", type=click.IntRange(1, 64), help="[default: half the cores, up to 8]")
def serve(
    config: "Config",
    console: "Console",
    signals: Signals,
    host: str,
    port: int,
    max_streams: int,
    processes: int | None,
) -> None:
    """Answer queries over HTTP: /run, /stream, OpenAI's endpoints under /v1, /health and /metrics.

    If STEPLINE_TOKEN is set, requests must bear it. A signal stops the server once its open requests are answered.
    """
    require_extra("serve", "aiohttp", "prometheus_client")
    from stepline.serve import Server

    Server(config, console.note, max_streams, processes).run(host, port, signals)


@command
@with_config
@with_input
@click.option("--queries", type=click.IntRange(1), help="The size of the sample.  [default: 4 x what runs at once]")
@once(
    "-o", "--output", "folder", default="stepline-profile", metavar="DIR", help="Write the trace and the picture here."
)
def profile(config: "Config", console: "Console", signals: Signals, queries: int | None, folder: str) -> None:
    """Time each stage and the pipeline, and name the bottleneck.

    After a warm-up, it runs the start of the input as a pipeline, and with the stages taking turns. A short run is
    repeated up to three times, and the fastest counts. A file shorter than --queries is repeated.

    \b
    alone      a stage's batches while no other runs, without hand-offs, encode and decode
    busy       the device runs one of its batches, or without MPS waits for its turn
    starved    no query has enough input
    blocked    the next stage has no room
    overhead   there is work, and batches are being handed in or out
    occupancy  useful steps, over the steps that full batches would have taken
    N + M      the stages one after the other; max(N, M) is perfect overlap
    pipeline   from the first query in to the last result, without start-up or files
    """
    from stepline.tools.profile.command import profile_config

    profile_config(config, queries, Path(folder), console, signals)
