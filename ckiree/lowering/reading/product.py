"""What GEMM and convolution have in common: a linalg op that adds up products."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckiree.dialects import attributes
from ckiree.dialects.dtypes import F16, F32, I8, DType, sum_type
from ckiree.dialects.tile import Tile
from ckiree.errors import ArgumentError, TileError
from ckiree.limits import MOST_SPLITS
from ckiree.lowering.reading.fusion import Term
from ckiree.lowering.reading.layouts import channels_last
from ckiree.lowering.reading.operations import Unsupported, dtype_of, repeats_a_loop, subscripts
from ckiree.lowering.reading.tracer import Reach, Tracer
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Poly, Sum, added, converted
from ckiree.lowering.spec.specs import Options
from ckiree.ops.problem import PRECISIONS


def loop_sizes(tracer: Tracer, op: Any) -> dict[str, Poly]:
    """The extents of a linalg op's loops, in their order."""
    sizes: dict[str, Poly] = {}
    for operand, indices in reversed(list(zip(op.operands, subscripts(op) or []))):
        for index, size in zip(indices, tracer.shape(operand) if indices else []):
            if index.name and (index.name not in sizes or size.static is not None):
                sizes[index.name] = size
    return dict(sorted(sizes.items(), key=lambda item: int(item[0][1:])))


def tile_on(op: Any, kind: Any) -> Any:
    """The op's tile of class `kind`: the one that came with the request to compile, else its own."""
    fields = attributes.read(op.attributes, "ck.given_tile", {}).get(
        kind.__name__, attributes.read(op.attributes, "ck.tile")
    )
    if not isinstance(fields, dict | None):
        raise TileError(f"ck.tile is {fields!r}; it must be a dictionary")
    return None if fields is None else kind.from_dict(fields)


def _narrowest(value: Expr) -> Expr:
    """`value` before any exact widening, so that a schedule can pick the instruction for its true type."""
    while isinstance(value, Apply) and value.op == "convert":
        source = value.arguments[0].dtype
        if source.is_packed:  # No instruction takes it.
            return converted(value.arguments[0], F16 if source.is_float else I8)
        if source.bits >= value.dtype.bits or source.is_float != value.dtype.is_float and source != I8:
            break
        value = value.arguments[0]
    return value


@dataclass(frozen=True)
class Product:
    """A linalg op that adds up products of two factors, each a function of one input's element."""

    tracer: Tracer
    op: Any
    maps: list[list[Poly]]
    sizes: dict[str, Poly]
    factors: tuple[Expr, ...]  # In terms of `stand_in`.
    sum_type: DType

    @staticmethod
    def read(tracer: Tracer, op: Any) -> "Product":
        maps = subscripts(op)
        if not maps or len(maps) != 3 or len(op.results) != 1 or any(map(repeats_a_loop, maps)):
            raise Unsupported("an op that is no contraction of two inputs")
        sizes = loop_sizes(tracer, op)
        stand_ins = [Product.stand_in(op, number) for number in range(3)]
        (total,) = tracer.yielded(op, {name: Poly.of(name) for name in sizes}, dict(enumerate(stand_ins)))
        if isinstance(total, Apply) and total.op in ("arith.addf", "arith.addi") and stand_ins[2] in total.arguments:
            product = total.arguments[total.arguments[0] == stand_ins[2]]
            if _narrowest(product).dtype.is_float:  # A narrow product of integers wraps, which a wide one would not.
                product = _narrowest(product)
            if isinstance(product, Apply) and product.op in ("arith.mulf", "arith.muli"):
                dtype = sum_type(total.dtype)
                for factors in (product.arguments, product.arguments[::-1]):
                    separate = all(f.find(Load) == [each] and not f.names for f, each in zip(factors, stand_ins))
                    if separate and (dtype.is_float or dtype == total.dtype):
                        return Product(tracer, op, maps, sizes, factors, dtype)
        raise Unsupported("a body that is no sum of products")

    @staticmethod
    def stand_in(op: Any, number: int) -> Load:
        return Load(f"operand{number}", dtype_of(op.operands[number]), Poly())

    def loops(self, *operands: int) -> dict[str, Poly]:
        """The loops that index exactly these operands, outermost first in the last of them."""
        used = [frozenset().union(*(index.names for index in each)) for each in self.maps]
        ordered = [name for index in self.maps[operands[-1]] if (name := index.name)]
        return {
            name: self.sizes[name] for name in ordered if all((name in used[n]) == (n in operands) for n in range(3))
        }

    def factor(self, number: int, indices: list[Poly], bounds: dict[Poly, Poly] | None = None) -> Expr:
        # Padding is zero only if nothing but a conversion comes after it.
        converts = all(each.op == "convert" for each in self.factors[number].find(Apply))
        reach, self.tracer.reach = self.tracer.reach, Reach.PLAIN
        try:
            element = self.tracer.element(self.op.operands[number], indices, bounds if converts else None)
        finally:
            self.tracer.reach = reach
        return _narrowest(self.factors[number].rewrite({self.stand_in(self.op, number): element}))

    def result(self, indices: list[Poly], extents: Mapping[str, Poly]) -> dict[Any, Term]:
        self.tracer.walk = channels_last(list(extents))
        total: Expr = Sum(0, self.sum_type, tuple(map(Poly.of, extents)))
        initial = self.tracer.element(self.op.operands[2], indices)
        if not (isinstance(initial, Const) and initial.number == 0):
            total = added(total, initial)
        return {self.op.result: Term(tuple(indices), converted(total, dtype_of(self.op.result)), extents)}

    def options(self) -> Options:
        split_k, precision = (attributes.read(self.op.attributes, name) for name in ("ck.split_k", "ck.precision"))
        tile = tile_on(self.op, Tile)
        split_k = tile.split_k if tile and split_k is None else split_k
        if split_k is not None and not (isinstance(split_k, int) and 1 <= split_k <= MOST_SPLITS):
            raise ArgumentError(f"ck.split_k is {split_k!r}; it must be an integer from 1 to {MOST_SPLITS}")
        if precision not in (None, *PRECISIONS):
            raise ArgumentError(f"ck.precision is {precision!r}; it must be one of {PRECISIONS}")
        return Options(tile=tile, split_k=split_k, precision=precision if self.sum_type == F32 else None)
