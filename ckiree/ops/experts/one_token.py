"""An expert layer for one token, which needs no sort: two products that look up the matrices of its choices."""

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg

from ckiree.dialects import tensors
from ckiree.dialects.dtypes import BY_NAME
from ckiree.dialects.tensors import Tensor, as_index, cast, converted, index, renamed, scalar
from ckiree.dialects.values import Value, select
from ckiree.ops.experts.layer import Layer


class OneToken(Layer):
    def forward(self) -> list[Tensor]:
        problem, inputs = self.problem, self.inputs
        top, hidden_size = problem.top, problem.x.shape[1]
        x = renamed(inputs["x"], n="k")
        rows = tensors.elementwise({"j": top, **x.axes}, self.dtype, [x], lambda each: each)
        sums = self.contract([rows, self._chosen(self.matrices("up"))], "jtn", (top, 1, problem.columns, hidden_size))
        if problem.up_bias:
            sums = self.each(self.real, [self._chosen(inputs["up_bias"]), sums], Value.__add__)
        weights = tensors.elementwise(
            inputs["weights"].axes, self.real, [inputs["index"], inputs["weights"]], self._weight
        )
        operands = [renamed(self.hidden(sums, weights)[1], n="k"), self._chosen(self.matrices("down"))]
        result = self.contract(operands, "tn", (1, 1, hidden_size, top * problem.inner))
        if problem.down_bias:
            biases = self._chosen(inputs["down_bias"])

            def with_biases(total: Value) -> Value:
                for j in map(index, range(top)):
                    bias = cast(tensors.element(biases, j=j, n=linalg.IndexOp(1).result), self.real)
                    total += Value(arith.mulf(bias, tensors.element(weights, t=index(0), j=j)), self.real)
                return total

            result = self.each(self.real, [result], with_biases)
        return [converted(result, BY_NAME[problem.out_dtype])]

    def _counts(self, expert: ir.Value) -> Value:
        return Value(expert, self.inputs["index"].dtype).below(self.problem.experts)

    def _weight(self, expert: ir.Value, weight: ir.Value) -> ir.Value:
        return select(self._counts(expert), Value(cast(weight, self.real), self.real), 0).ir

    def _chosen(self, source: Tensor) -> Tensor:
        """For each choice j, what its expert g has. A dropped one has zeros."""
        axes = {
            "j" if name == "g" else name: self.problem.top if name == "g" else size
            for name, size in source.axes.items()
        }

        def body() -> ir.Value:
            at = {name: linalg.IndexOp(loop).result for loop, name in enumerate(axes)}
            expert = tensors.element(self.inputs["index"], t=index(0), j=at["j"])
            safe = as_index(arith.minui(expert, scalar(self.problem.experts - 1, self.inputs["index"].dtype)))
            return arith.select(self._counts(expert).ir, tensors.element(source, **at, g=safe), scalar(0, source.dtype))

        return tensors.elementwise(axes, source.dtype, [], body)
