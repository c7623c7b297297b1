"""The Triton kernels against float64: on a GPU, and without one in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from kernel_cases import MODULES, TOLERANCE, Case, error

pytest.importorskip("triton")

from triton import knobs
from triton.runtime import interpreter

from stepline.workers.kernels import gpu
from stepline.workers.kernels.overlap import Overlap
from stepline.workers.kernels.tiles import THIN_TILE, WIDE_TILES, Card

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the infinities fed in here.


@pytest.fixture(params=["cpu" if knobs.runtime.interpret else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.skipif(knobs.runtime.interpret, reason="this is the interpreted run")
def test_all_of_these_pass_in_the_interpreter():
    # In a process of its own, because the interpreter leaves Triton unable to compile.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert " passed" in run.stdout


def mend_interpreter(monkeypatch):
    patch_tensor = interpreter._patch_lang_tensor

    def with_working_index(tensor, scope):  # Triton 3.6 calls int() on an array, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_working_index)


@pytest.fixture(params=["descriptors", "pointers"])
def backend(request, device, monkeypatch):
    """Makes a backend that takes every layer, however small."""
    hopper, shared_bytes, overlap = request.param == "descriptors", 227 * 1024, None
    if device == "cpu":
        mend_interpreter(monkeypatch)
    else:
        if torch.cuda.get_device_capability() < (9 if hopper else 8, 0):
            pytest.skip("this GPU is too old")
        shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
        overlap = Overlap(torch.device(device)) if hopper else None
    monkeypatch.setattr(gpu, "beats_plain", lambda *product: True)
    return lambda tf32=False: gpu.GpuLayers(Card(132, shared_bytes, 2**20, hopper), overlap, tf32, 0)


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request, device):
    if device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("the interpreter's bfloat16 product is wrong")
    return request.param


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(("batch", "inputs", "width", "bias"), [(3, 136, 24, True), (67, 8, 13, False)])
def test_each_kind_matches_float64(backend, device, dtype, kind, batch, inputs, width, bias):
    case = Case(kind, batch, inputs, width, dtype, device, bias)
    assert error(case.by_backend(backend()), case.exact()) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("kind", "batch", "inputs", "width"),
    [("lstm_cell", 3, 136, 24), ("gru_cell", 33, 5, 13), ("rnn_tanh_cell", 2, 8, 13)],
)
def test_many_steps_match_float64(backend, device, dtype, kind, batch, inputs, width):
    case, xs = Case(kind, batch, inputs, width, dtype, device), torch.randn(3, batch, inputs).to(device, dtype)
    assert error(case.steps_by_backend(backend(), xs), case.exact_steps(xs)) < 2 * TOLERANCE[dtype]


def test_each_tile_matches_float64(backend, device, dtype, monkeypatch):
    terms = 2 if dtype == torch.float32 else 1
    case = Case("lstm_cell", 130, 72, 40, dtype, device)
    for tile in [THIN_TILE[terms], *WIDE_TILES[terms]]:
        monkeypatch.setattr(gpu, "choose_tile", lambda *product, tile=tile: tile._replace(stages=2))
        assert error(case.by_backend(backend()), case.exact()) < TOLERANCE[dtype], tile


VIEWS = {
    "transposed": lambda t: t.T.contiguous().T,
    "part of wider rows": lambda t: torch.cat([t, t * torch.nan], 1)[:, : t.shape[1]],
    "odd offset": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    "every other column": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "one row for all": lambda t: t[:1].expand_as(t),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_rightly(backend, device, dtype, view):
    case = Case("lstm_cell", 5, 24, 16, dtype, device)
    case.x, case.state = VIEWS[view](case.x), tuple(map(VIEWS[view], case.state))
    assert error(case.by_backend(backend()), case.exact()) < TOLERANCE[dtype]


@pytest.mark.parametrize("kind", ["lstm_cell", "gru_cell", "rnn_relu_cell"])
def test_a_nan_or_an_infinity_stays_in_its_row(backend, device, dtype, kind):
    case = Case(kind, 5, 24, 16, dtype, device)
    clean = case.by_backend(backend())
    case.x[1, 0], case.state[0][3, -1] = torch.nan, torch.inf
    got = case.by_backend(backend())
    assert got[1].isnan().all()
    assert torch.equal(got[::2], clean[::2])


@pytest.mark.parametrize("kind", ["lstm_cell", "gru_cell", "linear"])
def test_an_infinite_input_saturates_as_in_torch(backend, device, kind):
    case = Case(kind, 2, 24, 16, device=device)
    case.x[0, 3] = -torch.inf
    torch.testing.assert_close(case.by_backend(backend()), case.by_module(), equal_nan=True)


def test_float32_is_exact_for_rows_of_any_size(backend, device):
    case = Case("linear", 9, 300, 40, device=device, bias=False)
    case.x *= torch.logspace(-24, 32, 9, device=device)[:, None]
    assert error(case.by_backend(backend()), case.exact()) < 1e-6


def test_float32_is_exact_for_features_of_any_size(backend, device):
    case = Case("lstm_cell", 3, 40, 16, device=device)
    sizes = torch.logspace(-15, 15, 40, device=device)
    case.x *= sizes
    case.module.weight_ih /= sizes
    case.module.weight_ih[:, -1] = 0
    assert error(case.by_backend(backend()), case.exact()) < 1e-6


def test_float32_is_exact_for_tiny_activations(backend, device):
    case = Case("lstm_cell", 3, 24, 16, device=device, bias=False)
    case.x, case.state = case.x * 1e-6, tuple(part * 1e-6 for part in case.state)
    assert error(case.by_backend(backend()), case.exact()) < 1e-6


def test_float32_error_does_not_grow_with_depth(backend, device):
    case = Case("linear", 2, 8192, 32, device=device)
    case.x.abs_(), case.module.weight.abs_()
    assert error(case.by_backend(backend()), case.exact()) < 2e-6


def test_tf32_keeps_one_term(backend, device):
    case = Case("lstm_cell", 3, 40, 16, device=device)
    assert 1e-5 < error(case.by_backend(backend(tf32=True)), case.exact()) < 1e-3
