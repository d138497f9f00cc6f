"""Passes a vector of finished sums through an epilogue's stores."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ckiree.dialects.values import Value, pack
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import Store
from ckiree.lowering.spec.expressions import step, vector_width


def store_sums(scope: Scope, stores: Sequence[Store], along: str, sums: Sequence[Value], lanes: int = 0) -> None:
    """The vector starts at the scope's `along`, a multiple of its `lanes`."""
    lanes = lanes or sums[0].lanes
    # A store may overwrite what another reads, so all are computed first.
    values = [scope.evaluate(each.value, along=along, lanes=lanes, sums=sums) for each in stores]
    pending = {each.place: value for each, value in zip(stores, values)}
    for each in stores:
        offset, odd = each.place.offset, replace(each.place, offset=each.place.offset + 1)
        if (value := pending.pop(each.place, None)) is None:
            continue
        is_interleaved = lanes > 1 and odd in pending and step(offset, along, lanes) == 2
        if is_interleaved:
            value = pack([element for pair in zip(value.elements(), pending.pop(odd).elements()) for element in pair])
        if lanes == 1 or is_interleaved or step(offset, along, lanes) == 1:
            aligned = 1 if scope.target.is_cpu else math.gcd(offset.multiple({along: lanes}), lanes)
            scope.pointer(each.place).store(value, aligned=aligned)
            continue
        width = vector_width(offset, along, lanes, lanes & -lanes)
        for lane in range(0, lanes, width):
            scope.bind(**{along: scope.names[along] + lane}).pointer(each.place).store(value[lane : lane + width])
