"""What the Fuser swaps, what it leaves alone, and that models give their plain results either way."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from compile.kernel_cases import MODULES, TOLERANCE, Case, error
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

from stepline.workers.compile.fuse import Fuser
from stepline.workers.compile.kernels import layer
from stepline.workers.compile.kernels.overlap import Overlap
from stepline.workers.cuda.graphs import capture


def fused(work, device):
    """The result under a Fuser, and what it fused."""
    with Fuser(torch.device(device)) as fuser:
        return work(), fuser.used


def large(device, kind="lstm_cell", **options):
    return Case(kind, 128, 256, 200, device=device, **options)


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("bias", [True, False])
def test_large_layers_are_fused(device, kind, bias):
    case = large(device, kind, bias=bias)
    case.x = case.x.T.contiguous().T
    got, used = fused(case.by_module, device)
    assert used == {kind}
    assert error(got, case.exact()) < 1e-5


@pytest.mark.parametrize("kind", MODULES)
def test_one_packed_copy_serves_every_batch(device, kind):
    case = Case(kind, 300, 1000, 600, torch.bfloat16, device)
    x, state, want = case.x, case.state, case.exact()
    for batch in (1, 5, 64, 300):
        case.x, case.state = x[:batch], tuple(part[:batch] for part in state)
        assert error(fused(case.by_module, device)[0], want[:batch]) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(
    ("build", "steps", "expected"),
    [
        (lambda: nn.LSTM(200, 256, 3), 1, {"lstm_cell"}),
        (lambda: nn.GRU(200, 256, 2, bias=False, batch_first=True, dropout=0.5), 1, {"gru_cell"}),
        (lambda: nn.RNN(200, 256, nonlinearity="relu"), 1, {"rnn_relu_cell"}),
        (lambda: nn.LSTM(200, 256), 2, set()),
        (lambda: nn.LSTM(200, 256, proj_size=128), 1, set()),
        (lambda: nn.GRU(200, 256, bidirectional=True), 1, set()),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_single_steps_of_stacks_are_fused(device, build, steps, expected):
    rnn = build().to(device).eval()
    xs = torch.randn(steps, 64, 200, device=device).transpose(0, int(rnn.batch_first))
    with torch.backends.cudnn.flags(enabled=False):
        _, state = rnn(xs)
        got, used = fused(lambda: rnn(xs, state), device)
        torch.testing.assert_close(got, rnn(xs, state))
    assert used == expected


@pytest.mark.parametrize("leading", [(1, -1), (-1, 1), (2, -1)])
def test_a_linear_layer_over_sequences_is_fused(device, leading):
    case = large(device, "linear")
    case.x = case.x.unflatten(0, leading)
    got, used = fused(case.by_module, device)
    assert used == {"linear"}
    torch.testing.assert_close(got, case.by_module())


def test_packed_sequences_pass_through(device):
    rnn = nn.LSTM(200, 256).to(device)
    xs = nn.utils.rnn.pack_sequence([torch.randn(1, 200, device=device) for _ in range(64)])
    (_, got), used = fused(lambda: rnn(xs), device)
    torch.testing.assert_close(got, rnn(xs)[1])
    assert not used


@pytest.mark.parametrize(
    "derive",
    [lambda m: parametrizations.weight_norm(m, "weight_hh"), lambda m: prune.random_unstructured(m, "weight_ih", 0.5)],
)
def test_weights_computed_for_each_call_are_never_packed(device, derive):
    case = large(device)
    derive(case.module)
    got, used = fused(case.by_module, device)
    assert torch.equal(got, case.by_module())
    assert not used


@pytest.mark.parametrize("change", [lambda p: p.mul_(2), lambda p: setattr(p, "data", p * 2)])
@pytest.mark.parametrize("name", ["weight_hh", "bias_ih"])
def test_changed_weights_are_never_stale(device, change, name):
    case = large(device)
    fused(case.by_module, device)
    change(getattr(case.module, name))
    assert error(fused(case.by_module, device)[0], case.exact()) < 1e-5


def test_copies_stay_within_the_budget_and_go_with_their_model(device, monkeypatch):
    first, second = large(device), large(device)
    monkeypatch.setattr(layer, "_entries", {})
    fused(first.by_module, device)
    (entry,) = layer._entries.values()
    monkeypatch.setattr(layer, "BUDGET_BYTES", 2 * entry.size)
    assert fused(first.by_module, device)[1]
    assert not fused(second.by_module, device)[1]
    del first
    assert fused(second.by_module, device)[1]


def test_other_precisions_and_training_pass_through(device):
    case = large(device)
    with torch.autocast(device, torch.bfloat16):
        assert not fused(case.by_module, device)[1]
    with torch.enable_grad():
        assert fused(case.by_module, device)[0].grad_fn
    assert not fused(large(device, dtype=torch.float64).by_module, device)[1]


def test_a_mismatched_call_gets_torchs_own_error(device):
    case = large(device)
    case.x = case.x[:, 1:]
    with pytest.raises(RuntimeError, match=r"input_size|cannot be multiplied"):
        fused(case.by_module, device)


def test_a_model_made_in_inference_mode_is_fused(device):
    with torch.inference_mode():
        case = large(device)
        got, used = fused(case.by_module, device)
        assert used
        assert error(got, case.exact()) < 1e-5


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_cpu_lstm_takes_a_lone_row_and_strided_state_and_keeps_small_values(batch, bias):
    torch.manual_seed(0)
    cell = torch.nn.LSTMCell(300, 300, bias=bias)
    x, h, c = 1e-6 * torch.randn(batch, 300, 3).permute(2, 0, 1)
    with torch.no_grad():
        expected = cell(x, (h, c))
        with Fuser(torch.device("cpu")) as fuser:
            got = cell(x, (h, c))
    assert fuser.used == {"lstm_cell"}
    assert all((ours - theirs).norm() < 1e-5 * theirs.norm() for ours, theirs in zip(got, expected, strict=True))


def test_a_small_cpu_model_goes_unwatched_until_its_batch_grows():
    fuser, small, big = Fuser(torch.device("cpu")), Case("gru_cell", 2, 8, 8), large("cpu")
    watched = []
    for case in [small] * 200 + [big] * 50:
        with fuser:
            case.by_module()
            watched.append(torch.overrides.has_torch_function((case.x,)))
    assert sum(watched[100:200]) < 10
    assert all(watched[-30:])
    assert fuser.used == {"lstm_cell"}


def test_importing_the_fuser_does_not_import_the_triton_kernels():
    code = (
        "import sys, stepline.workers.compile.fuse; sys.exit('stepline.workers.compile.kernels.product' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("operator", "kind", "dtype"),
    [
        ("_is_mkldnn_bf16_supported", "linear", torch.bfloat16),
        ("_reorder_mkldnn_rnn_layer_weight", "lstm_cell", torch.float32),
        ("_linear_pointwise", "gru_cell", torch.float32),
    ],
)
def test_plain_cells_run_where_torch_lacks_a_private_operator(operator, kind, dtype, monkeypatch, caplog):
    others = {name: getattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", operator)}
    del others[operator]
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**others))
    Fuser(torch.device("cpu"))  # A stage makes one even under `fuse: off`.
    assert not caplog.text
    case = large("cpu", kind, dtype=dtype)
    (_, got), used = fused(lambda: (case.by_module(), case.by_module()), "cpu")
    assert torch.equal(got, case.by_module())
    assert not used
    assert caplog.text.count("oneDNN cannot run") == 1 and operator in caplog.text


@pytest.mark.gpu
def test_plain_cells_run_where_triton_cannot(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "stepline.workers.compile.kernels.gpu", None)
    case = large("cuda")
    (_, got), used = fused(lambda: (case.by_module(), case.by_module()), "cuda")
    assert torch.equal(got, case.by_module())
    assert not used
    assert caplog.text.count("Triton cannot run") == 1


@pytest.mark.gpu
def test_a_capture_may_meet_inputs_that_the_warm_up_did_not():
    case, stream = Case("rnn_tanh_cell", 40, 1024, 1024, torch.float16, "cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fused(case.by_module, "cuda")
        case.x = torch.cat([case.x[:, :1], case.x], 1)[:, 1:]
        graph, (got, used) = capture(lambda: fused(case.by_module, "cuda"), stream)
        graph.replay()
        assert error(got, case.exact()) < TOLERANCE[torch.float16]
    assert used


def stacked(cells, x, states):
    new = []
    for cell, state in zip(cells, states, strict=True):
        new.append(cell(x, state))
        x = new[-1][0]
    return new


def chained_state(cells, x, states):
    """Each cell's state is the output of the kernel just before it."""
    new = [states[-1]]
    for cell in cells:
        new.append(cell(x, new[-1]))
    return new[1:]


def edited_state(cells, x, states):
    new = []
    for cell, (h, c) in zip(cells, states, strict=True):
        new.append(cell(x, (h.add_(x), c)))
        x = new[-1][0]
    return new


def state_edited_unseen(cells, x, states):
    """As an extension's kernel would do it: in place, with no new tensor, and out of any mode's sight."""
    new = []
    for cell, (h, c) in zip(cells, states, strict=True):
        with torch._C.DisableTorchFunction():
            h.add_(x)
        new.append(cell(x, (h, c)))
        x = new[-1][0]
    return new


@pytest.mark.gpu
@pytest.mark.parametrize("step", [stacked, chained_state, edited_state, state_edited_unseen])
@pytest.mark.parametrize(("dtype", "batch"), [(torch.bfloat16, 5), (torch.bfloat16, 256), (torch.float32, 64)])
def test_overlapped_kernels_in_a_graph_equal_kernels_run_one_at_a_time(step, dtype, batch, monkeypatch):
    cells = [nn.LSTMCell(1024, 1024).to("cuda", dtype) for _ in range(3)]
    xs = torch.randn(8, batch, 1024, device="cuda", dtype=dtype)
    fuser, graph = Fuser(torch.device("cuda"), neighbours=1), torch.cuda.CUDAGraph()

    def run(cells):
        states = [(xs[0].clone(), xs[1].clone()) for _ in cells]
        with fuser:
            for x in xs:
                states = step(cells, x, states)
        return torch.stack(tree_leaves(states))

    waiting = copy.deepcopy(cells)
    for cell in waiting:
        cell.register_forward_hook(lambda *call: torch.cuda.synchronize())
    run(cells)
    answers, is_settled = [], Overlap.is_settled
    monkeypatch.setattr(Overlap, "is_settled", lambda *args: answers.append(is_settled(*args)) or answers[-1])
    with torch.cuda.graph(graph):
        got = run(cells)
    if dtype != torch.float32:  # A float32 cell waits for its split inputs in any case.
        assert answers == [False] + [step is stacked] * (len(xs) * len(cells) - 1)
    for _ in range(10):
        xs.normal_()
        graph.replay()
        assert torch.equal(got, run(waiting))
    assert fuser.used == {"lstm_cell"}
