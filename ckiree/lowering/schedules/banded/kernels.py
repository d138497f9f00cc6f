"""The two banded kernels: one sums an image, forward or backward, and the other the weights' gradient."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from ckiree.dialects import nvvm
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import F32, I32
from ckiree.dialects.memory import SHARED, Pointer
from ckiree.dialects.values import Bool, Int, Value, constant, pack, select, unravel, value_of, within
from ckiree.dialects.warp_matrix import mma_sync
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.banded.bands import ROWS, RUN, Bands, Planes
from ckiree.lowering.spec.epilogues import Epilogue

_LOADS_IN_FLIGHT = 4
Runs = Callable[[int], list[Value]]  # The four registers of 16 rows by two runs.


class _Vector(NamedTuple):
    """Of a tile. Its elements are `step` apart in the planes."""

    scope: Scope
    is_due: Bool
    exists: Bool
    place: Pointer
    step: int


class _Worker:
    """What both kernels do alike."""

    def __init__(self, bands: Bands, block: Block) -> None:
        self.bands, self.block, self.threads = bands, block, bands.schedule.channels * block.target.lanes
        self.share, part, channels = unravel(block.index, bands.grid)
        self.first_tap, self.first_channel = part * bands.schedule.filter_rows, channels * bands.schedule.channels
        self.zeros, self.source = block.shared.cast(bands.dtype), (block.shared + bands.layout[0]).cast(bands.dtype)
        self.other = (block.shared + bands.layout[1]).cast(bands.dtype)
        for column in loop(block.thread, bands.source_planes.pitch, self.threads):
            (self.zeros + column).store(constant(0, bands.dtype))

    def over_tiles(self, state: Any, body: Callable[[Int, Int, Any], Any]) -> Any:
        """Runs `body(row, column, state)` on this block's tiles, each with its source in the planes."""
        bands, schedule = self.bands, self.bands.schedule

        @fold(self.share, math.prod(bands.tiles), state, schedule.shares)
        def final(number: Value, state: Any) -> Any:
            down, across = unravel(number, bands.tiles)
            row, column = down * schedule.rows, across * schedule.columns
            self.block.sync()
            corner = row + self.first_tap - bands.before[0], column - bands.left
            self.load(bands.images[0], bands.source_planes, self.source, *corner)
            return body(row, column, state)

        return final

    def vectors(
        self, image: str, planes: Planes, base: Pointer, row: Int, column: Int, batch: int
    ) -> Iterator[list[_Vector]]:
        """A loop over this thread's vectors of the planes, so many at a time."""
        bands, (along, lanes) = self.bands, self.bands.accesses[image]
        sizes = {"g": planes.channels, "row": planes.rows, "column": planes.columns}
        sizes[along] = sizes.pop(along) // lanes
        count, step = math.prod(sizes.values()), planes.start(1) if along == "g" else 1

        def vector(number: Value) -> _Vector:
            own = dict(zip(sizes, unravel(number, list(sizes.values()))))
            own[along] *= lanes
            at = {"g": self.first_channel + own["g"], "row": row + own["row"], "column": column + own["column"]}
            is_due = count % (self.threads * batch) == 0 or number < count
            exists = within(at["g"], bands.conv.groups) & within(at["row"], bands.all_rows)
            exists &= within(at["column"], bands.width(image)) & is_due
            place = base + (planes.start(own["g"]) + own["row"] * planes.pitch + own["column"])
            return _Vector(self.block.scope.bind(**at), is_due, exists, place, step)

        for first in loop(self.block.thread, count, self.threads * batch):
            yield [vector(first + number * self.threads) for number in range(batch)]

    def load(self, image: str, planes: Planes, base: Pointer, row: Int, column: Int) -> None:
        value, (along, lanes) = self.bands.in_planes(self.bands.conv.inputs[image], image), self.bands.accesses[image]
        for some in self.vectors(image, planes, base, row, column, _LOADS_IN_FLIGHT * (1 + (lanes < 4))):
            loaded = [each.scope.evaluate(value, along=along, lanes=lanes, where=each.exists) for each in some]
            for each, values in zip(some, loaded):
                values = select(each.exists, values, 0)
                with when(each.is_due):
                    for lane, part in enumerate([values] if each.step == 1 else values.elements()):
                        (each.place + lane * each.step).store(part)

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

    def write(sums: dict[tuple[int, int], Value], row: Int, column: Int) -> None:
        staged, (along, lanes) = worker.source.cast(F32), bands.accesses[image]
        own = staged + (planes.start(block.warp) + block.lane // 4 * planes.pitch + block.lane % 4 * 2)
        for (strip, held), four in sums.items():
            for half in range(2):
                (own + ((strip + half * RUN) * planes.pitch + held * RUN)).store(four[2 * half : 2 * half + 2])
        block.sync()
        for (each,) in worker.vectors(image, planes, staged, row, column, 1):
            with when(each.exists):
                parts = (
                    [each.place.load(lanes)]
                    if each.step == 1
                    else [(each.place + n * each.step).load() for n in range(lanes)]
                )
                finish_vector(each.scope, bands.in_planes(bands.conv.epilogue, image), along, [pack(parts)])

    def tile(row: Int, column: Int, _: Any) -> tuple[()]:
        block.sync()
        sums = multiply(row)
        block.sync()
        write(sums, row, column)
        return ()

    worker.over_tiles((), tile)


def _stage_filters(worker: _Worker) -> None:
    bands, block = worker.bands, worker.block
    sizes, value = [bands.schedule.channels, bands.taps[0], bands.filter_pitch], bands.conv.inputs["w"]
    for number in loop(block.thread, math.prod(sizes), worker.threads):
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

    def tile(row: Int, column: Int, sums: dict[tuple[int, int], Value]) -> Any:
        worker.load("y", planes, worker.other, row, column)
        block.sync()
        return fold(0, planes.rows, sums, ROWS)(partial(add_strip, row))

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
