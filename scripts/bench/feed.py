"""Time Feed beside a tuned DataLoader and a length-bucketed one, training the same head on a frozen encoder.

python scripts/demo/corpus.py > paragraphs.txt
python scripts/bench/feed.py paragraphs.txt [CASE ...]

The encoders have random weights, which cost the same as trained ones. Each way runs one epoch to warm up, and
then repeats that epoch's order, so that it meets no new shape.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
import torch.nn.functional as F
from timing import DEVICE, check, hardware, timed
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModel, AutoTokenizer
from turns import take_turns

from stepline import Feed

WORKERS = 4
BATCHES_PER_BUCKET = 50
Batch = tuple[Tensor, Tensor, Tensor]


class Case(NamedTuple):
    kind: str
    config: dict[str, int]
    dtype: str
    batch_size: int
    max_length: int
    texts: int | None = None


MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
# The last two were not tuned on.
CASES = {
    "bert": Case("bert", {}, "bfloat16", 64, 256),
    "bert-float32": Case("bert", {}, "float32", 64, 256, texts=3200),
    "minilm": Case("bert", MINILM, "float16", 32, 128, texts=6400),
    "distilbert": Case("distilbert", {}, "bfloat16", 128, 512, texts=6400),
}


def buckets(lengths: list[int], size: int) -> list[list[int]]:
    """Shuffles, sorts by length within runs of batches, and shuffles the batches."""
    runs = torch.randperm(len(lengths)).split(size * BATCHES_PER_BUCKET)
    ordered = [sorted(run.tolist(), key=lengths.__getitem__) for run in runs]
    batches = [run[i : i + size] for run in ordered for i in range(0, len(run), size)]
    return random.Random(0).sample(batches, len(batches))


class InTheLoop:
    """A DataLoader with tokenizing workers and pinned memory, followed by the encoder."""

    def __init__(self, bench: "Bench", **batching: Any) -> None:
        self._encode = bench.encode
        options: dict[str, Any] = {"num_workers": WORKERS, "persistent_workers": True, "pin_memory": DEVICE == "cuda"}
        self._loader = DataLoader(
            bench.items,
            collate_fn=bench.collate,
            multiprocessing_context="fork",
            prefetch_factor=4,
            **options,
            **batching,
        )

    def __iter__(self) -> Iterator[Batch]:
        return (self._encode(*batch) for batch in self._loader)


class Bench:
    def __init__(self, case: Case, paragraphs: list[str], tokenizer: Any) -> None:
        torch.manual_seed(0)
        texts = random.Random(0).sample(paragraphs, min(case.texts or len(paragraphs), len(paragraphs)))
        self.case, self.items, self._tokenizer = case, [(text, i) for i, text in enumerate(texts)], tokenizer
        with torch.device(DEVICE):
            encoder = AutoModel.from_config(AutoConfig.for_model(case.kind, **case.config))
            self._encoder = encoder.to(getattr(torch, case.dtype)).eval()
            self._head = nn.Sequential(nn.Linear(encoder.config.hidden_size, 256), nn.GELU(), nn.Linear(256, 2))
        self._optimizer = torch.optim.AdamW(self._head.parameters(), fused=True)
        self.feed = Feed(self.items, tokenizer, encoder, case.batch_size, max_length=case.max_length, workers=WORKERS)
        lengths = list(map(len, tokenizer(texts, truncation=True, max_length=case.max_length)["input_ids"]))
        self.ways: dict[str, Iterable[Batch]] = {
            "Feed": self.feed,
            "tuned": InTheLoop(self, batch_size=case.batch_size, sampler=torch.randperm(len(texts)).tolist()),
            "bucketed": InTheLoop(self, batch_sampler=buckets(lengths, case.batch_size)),
        }

    def collate(self, items: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
        texts, labels = zip(*items, strict=True)
        # Multiples of 8 suit the attention kernels, and keep their plans few. NumPy is the tokenizer's fast way out.
        options = {"padding": True, "pad_to_multiple_of": 8, "truncation": True, "max_length": self.case.max_length}
        batch = self._tokenizer(list(texts), return_token_type_ids=False, return_tensors="np", **options)
        return {name: torch.from_numpy(values) for name, values in batch.items()}, torch.tensor(labels)

    @torch.no_grad()
    def encode(self, batch: dict[str, Tensor], labels: Tensor) -> Batch:
        batch = {name: values.to(DEVICE, non_blocking=True) for name, values in batch.items()}
        return self._encoder(**batch).last_hidden_state, batch["attention_mask"], labels.to(DEVICE, non_blocking=True)

    def epoch(self, way: str, reads_loss: bool) -> float:
        """Texts per second. Three of the epoch's batches are then checked against the encoder."""
        self.feed.epoch = 0
        seconds, kept = timed(lambda: self._train(self.ways[way], reads_loss))
        for features, mask, labels in kept:
            wanted, wanted_mask, _ = self.encode(*self.collate([self.items[i] for i in labels.tolist()]))
            check(way, [features[mask.bool()]], [wanted[wanted_mask.bool()].float()], self.case.dtype)
        return len(self.items) / seconds

    def _train(self, batches: Iterable[Batch], reads_loss: bool) -> list[Batch]:
        kept, last = [], len(self.feed) - 1
        for step, (features, mask, labels) in enumerate(batches):
            pooled = (features * mask[..., None]).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)
            loss = F.cross_entropy(self._head(pooled), labels % 2)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            if reads_loss or step == last:
                loss.item()
            if step in (0, last // 2, last):
                kept.append((features, mask, labels))
        return kept


def run_case(name: str, wait: Callable[[], None], corpus: Path, tokenizer: str, epochs: int, read_loss: bool) -> None:
    bench = Bench(CASES[name], corpus.read_text().split("\n\n"), AutoTokenizer.from_pretrained(tokenizer))
    with bench.feed:
        for way in bench.ways:
            bench.epoch(way, read_loss)
        wait()
        rates = {way: max(bench.epoch(way, read_loss) for _ in range(epochs)) for way in bench.ways}
    figures = ", ".join(f"{way} {rate:,.0f}" for way, rate in rates.items())
    gains = ", ".join(f"{rates['Feed'] / rates[way]:.2f}x {way}" for way in ("tuned", "bucketed"))
    print(f"{name}, {len(bench.items):,} texts: texts/s {figures}; {gains}")


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--tokenizer", default="google-bert/bert-base-uncased", help="Its name, or a folder.")
@click.option("--epochs", default=1, help="The best of this many is reported.")
@click.option("--read-loss", is_flag=True, help="Call loss.item() in each step, as a progress bar does.")
def main(cases: tuple[str, ...], **options: Any) -> None:
    print(hardware(), flush=True)
    take_turns(partial(run_case, name, **options) for name in cases or CASES)


if __name__ == "__main__":
    main()
