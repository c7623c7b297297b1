"""Each of torch's private names does what we rely on, and no other module uses one."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from stepline.workers import torch_internals as internals

ROOT = Path(__file__).parents[1]
MODULE = ROOT / "workers" / "torch_internals.py"
NOT_TORCHS = {"_apply_gate", "_asdict", "_exit", "_fields", "_getframe", "_make", "_replace"}


def names_used(tree):
    """Each attribute, import and string that may name something private, with its line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, f"torch.{node.attr}" if getattr(node.value, "id", "") == "torch" else node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            yield from ((node.lineno, name) for name in names if name.startswith("torch."))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch(\.\w+)+", str(node.value)):
            yield node.lineno, node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("getattr", "hasattr", "attrgetter")):
            yield from ((node.lineno, str(arg.value)) for arg in node.args[:2] if isinstance(arg, ast.Constant))


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def private_uses(sources):
    """The private names that these sources use, and that none of them defines."""
    trees = {path: ast.parse(text) for path, text in sources.items()}
    own = NOT_TORCHS.union(*map(names_defined, trees.values()))
    return {
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in names_used(tree)
        if re.search(r"(^|\.)_[A-Za-z]", name) and name not in own
    }


def test_no_other_module_uses_a_private_name_of_torch():
    files = [file for folder in ("pipeline", "workers", "ipc") for file in (ROOT / folder).rglob("*.py")]
    found = private_uses({file.relative_to(ROOT): file.read_text() for file in files if file != MODULE})
    assert not found, "move these to workers/torch_internals.py"


@pytest.mark.parametrize(
    "line",
    [
        *("torch._C.f()", "x._version", "getattr(x, '_base')", "'torch._dynamo' in modules"),
        *("import torch._dynamo", "from torch.utils._pytree import f", "from torch import _dynamo"),
    ],
)
def test_a_new_use_would_be_found(line):
    assert private_uses({"new.py": line})


@pytest.mark.parametrize("path", re.findall(r'_function\("(.+)"\)', MODULE.read_text()))
def test_the_function_exists(path):
    if internals._function(path).__name__ == "missing":  # A CPU build still declares what a CUDA build has.
        assert not torch.backends.cuda.is_built()
        module, _, name = path.removeprefix("_C.").rpartition(".")
        stub = Path(torch.__file__).parent / "_C" / f"{module or '__init__'}.pyi"
        assert re.search(rf"^(def|class) {name}\b", stub.read_text(), re.MULTILINE)


def test_a_missing_function_fails_only_when_it_is_called():
    function = internals._function("_C._gone")
    with pytest.raises(RuntimeError, match=r"has no torch\._C\._gone; install a release from 2\.11"):
        function()


@pytest.mark.gpu
def test_streams_devices_and_pools():
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    with torch.cuda.stream(stream):
        assert internals.current_stream_handle(0) == stream.cuda_stream
        internals.spin_gpu(10**9)
    assert not stream.query()
    stream.synchronize()
    internals.restore_device(previous := internals.exchange_device(torch.cuda.device_count() - 1))
    assert torch.cuda.current_device() == previous

    def pools():
        torch.cuda.empty_cache()
        return {tuple(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot()}

    internals.begin_allocating_to_pool(0, pool)
    torch.ones(1, device="cuda")
    internals.end_allocating_to_pool(0, pool)
    assert pool in pools()
    internals.release_pool(0, pool)
    assert pool not in pools()


@pytest.mark.parametrize("on", [False, True])
def test_settings_follow_the_public_switches(on):
    with torch.backends.cudnn.flags(enabled=on, deterministic=not on, allow_tf32=on), torch.autocast("cpu", enabled=on):
        assert (internals.float32_precision("cuda", "conv") == "tf32") == on
        assert internals.float32_precision("cuda", "matmul") == torch.backends.cuda.matmul.fp32_precision
        assert internals.is_cudnn_enabled() == internals.is_any_autocast_enabled() == on
        assert internals.is_cudnn_deterministic() != on


def test_tensors_and_nests():
    x, y = torch.ones(2), torch.zeros(2)
    internals.foreach_copy([y], internals.foreach_multiply([x], 3))
    assert y.tolist() == [3, 3]
    assert internals.version(y) == internals.version_counter(y) == 1
    assert internals.UNSAFE_VIEW(x, [1, 2]).shape == (1, 2)
    leaves, nest = internals.tree_flatten({"a": (x, 1), "b": None})
    assert leaves == internals.tree_leaves(nest.unflatten(leaves)) == [x, 1, None]
    assert internals.tree_map_only(torch.Tensor, len, [x, "a"]) == [2, "a"]
    assert internals.tensors_in([(x, 1), {"b": y}]) == [x, y]


def test_what_a_backward_pass_shows():
    def note(gradient):
        passes.append(internals.backward_pass_id())
        seen.append(
            (internals.backward_retains_graph(), internals.is_vectorized(gradient), internals.has_storage(gradient))
        )

    x, seen, passes = torch.ones(2, requires_grad=True), [], []
    y = x.sin()
    assert not internals.gradient_hooks(y)
    y.register_hook(note)
    assert internals.gradient_hooks(y)
    assert [saved.data_ptr() for saved in internals.saved_tensors(y.grad_fn)] == [x.data_ptr()]
    torch.autograd.grad(y, x, torch.eye(2), retain_graph=True, is_grads_batched=True)
    torch.autograd.grad(y, x, torch.ones(2))
    assert seen == [(True, True, False), (False, False, True)]
    assert 0 <= passes[0] < passes[1] and internals.backward_pass_id() == -1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "scope",
    [
        *(TorchFunctionMode, lambda: FlopCounterMode(display=False), torch.autograd.detect_anomaly),
        *(torch.autograd.graph.save_on_cpu, forward_ad.dual_level, parametrize.cached),
    ],
)
def test_a_mode_intercepts_operations(scope):
    with scope():
        assert internals.operations_are_intercepted()
    with torch.device("cpu"):
        assert not internals.operations_are_intercepted()


@pytest.mark.filterwarnings("ignore")
def test_transforms_and_tracing_intercept_operations():
    def note(x):
        seen.append((internals.operations_are_intercepted(), internals.in_function_transform()))
        return x + 1

    seen = []
    torch.vmap(note)(torch.ones(2))
    torch.jit.trace(note, torch.ones(2), check_trace=False)
    assert seen == [(True, True), (True, False)]


def test_a_dispatch_mode_sees_what_is_written():
    class Writes(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.extend(internals.written_tensors(func, args, kwargs or {}))
            mutating.append(internals.is_mutating(func))
            return func(*args, **(kwargs or {}))

    x, mean, variance, written, mutating = torch.ones(3, 2), torch.zeros(2), torch.ones(2), [], []
    with Writes():
        torch.add(x + 1, 1, out=x)
        nn.functional.batch_norm(x, mean, variance, training=True)
    assert list(map(id, written)) == list(map(id, (x, mean, variance)))
    assert mutating[:2] == [False, True]


def test_the_parts_of_a_module():
    rnn = nn.GRU(2, 2)
    assert {*internals.MODULE_HOOKS, *internals.MODULE_MEMBERS, *internals.RNN_WEIGHT_CACHES} <= vars(rnn).keys()
    assert getattr(rnn.state_dict(), internals.STATE_DICT_VERSIONS) == {"": {"version": 1}}
    assert not internals.has_hooks(rnn) and not any(internals.global_module_hooks())
    rnn.register_full_backward_pre_hook(print)
    assert internals.has_hooks(rnn) and not internals.has_hooks(rnn, internals.FORWARD_HOOKS)
    with nn.modules.module.register_module_forward_hook(print):
        assert any(internals.global_module_hooks())


def test_a_list_hears_of_its_parents_move():
    class Noting(internals.MoveAwareModuleList):
        def _after_move(self):
            seen.append(self[0].weight.dtype)

    seen = []
    nn.Sequential(Noting([nn.Linear(2, 2)])).double()
    assert seen == [torch.float64]


def test_compiled_code_is_recognized():
    def double(x):
        return 2 * x

    decorator, original = internals.unwrap_compiled(torch.compile(double, backend="eager"))
    assert original is double and decorator(original)(torch.ones(1)) == 2
    assert internals.unwrap_compiled(double) is None
    assert getattr(torch.compile(layer := nn.ReLU(), backend="eager"), internals.COMPILED_MODULE) is layer
    assert internals.is_dynamo_imported()


def test_only_tensor_builders_are_given_to_a_pickle():
    builder, arguments = torch.arange(3).__reduce_ex__(2)
    assert internals.tensor_builder(builder.__module__, builder.__name__)(*arguments).tolist() == [0, 1, 2]
    assert internals.tensor_builder("torch._utils", "_import_dotted_name") is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_layers_equal_torchs():
    operator = internals.onednn_operator
    x, h, c, cell = torch.randn(2, 8), torch.randn(2, 4), torch.randn(2, 4), nn.LSTMCell(8, 4).requires_grad_(False)
    product = operator("linear")(x, operator("pack_linear")(cell.weight_ih, 2), cell.bias_ih, "none", [], "")
    torch.testing.assert_close(product, x @ cell.weight_ih.T + cell.bias_ih)
    packed = operator("pack_lstm")(cell.weight_ih, cell.weight_hh, 4, False, True, False, [1, 2, 8])
    options = (False, [], 2, 4, 1, True, False, False, False)
    with torch.no_grad():
        found = operator("lstm")(x[None], *packed, cell.bias_ih, cell.bias_hh, h, c, *options)
    torch.testing.assert_close(found[1:3], cell(x, (h, c)))
    assert operator("has_bfloat16")() in (False, True)
