"""The two kernels: one sums an image, forward or backward, and the other sums the weights' gradient."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.values import Bool, Int, Value, constant, fma, maximum, select, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import pairwise_tree
from ckiree.lowering.schedules.direct.filters import Filters, Weights
from ckiree.lowering.schedules.direct.gradients import (
    Gradient,
    Sums,
    add_to_gradient,
    recomputed,
    start_gradient,
    zero_sums,
)
from ckiree.lowering.schedules.direct.images import Interval, Pixels
from ckiree.lowering.schedules.direct.results import Totals, neutral_totals, put_totals, write_totals
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.schedules.direct.walk import Loads, Reads, Walk, fold_reads, widened
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Load

_State = tuple[Pixels, Totals, Gradient]


class _Place:
    """Where a thread is in the grid. Channels vary fastest, so that neighbours read neighbouring memory."""

    def __init__(self, work: Division, block: Block) -> None:
        self.row, self.column = unravel(block.index, (work.blocks // work.group_blocks, work.group_blocks))
        self.slot, lane = unravel(block.thread, (work.tiles_per_block, work.lanes))
        self.channel = (self.column * work.lanes + lane) * work.schedule.channels
        self.active = (self.slot < work.tiles_per_block) & (self.channel < work.conv.groups * work.held_width)
        self.filters = Filters(work, block, self.column, lane * work.schedule.channels)


def sum_image(work: Division, gradient: Epilogue | None, block: Block) -> None:
    """If the weights' gradient is summed too, `gradient` takes each block's share of it."""
    place, window = _Place(work, block), work.walk
    tile = place.row * work.tiles_per_block + place.slot
    walk, active = Walk(work, block, tile, place.channel), place.active & (tile < work.tiles)
    with when(active):
        walk.prefetch_start(work.part(0))
    place.filters.stage()
    put_totals(work, block, neutral_totals(work))

    def walk_image() -> Sums:
        walk.load_fixed()
        weights = place.filters.read(work.part(0)) if work.parts == 1 else {}
        # A later segment's first steps lack the source rows before it. They belong to the segment before.
        complete_from = select(walk.segment > 0, walk.start + window.lead, 0)
        is_last = walk.segment >= work.segments - 1
        fast = functools.partial(_walk_image, walk, place.filters, weights, complete_from, is_last)
        exact = functools.partial(walk.write_from_terms, complete_from, select(is_last, window.tiles, walk.stop))

        # Padding times a weight that is not finite would be NaN.
        if not work.conv.epilogue.terms:
            return fast(True)
        if gradient:  # That does not depend on the weights, so the walk is taken in any case.
            sums = fast(is_finite := _are_finite(work, place.filters, weights))
        elif work.conv.epilogue.totals or _may_update(work.conv.epilogue):
            return branch(
                _are_finite(work, place.filters, weights), lambda: fast(True), lambda: exact() or zeros, zeros
            )
        else:
            sums = fast(True)  # Testing afterwards holds up none of the first loads.
            is_finite = _are_finite(work, place.filters, weights)
        with when(~is_finite):
            exact()
        return sums

    zeros = zero_sums(work)
    sums = branch(active, walk_image, lambda: zeros, zeros)
    put_totals(work, block, sums.bias, len(work.conv.epilogue.totals))
    if work.conv.totals:
        write_totals(work, block, place.row, place.column)
    if gradient:
        block.sync()  # The sums take the place of the weights.
        place.filters.add_up(sums.weights, place.slot, work.part(0), gradient, place.row)


def _may_update(epilogue: Epilogue) -> bool:
    """Whether a result might replace what is read for it, so that it cannot be written twice."""
    return any(load.offset == epilogue.place.offset for each in epilogue.stores for load in each.value.find(Load))


def _are_finite(work: Division, filters: Filters, weights: Weights) -> Value:
    def add(part: Int, total: Value) -> Value:
        return total + pairwise_tree(operator.add, list((weights or filters.read(work.part(part))).values()))

    zero = constant(0, work.conv.sum_type, work.schedule.channels)
    total = pairwise_tree(operator.add, (add(0, zero) if weights else fold(0, work.parts, zero)(add)).elements())
    return (total - total).eq(0)


def _walk_image(
    walk: Walk, filters: Filters, weights: Weights, complete_from: Int, is_last: Bool, writes: Bool
) -> Sums:
    """Without `weights`, the filter outgrows the registers, and is read again in every step, part by part.

    It gives the thread's sums for the other gradients, if it takes those too.
    """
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

    def read(step: Int) -> Loads:
        return walk.read_source(step, first_part) | walk.read_factor(step, window.fresh) if weights else {}

    initial = dict.fromkeys(carried, zero), neutral_totals(work), start_gradient(walk, zero_sums(work))

    def widen(step: Value, loads: Loads, state: _State) -> Reads:
        return recomputed(walk, step, loads, state[2], weights) if work.conv.recomputed_y else widened(loads)

    @fold_reads(walk.start, walk.stop, initial, read, ahead=schedule.read_ahead, widen=widen)
    def walked(step: Value, reads: Reads, state: _State) -> _State:
        (inherited, totals, gradient), written = state, Interval(step, 0, last_step)
        operands = walk.read_operands(replace(written, value=maximum(step, complete_from)), owned)
        walk.prefetch_after(step, first_part)
        sums = zeros | inherited
        sums = add_products(sums, reads, weights, first_part) if weights else add_parts(sums, step)
        is_own = (walk.segment < 1) | (step >= complete_from) if window.lead else True
        gradient = add_to_gradient(walk, reads, gradient, is_own)
        write = functools.partial(walk.write_held, written, {pixel: sums[pixel] for pixel in owned}, operands, totals)
        totals = branch((step >= complete_from if window.lead else True) & writes, write, lambda: state[1], totals)
        # Each sum moves to its next register with its first multiply-add, so this costs no instructions.
        return {pixel: sums[walk.earlier(pixel, 1)] for pixel in carried}, totals, gradient

    def write_last_rows() -> Totals:
        """They would meet only padding from here on, so they are complete as they are."""
        last = [walk.earlier(pixel, later) for later in range(window.late_steps) for pixel in owned]
        after = Interval(stop, stop, stop, stop) if isinstance(stop, int) else Interval(stop, start + 1, window.tiles)
        sums = {pixel: unfinished.get(pixel, zero) for pixel in last}
        return walk.write_held(after, sums, walk.read_operands(after, last), totals)

    unfinished, totals, gradient = walked
    put_totals(work, walk.block, branch(is_last & writes, write_last_rows, lambda: totals, totals))
    return gradient.sums


def sum_weights(work: Division, epilogue: Epilogue, block: Block) -> None:
    """`epilogue` may use the name "split"."""
    place, window, schedule = _Place(work, block), work.walk, work.schedule
    partial, part = place.row // work.parts, work.part(place.row % work.parts)
    first_tile, tiles = partial * work.tiles_per_block + place.slot, select(place.active, work.tiles, 0)

    @fold(first_tile, tiles, zero_sums(work), step=schedule.partials * work.tiles_per_block)
    def totals(tile: Value, sums: Sums) -> Sums:
        walk = Walk(work, block, tile, place.channel)
        walk.prefetch_start(part)
        walk.load_fixed()

        def read(step: Int) -> Loads:
            return walk.read_source(step, part) | walk.read_factor(step, window.fresh)

        @fold_reads(walk.start, walk.stop, start_gradient(walk, sums), read, ahead=schedule.read_ahead)
        def final(step: Value, reads: Reads, gradient: Gradient) -> Gradient:
            walk.prefetch_after(step, part)
            return add_to_gradient(walk, reads, gradient)

        return final.sums

    place.filters.add_up(totals.weights, place.slot, part, epilogue, partial)
