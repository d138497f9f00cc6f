"""Reads a sum of products as a matrix product."""

import math

from ckiree.dialects import attributes
from ckiree.errors import ArgumentError
from ckiree.limits import LARGEST_SIZE
from ckiree.lowering.reading.fusion import Match, Term, fusions
from ckiree.lowering.reading.operations import Unsupported
from ckiree.lowering.reading.product import Product, numbered_sums
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Poly, flatten
from ckiree.lowering.spec.specs import Gemm, Operand, Output

_UNKNOWN_SIZE = 1024


def _guarded(value: Expr) -> Operand:
    """Splits off a choice between a load and zero, such as a gather's range check."""
    if isinstance(value, Apply) and value.op == "arith.select":
        guard, chosen, otherwise = value.arguments
        if isinstance(chosen, Load) and otherwise == Const(0, value.dtype) and chosen not in guard.find(Load):
            return Operand(chosen, guard)
    return Operand(value)


class GemmReader:
    """The loops of a plain contraction, sorted into groups, rows, columns and depth."""

    def __init__(self, product: Product):
        self.product, last = product, product.maps[2][-1:]
        # The columns are the result's innermost axis.
        self.sides = (1, 0) if last and last[0].name in product.loops(0, 2) else (0, 1)
        rows, columns = (product.loops(side, 2) for side in self.sides)
        self.loops = {"g": product.loops(0, 1, 2), "m": rows, "n": columns, "k": product.loops(1, 0)}
        plain = all(index.name for each in product.maps for index in each)
        all_sorted = sum(map(len, self.loops.values())) == len(product.sizes)
        if not (plain and all_sorted and rows and columns and self.loops["k"]):
            raise Unsupported("a contraction that is no matrix product")
        self.result = product.result(product.maps[2], self.loops["g"] | rows | columns)

    def spec(
        self, term: Term, stored: Output, elements: Poly, groups: Poly | None = None
    ) -> tuple[Gemm, dict[str, Poly]]:
        """The GEMM of `term`, and how it renames the loops. `groups` counts the trips of a loop around it."""
        product = self.product
        output, shifts = numbered_sums(stored, term)
        last_column = list(self.loops["n"])[-1]
        if not 0 < len(shifts) <= 2 or any(
            each.keys() - {last_column} or each and len(self.loops["n"]) > 1 for each in shifts
        ):
            raise Unsupported("an epilogue that reads sums at other places")
        if groups is not None and self.loops["g"]:
            raise Unsupported("a batch inside the loop over the groups")
        a, b = (_guarded(product.factor(side, product.maps[side])) for side in self.sides)
        sizes: dict[str, Poly] = {}
        renaming: dict[str, Poly] = {}
        for name, loops in self.loops.items():
            extents = {loop: term.extents.get(loop, size) for loop, size in loops.items()}
            renaming |= flatten(name, extents, a, b, output)
            sizes[name] = math.prod(extents.values(), start=Poly.of(1))
        if any(shifts):  # Even a single column keeps its name, which the shifts are added to.
            renaming[last_column] = Poly.of("n")
        sizes["g"] = groups or sizes["g"]
        typical = attributes.read(product.op.attributes, "ck.typical")
        typical = typical or [_UNKNOWN_SIZE if size.static is None else size.static for size in sizes.values()]
        if not (isinstance(typical, list) and len(typical) == 4 and all(type(n) is int and n >= 0 for n in typical)):
            raise ArgumentError(f"ck.typical is {typical!r}; it must be four sizes: groups, M, N and K")
        if any((size.static or 0) > LARGEST_SIZE for size in sizes.values()):
            raise Unsupported("a matrix with 2^31 rows or columns")
        gemm = Gemm(
            groups=sizes["g"],
            m=sizes["m"],
            n=sizes["n"],
            k=sizes["k"],
            a=a.rewrite(renaming),
            b=b.rewrite(renaming),
            sum_type=product.sum_type,
            output=output.rewrite(renaming),
            shifts=tuple(each.get(last_column, Poly()) for each in shifts),
            elements=elements,
            typical=tuple(typical),
            options=product.options(),
        )
        return gemm, renaming


def read_gemm(product: Product) -> Match:
    reader = GemmReader(product)
    for last, needed in fusions(product.tracer, product.op, reader.result):
        if len(needed) == 1:
            ((tensor, term),) = needed.items()
            try:
                gemm, _ = reader.spec(term, term.output(product.tracer, tensor), term.elements())
            except Unsupported:
                continue
            return Match(gemm, [tensor], last)
    raise Unsupported("a result that is not used")
