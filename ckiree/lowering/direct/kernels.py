"""The two kernels: one sums an image, forward or backward, and the other sums the weights' gradient."""

from collections.abc import Sequence

from ckiree.dialects.control import fold, when
from ckiree.dialects.values import Int, Value, constant, fma, select, unravel, minimum
from ckiree.lowering.block import Block
from ckiree.lowering.direct.filters import Filters, filter_keys
from ckiree.lowering.direct.images import Offsets, Span
from ckiree.lowering.direct.schedule import Division
from ckiree.lowering.direct.walk import Walk
from ckiree.lowering.specs import Output


class _Place:
    """Where a thread is in the grid. Channels vary fastest, so that neighbours read neighbouring memory."""

    def __init__(self, work: Division, block: Block) -> None:
        self.outer, group_block = unravel(block.index, (0, work.group_blocks))
        self.slot, lane = unravel(block.thread, (0, work.lanes))
        first_group, local_channel = group_block * work.schedule.groups, lane * work.schedule.channels
        self.channel = first_group * work.held_width + local_channel
        self.active = (self.slot < work.tiles_per_block) & (self.channel < work.conv.groups * work.held_width)
        self.filters = Filters(work, block, first_group, local_channel)


def _part(work: Division, number: Int) -> tuple[list[Int], list[Int]]:
    """Which part of the filter that is along each axis, and its first taps."""
    part = [
        0 if each.parts == 1 else at for at, each in zip(unravel(number, [w.parts for w in work.windows]), work.windows)
    ]
    return part, [index * each.taps for index, each in zip(part, work.windows)]


def sum_image(work: Division, block: Block) -> None:
    place, window, schedule = _Place(work, block), work.walk, work.schedule
    tile = place.outer * work.tiles_per_block + place.slot
    active = place.active & (tile < work.tiles)
    walk, (first_part, first_taps) = Walk(work, block, tile, place.channel), _part(work, 0)
    zero = constant(0, work.conv.sum_type, schedule.channels)
    carried, owned = walk.held_pixels(window.carried), walk.held_pixels(window.owned)
    met = walk.held_pixels(sorted({*window.carried, *window.owned, *walk.fresh}))

    with when(active):
        for ahead in range(schedule.prefetch):
            walk.prefetch(walk.start + ahead, first_part)
    place.filters.stage()

    with when(active):
        resident = place.filters.read(first_taps) if work.parts == 1 else {}
        # A later segment's first steps lack the source rows before it. They belong to the segment before.
        complete_from = select(walk.segment > 0, walk.start + window.lead, 0)
        first = walk.read_source(walk.start, first_part) if schedule.double else {}

        def add_part(step: Int, number: Int, sums: Sequence[Value], given=None) -> list[Value]:
            part, taps = _part(work, number)
            weights, totals = resident or place.filters.read(taps), dict(zip(met, sums))
            for value, held, key in walk.products(given or walk.read_source(step, part)):
                totals[held] = fma(value, weights[key], totals[held])
            return list(totals.values())

        @fold(walk.start, walk.stop, ([zero] * len(carried), list(first.values())))
        def state(step: Value, state):
            inherited, given = state
            following = walk.read_source(minimum(step + 1, walk.stop - 1), first_part) if schedule.double else {}
            walk.prefetch(step + schedule.prefetch, first_part)
            sums = list((dict.fromkeys(met, zero) | dict(zip(carried, inherited))).values())
            if resident:
                sums = add_part(step, 0, sums, dict(zip(first, given)))
            else:
                sums = fold(0, work.parts, sums)(lambda number, sums: add_part(step, number, sums))
            totals = dict(zip(met, sums))
            with when(step >= complete_from if window.lead else True):
                origin = walk.held_origin(Span(step, 0, max(0, window.steps.stop - 1)))
                walk.held.write(origin, {pixel: totals[pixel] for pixel in owned})
            return [totals[walk.moved(pixel, 1)] for pixel in carried], list(following.values())

        unfinished = state[0]
        # The last rows would meet only padding from here on, so they are complete as they are.
        with when(walk.segment >= schedule.segments - 1):
            totals, stop = dict(zip(carried, unfinished)), window.steps.stop
            last = [walk.moved(pixel, later) for later in range(window.tiles - stop) for pixel in owned]
            origin = walk.held_origin(Span.counting(stop, stop, stop + 1))
            walk.held.write(origin, {pixel: totals.get(pixel, zero) for pixel in last})


def sum_weights(work: Division, output: Output, block: Block) -> None:
    """`output` may use the name "partial"."""
    place, schedule = _Place(work, block), work.schedule
    partial, part_number = unravel(place.outer, (0, work.parts))
    part, first_taps = _part(work, part_number)
    keys, zero = filter_keys(work), constant(0, work.conv.sum_type, schedule.channels)
    first_tile, tiles = partial * work.tiles_per_block + place.slot, select(place.active, work.tiles, 0)

    @fold(first_tile, tiles, [zero] * len(keys), step=schedule.partials * work.tiles_per_block)
    def sums(tile: Value, sums: list[Value]) -> list[Value]:
        walk = Walk(work, block, tile, place.channel)
        carried, fresh = walk.held_pixels(work.walk.carried), walk.held_pixels(walk.fresh)

        def read_gradients(step: Span, pixels: list[Offsets]) -> dict[Offsets, Value]:
            return walk.held.read(walk.held_origin(step), pixels)

        def widened(read):
            return {pixel: walk.held.widen(words) for pixel, words in read.items()}

        for ahead in range(1, schedule.prefetch):
            walk.prefetch(walk.start + ahead, part)
        before = widened(read_gradients(walk.at(walk.start), carried))
        a, b = (
            (walk.read_source(walk.start, part), read_gradients(walk.at(walk.start), fresh))
            if schedule.double
            else ({}, {})
        )

        @fold(
            walk.start,
            walk.stop,
            (sums, [before.get(pixel, zero) for pixel in carried], list(a.values()), list(b.values())),
        )
        def state(step: Value, state):
            at = minimum(step + 1, walk.stop - 1) if schedule.double else step
            sources, new = walk.read_source(at, part), read_gradients(walk.at(at), fresh)
            following = ([], [])
            if schedule.double:
                following = list(sources.values()), list(new.values())
                sources, new = dict(zip(a, state[2])), dict(zip(b, state[3]))
            walk.prefetch(step + schedule.prefetch, part)
            totals, gradients = dict(zip(keys, state[0])), dict(zip(carried, state[1])) | widened(new)
            for value, held, key in walk.products(sources):
                if held in gradients:
                    totals[key] = fma(value, gradients[held], totals[key])
            return list(totals.values()), [gradients.get(walk.moved(pixel, 1), zero) for pixel in carried], *following

        return state[0]

    place.filters.add_up(dict(zip(keys, sums)), place.slot, first_taps, output, partial=partial)
