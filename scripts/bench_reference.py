"""Times the reference workload on one GPU, beside its baselines.

Two models of 3 LSTM cells, 1024 wide, take 4,096 queries of 100 to 1,000 steps. Each time runs from the first query
in to the last result on the host, and every output is checked.
"""

import copy
import statistics
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import baselines
import click
import torch
import workloads
from timing import check, hardware, timed
from torch import Tensor

from stepline import Pipeline, Stage

# The eager loop takes many times longer than all the rest, so it runs this share of the queries.
EAGER_SHARE = 32
# A run is repeated, up to three times, while the runs so far have taken less than this.
REPEAT_SECONDS = 3.5

VARIANTS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "ours": ("stepline, two processes", {}, {}),
    "streams": ("placement: streams", {}, {"placement": "streams"}),
    "unfused": ("fuse: off", {"fuse": "off"}, {}),
    "sliced": ("mps: off", {}, {"mps": "off"}),
    "alone": ("one fused model", {}, {}),
}


class Table:
    def __init__(self, dtype: str, slots: int, queries: list[Tensor]) -> None:
        self.dtype, self.slots, self.queries = dtype, slots, queries
        self.steps = sum(map(len, queries))
        # Alone, model 1 gets the head of 80 outputs, or it would be timed copying 1024 a step to the host.
        self.pair, self.alone = workloads.chain(), workloads.chain((3,))

    def pipeline(self, variant: str) -> Pipeline:
        _, stage_settings, settings = VARIANTS[variant]
        common = {"device": "cuda:0", "dtype": self.dtype, "slots": self.slots, **stage_settings}
        models = self.alone if variant == "alone" else self.pair
        return Pipeline([Stage(m, takes=None if i else "int64", **common) for i, m in enumerate(models)], **settings)

    def measure(self, only: Sequence[str]) -> None:
        pair, alone = (
            [copy.deepcopy(m).to("cuda", getattr(torch, self.dtype)) for m in ms] for ms in (self.pair, self.alone)
        )
        queries, slots = self.queries, self.slots
        series, streams = (baselines.Graphed(pair, queries, slots, overlap) for overlap in (False, True))
        pipes = {variant: self.pipeline(variant) for variant in VARIANTS if variant in only}
        with ExitStack() as stack, ThreadPoolExecutor() as threads:
            list(threads.map(stack.enter_context, pipes.values()))
            print(f"\n{self.dtype}, {slots} slots, {self.steps:,} steps\n")
            print("| Run | Seconds | Steps/s | x (b) | x (d) | Error | |\n|---|---|---|---|---|---|---|")
            self.series_seconds, expected = timed(series)
            self.streams_seconds, outputs = timed(streams)
            if "a" in only:
                few = queries[: max(slots, len(queries) // EAGER_SHARE)]
                baselines.eager(pair, [query[:4] for query in few[:slots]], slots)
                seconds, eager = timed(lambda: baselines.eager(pair, few, slots))
                scaled, error = seconds * self.steps / sum(map(len, few)), self.check(eager, expected[: len(few)])
                self.show("(a) eager, padded batches", scaled, error, f"scaled from {len(few)} queries")
            self.show("(b) graphs in series, sorted batches", self.series_seconds)
            if "c" in only or "alone" in only:
                seconds, expected_alone = timed(baselines.Graphed(alone, queries, slots))
                self.show("(c) one model under (b)", seconds)
            self.show("(d) the graphs of (b) on two streams", self.streams_seconds, self.check(outputs, expected))
            for variant, pipe in pipes.items():
                wanted = expected_alone if variant == "alone" else expected
                times, error = self.repeat(lambda pipe=pipe: list(pipe.map(queries)), wanted)
                report = pipe.report()
                occupancy = ", ".join(f"{stage.occupancy:.1%}" for stage in report.stages)
                runs = ", ".join(f"{seconds:.2f}" for seconds in times)
                facts = f"runs {runs}; MPS {report.mps}; occupancy {occupancy}"
                self.show(VARIANTS[variant][0], statistics.median(times), error, facts)

    def start_up(self) -> None:
        """With nothing else starting, and the kernels compiled by the runs before."""
        free = torch.cuda.mem_get_info()[0]
        with self.pipeline("ours") as pipe:
            list(pipe.map(self.queries[: 4 * self.slots]))
            report, total = pipe.report(), free - torch.cuda.mem_get_info()[0]
            query = ["nvidia-smi", "--query-compute-apps=pid,name,used_memory", "--format=csv,noheader"]
            by_process = subprocess.run(query, capture_output=True, text=True, check=True).stdout
        weights = sum(p.numel() for m in self.pair for p in m.parameters()) * getattr(torch, self.dtype).itemsize
        held = ", ".join(f"{stage.memory_bytes / 2**30:.2f}" for stage in report.stages)
        print(
            f"\nStart-up {report.startup_seconds:.1f} s. GPU memory {total / 2**30:.2f} GiB for both processes and the "
            f"MPS server, of which {held} in torch; the weights are {weights / 2**30:.2f}.\n{by_process}"
        )

    def repeat(self, work: Callable[[], list[Tensor]], expected: list[Tensor]) -> tuple[list[float], float]:
        times: list[float] = []
        error = 0.0
        while len(times) < 3 and sum(times) < REPEAT_SECONDS:
            seconds, outputs = timed(work)
            times.append(seconds)
            error = max(error, self.check(outputs, expected))
            del outputs
        return times, error

    def check(self, outputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
        return check("the reference workload", outputs, expected, self.dtype)

    def show(self, name: str, seconds: float, error: float | None = None, facts: str = "") -> None:
        ratios = f"{self.series_seconds / seconds:.2f} | {self.streams_seconds / seconds:.2f}"
        wrong_by = "" if error is None else f"{error:.0e}"
        print(f"| {name} | {seconds:.2f} | {self.steps / seconds:,.0f} | {ratios} | {wrong_by} | {facts} |", flush=True)


@click.command(help=__doc__)
@click.option("--dtype", "dtypes", multiple=True, default=["bfloat16", "float32"], show_default=True)
@click.option("--slots", "widths", multiple=True, default=[64], show_default=True)
@click.option("--queries", default=4096, show_default=True)
@click.option("--only", default=f"a,c,{','.join(VARIANTS)},start", show_default=True, help="Beside (b) and (d).")
def main(dtypes: Sequence[str], widths: Sequence[int], queries: int, only: str) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this benchmark needs a GPU")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    print(hardware())
    for dtype in dtypes:
        for slots in widths:
            table = Table(dtype, slots, workloads.token_queries(queries))
            table.measure(only.split(","))
            if "start" in only.split(","):
                table.start_up()


if __name__ == "__main__":
    main()
