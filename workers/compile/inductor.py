"""The compiler's process: `python -m stepline.workers.compile.inductor`, with its work pickled on stdin.

It is a process of its own so that a running stage never waits for it, and never imports Inductor. It sees shapes
alone, never a model's weights.
"""

import fcntl
import os
import pickle
import select
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import cpp_extension

from stepline.workers.checks.tolerance import coarsest, row_distances, tolerance
from stepline.workers.compile.graph import Node, Scope, Size
from stepline.workers.compile.piece import Piece
from stepline.workers.torch_internals import compile_ahead

aten = torch.ops.aten

# The rows for which kernels are tuned. They run on any number.
_TUNED_ROWS = {"cuda": 256, "cpu": 32}
_TUNED_BYTES = 2**28
_CHECKED_ROWS = 1, 7
_OPTIONS = {
    "aot_inductor.embed_kernel_binary": True,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "cpp.dynamic_threads": True,
    "compile_threads": 1,
}


def main() -> None:
    threading.Thread(target=_end_with_worker, args=[os.dup(1)], daemon=True).start()
    os.dup2(2, 1)
    device, work = pickle.load(sys.stdin.buffer)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        _stand_in_for_a_toolkit(work[0][1].parent.with_name("cuda"))
    # Other processes may want the same pieces. Take those that are free first, and then wait for the rest.
    for flags in (fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_EX):
        for piece, library in work:
            with library.with_suffix(".lock").open("w") as lock:
                try:
                    fcntl.flock(lock, flags)
                except BlockingIOError:
                    continue
                if not library.exists():
                    _build(piece, library, device)


def _end_with_worker(pipe: int) -> None:
    """Once nothing can read the pipe, the worker has died. End this process and the C++ compilers that it runs."""
    (poll := select.poll()).register(pipe, select.POLLERR)
    poll.poll()
    os.killpg(0, signal.SIGKILL)


def _build(piece: Piece, library: Path, device: torch.device) -> None:
    folder = library.with_suffix(".build")
    shutil.rmtree(folder, ignore_errors=True)  # A compiler that was stopped leaves it behind.
    folder.mkdir()
    try:
        largest = max(node.row_bytes for node in piece.nodes)
        tuned = max(8, min(_TUNED_ROWS[device.type], _TUNED_BYTES // largest))
        rows = torch.export.Dim("rows", min=1, max=piece.most_rows)
        shapes = [_dynamic_sizes(node, steps, rows) for node, steps in piece.input_types()]
        arguments = tuple(_sample(piece, tuned, device))
        exported = torch.export.export(_Module(piece), arguments, dynamic_shapes=(tuple(shapes),), strict=False)
        # Left to itself, Inductor would try each of the CPU's instruction sets in a new process, for half a minute.
        options = _OPTIONS | {"cpp.vec_isa_ok": device.type == "cpu"}
        # The GPU's own exponential is much quicker, and its error is far below a 16-bit float's rounding.
        options["use_fast_math"] = all(node.dtype.itemsize <= 2 for node in piece.nodes if node.dtype.is_floating_point)
        built = compile_ahead(exported.module(), arguments, folder / library.name, options)
        piece.load(built, device)
        _check(piece, device)
        with built.open("rb") as file:
            os.fsync(file.fileno())  # Loading half a library would crash every later run.
        built.replace(library)
    finally:
        shutil.rmtree(folder)


class _Module(nn.Module):
    def __init__(self, piece: Piece) -> None:
        super().__init__()
        self._piece = piece
        for node in piece.nodes:
            if node.op is aten.bmm.default:  # Inductor would call a library for it, and fuse nothing across that.
                node.op = lambda a, b: (a[..., None].float() * b[:, None]).sum(2).to(a.dtype)

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        rows = next(
            (value.shape[dim] // steps - size.fixed) // size.per_row
            for value, (node, steps) in zip(values, self._piece.input_types(), strict=True)
            for dim, size in enumerate(node.shape or ())
            if isinstance(size, Size)
        )
        results = self._piece.interpret(Scope(rows), list(values))
        # A result must not share memory with an input or with another result.
        return tuple(result.clone(memory_format=torch.contiguous_format) for result in results)


def _dynamic_sizes(node: Node, steps: int, rows: Any) -> dict[int, Any]:
    sizes = {dim: size for dim, size in enumerate(node.shape or ()) if isinstance(size, Size)}
    return {
        dim: rows if (size, steps) == (Size(1), 1) else steps * size.per_row * rows + size.fixed
        for dim, size in sizes.items()
    }


def _sample(piece: Piece, rows: int, device: torch.device) -> list[Tensor]:
    """Floats that a logarithm accepts, and integers that can be divided by."""
    values = []
    for node, steps in piece.input_types():
        shape = [
            steps * (each.per_row * rows + each.fixed) if isinstance(each, Size) else each for each in node.shape or ()
        ]
        noise = torch.rand(shape, device=device)
        if node.dtype == torch.bool:
            scaled = noise < 0.5
        else:
            scaled = noise * 0.8 + 0.1 if node.dtype.is_floating_point else noise * 4 + 1
        values.append(scaled.to(node.dtype))
    return values


def _check(piece: Piece, device: torch.device) -> None:
    """Compiled code rounds less often, so it may flip a near tie. Most rows must agree."""
    limit = tolerance(coarsest(*(node.dtype for node in piece.nodes))) * piece.steps
    for rows in _CHECKED_ROWS:
        agreeing = []
        for _ in range(max(_CHECKED_ROWS) // rows):
            values = _sample(piece, rows, device)
            for wanted, found in zip(piece.interpret(Scope(rows), values), piece(Scope(rows), values), strict=True):
                if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
                    raise RuntimeError("the compiled code gave results of another type")
                agreeing.append(row_distances([wanted], [found]) <= limit)
        outputs = len(agreeing) * rows // max(_CHECKED_ROWS)
        if any(torch.cat(agreeing[i::outputs]).float().mean() < 0.5 for i in range(outputs)):
            raise RuntimeError("the compiled code gave other results")


def _stand_in_for_a_toolkit(home: Path) -> None:
    """AOTInductor wants a CUDA toolkit, which most installations lack, for a few headers and the driver's short name.

    Triton ships those headers. Three of them need more than it ships, and go unused, so empty files hide them.
    """
    from triton.backends.nvidia import driver

    for folder in ("include", "lib64"):
        (home / folder).mkdir(parents=True, exist_ok=True)
    for header in ("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h"):
        (home / "include" / header).open("a").close()
    (link := home / f"lib64/{os.getpid()}").symlink_to(Path(driver.libcuda_dirs()[0], "libcuda.so.1"))
    link.replace(home / "lib64/libcuda.so")
    cpp_extension.CUDA_HOME, os.environ["CPLUS_INCLUDE_PATH"] = (
        str(home),
        str(Path(driver.__file__).with_name("include")),
    )


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")
