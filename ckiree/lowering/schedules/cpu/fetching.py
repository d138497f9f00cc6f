"""Brings the next block from memory while this one is multiplied.

A copy to scratch does nothing but wait for memory, and a register tile moves in jumps that the hardware does not
follow. So a task lists the lines of its next block, and each step of the innermost loop asks for a few of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ckiree.dialects import simd
from ckiree.dialects.control import branch, fold, loop, when
from ckiree.dialects.dtypes import I64
from ckiree.dialects.memory import GENERIC, Pointer
from ckiree.dialects.simd import LINE_BYTES
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, value_of
from ckiree.lowering.schedules.cpu.lanes import even_stride, is_foreseeable
from ckiree.lowering.schedules.cpu.moves import Region
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.strides import distance
from ckiree.lowering.targets import Target

MOST_AT_ONCE = 32  # More lines would wait for one another.
_FRACTIONS = 16  # Of a line, in which the pace is counted.
_HASTE = 1.1  # Some steps are left out as padding.
_MOST_RUNS_PER_STEP = 2  # Listing more would take longer than waiting for them.
_LISTED_AT_ONCE = 8

Fetch = Callable[[], None]  # Emits one step's requests.


@dataclass(frozen=True)
class Runs:
    """How a block lies in memory. Each step of the `outer` names starts a run through the `inner` ones."""

    load: Load
    outer: tuple[str, ...]
    inner: Mapping[str, int]  # Their strides.
    lines: int

    @staticmethod
    def of(load: Load | None, extents: Mapping[str, int], steps: float) -> Runs | None:
        """None if the addresses are not known ahead, or if the runs are too short to be worth fetching in `steps`."""
        if not load or not is_foreseeable(load, extents):
            return None
        names = sorted((name for name in extents if name in load.names), key=lambda name: distance(load, name))
        inner, length = {}, 1
        for name in names:
            if (stride := even_stride(load, name)) and 0 < stride <= length + LINE_BYTES // load.dtype.bytes:
                inner[name], length = stride, length + (extents[name] - 1) * stride
        outer = tuple(name for name in reversed(names) if name not in inner)
        count, run_bytes = math.prod(extents[name] for name in outer), length * load.dtype.bytes
        if 2 * run_bytes < LINE_BYTES or count > _MOST_RUNS_PER_STEP * steps:
            return None
        return Runs(load, outer, inner, count * ceil_div(run_bytes, LINE_BYTES))


def list_bytes(target: Target) -> int:
    """The scratch for a place in the list, and for the list with room to overshoot."""
    return LINE_BYTES + (_most_lines(target) + MOST_AT_ONCE) * I64.bytes


def _most_lines(target: Target) -> int:
    return target.cache_bytes // 2 // LINE_BYTES


@dataclass(frozen=True)
class Fetcher:
    """Walks a list of addresses. Its place is kept in scratch, so that loops need not carry it."""

    place: Pointer
    lines: Pointer
    count: Value
    pace: int  # Like the place, in fractions of a line.

    @staticmethod
    def of(blocks: Sequence[tuple[Runs, Region, Bool]], steps: float, scratch: Pointer) -> Fetcher:
        """Lists the blocks whose conditions hold, to be fetched in about so many steps."""
        place, lines, count = scratch.cast(I64), (scratch + LINE_BYTES).cast(I64), value_of(0, I64)
        for runs, region, is_needed in blocks:
            count = _listed(runs, region, is_needed, lines, count)
        place.store(value_of(0, I64))
        pace = _HASTE * sum(runs.lines for runs, _, _ in blocks) / steps
        return Fetcher(place, lines, count, math.ceil(min(max(pace, 1), MOST_AT_ONCE) * _FRACTIONS))

    def step(self) -> None:
        place = self.place.load()
        with when(place < self.count * _FRACTIONS):
            for line in range(ceil_div(self.pace, _FRACTIONS)):
                self._ask_for(place // _FRACTIONS + line)
            self.place.store(place + self.pace)

    def finish(self) -> None:
        """Asks for the lines that the steps have left."""
        for line in loop(self.place.load() // _FRACTIONS, self.count):
            self._ask_for(line)

    def _ask_for(self, line: Value) -> None:
        """To the second cache, since the first holds what is being multiplied."""
        simd.prefetch(Pointer.at((self.lines + line).load(), GENERIC), level=2)


def _listed(runs: Runs, region: Region, is_needed: Bool, lines: Pointer, count: Value) -> Value:
    """Adds the addresses of a block's lines to so many, as far as there is room, and gives their new number."""
    elements = 1 + sum((region.extents[name] - 1) * stride for name, stride in runs.inner.items())
    run_bytes, most = value_of(elements).resize(I64) * runs.load.dtype.bytes, _most_lines(region.multiplier.target)
    distances = simd.lane_numbers(_LISTED_AT_ONCE).resize(I64) * LINE_BYTES

    def add(at: dict[str, Int], count: Value) -> Value:
        if len(at) < len(runs.outer):
            name = runs.outer[len(at)]
            return fold(0, region.extents[name], count)(lambda index, count: add({**at, name: index}, count))
        first = region.scope_at(at).pointer(runs.load).address
        length = minimum(ceil_div(first % LINE_BYTES + run_bytes, LINE_BYTES), most - count)
        for line in loop(0, length, _LISTED_AT_ONCE):
            (lines + count + line).store(distances + (first + line * LINE_BYTES), aligned=1)
        return count + length

    return branch(is_needed, lambda: add({}, count), lambda: count, count)
