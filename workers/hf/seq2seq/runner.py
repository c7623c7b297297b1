"""Launches an encoder-decoder's batches, and keeps their tokens on the host until the next stage has room for them."""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepline.ipc.control import EngineConfig
from stepline.workers.cuda.graphs import CaptureError, GraphCache
from stepline.workers.engine.input_buffer import WholeBuffer
from stepline.workers.engine.requests import RequestTable
from stepline.workers.engine.runner import Output
from stepline.workers.engine.scheduler import BAD_TOKEN, Batch, Phase
from stepline.workers.hf.seq2seq.encoder_graphs import EncoderGraphs
from stepline.workers.hf.seq2seq.network import Network
from stepline.workers.hf.seq2seq.options import Options
from stepline.workers.hf.seq2seq.search import LOGPROBS, Search
from stepline.workers.hf.seq2seq.slots import Slots
from stepline.workers.models.rng import stage_keys


class Progress(NamedTuple):
    """How the requests of a batch stand after it. The arrays hold that once the device is past the batch."""

    requests: np.ndarray
    tickets: np.ndarray
    is_done: np.ndarray
    lengths: np.ndarray
    tokens: np.ndarray
    notes: np.ndarray


class Seq2SeqRunner:
    def __init__(
        self,
        network: Network,
        search: Search,
        options: Options,
        slots: Slots,
        config: EngineConfig,
        table: RequestTable,
    ) -> None:
        self._network, self._search, self._options, self._slots = network, search, options, slots
        self._device, self._config, self._table = network.device, config, table
        self.inputs = WholeBuffer(config.input_link, network.device)
        self.launched: deque[Progress] = deque()
        self._gives = options.gives
        self.outputs = np.zeros((len(table.running), options.capacity), self._gives.element[0])
        """Each request's steps. The first `known` are final, and the first `sent` have left."""
        self.known, self.sent = np.zeros((2, len(table.running)), np.int64)
        self._graphs: GraphCache[None] | None = None
        self._encoder: EncoderGraphs | None = None
        self._widths = _ladder(slots.count)

    def run(self, batch: Batch) -> Output | None:
        requests, counts = batch.requests, batch.counts
        if batch.phase is Phase.PREFILL:
            self._prefill(requests, counts)
            return None
        if batch.phase is Phase.SEND:
            columns = np.arange(counts.sum()) + (self.sent[requests] - counts.cumsum() + counts).repeat(counts)
            return Output(counts, self._device.upload(self._gives.pack(self.outputs[requests.repeat(counts), columns])))

        slots, n = self._slots, len(requests)
        rows = self._device.upload(self._padded(slots.row[requests]))
        self._take_steps(rows, batch.steps, retries=bool(slots.retry[requests].any()))
        results = self._search.results(rows[:n], int(slots.length[requests].max()) + batch.steps)
        self.launched.append(Progress(requests, slots.ticket[requests], *map(self._device.download, results)))
        return Output(np.zeros(n, np.int64), None, report=np.zeros((n, 1), np.uint8))

    def keep(self, requests: np.ndarray, tokens: np.ndarray, notes: np.ndarray) -> None:
        """Put these rows of a `Progress` into `outputs`."""
        begin, end = len(self._options.prompt), tokens.shape[1]
        steps = tokens[:, begin:]
        if self._options.logprobs:
            steps = np.rec.fromarrays([steps, notes[:, LOGPROBS:][:, begin:end]], dtype=self.outputs.dtype)
        self.outputs[requests, : end - begin] = steps

    def capture_ahead(self) -> bool:
        if not (self._network.is_fused and self._device.stream):
            return False
        self._graphs = GraphCache(self._device.stream)
        try:
            self._encoder = EncoderGraphs(self._network, self._device.stream)
            for width in reversed(self._widths):
                self._take_steps(self._device.upload(np.full(width, self._slots.count)), 1, retries=False)
        except CaptureError:
            self._graphs = self._encoder = None
            raise
        return True

    def _prefill(self, requests: np.ndarray, lengths: np.ndarray) -> None:
        slots, network = self._slots, self._network
        if (firsts := slots.first_step[requests]).any():
            wholes = map(self.inputs.whole, requests.tolist())
            packed = torch.cat([whole[first:] for whole, first in zip(wholes, firsts.tolist(), strict=True)])
        else:
            packed = self.inputs.joined(requests)
        xs = packed.view(network.input_dtype).squeeze(1)
        if self._config.checks_tokens and network.known_ids and ((xs < 0) | (xs >= network.known_ids)).any():
            raise ValueError(BAD_TOKEN)
        starts, keys = slots.start[requests], np.zeros_like(requests)
        if self._options.sampling:
            keys = stage_keys(torch.from_numpy(self._table.key[requests]), self._config.stage).numpy()
        (self._encoder or network).encode(*network.embed(xs, lengths, starts))
        plan = [
            slots.row[requests],
            starts,
            network.sources(lengths),
            slots.limit[requests],
            keys,
            slots.retry[requests],
            np.frombuffer(self._table.context(requests, self._config.stage, "language", bytes(8)), np.int64),
        ]
        given = self._device.upload(np.stack(plan))
        self._search.start(given[0], given[1:].T)

    def _take_steps(self, rows: Tensor, steps: int, retries: bool) -> None:
        step = partial(self._search.step, retries=retries)
        if self._graphs is None:
            for _ in range(steps):
                if len(rows := self._search.running(rows)):
                    step(rows)
            return
        if (key := (len(rows), retries)) not in self._graphs:
            step(rows)  # This also compiles and loads its kernels. Capturing runs nothing.
            self._graphs.capture(key, step, rows.clone())
            steps -= 1
        self._graphs[key].input.copy_(rows)
        for _ in range(steps):
            self._graphs[key].graph.replay()

    def _padded(self, rows: np.ndarray) -> np.ndarray:
        width = len(rows) if self._graphs is None else next(width for width in self._widths if width >= len(rows))
        return np.concatenate([rows, np.full(width - len(rows), self._slots.count)])


def _ladder(slots: int) -> list[int]:
    """The graphs' widths. They can be far apart, since a row that pads a batch reads no keys."""
    ladder = (1, 8, 32, *(base * halves // 2 for base in (2**power for power in range(6, 17)) for halves in (2, 3)))
    return [width for width in ladder if width < slots] + [slots]
