"""A thread's reads and writes of x and y, with only the masks that they can need."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_

from ckiree.dialects import nvvm
from ckiree.dialects.control import branch, when
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import I32
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Int, Value, ceil_div, constant, pack, round_up
from ckiree.lowering.expressions import Expr, Load, Poly, flatten, step
from ckiree.lowering.scope import Scope
from ckiree.lowering.specs import Conv, Output

Offsets = tuple[int, ...]  # Along the batch and each spatial axis.
Limits = tuple[tuple[int | None, int | None], ...]  # For each axis, the origins at which a pixel is in the image.
SECTOR_BYTES = 32


@dataclass(frozen=True)
class Span:
    """An index, and what is known about it while the kernel is built."""

    value: Int
    low: int
    high: int
    multiple: int = 1

    @staticmethod
    def counting(value: Int, start: int, stop: int) -> Span:
        return Span(start, start, start, start) if stop == start + 1 else Span(value, start, stop - 1)

    def __add__(self, other: Span) -> Span:
        multiple = math.gcd(self.multiple, other.multiple)
        return Span(self.value + other.value, self.low + other.low, self.high + other.high, multiple)

    def __mul__(self, scale: int) -> Span:
        low, high = sorted((self.low * scale, self.high * scale))
        return Span(self.value * scale, low, high, abs(self.multiple * scale))

    def limits(self, offset: int, size: int) -> tuple[int | None, int | None] | None:
        """The bounds that keep index + offset in range, rounded so that neighbours share them; None if none can."""
        if self.high + offset < 0 or self.low + offset >= size:
            return None
        return (
            round_up(-offset, self.multiple) if self.low + offset < 0 else None,
            round_up(size - offset, self.multiple) if self.high + offset >= size else None,
        )


def position_names(conv: Conv, image: str) -> list[str]:
    return list(conv.sizes(image))[:-2]


def by_channel(conv: Conv, image: str, *users: Expr | Output) -> dict[str, Poly]:
    """Rewrites the group and its channel as one index, "channel"."""
    return flatten("channel", dict(list(conv.sizes(image).items())[-2:]), *users)


class Image:
    """`lanes` channels of x or y from `channel`, at pixels that are constant offsets from an origin."""

    def __init__(self, conv: Conv, name: str, scope: Scope, channel: Int, lanes: int) -> None:
        self.sum_type, self.lanes, self.scope = conv.sum_type, lanes, scope.bind(channel=channel)
        self.names = position_names(conv, name)
        self.sizes = [conv.sizes(name)[each] for each in self.names]
        item: Expr | Output = conv.output if name == conv.direction else conv.inputs[name]
        self.item = item.rewrite(by_channel(conv, name, item))

    def read(self, origin: Sequence[Span], pixels: Iterable[Offsets]) -> dict[Offsets, Value]:
        """Starts the loads, and leaves out pixels that are always padding. `widen` gives the numbers."""
        assert not isinstance(self.item, Output)
        scope, values = self._scope_at(origin), {}
        zero = _as_words(constant(0, self.item.dtype, self.lanes))
        for limits, alike in self._by_limits(origin, pixels).items():
            loaded = branch(
                _holds(origin, limits),
                lambda: [
                    _as_words(scope.evaluate(self._at(each), along="channel", lanes=self.lanes)) for each in alike
                ],
                lambda: [zero] * len(alike),
                like=[zero] * len(alike),
            )
            values |= dict(zip(alike, loaded))
        return values

    def widen(self, words: Value) -> Value:
        assert not isinstance(self.item, Output)
        return convert(words.bitcast(self.item.dtype), self.sum_type)

    def write(self, origin: Sequence[Span], sums: Mapping[Offsets, Value]) -> None:
        scope = self._scope_at(origin)
        for limits, alike in self._by_limits(origin, sums).items():
            with when(_holds(origin, limits)):
                for pixel in alike:
                    self._store(scope, self._at(pixel), sums[pixel])

    def prefetch(self, origin: Sequence[Span], rows: Iterable[Offsets], axis: int, count: int, lane: Int) -> None:
        """Asks L2 for `count` pixels along `axis` from each of `rows`. Lanes with one sector take different pixels."""
        loads = [load for load in self.item.find(Load) if self.names[axis] in load.names]
        for load in loads:
            adjacent = step(load.offset, "channel", self.lanes) == 1 or self.lanes == 1
            sharing = max(1, SECTOR_BYTES // (self.lanes * load.dtype.bytes)) if adjacent else 1
            sharing = min(sharing, count)
            moved = list(origin)
            moved[axis] += Span.counting(lane % sharing, 0, sharing)
            pixels = [
                (*row[:axis], row[axis] + min(each * sharing, count - sharing), *row[axis + 1 :])
                for row in rows
                for each in range(ceil_div(count, sharing))
            ]
            scope = self._scope_at(moved)
            for limits, alike in self._by_limits(moved, pixels).items():
                with when(_holds(moved, limits)):
                    for pixel in alike:
                        nvvm.prefetch(scope.pointer(load.rewrite(self._shifts(pixel))))

    def _store(self, scope: Scope, output: Output, sums: Value) -> None:
        value = scope.evaluate(output.value, along="channel", lanes=self.lanes, sums=[sums])
        offset = output.place.offset
        if step(offset, "channel", self.lanes) == 1:
            aligned = math.gcd(offset.multiple({"channel": self.lanes}), self.lanes)
            scope.pointer(output.place).store(value, aligned=aligned)
            return
        for lane, element in enumerate(value.elements()):
            scope.bind(channel=scope.names["channel"] + lane).pointer(output.place).store(element)

    def _scope_at(self, origin: Sequence[Span]) -> Scope:
        return self.scope.bind(**{name: span.value for name, span in zip(self.names, origin)})

    def _shifts(self, pixel: Offsets) -> dict[str, Poly]:
        return {name: Poly.of(name) + offset for name, offset in zip(self.names, pixel) if offset}

    def _at(self, pixel: Offsets):
        return self.item.rewrite(self._shifts(pixel))

    def _by_limits(self, origin: Sequence[Span], pixels: Iterable[Offsets]) -> dict[Limits, list[Offsets]]:
        groups = defaultdict(list)
        for pixel in pixels:
            found = (span.limits(offset, size) for span, offset, size in zip(origin, pixel, self.sizes))
            if len(limits := tuple(each for each in found if each)) == len(pixel):
                groups[limits].append(pixel)
        return groups


def _holds(origin: Sequence[Span], limits: Limits) -> Bool:
    conditions = [span.value >= low for span, (low, _) in zip(origin, limits) if low is not None]
    conditions += [span.value < high for span, (_, high) in zip(origin, limits) if high is not None]
    return reduce(and_, conditions, True)


def _as_words(value: Value) -> Value:
    """Whole registers pass through a branch untouched, where unpacking would wait for the load."""
    return value.bitcast(I32) if value.dtype.bits < 32 and value.dtype.bits * value.lanes % 32 == 0 else value
