"""Time an encoder on inputs of mixed lengths. It has random weights, which cost the same as trained ones.

\b
stage  per: batch against per: query, each after one pass to warm up
feed   Feed against a DataLoader with the encoder in the loop, in their first and second epochs
"""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
import torch.nn.functional as F
from timing import hardware, timed
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from stepline import Feed, Pipeline, Stage

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE, TOLERANCE = (torch.bfloat16, 0.05) if DEVICE == "cuda" else (torch.float32, 1e-4)
MAX_LENGTH, WORDS, WORKERS = 256, 30_000, 4
# The sizes in which each differs from BERT-base, and Feed's batch size.
MODELS = {"bert": ({}, 64), "minilm": ({"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}, 32)}


class Embedder(nn.Module):
    """The mean of an encoder's features. It runs under `per: query` too, where there are no lengths."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, xs: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is None:
            return self.encoder(xs).last_hidden_state.mean(1, keepdim=True, dtype=torch.float32)
        real = torch.arange(xs.shape[1], device=xs.device) < lengths[:, None]
        return mean(self.encoder(xs, attention_mask=real).last_hidden_state, real)


def mean(features: Tensor, mask: Tensor) -> Tensor:
    return (features * mask[..., None]).sum(1, dtype=torch.float32) / mask.sum(1, keepdim=True)


def make_queries(count: int) -> list[np.ndarray]:
    """About 70 tokens long on average, as paragraphs are."""
    draws = np.random.default_rng(0)
    return [draws.integers(1, WORDS, int(n)) for n in draws.lognormal(3.9, 0.9, count).clip(4, MAX_LENGTH)]


def check(found: Tensor, expected: Tensor) -> None:
    if not (error := ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()) <= TOLERANCE:
        raise click.ClickException(f"a result is wrong, by {error:.1e}")


def time_stages(encoder: nn.Module, queries: list[np.ndarray]) -> str:
    rates, outputs, alone = {}, {}, max(1, len(queries) // 50)
    for per, some in (("query", queries[:alone]), ("batch", queries)):
        # cuDNN's attention would build a plan for each new length, which would be most of the time of per: query.
        stage = Stage(Embedder(encoder), per=per, takes="int64")
        with mock.patch.dict(os.environ, TORCH_CUDNN_SDPA_DEPRIORITIZED="1"), Pipeline([stage]) as pipe:
            list(pipe.map(some))
            seconds, results = timed(lambda: list(pipe.map(some)))  # noqa: B023
            rates[per], outputs[per] = len(some) / seconds, torch.stack(results[:alone]).view(alone, -1)
            (report,) = pipe.report().stages
    check(outputs["batch"], outputs["query"])
    return (
        f"queries/s per: batch {rates['batch']:,.0f}, per: query {rates['query']:,.0f}; "
        f"{rates['batch'] / rates['query']:.1f}x; graphs {report.graphs}, padding {1 - report.occupancy:.0%}"
    )


def time_feed(encoder: nn.Module, queries: list[np.ndarray], batch_size: int) -> str:
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0")
    items = [(" ".join(f"w{word}" for word in query), i) for i, query in enumerate(queries)]
    head = nn.Sequential(nn.Linear(encoder.config.hidden_size, 256), nn.GELU(), nn.Linear(256, 2)).to(DEVICE)
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)

    def collate(batch: list[tuple[str, int]]) -> tuple[Tensor, ...]:
        texts, labels = zip(*batch, strict=True)
        tokens = tokenizer(list(texts), padding=True, pad_to_multiple_of=8, return_tensors="np")
        return torch.from_numpy(tokens["input_ids"]), torch.from_numpy(tokens["attention_mask"]), torch.tensor(labels)

    def encode(batches: Iterable[tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, ...]]:
        for batch in batches:
            ids, mask, labels = (each.to(DEVICE, non_blocking=True) for each in batch)
            yield encoder(ids, attention_mask=mask).last_hidden_state, mask, labels

    def train(batches: Iterable[tuple[Tensor, ...]]) -> Tensor:
        for features, mask, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(head(pooled := mean(features, mask)), labels % 2).backward()
            optimizer.step()
        return pooled.cpu()

    train(encode([collate(items[:2])]))  # Neither way should pay for this process's first kernels.
    options: dict[str, Any] = {"num_workers": WORKERS, "persistent_workers": True, "pin_memory": DEVICE == "cuda"}
    loader = DataLoader(items, batch_size, collate_fn=collate, multiprocessing_context="fork", **options)
    plain = [timed(lambda: train(encode(loader))) for _ in range(2)]
    start_up, feed = timed(partial(Feed, items, tokenizer, encoder, batch_size, False, MAX_LENGTH, workers=WORKERS))
    with feed:
        fed = [timed(lambda: train(feed)) for _ in range(2)]
    check(fed[1][1], plain[1][1])
    epochs = [
        f"{name} epoch: Feed {len(items) / ours:,.0f}, DataLoader {len(items) / theirs:,.0f}; {theirs / ours:.2f}x"
        for name, (ours, _), (theirs, _) in zip(("first", "second"), fed, plain, strict=True)
    ]
    return "\n  ".join([f"Feed starts in {start_up:.1f} s. Texts/s:", *epochs])


@click.command(help=__doc__)
@click.argument("rows", nargs=-1, type=click.Choice(["stage", "feed"]))
@click.option("--model", default="bert", type=click.Choice(list(MODELS)))
@click.option("--count", default=12_800, help="The queries or texts.")
def main(rows: tuple[str, ...], model: str, count: int) -> None:
    print(f"{hardware()}, {model}, {DTYPE}")
    sizes, batch_size = MODELS[model]
    with torch.device(DEVICE):
        encoder = AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).to(DTYPE).eval().requires_grad_(False)
    queries = make_queries(count)
    if "stage" in rows or not rows:
        print(time_stages(encoder, queries), flush=True)
    if "feed" in rows or not rows:
        print(time_feed(encoder, queries, batch_size))


if __name__ == "__main__":
    main()
