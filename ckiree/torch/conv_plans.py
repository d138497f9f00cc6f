"""`aten::convolution` and its backward operator on our kernels, for `enable` and `convert` alike.

The first call of a kind makes a plan. A later one looks the plan up and launches. A
call at new sizes takes its routes and kernels from an earlier one in their class.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal

from torch import Tensor

from ckiree.background import queue
from ckiree.errors import CkireeError
from ckiree.runtime.torch_internals import convolves_channels_last, is_jit_tracing, present_kernel, stock_convolution
from ckiree.torch import lookahead, reports
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, Layer, in_format, wanted_results
from ckiree.torch.known_calls import KnownCalls
from ckiree.torch.launching import Launchers
from ckiree.torch.routing import route
from ckiree.tuning import classes_of

Run = Callable[..., Any]
Operands = dict[str, list[Tensor]]  # Of each result.

_MOST_CLASSES = 4096
_TRACED = "torch.jit.trace would record our reading of sizes; the traced model's own calls are served"
# Indexed by whether the tensors are on a GPU.
_STOCK_BACKWARD = [present_kernel("aten::convolution_backward", key) for key in ("CPU", "CUDA")]

_forward_plans: KnownCalls["ForwardPlan"] = KnownCalls()
_backward_plans: KnownCalls[Run | Literal[False]] = KnownCalls()
_by_class: dict[Any, Any] = {}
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
    tensors = (x, w) if bias is None else (x, w, bias)
    if plan := _forward_plans.find(tensors, window):
        return plan
    if not (layer := _layer(x, w, bias, window)):
        return ForwardPlan()
    wanted = wanted_results(x, w, bias)
    if _is_rehearsal.get():
        lookahead.start(layer, wanted)
        reports.record_routes(layer, route(layer, wanted))
        return ForwardPlan()
    return _forward_plans.add(tensors, window, _plan_forward(layer, x, w, bias, wanted))


def backward(dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, *options: Any) -> Sequence[Tensor | None]:
    run = not is_jit_tracing() and _backward_plans.find(tensors := (x, w, dy), options)
    if run is None:
        run = _backward_plans.add(
            tensors, options, _plan_backward(dy, x, w, bias_sizes, options[:-1], options[-1]) or False
        )
    return run(dy, x, w) if run else _STOCK_BACKWARD[dy.is_cuda](dy, x, w, bias_sizes, *options)


def forget_plans() -> None:
    """Each kind of call is then planned, and so recorded, again. Its kernels stay loaded."""
    _forward_plans.clear()
    _backward_plans.clear()
    _by_class.clear()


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
        return layer if layer.y else None
    except (CkireeError, RuntimeError, TypeError):
        return None


def _plan_forward(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None, wanted: list[str]) -> ForwardPlan:
    operands = [x, w] if bias is None else [x, w, bias]
    if launch := _launchers(layer, {OUTPUT: operands}, wanted, lookahead.start_forward).get(OUTPUT):
        return ForwardPlan(launch, False)
    if (is_left := _by_class.get(key := (layer.kind, *wanted))) is None:
        gradients = route(layer, GRADIENTS[:2])
        is_left = _remember(key, all(isinstance(each, str) for each in gradients.values()))
        if is_left:  # `convert` will not see the backward pass.
            reports.record_routes(layer, {name: each for name, each in gradients.items() if name in wanted})
    return ForwardPlan(None, is_left)


def _plan_backward(
    dy: Tensor, x: Tensor, w: Tensor, bias_sizes: Any, window: Sequence[Any], needs: Sequence[bool]
) -> Run | None:
    layer = _layer(x, w, None, window)
    if not layer or (dy.dtype, dy.device, dy.shape) != (x.dtype, x.device, layer.y):
        return None
    wanted, is_transposed = [name for name, is_needed in zip(GRADIENTS, needs) if is_needed], window[3]
    channels_last = layer.window.channels_last
    copies_dy, dy = not _is_in_format(dy, channels_last), in_format(dy, channels_last)
    operands = zip(GRADIENTS, ([dy, w], [dy, x] if is_transposed else [x, dy], [dy]))
    needed = {name: tensors for name, tensors in operands if name in wanted}
    if not (launches := _launchers(layer, needed, wanted, lookahead.start)):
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


def _is_in_format(tensor: Tensor, channels_last: bool) -> bool:
    return (tensor.movedim(1, -1) if channels_last else tensor).is_contiguous()


def _launchers(layer: Layer, operands: Operands, wanted: list[str], look_ahead: Callable[..., None]) -> dict[str, Run]:
    """For the results that are ours, out of those that have `operands`."""
    kind, size = (layer.kind, *wanted), layer.output_size or layer.x[2:]
    if (classes := _by_class.get((kind, *operands))) is None:
        classes = _remember((kind, *operands), _classes_of(layer, operands))
    found = [each.of([tuple(tensor.shape) for tensor in operands[name]], size) for name, each in classes.items()]
    key = (kind, *operands, *[each[0] for each in found]) if found and all(found) else None
    shapes = {OUTPUT: layer.output_size and layer.y, GRADIENTS[0]: None if layer.output_size else layer.x}
    if (launchers := _by_class.get(key)) is not None:
        lookahead.start_aten_calls(layer)
        return {name: each.like(operands[name], shapes.get(name)) for name, each in launchers.items()}

    look_ahead(layer, wanted)
    launchers, runs, routes = {}, {}, route(layer, list(operands))
    for name, problem in routes.items():
        if not isinstance(problem, str):
            try:
                launchers[name] = Launchers(queue.kernel(problem, layer.space), operands[name])
                runs[name] = launchers[name].like(operands[name], shapes.get(name))
            except CkireeError as error:  # A kernel that cannot be built or loaded is left to PyTorch too.
                routes[name], key = str(error), None
    reports.record_routes(layer, routes)
    if key:
        _remember(key, launchers)
    return runs


def _classes_of(layer: Layer, results: Iterable[str]) -> dict[str, Any]:
    try:
        return {name: classes_of(layer.problem(name)) for name in results}
    except CkireeError:
        return {}


def _remember(key: Any, found: Any) -> Any:
    if len(_by_class) >= _MOST_CLASSES:
        _by_class.clear()
    _by_class[key] = found
    return found
