"""Every private name of PyTorch's that ckiree uses. Most are here because the public way costs a launch's time."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from operator import is_, itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions as get_decompositions
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.utils import _pytree

_native, _guards = torch._C, torch._C._dynamo.guards

# Memory, as the code of `torch.compile` gets it.
view = _guards._reinterpret_tensor
EMPTY_STRIDED = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}

is_zero_tensor, has_storage = Tensor._is_zerotensor, _native._has_storage
is_autocast_on, without_autocast = _native._is_any_autocast_enabled, _native._DisableAutocast
any_requires_grad, below_autograd = _native._any_requires_grad, _native._AutoDispatchBelowAutograd
# It takes a backend and an operation, and follows both the old settings and the new ones.
float32_precision = _native._get_fp32_precision_getter
is_cudnn_on, is_onednn_on = _native._get_cudnn_enabled, _native._get_mkldnn_enabled
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
add_to_each, copy_each = torch._foreach_add_, torch._foreach_copy_
# In training, with and without running statistics.
BATCH_NORMS = (
    torch.ops.aten._native_batch_norm_legit_functional.default,
    torch.ops.aten._native_batch_norm_legit.no_stats,
)
spin = torch.cuda._sleep  # Launches a kernel that waits for so many clocks.
grouped_mm, scaled_grouped_mm = torch._grouped_mm, torch._scaled_grouped_mm

_dispatch_modes, _has_function_mode = _native._len_torch_dispatch_stack, _native._is_torch_function_mode_enabled
_is_transforming, is_jit_tracing = _native._are_functorch_transforms_active, _native._is_tracing


def gpu_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions for the current GPU, and for the handle of a GPU's current stream. A CPU build has neither."""
    return _native._cuda_getDevice, _native._cuda_getCurrentRawStream


def likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether as many tensors have their classes, types, devices, shapes, strides and dispatch keys."""
    place_of = dict(zip(map(id, tensors), itertools.count()))
    if len(place_of) == len(tensors):
        return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # PyTorch refuses a tensor that comes twice, so it sees each once, and the others must repeat in the same places.
    is_distinct = [place_of[id(tensor)] == place for place, tensor in enumerate(tensors)]
    originals = itemgetter(*(place_of[id(tensor)] for tensor in tensors))
    are_alike = likeness(list(itertools.compress(tensors, is_distinct)))
    return lambda *given: all(map(is_, given, originals(given))) and are_alike(*itertools.compress(given, is_distinct))


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer expects to see each operator."""
    return bool(_dispatch_modes() or _has_function_mode() or _is_transforming() or is_jit_tracing())


def is_intercepted() -> bool:
    """As `is_watched`, but with forward mode, and without function modes that record nothing, as `torch.device` is."""
    if _dispatch_modes() or _is_transforming() or is_jit_tracing() or forward_ad._current_level >= 0:
        return True
    return _has_function_mode() and is_traced()


def is_compiling_for_others() -> bool:
    """Whether Dynamo traces for an exporter or a transform. In PyTorch 2.9, it takes `is_exporting()` to be true."""
    return torch.compiler._is_exporting_flag or _is_transforming() or forward_ad._current_level >= 0


def is_under_dynamo() -> bool:
    """Whether Dynamo traces this code, or has given up on it and would still trace what it calls."""
    return torch.compiler.is_dynamo_compiling() or bool(_native._dynamo.eval_frame.get_eval_frame_callback())


def is_traced() -> bool:
    """Whether operators are being recorded, so that a result from elsewhere would become a constant."""
    if not (_dispatch_modes() or _has_function_mode()):
        return is_jit_tracing()
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return is_jit_tracing() or get_proxy_mode() is not None


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def wraps_other_tensors(tensor: Tensor) -> bool:
    """Whether its values are not its own memory's, as with DTensor, fake tensors and those inside `torch.func`."""
    has_own_operators = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_own_operators or torch._is_functional_tensor(tensor) or not has_storage(tensor)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def example_size(size: Any) -> int | None:
    """A symbolic size's value in the call that is being traced, if it has one. Asking adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def watch_fake_calls(operator: str, watcher: Callable[..., None], library: torch.library.Library) -> None:
    """Shows `watcher` the arguments of each call on fake tensors, as long as the library lasts."""

    def rule(mode: Any, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        result = mode.__torch_dispatch__(function, types, arguments, keywords)
        watcher(*arguments)
        return result

    torch.library.register_torch_dispatch(operator, FakeTensorMode, rule, lib=library)


def schema_of(operator: Any) -> str:
    return str(operator._schema)


def writes_in_place(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_marked_dynamic(value: Any) -> bool:
    return bool(getattr(value, "_dynamo_dynamic_range", None))


def compile_id() -> Any:
    """Of the graph that Dynamo is compiling, if any."""
    return torch._guards.CompileContext.current_compile_id()


@functools.cache
def inductor() -> SimpleNamespace:
    """It is slow to import, so only the backend pays for that."""
    from torch._inductor import compile_fx, config, cudagraph_trees, decomposition, lowering, virtualized

    return SimpleNamespace(
        wrapper=torch._TorchCompileInductorWrapper,
        config=config,
        compile_fx=compile_fx.compile_fx,
        decompositions=decomposition.select_decomp_table,
        call_as_it_is=lowering.make_fallback,
        state=virtualized.V,
        reset_cuda_graphs=cudagraph_trees.reset_cudagraph_trees,
    )


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def present_kernel(operator: str, key: str) -> Callable[..., Any]:
    """What a dispatch key runs now. It can still be called once another kernel has taken its place."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    return functools.partial(torch.library.get_kernel(operator, key).call_boxed, keys)


def stock_convolution(*arguments: Any) -> Tensor:
    """The one step of `aten::convolution`'s own kernel, which takes longer to reach through `present_kernel`."""
    is_deterministic = _native._get_cudnn_deterministic() or _native._get_deterministic_algorithms()
    allows_tf32 = float32_precision("cuda", "conv") == "tf32"
    return torch._convolution(*arguments, _native._get_cudnn_benchmark(), is_deterministic, is_cudnn_on(), allows_tf32)


def convolves_channels_last(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> bool:
    """Whether the result of `aten::convolution` with these arguments would be channels last. It checks them too."""
    if x.dim() == 3 and not x.is_contiguous():  # PyTorch runs it in 2-D, on a contiguous copy of the input.
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    backend = _native._select_conv_backend(x, w, bias, *window)
    if x.dim() == 3:
        x, w = x.unsqueeze(2), w.unsqueeze(2)
    return _native._conv_determine_backend_memory_format(x, w, backend) is not torch.contiguous_format


def running_modules() -> list[torch.nn.Module]:
    """Those that this thread is calling, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is torch.nn.Module._call_impl.__code__]


def looks_channels_last(tensor: Tensor) -> bool:
    return suggest_memory_format(tensor) is not torch.contiguous_format


def onednn_linear(*arguments: Any) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(*arguments)
