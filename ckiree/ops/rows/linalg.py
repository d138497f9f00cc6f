"""Each operation on rows as one elementwise linalg op."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, scf, tensor

from ckiree.dialects import tensors
from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.dtypes import BOOL, sum_type
from ckiree.dialects.tensors import Tensor, as_index, cast, index
from ckiree.dialects.values import Value, constant, select
from ckiree.ops import arithmetic
from ckiree.ops.problem import ArrayType
from ckiree.ops.rows.problem import Rows
from ckiree.ops.signature import Slot, begin_function

# The axes of each argument, and of the result. w is twice as long as n.
_SIGNATURES = {
    "gather": ({"x": "tn", "index": "m"}, "mn"),
    "sum": ({"x": "tn", "index": "t", "ends": "m"}, "mn"),
    "swiglu": ({"x": "mw"}, "mn"),
    "swiglu_gradient": ({"x": "mw", "dy": "mn"}, "mhn"),
}


def build(problem: Rows, tile: None) -> None:
    inputs, result_axes = _SIGNATURES[problem.op]
    sizes: dict[str, Any] = {"m": "rows", "t": "tokens", "n": problem.columns, "w": 2 * problem.columns, "h": 2}

    def slot(name: str, axes: str) -> Slot:
        dtype = problem.index_dtype if len(axes) == 1 else problem.dtype
        return Slot(name, ArrayType(tuple(sizes[axis] for axis in axes), dtype, tuple(range(len(axes)))))

    block, arguments = begin_function([slot(*each) for each in inputs.items()], [slot("out", result_axes)])
    body: Any = {"gather": arithmetic.gather, "sum": _sum, "swiglu": _swiglu, "swiglu_gradient": _swiglu_gradient}
    with ir.InsertionPoint(block):
        result = body[problem.op](*(tensors.named(arguments[name], axes) for name, axes in inputs.items()))
        result.ir.owner.attributes["ck.elementwise"] = to_attribute(1)
        func.ReturnOp([result.ir])


def _sum(x: Tensor, sources: Tensor, ends: Tensor) -> Tensor:
    total = sum_type(x.dtype)

    def body() -> ir.Value:
        row, column = (linalg.IndexOp(loop).result for loop in range(2))
        previous = tensor.extract(ends.ir, [arith.subi(arith.maxsi(row, index(1)), index(1))])
        start = arith.select(arith.cmpi(arith.CmpIPredicate.eq, row, index(0)), index(0), as_index(previous))
        loop = scf.ForOp(start, as_index(tensor.extract(ends.ir, [row])), index(1), [tensors.scalar(0, total)])
        with ir.InsertionPoint(loop.body):
            source = as_index(tensor.extract(sources.ir, [loop.induction_variable]))
            scf.YieldOp([arith.addf(loop.inner_iter_args[0], cast(tensor.extract(x.ir, [source, column]), total))])
        return cast(loop.result, x.dtype)

    return tensors.elementwise({"m": ends.axes["m"], "n": x.axes["n"]}, x.dtype, [], body)


def _halves(x: Tensor) -> list[Tensor]:
    columns, whole = x.axes["w"] // 2, tensors.named(x.ir, "mn")
    return [tensors.part(whole, n=(first, columns)) for first in (0, columns)]


def _swiglu(x: Tensor) -> Tensor:
    real, halves = sum_type(x.dtype), _halves(x)

    def body(*elements: ir.Value) -> ir.Value:
        gate, up = (Value(cast(each, real), real) for each in elements)
        return cast((arithmetic.silu(gate) * up).ir, x.dtype)

    return tensors.elementwise(halves[0].axes, x.dtype, halves, body)


def _swiglu_gradient(x: Tensor, dy: Tensor) -> Tensor:
    real = sum_type(x.dtype)

    def body(*elements: ir.Value) -> ir.Value:
        gate, up, gradient = (Value(cast(each, real), real) for each in elements)
        logistic = arithmetic.times_logistic(constant(1, real), gate)
        of_gate, of_up = up * (gate - gate * logistic + 1.0), gate
        is_gate = Value(arith.cmpi(arith.CmpIPredicate.eq, linalg.IndexOp(1).result, index(0)), BOOL)
        return cast((gradient * logistic * select(is_gate, of_gate, of_up)).ir, x.dtype)

    return tensors.elementwise({"m": dy.axes["m"], "h": 2, "n": dy.axes["n"]}, x.dtype, [*_halves(x), dy], body)
