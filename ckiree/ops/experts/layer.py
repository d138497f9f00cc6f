"""What the forms of an expert layer share: its matrices, its products and its activation."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from ckiree.dialects import tensors
from ckiree.dialects.attributes import to_attribute
from ckiree.dialects.dtypes import BY_NAME, DType, sum_type
from ckiree.dialects.tensors import Tensor, cast, converted
from ckiree.dialects.values import Value
from ckiree.ops import arithmetic
from ckiree.ops.experts.gates import activated
from ckiree.ops.experts.problem import Experts
from ckiree.ops.gemm.decoding import decoded
from ckiree.ops.problem import PRECISIONS, Contraction


def own_kernel(result: Tensor) -> Tensor:
    """Keeps an elementwise op out of the kernel before it, and gives it a schedule on the CPU too."""
    result.ir.owner.attributes["ck.elementwise"] = to_attribute(1)
    return result


class Layer:
    def __init__(self, problem: Experts, inputs: dict[str, Tensor]) -> None:
        self.problem, self.inputs, self.dtype = problem, inputs, BY_NAME[problem.dtype]
        self.real = sum_type(self.dtype)

    def matrices(self, name: str) -> Tensor:
        """Those of "up" or "down", in the type of x, or unrounded beside fp8 rows."""
        scale, zero = (self.inputs.get(f"{name}_{each}") for each in ("scale", "zero"))
        dtype = self.real if self.problem.rounds_to_fp8 else self.dtype
        return decoded(self.inputs[name], dtype, scale, self.problem.blocks(name), self.problem.packing, zero)

    def contract(self, operands: Sequence[Tensor], axes: str, typical: Sequence[int]) -> Tensor:
        sizes = {**operands[0].axes, **operands[1].axes}
        loops = [*axes, *(name for name in sizes if name not in axes)]
        precision = self.problem.compute_dtype if self.problem.compute_dtype in PRECISIONS else None
        options = Contraction(dtype=self.problem.dtype, compute_dtype=precision)
        result = {name: sizes[name] for name in axes}
        return arithmetic.contract(options, None, loops, operands, result, typical=typical)

    def each(self, dtype: DType, inputs: Sequence[Tensor], body: Callable[..., Value]) -> Tensor:
        """An elementwise function with the last input's axes, computed in the type of sums."""

        def rounded(*elements: ir.Value) -> ir.Value:
            return cast(body(*(Value(cast(each, self.real), self.real) for each in elements)).ir, dtype)

        return tensors.elementwise(inputs[-1].axes, dtype, inputs, rounded)

    def parts(self, sums: Tensor) -> list[Tensor]:
        """The gates and their factors, or else all columns."""
        inner = self.problem.inner
        if self.problem.activation == "gpt_oss":
            return [tensors.part(sums, n=(first, inner, 2)) for first in (0, 1)]
        return [tensors.part(sums, n=(first, inner)) for first in (0, inner)] if self.problem.is_gated else [sums]

    def hidden(self, sums: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The activation's input, rounded if it is stored, and its weighted output."""
        problem = self.problem
        # No tile can load every second column of a matrix quickly, if those are adjacent in memory.
        is_apart = problem.activation == "gpt_oss" and problem.up.order[-1] == 2
        kept = converted(sums, self.dtype) if problem.keeps or is_apart else sums
        inputs = [weights, *self.parts(kept if is_apart else sums)]
        result = self.each(self.dtype, inputs, lambda weight, *parts: activated(problem, parts)[0] * weight)
        return kept, own_kernel(result) if is_apart else result
