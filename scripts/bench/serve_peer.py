"""The serving benchmark's chain on mosec. `LAYOUT` and `BATCH` choose its shape; other options are mosec's own."""

import os
from typing import Any

import mosec
import orjson
import torch
from serve_models import compile_step
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence
from workloads import chain

LAYOUT, BATCH = os.environ["LAYOUT"], int(os.environ["BATCH"])
CORES = len(os.sched_getaffinity(0))


class Models(mosec.Worker):
    """Computes no padding: the batch is sorted by length, and narrows as its queries end."""

    part = slice(None)

    def __init__(self) -> None:
        super().__init__()
        torch.set_num_threads(CORES if LAYOUT == "threads" else 1)
        self._models = chain((2, 2), 256)[self.part]
        if LAYOUT == "compiled":
            for model in self._models:
                compile_step(model)
            self.forward([list(range(length)) for length in range(2, BATCH + 2)])

    def deserialize(self, data: bytes) -> Any:
        return orjson.loads(data)["input"]

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps({"output": data}, option=orjson.OPT_SERIALIZE_NUMPY)

    @torch.inference_mode()
    def forward(self, queries: list[Any]) -> list[Any]:
        packed = pack_sequence([torch.as_tensor(query) for query in queries], enforce_sorted=False)
        widths = packed.batch_sizes.tolist()
        xs = packed.data.split(widths)
        # One model at a time, so that its weights stay in the cache.
        for model in self._models:
            xs = _run(model.step, model.initial_state(widths[0]), xs)
        rows, starts = torch.cat(xs), packed.batch_sizes.cumsum(0) - packed.batch_sizes
        places = zip(queries, packed.unsorted_indices.tolist(), strict=True)
        return [rows[starts[: len(query)] + place].numpy() for query, place in places]


def _run(step: Any, state: list[Any], xs: list[Tensor]) -> list[Tensor]:
    ys = []
    for x in xs:
        if len(x) < len(state[0][0]):
            state = [(h[: len(x)], c[: len(x)]) for h, c in state]
        y, state = step(x, state)
        ys.append(y)
    return ys


class First(Models):
    part = slice(0, 1)


class Second(Models):
    part = slice(1, 2)


if __name__ == "__main__":
    server = mosec.Server()
    for worker in (First, Second) if LAYOUT == "stages" else (Models,):
        copies = CORES if LAYOUT in ("replicas", "compiled") else 1
        server.append_worker(worker, copies, max_batch_size=BATCH, max_wait_time=10, timeout=600, route="/run")
    server.run()
