"""The two kernels: one sums an image, forward or backward, and the other sums the weights' gradient."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.values import Bool, Int, Value, constant, fma, maximum, select, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import pairwise_tree
from ckiree.lowering.schedules.direct.filters import Filters, Weights, filter_keys
from ckiree.lowering.schedules.direct.images import Interval, Pixels
from ckiree.lowering.schedules.direct.results import Totals, neutral_totals, put_totals, write_totals
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.schedules.direct.walk import Reads, Walk, fold_reads, widened
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Load


class _Place:
    """Where a thread is in the grid. Channels vary fastest, so that neighbours read neighbouring memory."""

    def __init__(self, work: Division, block: Block) -> None:
        self.row, self.column = unravel(block.index, (work.blocks // work.group_blocks, work.group_blocks))
        self.slot, lane = unravel(block.thread, (work.tiles_per_block, work.lanes))
        self.channel = (self.column * work.lanes + lane) * work.schedule.channels
        self.active = (self.slot < work.tiles_per_block) & (self.channel < work.conv.groups * work.held_width)
        self.filters = Filters(work, block, self.column, lane * work.schedule.channels)


def sum_image(work: Division, block: Block) -> None:
    place, window = _Place(work, block), work.walk
    tile = place.row * work.tiles_per_block + place.slot
    walk, active = Walk(work, block, tile, place.channel), place.active & (tile < work.tiles)
    with when(active):
        walk.prefetch_start(work.part(0))
    place.filters.stage()
    put_totals(work, block, neutral_totals(work))

    with when(active):
        walk.held.load_channels()
        weights = place.filters.read(work.part(0)) if work.parts == 1 else {}
        # A later segment's first steps lack the source rows before it. They belong to the segment before.
        complete_from = select(walk.segment > 0, walk.start + window.lead, 0)
        is_last = walk.segment >= work.segments - 1
        fast = functools.partial(_walk_image, walk, place.filters, weights, complete_from, is_last)
        exact = functools.partial(walk.write_from_terms, complete_from, select(is_last, window.tiles, walk.stop))

        # Padding times a weight that is not finite would be NaN.
        if not work.conv.epilogue.terms:
            fast()
        elif work.conv.epilogue.totals or _may_update(work.conv.epilogue):
            branch(_are_finite(work, place.filters, weights), fast, exact)
        else:
            fast()  # Testing afterwards holds up none of the first loads.
            with when(~_are_finite(work, place.filters, weights)):
                exact()
    if work.conv.epilogue.totals:
        write_totals(work, block, place.row, place.column)


def _may_update(epilogue: Epilogue) -> bool:
    """Whether a result might replace what is read for it, so that it cannot be written twice."""
    return any(load.offset == epilogue.place.offset for each in epilogue.stores for load in each.value.find(Load))


def _are_finite(work: Division, filters: Filters, weights: Weights) -> Value:
    def add(part: Int, total: Value) -> Value:
        return total + pairwise_tree(operator.add, list((weights or filters.read(work.part(part))).values()))

    zero = constant(0, work.conv.sum_type, work.schedule.channels)
    total = pairwise_tree(operator.add, (add(0, zero) if weights else fold(0, work.parts, zero)(add)).elements())
    return (total - total).eq(0)


def _walk_image(walk: Walk, filters: Filters, weights: Weights, complete_from: Int, is_last: Bool) -> None:
    """Without `weights`, the filter outgrows the registers, and is read again in every step, part by part."""
    work = walk.work
    window, schedule, first_part = work.walk, work.schedule, work.part(0)
    carried, owned = walk.held_pixels(window.carried), walk.held_pixels(window.owned)
    zero = constant(0, work.conv.sum_type, schedule.channels)
    zeros = dict.fromkeys([*carried, *owned, *walk.held_pixels(window.fresh)], zero)

    start, stop = window.steps
    last_step = max(0, stop - 1) if isinstance(stop, int) else window.tiles - 1

    def add_products(sums: Pixels, reads: Reads, weights: Weights, part: Sequence[Int]) -> Pixels:
        has_tap = functools.cache(functools.partial(filters.has_tap, part))
        for value, pixel, key in walk.products(reads[walk.source]):
            sums[pixel] = select(has_tap(key[0]), fma(value, weights[key], sums[pixel]), sums[pixel])
        return sums

    def add_parts(sums: Pixels, step: Int) -> Pixels:
        @fold_reads(0, work.parts, sums, lambda at: walk.read_source(step, work.part(at)), ahead=schedule.read_ahead)
        def total(number: Value, reads: Reads, sums: Pixels) -> Pixels:
            return add_products(sums, reads, filters.read(work.part(number)), work.part(number))

        return total

    def read(step: Int) -> Reads:
        return walk.read_source(step, first_part) if weights else {}

    initial = dict.fromkeys(carried, zero), neutral_totals(work)

    @fold_reads(walk.start, walk.stop, initial, read, ahead=schedule.read_ahead)
    def walked(step: Value, reads: Reads, state: tuple[Pixels, Totals]) -> tuple[Pixels, Totals]:
        (inherited, totals), written = state, Interval(step, 0, last_step)
        operands = walk.read_operands(replace(written, value=maximum(step, complete_from)), owned)
        walk.prefetch_after(step, first_part)
        sums = zeros | inherited
        sums = add_products(sums, reads, weights, first_part) if weights else add_parts(sums, step)
        write = functools.partial(walk.write_held, written, {pixel: sums[pixel] for pixel in owned}, operands, totals)
        totals = branch(step >= complete_from if window.lead else True, write, lambda: state[1], totals)
        # Each sum moves to its next register with its first multiply-add, so this costs no instructions.
        return {pixel: sums[walk.earlier(pixel, 1)] for pixel in carried}, totals

    def write_last_rows() -> Totals:
        """They would meet only padding from here on, so they are complete as they are."""
        last = [walk.earlier(pixel, later) for later in range(window.late_steps) for pixel in owned]
        after = Interval(stop, stop, stop, stop) if isinstance(stop, int) else Interval(stop, start + 1, window.tiles)
        sums = {pixel: unfinished.get(pixel, zero) for pixel in last}
        return walk.write_held(after, sums, walk.read_operands(after, last), totals)

    unfinished, totals = walked
    put_totals(work, walk.block, branch(is_last, write_last_rows, lambda: totals, totals))


def sum_weights(work: Division, epilogue: Epilogue, block: Block) -> None:
    """`epilogue` may use the name "split"."""
    place, window, schedule = _Place(work, block), work.walk, work.schedule
    partial, part = place.row // work.parts, work.part(place.row % work.parts)
    zero = constant(0, work.conv.sum_type, schedule.channels)
    first_tile, tiles = partial * work.tiles_per_block + place.slot, select(place.active, work.tiles, 0)

    @fold(first_tile, tiles, dict.fromkeys(filter_keys(work), zero), step=schedule.partials * work.tiles_per_block)
    def totals(tile: Value, sums: Weights) -> Weights:
        walk = Walk(work, block, tile, place.channel)
        carried = walk.held_pixels(window.carried)
        walk.prefetch_start(part)
        before = widened(walk.read_held(walk.start, window.carried))[walk.held]
        initial = sums, {pixel: before.get(pixel, zero) for pixel in carried}

        def read(step: Int) -> Reads:
            return walk.read_source(step, part) | walk.read_held(step, window.fresh)

        @fold_reads(walk.start, walk.stop, initial, read, ahead=schedule.read_ahead)
        def final(step: Value, reads: Reads, state: tuple[Weights, Pixels]) -> tuple[Weights, Pixels]:
            walk.prefetch_after(step, part)
            sums, gradients = state[0], state[1] | reads[walk.held]
            for value, pixel, key in walk.products(reads[walk.source]):
                if pixel in gradients:
                    sums[key] = fma(value, gradients[pixel], sums[key])
            return sums, {pixel: gradients.get(walk.earlier(pixel, 1), zero) for pixel in carried}

        return final[0]

    place.filters.add_up(totals, place.slot, part, epilogue, partial)
