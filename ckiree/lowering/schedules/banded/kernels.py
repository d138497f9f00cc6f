"""The two banded kernels: one sums an image, forward or backward, and the other the weights' gradient."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import and_
from typing import Any, NamedTuple

from ckiree.dialects import nvvm
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import F32, I16, I32
from ckiree.dialects.memory import SHARED, Pointer
from ckiree.dialects.values import Bool, Int, Value, constant, pack, select, unravel, value_of, within
from ckiree.dialects.warp_matrix import mma_sync
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.banded.bands import ROWS, RUN, Bands
from ckiree.lowering.spec.epilogues import Epilogue

_LOADS_IN_FLIGHT = 6
Runs = Callable[[int], list[Value]]  # The four registers of 16 rows by two runs.


class Corner(NamedTuple):
    row: Int
    column: Int


class _Vector(NamedTuple):
    """Of a tile. From `place` in the planes, its elements are `step` apart."""

    at: dict[str, Int]
    is_due: Bool
    place: Int
    step: int


class _Worker:
    """What both kernels do alike."""

    def __init__(self, bands: Bands, block: Block) -> None:
        self.bands, self.block = bands, block
        self.share, part, channels = unravel(block.index, bands.grid)
        self.first_tap, self.first_channel = part * bands.schedule.filter_rows, channels * bands.schedule.channels
        self.zeros, self.source = block.shared.cast(bands.dtype), (block.shared + bands.layout[0]).cast(bands.dtype)
        self.other = (block.shared + bands.layout[1]).cast(bands.dtype)
        for column in loop(block.thread, bands.source_planes.pitch, bands.threads):
            (self.zeros + column).store(constant(0, bands.dtype))

    def over_tiles(self, state: Any, body: Callable[[Corner, Any], Any]) -> Any:
        """Runs `body` on this block's tiles, each with its operands in the planes."""
        bands, schedule, count = self.bands, self.bands.schedule, math.prod(self.bands.tiles)
        bases = dict(zip(bands.images[: 1 + (bands.conv.direction == "w")], (self.source, self.other)))

        def read_ahead(number: Int) -> dict[str, list[Value]]:
            return {
                image: self._read(image, number, range(0, bands.vectors(image), bands.threads), number < count)
                for image in bases
                if schedule.reads_ahead
            }

        @fold(self.share, count, (state, read_ahead(self.share)), schedule.shares)
        def final(number: Value, carried: Any) -> Any:
            self.block.sync()
            for image, base in bases.items():
                if schedule.reads_ahead:
                    self._put(image, base, range(0, bands.vectors(image), bands.threads), carried[1][image])
                    continue
                for first in loop(0, bands.vectors(image), bands.threads * _LOADS_IN_FLIGHT):
                    some = [first + each * bands.threads for each in range(_LOADS_IN_FLIGHT)]
                    self._put(image, base, some, self._read(image, number, some))
            following = read_ahead(number + schedule.shares)
            self.block.sync()
            return body(self._corner(number), carried[0]), following

        return final[0]

    def _corner(self, tile: Int) -> Corner:
        down, across = unravel(tile, self.bands.tiles)
        return Corner(down * self.bands.schedule.rows, across * self.bands.schedule.columns)

    def vector(self, image: str, first: Int) -> _Vector:
        """This thread's, out of those from number `first`."""
        bands, planes, (along, lanes) = self.bands, self.bands.planes(image), self.bands.accesses[image]
        sizes = {"g": planes.channels, "row": planes.rows, "column": planes.columns}
        sizes[along] = sizes.pop(along) // lanes
        own = dict(zip(sizes, unravel(self.block.thread + first, list(sizes.values()))))
        own[along] *= lanes
        is_whole = isinstance(first, int) and first + bands.threads <= bands.vectors(image)
        place = planes.start(own["g"]) + own["row"] * planes.pitch + own["column"]
        is_due = is_whole or self.block.thread + first < bands.vectors(image)
        return _Vector(own, is_due, place, planes.start(1) if along == "g" else 1)

    def locate(self, image: str, corner: Corner, vector: _Vector) -> tuple[Scope, Bool]:
        """With whether it lies inside the image."""
        firsts = {"g": self.first_channel, "row": corner.row, "column": corner.column}
        at = {name: first + vector.at[name] for name, first in firsts.items()}
        sizes = self.bands.conv.groups, self.bands.all_rows, self.bands.width(image)
        return self.block.scope.bind(**at), reduce(and_, map(within, at.values(), sizes), vector.is_due)

    def _read(self, image: str, tile: Int, firsts: Sequence[Int], exists: Bool = True) -> list[Value]:
        """As whole registers, which pass through a loop without waiting for their loads."""
        bands, corner, lanes = self.bands, self._corner(tile), self.bands.accesses[image].lanes
        if image == bands.images[0]:
            corner = Corner(corner.row + self.first_tap - bands.before[0], corner.column - bands.left)
        load: Any = bands.in_planes(bands.conv.inputs[image], image)
        word, words = (I32, lanes // 2) if lanes > 1 else (I16, 1)
        places = (self.locate(image, corner, self.vector(image, first)) for first in firsts)
        return [scope.pointer(load).cast(word).load_if(is_inside & exists, words) for scope, is_inside in places]

    def _put(self, image: str, base: Pointer, firsts: Sequence[Int], loaded: list[Value]) -> None:
        for first, words in zip(firsts, loaded):
            vector, values = self.vector(image, first), words.bitcast(self.bands.dtype)
            with when(vector.is_due):
                for lane, part in enumerate([values] if vector.step == 1 else values.elements()):
                    (base + vector.place + lane * vector.step).store(part)

    def source_runs(self, row: Int, strip: Int) -> Callable[[Int], Runs]:
        """For a row of the filter: the runs that 16 rows of a tile meet. Rows of another image are zeros."""
        bands, planes, lane = self.bands, self.bands.source_planes, self.block.lane
        # The weights' gradient sums over rows, so it takes the runs transposed, and in another order.
        transposed = bands.conv.direction == "w"
        own, second = (lane % RUN + lane // ROWS * RUN, lane // RUN % 2) if transposed else (lane % ROWS, lane // ROWS)
        top = (value_of(row) + strip + own) % bands.height + self.first_tap - bands.before[0]
        first = self.source + (planes.start(self.block.warp) + (strip + own) * planes.pitch)

        def at_tap(tap: Int) -> Runs:
            is_inside = bands.taps[0] == 1 or within(top + tap, bands.height)
            start = Pointer.at(select(is_inside, (first + tap * planes.pitch).address, self.zeros.address), SHARED)
            pair = _pairs_of_runs(start.cast(bands.dtype) + second * RUN, transposed=transposed)

            def two_runs(run: int) -> list[Value]:
                if run % 2 == 0:
                    return pair(run // 2)
                before = pair(run // 2)
                after = pair(run // 2 + 1) if run + 1 < bands.source_runs else [constant(0, I32)] * 4
                return [before[1], after[0], before[3], after[2]] if transposed else before[2:] + after[:2]

            return two_runs

        return at_tap


def _pairs_of_runs(row: Pointer, *, transposed: bool) -> Runs:
    return cache(lambda pair: nvvm.load_matrices(row + 2 * pair * RUN, 4, transposed=transposed))


def sum_image(bands: Bands, block: Block) -> None:
    worker, planes, image = _Worker(bands, block), bands.held_planes, bands.images[1]
    strips, zero = range(0, planes.rows, ROWS), constant(0, I32)
    _stage_filters(worker)
    # A lane holds two depths of one column of each part of the band.
    band = worker.other + (block.warp * bands.taps[0] * bands.filter_pitch + RUN + block.lane % 4 * 2 - block.lane // 4)

    def multiply(row: Int) -> dict[tuple[int, int], Value]:
        sources = [worker.source_runs(row, strip) for strip in strips]
        zeros = {(strip, held): constant(0, F32, 4) for strip in strips for held in range(planes.columns // RUN)}

        @fold(0, bands.taps[0], zeros)
        def sums(tap: Value, sums: dict[tuple[int, int], Value]) -> dict[tuple[int, int], Value]:
            places = (band + tap * bands.filter_pitch + number * RUN for number in range(len(bands.distances)))
            parts = dict(zip(bands.distances, (pack([at.load(), (at + 1).load()]).bitcast(I32) for at in places)))
            for strip, runs in zip(strips, (each(tap) for each in sources)):
                for held, source in bands.meetings:
                    weights = [parts.get(each - held, zero) for each in (source, source + 1)]
                    sums[strip, held] = mma_sync(bands.dtype, runs(source), weights, sums[strip, held])
            return sums

        return sums

    def write(sums: dict[tuple[int, int], Value], corner: Corner) -> None:
        staged, (along, lanes) = worker.source.cast(F32), bands.accesses[image]
        own = staged + (planes.start(block.warp) + block.lane // 4 * planes.pitch + block.lane % 4 * 2)
        for (strip, held), four in sums.items():
            for half in range(2):
                (own + ((strip + half * RUN) * planes.pitch + held * RUN)).store(four[2 * half : 2 * half + 2])
        block.sync()
        for first in loop(0, bands.vectors(image), bands.threads):
            vector = worker.vector(image, first)
            (scope, exists), start = worker.locate(image, corner, vector), staged + vector.place
            with when(exists):
                places = (start + lane * vector.step for lane in range(lanes))
                values = start.load(lanes) if vector.step == 1 else pack([each.load() for each in places])
                finish_vector(scope, bands.in_planes(bands.conv.epilogue, image), along, [values])

    def tile(corner: Corner, _: Any) -> tuple[()]:
        sums = multiply(corner.row)
        block.sync()
        write(sums, corner)
        return ()

    worker.over_tiles((), tile)


def _stage_filters(worker: _Worker) -> None:
    bands, block = worker.bands, worker.block
    sizes, value = [bands.schedule.channels, bands.taps[0], bands.filter_pitch], bands.conv.inputs["w"]
    for number in loop(block.thread, math.prod(sizes), bands.threads):
        channel, row, place = unravel(number, sizes)
        taps = [row, place + (bands.distances[0] - 1) * RUN - bands.shift]
        exists = within(taps[1], bands.taps[1]) & within(worker.first_channel + channel, bands.conv.groups)
        taps = [size - 1 - tap for size, tap in zip(bands.taps, taps)] if bands.is_flipped else taps
        weight = _at_taps(worker, channel, taps).evaluate(value, where=exists)
        (worker.other + number).store(select(exists, weight, 0))


def _at_taps(worker: _Worker, channel: Int, taps: Sequence[Int]) -> Scope:
    names = {f"f{axis}": tap for axis, tap in enumerate(taps[-len(worker.bands.conv.axes) :])}
    return worker.block.scope.bind(g=worker.first_channel + channel, k=0, c=0, **names)


def sum_weights(bands: Bands, epilogue: Epilogue, block: Block) -> None:
    """Every column of the source meets every column of dy nearby. `epilogue` may use the name "split"."""
    worker, planes, taps = _Worker(bands, block), bands.held_planes, range(bands.schedule.filter_rows)

    def tile(corner: Corner, sums: dict[tuple[int, int], Value]) -> Any:
        return fold(0, planes.rows, sums, ROWS)(partial(add_strip, corner.row))

    def add_strip(row: Int, strip: Any, sums: dict[tuple[int, int], Value]) -> Any:
        own = planes.start(block.warp) + (block.lane % ROWS + strip) * planes.pitch + block.lane // ROWS * RUN
        gradients, sources = _pairs_of_runs(worker.other + own, transposed=True), worker.source_runs(row, strip)
        for tap, runs in zip(taps, map(sources, taps)):
            for held, source in bands.meetings:
                key, gradient = (tap, source - held), gradients(held // 2)[held % 2 * 2 :][:2]
                sums[key] = mma_sync(bands.dtype, runs(source), gradient, sums[key])
        return sums

    sums = worker.over_tiles({(tap, pair): constant(0, F32, 4) for tap in taps for pair in bands.pairs}, tile)
    block.sync()
    staged = block.shared.cast(F32) + block.warp * (len(taps) * bands.band_sums)
    for number, four in enumerate(sums.values()):
        for half in range(2):
            (staged + (block.lane * 2 + (2 * number + half) * RUN * RUN)).store(four[2 * half : 2 * half + 2])
    block.sync()
    _add_diagonals(worker, staged, epilogue)


def _add_diagonals(worker: _Worker, staged: Pointer, epilogue: Epilogue) -> None:
    bands, block = worker.bands, worker.block
    for number in loop(block.lane, bands.schedule.filter_rows * bands.taps[1], block.target.lanes):
        (row, tap), total = unravel(number, [0, bands.taps[1]]), constant(0, F32)
        for place, pair in enumerate(bands.pairs):
            for held in range(RUN):
                source = tap + (held + bands.shift - pair * RUN)
                at = row * bands.band_sums + (place * ROWS + source) * RUN + held
                total += (staged + at).load_if(within(source, ROWS))
        row += worker.first_tap
        with when(within(row, bands.taps[0]) & within(worker.first_channel + block.warp, bands.conv.groups)):
            finish_vector(_at_taps(worker, block.warp, [row, tap]).bind(split=worker.share), epilogue, "g", [total])
