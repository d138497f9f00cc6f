"""How a direct kernel fits itself to its run-time sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from ckiree.dialects.control import branch
from ckiree.dialects.values import ceil_div, maximum, minimum
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.schedules.direct.schedule import Direct, Division
from ckiree.lowering.spec.expressions import Extent
from ckiree.lowering.spec.sizes import divides, typical
from ckiree.lowering.spec.specs import Convolution
from ckiree.lowering.targets import Target

_FILLS = (1, 2, 3)
_SETUP_STEPS = 2
_MOST_SEGMENTS = 1 << 20


def with_whole_tiles(emit: Callable[[Division, Block], None], work: Division, block: Block) -> None:
    """Where a side may cut a tile, each pixel has a mask. So sides of whole tiles get a second copy of the code."""
    axes, left_over = [], list[Extent]()
    for window, axis in zip(work.windows[1:], work.conv.axes):
        if not isinstance(axis.output, int) and window.periods > 1 and not divides(window.advance, axis.output):
            output = axis.output // window.advance * window.advance
            whole = replace(
                axis, output=output, input=output * axis.stride + typical(axis.input - axis.output * axis.stride)
            )
            left_over += [axis.output - output, axis.input - whole.input, whole.input - axis.input]
            axis = whole
        axes.append(axis)
    if not left_over:
        return emit(work, block)
    whole_tiles = Division(replace(work.conv, axes=tuple(axes)), work.schedule, work.segments)
    branch(reduce(maximum, left_over) < 1, lambda: emit(whole_tiles, block), lambda: emit(work, block))


def run_time_segments(conv: Convolution, schedule: Direct, target: Target, resident: int) -> Extent:
    """The host cuts the walks so that they fill the GPU as the typical ones do, once or a few times over."""
    model, whole = Division(conv.typical, schedule), Division(conv, schedule, 1)
    # A turn is a block on each processor; or for sums of w, a tile for each thread.
    rows, columns = (schedule.partials, 1) if model.sums_weights else (target.processors, model.columns)

    def turns(tiles: Extent) -> Extent:
        return ceil_div(ceil_div(tiles, whole.tiles_per_block) * columns, rows)

    def rated(fill: int) -> Extent:
        wanted = fill * usual * rows // columns * whole.tiles_per_block // whole.tiles
        cut = Division(conv, schedule, whole.segments_near(minimum(maximum(wanted, 1), _MOST_SEGMENTS - 1)))
        return maximum(turns(cut.tiles), usual) * (cut.segment_steps + _SETUP_STEPS) * _MOST_SEGMENTS + cut.segments

    usual = turns(model.tiles)
    if schedule.segments == 1:
        usual = minimum(usual, 1 if model.sums_weights else max(resident, 1))
    best = reduce(minimum, map(rated, _FILLS)) % _MOST_SEGMENTS
    # The cost model knows more than these ratings do, so its own cut stands where there are about as many tiles.
    planned = whole.segments_near(schedule.segments)
    tiles = whole.tiles * planned
    is_typical = 1 - minimum(maximum(maximum(tiles - model.tiles, model.tiles * 7 // 8 - tiles), 0), 1)
    return minimum(best + is_typical * (planned - best), whole.walk.tiles * _MOST_SEGMENTS)
