"""The Triton kernels against float64: on a GPU, and without one in Triton's interpreter."""

import pytest
import torch
from compile.kernel_cases import MODULES, TOLERANCE, Case, error
from interpreter import run_interpreted

pytest.importorskip("triton")

from triton import knobs
from triton.runtime import interpreter

from stepline.workers.compile.kernels import cpu, gpu
from stepline.workers.compile.kernels.overlap import Overlap
from stepline.workers.compile.kernels.tiles import SMALLEST_TILE, THIN_TILE, WIDE_TILES, Card

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the infinities fed in here.


@pytest.fixture(autouse=True)
def no_grad():  # The interpreted run reads no conftest.py.
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu" if knobs.runtime.interpret else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.skipif(knobs.runtime.interpret, reason="this is the interpreted run")
@pytest.mark.slow
def test_these_pass_in_the_interpreter(request):
    run = run_interpreted(__file__, share=1 if request.config.getoption("sweeps") else 1 / 4)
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
    return lambda tf32=False: gpu.GpuLayers(Card(132, shared_bytes, 2**20, 9 if hopper else 8), overlap, tf32, 0)


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request, device):
    if device == "cpu" and request.param == torch.bfloat16:
        pytest.skip("the interpreter's bfloat16 product is wrong")
    return request.param


@pytest.mark.parametrize("kind", ["lstm_cell", "gru_cell", "linear"])
def test_a_residual_is_added_in_the_same_kernel(backend, device, kind):
    case = Case(kind, 5, 24, 24, torch.float16, device)
    *outputs, total = backend().run(kind, case.x, case.state, case.weights, case.x)
    assert error(torch.cat(outputs, 1), case.exact()) < TOLERANCE[torch.float16]
    assert error(total, case.exact()[:, :24] + case.x) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize(("batch", "inputs", "width", "bias"), [(3, 136, 24, True), (67, 8, 13, False)])
@pytest.mark.sweep(on_a_gpu=30)  # Each case compiles a kernel. These are the ones with descriptors.
def test_each_kind_matches_float64(backend, device, dtype, kind, batch, inputs, width, bias):
    case = Case(kind, batch, inputs, width, dtype, device, bias)
    assert error(case.by_backend(backend()), case.exact()) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("kind", "batch", "inputs", "width"),
    [("lstm_cell", 3, 136, 24), ("gru_cell", 33, 5, 13), ("rnn_tanh_cell", 2, 8, 13)],
)
@pytest.mark.sweep(on_a_gpu=12)
def test_many_steps_match_float64(backend, device, dtype, kind, batch, inputs, width):
    case, xs = Case(kind, batch, inputs, width, dtype, device), torch.randn(3, batch, inputs).to(device, dtype)
    assert error(case.steps_by_backend(backend(), xs), case.exact_steps(xs)) < 2 * TOLERANCE[dtype]


@pytest.mark.slow
def test_each_tile_matches_float64(backend, device, dtype, monkeypatch):
    terms = 2 if dtype == torch.float32 else 1
    for tile in [THIN_TILE[terms], *WIDE_TILES[terms], SMALLEST_TILE]:
        # The interpreter runs one block after another, so it gets two rows of blocks at most.
        case = Case("lstm_cell", 130 if device == "cuda" else min(tile.rows + 2, 66), 72, 40, dtype, device)
        if dtype == torch.float32:  # These rows are computed again in plain float32.
            case.x[[10, -1], 0], case.module.weight_ih[1:, 0] = 1e12, 0
        monkeypatch.setattr(gpu, "tiles_to_try", lambda *product, tile=tile: [tile._replace(stages=2)])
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


def test_float32_error_does_not_grow_with_depth(backend, device):
    case = Case("linear", 2, 8192, 32, device=device)
    case.x.abs_(), case.module.weight.abs_()
    assert error(case.by_backend(backend()), case.exact()) < 2e-6


def test_tf32_keeps_one_term(backend, device):
    case = Case("lstm_cell", 3, 40, 16, device=device)
    assert 1e-5 < error(case.by_backend(backend(tf32=True)), case.exact()) < 1e-3


def sizes(like, low, high):
    """Random powers of ten, in the shape of `like`."""
    return 10 ** torch.empty_like(like).uniform_(low, high)


def ignored_huge_input(x, w):
    x[:, 3], w[::2, 3], w[1::4, 3] = torch.logspace(4, 30, len(x)), 0, 1e-12


def difference_beside_a_huge_input(x, w):
    """Two inputs that split to the same terms give exactly 0, where the right answer is 1e-4."""
    x[:, 0], x[:, 1], x[:, 2], w[1:] = 1e12, 1.0001, 1.0002, 0
    w[1:, 1], w[1:, 2] = -1, 1


def tiny_outputs(x, w):
    w *= sizes(w[:, :1], -42, 0)


def tiny_rows(x, w):
    x *= torch.logspace(-44, -20, len(x))[:, None]


def huge_rows(x, w):
    x *= torch.logspace(20, 37, len(x))[:, None]


def tiny_inputs_and_huge_weights(x, w):
    x *= 1e-38
    w *= 1e16


def huge_inputs_and_tiny_weights(x, w):
    x *= 1e36
    w *= 1e-39


def features_of_any_size(x, w):
    feature_sizes = sizes(x[0], -15, 15)
    x *= feature_sizes
    w /= feature_sizes


def one_hot_rows(x, w):
    x.copy_(torch.eye(*x.shape))
    w *= sizes(w, -12, 0)


def sparse_values_of_any_size(x, w):
    x *= sizes(x, -30, 18) * (torch.rand_like(x) < 0.3)
    w *= sizes(w, -20, 10) * (torch.rand_like(w) < 0.3)


HARD_VALUES = [
    ignored_huge_input,
    difference_beside_a_huge_input,
    tiny_outputs,
    tiny_rows,
    huge_rows,
    tiny_inputs_and_huge_weights,
    huge_inputs_and_tiny_weights,
    features_of_any_size,
    one_hot_rows,
    sparse_values_of_any_size,
]
# The error allowed in a dot product, as a share of the sum of its terms' sizes, without and with `tf32`.
PRECISION = {False: 7e-7, True: 1e-3}
one_backend = pytest.mark.parametrize("backend", ["descriptors"], indirect=True)


def hard_case(kind, device, change):
    """The first rows have the values in x, and the last rows in the state. Half of the outputs have no bias."""
    case = Case(kind, 8, 24, 16)
    w_ih, w_hh, *biases = case.weights
    for bias in biases:
        if bias is not None:
            bias.view(-1, 4)[:, :2] = 0
    change(case.x, w_ih)
    if case.state:
        change(case.state[0], w_hh)
        case.state[0][:3], case.x[5:] = 0, 0
    return case.to(device)


@one_backend
@pytest.mark.parametrize("change", HARD_VALUES)
@pytest.mark.parametrize(("kind", "tf32"), [*((kind, False) for kind in MODULES), ("rnn_relu_cell", True)])
def test_each_output_is_as_accurate_as_a_plain_dot_product(backend, device, kind, tf32, change):
    case = hard_case(kind, device, change)
    assert case.worst_error(case.by_backend(backend(tf32)), PRECISION[tf32]) < 1


@one_backend
@pytest.mark.parametrize("change", HARD_VALUES)
@pytest.mark.parametrize(("kind", "tf32"), [("gru_cell", False), ("lstm_cell", True)])
def test_each_output_of_many_steps_is_as_accurate_as_a_plain_dot_product(backend, device, kind, tf32, change):
    case = hard_case(kind, device, change)
    xs = torch.stack([case.x, case.x.flip(0)])
    for x, got in zip(xs, case.steps_by_backend(backend(tf32), xs).chunk(len(xs)), strict=True):
        case.x = x
        assert case.worst_error(got, PRECISION[tf32]) < 1
        case.state = got.chunk(len(case.state), 1)


@pytest.mark.skipif(knobs.runtime.interpret or not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("change", HARD_VALUES)
def test_each_output_on_a_cpu_is_as_accurate_as_a_plain_dot_product(change, monkeypatch):
    monkeypatch.setattr(cpu, "_MIN_WORK", 0)
    for kind in MODULES:
        case = hard_case(kind, "cpu", change)
        assert case.worst_error(case.by_module(), PRECISION[False]) < 1
        assert case.worst_error(case.by_backend(cpu.CpuLayers()), PRECISION[False]) < 1, kind


@one_backend
def test_a_row_that_is_computed_again_changes_no_other_row(backend, device):
    case = Case("lstm_cell", 5, 24, 16, device=device)
    case.module.weight_ih[::2, 3] = 0
    before = case.by_backend(backend())
    case.x[2, 3] = 1e12
    after = case.by_backend(backend())
    assert case.worst_error(after, PRECISION[False]) < 1
    assert torch.equal(after[[0, 1, 3, 4]], before[[0, 1, 3, 4]])


def default_values(case):
    pass


def first_step(case):
    case.state[0].zero_()
    case.x[1] = 0


def after_weight_decay(case):
    """Heavy tails, gates that are nearly closed, and dead units whose weights have decayed to denormals."""
    for weight in case.weights[:2]:
        weight.copy_(torch.distributions.StudentT(3.0).sample(weight.shape) / 16)
        weight[::5] *= 1e-39
    case.module.weight_hh[:, ::5] *= 1e-20
    case.state[0].mul_((5 * torch.randn_like(case.state[0])).sigmoid())


def pruned(case):
    for weight in case.weights[:2]:
        weight *= torch.rand_like(weight) < 0.2
    case.x[:, 0] = 1e-6


@one_backend
@pytest.mark.parametrize("change", [default_values, first_step, after_weight_decay, pruned])
@pytest.mark.parametrize("kind", ["lstm_cell", "gru_cell"])
def test_ordinary_layers_never_take_the_slow_branch(backend, device, kind, change):
    case = Case(kind, 4, 128, 64, bias=False)
    change(case)
    layers = backend()
    case.to(device).by_backend(layers)
    for weight in case.weights[:2]:  # From now on only the slow branch reads these.
        weight.data.fill_(torch.nan)
    assert case.by_backend(layers).isfinite().all()


@one_backend
@pytest.mark.parametrize("weight", [torch.inf, torch.nan, 1e30])
def test_weights_that_cannot_be_scaled_are_left_to_torch(backend, device, weight):
    case = Case("linear", 2, 8, 8, device=device)
    case.module.weight[0, 0] = weight
    assert backend().run(case.kind, case.x, (), case.weights) is None
