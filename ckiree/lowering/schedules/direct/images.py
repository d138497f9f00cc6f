"""A thread's reads and writes of x and y, with only the masks that they can need."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import NamedTuple

from ckiree.dialects import nvvm
from ckiree.dialects.control import branch, loop, when
from ckiree.dialects.dtypes import I32, INTEGERS
from ckiree.dialects.values import Bool, Int, Value, ceil_div, pack, round_up, select, value_of, within
from ckiree.lowering.kernel.epilogue.mending import exact_sum
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.direct.traffic import SECTOR_BYTES, computed_parts, longest_run
from ckiree.lowering.spec.expressions import Expr, Extent, Load, Node, Poly, Same
from ckiree.lowering.spec.sizes import divides, is_below
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.spec.strides import step

Offsets = tuple[int, ...]  # Along the batch and each spatial axis.
Pixels = dict[Offsets, Value]
Groups = list[tuple[Bool, list[Offsets]]]  # Pixels, by the condition on which they are inside the image.
# Where an offset may be out of range: the least origin for which it is not, and how far before the end that must be.
Bounds = tuple[int | None, int | None]


class Words(NamedTuple):
    """What has been loaded for a pixel, and if it is computed, whether it is no padding."""

    streams: list[Value]
    masks: list[Value]


class Run(NamedTuple):
    """Pixels of a row that are one vector in memory, as they can be where channels come first."""

    first: Offsets
    length: int = 1

    @property
    def pixels(self) -> list[Offsets]:
        return [(*self.first[:-1], self.first[-1] + step) for step in range(self.length)]


Loaded = dict[Run, Words]


@dataclass(frozen=True)
class Interval:
    """An index, and what is known about it while the kernel is built."""

    value: Int
    low: Extent
    high: Extent
    multiple: int = 1

    @staticmethod
    def counting(value: Int, start: int, stop: Extent) -> Interval:
        return Interval(start, start, start, start) if stop == start + 1 else Interval(value, start, stop - 1)

    def __add__(self, other: Interval) -> Interval:
        multiple = math.gcd(self.multiple, other.multiple)
        return Interval(self.value + other.value, self.low + other.low, self.high + other.high, multiple)

    def __mul__(self, scale: int) -> Interval:
        low, high = (self.low * scale, self.high * scale)[:: -1 if scale < 0 else 1]
        return Interval(self.value * scale, low, high, abs(self.multiple * scale))

    def bounds(self, offset: int, size: Extent, *, is_even: bool = False) -> Bounds | None:
        """Rounded so that neighbouring offsets share them; None if the offset is never in range.

        With `is_even`, a run-time size is taken for a multiple of what the index is.
        """
        if is_below(self.high + offset, 0) or is_below(size - 1, self.low + offset):
            return None
        least = None if is_below(-1, self.low + offset) else round_up(-offset, self.multiple)
        if is_below(self.high + offset, size):
            return least, None
        if isinstance(size, int):
            return least, size - round_up(size - offset, self.multiple)
        return least, -round_up(-offset, self.multiple if is_even else math.gcd(self.multiple, size.multiple()))


class ThreadImage:
    """`lanes` channels of x or y from `channel`, at pixels that are constant offsets from an origin.

    Of a computed image, `read` takes only the loads that differ between pixels. `widen` does the arithmetic.
    """

    def __init__(
        self, conv: Convolution, name: str, scope: Scope, channel: Int, lanes: int, *, in_runs: bool = True
    ) -> None:
        self._sum_type, self._lanes, self._scope = conv.sum_type, lanes, scope.bind(channel=channel)
        sizes = list(conv.sizes(name).items())
        self._sizes, channels = dict(sizes[:-2]), dict(sizes[-2:])
        self._epilogue = conv.epilogue.flattened("channel", channels)
        self._value = conv.inputs[name].flattened("channel", channels) if name in conv.inputs else self._epilogue.place
        # The top bit of an address is a zero that LLVM cannot see. Given a constant for padding, it moves conversions
        # into the branch of their loads, and each branch then waits for memory before the next can start.
        self._zero = (scope.buffer(conv.epilogue.place.buffer, I32).address >> 63).resize(I32)
        self._parts = computed_parts(conv, name)
        streams = [each.flattened("channel", channels) for each in self._parts.streams] if self._parts else None
        self._streams: Sequence[Expr] = streams or [self._value]
        self._channels, self._fixed, self._row = channels, list[Value](), next(reversed(self._sizes))
        self._longest_run = longest_run(conv, name) if lanes == 1 and in_runs else 1

    def load_fixed(self, batch: Int) -> None:
        """What a computed image takes for each channel, or for each of those in one image of the batch."""
        scope, fixed = self._scope.bind(n=batch), self._parts.fixed if self._parts else ()
        values = (each.flattened("channel", self._channels) for each in fixed)
        self._fixed = [scope.evaluate(each, along="channel", lanes=self._lanes) for each in values]

    def read(self, origin: Sequence[Interval], pixels: Iterable[Offsets]) -> Loaded:
        """Starts the loads, and leaves out pixels that are always padding. `widen` gives the numbers."""
        groups = [(inside, self._runs(origin, alike)) for inside, alike in self._by_mask(origin, pixels)]
        elements = {run: [self._at(each, run.first) for each in self._streams] for _, runs in groups for run in runs}
        scope = self._scope_at(origin, itertools.chain(*elements.values()))
        loaded: Loaded = {}

        def load(run: Run) -> list[Value]:
            along, lanes = self._along(run), self._lanes * run.length
            return [_as_words(scope.evaluate(each, along=along, lanes=lanes)) for each in elements[run]]

        def padding(run: Run) -> list[Value]:
            sizes = (each.dtype.bytes * self._lanes * run.length for each in self._streams)
            return [self._zero.broadcast(ceil_div(size, I32.bytes)) for size in sizes]

        for inside, runs in groups:
            zeros = {run: padding(run) for run in runs}
            words = branch(inside, lambda: {run: load(run) for run in runs}, lambda: zeros, like=zeros)
            masks = [value_of(inside)] if self._parts else []
            loaded |= {run: Words(each, masks) for run, each in words.items()}
        return loaded

    def numbers(self, words: Words, length: int = 1, sums: Sequence[Value] = ()) -> Value:
        """In the image's own type. Padding stays zero."""
        values = [each.bitcast(load.dtype)[: self._lanes * length] for each, load in zip(words.streams, self._streams)]
        if not self._parts:
            return values[0]
        known = [*sums, *values, *self._fixed]
        value = self._scope.evaluate(self._parts.values[0], along="channel", lanes=self._lanes * length, sums=known)
        return select(reduce(and_, words.masks, True), value, 0)

    def widen(self, loaded: Loaded, sums: Pixels | None = None) -> Pixels:
        """A recomputed image takes the forward pass's `sums`."""
        pixels: Pixels = {}
        for run, words in loaded.items():
            own = [pack([sums[pixel] for pixel in run.pixels])] if sums else []
            values = self._scope.convert(self.numbers(words, run.length, own), self._sum_type)
            pixels.update(zip(run.pixels, values.elements() if run.length > 1 else [values]))
        return pixels

    def masks(self, origin: Sequence[Interval], pixels: Iterable[Offsets]) -> dict[Offsets, Bool]:
        """Whether each is inside the image, for those that can be."""
        return {pixel: inside for inside, alike in self._by_mask(origin, pixels) for pixel in alike}

    def write(self, origin: Sequence[Interval], sums: Pixels) -> None:
        stores = {pixel: [self._at(each, pixel) for each in self._epilogue.stores] for pixel in sums}
        scope = self._scope_at(origin, itertools.chain(*stores.values()))

        def store_all(groups: Groups) -> None:
            for inside, alike in groups:
                with when(inside):
                    for run in self._runs(origin, alike, whole=True):
                        values = pack([sums[pixel] for pixel in run.pixels])
                        store_sums(scope, stores[run.first], self._along(run), [values])

        # A run-time size may end at any pixel, so each has a branch, and LLVM would move its sum into that.
        each, few = self._by_mask(origin, sums), self._by_mask(origin, sums, is_even=True)
        branch(len(few) < len(each) and self._is_uncut(origin, sums), lambda: store_all(few), lambda: store_all(each))

    def write_from_terms(self, pixel: Sequence[Int]) -> None:
        """One pixel, if it exists, without multiplying any padding."""
        assert self._epilogue.terms
        with when(reduce(and_, map(within, pixel, self._sizes.values()))):
            for lane in loop(0, self._lanes):
                scope = self._scope.bind(**dict(zip(self._sizes, pixel)), channel=self._scope.names["channel"] + lane)
                total = scope.convert(exact_sum(scope, self._epilogue.terms), self._sum_type)
                self._write_lane(scope, lane, total)

    def _write_lane(self, scope: Scope, lane: Value, total: Value) -> None:
        store_sums(scope, self._epilogue.stores, "channel", [total])

    def prefetch(self, origin: Sequence[Interval], offsets: Sequence[Sequence[int]], lane: Int) -> None:
        """Asks L2 for the box with these offsets along each axis. Lanes in one sector take different pixels."""
        axis = max(reversed(range(len(offsets))), key=lambda each: len(offsets[each]))
        row, found = offsets[axis], (load for each in self._streams for load in each.find(Load))
        loads = [load for load in found if load.names & self._sizes.keys()]
        for load in loads:
            adjacent = step(load.offset, "channel", self._lanes) == 1
            sharing = min(len(row), max(1, SECTOR_BYTES // (self._lanes * load.dtype.bytes))) if adjacent else 1
            spread, box = list(origin), list(offsets)
            spread[axis] += Interval.counting(lane % sharing, 0, sharing) * (row[sharing > 1] - row[0])
            box[axis] = [row[min(first, len(row) - sharing)] for first in range(0, len(row), sharing)]
            if load.offset.stride(self._row).static == 1:
                box[-1] = offsets[-1][:: SECTOR_BYTES // load.dtype.bytes]
            scope = self._scope_at(spread)
            for inside, alike in self._by_mask(spread, itertools.product(*box)):
                with when(inside):
                    for pixel in alike:
                        nvvm.prefetch(scope.pointer(self._at(load, pixel)))

    def _runs(self, origin: Sequence[Interval], pixels: Sequence[Offsets], *, whole: bool = False) -> list[Run]:
        """For pixels with one mask. Unless runs must be `whole`, one may hold others too."""
        length = math.gcd(self._longest_run, origin[-1].multiple)
        runs: list[Run] = []
        for (*rows, number), found in itertools.groupby(pixels, lambda pixel: (*pixel[:-1], pixel[-1] // length)):
            alike = list(found)
            is_run = len(alike) == length or len(alike) > 1 and not whole
            runs += [Run((*rows, number * length), length)] if is_run else map(Run, alike)
        return runs

    def _along(self, run: Run) -> str:
        return self._row if run.length > 1 else "channel"

    def _scope_at(self, origin: Sequence[Interval], accessed: Iterable[Node] = ()) -> Scope:
        scope = self._scope.bind(**{name: span.value for name, span in zip(self._sizes, origin)})
        has_fixed_sides = all(isinstance(size, int) for size in list(self._sizes.values())[1:])
        return scope if has_fixed_sides else scope.locate(accessed)

    def _at(self, item: Same, pixel: Offsets) -> Same:
        shifts = {name: Poly.of(name) + offset for name, offset in zip(self._sizes, pixel)}
        return item.rewrite(shifts)  # type: ignore[attr-defined]

    def _is_uncut(self, origin: Sequence[Interval], pixels: Iterable[Offsets]) -> Bool:
        """Whether no run-time size ends among the pixels, other than where a tile does."""
        is_uncut: Bool = True
        for span, offsets, size in zip(origin, zip(*pixels), self._sizes.values()):
            if not isinstance(size, int) and not divides(span.multiple or 1, size):
                is_uncut &= (size % span.multiple < 1) | (size - span.value > max(offsets))
        return is_uncut

    def _by_mask(self, origin: Sequence[Interval], pixels: Iterable[Offsets], *, is_even: bool = False) -> Groups:
        """The pixels that can be inside the image, grouped by the condition on which they are."""
        groups = defaultdict(list)
        for pixel in pixels:
            axes = zip(origin, pixel, self._sizes.values())
            found = (span.bounds(offset, size, is_even=is_even) for span, offset, size in axes)
            if len(bounds := tuple(each for each in found if each)) == len(pixel):
                groups[bounds].append(pixel)
        return [(_within(origin, bounds, self._sizes.values()), alike) for bounds, alike in groups.items()]


def _within(origin: Sequence[Interval], bounds: Sequence[Bounds], sizes: Iterable[Extent]) -> Bool:
    conditions = [span.value >= low for span, (low, _) in zip(origin, bounds) if low is not None]
    for span, (_, room), size in zip(origin, bounds, sizes):
        if room is not None:  # With a run-time size, one register serves all offsets.
            conditions.append(span.value < size - room if isinstance(size, int) else size - span.value > room)
    return reduce(and_, conditions, True)


def _as_words(value: Value) -> Value:
    """Whole registers pass through branches and loops untouched, where unpacking would wait for the load."""
    bits = value.dtype.bits * value.lanes
    if bits < 32 and bits in INTEGERS:
        return value.bitcast(INTEGERS[bits]).resize(I32, signed=False)
    return pack([value, *[value[0]] * (-bits % 32 // value.dtype.bits)]).bitcast(I32)
