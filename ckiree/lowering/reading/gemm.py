"""Reads a sum of products as a matrix product."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from ckiree.dialects import attributes
from ckiree.dialects.dtypes import BF16, F16
from ckiree.errors import ArgumentError
from ckiree.limits import LARGEST_SIZE
from ckiree.lowering.reading.fusion import Match, Pieces, fusions
from ckiree.lowering.reading.operations import Unsupported
from ckiree.lowering.reading.product import Product
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Apply, Load, Operand, Poly, Sum, converted, flatten
from ckiree.lowering.spec.specs import UNKNOWN_SIZE, Gemm, typical

_MOST_PARTS = 4


def _beside(operand: Operand, other: Operand) -> Operand:
    """Numbers of 4 bits go straight to the type of a 16-bit float that they multiply."""
    match operand.value:
        case Apply(op="convert", arguments=(source,)) if source.dtype.is_packed and other.value.dtype in (F16, BF16):
            return Operand(converted(source, other.value.dtype), operand.guard)
    return operand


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
        if self.loops["g"] and "ck.typical" not in product.op.attributes:
            # A batch that shares its b, as importers print a linear layer, is more rows.
            names = product.factor(self.sides[1], product.maps[self.sides[1]]).names
            shared = {name: size for name, size in self.loops["g"].items() if name not in names}
            self.loops["g"] = {name: size for name, size in self.loops["g"].items() if name in names}
            self.loops["m"] = shared | rows

    def spec(self, needed: Pieces, elements: Poly, groups: Poly | None = None) -> Gemm:
        """The GEMM that stores these tensors. `groups` counts the trips of a loop around it."""
        product, last_column = self.product, list(self.loops["n"])[-1]
        if groups is not None and self.loops["g"]:
            raise Unsupported("a batch inside the loop over the groups")
        epilogue, kept, columns = _in_parts(product.tracer, needed, last_column)
        column = columns[0] + (columns[1] - columns[0]) * Poly.of("part") if len(columns) > 1 else columns[0]
        is_moved = column != Poly.of(last_column)
        if (
            is_moved
            and len(self.loops["n"]) > 1
            or columns != [column.rewrite({"part": n}) for n in range(len(columns))]
        ):
            raise Unsupported("an epilogue that reads sums at other places")

        a, b = (Operand.of(product.factor(side, product.maps[side])) for side in self.sides)
        a, b = _beside(a, b), _beside(b, a)
        if column.stride(last_column).static != 1 and self._is_contiguous_along(b, last_column):
            raise Unsupported("an epilogue whose tiles would load b's columns one by one")
        sizes: dict[str, Poly] = {}
        renaming: dict[str, Poly] = {}
        for name, loops in self.loops.items():
            extents = {loop: kept.get(loop, size) for loop, size in loops.items()}
            renaming |= flatten(name, extents, a, b, epilogue)
            sizes[name] = math.prod(extents.values(), start=Poly.of(1))
        if is_moved:  # Even a single column keeps its name.
            renaming[last_column] = Poly.of("n")
        sizes["g"] = groups or sizes["g"]
        if any((size.static or 0) > LARGEST_SIZE for size in sizes.values()):
            raise Unsupported("a matrix with 2^31 rows or columns")
        return Gemm(
            groups=sizes["g"],
            m=sizes["m"],
            n=sizes["n"],
            k=sizes["k"],
            a=a.rewrite(renaming),
            b=b.rewrite(renaming),
            sum_type=product.sum_type,
            epilogue=epilogue.rewrite(renaming),
            parts=len(columns),
            column=column.rewrite(renaming) if is_moved else Poly.of("n"),
            elements=elements,
            typical=self._typical(sizes.values(), len(columns)),
            options=product.options(),
        )

    def _is_contiguous_along(self, b: Operand, name: str) -> bool:
        loads = [
            load for load in b.value.find(Load) if name in load.names and not load.names.isdisjoint(self.loops["k"])
        ]
        return bool(loads) and all(load.offset.stride(name).static == 1 for load in loads)

    def _typical(self, sizes: Iterable[Poly], parts: int) -> Any:
        """The attribute has the product's columns, and a spec those of one part."""
        if not (given := attributes.read(self.product.op.attributes, "ck.typical")):
            return tuple(UNKNOWN_SIZE if size.static is None else size.static for size in sizes)
        if not (isinstance(given, list) and len(given) == 4 and all(type(n) is int and n >= 0 for n in given)):
            raise ArgumentError(f"ck.typical is {given!r}; it must be four sizes: groups, M, N and K")
        return given[0], given[1], -(-given[2] // parts), given[3]


def _in_parts(tracer: Tracer, needed: Pieces, name: str) -> tuple[Epilogue, Mapping[str, Poly], list[Poly]]:
    """The stores of results that may take several sums along the columns `name`, their extents, and those columns."""
    pieces = [(term.store(tracer, tensor), term.extents) for tensor, terms in needed.items() for term in terms]
    extents = min((each for _, each in pieces), key=lambda each: typical(each[name]))
    axis = list(extents).index(name)
    narrow = Epilogue(tuple(store for store, each in pieces if each == extents))
    sums = sorted(narrow.find(Sum), key=lambda each: typical(each.at[axis].rewrite({name: 0})))
    columns = [each.at[axis] for each in sums]
    if not 0 < len(sums) <= _MOST_PARTS:
        raise Unsupported("an epilogue that reads sums at other places")

    # A result that has all the columns is stored part by part.
    stores = []
    for store, each in pieces:
        if each != extents and each != {**extents, name: extents[name] * len(columns)}:
            raise Unsupported("results of unrelated shapes")
        if each != extents and not _cover(columns, name, extents[name]):
            raise Unsupported("parts that leave columns out")
        stores += [store] if each == extents else [store.rewrite({name: column}) for column in columns]
    places = [tuple(column if loop == name else Poly.of(loop) for loop in extents) for column in columns]
    epilogue = Epilogue(tuple(stores))
    if any(each.at not in places for each in epilogue.find(Sum)):
        raise Unsupported("an epilogue that reads sums at other places")
    return (
        epilogue.rewrite({each: Sum(places.index(each.at), each.dtype) for each in epilogue.find(Sum)}),
        extents,
        columns,
    )


def _cover(columns: list[Poly], name: str, width: Poly) -> bool:
    """Whether parts of this width lie side by side, or are interleaved."""
    index, parts = Poly.of(name), range(len(columns))
    return columns in ([index + width * part for part in parts], [index * len(columns) + part for part in parts])


def read_gemm(product: Product) -> Match:
    reader = GemmReader(product)
    for needed in fusions(product.tracer, product.op, reader.result):
        with suppress(Unsupported):
            elements = min((term.elements() for terms in needed.values() for term in terms), key=typical)
            return Match.of(product.tracer, product.op, reader.spec(needed, elements), needed)
    # The plainest form tells why.
    plain = {tensor: [term] for tensor, term in reader.result.items()}
    return Match.of(product.tracer, product.op, reader.spec(plain, plain[product.op.result][0].elements()), plain)
