"""Times the reference workload on one GPU, beside its baselines.

Two models of 3 LSTM cells, 1024 wide, take 4,096 queries of 100 to 1,000 steps. Each time runs from the first query
in to the last result on the host, and every output is checked.
"""

import copy
from collections.abc import Sequence
from typing import Any

import baselines
import click
import torch
import workloads
from timing import check, hardware, timed
from torch import Tensor

from stepline import Pipeline, Stage

# The eager loop takes many times longer than all the rest, so it runs this share of the queries.
EAGER_SHARE = 16


def run_pipeline(
    stages: Sequence[Stage], queries: Sequence[Tensor], **settings: Any
) -> tuple[float, list[Tensor], str]:
    free_before = torch.cuda.mem_get_info()[0]
    with Pipeline(stages, **settings) as pipe:
        seconds, outputs = timed(lambda: list(pipe.map(queries)))
        report, memory = pipe.report(), free_before - torch.cuda.mem_get_info()[0]
    occupancy = ", ".join(f"{stage.occupancy:.1%}" for stage in report.stages)
    facts = f"start-up {report.startup_seconds:.1f} s; MPS {report.mps}; occupancy {occupancy}; {memory / 1e9:.2f} GB"
    return seconds, outputs, facts


def measure(dtype: str, slots: int, queries: list[Tensor], only: Sequence[str]) -> None:
    models = workloads.chain()
    on_gpu = [copy.deepcopy(model).to("cuda", getattr(torch, dtype)) for model in models]
    steps = sum(map(len, queries))
    series_seconds, expected = timed(baselines.Graphed(on_gpu, queries, slots))
    streams_seconds, outputs = timed(baselines.Graphed(on_gpu, queries, slots, overlap=True))
    check("(d)", outputs, expected, dtype)

    def show(name: str, seconds: float, facts: str = "") -> None:
        ratios = f"{series_seconds / seconds:.2f} | {streams_seconds / seconds:.2f}"
        print(f"| {name} | {seconds:.2f} | {steps / seconds:,.0f} | {ratios} | {facts} |", flush=True)

    def stages(models: Sequence[Any], **settings: Any) -> list[Stage]:
        common = {"device": "cuda:0", "dtype": dtype, "slots": slots, **settings}
        return [Stage(model, takes=None if i else "int64", **common) for i, model in enumerate(models)]

    weights = sum(weight.nbytes for model in on_gpu for weight in model.parameters())
    print(f"\n{dtype}, {slots} slots, {steps:,} steps, {weights / 1e9:.2f} GB of weights\n")
    print("| Run | Seconds | Steps/s | x (b) | x (d) | |\n|---|---|---|---|---|---|")
    few = queries[: max(slots, len(queries) // EAGER_SHARE)]
    if "a" in only:
        baselines.eager(on_gpu, [query[:4] for query in few[:slots]], slots)
        seconds, outputs = timed(lambda: baselines.eager(on_gpu, few, slots))
        check("(a)", outputs, expected[: len(few)], dtype)
        show("(a) eager, padded batches", seconds * steps / sum(map(len, few)), f"scaled from {len(few)} queries")
    show("(b) graphs in series, sorted batches", series_seconds)
    # Model 1 is the slower. Alone, it gets a head of 80 outputs, or it would be timed copying 1024 to the host.
    alone = workloads.chain((3,))
    if "c" in only or "alone" in only:
        seconds, expected_alone = timed(
            baselines.Graphed([copy.deepcopy(alone[0]).to(on_gpu[0].head.weight)], queries, slots)
        )
        show("(c) one model under (b)", seconds)
    show("(d) the graphs of (b) on two streams", streams_seconds)
    variants: dict[str, tuple[str, list[Stage], dict[str, Any]]] = {
        "ours": ("stepline, two processes", stages(models), {}),
        "streams": ("placement: streams", stages(models), {"placement": "streams"}),
        "unfused": ("fuse: off", stages(models, fuse="off"), {}),
        "sliced": ("mps: off", stages(models), {"mps": "off"}),
        "alone": ("one fused model", stages(alone), {}),
    }
    for key, (name, chain, settings) in variants.items():
        if key in only:
            seconds, outputs, facts = run_pipeline(chain, queries, **settings)
            error = check(name, outputs, expected_alone if key == "alone" else expected, dtype)
            show(name, seconds, f"{facts}; error {error:.0e}")


@click.command(help=__doc__)
@click.option("--dtype", "dtypes", multiple=True, default=["bfloat16", "float32"], show_default=True)
@click.option("--slots", "widths", multiple=True, default=[64], show_default=True)
@click.option("--queries", default=4096, show_default=True)
@click.option("--only", default="a,c,ours,streams,unfused,sliced,alone", show_default=True, help="Beside (b) and (d).")
def main(dtypes: Sequence[str], widths: Sequence[int], queries: int, only: str) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this benchmark needs a GPU")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    print(hardware())
    for dtype in dtypes:
        for slots in widths:
            measure(dtype, slots, workloads.token_queries(queries), only.split(","))


if __name__ == "__main__":
    main()
