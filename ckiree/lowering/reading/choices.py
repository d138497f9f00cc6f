"""Tensors whose elements come from one of several places: after padding, concatenating or replacing a part."""

import math
from collections.abc import Callable, Sequence

from ckiree.lowering.reading.operations import Unsupported
from ckiree.lowering.spec.expressions import Apply, Expr, Poly, all_of, in_range

_WIDEST_VECTOR = 64

Window = tuple[Poly, Poly, Poly]  # The offset, size and stride of a part, along one axis.


def chosen(
    indices: Sequence[Poly],
    whole: Sequence[Poly],
    windows: Sequence[Window],
    inside: Callable[[list[Poly]], Expr],
    outside: Expr,
    *,
    is_padding: bool = False,
) -> Expr:
    """The element of a part, if the indices fall in it. Otherwise the part is read where that is safe, and ignored.

    So only a padded image may have run-time sizes: a part of a concatenation may well be empty.
    """
    places, tests = [], []
    for index, extent, (offset, size, stride) in zip(indices, whole, windows):
        if size == extent:
            places.append(index)
            continue
        if is_padding and size.static is None and size.is_size and offset.is_size:
            test = in_range(index - offset, size)
            place = Poly.of(Apply("arith.select", index.dtype, (test, index - offset, Poly())))
        elif offset.static is None or offset.static < 0 or not size.static or (stride.static or 0) < 1:
            raise Unsupported("a part of a tensor whose place is not static")
        else:
            place, test = _in_part(index, offset.static, size.static, stride.static or 1)
        places.append(place)
        tests.append(test)
    value, is_inside = inside(places), all_of(tests)
    return Apply("arith.select", value.dtype, (is_inside, value, outside)) if is_inside else value


def _in_part(index: Poly, offset: int, size: int, stride: int) -> tuple[Poly, Expr]:
    """Indices are tested in blocks as large as the edges allow, so that a vector of them needs one test."""
    block = math.gcd(offset, size, _WIDEST_VECTOR) if stride == 1 else 1
    lifted = index + -offset % stride
    number = lifted // (stride * block) - (offset + -offset % stride) // (stride * block)
    test = all_of([in_range(number, size // block), *[in_range(lifted % stride, 1)] * (stride > 1)])
    assert test
    return Poly.of(Apply("arith.select", index.dtype, (test, number, Poly()))) * block + index % block, test
