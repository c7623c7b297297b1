"""Times whole `stepline run` commands, to show what `compile: auto` costs with a cold cache and with a warm one.

The models are a pair of scripts/bench/architectures.py. With feedback, little runs layer by layer, so a cold job pays
for tracing and for the compiler's processes, and gains least. Triton's cache and the timings are warm in every run.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import architectures
import click
import torch
from timing import DEVICE, check, hardware, timed

from stepline.workers.disk_cache import FOLDER_VARIABLE, cache_folder

DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"


def run_job(folder: Path, pair: dict[str, object], queries: int, mode: str) -> tuple[float, list[torch.Tensor]]:
    """The command's seconds from start to end, and each query's last output."""
    settings = {"model": f"{architectures.__file__}:link", "dtype": DTYPE, "slots": 64, "compile": mode}
    stages = [{**settings, "args": {"index": index, **pair}} for index in range(2)]
    stages[1]["keep"] = "last"
    with tempfile.TemporaryDirectory() as name:
        job = Path(name)
        inputs = architectures.token_queries(queries)
        (job / "in.jsonl").write_text("".join(json.dumps({"input": each.tolist()}) + "\n" for each in inputs))
        (job / "job.yaml").write_text(json.dumps({"input": "in.jsonl", "output": "out.jsonl", "stages": stages}))
        command = [sys.executable, "-m", "stepline", "run", job / "job.yaml"]
        environment = os.environ | {FOLDER_VARIABLE: str(folder)}
        seconds, result = timed(lambda: subprocess.run(command, env=environment, capture_output=True, text=True))
        if result.returncode:
            raise click.ClickException(result.stderr)
        lines = (job / "out.jsonl").read_text().splitlines()
    return seconds, [torch.tensor(json.loads(line)["output"]) for line in lines]


@click.command(help=__doc__)
@click.option("--kind", default="mamba", type=click.Choice(list(architectures.KINDS)), show_default=True)
@click.option("--feedback/--no-feedback", default=True, show_default=True)
@click.option("--buffers", is_flag=True, help="A transformer keeps its own buffers, in place of kv.")
@click.option("--queries", default=(8, 1024), multiple=True, show_default=True, help="A job's size; may be repeated.")
@click.option("--shrink", default=1, help="Makes the models so many times smaller, for a CPU.")
def main(queries: tuple[int, ...], **pair: object) -> None:
    print(f"{hardware()}; seconds\n\n| Queries | `compile: off` | Cold | Warm | Cold / off |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        warm, cold = cache_folder(), Path(name, "cache")
        run_job(warm, pair, 8, "on")
        run_job(warm, pair, 8, "off")
        for count in queries:
            shutil.rmtree(cold, ignore_errors=True)
            shutil.copytree(warm, cold, symlinks=True, ignore=shutil.ignore_patterns("kernels"))
            runs = [run_job(each, pair, count, mode) for each, mode in ((warm, "off"), (cold, "auto"), (warm, "auto"))]
            for _, outputs in runs[1:]:
                check("compile: auto", outputs, runs[0][1], DTYPE)
            figures = " | ".join(f"{seconds:.1f}" for seconds, _ in runs)
            print(f"| {count} | {figures} | {runs[1][0] / runs[0][0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
