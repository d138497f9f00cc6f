"""Every private name of PyTorch's that ckiree uses. Most are here because the public way costs a launch's time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.utils import _pytree

_native, _guards = torch._C, torch._C._dynamo.guards

# Memory, as the code of `torch.compile` gets it.
view = _guards._reinterpret_tensor
EMPTY_STRIDED = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}

is_zero_tensor, has_storage = Tensor._is_zerotensor, _native._has_storage
is_autocast_on, without_autocast = _native._is_any_autocast_enabled, _native._DisableAutocast
any_requires_grad = _native._any_requires_grad
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
spin = torch.cuda._sleep  # Launches a kernel that waits for so many clocks.
grouped_mm, scaled_grouped_mm = torch._grouped_mm, torch._scaled_grouped_mm

_dispatch_modes, _has_function_mode = _native._len_torch_dispatch_stack, _native._is_torch_function_mode_enabled
_is_transforming, _is_jit_tracing = _native._are_functorch_transforms_active, _native._is_tracing


def gpu_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions for the current GPU, and for the handle of a GPU's current stream. A CPU build has neither."""
    return _native._cuda_getDevice, _native._cuda_getCurrentRawStream


def is_watched() -> bool:
    """Whether a mode, a transform or a tracer expects to see each operator."""
    return bool(_dispatch_modes() or _has_function_mode() or _is_transforming() or _is_jit_tracing())


def is_traced() -> bool:
    """Whether operators are being recorded, so that a result from elsewhere would become a constant."""
    if not (_dispatch_modes() or _has_function_mode()):
        return _is_jit_tracing()
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return _is_jit_tracing() or get_proxy_mode() is not None


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def wraps_other_tensors(tensor: Tensor) -> bool:
    """Whether its values are not its own memory's, as with DTensor, fake tensors and those inside `torch.func`."""
    has_own_operators = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_own_operators or torch._is_functional_tensor(tensor) or not has_storage(tensor)


def convolves_channels_last(x: Tensor, w: Tensor, stride: Sequence[int], *window: Any) -> bool:
    """Whether PyTorch's own result would be channels last. `window` is the padding, dilation and groups."""
    if x.dim() == 3:  # PyTorch runs it in 2-D, on a contiguous copy of the input.
        images = torch.empty(x.shape, dtype=x.dtype, device=x.device).unsqueeze(2)
        padding, dilation, groups = window
        return convolves_channels_last(images, w.unsqueeze(2), (1, *stride), (0, *padding), (1, *dilation), groups)
    padding, dilation, groups = window
    backend = _native._select_conv_backend(x, w, None, stride, padding, dilation, False, [0] * len(stride), groups)
    return _native._conv_determine_backend_memory_format(x, w, backend) is not torch.contiguous_format


def looks_channels_last(tensor: Tensor) -> bool:
    return suggest_memory_format(tensor) is not torch.contiguous_format


def onednn_linear(*arguments: Any) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(*arguments)
