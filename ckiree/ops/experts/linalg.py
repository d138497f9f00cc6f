"""An expert layer, or its gradients, as one module: a sort, ragged products that gather, and a sum for each token.

The router's weights multiply the hidden rows. So the last sum is a plain one, and the rows that are kept are a factor
of the gradient of `down` as they are.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, tensor

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import BY_NAME
from ckiree.dialects.tensors import Tensor, as_index, cast, converted, renamed, scalar
from ckiree.dialects.values import Value, select
from ckiree.ops.experts.classes import typical_groups
from ckiree.ops.experts.gates import activated
from ckiree.ops.experts.layer import Layer, own_kernel
from ckiree.ops.experts.one_token import OneToken
from ckiree.ops.experts.problem import FP8_BLOCK, Experts
from ckiree.ops.experts.quantising import quantised
from ckiree.ops.experts.routing import Routing, loop_index
from ckiree.ops.gemm.blocks import Blocks
from ckiree.ops.gemm.decoding import decoded
from ckiree.ops.gemm.linalg import over_groups
from ckiree.ops.problem import ArrayType, SizeClass
from ckiree.ops.signature import Slot, begin_function

_AXES = {
    **dict.fromkeys(("x", "dy", "out"), "tn"),
    **dict.fromkeys(("index", "weights"), "tj"),
    **dict.fromkeys(("up", "down", "up_scale", "down_scale", "up_zero", "down_zero"), "gkn"),
    **dict.fromkeys(("up_bias", "down_bias"), "gn"),
    **dict.fromkeys(("sums", "hidden"), "mn"),
}
_RUN_TIME = {"t": "tokens", "m": "rows"}


def build(problem: Experts, tile: None) -> None:
    def slot(name: str, array: ArrayType, axes: str) -> Slot:
        if axes[0] not in _RUN_TIME or problem.is_one_token:
            return Slot(name, array)
        known = SizeClass((max(array.shape[0], 1), array.shape[1]), (1, 1), 1)
        return Slot(name, replace(array, shape=(_RUN_TIME[axes[0]], array.shape[1])), known)

    slots = [slot(name, array, _AXES[name]) for name, array in problem.inputs().items()]
    outputs = problem.named_outputs()
    results = [slot(name, outputs[name], _AXES[like]) for name, like in zip(outputs, problem.gradients or outputs)]
    block, arguments = begin_function(slots, results)
    with ir.InsertionPoint(block):
        inputs = {s.name: tensors.named(arguments[s.name], s.stored(_AXES[s.name])) for s in slots}
        if problem.gradients:
            found = list(map(_Sorted(problem, inputs).gradient, problem.gradients))
        else:
            found = OneToken(problem, inputs).forward() if problem.is_one_token else _Sorted(problem, inputs).forward()
        func.ReturnOp([each.ir for each in found[: len(results)]])


class _Sorted(Layer):
    def __init__(self, problem: Experts, inputs: dict[str, Tensor]) -> None:
        super().__init__(problem, inputs)
        self.routing = Routing.of(inputs["index"], problem.experts)
        self.rows, self.row_weights = self.routing.rows.axes["m"], self.routing.by_row(inputs["weights"], self.real)

    def forward(self) -> list[Tensor]:
        """The result, the activation's input, and its weighted output."""
        problem, inputs, x = self.problem, self.inputs, self._rows_for("up", self.inputs["x"])
        kept, hidden = self.hidden(self._product(x, self.matrices("up"), inputs.get("up_bias")), self.row_weights)
        bias = [inputs["down_bias"], self.row_weights] if problem.down_bias else []
        rows = converted(self._product(self._rows_for("down", hidden), self.matrices("down"), *bias), self.dtype)
        return [self.routing.combined(rows, BY_NAME[problem.out_dtype]), kept, hidden]

    def _rows_for(self, name: str, source: Tensor) -> Tensor:
        """What multiplies "up" or "down": [m, k], from the tokens or from the hidden rows."""

        def sorted_rows(matrix: Tensor) -> Tensor:
            return self.routing.spread(matrix, "mk") if "t" in matrix.axes else renamed(matrix, n="k")

        if not self.problem.rounds_to_fp8:
            return sorted_rows(source)
        numbers, scales = map(sorted_rows, quantised(source, self.inputs[name].dtype))
        return decoded(numbers, self.real, scales, Blocks(m=1, k=FP8_BLOCK))

    def gradient(self, name: str) -> Tensor:
        inputs, spread = self.inputs, self.routing.spread
        match name:
            case "x":
                rows = self._product(renamed(self._backward[0], n="k"), renamed(self.matrices("up"), k="n", n="k"))
                return self.routing.combined(converted(rows, self.dtype), self.dtype)
            case "weights":
                return self._of_weights(self._backward[1])
            case "up":
                return self._over_rows(name, spread(inputs["x"], "mk"), self._backward[0])
            case "down":
                hidden = renamed(self._sorted("hidden"), n="k")
                return self._over_rows(name, hidden, spread(inputs["dy"], "mn"))
            case "up_bias":
                return self._over_rows(name, tensors.filled({"m": self.rows, "k": 1}, self.dtype, 1), self._backward[0])
        weights = tensors.elementwise(
            {"m": self.rows, "k": 1}, self.dtype, [self.row_weights], lambda each: cast(each, self.dtype)
        )
        return self._over_rows(name, weights, spread(inputs["dy"], "mn"))

    @cached_property
    def _backward(self) -> tuple[Tensor, Tensor]:
        """The gradient of the activation's input, and the terms whose sum is that of a row's weight."""
        problem, dy = self.problem, self.routing.spread(self.inputs["dy"], "mk")
        of_hidden = converted(self._product(dy, renamed(self.matrices("down"), k="n", n="k")), self.dtype)
        parts = self.parts(self._sorted("sums"))

        def of_part(number: int) -> Callable[..., Value]:
            return lambda weight, gradient, *parts: gradient * weight * activated(problem, parts)[1][number]

        # A term may exceed float16's range where its factors do not.
        dtype = self.real if problem.dtype == "float16" else self.dtype
        terms = self.each(dtype, [of_hidden, *parts], lambda gradient, *parts: gradient * activated(problem, parts)[0])
        inputs, whole = [self.row_weights, of_hidden, *parts], {"m": self.rows, "n": problem.columns}
        if problem.activation != "gpt_oss":
            halves = [self.each(self.dtype, inputs, of_part(number)) for number in range(len(parts))]
            return tensors.concatenated(halves, "n", whole) if problem.is_gated else halves[0], terms

        # An epilogue would store interleaved columns one by one.
        def of_pair(*values: Value) -> Value:
            return select(loop_index(2).eq(0), of_part(0)(*values[:-1]), of_part(1)(*values[:-1]))

        pairs = own_kernel(
            self.each(self.dtype, [*inputs, tensors.empty({**of_hidden.axes, "p": 2}, self.dtype)], of_pair)
        )
        type_ = tensors.tensor_type(list(whole.values()), self.dtype)
        return Tensor(tensors.collapse(pairs, ["m", "np"], type_), whole), own_kernel(terms)

    def _of_weights(self, terms: Tensor) -> Tensor:
        """A dropped choice has the gradient 0."""
        index, real, dtype = self.inputs["index"], self.real, self.inputs["weights"].dtype
        last = scalar(self.problem.experts - 1, index.dtype)

        def added(start: Tensor, columns: Tensor, term: Callable[..., ir.Value]) -> Tensor:
            def body(expert: ir.Value, column: ir.Value, so_far: ir.Value) -> list[ir.Value]:
                counts = arith.cmpi(arith.CmpIPredicate.ule, expert, last)
                value = term(expert, *(linalg.IndexOp(loop).result for loop in range(3)))
                return [arith.addf(so_far, arith.select(counts, value, scalar(0, real)))]

            return tensors.generic("tjn", [index, tensors.empty({"n": columns.axes["n"]}, real)], [start], body)[0]

        def of_bias(expert: ir.Value, t: ir.Value, j: ir.Value, n: ir.Value) -> ir.Value:
            bias = tensors.element(self.inputs["down_bias"], g=as_index(arith.minui(expert, last)), n=n)
            return arith.mulf(cast(bias, real), cast(tensors.element(self.inputs["dy"], t=t, n=n), real))

        def of_hidden(expert: ir.Value, t: ir.Value, j: ir.Value, n: ir.Value) -> ir.Value:
            return cast(tensor.extract(terms.ir, [self.routing.row_of(t, j), n]), real)

        total = tensors.filled(index.axes, real, 0)
        if self.problem.down_bias:
            total = added(total, self.inputs["dy"], of_bias)
        return converted(added(total, terms, of_hidden), dtype)

    def _sorted(self, name: str) -> Tensor:
        """An input with a row for each choice. Saying so has a call with other rows refused."""
        given = self.inputs[name]
        return tensors.expand(given.ir, ["m", "n"], {"m": self.rows, "n": given.axes["n"]})

    def _product(self, a: Tensor, b: Tensor, *bias: Tensor | None) -> Tensor:
        """Each expert's rows of a [m, k] times its b [g, k, n], plus the product of the factors of `bias`."""
        typical = (*typical_groups(self.problem), b.axes["n"], b.axes["k"])

        def body(sums: ir.Value, *factors: ir.Value) -> ir.Value:
            first, *others = (cast(each, self.real) for each in factors)
            return arith.addf(sums, arith.mulf(first, *others) if others else first)

        def one_expert(a: Tensor, b: Tensor, *factors: Tensor) -> Tensor:
            sums = self.contract([a, b], "mn", typical)
            return tensors.elementwise(sums.axes, self.real, [sums, *factors], body) if factors else sums

        zeros = tensors.filled({"m": self.rows, "n": b.axes["n"]}, self.real, 0)
        return over_groups(self.routing.ends, "m", [a, b, *filter(None, bias)], zeros, one_expert)

    def _over_rows(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        """For each expert, the sum over its rows of a [m, k] times b [m, n], in the form of an input."""
        like, (groups, rows) = self.inputs[name], typical_groups(self.problem)
        axes = "".join(each for each in like.axes if each != "g") if "k" in like.axes else "kn"
        sizes = {"g": self.problem.experts, "k": a.axes["k"], "n": b.axes["n"]}
        typical = (self.problem.experts, sizes[axes[0]], sizes[axes[1]], max(1, groups * rows // sizes["g"]))
        zeros = tensors.filled({each: sizes[each] for each in (like.axes if "k" in like.axes else "gkn")}, self.real, 0)
        sums = over_groups(self.routing.ends, "m", [a, b], zeros, lambda *pair: self.contract(pair, axes, typical))
        return tensors.without_ones(converted(sums, like.dtype), like.axes)
