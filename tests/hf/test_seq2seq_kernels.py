"""The encoder-decoder's Triton kernels against its plain operations, on a GPU or in Triton's interpreter."""

import pytest
import torch
from interpreter import DEVICE, INTERPRETED, on_a_gpu_or_interpreted, run_interpreted

from stepline.workers.hf.seq2seq import kernels, linear_gelu, ops

SHAPES = [(1, 24, False, torch.float32), (3, 16, True, torch.float32), (5, 64, False, torch.float16)]
ONLY_ON_A_GPU = [(1, 64, True, torch.bfloat16), (20, 128, True, torch.float16), (4, 128, False, torch.float32)]


class RmsNorm(torch.nn.RMSNorm):
    variance_epsilon = 1e-3


def assert_close(found, expected, dtype):
    limit = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    torch.testing.assert_close(found.cpu().double(), expected.double(), atol=limit, rtol=limit)


@on_a_gpu_or_interpreted
@pytest.mark.parametrize(("beams", "width", "has_bias", "dtype"), SHAPES + ONLY_ON_A_GPU * (not INTERPRETED))
def test_attention_reads_and_writes_only_a_querys_own_range(beams, width, has_bias, dtype):
    torch.manual_seed(0)
    heads, capacity = 2, 40
    sources, positions = torch.tensor([150, 1, 9, 17]), torch.tensor([3, 0, -1, 39])
    starts = torch.arange(4).flip(0) * (150 + beams * capacity) + 1
    places = ops.Places(starts, sources, positions, torch.randint(beams, (4, beams, capacity), dtype=torch.uint8))
    pool = torch.full((2, 2, heads, 4 * (150 + beams * capacity) + 1, width), torch.nan, dtype=dtype)
    for start, source, position in zip(starts, sources, positions, strict=True):
        pool[1, :, :, start : start + (source + position * beams) * (position >= 0)].normal_()
    bias, qkv = torch.randn(heads, capacity).to(dtype), torch.randn(4 * beams, 3 * heads * width).to(dtype)

    plain_pool, own_pool = pool.double(), pool.to(DEVICE)
    plain = ops.Attention(plain_pool, places, 0.2, bias.double() if has_bias else None)
    places = ops.Places(*(each.to(DEVICE) for each in places[:4]), is_long=width == 64)
    fused = kernels.Attention(own_pool, places, 0.2, bias.to(DEVICE) if has_bias else None)
    is_live, q = (positions >= 0).repeat_interleave(beams), qkv[:, : heads * width]
    for method, x in (("over_own", qkv), ("over_source", q)):
        found = getattr(fused, method)(1, x.to(DEVICE)).cpu()
        assert found.isfinite().all()
        assert_close(found[is_live], getattr(plain, method)(1, x.double())[is_live], dtype)
    torch.testing.assert_close(own_pool.cpu().double(), plain_pool, atol=0, rtol=0, equal_nan=True)


@on_a_gpu_or_interpreted
@pytest.mark.parametrize(("heads", "width", "has_bias", "dtype"), SHAPES + ONLY_ON_A_GPU * (not INTERPRETED))
def test_the_encoders_attention_keeps_inputs_apart(heads, width, has_bias, dtype):
    torch.manual_seed(0)
    sizes, padding = torch.tensor([150, 128, 41, 41, 9, 2, 1, 1]), torch.zeros(80, dtype=torch.int64)
    positions, lengths = torch.cat([torch.arange(size) for size in sizes]), sizes.repeat_interleave(sizes)
    bias, qkv = torch.randn(heads, 2 * 20 + 1).to(dtype), torch.randn(len(lengths) + 80, 3 * heads * width).to(dtype)
    is_sound = lengths != 9
    qkv[(~is_sound).nonzero()] = qkv[len(lengths) :] = torch.nan

    plain = ops.PackedAttention(positions, lengths, heads, 0.2, bias.double() if has_bias else None)
    tables = (torch.cat([each, padding]).to(DEVICE) for each in (positions, lengths))
    fused = kernels.PackedAttention(*tables, heads, 0.2, bias.to(DEVICE) if has_bias else None)
    found, expected = fused.over_own(0, qkv.to(DEVICE)).cpu(), plain.over_own(0, qkv[: len(lengths)].double())
    assert_close(found[: len(lengths)][is_sound], expected[is_sound], dtype)


@on_a_gpu_or_interpreted
@pytest.mark.parametrize("dtype", [torch.float16] + [torch.bfloat16] * (not INTERPRETED))
def test_the_fused_gelu_is_the_exact_one_but_for_rounding(dtype):
    if not INTERPRETED and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel runs only on Hopper")
    torch.manual_seed(0)
    given = [each.to(dtype) for each in (torch.randn(300, 200), torch.randn(328, 200) / 5, torch.randn(328))]
    given[0][:5] *= 100
    found = linear_gelu.in_one_kernel(*(each.to(DEVICE) for each in given), programs=4).cpu().double()
    expected = ops.linear_gelu(*(each.double() for each in given))
    torch.testing.assert_close(found[5:], expected[5:], atol=4e-5, rtol=torch.finfo(dtype).eps)
    assert_close(found[:5], expected[:5], dtype)


@on_a_gpu_or_interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_norms_and_reductions_of_logits(dtype):
    torch.manual_seed(0)
    x, delta = (torch.randn(3, 40) + 2).to(dtype), torch.randn(3, 40)
    for norm in (torch.nn.LayerNorm(40, 1e-3), RmsNorm(40, 1e-3)):
        for parameter in norm.requires_grad_(False).parameters():
            parameter.copy_(torch.randn(40).to(dtype))
        expected = ops.add_norm(x, delta, norm)
        found = kernels.add_norm(x.to(DEVICE), delta.to(DEVICE), norm.to(DEVICE, dtype))
        assert [each.dtype for each in found] == [torch.float32, dtype]
        assert_close(torch.cat(found), torch.cat(expected), dtype)
    logits = (20 * torch.randn(2, 71 * ops.GROUP)).to(dtype)
    logits[0, :5000] = -torch.inf
    assert_close(kernels.logsumexp(logits.to(DEVICE)), ops.logsumexp(logits), torch.float32)
    assert torch.equal(kernels.peaks(logits.to(DEVICE)).cpu(), ops.peaks(logits))


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_the_kernels_pass_in_the_interpreter():
    result = run_interpreted(__file__)
    assert result.returncode == 0, result.stdout
    assert f"{2 * len(SHAPES) + 3} passed" in result.stdout
