"""The Triton kernels against torch's layers. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from interpreter import DEVICE, INTERPRETED, on_a_gpu_or_interpreted, run_interpreted

kernels = pytest.importorskip("stepline.nn.branches.conv_kernels")


@pytest.fixture(autouse=True)
def exact_arithmetic(monkeypatch):
    if INTERPRETED:  # The interpreter's loop bounds are arrays of one element, which NumPy 2.4 will not make ints.
        bound = lambda value: value.handle.data.item() if hasattr(value, "handle") else value  # noqa: E731
        monkeypatch.setattr(kernels, "range", lambda *values: range(*map(bound, values)), raising=False)
        monkeypatch.setattr(kernels, "_ROWS", 16)
        monkeypatch.setattr(kernels, "_PROGRAMS", 4)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_the_kernels_pass_in_the_interpreter():
    run = run_interpreted(__file__)
    assert run.returncode == 0, run.stdout


@on_a_gpu_or_interpreted
@pytest.mark.parametrize(
    ("shape", "kernel", "padding", "window", "activation"),
    [
        ((19, 17, 1, 21), (5, 17, 1, 4), (0, 0), (1, 18), "tanh"),
        ((3, 1, 12, 13), (6, 1, 3, 4), (0, 0), (2, 2), "relu"),
        ((2, 3, 9, 8), (3, 3, 2, 3), (1, 2), (3, 4), "sigmoid"),
        ((2, 16, 6, 6), (2, 16, 1, 1), (0, 0), (2, 2), None),
    ],
)
def test_outputs_and_gradients_equal_the_layers(shape, kernel, padding, window, activation):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(size, device=DEVICE).div(3).requires_grad_() for size in (shape, kernel, kernel[:1]))
    full = F.conv2d(x, weight, bias, padding=padding)
    expected = F.max_pool2d(getattr(torch, activation)(full) if activation else full, window)
    found = kernels.conv_pool(x, weight, bias, padding, window, activation)
    seed = torch.randn_like(expected)
    transposed = kernels.conv_pool(kernels.ToChannelsLast.apply(x), weight, bias, padding, window, activation)
    results = [(y, torch.autograd.grad(y, (x, weight, bias), seed)) for y in (found, transposed, expected)]
    torch.testing.assert_close(results[:2], results[2:] * 2, rtol=1e-4, atol=1e-4)

    x, weight, bias = x.detach(), weight.detach(), bias.detach()
    assert kernels.precision_of(x, weight, padding) == "tf32x3"
    for two in (x[:2], kernels.ToChannelsLast.apply(x[:2])):
        direct = kernels.conv_pool(two, weight, bias, padding, window, activation, "tf32x3")
        torch.testing.assert_close(direct, expected[:2], rtol=1e-5, atol=1e-5)


@on_a_gpu_or_interpreted
@pytest.mark.parametrize("shape", [(2, 70, 130), (3, 5, 9, 8), (2, 1, 4)])
def test_transposing_changes_the_layout_alone(shape):
    transposed = kernels.ToChannelsLast.apply(x := torch.randn(shape, device=DEVICE))
    assert torch.equal(transposed, x)
    assert transposed.movedim(1, -1).is_contiguous()


@on_a_gpu_or_interpreted
def test_the_direct_kernel_rounds_to_tf32_and_keeps_nan_in_its_own_sample():
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(size, device=DEVICE) for size in ((3, 9, 1, 7), (3, 9, 1, 4), (3,)))
    rounded = F.conv2d(kernels._to_tf32(x), kernels._to_tf32(weight), bias)
    expected = F.max_pool2d(rounded.relu(), (1, 4))
    x.view(torch.int32)[1, 0, 0, 0], expected[1] = 0x7FFFFFFF, torch.nan
    found = kernels.direct_conv_pool(x, weight, bias, (1, 4), True, "tf32")
    torch.testing.assert_close(found, expected, equal_nan=True)


@on_a_gpu_or_interpreted
def test_nan_infinity_and_ties_go_as_in_torch():
    nan, inf = float("nan"), float("inf")
    full = torch.tensor([[1, nan, 2], [-inf, -inf, -inf], [3, 3, 1], [0, inf, inf]], device=DEVICE).view(1, 4, 1, 3)
    pooled, winners = kernels.pool(full, full.new_zeros(4), (1, 3), None)
    torch.testing.assert_close(
        (pooled, winners.long()), F.max_pool2d(full, (1, 3), return_indices=True), equal_nan=True
    )


@on_a_gpu_or_interpreted
def test_in_half_precision_the_first_of_those_that_round_alike_wins():
    full = torch.tensor([1, 5, 6], device=DEVICE, dtype=torch.float16).view(1, 1, 1, 3)
    assert kernels.pool(full, full.new_zeros(1), (1, 3), "tanh")[1].item() == 1
