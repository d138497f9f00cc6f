"""How many registers and how much time a `Pointwise` takes."""

from dataclasses import dataclass

from ckiree.dialects import wgmma
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.epilogue.regrouped import CHUNK_COLUMNS, VECTOR
from ckiree.lowering.schedules.costs import Costs, element_instructions
from ckiree.lowering.schedules.pointwise.kernel import DEPTH, PointwiseKernel
from ckiree.lowering.schedules.pointwise.tiles import Tile
from ckiree.lowering.targets import Target

_OTHER_REGISTERS = 36
_PASS_INSTRUCTIONS, _CHUNK_INSTRUCTIONS = 14, 40


@dataclass(frozen=True, kw_only=True)
class PointwiseCosts:
    """Times are in clocks, unless their names say otherwise."""

    launch_us: float
    memory_share: float
    instruction: float  # Of one warp alone.
    latency: float  # This and the next are for a batch of loads.
    prefetched_latency: float
    multiply_wait: float
    weight_bytes_per_clock: float
    norm: float  # How sharply the longest of several times hides the others.


def registers(kernel: PointwiseKernel) -> int:
    def passing(tile: Tile) -> int:
        return tile.batch * tile.pass_registers + tile.parts.fixed_bytes * VECTOR // 4

    totals = sum(each.dtype.bytes for each in kernel.result.parts.values[len(kernel.epilogue.stores) :]) * VECTOR // 4
    most = max(CHUNK_COLUMNS // 2, *map(passing, _images(kernel)))
    return round_up(kernel.gradient_registers + totals + most + _OTHER_REGISTERS, 8)


def tile_bytes(kernel: PointwiseKernel) -> int:
    """What a tile reads and writes. The inputs may be the same as what the epilogue reads."""
    images = {load.buffer: load.dtype.bytes * tile.channels for tile in _images(kernel) for load in tile.images}
    copied = kernel.source.dtype.bytes * kernel.source.channels if kernel.source.copy else 0
    return wgmma.ROWS * (sum(images.values()) + copied + kernel.epilogue.stored_bytes * kernel.result.channels)


def microseconds(kernel: PointwiseKernel, target: Target, costs: Costs) -> float:
    fit, tiles = costs[PointwiseCosts], _images(kernel)
    chunks, depths = ceil_div(kernel.result.channels, CHUNK_COLUMNS), ceil_div(kernel.source.channels, DEPTH)
    instructions = sum(map(_instructions, tiles)) + chunks * _CHUNK_INSTRUCTIONS
    multiplying = chunks * depths * wgmma.clocks(min(kernel.result.channels, CHUNK_COLUMNS))
    multiplying += kernel.gradient_registers * wgmma.ROWS / DEPTH
    batches = sum(ceil_div(tile.passes, tile.batch) for tile in tiles if tile.parts.streams)
    waiting = batches * (fit.prefetched_latency if kernel.schedule.prefetch else fit.latency)
    alone = instructions * fit.instruction + waiting + multiplying + chunks * fit.multiply_wait

    sharing, in_turn = ceil_div(kernel.blocks, target.processors), ceil_div(kernel.tiles, kernel.blocks)
    memory = fit.memory_share * kernel.tiles * tile_bytes(kernel) / target.bytes_per_clock / target.processors
    bounds = (memory, in_turn * alone, in_turn * sharing * max(instructions, multiplying))
    weights = sharing * kernel.conv.elements("w") * (2 + 4 * bool(kernel.inputs)) / fit.weight_bytes_per_clock
    clocks = sum(each**fit.norm for each in bounds) ** (1 / fit.norm) + weights
    return fit.launch_us + clocks / target.clock_ghz / 1000


def _images(kernel: PointwiseKernel) -> list[Tile]:
    return [each for each in (kernel.source, kernel.inputs, kernel.result) if each]


def _instructions(tile: Tile) -> float:
    """Of one thread."""
    arithmetic = element_instructions(tile.parts.values) + len(tile.parts.values) - 1
    return tile.passes * (_PASS_INSTRUCTIONS + 3 * len(tile.parts.streams) + VECTOR * arithmetic)
