"""The same problems in PyTorch: the routes to beat, and a more precise one that checks our result."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ckiree.ops import Conv, GroupedGemm, Reduce
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS
from ckiree.ops.problem import FP8, Problem
from ckiree.tools.bench.cublas import grouped_batched_gemm
from ckiree.tools.bench.tensors import channels_first

Routes = dict[str, Callable[[], Any]]
_NORMS = {"absmax": torch.inf, "norm1": 1, "norm2": 2}


def peers(problem: Problem, inputs: dict[str, Any], *, on_gpu: bool, only_channels_first: bool = False) -> Routes:
    if isinstance(problem, Reduce):
        return _eager_and_compiled(lambda x: _reduce(problem, x), [inputs["x"]], on_gpu)
    routes: Routes = {}
    if isinstance(problem, Conv):
        for name in ["channels_first", *["channels_last"] * (not only_channels_first)]:
            route = functools.partial(_conv, problem, inputs, last=name == "channels_last")
            routes |= {name: route(None)} if on_gpu else _in_each_type(problem, name, route)
        return routes
    assert isinstance(problem, GroupedGemm)
    if not on_gpu:
        return _cpu_gemms(problem, inputs)
    if problem.form != "list":
        return _grouped_mm(problem, **inputs)
    routes["cublas_loop"] = lambda: _gemm_loop(problem, inputs, None)
    # cuBLAS's grouped kernels need rows of whole 16-byte vectors.
    if problem.aligned and not torch.version.hip:
        routes["cublas_grouped"] = grouped_batched_gemm(inputs["a"], inputs["b"])
    return routes


def _in_each_type(problem: Problem, name: str, route_in: Callable[[Any], Callable[[], Any]]) -> Routes:
    """A CPU may lack a narrow type's arithmetic, and then converting to float32 and back is faster."""
    routes = {} if problem.dtype in FP8 else {name: route_in(None)}
    if problem.dtype != "float32":
        wide, narrow = route_in(torch.float32), getattr(torch, problem.outputs()[0].dtype)
        routes[f"{name}_f32"] = lambda: tree_map(lambda result: result.to(narrow), wide())
    return routes


def _cpu_gemms(problem: GroupedGemm, inputs: dict[str, Any]) -> Routes:
    def loop(multiply: Callable[..., Any]) -> Callable[[Any], Callable[[], Any]]:
        return lambda dtype: functools.partial(_gemm_loop, problem, inputs, dtype, multiply)

    routes = _in_each_type(problem, "mm", loop(torch.mm))
    if torch.backends.mkldnn.is_available():
        routes |= _in_each_type(problem, "onednn", loop(_onednn_product))
    if problem.dtype != "float32":
        routes.pop("onednn", None)  # In 16 bits, torch.mm is oneDNN wherever the CPU has the instructions.
    if problem.form != "list" and problem.dtype not in FP8:
        routes["grouped_mm"] = functools.partial(_grouped_product, **inputs)
    return routes


def _onednn_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In float32, torch.mm goes to MKL, which takes twice as long on some processors."""
    if not left.numel():
        return left @ right
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def worst_error(problem: Problem, inputs: dict[str, Any], result: Any) -> float:
    """The largest error of any element, as a share of what rounding explains. Above 1, or NaN, the result is wrong."""
    wide, _ = _precision(problem)
    if isinstance(problem, Conv):
        result = channels_first(problem, RESULTS[problem.direction], result)
        expected = _conv(problem, inputs, wide, last=False)().reshape(result.shape)
    elif isinstance(problem, GroupedGemm):
        expected = _gemm_loop(problem, inputs, wide)
    else:
        assert isinstance(problem, Reduce)
        expected = _reduce(problem, inputs["x"].to(wide))
    return error_between(problem, result, expected)


def _precision(problem: Problem) -> tuple[Any, float]:
    """A type to compare in, and the error of summation as a share of a typical result."""
    return (torch.float64, 2e-4) if problem.dtype in ("float32", "float64") else (torch.float32, 4e-3)


def error_between(problem: Problem, result: Any, expected: Any) -> float:
    """As `worst_error`, for a given reference."""
    wide, summation = _precision(problem)
    shares = [torch.zeros(())]
    for got, want in zip(*(each if isinstance(each, list | tuple) else [each] for each in (result, expected))):
        if not got.is_floating_point():
            shares.append(torch.tensor(0.0 if torch.equal(got, want) else torch.inf))
        elif got.numel():
            limits, want = torch.finfo(got.dtype), want.to(wide)
            allowed = limits.eps / 2 * want.abs() + (summation * want.square().mean().sqrt() + limits.tiny)
            shares.append(((got.to(wide) - want).abs() / allowed).max().float().cpu())
    return torch.stack(shares).max().item()


def _eager_and_compiled(function: Callable[..., Any], arguments: list[Any], on_gpu: bool) -> Routes:
    routes: Routes = {"eager": functools.partial(function, *arguments)}
    if on_gpu:
        torch.compiler.reset()  # Dynamo stops compiling a function after a few shapes.
        routes["compiled"] = functools.partial(torch.compile(function, dynamic=False), *arguments)
    return routes


def _reduce(problem: Reduce, x: torch.Tensor) -> Any:
    axes, op = problem.axis, problem.op
    if problem.return_indices or op == "prod":
        if len(axes) > 1:
            x = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        function = {"prod": torch.prod, "min": torch.min}.get(op, torch.max)
        return function(x.abs() if op == "absmax" else x, axes[0] if len(axes) == 1 else -1)
    if op in _NORMS:
        return torch.linalg.vector_norm(x, _NORMS[op], axes)
    function = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}.get(op, torch.sum)
    return function(x.square() if op == "sum_squares" else x, axes)


def _conv(problem: Conv, inputs: dict[str, Any], dtype: Any, *, last: bool) -> Callable[[], Any]:
    """`dtype`, if given, is converted to in each call."""
    tensors = {
        tensor: channels_first(problem, tensor, inputs[name]) for tensor, name in ARGUMENTS[problem.direction].items()
    }
    missing = RESULTS[problem.direction]
    tensors[missing] = next(iter(tensors.values())).new_empty(problem.shape(missing, "NC" + "DHW"[-problem.rank :]))
    stride, dilation, padding = list(problem.stride), list(problem.dilation), [pair[0] for pair in problem.padding]
    if problem.rank == 1:  # PyTorch has channels last only in 2-D and 3-D.
        tensors = {tensor: array.unsqueeze(2) for tensor, array in tensors.items()}
        stride, dilation, padding = [1, *stride], [1, *dilation], [0, *padding]
    channels_last = torch.channels_last_3d if problem.rank == 3 else torch.channels_last
    memory_format = channels_last if last else torch.contiguous_format
    # Unlike `contiguous`, a new tensor has the format's strides on axes of size 1 too.
    stored = [torch.empty_like(tensors[each], memory_format=memory_format).copy_(tensors[each]) for each in "yxw"]
    if dtype:  # This one only gives a shape, so no call should pay for converting it.
        stored["yxw".index(missing)] = stored["yxw".index(missing)].to(dtype)
    window = (stride, padding, dilation, False, [0] * len(stride), problem.groups)

    def run() -> torch.Tensor:
        y, x, w = [each.to(dtype) for each in stored] if dtype else stored
        if missing == "y":
            return torch.ops.aten.convolution(x, w, None, *window)
        gradients = torch.ops.aten.convolution_backward(y, x, w, None, *window, [missing == "x", missing == "w", False])
        return gradients["xw".index(missing)]

    return run


def _swiglu(values: torch.Tensor) -> torch.Tensor:
    gate, factor = values.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * factor


def _gemm_loop(
    problem: GroupedGemm, inputs: dict[str, Any], dtype: Any, multiply: Callable[..., Any] = torch.mm
) -> Any:
    def product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return multiply(left.to(dtype), right.to(dtype)) if dtype else multiply(left, right)

    a, b = inputs["a"], inputs["b"]
    if problem.form == "list":
        return [product(left, right) for left, right in zip(a, b)]
    ends = inputs["offsets"].tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends)]
    if problem.form == "ragged_k":
        return torch.stack([product(a[:, span], b[span]) for span in spans])
    a = a.index_select(0, inputs["gather"]) if problem.gather else a
    parts = [product(a[span], right) for span, right in zip(spans, b)]
    if problem.scale_a:
        parts = [
            part * inputs["scale_a"][span, None] * scale for part, span, scale in zip(parts, spans, inputs["scale_b"])
        ]
    return _swiglu(torch.cat(parts)) if problem.activation else torch.cat(parts)


def _grouped_mm(problem: GroupedGemm, a: Any, b: Any, offsets: Any, gather: Any = None, **scales: Any) -> Routes:
    if scales:
        factors = scales["scale_a"], scales["scale_b"]
        return {
            "scaled_grouped_mm": lambda: torch._scaled_grouped_mm(
                a, b, *factors, offs=offsets, out_dtype=torch.bfloat16
            )
        }
    if problem.dtype == "float16":  # PyTorch's grouped kernel is for bfloat16 alone.
        a, b = a.bfloat16(), b.bfloat16()
    if gather is None:
        return {"grouped_mm": functools.partial(_grouped_product, a, b, offsets)}
    return _eager_and_compiled(_grouped_product, [a, b, offsets, gather], on_gpu=True)


def _grouped_product(a: Any, b: Any, offsets: Any, gather: Any = None) -> torch.Tensor:
    if gather is None:
        return torch._grouped_mm(a, b, offs=offsets)
    return _swiglu(torch._grouped_mm(a[gather], b, offs=offsets))
