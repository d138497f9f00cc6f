"""A reduction in linalg: one generic that combines the elements, then the elementwise steps that finish it."""

import math

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg
from iree.compiler.dialects import math as math_ops

from ckiree.dialects import tensors
from ckiree.dialects.combiners import identity, takes_over
from ckiree.dialects.dtypes import BY_NAME, F64, I64, DType
from ckiree.dialects.tensors import Tensor, cast
from ckiree.dialects.tile import ReduceTile
from ckiree.dialects.values import Value
from ckiree.ops import arithmetic
from ckiree.ops.reduce.problem import EXTREMES, Reduce
from ckiree.ops.signature import Slot, begin_function, old_output


def build(problem: Reduce, tile: ReduceTile | None) -> None:
    source = Slot("x", problem.x)
    results = [Slot(name, array) for name, array in zip(("out", "indices"), problem.outputs())]
    block, arguments = begin_function([source, *old_output(problem, results[0])], results)
    loops = [f"d{axis}" for axis in range(len(problem.x.shape))]
    kept = {loops[axis]: size for axis, size in enumerate(problem.x.shape) if axis not in problem.axis}
    total = BY_NAME[problem.sum_dtype]
    combiner = _combiner(problem, total)

    def combine(x: ir.Value, so_far: ir.Value, *position: ir.Value) -> list[ir.Value]:
        element = _element(problem.op, Value(cast(x, total), total))
        combined = ir.Operation.create(combiner, [so_far.type], [so_far, element]).result
        if not position:
            return [combined]
        return [combined, arith.select(takes_over(combiner, element, so_far), _flat_index(problem), position[0])]

    marks = {"ck.tile": tile and tile.given(), "ck.reduction": None if problem.axis else 1}
    with ir.InsertionPoint(block):
        x = tensors.named(arguments["x"], source.stored(loops))
        initial = [tensors.filled(kept, total, identity(combiner, total))]
        initial += [tensors.filled(kept, I64, 0) for _ in results[1:]]
        values, *indices = tensors.generic(loops, [x], initial, combine, attributes=marks)
        old = None
        if problem.beta:
            kept_type = tensors.tensor_type(list(kept.values()), results[0].array.element)
            old = Tensor(tensors.reshape(arguments["out"], kept_type), kept)
        values = arithmetic.finish(problem, arithmetic.scale(problem, _complete(problem, values)), old)
        func.ReturnOp([tensors.reshape(each.ir, slot.type) for each, slot in zip([values, *indices], results)])


def _combiner(problem: Reduce, dtype: DType) -> str:
    if problem.op not in EXTREMES:
        return f"arith.{'mul' if problem.op == 'prod' else 'add'}{'f' if dtype.is_float else 'i'}"
    ending = "si" if not dtype.is_float else "numf" if problem.nan == "skip" else "imumf"
    return f"arith.{problem.op[-3:]}{ending}"


def _element(op: str, x: Value) -> ir.Value:
    if op in ("absmax", "norm1"):
        return (math_ops.absf if x.dtype.is_float else math_ops.absi)(x.ir)
    return (x * x if op in ("norm2", "sum_squares") else x).ir


def _flat_index(problem: Reduce) -> ir.Value:
    flat = tensors.index(0)
    for axis in problem.axis:
        flat = arith.addi(arith.muli(flat, tensors.index(problem.x.shape[axis])), linalg.IndexOp(axis).result)
    return arith.index_cast(ir.Type.parse(I64.mlir), flat)


def _complete(problem: Reduce, sums: Tensor) -> Tensor:
    """The mean's division and the norm's root."""
    if problem.op not in ("mean", "norm2"):
        return sums
    real = sums.dtype if sums.dtype.is_float else F64

    def body(total: ir.Value) -> ir.Value:
        if problem.op == "norm2":
            return math_ops.sqrt(total)
        return (Value(cast(total, real), real) / (float(problem.length) or math.nan)).ir

    return tensors.elementwise(sums.axes, real, [sums], body)
