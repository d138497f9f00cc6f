"""`aten::convolution` and its backward operator on our kernels, for `enable` and `convert` alike.

The first call of a kind makes a plan. A later one reads its tensors' shapes once, looks the plan up and launches.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from ckiree.background import queue
from ckiree.errors import CkireeError
from ckiree.ops.problem import Problem
from ckiree.runtime.torch_internals import convolves_channels_last, is_jit_tracing, present_kernel, stock_convolution
from ckiree.torch import lookahead, reports
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, Layer, in_format, wanted_results
from ckiree.torch.launching import launcher
from ckiree.torch.precision import conv_setting
from ckiree.torch.routing import route

Run = Callable[..., Any]

_MOST_PLANS = 4096
_TRACED = "torch.jit.trace would record our reading of sizes; the traced model's own calls are served"
# Indexed by whether the tensors are on a GPU.
_STOCK_BACKWARD = [present_kernel("aten::convolution_backward", key) for key in ("CPU", "CUDA")]

_forward_plans: dict[Any, "ForwardPlan"] = {}
_backward_plans: dict[Any, Run | None] = {}
_is_rehearsal = ContextVar("is_rehearsal", default=False)


class ForwardPlan:
    """`run(x, w, bias)` is None if the output is left to PyTorch. With `is_left`, so are its gradients."""

    __slots__ = ("run", "is_left")

    def __init__(self, run: Run | None = None, is_left: bool = True) -> None:
        self.run, self.is_left = run, is_left


def forward(x: Tensor, w: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    if is_jit_tracing():
        reports.record("a traced call", [OUTPUT], _TRACED)
    elif run := forward_plan(x, w, bias, window).run:
        return run(x, w, bias)
    return stock_convolution(x, w, bias, *window)


def forward_plan(x: Tensor, w: Tensor, bias: Tensor | None, window: Sequence[Any]) -> ForwardPlan:
    stride, padding, dilation, transposed, extra, groups = window
    device = x.get_device()
    # The lists may be short, so other entries keep them apart.
    key = (
        *stride, x.shape, *padding, x.stride(), *dilation, w.shape, *extra, w.stride(), transposed, groups,
        x.dtype, w.dtype, device, w.get_device(), conv_setting(device >= 0),
        None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.get_device()),
    )  # fmt: skip
    try:
        return _forward_plans[key]
    except KeyError:
        pass
    if not (layer := _layer(x, w, bias, window)):
        return ForwardPlan()
    lookahead.start(layer, wanted := wanted_results(x, w, bias))
    lookahead.start_aten_calls(layer)
    if _is_rehearsal.get():
        reports.record_routes(layer, route(layer, wanted))
        return ForwardPlan()
    return _remember(_forward_plans, key, _plan_forward(layer, x, w, bias, wanted))


def backward(dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, *options: Any) -> Sequence[Tensor | None]:
    stride, padding, dilation, transposed, extra, groups, needs = options
    device = dy.get_device()
    if is_jit_tracing():
        return _STOCK_BACKWARD[device >= 0](dy, x, w, bias_sizes, *options)
    key = (
        *stride, x.shape, *padding, x.stride(), *dilation, w.shape, *extra, w.stride(), transposed, groups, *needs,
        dy.shape, dy.stride(), dy.dtype, x.dtype, w.dtype, device, x.get_device(), w.get_device(),
        conv_setting(device >= 0),
    )  # fmt: skip
    try:
        run = _backward_plans[key]
    except KeyError:
        run = _remember(_backward_plans, key, _plan_backward(dy, x, w, bias_sizes, options[:-1], needs))
    return run(dy, x, w) if run else _STOCK_BACKWARD[device >= 0](dy, x, w, bias_sizes, *options)


def forget_plans() -> None:
    """Each kind of call is then planned, and so recorded, again. Its kernels stay loaded."""
    _forward_plans.clear()
    _backward_plans.clear()


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Calls inside only start on their kernels, and PyTorch computes their results."""
    forget_plans()
    token = _is_rehearsal.set(True)
    try:
        yield
    finally:
        _is_rehearsal.reset(token)


def _layer(x: Tensor, w: Tensor, bias: Tensor | None, window: Sequence[Any]) -> Layer | None:
    """None if the arguments are wrong, which is for PyTorch to say."""
    if any(each is not None and (each.dtype, each.device) != (x.dtype, x.device) for each in (w, bias)):
        return None
    try:
        channels_last = convolves_channels_last(x, w, bias, *window) if window[-1] > 0 else False
        layer = Layer.of_aten(x.shape, w.shape, x.dtype, x.device, bias is not None, channels_last, *window)
    except (CkireeError, RuntimeError, TypeError):
        return None
    return layer


def _plan_forward(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None, wanted: list[str]) -> ForwardPlan:
    operands = [x, w] if bias is None else [x, w, bias]
    launch = _launchers(layer, route(layer, [OUTPUT]), {OUTPUT: operands}).get(OUTPUT)
    if not launch:
        gradients = route(layer, GRADIENTS[:2])
        is_left = all(isinstance(each, str) for each in gradients.values())
        if is_left:  # `convert` will not see the backward pass.
            reports.record_routes(layer, {name: each for name, each in gradients.items() if name in wanted})
        return ForwardPlan(None, is_left)
    return ForwardPlan(launch, False)


def _plan_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, window: Sequence[Any], needs: Sequence[bool]
) -> Run | None:
    layer = _layer(x, w, None, window)
    if not layer or (dy.dtype, dy.device) != (x.dtype, x.device) or not _has_shape(layer, dy):
        return None
    wanted, is_transposed = [name for name, is_needed in zip(GRADIENTS, needs) if is_needed], window[3]
    lookahead.start(layer, wanted)
    channels_last = layer.window.channels_last
    copies_dy, dy = not _is_in_format(dy, channels_last), in_format(dy, channels_last)
    operands = zip(GRADIENTS, ([dy, w], [dy, x] if is_transposed else [x, dy], [dy]))
    if not (launches := _launchers(layer, route(layer, wanted), dict(operands))):
        return None
    to_x, to_w, to_bias = map(launches.get, GRADIENTS)
    left = [name in wanted and name not in launches for name in GRADIENTS]
    stock, nothing = _STOCK_BACKWARD[dy.is_cuda] if any(left) else None, (None, None, None)

    def run(dy: Tensor, x: Tensor, w: Tensor) -> Sequence[Tensor | None]:
        if copies_dy:  # Once, for all three.
            dy = in_format(dy, channels_last)
        dx, dw, dbias = stock(dy, x, w, bias_sizes, *window, left) if stock else nothing
        if to_x:
            dx = to_x(dy, w)
        if to_w:
            dw = to_w(dy, x) if is_transposed else to_w(x, dy)
        return dx, dw, to_bias(dy) if to_bias else dbias

    return run


def _has_shape(layer: Layer, dy: Tensor) -> bool:
    with contextlib.suppress(CkireeError):
        return layer.y == dy.shape
    return False


def _is_in_format(tensor: Tensor, channels_last: bool) -> bool:
    return (tensor.movedim(1, -1) if channels_last else tensor).is_contiguous()


def _launchers(layer: Layer, routes: dict[str, Problem | str], operands: dict[str, list[Tensor]]) -> dict[str, Run]:
    """For the results that are ours. A kernel that cannot be built or loaded is left to PyTorch too."""
    launchers = {}
    for name, problem in routes.items():
        if not isinstance(problem, str):
            try:
                launchers[name] = launcher(queue.kernel(problem, layer.space), operands[name])
            except CkireeError as error:
                routes[name] = str(error)
    reports.record_routes(layer, routes)
    return launchers


def _remember(plans: dict[Any, Any], key: Any, plan: Any) -> Any:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan
