"""Every use of torch's private names, so that a new release of torch has one file to check.

They exist in the releases that `TESTED` names, and `tests/test_torch_internals.py` exercises each. Where a release
lacks a function, only the feature that calls it fails, with a message that says so.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

TESTED = "2.11 to 2.13"


def _function(path: str) -> Callable[..., Any]:
    """`torch.<path>` itself, since most of these run at every call, where a wrapper would show."""

    def missing(*_: Any) -> NoReturn:
        raise RuntimeError(f"torch {torch.__version__} has no torch.{path}; install a release from {TESTED}")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return missing


# CUDA. A CPU build of torch lacks some of these.
current_stream_handle = _function("_C._cuda_getCurrentRawStream")
exchange_device = _function("cuda._exchange_device")
restore_device = _function("cuda._maybe_exchange_device")
begin_allocating_to_pool = _function("_C._cuda_beginAllocateCurrentThreadToPool")
end_allocating_to_pool = _function("_C._cuda_endAllocateToPool")
release_pool = _function("_C._cuda_releasePool")
spin_gpu = _function("cuda._sleep")
"""Keeps the current stream busy for some cycles, so that what is queued behind it does not wait for the host."""

# Global settings. The properties of `torch.backends` take five times as long to read.
float32_precision = _function("_C._get_fp32_precision_getter")
is_cudnn_enabled = _function("_C._get_cudnn_enabled")
is_cudnn_deterministic = _function("_C._get_cudnn_deterministic")
is_any_autocast_enabled = _function("_C._is_any_autocast_enabled")

# Tensors.
foreach_copy = _function("_foreach_copy_")
foreach_multiply = _function("_foreach_mul")
has_storage = _function("_C._has_storage")
is_vectorized = _function("_C._functorch.is_legacy_batchedtensor")
"""Whether a gradient stands for a whole batch of them, as under `jacobian(vectorize=True)`."""
version_counter = attrgetter("_version")
gradient_hooks = attrgetter("_backward_hooks")

# Autograd and the modes that intercept operations.
backward_pass_id = _function("_C._current_graph_task_id")
"""Identifies the backward pass that this thread is in. Outside one it gives -1."""
backward_retains_graph = _function("_C._autograd._get_current_graph_task_keep_graph")
in_function_transform = _function("_C._are_functorch_transforms_active")
_saved_tensor_hooks = _function("_C._autograd._top_saved_tensors_default_hooks")
_count_dispatch_modes = _function("_C._len_torch_dispatch_stack")
_count_function_modes = _function("_C._len_torch_function_stack")
_function_modes = _function("overrides._get_current_function_mode_stack")

# The attributes in which torch keeps the parts of a module, and of a state dict.
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_HOOKS = (*FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")
MODULE_MEMBERS = ("_buffers", "_parameters", "_modules")
RNN_WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")
COMPILED_MODULE = "_orig_mod"
STATE_DICT_VERSIONS = "_metadata"


def version(tensor: Tensor) -> int:
    """Counts a tensor's changes in place. One made under `inference_mode` has no count, and gives 0."""
    return 0 if tensor.is_inference() else tensor._version


def tensors_in(nest: Any) -> list[Tensor]:
    """The tensors in any nest, such as an operation's arguments."""
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def saved_tensors(node: Any) -> list[Tensor]:
    """The tensors that an autograd node keeps for its backward."""
    names = [name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
    return tensors_in([getattr(node, name) for name in names])


def operations_are_intercepted() -> bool:
    """Whether something in this thread observes or transforms operations, and so has to see each of them."""
    return bool(
        _count_dispatch_modes()
        or in_function_transform()
        or torch.jit.is_tracing()
        or _saved_tensor_hooks(True)
        or torch.is_anomaly_enabled()
        or forward_ad._current_level >= 0
        or parametrize._cache_enabled
        or (_count_function_modes() and not all(isinstance(mode, DeviceContext) for mode in _function_modes()))
    )


class DispatchMode(TorchDispatchMode):
    """A mode that sees ATen's operations, also those of TorchScript, which no `TorchFunctionMode` does."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch._dynamo, which takes seconds.


def is_mutating(operation: Any) -> bool:
    return operation._schema.is_mutable


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of an ATen operation, with the defaults, in order."""
    defaults = _defaults(operation)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def _defaults(operation: Any) -> dict[str, Any]:
    return {parameter.name: parameter.default_value for parameter in operation._schema.arguments}


def written_tensors(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an ATen operation changes in place."""
    parameters, given = operation._schema.arguments, named_arguments(operation, args, kwargs)
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # Batch norm's schema does not declare its writes.
        names += ("running_mean", "running_var")
    return tensors_in([given.get(name) for name in names])


def has_hooks(module: nn.Module, kinds: tuple[str, ...] = MODULE_HOOKS) -> bool:
    return any(getattr(module, kind) for kind in kinds)


def global_module_hooks() -> list[dict[int, Any]]:
    """torch's own dicts of the hooks that fire for every module."""
    return [getattr(nn.modules.module, f"_global{kind}") for kind in MODULE_HOOKS]


class MoveAwareModuleList(nn.ModuleList):
    """Calls `_after_move` after each `.to()`, `.cuda()`, `.half()` and the like, on itself or on a parent."""

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._after_move()
        return self

    def _after_move(self) -> None:
        raise NotImplementedError


def is_dynamo_imported() -> bool:
    return "torch._dynamo" in sys.modules


Operator = OpOverload
"""The type of `torch.ops.aten.add.Tensor` and its kin."""
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
"""The view that ends a `reshape` which had to copy."""
ALL_TRUE, LINALG_CHECK = torch.ops.aten._is_all_true.default, torch.ops.aten._linalg_check_errors.default
"""With these, `torch.distributions` validates its arguments, and `torch.linalg` raises for an error code."""


def compile_ahead(module: nn.Module, arguments: tuple[Tensor, ...], library: Path, options: dict[str, Any]) -> Path:
    """Have AOTInductor build an exported module into a shared library. Its public packages unpack on each load."""
    from torch._inductor import aot_compile

    return Path(str(aot_compile(module, arguments, options=options | {"aot_inductor.output_path": str(library)})))  # type: ignore[arg-type]


def load_compiled(library: Path, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
    """The function in such a library. On a GPU it runs on the current stream, and a CUDA graph can hold it."""
    if device.type == "cpu":
        return _function("_C._aoti.AOTIModelContainerRunnerCpu")(str(library), 1).run
    is_single_threaded = True  # Otherwise each call records an event, and waits for the last.
    return _function("_C._aoti.AOTIModelContainerRunnerCuda")(str(library), 1, str(device), "", is_single_threaded).run


def unwrap_compiled(value: Any) -> tuple[Callable[..., Any], Any] | None:
    """The decorator and the original of a function under `torch.compile` or `torch.compiler.disable`, or None."""
    if not (isinstance(value, FunctionType) and value.__globals__.get("__name__") == "torch._dynamo.eval_frame"):
        return None
    return inspect.getclosurevars(value).nonlocals["self"], vars(value)["_torchdynamo_orig_callable"]


def tensor_builder(module: str, name: str) -> Callable[..., Tensor] | None:
    """The function that a checkpoint's pickle names, if all that it does is to rebuild a tensor."""
    builders = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
    return getattr(torch._utils, name) if module == "torch._utils" and name in builders else None


def onednn_operator(role: str) -> Any:
    """An operator of oneDNN. It is looked up only when a layer needs it, so that torch's own layer can take over."""
    if role == "lstm":
        return torch.mkldnn_rnn_layer
    return getattr(torch.ops.mkldnn, _ONEDNN_OPERATORS[role])


_ONEDNN_OPERATORS = {
    "has_bfloat16": "_is_mkldnn_bf16_supported",
    "pack_lstm": "_reorder_mkldnn_rnn_layer_weight",
    "pack_linear": "_reorder_linear_weight",
    "linear": "_linear_pointwise",
}
