"""Times a chain on the CPU beside padded batches, and its hand-off beside other ways to pass tensors on."""

import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import architectures
import baselines
import click
import torch
import workloads
from timing import check, fastest, hardware, timed, verdict
from torch import Tensor, nn

from stepline import Pipeline, Stage

CHAINS = {
    "2 x LSTM 512": {"layers": (2, 2), "width": 512},
    "2 x LSTM 256": {"layers": (2, 2), "width": 256},
    "3 x GRU 384": {"layers": (3, 3), "width": 384, "cell": "gru"},
    "LSTM 512, 4 cells then 1": {"layers": (4, 1), "width": 512},
    "2 x custom 256": {"layers": (2, 2), "width": 256, "cell": "custom"},
}
BATCH_SIZES = (64, 256)
CORES = 2
OVER_PADDED, OVER_SORTED, OWN_OVER_SORTED, OVER_OTHER_HAND_OFFS = 2.0, 1.2, 3.0, 2.0
# One step of the hand-off is 64 queries of 1,024 floats: 256 KB.
ROWS, WIDTH, STEPS = 64, 1024, 4000


def chains(small: bool) -> None:
    """The baselines use every core, at the better of two batch sizes. stepline has its defaults."""
    queries = workloads.token_queries(16 if small else 1024, 20, 200)
    print("| Models | Padded, s | Sorted, s | stepline, s | x padded | x sorted |\n|---|---|---|---|---|---|")
    for name, shape in CHAINS.items():
        models = workloads.chain(**shape)
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        (padded, expected), (by_length, _) = (
            min(
                (timed(lambda n=n, s=s, m=models: baselines.eager(m, queries, n, s)) for n in BATCH_SIZES),
                key=lambda r: r[0],
            )
            for s in (False, True)
        )
        torch.set_num_threads(1)
        with Pipeline([Stage(model, device="cpu") for model in models]) as pipe:
            list(pipe.map(queries[:64]))
            seconds, outputs = timed(lambda pipe=pipe: list(pipe.map(queries)))
        check(name, outputs, expected, "float32")
        ratios = f"{verdict(padded / seconds, OVER_PADDED)} | {verdict(by_length / seconds, OVER_SORTED)}"
        print(f"| {name} | {padded:.2f} | {by_length:.2f} | {seconds:.2f} | {ratios} |", flush=True)


def own_models(small: bool) -> None:
    """The baseline's transformer has fixed buffers as long as the longest query, and stepline's has `kv`."""
    queries, cores = (
        architectures.token_queries(8 if small else 256, 20 if small else 256),
        len(os.sched_getaffinity(0)),
    )
    print("| Models | Sorted, s | stepline, s | x sorted |\n|---|---|---|---|")
    for kind in ("mamba", "transformer"):
        shape = {"kind": kind, "shrink": 12 if small else 3}
        plain = [architectures.link(index, **shape, buffers=True, positions=256) for index in range(2)]
        torch.set_num_threads(cores)
        runs = (timed(lambda n=n, m=plain: baselines.eager(m, queries, n, by_length=True)) for n in (16, 64))
        by_length, expected = min(runs, key=lambda run: run[0])
        torch.set_num_threads(1)
        models = [architectures.link(index, **shape, positions=256) for index in range(2)]
        with Pipeline([Stage(model, device="cpu", compile="off" if small else "on") for model in models]) as pipe:
            list(pipe.map(queries[:32]))
            seconds, outputs = timed(lambda pipe=pipe: list(pipe.map(queries)))
            sizes = [(stage.slots, stage.chunk) for stage in pipe.report().stages]
        check(kind, outputs, expected, "float32")
        print(
            f"| {kind} {sizes} | {by_length:.2f} | {seconds:.2f} | {verdict(by_length / seconds, OWN_OVER_SORTED)} |",
            flush=True,
        )


class Spread(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, None] + torch.arange(WIDTH, dtype=torch.float32)


class Gather(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sum(1)


def through_stepline(xs: Tensor) -> tuple[float, Tensor]:
    with Pipeline(
        [Stage(Spread(), takes="float32", device="cpu", slots=ROWS), Stage(Gather(), device="cpu", slots=ROWS)]
    ) as pipe:
        return fastest(lambda: torch.stack(list(pipe.map(xs.T)), 1), runs=2)


def _produce(orders: Any, queue: Any) -> None:
    torch.set_num_threads(1)
    for xs in iter(orders.get, None):
        for x in xs:
            queue.put(Spread()(x))


def through_a_queue(xs: Tensor) -> tuple[float, Tensor]:
    context = torch.multiprocessing.get_context("spawn")
    orders, queue = context.SimpleQueue(), context.Queue(32)
    producer = context.Process(target=_produce, args=(orders, queue), daemon=True)
    producer.start()
    gather = Gather()

    def run() -> Tensor:
        orders.put(xs)
        return torch.stack([gather(queue.get()) for _ in xs])

    try:
        return fastest(run, runs=2)
    finally:
        orders.put(None)
        producer.join()


def through_ray(xs: Tensor) -> tuple[float, Tensor]:
    """A compiled graph over NumPy arrays, which Ray reads from shared memory without a copy."""
    from stepline.cluster import local

    os.environ.update(local.variables())
    import ray
    from ray.dag import InputNode

    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self, model: nn.Module) -> None:
            self.model = model
            torch.set_num_threads(1)

        def step(self, x: Any) -> Any:
            return self.model(torch.from_numpy(x)).numpy()

    def run() -> Tensor:
        waiting, outputs = deque[Any](), []
        for x in xs.numpy():
            waiting.append(graph.execute(x))
            if len(waiting) == 8:
                outputs.append(torch.tensor(ray.get(waiting.popleft())))
        return torch.stack(outputs + [torch.tensor(ray.get(each)) for each in waiting])

    with local.options() as options:
        ray.init(local.ADDRESS, log_to_driver=False, logging_level="ERROR", **options)
        try:
            first, second = Actor.remote(Spread()), Actor.remote(Gather())
            with InputNode() as x:
                graph = second.step.bind(first.step.bind(x)).experimental_compile()
            return fastest(run, runs=2)
        finally:
            ray.shutdown()


def hand_off(small: bool) -> None:
    """Two processes that compute almost nothing. The producer writes every byte, and the consumer reads it."""
    xs, times = torch.rand(50 if small else STEPS, ROWS), {}
    expected = torch.stack([Gather()(Spread()(x)) for x in xs])
    ways = {
        "stepline": through_stepline,
        "torch.multiprocessing.Queue": through_a_queue,
        "Ray's compiled graph": through_ray,
    }
    for name, way in ways.items():
        times[name], outputs = way(xs)
        check(name, [outputs], [expected], "float32")
        print(f"{name}: {times[name] / len(xs) * 1e6:.0f} us a step", flush=True)
    ours = times.pop("stepline")
    print(f"against the faster of the others: {verdict(min(times.values()) / ours, OVER_OTHER_HAND_OFFS)}")


CASES = {"chains": chains, "own": own_models, "hand-off": hand_off}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--small", is_flag=True, help="A few queries only, to try the script.")
def main(cases: Sequence[str], small: bool) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    print(f"{hardware()}, {len(os.sched_getaffinity(0))} cores")
    for case in cases or CASES:
        CASES[case](small)


if __name__ == "__main__":
    main()
