"""A feed's processes, from their start to their end: a pipeline of one stage, and the tokenizers.

No MPS daemon is started: the training process may hold a CUDA context already, and could no longer join one. The
workers inherit its environment, so they share a daemon exactly if it has one, and otherwise take turns on the GPU.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from stepline.config import Config
from stepline.errors import SetupError
from stepline.ipc.control import Encode, LoadCodec, ModelSpec, Probe
from stepline.ipc.cuda import UnfencedReader
from stepline.ipc.host import HostReader
from stepline.ipc.layout import Layout
from stepline.ipc.link import Address
from stepline.ipc.ring import RingShape
from stepline.ipc.settings import StageSettings
from stepline.nn.feed.features import WINDOW_BYTES, WINDOW_TEXTS, FeatureBuffer, Options
from stepline.nn.feed.link import EncoderLink
from stepline.nn.feed.models import Encoder, Reader
from stepline.supervisor.autotune import Workload
from stepline.supervisor.fork_server import Crash, ForkServer
from stepline.supervisor.gpus import Survey, survey
from stepline.supervisor.placement import CPU, Placement, place, usable_cores
from stepline.supervisor.sizing import slots_limit
from stepline.supervisor.startup import BrokenPeerCopy, LoadedPipeline, SinkRing
from stepline.supervisor.workers import WorkerGroup
from stepline.workers.models import pickling

log = logging.getLogger(__name__)

_MOST_READERS = 6
_UNFIT = (
    "the encoder's features for a text change from call to call, or with the other texts in its batch, "
    "so they cannot be computed ahead; run this encoder in the training loop"
)


class FeedWorkers:
    """Starts the workers, and makes the link to the encoder and the buffer for its features."""

    def __init__(self, dataset: Any, tokenizer: Any, encoder: Any, options: Options) -> None:
        self.options, self._owner = options, os.getpid()
        self._on_gpu = options.encoder_device.type == "cuda"
        count = options.workers or (max(1, min(_MOST_READERS, usable_cores() - 2)) if self._on_gpu else 1)
        self.readers = [Address("a tokenizer", f"tokenizer{i}") for i in range(count)]
        self._memory, self._processes = ExitStack(), ExitStack()
        try:
            self._start(dataset, tokenizer, Encoder(encoder, options.pool))
        except BaseException as error:
            self.close()
            if isinstance(error, MemoryError) or (isinstance(error, Crash) and error.out_of_memory):
                advice = "lower batch_size, max_length or cache_bytes, or name another encoder_device"
                raise SetupError(f"Feed: out of memory; {advice}\n{error}") from None
            if isinstance(error, Crash | SetupError):
                raise SetupError(f"Feed: {error}") from None
            raise

    def close(self) -> None:
        if os.getpid() == self._owner:  # A DataLoader's forks hold a copy.
            with self._memory:  # The ring must outlive the encoder, which writes to it.
                self._processes.close()

    def _start(self, dataset: Any, tokenizer: Any, encoder: Encoder) -> None:
        options = self.options
        fork_server = ForkServer(lambda: None)  # It imports torch while the objects are pickled.
        self._processes.callback(fork_server.close)
        reader = Reader(dataset, tokenizer, options.max_length, makes_keys=options.cache_bytes > 0)
        with _pickled(reader, "the dataset or the tokenizer") as texts, _pickled(encoder, "the encoder") as weights:
            stage = StageSettings(
                **weights,
                name="the encoder",
                per="batch",
                pad="auto",
                device=str(options.encoder_device),
                max_input=options.max_length,
                timeout=options.timeout,
            )
            config = Config(stages=[stage], tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
            placement = self._place(config)
            folder = fork_server.wait_until_ready()
            for attempt in range(2):
                self.group = WorkerGroup(fork_server, folder / str(attempt), [fork_server.fileno()], lambda: None)
                try:
                    self._bring_up(config, placement, StageSettings(**texts), encoder.table_sizes)
                except BaseException as error:
                    self.group.close()
                    if not isinstance(error, BrokenPeerCopy):
                        raise
                    placement.peer_access = frozenset()  # The features then go through the host.
                else:
                    self._processes.callback(self.group.close)
                    return

    def _place(self, config: Config) -> Placement:
        found, device = survey({}) if self._on_gpu else Survey(), self.options.device
        stages = place(config, gpus := list(found.gpus))
        sink = gpus[device.index] if gpus and device.type == "cuda" else CPU
        cores = max(1, min(torch.get_num_threads(), usable_cores() - 1))
        return Placement(stages, gpus, found.under_mps, [slots_limit(stages[0], None)], found.peer_access, sink, cores)

    def _bring_up(self, config: Config, placement: Placement, reader: StageSettings, sizes: dict[str, int]) -> None:
        options, group, loading = self.options, self.group, {}
        environment = placement.visible([]) | {"TOKENIZERS_PARALLELISM": "false"}
        for address in self.readers:
            group.spawn(address.process, address.name, options.timeout, config.folder, environment, 1)
            loading[group.send(address, LoadCodec(reader, 0))] = "the dataset or the tokenizer"
        loaded = LoadedPipeline(config, placement, group, mps={})
        group.gather(loading)

        (keywords,) = group.gather({group.send(self.readers[0], Encode(None)): "on a sample text"})
        (replica,) = placement.stages[0].replicas
        spec = self._probe(replica.address, Layout.parse(dict.fromkeys(keywords, "int32")))
        traced = {keywords[i]: size for i, (_, size) in spec.bounds.items()}
        self.table_sizes = {name: (sizes | traced).get(name) for name in keywords}

        is_on_gpu = replica.device == placement.sink != CPU or bool(placement.peer_copies())
        most_bytes = options.items * options.max_length * spec.gives.row_bytes
        ring = SinkRing(self._ring_on_gpu if is_on_gpu else HostReader, min(WINDOW_BYTES, most_bytes))
        running = loaded.build({0: spec}, Workload(), 2 * max(WINDOW_TEXTS, options.batch_size), ring)
        for note in running.built[0][0].notes:
            log.warning("Feed: the encoder %s", note)
        self.features = FeatureBuffer(options, spec.gives)
        self.link = EncoderLink(group, running.segments[0], self.features, is_on_gpu)
        self._memory.callback(self._free)

    def _probe(self, address: Address, takes: Layout) -> ModelSpec:
        """The advice of a stage's refusal is about settings that a feed does not have."""
        (reply,) = self.group.replies([self.group.send(address, Probe(takes, extremes=True))])
        if (failure := reply.failure) and not failure.mixes_rows:
            raise Crash(f"the encoder: {failure.text}", failure.out_of_memory)
        if failure or reply.value.is_random:
            raise SetupError(_UNFIT)
        return reply.value

    def _ring_on_gpu(self, shape: RingShape) -> UnfencedReader:
        """It is unfenced, since a stream that waits for the event of a dead encoder may wait for ever."""
        device = self.options.device
        with torch.cuda.device(device):
            torch.cuda.empty_cache()  # The ring comes from the driver, which cannot take what torch has cached.
            ring = UnfencedReader(shape)
        self._memory.callback(_close_on, device, ring)
        return ring

    def _free(self) -> None:
        self.features.close()
        del self.link, self.features  # A ring in shared memory goes with its last view.


def _close_on(device: torch.device, ring: UnfencedReader) -> None:
    with torch.cuda.device(device):
        ring.close()


@contextmanager
def _pickled(value: Any, label: str) -> Iterator[dict[str, Any]]:
    """The settings with which a worker loads a copy of `value`.

    It lies in a file in memory, which the workers map. A message would be copied several times, and holds only 4 GiB.
    """
    with os.fdopen(os.memfd_create("stepline-feed"), "wb") as file:
        os.fchmod(file.fileno(), 0o600)
        try:
            pickling.save(value, file)
        except Exception as error:
            raise SetupError(
                f"{label} cannot be sent to a worker: {error}. Open any file, connection or lock on first use"
            ) from error
        file.flush()
        yield {"model": f"{pickling.__name__}:load", "args": {"file": Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")}}
