"""The expert layer of a mixture of experts, with its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ckiree.errors import ArgumentError
from ckiree.functions import run_experts
from ckiree.ops.experts.problem import DIFFERENTIABLE, OPTIONAL, REQUIRED
from ckiree.torch.operators import Gradients, define
from ckiree.torch.precision import matmul_compute_dtype

_NAMES = (*REQUIRED, *OPTIONAL)
_TENSORS = ", ".join(f"Tensor{'?' * (name in OPTIONAL)} {name}" for name in _NAMES)
_OPTIONS = "str activation, str? packing, float limit, float slope, str? compute_dtype"
_COUNT = len(_NAMES)
_MATRICES = ("up", "down")
_LOWERED = (torch.float16, torch.bfloat16, torch.float32)


def experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    index: Tensor,
    weights: Tensor,
    *,
    activation: str = "swiglu",
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    up_zero: Tensor | None = None,
    down_zero: Tensor | None = None,
    packing: str | None = None,
    limit: float = 7.0,
    slope: float = 1.702,
    compute_dtype: str | None = None,
) -> Tensor:
    """`ckiree.experts`, with the gradients of `x`, the router's `weights`, the biases and any unquantised matrices.

    `x` [..., H], `index` and `weights` [..., top] may have any leading axes.
    """
    if x.dim() > 2 and index.shape[:-1] == weights.shape[:-1] == x.shape[:-1]:
        shape, (x, index, weights) = x.shape, (each.flatten(0, -2) for each in (x, index, weights))
    else:
        shape = None
    if torch.is_autocast_enabled(device := "cuda" if x.is_cuda else "cpu"):
        # The router's weights, the biases and the scales only meet sums, which are wider.
        dtype = torch.get_autocast_dtype(device)
        x, up, down = (each.to(dtype) if each.dtype in _LOWERED else each for each in (x, up, down))
    tensors = x, up, down, index, weights, up_bias, down_bias, up_scale, down_scale, up_zero, down_zero
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        result = _keeping(*tensors, activation, packing, limit, slope, compute_dtype)[0]
    else:
        result = _plain(*tensors, activation, packing, limit, slope, compute_dtype)
    return result if shape is None else result.view(shape)


def _launch(tensors: Sequence[Any], options: Sequence[Any], keeps: bool, gradients: tuple[str, ...] = ()) -> Any:
    *others, compute_dtype = options
    compute_dtype = compute_dtype or matmul_compute_dtype(tensors[0])
    return run_experts((*tensors, None), (*others, None, compute_dtype, None, keeps, gradients))


def _run(*arguments: Any) -> Tensor:
    return _launch((*arguments[:_COUNT], None, None, None), arguments[_COUNT:], False)


def _run_keeping(*arguments: Any) -> tuple[Tensor, ...]:
    return _launch((*arguments[:_COUNT], None, None, None), arguments[_COUNT:], True)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, names = arguments[: _COUNT + 3], tuple(arguments[-1].split())
    found = _launch(tensors, arguments[_COUNT + 3 : -1], False, names)

    def in_layout(name: str, gradient: Tensor) -> Tensor:
        is_alike = name not in _MATRICES or gradient.permute(_order(tensors[_NAMES.index(name)])).is_contiguous()
        return gradient if is_alike else _like(name, tensors).copy_(gradient)

    return tuple(map(in_layout, names, [found] if len(names) == 1 else found))


def _order(matrices: Tensor) -> tuple[int, ...]:
    return (0, 2, 1) if matrices.stride(1) < matrices.stride(2) else (0, 1, 2)


def _like(name: str, tensors: Sequence[Tensor]) -> Tensor:
    """A gradient has its matrices' layout, or autograd would copy it."""
    tensor = tensors[_NAMES.index(name)]
    if name not in _MATRICES:
        return tensor.new_empty(tensor.shape)
    return tensor.new_empty(tensor.permute(order := _order(tensor)).shape).permute(order)


def _empty(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _empty_keeping(x: Tensor, up: Tensor, down: Tensor, index: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if x.dim() != 2 or up.dim() != 3 or down.dim() != 3:
        raise ArgumentError(
            f"x, up and down have {x.dim()}, {up.dim()} and {down.dim()} axes; they must have 2, 3 and 3"
        )
    inner = down.shape[1] * (2 if down.dtype is torch.uint8 else 1)
    return _empty(x), x.new_empty((index.numel(), up.shape[2])), x.new_empty((index.numel(), inner))


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    return [_like(name, arguments) for name in arguments[-1].split()]


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    kept = output[1:] if isinstance(output, tuple) else ()
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_COUNT], *kept)
    ctx.options = inputs[_COUNT:]


def _gradients(ctx: Any, dy: Tensor | None, *_: Any) -> Gradients:
    needed = [name for name, needs in zip(_NAMES, ctx.needs_input_grad) if needs]
    if refused := [name for name in needed if name not in DIFFERENTIABLE]:
        raise ArgumentError(f"{refused[0]} requires a gradient, and a scale has none here; detach it")
    if dy is None:
        return ()
    saved = ctx.saved_tensors
    kept = saved[_COUNT:] or _keeping(*saved, *ctx.options)[1:]
    found = dict(zip(needed, _backward(*saved[:_COUNT], dy, *kept, *ctx.options, " ".join(needed))))
    return tuple(map(found.get, _NAMES))


def _refuse_second_order(ctx: Any, *_: Any) -> Gradients:
    raise ArgumentError("ckiree's experts has no second derivative; build the layer from ckiree.torch.grouped_mm")


def _flops(x: Sequence[int], up: Sequence[int], down: Sequence[int], index: Sequence[int]) -> tuple[int, int]:
    """Of each product. `up` has fewer rows than x has columns if the matrices are packed."""
    return 2 * index[0] * index[1] * x[1] * up[2], 2 * index[0] * index[1] * x[1] * down[1] * (x[1] // up[1])


def _forward_flops(result: Any, *arguments: Any) -> int:
    return sum(_flops(*arguments[:4]))


def _backward_flops(result: Any, *arguments: Any) -> int:
    (of_up, of_down), wanted = _flops(*arguments[:4]), set(arguments[-1].split())
    return of_up * len(wanted & {"x", "up"}) + of_down * (bool(wanted - {"down", "down_bias"}) + ("down" in wanted))


_plain = define(
    f"experts({_TENSORS}, {_OPTIONS}) -> Tensor",
    run=_run, empty=_empty, save=_save, backward=_gradients, flops=_forward_flops,
)  # fmt: skip
_keeping = define(
    f"experts_keeping({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    run=_run_keeping, empty=_empty_keeping, save=_save, backward=_gradients, flops=_forward_flops,
)  # fmt: skip
_backward = define(
    f"experts_backward({_TENSORS}, Tensor dy, Tensor sums, Tensor hidden, {_OPTIONS}, str wanted) -> Tensor[]",
    run=_run_backward, empty=_empty_gradients, save=lambda *_: None,
    backward=_refuse_second_order, flops=_backward_flops,
)  # fmt: skip
