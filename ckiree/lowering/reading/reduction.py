"""Reads a linalg op that combines elements as a reduction."""

import math
from typing import Any

from ckiree.dialects.combiners import COMBINERS, identity, takeover_tests
from ckiree.dialects.dtypes import BOOL, sum_type
from ckiree.dialects.tile import ReduceTile
from ckiree.lowering.reading.fusion import Match, Term, fusions
from ckiree.lowering.reading.operations import Unsupported, dtype_of, flat_index, subscripts
from ckiree.lowering.reading.product import loop_sizes, tile_on
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Poly, Sum, converted
from ckiree.lowering.spec.specs import Reduction


def read_reduction(tracer: Tracer, op: Any) -> Match:
    maps, sizes = subscripts(op) or [], loop_sizes(tracer, op)
    first_result = len(maps) - len(op.results)
    static = {name: size.static or 0 for name, size in sizes.items() if size.static is not None}
    if not maps or len(static) < len(sizes) or len(op.results) > 2 or maps[-1] != maps[first_result]:
        raise Unsupported("an op that is no reduction of static shape")
    if not all(index.name for index in maps[-1]):
        raise Unsupported("a result with computed subscripts")
    kept = {index.name: static[index.name] for index in maps[-1]}
    reduced = {name: size for name, size in static.items() if name not in kept}

    so_far = [Sum(-1 - slot, dtype_of(result)) for slot, result in enumerate(op.results)]
    combined, *chosen = tracer.yielded(
        op, {name: Poly.of(name) for name in sizes}, dict(enumerate(so_far, first_result))
    )
    if not isinstance(combined, Apply) or combined.op not in COMBINERS or so_far[0] not in combined.arguments:
        raise Unsupported("a combiner that is no sum, product, minimum or maximum")
    element = combined.arguments[combined.arguments[0] == so_far[0]]
    if element.find(Sum) or combined.dtype == BOOL:
        raise Unsupported("an element that depends on the result so far")

    # Narrow types are combined in 32 bits and rounded once.
    dtype = sum_type(combined.dtype)
    initial = [tracer.element(operand, maps[-1]) for operand in op.operands[first_result:]]
    at = tuple(map(Poly.of, kept))
    total: Expr = Sum(0, dtype, at)
    starts_neutral = _is(initial[0], identity(combined.op, combined.dtype))
    if not starts_neutral or not math.prod(reduced.values()) and dtype != combined.dtype:
        total = Apply(combined.op, dtype, (total, converted(initial[0], dtype)))
    values = [converted(total, combined.dtype)]
    position = None
    if chosen:
        position = flat_index(list(map(Poly.of, reduced)), list(map(Poly.of, reduced.values())))
        expected = (_takes_over(combined.op, element, so_far[0]), converted(position, so_far[1].dtype), so_far[1])
        if (
            not starts_neutral
            or not _is(initial[1], 0)
            or chosen[0] != Apply("arith.select", so_far[1].dtype, expected)
        ):
            raise Unsupported("a second result that is not the first position of the extreme")
        values.append(converted(Sum(1, position.dtype, at), so_far[1].dtype))

    extents = {name: sizes[name] for name in kept}
    terms = {result: Term(tuple(maps[-1]), value, extents) for result, value in zip(op.results, values)}
    for last, needed in fusions(tracer, op, terms):
        if needed and all(term.extents == extents for term in needed.values()):
            unplaced = {each: Sum(each.slot, each.dtype) for term in needed.values() for each in term.value.find(Sum)}
            outputs = [term.output(tracer, tensor, number) for number, (tensor, term) in enumerate(needed.items())]
            reduction = Reduction(
                kept=kept,
                reduced=reduced,
                element=converted(element, dtype),
                combiner=combined.op,
                position=position,
                outputs=tuple(output.rewrite(unplaced) for output in outputs),
                tile=tile_on(op, ReduceTile),
            )
            return Match(reduction, list(needed), last)
    raise Unsupported("a result that is not used")


def _is(value: Expr, number: float) -> bool:
    return isinstance(value, Const) and (value.number == number or math.isnan(value.number) and math.isnan(number))


def _takes_over(combiner: str, new: Expr, best: Expr) -> Expr:
    """The expression that `combiners.takes_over` builds."""
    tests: list[Expr] = [
        Apply(op, BOOL, (left, right), (("predicate", f"{int(predicate)} : i64"),))
        for op, predicate, left, right in takeover_tests(combiner, new, best)
    ]
    return tests[0] if len(tests) == 1 else Apply("arith.andi", BOOL, tuple(tests))
