"""Times the way from a new process to its first result, beside a bare process that only loads the models.

The job is the reference workload, from weights files. One untimed run fills Triton's cache and stepline's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import safetensors.torch
import torch
import workloads
from timing import hardware

SCRIPTS = Path(__file__).resolve().parent
ARGS = [{"tokens": workloads.TOKENS}, {"outputs": workloads.FEATURES}]

LOAD = f"""
import json, time, safetensors.torch, torch, workloads
models = [workloads.Stack(**args) for args in {ARGS}]
for i, model in enumerate(models):
    safetensors.torch.load_model(model, f"{{i}}.safetensors")
"""
BARE = f"""{LOAD}
for model in models:
    model.to("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16).head.bias.sum().item()
print(flush=True)
"""
FIRST_RESULT = """
with pipeline as pipe:
    pipe.submit(list(range(100))).result()
    print(flush=True)
"""
LIVE_MODELS = f"""{LOAD}
from stepline import Pipeline, Stage
pipeline = Pipeline([Stage(m, dtype="bfloat16", takes=None if i else "int64") for i, m in enumerate(models)])
{FIRST_RESULT}"""
FROM_CONFIG = f"""
from stepline import Pipeline
pipeline = Pipeline.from_config("job.yaml")
{FIRST_RESULT}"""


def write_job(folder: Path, queries: int) -> None:
    stages = []
    for i, args in enumerate(ARGS):
        safetensors.torch.save_model(workloads.Stack(**args), str(folder / f"{i}.safetensors"))
        model = f"{SCRIPTS / 'workloads.py'}:Stack"
        stages.append({"model": model, "args": args, "weights": f"{i}.safetensors", "dtype": "bfloat16"})
    stages[0]["takes"], stages[1]["keep"] = "int64", "last"
    # The first query is the short one that the other runs get.
    inputs = [list(range(100)), *(query.tolist() for query in workloads.token_queries(queries - 1))]
    (folder / "in.jsonl").write_text("".join(json.dumps({"input": each}) + "\n" for each in inputs))
    (folder / "job.yaml").write_text(json.dumps({"input": "in.jsonl", "output": "out.jsonl", "stages": stages}))


def python(folder: Path, code: str) -> float:
    """Seconds until `code` prints a line."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(SCRIPTS), *sys.path])}
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code], cwd=folder, env=environment, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        seconds = time.perf_counter() - start
    if child.returncode:
        raise click.ClickException("a run failed, as shown above")
    return seconds


def command_line(folder: Path) -> float:
    """Seconds until the first result is in the job's journal."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        command = [sys.executable, "-m", "stepline", "run", folder / "job.yaml", "-o", Path(name, "out.jsonl")]
        journal, start = Path(name, "out.jsonl.job", "journal"), time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
            while not (journal.exists() and journal.stat().st_size):
                if job.poll() is not None:
                    raise click.ClickException(f"the job ended with no result in its journal: {job.stderr.read()}")
                time.sleep(0.005)
            seconds = time.perf_counter() - start
            job.terminate()
            job.communicate()
    return seconds


@click.command(help=__doc__)
@click.option("--runs", default=3, show_default=True)
@click.option("--queries", default=4096, show_default=True, help="In the command line's job.")
def main(runs: int, queries: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, queries)
        ways: dict[str, Callable[[], float]] = {
            "a bare process": lambda: python(folder, BARE),
            "`stepline run`": lambda: command_line(folder),
            "`Pipeline.from_config`": lambda: python(folder, FROM_CONFIG),
            "`Pipeline` of live models": lambda: python(folder, LIVE_MODELS),
        }
        print(f"The untimed run took {command_line(folder):.1f} s.\n")
        print("| To the first result | Seconds | More than bare |\n|---|---|---|")
        bare = None
        for way, run in ways.items():
            seconds = statistics.median(run() for _ in range(runs))
            bare = bare or seconds
            print(f"| {way} | {seconds:.1f} | {seconds - bare:.1f} |", flush=True)
    print(f"\n{hardware()}, {torch.get_num_threads()} cores")


if __name__ == "__main__":
    main()
