"""The serving benchmark's chain on mosec, with a route for each layout.

`PEERS` is JSON: the `peers` as `LAYOUT:BATCH`, and the chain's `layers` and `width`. Other options are mosec's own.
It prints the number of its model workers, and then each of them says "ready".
"""

import json
import os
import socket
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import mosec
import numpy as np
import orjson
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves, tree_map_only
from workloads import FEATURES, chain

CORES = len(os.sched_getaffinity(0))
CHUNK, WIDTH_STEP, LONGEST = 16, 32, 1024
_WAIT_MS_CPU, _WAIT_MS_GPU = 10, 5


class Wire(mosec.Worker):
    """The same JSON as stepline's `/run`."""

    def deserialize(self, data: bytes) -> Any:
        return orjson.loads(data)["input"]

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps({"output": data}, option=orjson.OPT_SERIALIZE_NUMPY)


class Packed(Wire):
    """For a CPU. It computes no padding: the batch is sorted by length, and narrows as its queries end."""

    def __init__(self, layout: str, batch: int, shape: dict[str, Any], part: slice = slice(None)) -> None:
        super().__init__()
        torch.set_num_threads(CORES if layout == "threads" else 1)
        self._models = chain(**shape)[part]
        if layout == "compiled":
            from serve_models import compile_step  # Importing Inductor takes seconds.

            for model in self._models:
                compile_step(model)
            self.forward([list(range(length)) for length in range(2, batch + 2)])
        print("ready", flush=True)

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


class Graphs(Wire):
    """For a GPU, in bfloat16. The batch is sorted by length, and each chunk replays the narrowest graph that fits.

    A graph runs the two models side by side, the second a chunk behind. Nothing waits for the GPU until a batch's end.
    """

    @torch.inference_mode()
    def __init__(self, batch: int, shape: dict[str, Any]) -> None:
        super().__init__()
        torch.set_num_threads(1)
        device = self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._models = [model.to(device, torch.bfloat16) for model in chain(**shape)]
        batch = -(-batch // WIDTH_STEP) * WIDTH_STEP
        zeros = partial(torch.zeros, device=device, dtype=torch.bfloat16)
        self._states = [model.initial_state(batch) for model in self._models]
        self._xs = zeros(CHUNK, batch, dtype=torch.int64)
        self._between, self._ys = zeros(CHUNK, batch, shape["width"]), zeros(CHUNK, batch, FEATURES)
        self._outputs = zeros(batch, LONGEST, FEATURES)
        self._host = torch.empty(batch * LONGEST, FEATURES, dtype=torch.bfloat16, pin_memory=device == "cuda")
        self._streams = [torch.cuda.Stream() for _ in range(2)] if device == "cuda" else []
        self._replay = {width: self._capture(width) for width in range(batch, 0, -WIDTH_STEP)}
        print("ready", flush=True)

    @torch.inference_mode()
    def forward(self, queries: list[Any]) -> list[Any]:
        order = sorted(range(len(queries)), key=lambda i: -len(queries[i]))
        lengths = np.array([len(queries[i]) for i in order])
        chunks = -(-lengths[0] // CHUNK)
        padded = np.zeros((chunks * CHUNK, self._xs.shape[1]), np.int64)
        for row, i in enumerate(order):
            padded[: lengths[row], row] = queries[i]
        places = np.flatnonzero(np.arange(LONGEST) < lengths[:, None])
        xs, places = (torch.from_numpy(each).to(self._device) for each in (padded, places))
        for number in range(chunks + 1):
            behind = (number - 1) * CHUNK  # Where the second model stands.
            if number < chunks:
                self._xs.copy_(xs[number * CHUNK : (number + 1) * CHUNK])
            if number < 2:
                torch._foreach_zero_(tree_leaves(self._states[number]))
            width = -(-int((lengths > behind).sum()) // WIDTH_STEP) * WIDTH_STEP
            self._replay[width]()
            if number:
                self._outputs[:width, behind : behind + CHUNK] = self._ys[:, :width].transpose(0, 1)
        rows = self._host[: len(places)].copy_(self._outputs.flatten(0, 1)[places]).view(torch.int16).numpy()
        outputs = dict(zip(order, np.split(rows, lengths.cumsum()[:-1]), strict=True))
        return [outputs[i] for i in range(len(queries))]

    def _capture(self, width: int) -> Callable[[], None]:
        if not self._streams:
            return partial(self._chunk, width)
        graph, stream = torch.cuda.CUDAGraph(), self._streams[0]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._chunk(width)
            torch.cuda.synchronize()
            graph.capture_begin()
            self._chunk(width)
            graph.capture_end()
        return graph.replay

    def _chunk(self, width: int) -> None:
        main, side = self._streams or (None, None)
        if side:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            self._ys[:, :width] = self._steps(1, self._between[:, :width])
        between = self._steps(0, self._xs[:, :width])
        if side:
            main.wait_stream(side)
        self._between[:, :width] = between

    def _steps(self, index: int, xs: Tensor) -> Tensor:
        state = kept = tree_map_only(Tensor, lambda leaf: leaf[: xs.shape[1]], self._states[index])
        ys = []
        for x in xs:
            y, state = self._models[index].step(x, state)
            ys.append(y)
        torch._foreach_copy_(tree_leaves(kept), tree_leaves(state))
        return torch.stack(ys)


class Encoder(Wire):
    """Writes the JSON in processes of its own, so that the GPU's workers need not."""

    def forward(self, bits: np.ndarray) -> np.ndarray:
        return bits.view(ml_dtypes.bfloat16).astype(np.float32)


class _WholeReads(socket.socket):
    """mosec 0.9.8 reads each header with one `recv`, and loses a batch whose header is cut by the socket's buffer."""

    def recv(self, size: int) -> bytes:
        data = super().recv(size)
        return data + self.recv(size - len(data)) if 0 < len(data) < size else data


def _runtime(kind: type[Wire], copies: int, batch: int, wait: int, *args: Any) -> mosec.Runtime:
    worker = type(kind.__name__, (kind,), {"__init__": lambda self: kind.__init__(self, *args)})
    # Forked, so that torch is imported once. This process has not touched CUDA.
    return mosec.Runtime(worker, copies, batch, wait, timeout=600, start_method="fork")


def _route(peer: str, shape: dict[str, Any], encoders: mosec.Runtime) -> list[mosec.Runtime]:
    layout, batch = peer.split(":")[0], int(peer.split(":")[1])
    if layout.startswith("graphs"):
        return [_runtime(Graphs, int(layout.removeprefix("graphs")), batch, _WAIT_MS_GPU, batch, shape), encoders]
    copies = CORES if layout in ("replicas", "compiled") else 1
    parts = (slice(0, 1), slice(1, 2)) if layout == "stages" else (slice(None),)
    return [_runtime(Packed, copies, batch, _WAIT_MS_CPU, layout, batch, shape, part) for part in parts]


def main(peers: list[str], **shape: Any) -> None:
    mosec.protocol.socket = SimpleNamespace(**vars(socket) | {"socket": _WholeReads})
    encoders = _runtime(Encoder, max(1, CORES * 5 // 8), 1, 1)
    routes = {f"/{peer.replace(':', '/')}": _route(peer, shape, encoders) for peer in peers}
    print(sum(each.num for route in routes.values() for each in route if each is not encoders), flush=True)
    server = mosec.Server()
    server.register_runtime(routes)
    server.run()


if __name__ == "__main__":
    main(**json.loads(os.environ["PEERS"]))
