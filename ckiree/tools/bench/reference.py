"""Checks a result on its own device, against PyTorch in a wider type. NumPy would take minutes at a GPU's sizes."""

from typing import Any

import torch

from ckiree.ops import Conv, Experts, GroupedGemm, Reduce
from ckiree.ops.conv.problem import RESULTS
from ckiree.ops.problem import Contraction, Problem
from ckiree.runtime.torch_internals import tree_leaves, tree_map
from ckiree.tools.bench import layers, pytorch
from ckiree.tools.bench.tensors import from_channels_first

_TF32_SUMMATION = 8 * 2.0**-9  # Truncation errs to one side, so this follows the largest results, not a typical one.
_LAYER_ROUNDINGS = 8
_EPILOGUE_ERROR = 2.0**-20  # Integers are scaled and activated in float32.


def expected(problem: Problem, inputs: dict[str, Any], old: float = 0) -> list[torch.Tensor]:
    """Each output before its rounding. `old` is the value that beta finds in every element of `out`."""
    torch.backends.cudnn.benchmark = False  # The search would take longer than this one call.
    wide, _ = _precision(problem)
    if isinstance(problem, Reduce):
        values, *indices = tree_leaves(pytorch.reduction(problem, inputs["x"].to(wide)))
        results = [values * problem.alpha + problem.beta * old, *indices]
        return [each.reshape(output.shape) for each, output in zip(results, problem.outputs())]
    if isinstance(problem, Experts):
        return layers.expected(problem, inputs, wide)
    assert isinstance(problem, Conv | GroupedGemm)
    if isinstance(problem.compute_dtype, tuple):
        operands = zip(inputs, (getattr(torch, name) for name in problem.compute_dtype))
        inputs = inputs | {name: tree_map(lambda each: each.to(dtype), inputs[name]) for name, dtype in operands}
    if isinstance(problem, Conv):
        results = [_convolution(problem, inputs)]
    else:
        results = tree_leaves(pytorch.gemm_loop(problem, pytorch.without_blocks(problem, inputs, wide), wide))
    return [each + problem.beta * old for each in results] if problem.beta else results


def _convolution(problem: Conv, inputs: dict[str, Any]) -> torch.Tensor:
    """In float64, since some of cuDNN's float32 algorithms err by a tenth of a typical result."""
    operands = {name: each.double() for name, each in inputs.items()}
    values = pytorch.convolution(problem, operands, None, last=False)() * problem.alpha
    if problem.bias:
        # The weights' channels are their first axis, and an image's its second.
        values += operands["bias"].reshape(-1, *[1] * (values.ndim - 1 - (problem.direction != "bwd_weight")))
    return from_channels_first(problem, RESULTS[problem.direction], pytorch.activated(problem.activation, values))


def _precision(problem: Problem) -> tuple[Any, float]:
    """A type to compare in, and the error of summation as a share of a typical result."""
    if isinstance(problem, Contraction) and problem.compute_dtype:
        return torch.float32, _TF32_SUMMATION if problem.compute_dtype == "tf32" else 4e-3
    is_wide = problem.dtype in ("float32", "float64", "int8", "int32")
    if isinstance(problem, Experts) and not is_wide:  # The hidden rows and each expert's result are rounded too.
        return torch.float32, _LAYER_ROUNDINGS * 2.0**-problem.x.element.mantissa
    return (torch.float64, 2e-4) if is_wide else (torch.float32, 4e-3)


def worst_error(problem: Problem, result: Any, reference: list[torch.Tensor]) -> float:
    """The largest error of any element, as a share of what rounding explains. Above 1, or NaN, the result is wrong."""
    pairs = zip(tree_leaves(result), reference, strict=True)
    shares = [_shares(problem, got, want).max().float() for got, want in pairs if got.numel()]
    return torch.stack(shares).max().item() if shares else 0.0


def _shares(problem: Problem, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if not want.is_floating_point():
        return torch.where(got == want, 0.0, torch.inf)
    summation = _precision(problem)[1] * want.square().mean().sqrt()
    if got.is_floating_point():
        limits = torch.finfo(got.dtype)
        allowed = limits.eps / 2 * want.abs() + (summation + limits.tiny)
        # A result beyond the type's range is right if it overflows as the reference does.
        overflowed, got = want.to(got.dtype).to(want.dtype), got.to(want.dtype)
        alike = (got == overflowed) | (got.isnan() & overflowed.isnan() & ~want.isnan())
        return ((got - want).abs() / allowed).masked_fill(alike, 0)
    bounds = torch.iinfo(got.dtype)
    allowed = 0.5 + _EPILOGUE_ERROR * want.abs() + (0 if problem.dtype.startswith("int") else summation)
    return (got.to(want.dtype) - want.clamp(float(bounds.min), float(bounds.max))).abs() / allowed
