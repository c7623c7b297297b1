"""One row of the benchmark matrix: its pipelines and baselines, timed in turn and checked against each other."""

import inspect
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import baselines
import torch
from compiled_baseline import CompiledBaseline
from floors import Ceilings
from matrix_rows import BASELINES, BEST_CUDNN, BEST_HAND_SET, Row
from timing import DEVICE, TOLERANCE, Expected, timed
from torch import Tensor

from stepline import Pipeline, Stage

OURS = "stepline"
# The eager loop takes many times longer than all the rest, so it runs only this many batches.
EAGER_BATCHES = 2
# stepline's run is repeated, up to three times, while the runs so far have taken less than this.
REPEAT_SECONDS = 5
# The matrix also runs against release 0.3.0, which has no compiler.
COMPILES = hasattr(Stage("any.py:model").settings, "compile")

Work = Callable[[], list[Tensor]]


class Bench:
    def __init__(self, row: Row, compiled: CompiledBaseline | None) -> None:
        self.row, self._runs, self._compiled = row, {}, compiled
        self._queries = row.token_queries()
        self._steps = sum(query.numel() for query in self._queries)
        self._expected: Expected | None = None
        self.pipes = {name: self._pipeline(**changes) for name, changes in {OURS: {}, **row.variants}.items()}

    def load_models(self) -> None:
        """The baselines' copies."""
        self._models = [] if self.row.architecture and self._compiled else baselines.models_of(self.row)

    def has_defaults(self, name: str) -> bool:
        return name == OURS and self.row.slots is None

    def warm_up(self, name: str) -> None:
        """A pipeline compiles, sizes itself and captures at its first queries."""
        slots = self.row.variants.get(name, {}).get("slots", self.row.slots)
        list(self.pipes[name].map(self._queries[: 2 * slots if slots and not self.row.host_bound else 4096]))

    def runs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.row.tf32
        for name in self.row.baselines:
            self._runs[name] = self._time_eager() if name == "eager" else self._time_baseline(name)
            yield BASELINES[name], self._runs[name]
        for name, pipe in self.pipes.items():
            self._runs[name] = self._time_pipeline(name, pipe)
            yield name, self._runs[name]
        self._expected = None
        torch.cuda.empty_cache()

    def figures(self, ceilings: Ceilings | None) -> dict[str, Any]:
        row, seconds = self.row, {name: run["seconds"] for name, run in self._runs.items()}
        ours = seconds.pop(OURS)
        for best, rivals in ((BEST_CUDNN, row.baselines), (BEST_HAND_SET, row.variants)):
            if best in row.targets:
                seconds[best] = min(seconds[name] for name in rivals)
        speedups = {name: theirs / ours for name, theirs in seconds.items()}
        figures = {
            "title": row.label,
            "queries": row.queries,
            "steps": self._steps,
            "runs": self._runs,
            "speedups": speedups,
        }
        if ceilings and not row.architecture:
            products = 3 if row.dtype == "float32" and not row.tf32 else 1
            slots = max(stage.slots for stage in self.pipes[OURS].report().stages)
            floor = ceilings.floor(self._models, self._steps, slots, products)
            figures["floor"] = {**floor._asdict(), "distance": ours / floor.seconds}
        return figures | {"targets": dict(row.targets)}

    def _pipeline(self, placement: str = "processes", **changes: Any) -> Pipeline:
        row = self.row
        settings = {"device": DEVICE, "dtype": row.dtype, "slots": row.slots or "auto", **changes}
        if COMPILES and settings.get("fuse") != "off":
            settings["compile"] = "on"  # What the default gives once the cache is warm.
        factory, arguments = row.models()
        stages = [Stage(f"{inspect.getfile(factory)}:link", args=args, **settings) for args in arguments]
        return Pipeline(stages, placement=placement, tf32=row.tf32)

    def _time_baseline(self, name: str) -> dict[str, Any]:
        if name == "compiled" and self._compiled:
            seconds, outputs, facts = self._compiled.run(self.row)
        else:
            work, facts = self._baseline(name)
            seconds, outputs = timed(work)
        return {"seconds": seconds, "error": self._check(name, outputs), "facts": facts}

    def _baseline(self, name: str) -> tuple[Work, str]:
        row, models, queries = self.row, self._models, self._queries
        if DEVICE == "cpu":
            return lambda: baselines.eager(models, queries, 8, by_length=True), "the eager loop stands in"
        if name == "cudnn":
            baselines.whole_sequences(models, queries, row.slots)  # Leaves every size of buffer in torch's caches.
            return lambda: baselines.whole_sequences(models, queries, row.slots), f"batch {row.slots}"
        chunks = (32, 64, 128) if name.startswith("cudnn") else None
        return baselines.best_graphs(models, queries, row, name in ("streams", "cudnn-streams"), chunks)

    def _time_eager(self) -> dict[str, Any]:
        size = self.row.slots
        few = self._queries[: EAGER_BATCHES * size]
        baselines.eager(self._models, [query[:4] for query in few], size)
        seconds, outputs = timed(lambda: baselines.eager(self._models, few, size))
        scaled = seconds * self._steps / sum(map(len, few))
        return {
            "seconds": scaled,
            "error": self._check("eager", outputs, len(few)),
            "facts": f"scaled from {len(few)} queries",
        }

    def _time_pipeline(self, name: str, pipe: Pipeline) -> dict[str, Any]:
        times, error = [], 0.0
        while len(times) < 3 and sum(times) < REPEAT_SECONDS:
            seconds, outputs = timed(lambda: list(pipe.map(iter(self._queries) if self.row.lazy else self._queries)))
            times.append(seconds)
            error = max(error, self._check(name, outputs))
            del outputs
        report = pipe.report()
        stages = ", ".join(f"{stage.slots} x {stage.chunk} at {stage.occupancy:.0%}" for stage in report.stages)
        facts = f"runs {' '.join(f'{seconds:.2f}' for seconds in times)}; MPS {report.mps}; slots x chunk {stages}"
        facts += f"; {' + '.join(str(stage.memory_bytes >> 20) for stage in report.stages)} MiB in torch"
        if COMPILES:
            facts += f"; compiled {', '.join(stage.compiled for stage in report.stages)}"
        return {"seconds": statistics.median(times), "error": error, "facts": facts}

    def _check(self, name: str, outputs: list[Tensor], count: int | None = None) -> float | None:
        if self._expected is None:
            self._expected = Expected(outputs, DEVICE, TOLERANCE["float16" if self.row.tf32 else self.row.dtype])
            return None
        return self._expected.check(name, outputs, count)
