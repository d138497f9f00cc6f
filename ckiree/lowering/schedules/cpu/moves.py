"""Copies a block between memory and a task's scratch, in whole vectors whichever way each side runs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckiree.dialects import simd
from ckiree.dialects.control import loop, when
from ckiree.dialects.dtypes import I16, I32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.simd import LINE_BYTES
from ckiree.dialects.values import Int, Value, ceil_div, constant, minimum, round_up
from ckiree.lowering.kernel.epilogue.mending import mended
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.cpu.lanes import Lanes, even_stride, is_contiguous, is_foreseeable
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.spec.epilogues import Epilogue, Terms
from ckiree.lowering.spec.expressions import Expr, Load, Poly, flatten
from ckiree.lowering.spec.strides import distance, main_load

_CONFLICT_BYTES = 512  # Rows a multiple of this apart crowd into a few sets of the first cache.
_STEPS_AHEAD = 12, 64  # Across runs of memory, which the hardware does not follow, and along them.
_MOST_UNROLLED = 4  # A loop over so few vectors would take longer than they do.
_RUN = "run"

Index = Mapping[str, Int]


@dataclass(frozen=True)
class ScratchPanel:
    """The layout of a block of words in scratch. Vectors run along the last name, whose rows are padded to hold them.

    With a `strip`, that name is cut into strips of so many words, which lie one after the other.
    """

    sizes: Mapping[str, int]
    multiplier: Multiplier
    strip: int = 0

    @property
    def along(self) -> str:
        return list(self.sizes)[-1]

    @cached_property
    def row(self) -> int:
        length, lanes = self.strip or self.sizes[self.along], self.multiplier.lanes
        return round_up(length, lanes) if length >= lanes else 1 << (length - 1).bit_length()

    @cached_property
    def strides(self) -> dict[str, int]:
        """In words. That of "" is from one strip to the next."""
        word_bytes, strides, stride = self.multiplier.word.bytes, {self.along: 1}, self.row
        for name in reversed(["", *self.sizes][:-1]):
            stride += LINE_BYTES // word_bytes * (stride * word_bytes % _CONFLICT_BYTES == 0)
            strides[name], stride = stride, stride * self.sizes.get(name, 1)
        return strides

    @property
    def bytes(self) -> int:
        """With room for a vector that starts at the last word."""
        words = self.strides[""] * (math.ceil(self.sizes[self.along] / self.strip) if self.strip else 1)
        return round_up((words + 2 * self.multiplier.lanes) * self.multiplier.word.bytes, LINE_BYTES)

    def offset(self, at: Index) -> Int:
        if self.strip and self.along in at and self.sizes[self.along] > self.strip:
            at = {**at, "": at[self.along] // self.strip, self.along: at[self.along] % self.strip}
        return sum(index * self.strides[name] for name, index in at.items())


def allocate(scratch: Pointer, panels: Sequence[ScratchPanel]) -> list[Pointer]:
    return [scratch + sum(each.bytes for each in panels[:number]) for number in range(len(panels))]


@dataclass(frozen=True, kw_only=True)
class Region:
    """The part of a tensor that has `extents` steps of each name, from `origin`."""

    scope: Scope
    multiplier: Multiplier
    origin: Index
    extents: Index
    conditions: Sequence[Expr] = ()  # Unless they all hold, an element counts as zero and is not accessed.
    aligned: frozenset[str] = field(default=frozenset())  # The names whose origins are multiples of any vector.

    @property
    def is_empty(self) -> bool:
        """Whether it is sure to be."""
        return any(isinstance(extent, int) and extent <= 0 for extent in self.extents.values())

    def part(self, name: str, first: Int, count: Int) -> "Region":
        origin, extents = {**self.origin, name: self.origin[name] + first}, {**self.extents, name: count}
        return replace(self, origin=origin, extents=extents)

    def scope_at(self, at: Index) -> Scope:
        return self.scope.bind(**{name: start + at.get(name, 0) for name, start in self.origin.items()})

    def lanes(self, at: Index, along: str, count: int, strip: int = 0) -> Lanes:
        """A caller that visits a whole `strip` at a time may ask for vectors past the end."""
        scope, target = self.scope_at(at), self.multiplier.target
        lanes = Lanes(scope=scope, along=along, count=count, target=target, aligned=along in self.aligned)
        extent = self.extents[along]
        if not isinstance(extent, int) or extent % (strip or count):
            lanes = lanes.first(extent - at.get(along, 0))
        return lanes.where(*self.conditions)

    def words(self, value: Expr, at: Index, along: str, summed: str) -> Value:
        """A vector of a factor's words. Pairs are neighbours along `summed`, where `at` then counts pairs."""
        lanes = self.multiplier.lanes

        def read(elements: Lanes) -> Value:
            return self.scope.convert(elements.read(value), self.multiplier.element)

        if not self.multiplier.paired:
            return read(self.lanes(at, along, lanes))
        at = {**at, summed: at[summed] * 2}
        if along == summed:
            return read(self.lanes(at, along, 2 * lanes)).bitcast(I32)
        even, odd = self.lanes(at, along, lanes), self.lanes({**at, summed: at[summed] + 1}, along, lanes)
        if not isinstance(extent := self.extents[summed], int) or extent % 2:
            odd = replace(odd, exist=odd.exist & (at[summed] + 1 < extent))
        low, high = (read(each).bitcast(I16).resize(I32, signed=False) for each in (even, odd))
        return low | high << 16

    def direction(self, load: Load | None, preferred: str) -> str:
        """The name along which memory runs, if there is one."""
        moving = (name for name, extent in self.extents.items() if not isinstance(extent, int) or extent > 1)
        lanes = self.multiplier.lanes
        along = (name for name in moving if is_contiguous(load, name, lanes * (name in self.aligned)))
        return min(along, key=lambda name: name != preferred, default=preferred)


def source_of(value: Expr, names: Iterable[str]) -> Load | None:
    """The load that sets the order in which `value` is best read."""
    return main_load(value, dict.fromkeys(names, 2))


def pack(value: Expr, region: Region, panel: ScratchPanel, start: Pointer, summed: str, ahead: str = "") -> None:
    """Copies a factor to a panel, as words. The same run of memory is fetched some steps of `ahead` early."""
    start, outer = start.cast(region.multiplier.word), list(panel.sizes)[-2]
    done = _pack_short_rows(value, region, panel, start, summed)
    rest = region.part(outer, done, region.extents[outer] - done)
    _pack_rows(value, rest, panel, start + panel.offset({outer: done}), summed, ahead)


def _pack_short_rows(value: Expr, region: Region, panel: ScratchPanel, start: Pointer, summed: str) -> Int:
    """Rows that are shorter than a vector and adjacent in memory are copied several at once. Gives the rows done."""
    (*_, outer, inner), multiplier = panel.sizes, region.multiplier
    rows, length = multiplier.lanes // panel.row, region.extents[inner]
    if rows < 2 or region.is_empty or not isinstance(length, int) or multiplier.paired and outer == summed:
        return 0

    def along_run(item: Expr) -> Expr:
        steps = flatten(_RUN, {outer: rows, inner: length}, item)
        return item.rewrite({name: Poly.of(name) + step for name, step in steps.items()})

    value, done = along_run(value), region.extents[outer] // rows * rows
    if not all(even_stride(load, _RUN) in (0, 1) for load in value.find(Load)) or isinstance(done, int) and not done:
        return 0
    run = replace(
        region,
        origin={**region.origin, _RUN: 0},
        extents={**region.extents, _RUN: rows * length},
        conditions=[along_run(each) for each in region.conditions],
    )
    # Each row is padded with zeros, to whole words and to the panel's length.
    part, row = (I16, 2 * panel.row) if multiplier.paired and inner == summed else (multiplier.word, panel.row)
    picks = [n * length + at if at < length else rows * row for n in range(rows) for at in range(row)]
    extents = {**region.extents, summed: multiplier.words(region.extents[summed]), outer: done, inner: 1}
    for at in nested(_in_order(extents, source_of(value, list(extents)), outer), {outer: rows}):
        parts = run.words(value, {**at, _RUN: 0}, _RUN, _RUN if inner == summed else summed).bitcast(part)
        padded = simd.shuffle(parts, constant(0, part, parts.lanes), picks)
        (start + panel.offset(at)).store(padded.bitcast(multiplier.word), aligned=1)
    return done


def _pack_rows(value: Expr, region: Region, panel: ScratchPanel, start: Pointer, summed: str, ahead: str) -> None:
    if region.is_empty:
        return
    multiplier, load = region.multiplier, source_of(value, list(region.extents))
    along, lanes = region.direction(load, panel.along), multiplier.lanes

    def write(at: Index, words: Value) -> None:
        kept = (
            words
            if panel.row >= lanes
            else words[0]
            if panel.row == 1
            else simd.shuffle(words, words, range(panel.row))
        )
        (start + panel.offset(at)).store(kept)

    def read(at: Index) -> Value:
        if ahead and load and is_foreseeable(load, [ahead, *region.extents]):
            place = {**at, ahead: at[ahead] + _STEPS_AHEAD[along == ahead]}
            place[summed] *= multiplier.per_word
            simd.prefetch(region.lanes(place, along, lanes).scope.pointer(load))
        return region.words(value, at, along, summed)

    extents = {**region.extents, summed: multiplier.words(region.extents[summed])}
    _move(_in_order(extents, load, along), lanes, along, read, panel.along, write)


def unpack(panel: ScratchPanel, start: Pointer, region: Region, epilogue: Epilogue) -> None:
    """Passes a panel of finished sums through the epilogue to their places."""
    along, lanes = region.direction(epilogue.place, panel.along), region.multiplier.lanes

    def read(at: Index) -> Value:
        return (start.cast(region.multiplier.sum_type) + panel.offset(at)).load(lanes, aligned=1)

    def write(at: Index, sums: Value) -> None:
        region.lanes(at, along, lanes).write(epilogue.stores, [sums])

    _move(_in_order(region.extents, epilogue.place, along), lanes, panel.along, read, along, write)


def mend(panel: ScratchPanel, start: Pointer, region: Region, terms: Terms) -> None:
    """Takes a panel's sums again from their terms, where they are NaN."""
    lanes = region.multiplier.lanes
    for at in nested(region.extents, {panel.along: lanes}):
        place = start.cast(region.multiplier.sum_type) + panel.offset(at)
        sums = mended(
            region.scope, terms, {(0,): place.load(lanes, aligned=1)}, lambda _: region.lanes(at, panel.along, lanes)
        )
        place.store(sums[(0,)], aligned=1)


def clear(panel: ScratchPanel, start: Pointer) -> None:
    multiplier = panel.multiplier
    for index in loop(0, panel.bytes // multiplier.word.bytes, multiplier.lanes):
        (start.cast(multiplier.sum_type) + index).store(multiplier.zeros())


def even_block(total: int, most: int, unit: int) -> int:
    """The size of the fewest equal blocks, in whole units, that cover `total`."""
    units = ceil_div(max(total, 1), unit)
    return ceil_div(units, ceil_div(units, max(most // unit, 1))) * unit


def clipped(size: int, origin: Int, total: Int) -> Int:
    """The extent of a block that starts at a multiple of its size. It is static if it can be."""
    if isinstance(total, int) and (total <= size or total % size == 0):
        return min(size, total)
    return minimum(total - origin, size)


def nested(extents: Index, steps: Mapping[str, int]) -> Iterator[dict[str, Int]]:
    """`for at in nested(...)` builds a loop for each name that takes several steps, the first outermost."""
    if not extents:
        yield {}
        return
    (name, extent), *rest = extents.items()
    step = steps.get(name, 1)
    for index in [0] if isinstance(extent, int) and 0 < extent <= step else loop(0, extent, step):
        for inner in nested(dict(rest), steps):
            yield {name: index, **inner}


def _in_order(extents: Index, load: Load | None, along: str) -> Index:
    """As memory has them, so that the hardware prefetches."""
    return {name: extents[name] for name in sorted(extents, key=lambda name: (name == along, -distance(load, name)))}


def _move(
    extents: Index,
    lanes: int,
    read_along: str,
    read: Callable[[Index], Value],
    write_along: str,
    write: Callable[[Index, Value], None],
) -> None:
    """Sides that run along different names exchange squares, which are transposed in registers."""
    if read_along == write_along:
        length = extents[read_along]
        is_short = isinstance(length, int) and length <= _MOST_UNROLLED * lanes
        for at in nested(extents, {read_along: length if is_short else lanes}):
            for place in [{**at, read_along: first} for first in range(0, length, lanes)] if is_short else [at]:
                write(place, read(place))
        return
    for at in nested(extents, {read_along: lanes, write_along: lanes}):
        # Past the end, the last row is read again.
        last = clipped(lanes, at[write_along], extents[write_along]) - 1
        rows: list[Value] = []
        for row in range(lanes):
            repeats = isinstance(last, int) and row > last
            rows.append(rows[-1] if repeats else read({**at, write_along: at[write_along] + minimum(row, last)}))
        last = clipped(lanes, at[read_along], extents[read_along]) - 1
        for row, vector in enumerate(simd.transpose(rows)):
            if not isinstance(last, int) or row <= last:
                with when(row == 0 or row <= last):
                    write({**at, read_along: at[read_along] + row}, vector)
