"""The linalg that the operations share: sums of products, and what follows a sum."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, tensor
from iree.compiler.dialects import math as math_ops

from ckiree.dialects.dtypes import BY_NAME, F32, F64, I32, I64, DType, sum_type
from ckiree.dialects.tensors import Size, Tensor, as_index, cast, elementwise, filled, generic, index, part, scalar
from ckiree.dialects.tile import Tile
from ckiree.dialects.values import Value, select
from ckiree.limits import MOST_INT32_PRODUCTS
from ckiree.ops.problem import PRECISIONS, RUN_TIME, Contraction, Problem
from ckiree.ops.signature import scalar_argument


def _total_type(problem: Contraction, operands: Sequence[Tensor]) -> DType:
    total = sum_type(max((each.dtype for each in operands), key=lambda dtype: (dtype.is_float, dtype.bits)))
    return I64 if not total.is_float and problem.sum_length > MOST_INT32_PRODUCTS else total


def gather(source: Tensor, rows: Tensor) -> Tensor:
    """The chosen rows of `source`, along its axis t. An index out of range gives zeros."""
    axes = {"m" if name == "t" else name: rows.axes["m"] if name == "t" else size for name, size in source.axes.items()}

    def body(row: ir.Value) -> ir.Value:
        row = as_index(row)
        exists = arith.cmpi(arith.CmpIPredicate.ult, row, source.axes["t"])
        safe = arith.select(exists, row, index(0))
        at = [safe if name == "t" else linalg.IndexOp(position).result for position, name in enumerate(source.axes)]
        return arith.select(exists, tensor.extract(source.ir, at), scalar(0, source.dtype))

    return elementwise(axes, source.dtype, [rows], body)


def contract(
    problem: Contraction,
    tile: Tile | None,
    loops: Sequence[str],
    operands: Sequence[Tensor],
    result_axes: Mapping[str, Size],
    *,
    windows: Mapping[str, Mapping[str, int]] | None = None,
    typical: Sequence[int] | None = None,
    most_pixels: int | None = None,
) -> Tensor:
    """The sum of the two operands' products over the loops that the result lacks."""
    total = _total_type(problem, operands)
    rounding = (
        problem.compute_dtype if isinstance(problem.compute_dtype, tuple) else [each.dtype.name for each in operands]
    )

    def multiply_add(left: ir.Value, right: ir.Value, so_far: ir.Value) -> list[ir.Value]:
        a, b = (Value(cast(cast(each, BY_NAME[name]), total), total) for each, name in zip((left, right), rounding))
        return [(Value(so_far, total) + a * b).ir]

    attributes: dict[str, Any] = {
        "ck.tile": tile and tile.given(),
        "ck.split_k": problem.split_k,
        "ck.precision": problem.compute_dtype if problem.compute_dtype in PRECISIONS else None,
        "ck.typical": typical,
        "ck.most_pixels": most_pixels,
    }
    zeros = filled(result_axes, total, 0)
    return generic(loops, operands, [zeros], multiply_add, windows=windows, attributes=attributes)[0]


def _real_type(problem: Problem, dtype: DType) -> DType:
    """The float type in which to scale values of `dtype`. Integer results must not lose their low bits."""
    exact = not dtype.is_float and not BY_NAME[problem.out_dtype].is_float
    return F64 if exact or dtype.bits == 64 or problem.out_dtype == "float64" else F32


def scale(problem: Problem, sums: Tensor, scales: Sequence[Tensor] = (), bias: Tensor | None = None) -> Tensor:
    """alpha * scales * sums + bias."""
    if problem.alpha == 1 and not scales and not bias:
        return sums
    real, is_input = _real_type(problem, sums.dtype), problem.alpha == RUN_TIME
    scales = [*scales, scalar_argument("alpha")] if is_input else scales

    def body(*elements: ir.Value) -> ir.Value:
        value, *others = (Value(cast(element, real), real) for element in elements)
        value = math.prod(others[: len(scales)], start=value)
        if problem.alpha != 1 and not is_input:
            value = value * problem.alpha
        return (value + others[-1] if bias else value).ir

    return elementwise(sums.axes, real, [sums, *scales, *filter(None, [bias])], body)


def times_logistic(factor: Value, x: Value) -> Value:
    return factor / (Value(math_ops.exp(arith.negf(x.ir)), x.dtype) + 1.0)


def silu(x: Value) -> Value:
    return times_logistic(x, x)


def _gelu(x: Value) -> Value:
    return x * 0.5 * (Value(math_ops.erf((x * math.sqrt(0.5)).ir), x.dtype) + 1.0)


def _relu(x: Value) -> Value:
    return select(x < 0, 0, x)  # NaN stays NaN.


def activate(problem: Contraction, values: Tensor, half_columns: Size = None) -> Tensor:
    """The problem's activation. For swiglu, `half_columns` is half the size of the axis n."""
    if problem.activation is None:
        return values
    real = values.dtype if problem.activation == "relu" else _real_type(problem, values.dtype)
    inputs, function = [values], {"relu": _relu, "gelu": _gelu, "silu": silu}.get(problem.activation)
    if function is None:
        inputs = [part(values, n=(first, half_columns)) for first in (0, half_columns)]

    def body(*elements: ir.Value) -> ir.Value:
        gate, *up = (Value(cast(element, real), real) for element in elements)
        return (function(gate) if function else silu(gate) * up[0]).ir

    return elementwise(inputs[0].axes, real, inputs, body)


def activated_type(problem: Contraction, inputs: Mapping[str, Tensor]) -> DType:
    """The type that `contract`, `scale` and `activate` end in, given a, b, and any scales and bias."""
    total = _total_type(problem, [inputs["a"], inputs["b"]])
    unscaled = problem.alpha == 1 and len(inputs) == 2 and problem.activation in (None, "relu")
    return total if unscaled else _real_type(problem, total)


def finish(problem: Problem, values: Tensor, old: Tensor | None, axes: Sequence[str] | None = None) -> Tensor:
    """values + beta * old, rounded once to the output type, with its axes in the given order."""
    dtype, order = BY_NAME[problem.out_dtype], list(axes or values.axes)
    if not old and values.dtype == dtype and order == list(values.axes):
        return values
    real = _real_type(problem, values.dtype) if old else values.dtype

    def body(element: ir.Value, *previous: ir.Value) -> ir.Value:
        value = Value(cast(element, real), real)
        if previous:
            beta = Value(cast(previous[1], real), real) if previous[1:] else problem.beta
            value = value + Value(widened(previous[0], dtype, real), real) * beta
        if dtype.is_float:
            return cast(value.ir, dtype)
        return cast(cast(_saturate(value, dtype), I32 if dtype.is_unsigned else dtype), dtype)

    inputs = [values, old, scalar_argument("beta") if old and problem.beta == RUN_TIME else None]
    return elementwise({name: values.axes[name] for name in order}, dtype, list(filter(None, inputs)), body)


def widened(element: ir.Value, dtype: DType, wide: DType) -> ir.Value:
    """An array's element, whose type in MLIR does not say whether it has a sign."""
    return cast(arith.extui(ir.Type.parse(I32.mlir), element) if dtype.is_unsigned else element, wide)


def _saturate(value: Value, dtype: DType) -> ir.Value:
    """The nearest value that the integer type holds. NaN becomes 0."""
    if not value.dtype.is_float and value.dtype.bits <= dtype.bits:
        return value.ir
    if value.dtype.is_float:
        wide = F32 if value.dtype == F32 and dtype.bits < F32.mantissa else F64
        rounded = Value(math_ops.roundeven(cast(value.ir, wide)), wide)
        value = select(rounded.eq(rounded), rounded, 0)
    low, high = (-(2**63), math.nextafter(2**63, 0)) if dtype == I64 else dtype.limits
    bounds = [Value(scalar(bound, value.dtype), value.dtype) for bound in (low, high)]
    return select(value < bounds[0], bounds[0], select(value > bounds[1], bounds[1], value)).ir
