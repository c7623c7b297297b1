"""The kernels compile for cards that this machine lacks, and the compiled code has what makes it fast."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from compile.kernel_cases import Case

pytest.importorskip("triton")

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from stepline.workers.compile.kernels import attention, eviction, gpu, product, split
from stepline.workers.compile.kernels.tiles import Card
from stepline.workers.hf import sampling_kernel
from stepline.workers.models.kv import PAGE, AttentionLayer

CARDS = {
    80: Card(108, 163 * 1024, 40 * 2**20, 8),
    89: Card(58, 99 * 1024, 48 * 2**20, 8),
    90: Card(132, 227 * 1024, 50 * 2**20, 9),
    100: Card(148, 227 * 1024, 126 * 2**20, 10),
    120: Card(170, 99 * 1024, 96 * 2**20, 12),
}


def pretend_card(monkeypatch, capability):
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)


@pytest.fixture
def compile_for(monkeypatch):
    """Runs a case's launches as compilations only, and returns the kernels. They may use `room` shared memory."""

    def compile_case(capability, case, steps=0, room=None):
        card, kernels = CARDS[capability], []
        room = room or card.shared_bytes
        pretend_card(monkeypatch, capability)
        for kernel in (product.layer, split.join_and_split):

            def compile_only(*args, kernel=kernel, warmup, **options):
                compiled = triton.JITFunction.run(kernel, *args, warmup=True, **options)
                if not warmup:
                    if compiled.metadata.shared > room:  # As Triton's launch does.
                        raise OutOfResources(compiled.metadata.shared, room, "shared memory")
                    kernels.append(compiled)
                return compiled

            monkeypatch.setattr(kernel, "run", compile_only)
        overlap = Mock(is_settled=lambda state: False) if card.hopper else None
        layers = gpu.GpuLayers(card, overlap, tf32=False, neighbours=1)
        if steps:
            outputs = layers.run_steps(case.kind, case.x.repeat(steps, 1), case.state, case.weights)
        else:
            outputs = layers.run(case.kind, case.x, case.state, case.weights)
        return kernels if outputs else None

    return compile_case


@pytest.mark.parametrize(("dtype", "batch"), [(torch.bfloat16, 3), (torch.bfloat16, 1024), (torch.float32, 64)])
@pytest.mark.parametrize("capability", [90, 89, 80, 100, 120])
@pytest.mark.sweep(first=6)
def test_loads_are_pipelined(compile_for, capability, dtype, batch):
    *_, kernel = compile_for(capability, Case("lstm_cell", batch, 200, 520, dtype))
    assert kernel.metadata.num_stages > 1
    ptx = kernel.asm["ptx"]
    assert "cp.async.bulk.tensor" in ptx if CARDS[capability].hopper else "cp.async.cg" in ptx
    assert ptx.count("ld.global.b16") <= 1  # Only the output scales may be read one at a time.


@pytest.mark.parametrize("capability", [89, 90])
def test_many_steps_take_one_large_product_and_one_kernel_for_all_steps(compile_for, capability):
    large, *steps = compile_for(capability, Case("lstm_cell", 64, 256, 1024, torch.float16), steps=16)
    assert len(steps) == 16 and len({kernel.hash for kernel in steps}) == 1
    for kernel in (large, steps[0]):
        assert "ld.global.b16" not in kernel.asm["ptx"]


def test_wide_float32_tiles_fit_sm100(compile_for):
    """With Triton 3.6 and 3.7, the first choice needs more shared memory there than its operands do."""
    assert compile_for(100, Case("lstm_cell", 1024, 1024, 1024))[-1].name == "layer"


@pytest.mark.parametrize("room", [70_000, 10_000])
def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one(compile_for, room):
    case = Case("lstm_cell", 64, 200, 520, torch.float16)
    assert compile_for(90, case)[-1].metadata.shared > room
    assert compile_for(90, case, room=room)[-1].name == "layer"


@pytest.mark.parametrize("steps", [0, 2])
def test_a_layer_is_left_to_torch_if_no_tile_fits(compile_for, steps):
    assert compile_for(90, Case("lstm_cell", 3, 8, 8, torch.float16), steps, room=1000) is None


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


@pytest.mark.parametrize(
    ("capability", "width", "dtype", "steps"),
    [
        (90, 64, torch.bfloat16, 1),
        (89, 256, torch.float32, 16),
        (89, 128, torch.float16, 16),
        (89, 64, torch.float32, 16),
    ],
)
@pytest.mark.sweep(first=2)
def test_attention_fits_the_card_and_reads_its_pages_ahead(monkeypatch, capability, width, dtype, steps):
    pretend_card(monkeypatch, capability)
    kernel, compiled = attention._attend, []
    monkeypatch.setattr(
        kernel,
        "run",
        lambda *args, warmup, **options: compiled.append(triton.JITFunction.run(kernel, *args, warmup=True, **options)),
    )
    qkv = list(torch.zeros(3 * steps, 12, width, dtype=dtype).split([8, 2, 2], 1))
    positions, requests, table = (torch.zeros(shape, dtype=torch.int64) for shape in (3 * steps, 3, (3, 128)))
    layer = AttentionLayer(8, 2, width, dtype, 1.0, None)
    attention.attend(layer, qkv, positions, torch.zeros(1, 128, dtype=torch.uint8), 0, table, requests, PAGE)
    assert compiled[0].metadata.shared <= CARDS[capability].shared_bytes
    assert "cp.async.cg" in compiled[0].asm["ptx"]


def test_the_kernels_for_prompts_and_sampling_compile(monkeypatch):
    pretend_card(monkeypatch, 89)
    compiled = []
    kernels = attention._store_packed, attention._attend_packed, attention._attend_shared, attention._attend
    for kernel in (*kernels, sampling_kernel._draw):

        def compile_only(*args, kernel=kernel, warmup, **options):
            compiled.append(triton.JITFunction.run(kernel, *args, warmup=True, **options))

        monkeypatch.setattr(kernel, "run", compile_only)
    qkv, ones = list(torch.zeros(5, 12, 128, dtype=torch.bfloat16).split([8, 2, 2], 1)), torch.ones(8)
    tiles, table = torch.zeros(2, 2, 4, dtype=torch.int64)
    layer = AttentionLayer(8, 2, 128, torch.bfloat16, 1.0, None, softcap=30.0)
    pool, rows = torch.zeros(1, 128, dtype=torch.uint8), torch.arange(5)
    attention.attend_packed(layer, qkv, tiles, pool, 0, table, PAGE, ones)
    attention.attend(layer, qkv, rows, pool, 0, table, rows, PAGE, ones, rows.int())
    sampling_kernel.draw(torch.zeros(8, 151_936, dtype=torch.bfloat16), ones, None, ones, ones)
    assert len(compiled) == 5
    assert all(kernel.metadata.shared <= CARDS[89].shared_bytes for kernel in compiled)
