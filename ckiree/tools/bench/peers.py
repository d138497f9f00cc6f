"""The routes to beat."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ckiree.ops import Conv, Experts, GroupedGemm, Reduce
from ckiree.ops.problem import FP8, Problem
from ckiree.runtime.torch_internals import grouped_mm, onednn_linear, scaled_grouped_mm, tree_map
from ckiree.tools.bench import layers, pytorch
from ckiree.tools.bench.cublas import grouped_batched_gemm

Routes = dict[str, Callable[[], Any]]


def peers(problem: Problem, inputs: dict[str, Any], *, on_gpu: bool, only_channels_first: bool = False) -> Routes:
    if isinstance(problem, Reduce):
        plain = _eager_and_compiled(lambda x: pytorch.reduction(problem, x), [inputs["x"]], on_gpu)
        return plain if on_gpu else plain | _composed_reductions(problem, inputs["x"])
    if isinstance(problem, Experts):
        return _layers(problem, layers.dequantised(problem, inputs), on_gpu)
    routes: Routes = {}
    if isinstance(problem, Conv):
        for name in ["channels_first", *["channels_last"] * (not only_channels_first)]:
            route = functools.partial(pytorch.convolution, problem, inputs, last=name == "channels_last")
            routes |= {name: route(None)} if on_gpu else _in_each_type(problem, name, route)
        return routes
    assert isinstance(problem, GroupedGemm)
    inputs = pytorch.without_blocks(problem, inputs, torch.bfloat16)  # PyTorch's grouped product has no such scales.
    if not on_gpu:
        return _cpu_gemms(problem, inputs)
    if problem.form != "list":
        return _grouped_mm(problem, **inputs)
    routes["cublas_loop"] = lambda: pytorch.gemm_loop(problem, inputs, None)
    # cuBLAS's grouped kernels need rows of whole 16-byte vectors.
    if problem.aligned and not torch.version.hip:
        routes["cublas_grouped"] = grouped_batched_gemm(inputs["a"], inputs["b"])
    return routes


def _layers(problem: Experts, inputs: dict[str, Any], on_gpu: bool) -> Routes:
    forms = {"eager": layers.sorted_layer}
    if on_gpu:
        torch.compiler.reset()
        forms["compiled"] = torch.compile(layers.sorted_layer, dynamic=False)
    else:
        forms["loop"] = layers.looped_layer
    return {name: layers.passes(problem, form, inputs) for name, form in forms.items()}


def _composed_reductions(problem: Reduce, x: torch.Tensor) -> Routes:
    """On a CPU, some of PyTorch's reductions are many times slower than two of its others."""
    axes = problem.axis
    if problem.op == "mean":
        return {"sum": lambda: x.sum(axes) / problem.length}
    if problem.op == "absmax" and not problem.return_indices:
        return {"amax_amin": lambda: torch.maximum(x.amax(axes), -x.amin(axes))}
    return {}


def _in_each_type(problem: Problem, name: str, route_in: Callable[[Any], Callable[[], Any]]) -> Routes:
    """A CPU may lack a narrow type's arithmetic, and then converting to float32 and back is faster."""
    routes = {} if problem.dtype in FP8 else {name: route_in(None)}
    if problem.dtype != "float32":
        wide, narrow = route_in(torch.float32), getattr(torch, problem.outputs()[0].dtype)
        routes[f"{name}_f32"] = lambda: tree_map(lambda result: result.to(narrow), wide())
    return routes


def _cpu_gemms(problem: GroupedGemm, inputs: dict[str, Any]) -> Routes:
    def loop(multiply: Callable[..., Any]) -> Callable[[Any], Callable[[], Any]]:
        return lambda dtype: functools.partial(pytorch.gemm_loop, problem, inputs, dtype, multiply)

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
    return onednn_linear(left, right.T, None, "none", [], "")


def _eager_and_compiled(function: Callable[..., Any], arguments: list[Any], on_gpu: bool) -> Routes:
    routes: Routes = {"eager": functools.partial(function, *arguments)}
    if on_gpu:
        torch.compiler.reset()  # Dynamo stops compiling a function after a few shapes.
        routes["compiled"] = functools.partial(torch.compile(function, dynamic=False), *arguments)
    return routes


def _grouped_mm(problem: GroupedGemm, a: Any, b: Any, offsets: Any, gather: Any = None, **scales: Any) -> Routes:
    if scales:
        factors = scales["scale_a"], scales["scale_b"]
        return {"scaled_grouped_mm": lambda: scaled_grouped_mm(a, b, *factors, offs=offsets, out_dtype=torch.bfloat16)}
    if problem.dtype == "float16":  # PyTorch's grouped kernel is for bfloat16 alone.
        a, b = a.bfloat16(), b.bfloat16()
    if gather is None:
        return {"grouped_mm": functools.partial(_grouped_product, a, b, offsets)}
    return _eager_and_compiled(_grouped_product, [a, b, offsets, gather], on_gpu=True)


def _grouped_product(a: Any, b: Any, offsets: Any, gather: Any = None) -> torch.Tensor:
    if gather is None:
        return grouped_mm(a, b, offs=offsets)
    return pytorch.swiglu(grouped_mm(a[gather], b, offs=offsets))
