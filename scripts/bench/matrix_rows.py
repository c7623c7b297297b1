"""The rows of the benchmark matrix: what each runs, beside what, and how much faster it should be."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import architectures
import workloads

BASELINES = {
    "eager": "eager in series",
    "series": "graphs in series",
    "streams": "graphs on two streams",
    "compiled": "compiled, on two streams",
    "cudnn": "cuDNN, whole sequences",
    "cudnn-graphs": "cuDNN, in graphs",
    "cudnn-streams": "cuDNN, graphs on two streams",
}
BEST_CUDNN, BEST_HAND_SET = "the fastest cuDNN", "the best hand-set"
VARIETY_MEAN = 1.6


@dataclass(frozen=True)
class Row:
    """The defaults are the reference workload."""

    name: str
    title: str
    targets: Mapping[str, float]
    """The least speed-up over a baseline, or over the best of several."""
    baselines: tuple[str, ...] = ("series", "streams", "compiled")
    """The first one's outputs are those that all other runs must give."""
    layers: tuple[int, ...] = (3, 3)
    width: int = 1024
    cell: str = "lstm"
    architecture: Mapping[str, Any] | None = None
    """The arguments of `architectures.link`, for a pair of those models in place of a chain of cells."""
    dtype: str = "bfloat16"
    tf32: bool = False
    queries: int = 4096
    lengths: tuple[int, int] = (100, 1000)
    slots: int | None = 64
    """Also the baselines' batch size. With None, stepline has its defaults and each baseline its best size."""
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Other settings to time stepline with."""
    lazy: bool = False
    """stepline gets the queries from an iterator, and so copies each as it reads it."""
    host_bound: bool = False
    """Such rows run apart from the others, whose idle pipelines would take turns with them for the GIL."""

    @property
    def stages(self) -> int:
        return 2 if self.architecture else len(self.layers)

    def models(self, for_baseline: bool = False) -> tuple[Any, list[dict[str, Any]]]:
        """The function that makes the row's models, and each one's arguments. Graphs need buffers in place of `kv`."""
        if self.architecture is None:
            factory, shape = workloads.link, {"layers": self.layers, "width": self.width, "cell": self.cell}
        else:
            factory, shape = architectures.link, {**self.architecture, **({"buffers": True} if for_baseline else {})}
        return factory, [{"index": index, **shape} for index in range(self.stages)]

    def token_queries(self) -> list[Any]:
        if self.architecture:
            return architectures.token_queries(self.queries, self.lengths[1])
        return workloads.token_queries(self.queries, *self.lengths)

    @property
    def label(self) -> str:
        return self.title.format(queries=self.queries)

    def shrunk(self) -> "Row":
        """Small enough for a CPU."""
        architecture = self.architecture and {**self.architecture, "shrink": 12}
        return replace(self, width=self.width // 32, architecture=architecture, queries=24, lengths=(3, 20))


class Script(NamedTuple):
    """A row that has a script of its own."""

    file: str
    target: str
    small_options: str


def _variety(name: str, title: str, **shape: Any) -> Row:
    return Row(
        f"variety-{name}", title, {"series": 1.0}, **{"baselines": ("series", "compiled"), "queries": 1024, **shape}
    )


def _untuned(name: str, title: str, **shape: Any) -> Row:
    return Row(f"untuned-{name}", title, {"series": 1.0}, **shape)


def _own(name: str, title: str, queries: int, targets: tuple[float, ...], **architecture: Any) -> list[Row]:
    """A pair of `architectures`, at 64 slots and, given a second target, with defaults."""
    sizes = zip((64, None), ("64", "defaults"), ("64 slots", "defaults"), targets, strict=False)
    return [
        Row(f"own-{name}-{end}", f"{title}, {size}", {"compiled": target}, ("compiled",), architecture=architecture,
            queries=queries, slots=slots)
        for slots, end, size, target in sizes
    ]  # fmt: skip


_REFERENCE = {"series": 2.0, "streams": 1.5}
_CUDNN: dict[str, Any] = {
    "baselines": ("cudnn", "cudnn-graphs", "cudnn-streams", "compiled"),
    "cell": "nn.LSTM",
    "queries": 1024,
}
_LARGE: dict[str, Any] = {"baselines": ("series", "compiled"), "queries": 32768, "slots": None}
_SHORT: dict[str, Any] = {"lengths": (5, 40), "queries": 16384, "host_bound": True}
_GRID = [(512, 32), (1024, 16), (1024, 32), (2048, 16)]

ROWS = [
    Row("reference-64-bf16", "Reference, 64 slots, bfloat16", _REFERENCE),
    Row("reference-64-fp32", "Reference, 64 slots, float32", _REFERENCE, dtype="float32"),
    Row("reference-256-bf16", "Reference, 256 slots, bfloat16", _REFERENCE, slots=256),
    Row("reference-256-fp32", "Reference, 256 slots, float32", _REFERENCE, slots=256, dtype="float32"),
    Row("large-bf16", "{queries:,} queries, bfloat16", {"series": 1.4}, **_LARGE),
    Row("large-fp32", "{queries:,} queries, float32", {"series": 1.8}, dtype="float32", **_LARGE),
    Row("cudnn-fp16", "nn.LSTM stacks, float16", {BEST_CUDNN: 1.3}, dtype="float16", **_CUDNN),
    Row("cudnn-tf32", "nn.LSTM stacks, TF32", {BEST_CUDNN: 1.3}, dtype="float32", tf32=True, **_CUDNN),
    _variety("gru", "GRU cells", cell="gru"),
    _variety("200", "Width 200", width=200),
    _variety("768", "Width 768", width=768),
    _variety("1000", "Width 1000", width=1000),
    _variety("imbalance", "Four cells, then one", layers=(4, 1)),
    _variety("three", "Three stages", layers=(2, 2, 2)),
    _variety("custom", "A cell that cannot be fused", cell="custom", dtype="float16", queries=512),
    Row(
        "defaults",
        "Defaults against hand-set sizes",
        {BEST_HAND_SET: 1 / 1.1},
        baselines=("series", "compiled"),
        slots=None,
        variants={f"slots {slots}, chunk {chunk}": {"slots": slots, "chunk": chunk} for slots, chunk in _GRID},
    ),
    _untuned("gru", "GRU 640, float32, 100 slots", cell="gru", layers=(2, 3), width=640, dtype="float32", slots=100,
             queries=1500, lengths=(20, 400)),
    _untuned("wide", "LSTM 1536, float16, 48 slots", layers=(2, 2), width=1536, dtype="float16", slots=48,
             queries=600, lengths=(50, 600)),
    _untuned("defaults", "LSTM 896, defaults", layers=(3, 4), width=896, slots=None, queries=6000, lengths=(30, 700)),
    Row(
        "parts-pair",
        "Where the gain comes from",
        {},
        baselines=("series", "streams", "compiled", "eager"),
        queries=1024,
        variants={"placement: streams": {"placement": "streams"}, "fuse: off": {"fuse": "off"}},
    ),
    # Here the baseline is max(N, M). The model has the head of 80 outputs, or copying 1024 a step would set its time.
    Row("parts-alone", "One model alone", {}, baselines=("series", "compiled"), layers=(3,), queries=1024),
    *_own("norm-lstm", "LayerNorm LSTM", 2048, (1.4, 1.1), kind="norm-lstm"),
    *_own("mamba", "Mamba", 1024, (4, 4), kind="mamba"),
    *_own("transformer", "Transformer on kv", 512, (10, 10), kind="transformer"),
    *_own("buffers", "Transformer on its own buffers", 512, (1,), kind="transformer", buffers=True),
    *_own("feedback-norm-lstm", "LayerNorm LSTM with feedback", 2048, (1.1, 1.1), kind="norm-lstm", feedback=True),
    *_own("feedback-mamba", "Mamba with feedback", 1024, (1.1, 1.1), kind="mamba", feedback=True),
    *_own("feedback-transformer", "Transformer with feedback", 512, (3, 3), kind="transformer", feedback=True),
    *_own("residual", "Stock cells with residuals and feedback", 4096, (2, 1.6), kind="residual", feedback=True),
    *_own("linear-attention", "Linear attention", 1024, (1, 1), kind="linear-attention"),
    *_own("convolution", "Causal convolutions", 1024, (1, 1), kind="convolution"),
    *_own("llama", "Llama's shape on kv", 512, (1, 1), kind="llama"),
    _variety("short", "Lengths 5 to 40", **_SHORT),
    Row("short-defaults", "Lengths 5 to 40, defaults", {}, baselines=("series", "compiled"), slots=None, **_SHORT),
    Row("short-lazy", "Lengths 5 to 40, defaults, from an iterator", {}, baselines=("series", "compiled"), slots=None,
        lazy=True, **_SHORT),
    _untuned("short", "GRU 768, float32, lengths 2 to 70, defaults", cell="gru", layers=(2, 2), width=768,
             dtype="float32", slots=None, queries=30000, lengths=(2, 70), host_bound=True),
]  # fmt: skip

SCRIPTS = {
    "files": Script(
        "files.py", "with keep: last, within 10% of the Python API", "--queries=64 --full-queries=32 --width=32"
    ),
    "startup": Script("startup.py", "at most 3 s more than a bare process", "--runs=1 --queries=8"),
    "cpu": Script("cpu.py", "as printed with each figure", "--small"),
}
