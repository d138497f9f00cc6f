"""Each operation in PyTorch. Both the peers and the reference are made from these."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ckiree.ops import Conv, GroupedGemm, Reduce
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS
from ckiree.ops.gemm.reference import NUMBERS
from ckiree.ops.reduce.problem import MOMENTS
from ckiree.tools.bench.tensors import channels_first

_NORMS = {"absmax": torch.inf, "norm1": 1, "norm2": 2}


def swiglu(values: torch.Tensor) -> torch.Tensor:
    gate, factor = values.chunk(2, dim=-1)
    return functional.silu(gate) * factor


def activated(activation: str | None, values: torch.Tensor) -> torch.Tensor:
    return values if not activation else (swiglu if activation == "swiglu" else getattr(functional, activation))(values)


def reduction(problem: Reduce, x: torch.Tensor) -> Any:
    """Without alpha, beta and keepdims."""
    axes, op = problem.axis, problem.op
    if not axes:  # To PyTorch, no axes means all of them.
        x, axes = x[None], (0,)
    if problem.return_indices or op == "prod":
        if len(axes) > 1:
            x = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
        function = {"prod": torch.prod, "min": torch.min}.get(op, torch.max)
        return function(x.abs() if op == "absmax" else x, axes[0] if len(axes) == 1 else -1)
    if op in MOMENTS:
        return getattr(torch, op)(x, axes, correction=0)
    if op in _NORMS:
        return torch.linalg.vector_norm(x, _NORMS[op], axes)
    function = {"mean": torch.mean, "min": torch.amin, "max": torch.amax}.get(op, torch.sum)
    return function(x.square() if op == "sum_squares" else x, axes)


def convolution(problem: Conv, inputs: dict[str, Any], dtype: Any, *, last: bool) -> Callable[[], torch.Tensor]:
    """A call that gives the bare convolution, with PyTorch's axes. `dtype`, if given, is converted to in each call."""
    tensors = {
        tensor: channels_first(problem, tensor, inputs[name]) for tensor, name in ARGUMENTS[problem.direction].items()
    }
    missing = RESULTS[problem.direction]
    shape = problem.shape(missing, "NC" + "DHW"[-problem.rank :])
    # This one only gives a shape, so no call should pay for converting it.
    tensors[missing] = next(iter(tensors.values())).new_empty(shape, dtype=dtype)
    stride, dilation, padding = list(problem.stride), list(problem.dilation), list(map(min, problem.padding))
    # PyTorch pads both sides alike, so the rest goes into the image.
    rest = [side - min(pair) for pair in reversed(problem.padding) for side in pair]
    is_lopsided = any(rest)
    if is_lopsided:
        tensors["x"] = functional.pad(tensors["x"], rest)
    if problem.rank == 1:  # PyTorch has channels last only in 2-D and 3-D.
        tensors = {tensor: array.unsqueeze(2) for tensor, array in tensors.items()}
        stride, dilation, padding = [1, *stride], [1, *dilation], [0, *padding]
    channels_last = torch.channels_last_3d if problem.rank == 3 else torch.channels_last
    memory_format = channels_last if last else torch.contiguous_format
    # Unlike `contiguous`, a new tensor has the format's strides on axes of size 1 too.
    stored = [torch.empty_like(tensors[each], memory_format=memory_format).copy_(tensors[each]) for each in "yxw"]
    window = (stride, padding, dilation, False, [0] * len(stride), problem.groups)

    def run() -> torch.Tensor:
        y, x, w = [each.to(dtype) for each in stored] if dtype else stored
        if missing == "y":
            return torch.ops.aten.convolution(x, w, None, *window)
        dx, dw, _ = torch.ops.aten.convolution_backward(y, x, w, None, *window, [missing == "x", missing == "w", False])
        return dw if missing == "w" else functional.pad(dx, [-side for side in rest]) if is_lopsided else dx

    return run


def decoded(stored: Any, scale: Any, blocks: dict[str, int], packing: str | None, dtype: torch.dtype) -> torch.Tensor:
    """Quantised matrices [G, K, N], or an a [M, K], times their blocks' scales."""

    def matrix(numbers: torch.Tensor, factors: torch.Tensor, height: int) -> torch.Tensor:
        if packing:
            codes = torch.stack([numbers & 15, numbers >> 4], -1).flatten(1).int()
            numbers = torch.tensor(NUMBERS[packing], dtype=torch.float32, device=codes.device)[codes]
        factors = torch.exp2(factors.float() - 127) if factors.dtype == torch.uint8 else factors.float()
        factors = factors.repeat_interleave(height, 0).repeat_interleave(blocks["k"], 1)
        return (numbers.float() * factors[: numbers.shape[0], : numbers.shape[1]]).to(dtype)

    if stored.ndim == 2:
        return matrix(stored, scale, 1)
    return torch.stack([matrix(*each, blocks["n"]) for each in zip(stored.mT, scale.mT)]).mT


def without_blocks(problem: GroupedGemm, inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """The inputs, with plain matrices of this type in place of those whose blocks have scales."""
    plain = dict(inputs)
    for name in "ab":
        if blocks := problem.blocks(name):
            plain[name] = decoded(inputs[name], plain.pop(f"scale_{name}"), blocks, None, dtype)
    return plain


def gemm_loop(problem: GroupedGemm, inputs: dict[str, Any], dtype: Any, multiply: Callable[..., Any] = torch.mm) -> Any:
    """The whole problem but for beta, one group after another. `dtype`, if given, is converted to first."""

    def group(a: Any, b: Any, bias: Any = None, scale_a: Any = None, scale_b: Any = None) -> torch.Tensor:
        values = multiply(a.to(dtype), b.to(dtype)) if dtype else multiply(a, b)
        values = values if scale_a is None else values * scale_a.reshape(-1, 1)
        values = values if scale_b is None else values * scale_b
        values = values if problem.alpha == 1 else values * problem.alpha
        return activated(problem.activation, values if bias is None else values + bias)

    if problem.form == "list":
        return [group(**dict(zip(inputs, each))) for each in zip(*inputs.values())]
    given = dict(inputs)
    ends, gather = given.pop("offsets").tolist(), given.pop("gather", None)
    # The axis of an input that the groups divide among them. Other inputs have an entry for each group, or are shared.
    ragged = {"a": 0, "scale_a": 0} if problem.form == "ragged_m" else {"a": 1, "b": 0}
    ragged = {name: axis for name, axis in ragged.items() if name in given and given[name].ndim}
    if gather is not None:
        given |= {name: given[name].index_select(0, gather) for name in ragged}

    def part(name: str, number: int, start: int, end: int) -> torch.Tensor:
        if name in ragged:
            return given[name].narrow(ragged[name], start, end - start)
        return given[name][number] if given[name].ndim > (name == "scale_a") else given[name]

    spans = enumerate(zip([0, *ends], ends))
    parts = [group(**{name: part(name, number, *span) for name in given}) for number, span in spans]
    return torch.cat(parts) if problem.form == "ragged_m" else torch.stack(parts)
