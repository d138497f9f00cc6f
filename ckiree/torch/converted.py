"""The calls of a converted model: above autograd, so that no other model is touched, but with `enable`'s plans."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ckiree.runtime.torch_internals import (
    any_requires_grad,
    is_autocast_on,
    is_compiling_for_others,
    is_fake,
    is_intercepted,
    stock_convolution,
)
from ckiree.torch import conv_plans, lookahead, override, reports
from ckiree.torch.conv import named_padding, pad_ends
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, per_axis, wanted_results
from ckiree.torch.operators import FLOATS, PLAIN_TYPES, are_plain, autocast_operands, library, quick_apply
from ckiree.torch.routing import route, why_slower_compiled

_INTERCEPTED = "a transform, tracer, mode or tensor subclass needs PyTorch's own operator; enable() serves those"
_WINDOW = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups"
)
_aten, _is_grad_on = torch.ops.aten, torch.is_grad_enabled


def steps_aside(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    """Whether the call must go to PyTorch's own function. After `enable`, that is the quicker way to our kernels."""
    if override.is_enabled:
        return True
    if is_compiling():
        are_ours = type(x) in PLAIN_TYPES and type(w) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
        return is_compiling_for_others() or not are_ours or not can_serve(x)
    if not are_plain((x, w, bias)) or is_intercepted():
        reports.record("a converted layer", [OUTPUT], _INTERCEPTED)
    elif not can_serve(x):
        reports.record(f"a converted layer with weights {list(w.shape)}", [OUTPUT], why_not_served(x))
    else:
        return False
    return True


def can_serve(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and (tensor.is_cuda or tensor.is_cpu)


def why_not_served(tensor: Tensor) -> str:
    return f"ckiree has no convolution of {tensor.dtype} on {tensor.device.type}"


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    """As `torch.nn.functional.conv2d` and its like."""
    rank = weight.dim() - 2
    stride, dilation = per_axis(stride, "stride", rank), per_axis(dilation, "dilation", rank)
    if isinstance(padding, str):
        padding, after = named_padding(padding, weight.shape[2:], stride, dilation)
        input = input if padding == after else pad_ends(input, padding, after)
    return convolution(input, weight, bias, stride, per_axis(padding, "padding", rank), dilation, False, (0,), groups)


def _transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None = None,
    stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Tensor:  # fmt: skip
    rank = weight.dim() - 2
    stride, dilation = per_axis(stride, "stride", rank), per_axis(dilation, "dilation", rank)
    padding, extra = per_axis(padding, "padding", rank), per_axis(output_padding, "output_padding", rank)
    return convolution(input, weight, bias, stride, padding, dilation, True, extra, groups)


def convolution(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    """As `torch.convolution`, but the batch may be missing."""
    if x.dim() + 1 == w.dim():
        return convolution(x.unsqueeze(0), w, bias, *window).squeeze(0)
    if is_compiling():
        return torch.ops.ckiree.converted(x, w, bias, *window)
    if is_autocast_on():
        x, w, bias = autocast_operands((x, w, bias))
    plan = conv_plans.forward_plan(x, w, bias, window)
    if not plan.is_left and _is_grad_on() and any_requires_grad(x, w, bias):
        return _apply(x, w, bias, window, plan.run, conv_plans.backward)
    return plan.run(x, w, bias) if plan.run else torch.convolution(x, w, bias, *window)


class ckiree_convolution(torch.autograd.Function):
    """It saves what PyTorch's own operator does, so either may stand in for the other when a checkpoint is redone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, window: Any, run: Any, backward: Any) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.rest = None if bias is None else bias.shape, window, backward
        return run(x, w, bias) if run else stock_convolution(x, w, bias, *window)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Sequence[Tensor | None]:
        (x, w), (bias_sizes, window, run), needs = ctx.saved_tensors, ctx.rest, ctx.needs_input_grad[:3]
        if is_compiling() and run is conv_plans.backward:
            run = _aten.convolution_backward
        elif _is_grad_on() or run is conv_plans.backward and (not are_plain((dy, x, w)) or is_intercepted()):
            reason = "its gradient is differentiated again; enable() serves that" if _is_grad_on() else _INTERCEPTED
            reports.record("a converted layer", [name for name, each in zip(GRADIENTS, needs) if each], reason)
            run = _aten.convolution_backward
        return *run(dy, x, w, bias_sizes, *window, needs), None, None, None


_apply = quick_apply(ckiree_convolution)


def _traced(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    """What `torch.compile` makes of a call. A layer that we leave keeps aten's operator, which Inductor knows."""
    if is_autocast_on():
        x, w, bias = autocast_operands((x, w, bias))
    layer = lookahead.traced_layer(x, w, bias, *window)
    if layer and isinstance(reason := why_slower_compiled(layer) or route(layer, [OUTPUT])[OUTPUT], str):
        reports.record(layer, wanted_results(x, w, bias), reason)
        return torch.convolution(x, w, bias, *window)
    if is_fake(x):
        lookahead.note_aten_call(x, w, bias, *window)
    operators = torch.ops.ckiree

    def run(*tensors: Tensor | None) -> Tensor:
        return operators.convolution(*tensors, *window)

    return _apply(x, w, bias, window, run, operators.convolution_backward)


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """An operator for compiled graphs alone. It has no gradient, and follows the layouts that the compiler picks."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ckiree::{name}", fake, lib=library)


_define(f"convolution(Tensor x, Tensor w, Tensor? bias, {_WINDOW}) -> Tensor", conv_plans.forward, _aten.convolution)
_define(
    f"convolution_backward(Tensor dy, Tensor x, Tensor w, SymInt[]? bias_sizes, {_WINDOW}, bool[3] needs) "
    "-> (Tensor, Tensor, Tensor)",
    conv_plans.backward, _aten.convolution_backward,
)  # fmt: skip
library.define(f"converted(Tensor x, Tensor w, Tensor? bias, {_WINDOW}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("converted", _traced, "CompositeImplicitAutograd")


def _whole(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int,
) -> Tensor:  # fmt: skip
    if transposed:
        return _transpose(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def _spellings(name: str) -> list[Any]:
    operator = getattr(_aten, name)
    return [
        getattr(torch, name),
        operator,
        *(getattr(operator, each) for each in operator.overloads() if each != "out"),
    ]


# For each of PyTorch's functions: ours, and the numbers of axes that its weight may have.
FUNCTIONS = dict.fromkeys(_spellings("convolution"), (_whole, (3, 4, 5))) | {
    function: (ours, (rank + 2,))
    for name, ours in (("conv", convolve), ("conv_transpose", _transpose))
    for rank in (1, 2, 3)
    for function in _spellings(f"{name}{rank}d")
}


class Redirection(TorchFunctionMode):
    """Inside it, PyTorch's convolution functions are ours."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in FUNCTIONS and _takes(FUNCTIONS[func][1], *args, **kwargs):
            return FUNCTIONS[func][0](*args, **kwargs)
        return func(*args, **kwargs)


def _takes(axes: tuple[int, ...], input: Tensor, weight: Tensor, bias: Any = None, *_: Any, **__: Any) -> bool:
    return not steps_aside(input, weight, bias) and weight.dim() in axes
