"""`Feed`: batches of a frozen encoder's features, computed ahead of the training loop in other processes."""

import weakref
from collections.abc import Iterable, Iterator, Sized
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, IterableDataset

from stepline.errors import PipelineError, SetupError, WrongResultsError
from stepline.nn.feed.epoch import Epoch
from stepline.nn.feed.features import Options
from stepline.nn.feed.workers import FeedWorkers
from stepline.supervisor.fork_server import Crash

Place = torch.device | str | int | None


class Feed:
    """Iterates over `(features, mask, labels)` for a dataset of `(text, label)`.

    `features` is `[batch, longest, width]` with zeros for padding, or `[batch, width]` with `pool`. Each text gets
    the features that the encoder, in eval mode, gives it alone. The dataset, the tokenizer and the encoder are copied
    now, so later changes to them do not reach the feed.

    `device` is where the batches arrive: by default the encoder's GPU, or else the current one, or else the CPU.
    `sampler` takes the place of `shuffle`. `cache_bytes` on `device` keep features for later epochs.

    Processes take turns on a GPU, so the gain comes from doing less. Consecutive batches form a window of up to 131,072
    tokens, or 16,384 on a CPU. The encoder, a `per: batch` stage, runs its texts sorted by length, in a CUDA graph for
    each shape, and the features are put back in order. They cross through a ring on `device`, or through the host if
    two GPUs fail a test copy. Neither stream waits for the other process, so a dead encoder cannot block the loop.
    """

    def __init__(
        self,
        dataset: Any,
        tokenizer: Any,
        encoder: nn.Module,
        batch_size: int = 64,
        shuffle: bool = True,
        max_length: int = 256,
        pool: Literal["mean", "cls"] | None = None,
        *,
        sampler: Iterable[int] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        device: Place = None,
        encoder_device: Place = None,
        workers: int | None = None,
        cache_bytes: int = 0,
        timeout: float = 300,
    ) -> None:
        _check_objects(dataset, tokenizer, encoder)
        if pool not in (None, "mean", "cls"):
            raise SetupError(f"Feed: pool should be None, 'mean' or 'cls', not {pool!r}")
        if not timeout > 0:
            raise SetupError(f"Feed: timeout should be above 0 seconds, not {timeout!r}; math.inf waits for ever")
        home = next((weight.device for weight in encoder.parameters() if weight.is_cuda), None)
        target = _device("device", device, home or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._options = Options(
            items=len(dataset),
            batch_size=_count("batch_size", batch_size, 1),
            max_length=_count("max_length", max_length, 1),
            pool=pool,
            pads_left=getattr(tokenizer, "padding_side", None) == "left",
            device=target,
            encoder_device=_device("encoder_device", encoder_device, home or target),
            workers=None if workers is None else _count("workers", workers, 1),
            cache_bytes=_count("cache_bytes", cache_bytes, 0),
            timeout=timeout,
        )
        self._shuffle, self._sampler, self._drop_last = shuffle, sampler, bool(drop_last)
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else _count("seed", seed, 0)
        self.epoch = 0
        """The next epoch's number, which with `seed` fixes its order. Set it to resume a run."""
        self._latest: Epoch | None = None
        self._workers = FeedWorkers(dataset, tokenizer, encoder, self._options)
        self._stop = weakref.finalize(self, self._workers.close)

    def __len__(self) -> int:
        return len(self._batches(range(self._options.items)))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Start the next epoch, and end any earlier one."""
        self._check_open()
        draws = np.random.default_rng([self.seed, self.epoch])
        items = self._options.items
        order = map(int, draws.permutation(items)) if self._shuffle else range(items)
        self.epoch += 1
        self._latest = Epoch(self._workers, iter(self._batches(order)), draws)
        return self._serve(self._latest)

    def close(self) -> None:
        """Stop the processes and free their memory. Batches that were handed out stay valid."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batches(self, order: Iterable[int]) -> BatchSampler:
        return BatchSampler(
            order if self._sampler is None else self._sampler, self._options.batch_size, self._drop_last
        )

    def _check_open(self) -> None:
        if not self._stop.alive:
            raise PipelineError("this Feed is closed; make a new one")

    def _serve(self, epoch: Epoch) -> Iterator[tuple[Tensor, Tensor, Any]]:
        while True:
            self._check_open()
            if epoch is not self._latest:
                raise PipelineError("a newer loop over this Feed has begun; two loops at once need two Feeds")
            try:
                batch = epoch.next_batch()
            except (Crash, WrongResultsError) as crash:
                self.close()
                raise PipelineError(str(crash)) from None
            if batch is None:
                return
            yield batch


def _check_objects(dataset: Any, tokenizer: Any, encoder: Any) -> None:
    if isinstance(dataset, IterableDataset) or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        kind = type(dataset).__name__
        raise SetupError(f"Feed: the dataset needs len() and indexing, which a {kind} lacks; pass list(dataset)")
    if not callable(tokenizer):
        raise SetupError(f"Feed: the tokenizer is a {type(tokenizer).__name__}; pass what AutoTokenizer loads")
    if not isinstance(encoder, nn.Module):
        raise SetupError(f"Feed: the encoder is a {type(encoder).__name__}; pass a module, as AutoModel loads")


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"Feed: {name} should be an integer of at least {least}, not {value!r}")
    return int(value)


def _device(name: str, given: Place, default: torch.device | str) -> torch.device:
    try:
        device = torch.device(default if given is None else given)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= gpus:
        known = ", ".join(["cpu", *(f"cuda:{i}" for i in range(gpus))])
        raise SetupError(f"Feed: {name} is {given!r}, and the devices here are {known}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
