"""Lists the products that a convolution's result really depends on."""

from dataclasses import replace

from ckiree.dialects.dtypes import F64
from ckiree.dialects.values import ceil_div
from ckiree.lowering.spec.epilogues import TERM, Terms
from ckiree.lowering.spec.expressions import Apply, Expr, Extent, Operand, Poly, all_of, converted, digits, in_range
from ckiree.lowering.spec.specs import Convolution


def with_terms(conv: Convolution) -> Convolution:
    if not conv.sum_type.is_float or not conv.batch:
        return conv
    sizes, places, checks = (_gathered if conv.direction == "x" else _swept)(conv)
    places = {name: place.rewrite(digits(TERM, sizes)) for name, place in places.items()} | digits(TERM, sizes)
    factors = {name: value.rewrite(places) for name, value in conv.inputs.items()}
    guard = all_of(checks)

    count: Extent = 1
    middle: Extent = 0
    for size in sizes.values():
        count, middle = count * size, middle * size + (size - 1) // 2
    # So long a sum, taken in order, would lose too much in 32 bits.
    product = Apply("arith.mulf", F64, tuple(converted(each, F64) for each in factors.values()))
    terms = Terms(
        count=count,
        first=middle,
        product=Operand(product, guard and guard.rewrite(digits(TERM, sizes))),
        image=next((value for name, value in factors.items() if name != "w" and conv.direction != "w"), None),
        group=Poly.of("g"),
        has_gaps=guard is not None,
    )
    return replace(conv, epilogue=replace(conv.epilogue, terms=terms))


def _swept(conv: Convolution) -> tuple[dict[str, Extent], dict[str, Poly], list[Expr]]:
    """The summed names, the other indices in terms of them, and the checks of those: forward and backward-weight."""
    places = {f"i{n}": axis.input_at(Poly.of(f"o{n}"), Poly.of(f"f{n}")) for n, axis in enumerate(conv.axes)}
    checks = [in_range(place, axis.input) for place, axis in zip(places.values(), conv.axes) if axis.reads_padding]
    if conv.direction == "y":
        return {"c": conv.c, **{f"f{n}": axis.filter for n, axis in enumerate(conv.axes)}}, places, checks
    return {"n": conv.batch} | {f"o{n}": axis.output for n, axis in enumerate(conv.axes)}, places, checks


def _gathered(conv: Convolution) -> tuple[dict[str, Extent], dict[str, Poly], list[Expr]]:
    """The same for backward-data, where u counts the taps of an input's phase."""
    sizes, places, checks = dict[str, Extent](k=conv.k), dict[str, Poly](), []
    for n, axis in enumerate(conv.axes):
        input, step = Poly.of(f"i{n}"), Poly.of(f"u{n}")
        first, count = axis.taps_of(input % axis.stride)
        tap, lift = first + step * axis.tap_period, ceil_div((axis.filter + axis.stride) * axis.dilation, axis.stride)
        sizes[f"u{n}"] = ceil_div(axis.filter, axis.tap_period)
        places |= {f"f{n}": tap, f"o{n}": axis.distance(input, tap, lift) // axis.stride - lift}
        if not axis.windows_tile:
            checks += [in_range(step, count), in_range(places[f"o{n}"], axis.output)]
    return sizes, places, checks
