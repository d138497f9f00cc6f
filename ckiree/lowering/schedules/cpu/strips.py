"""Weights that were packed at compile time, which register tiles read where they are."""

from collections.abc import Sequence

from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, minimum
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.spec.expressions import Digit, Expr, Load, Poly


def in_strips(value: Expr, multiplier: Multiplier, along: str, inner: dict[str, int]) -> bool:
    """Whether each vector of `along` is whole, and has a run of memory that counts through the `inner` names."""
    lanes, name = multiplier.lanes, Poly.of(along)
    if not isinstance(value, Load) or value.dtype != multiplier.word or multiplier.paired:
        return False
    run = sum((Poly.of(each) * (stride * lanes) for each, stride in inner.items() if each in value.names), name % lanes)
    rest = value.offset - run
    is_apart = all(each == (name // lanes).factor or along not in each.names for each in rest.children)
    return bool(value.offset.find(Digit)) and is_apart and rest.names.isdisjoint(inner)


def strip_starts(scope: Scope, load: Expr, along: str, columns: Sequence[Int], size: int, lanes: int) -> list[Pointer]:
    """Vectors past the end repeat the last."""
    assert isinstance(load, Load)
    return [scope.bind(**{along: minimum(each, (size - 1) // lanes * lanes)}).pointer(load) for each in columns]
