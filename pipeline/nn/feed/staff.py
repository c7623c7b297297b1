"""A feed's processes, from their start to their end.

No MPS daemon is started: the training process may hold a CUDA context already, and could no longer join one. The
workers inherit its environment, so they share a daemon exactly if it has one, and otherwise take turns on the GPU.
"""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from stepline.errors import SetupError
from stepline.ipc.control import CallHosted, Host
from stepline.ipc.link import Address
from stepline.ipc.ring import RingShape
from stepline.nn.feed.tray import Tray
from stepline.supervisor.fork_server import Crash, ForkServer
from stepline.supervisor.gpus import VISIBLE, survey
from stepline.supervisor.placement import usable_cores
from stepline.supervisor.workers import WorkerGroup
from stepline.workers.feed.encoder import Encoder, EncoderSettings
from stepline.workers.feed.reader import Reader
from stepline.workers.models import pickling

ENCODER = Address("the encoder", "encoder")
# One window is consumed while the next is computed.
_DEPTH = 2
# A longer window has less padding, and takes more memory and longer to arrive.
_GPU_WINDOW_TOKENS, _CPU_WINDOW_TOKENS, _WINDOW_BYTES = 2**17, 2**14, 2**28
_MOST_READERS = 6
_NO_GPU = {VISIBLE: ""}


@dataclass(frozen=True)
class Options:
    items: int
    batch_size: int
    max_length: int
    pool: str | None
    device: torch.device
    encoder_device: torch.device
    workers: int | None
    cache_bytes: int
    timeout: float


class Staff:
    def __init__(self, dataset: Any, tokenizer: Any, encoder: Any, options: Options) -> None:
        self.options = options
        self.notes: set[str] = set()
        self._owner = os.getpid()
        self._on_gpu = options.encoder_device.type == "cuda"
        self._is_direct = self._on_gpu and options.device.type == "cuda"
        """Whether the encoder may write straight to the memory of the loop's GPU."""
        count = options.workers or (max(1, min(_MOST_READERS, usable_cores() - 2)) if self._on_gpu else 1)
        self.readers = [Address("a tokenizer", f"tokenizer{i}") for i in range(count)]
        self._trays, self._processes = ExitStack(), ExitStack()
        try:
            self._start(dataset, tokenizer, encoder)
        except BaseException as error:
            self.close()
            if isinstance(error, MemoryError) or (isinstance(error, Crash) and error.out_of_memory):
                advice = "lower batch_size, max_length or cache_bytes, or name another encoder_device"
                raise SetupError(f"Feed: out of memory; {advice}\n{error}") from None
            if isinstance(error, Crash):
                raise SetupError(str(error)) from None
            raise

    def close(self) -> None:
        if os.getpid() == self._owner:  # A DataLoader's forks hold a copy.
            with self._trays:  # The ring must outlive the encoder, which writes to it.
                self._processes.close()

    def _start(self, dataset: Any, tokenizer: Any, encoder: Any) -> None:
        options = self.options
        fork_server = ForkServer(lambda: None)
        self._processes.callback(fork_server.close)
        gpus = self._visible_gpus()
        folder = fork_server.wait_until_ready()
        self.workers = WorkerGroup(fork_server, folder / "feed", fork_server.fileno(), lambda: None)
        self._processes.callback(self.workers.close)

        texts = _save((dataset, tokenizer), folder / "texts", "the dataset or the tokenizer")
        alone = _NO_GPU | {"TOKENIZERS_PARALLELISM": "false"}
        loading = {self._host(address, alone, 1, Reader, texts, options.max_length): "Feed" for address in self.readers}
        settings = EncoderSettings(
            on_gpu=self._on_gpu,
            tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            pool=options.pool,
            max_length=options.max_length,
            pad_id=getattr(tokenizer, "pad_token_id", None) or 0,
        )
        weights = _save(encoder, folder / "weights", "the encoder")
        threads = 1 if self._on_gpu else max(1, min(torch.get_num_threads(), usable_cores() - 1))
        loading[self._host(ENCODER, gpus, threads, Encoder, weights, settings)] = "Feed"
        self.workers.gather(loading)
        texts.unlink()
        weights.unlink()

        width, dtype = self._call(ENCODER, "probe", self._call(self.readers[0], "sample"))
        self._build(width * dtype.itemsize, dtype, getattr(tokenizer, "padding_side", None) == "left")
        self.workers.is_starting = False

    def _build(self, row_bytes: int, dtype: torch.dtype, pads_left: bool) -> None:
        options = self.options
        self.window_tokens = _GPU_WINDOW_TOKENS if self._on_gpu else _CPU_WINDOW_TOKENS
        per_text = 1 if options.pool else options.max_length
        all_rows = options.items * per_text
        usual = min(self.window_tokens // (8 if options.pool else 1), _WINDOW_BYTES // row_bytes, all_rows)
        self.window_rows = max(usual, options.batch_size * per_text)
        shape = RingShape(_DEPTH, 1 + self.window_rows, row_bytes)
        # Some pairs of GPUs refuse peer copies, or corrupt them. Those are served through the host.
        for in_gpu_memory in (True, False) if self._is_direct else (False,):
            try:
                self.tray = Tray(shape, dtype, options.device, in_gpu_memory, options.pool, pads_left)
                self._trays.callback(self.tray.close)
                self._call(ENCODER, "connect", self.tray.offer())
                self.tray.accept()
                break
            except SetupError:
                if not in_gpu_memory or options.device == options.encoder_device:
                    raise
        self._call(ENCODER, "build", shape.rows, min(options.cache_bytes // row_bytes, all_rows))

    def _visible_gpus(self) -> dict[str, str]:
        """The variable that makes the encoder's GPU its first. The loop's is visible too, for peer copies."""
        if not self._on_gpu:
            return _NO_GPU
        if torch.cuda.device_count() == 1:
            return {}
        found, devices = survey({}), (self.options.encoder_device, self.options.device)
        used = tuple(dict.fromkeys(found.gpus[each.index] for each in devices if each.type == "cuda"))
        self._is_direct &= len(used) == 1 or used in found.peer_access
        return {VISIBLE: ",".join(used)}

    def _host(self, address: Address, environment: dict[str, str], threads: int, *recipe: Any) -> int:
        self.workers.spawn(address.process, address.name, self.options.timeout, Path.cwd(), environment, threads)
        return self.workers.send(address, Host(recipe[0], recipe[1:]))

    def _call(self, address: Address, method: str, *args: Any) -> Any:
        return self.workers.gather({self.workers.send(address, CallHosted(method, args)): "Feed"})[0]


def _save(value: Any, file: Path, label: str) -> Path:
    try:
        pickling.save(value, file)
    except Exception as error:
        raise SetupError(
            f"Feed: {label} cannot be sent to a worker through {file.parent}: {error}. "
            "Open any file, connection or lock on first use"
        ) from error
    return file
