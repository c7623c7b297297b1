"""The strongest stock baseline: each step under `torch.compile`, in 16-step graphs on two streams, sorted by length.

It runs in a process for each chain of models, so that they all compile side by side.
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing import get_context
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import baselines
import torch
import torch._inductor.config
from matrix_rows import Row
from timing import timed
from torch import Tensor

_models: list[Any] = []


class CompiledBaseline:
    def __init__(self, row: Row) -> None:
        self._process = ProcessPoolExecutor(1, get_context("spawn"))
        # Like the other baselines, it runs without MPS.
        with patch.dict(os.environ, {"CUDA_MPS_PIPE_DIRECTORY": os.devnull}):
            self._compiling = self._process.submit(_compile, row)

    def wait(self) -> None:
        wait([self._compiling])

    def run(self, row: Row) -> tuple[float, list[Tensor], str]:
        """The seconds, the outputs and the sizes. `row` must have the models of the first."""
        self._compiling.result()
        with tempfile.NamedTemporaryFile() as file:
            seconds, facts = self._process.submit(_run, row, file.name).result()
            joined, lengths = torch.load(file.name)
        return seconds, list(joined.split(lengths)), facts

    def close(self) -> None:
        self._process.shutdown()


def _compile(row: Row) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = row.tf32
    torch._dynamo.config.recompile_limit = 32
    torch._inductor.config.compile_threads = 1
    for model in baselines.models_of(row):
        _models.append(SimpleNamespace(initial_state=model.initial_state, step=torch.compile(model.step, dynamic=True)))
    baselines.Graphed(_models, row.token_queries(), 72, overlap=True, chunk=3)
    torch.cuda.empty_cache()


def _run(row: Row, path: str) -> tuple[float, str]:
    work, facts = baselines.best_graphs(_models, row.token_queries(), row, overlap=True)
    seconds, outputs = timed(work)
    torch.save((torch.cat(outputs), [len(output) for output in outputs]), path)
    del work
    torch.cuda.empty_cache()
    return seconds, facts
