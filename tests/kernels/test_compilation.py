"""The kernels compile for cards that this machine lacks, and the compiled code has what makes it fast."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from kernel_cases import Case

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget

from stepline.workers.kernels import eviction, gpu, product, split
from stepline.workers.kernels.tiles import Card

CARDS = {
    80: Card(108, 163 * 1024, 40 * 2**20, False),
    89: Card(58, 99 * 1024, 48 * 2**20, False),
    90: Card(132, 227 * 1024, 50 * 2**20, True),
    120: Card(170, 99 * 1024, 96 * 2**20, True),
}


@pytest.fixture
def compile_for(monkeypatch):
    """Runs a case's launches as compilations only, and returns the kernels."""

    def compile_case(capability, case, steps=0):
        card, kernels = CARDS[capability], []
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        for kernel in (product.layer, split.join_and_split):

            def compile_only(*args, kernel=kernel, warmup, **options):
                compiled = triton.JITFunction.run(kernel, *args, warmup=True, **options)
                kernels.extend([] if warmup else [compiled])
                return compiled

            monkeypatch.setattr(kernel, "run", compile_only)
        overlap = Mock(is_settled=lambda state: False) if card.hopper else None
        layers = gpu.GpuLayers(card, overlap, tf32=False, neighbours=1)
        if steps:
            case.steps_by_backend(layers, case.x.repeat(steps, 1, 1))
        else:
            case.by_backend(layers)
        return kernels

    return compile_case


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize(("dtype", "batch"), [(torch.bfloat16, 3), (torch.bfloat16, 1024), (torch.float32, 64)])
def test_loads_are_pipelined_and_fit_the_card(compile_for, capability, dtype, batch):
    *_, kernel = compile_for(capability, Case("lstm_cell", batch, 200, 520, dtype))
    assert kernel.metadata.shared <= CARDS[capability].shared_bytes
    ptx = kernel.asm["ptx"]
    assert "cp.async.bulk.tensor" in ptx if CARDS[capability].hopper else "cp.async.cg" in ptx
    assert "ld.global.b16" not in ptx


@pytest.mark.parametrize("capability", [89, 90])
def test_many_steps_take_one_large_product_and_one_kernel_for_all_steps(compile_for, capability):
    large, *steps = compile_for(capability, Case("lstm_cell", 64, 256, 1024, torch.float16), steps=16)
    assert len(steps) == 16 and len({kernel.hash for kernel in steps}) == 1
    for kernel in (large, steps[0]):
        assert kernel.metadata.shared <= CARDS[capability].shared_bytes
        assert "ld.global.b16" not in kernel.asm["ptx"]


def test_batches_and_widths_share_a_compilation(compile_for):
    sizes = [(1, 200, 200), (3, 64, 128), (16, 8, 24), (32, 256, 256)]
    assert len({compile_for(90, Case("gru_cell", *size, torch.float16))[-1].hash for size in sizes}) == 1


def test_only_weights_carry_the_eviction_hint(compile_for):
    (kernel,) = compile_for(90, Case("lstm_cell", 64, 1024, 1280, torch.bfloat16))
    loads = re.findall(r"cp\.async\.bulk\.tensor.*", Path(kernel.metadata.ir_override).read_text())
    hinted = [load for load in loads if "weight_policy" in load]
    assert len(hinted) == len(loads) / 2
    assert "weight_policy" in loads[0]


def test_unrecognised_ptx_is_left_alone():
    assert eviction.with_weight_policy("ld.param.b64 %rd1, [layer_param_0];") is None
