"""Passes a vector of finished sums through an epilogue's stores."""

import math
from collections.abc import Sequence

from ckiree.dialects.values import Value
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import Store
from ckiree.lowering.spec.strides import step, vector_width


def store_sums(scope: Scope, stores: Sequence[Store], along: str, sums: Sequence[Value], lanes: int = 0) -> None:
    """The vector starts at the scope's `along`, a multiple of its `lanes`."""
    lanes = lanes or sums[0].lanes
    # A store may overwrite what another reads, so all are computed first.
    values = [scope.evaluate(each.value, along=along, lanes=lanes, sums=sums) for each in stores]
    for each, value in zip(stores, values):
        offset = each.place.offset
        if lanes == 1 or step(offset, along, lanes) == 1:
            aligned = 1 if scope.target.is_cpu else math.gcd(offset.multiple({along: lanes}), lanes)
            scope.pointer(each.place).store(value, aligned=aligned)
            continue
        width = vector_width(offset, along, lanes, lanes & -lanes)
        for lane in range(0, lanes, width):
            scope.bind(**{along: scope.names[along] + lane}).pointer(each.place).store(value[lane : lane + width])
