"""Each Triton kernel against its plain layer. Without a GPU they run in Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from interpreter import DEVICE, INTERPRETED, on_a_gpu_or_interpreted, run_interpreted

from stepline.workers.hf import layers
from stepline.workers.hf.layers import Attention, Places

kernels = pytest.importorskip("stepline.workers.hf.kernels")

# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16] if INTERPRETED else [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on an array of one element, which NumPy 2.4 refuses."""

    def plain_range(*bounds):
        return range(*(bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in bounds))

    if INTERPRETED:
        monkeypatch.setattr(kernels, "range", plain_range, raising=False)


def random(*shape, dtype):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def assert_near(ours, plain):
    assert torch.equal(ours.isnan(), plain.isnan())
    error = (ours - plain).float().nan_to_num().norm() / plain.float().nan_to_num().norm()
    assert error < (1e-5 if ours.dtype == torch.float32 else 1e-2)


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_the_kernels_pass_in_the_interpreter():
    run = run_interpreted(__file__)
    assert run.returncode == 0, run.stdout


@on_a_gpu_or_interpreted
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "key_heads", "width", "extras"), [(2, 2, 8, 0), (14, 2, 24, 1), (3, 1, 128, 2)])
def test_attention_reads_and_writes_only_its_own_positions(heads, key_heads, width, extras, dtype):
    torch.manual_seed(0)
    rotary, gains = random(80, 2, width, dtype=dtype) / 2, random(heads + key_heads, width, dtype=dtype)
    attention = Attention(heads, key_heads, width, width**-0.5, *[rotary, gains][:extras], eps=1e-3)
    ours = torch.full((5, 2, key_heads, 80, width), torch.nan, dtype=dtype, device=DEVICE)
    plain = ours.clone()
    rows, lengths = torch.tensor([[3, 1, 4, 2], [1, 67, 3, 6]], device=DEVICE)
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths.tolist()])
    for places in (Places(rows.repeat_interleave(lengths), positions, True), Places(rows, lengths, False)):
        qkv = random(len(places.rows), (heads + 2 * key_heads) * width, dtype=dtype)
        qkv[places.rows == 4] = torch.nan  # must not reach the prompts that share its tile
        queries = kernels.store(attention, qkv, places, ours)
        assert_near(queries, layers.store(attention, qkv, places, plain))
        assert_near(ours, plain)
        mixed, sound = kernels.attend(attention, queries, places, ours), places.rows != 4
        assert_near(mixed[sound], layers.attend(attention, queries, places, ours)[sound])


@on_a_gpu_or_interpreted
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_gate_covers_a_row_of_several_blocks(dtype):
    x = random(3, 2200, dtype=dtype)
    assert_near(kernels.activate(SimpleNamespace(gated=True, activation=F.silu), x), F.silu(x[:, :1100]) * x[:, 1100:])
