"""Reads a linalg op that combines elements as a reduction."""

import math
from dataclasses import replace
from typing import Any

from ckiree.dialects import attributes
from ckiree.dialects.combiners import COMBINERS, identity, takeover_tests
from ckiree.dialects.dtypes import BOOL, I32, sum_type
from ckiree.dialects.tile import ReduceTile
from ckiree.errors import ArgumentError
from ckiree.limits import LARGEST_SIZE
from ckiree.lowering.reading.fusion import Match, Term, fusions
from ckiree.lowering.reading.operations import Unsupported, dtype_of, flat_index, subscripts
from ckiree.lowering.reading.product import loop_sizes, tile_on
from ckiree.lowering.reading.run_time import planned
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Poly, Sum, converted
from ckiree.lowering.spec.sizes import Limit, extent
from ckiree.lowering.spec.specs import Elements, Reduction
from ckiree.lowering.spec.strides import count, index_type

_MOST_COMBINERS, _MOST_RESULTS = 5, 8
_TYPICAL_ELEMENTS, _LEAST_TYPICAL = 1 << 24, 16  # Of all axes and of one, unless the module says otherwise.


def read_reduction(tracer: Tracer, op: Any) -> Match:
    maps, sizes = subscripts(op) or [], loop_sizes(tracer, op)
    first_result = len(maps) - len(op.results)
    if not maps or len(op.results) > _MOST_COMBINERS:
        raise Unsupported("an op that is no reduction")
    if not all(size.is_size for size in sizes.values()):
        raise Unsupported("a reduction whose sizes are read from memory")
    if not all(index.name for index in maps[-1]) or any(each != maps[-1] for each in maps[first_result:]):
        raise Unsupported("results with computed or different subscripts")
    kept = {index.name: extent(sizes[index.name]) for index in maps[-1]}
    reduced = {name: extent(size) for name, size in sizes.items() if name not in kept}

    so_far = [Sum(-1 - slot, dtype_of(result)) for slot, result in enumerate(op.results)]
    yielded = tracer.yielded(op, {name: Poly.of(name) for name in sizes}, dict(enumerate(so_far, first_result)))
    initial = [tracer.element(operand, maps[-1]) for operand in op.operands[first_result:]]
    has_position = len(yielded) == 2 and isinstance(yielded[1], Apply) and yielded[1].op == "arith.select"
    combiners, elements = zip(*map(_combining, yielded[: len(yielded) - has_position], so_far))

    at, is_empty = tuple(map(Poly.of, kept)), not Poly.of(count(reduced)).static
    values = [
        _total(Sum(slot, sum_type(each.dtype), at), combiner, start, is_empty=is_empty)
        for slot, (combiner, each, start) in enumerate(zip(combiners, elements, initial))
    ]
    position = None
    if has_position:
        position = flat_index(list(map(Poly.of, reduced)), list(map(Poly.of, reduced.values())))
        expected = (_takes_over(combiners[0], elements[0], so_far[0]), converted(position, so_far[1].dtype), so_far[1])
        starts_empty = _is(initial[0], identity(combiners[0], so_far[0].dtype)) and _is(initial[1], 0)
        if not starts_empty or yielded[1] != Apply("arith.select", so_far[1].dtype, expected):
            raise Unsupported("a second result that is not the first position of the extreme")
        values.append(converted(Sum(1, position.dtype, at), so_far[1].dtype))

    extents = {name: sizes[name] for name in kept}
    for needed in fusions(
        tracer,
        op,
        {each: Term(tuple(maps[-1]), value, extents) for each, value in zip(op.results, values)},
        _MOST_RESULTS,
    ):
        terms = [(tensor, term) for tensor, pieces in needed.items() for term in pieces]
        if all(term.extents == extents for _, term in terms):
            epilogue = Epilogue(tuple(term.store(tracer, tensor) for tensor, term in terms))
            reduction = Reduction(
                kept=kept,
                reduced=reduced,
                # Narrow types are combined in 32 bits and rounded once.
                elements=Elements(tuple(converted(each, sum_type(each.dtype)) for each in elements)),
                combiners=combiners,
                position=position,
                has_short_runs=attributes.read(op.attributes, "ck.precision") == "f32_runs",
                epilogue=epilogue.rewrite({each: Sum(each.slot, each.dtype) for each in epilogue.find(Sum)}),
                tile=tile_on(op, ReduceTile),
            )
            return Match.of(tracer, op, _bounded(tracer, op, reduction), needed)
    raise Unsupported("a result of a type that no kernel can store")


def _bounded(tracer: Tracer, op: Any, reduction: Reduction) -> Reduction:
    """With run-time sizes: their typical values and their limits."""
    sizes = (reduction.kept | reduction.reduced).values()
    if not (varying := sum(isinstance(size, Poly) for size in sizes)):
        return reduction
    fixed = math.prod(size or 1 for size in sizes if isinstance(size, int))
    results, length = count(reduction.kept), count(reduction.reduced)
    if index_type(results) != I32 or index_type(length) != I32:
        raise Unsupported("a reduction of run-time size with so large a static one")
    match lengths := attributes.read(op.attributes, "ck.length", [0, LARGEST_SIZE]):
        case [int(least), int(most)] if 0 <= least <= most <= LARGEST_SIZE:
            limits = [
                Limit("the number of results", Poly.of(results), 0, LARGEST_SIZE),
                Limit("the number of elements behind each result", Poly.of(length), least, most),
            ]
        case _:
            raise ArgumentError(f"ck.length is {lengths!r}; it must be the least and the most, up to {LARGEST_SIZE}")
    guess = max(_LEAST_TYPICAL, 2 ** round(math.log2(_TYPICAL_ELEMENTS / fixed) / varying))
    reduction, multiples = planned(tracer, reduction, {}, guess)
    return replace(reduction, limits=(*multiples, *(each for each in limits if each.names)))


def _combining(combined: Expr, so_far: Sum) -> tuple[str, Expr]:
    """The combiner of one result, and the element that it takes in."""
    if not isinstance(combined, Apply) or combined.op not in COMBINERS or so_far not in combined.arguments:
        raise Unsupported("a combiner that is no sum, product, minimum or maximum")
    element = combined.arguments[combined.arguments[0] == so_far]
    if element.find(Sum) or combined.dtype == BOOL:
        raise Unsupported("an element that depends on the result so far")
    return combined.op, element


def _total(total: Sum, combiner: str, initial: Expr, *, is_empty: bool) -> Expr:
    """With the result's initial value. Even a neutral one counts if no element replaces the wider type's."""
    if _is(initial, identity(combiner, initial.dtype)) and not (is_empty and total.dtype != initial.dtype):
        return converted(total, initial.dtype)
    return converted(Apply(combiner, total.dtype, (total, converted(initial, total.dtype))), initial.dtype)


def _is(value: Expr, number: float) -> bool:
    return isinstance(value, Const) and (value.number == number or math.isnan(value.number) and math.isnan(number))


def _takes_over(combiner: str, new: Expr, best: Expr) -> Expr:
    """The expression that `combiners.takes_over` builds."""
    tests: list[Expr] = [
        Apply(op, BOOL, (left, right), (("predicate", f"{int(predicate)} : i64"),))
        for op, predicate, left, right in takeover_tests(combiner, new, best)
    ]
    return tests[0] if len(tests) == 1 else Apply("arith.andi", BOOL, tuple(tests))
