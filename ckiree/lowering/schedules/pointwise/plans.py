"""Candidates for `Pointwise`. It takes only layers that have more to do than a plain product."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from ckiree.dialects import wgmma
from ckiree.dialects.dtypes import BF16, F16, F32
from ckiree.dialects.values import ceil_div, round_up
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.epilogue.regrouped import VECTOR
from ckiree.lowering.kernel.panel import ALIGNMENT
from ckiree.lowering.rewrites.totals import in_short_runs
from ckiree.lowering.schedules.costs import FITTED
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.schedules.pointwise import cost
from ckiree.lowering.schedules.pointwise.kernel import DEPTH, Pointwise, PointwiseKernel
from ckiree.lowering.schedules.pointwise.tiles import CHANNEL, ROW, Tile
from ckiree.lowering.schedules.totals import with_finishes
from ckiree.lowering.spec.expressions import Expr, Load, Poly, Same, Sum
from ckiree.lowering.spec.parts import Parts
from ckiree.lowering.spec.specs import Convolution, sizes_of
from ckiree.lowering.spec.strides import step, vector_width
from ckiree.lowering.targets import Target

_LOADED = (16, 32, 48, 64)
_MOST_RESIDENT, _MOST_REGISTERS = 8, 256
MOST_GRADIENT_SUMS = 128 * wgmma.THREADS  # Of the weights, in a block's registers.
_MOST_PREFETCHED_BYTES = 24 << 20  # For all blocks. More would leave L2 before it is read.
_CANDIDATES = 2


def candidates(conv: Convolution, target: Target, breadth: int = 0) -> Iterator[Plan]:
    found = kernels(conv, target) if _suits(conv, target) else ()
    ranked = sorted(found, key=lambda each: cost.microseconds(each, target, FITTED))
    yield from (plan_of(kernel, target) for kernel in ranked[: breadth or _CANDIDATES])


def _suits(conv: Convolution, target: Target) -> bool:
    if (
        not target.has_wgmma
        or conv.direction == "w"
        or not conv.is_pointwise
        or sizes_of(conv)
        or not conv.elements("y")
    ):
        return False
    values = [*conv.inputs.values(), *(conv.weights_gradient or conv).inputs.values()]
    is_typed = {each.dtype for each in values} in ({BF16}, {F16}) and conv.sum_type == F32 and conv.epilogue.rounded
    has_more = conv.weights_gradient or conv.epilogue.totals or not all(isinstance(each, Load) for each in values)
    has_vectors = all(each % VECTOR == 0 and 0 < each <= VECTOR * wgmma.THREADS for each in (conv.k, conv.c))
    return bool(is_typed and has_more and has_vectors and (conv.options.split_k or 1) == 1)


def kernels(conv: Convolution, target: Target) -> Iterator[PointwiseKernel]:
    if not (plain := _kernel(conv)) or plain.gradient_registers * wgmma.THREADS > MOST_GRADIENT_SUMS:
        return
    seen = set()
    for loaded, prefetch in itertools.product(_LOADED, (True, False)):
        named = {name: getattr(plain, name) for name in ("weights", "source", "inputs", "result")}
        tiles = {name: replace(tile, most_loaded=loaded) for name, tile in named.items() if tile}
        kernel = replace(plain, **tiles)
        by_registers = 2 * _MOST_REGISTERS // cost.registers(kernel)
        by_memory = (target.shared_bytes + ALIGNMENT) // (kernel.shared_bytes + 2 * ALIGNMENT)
        resident = min(_MOST_RESIDENT, by_registers, by_memory)
        key = (prefetch, *(tile.batch for name, tile in tiles.items() if name != "weights"))
        if resident < 2 or key in seen:
            continue
        seen.add(key)
        blocks = ceil_div(kernel.tiles, ceil_div(kernel.tiles, resident * target.processors))
        if not prefetch or blocks * cost.tile_bytes(kernel) <= _MOST_PREFETCHED_BYTES:
            schedule = Pointwise(resident=resident, loaded=loaded, prefetch=prefetch)
            yield replace(kernel, schedule=schedule, blocks=blocks)


def plan_of(kernel: PointwiseKernel, target: Target) -> Plan:
    dispatch = Dispatch(
        name="pointwise",
        body=kernel.emit,
        blocks=kernel.blocks,
        threads=wgmma.THREADS,
        shared_bytes=kernel.shared_bytes,
        shared_alignment=ALIGNMENT,
        blocks_per_processor=kernel.schedule.resident,
    )
    estimate = partial(cost.microseconds, kernel, target)
    plan = Plan(schedules=(kernel.schedule,), dispatches=(dispatch,), estimates=(estimate,))
    plan = with_finishes(plan, kernel.conv, target, row_tiles=kernel.rounds * kernel.blocks)
    return kernel.partials.added_up(plan, target) if kernel.inputs else plan


def _kernel(conv: Convolution) -> PointwiseKernel | None:
    """With its tiles, if they can all be taken in whole vectors. Its schedule and grid are yet to be chosen."""
    twin = conv.weights_gradient and conv.weights_gradient.for_kernel()
    copy = conv.operand_copy and _renamed(conv.operand_copy, *_names(conv, conv.image))
    exact, short = (each.epilogue.rounded for each in (conv, in_short_runs(conv)))
    assert exact and short
    rows, channel = _names(conv, conv.direction)
    epilogue = exact.mapped(partial(_renamed, rows=rows, channel=channel))
    results = [each.value for each in (*short.stores, *short.totals)]  # type: ignore[attr-defined]

    def tile(name: str, values: Sequence[Expr], sums: int = 0) -> Tile | None:
        rows, channel = _names(conv, name)
        if not (parts := Parts.of(values, rows.keys() - {"g"}, sums)):
            return None
        streams = tuple(_renamed(each, rows, channel) for each in parts.streams)
        fixed = tuple(_renamed(each, rows, channel) for each in parts.fixed)
        if not {step(each.offset, CHANNEL, VECTOR) for each in streams} <= {0, 1}:
            return None
        extent = math.prod(rows.values())
        return Tile(
            parts=Parts(parts.values, streams, fixed),
            dtype=exact.find(Sum)[0].dtype if sums else values[0].dtype,
            channels=conv.sizes(name)[channel],
            extent=extent,
            rows=round_up(extent, DEPTH) if name == "w" else wgmma.ROWS,
            most_loaded=0,
        )

    weights, images = (tile(name, [conv.inputs[name]]) for name in ("w", conv.image))
    result, inputs = tile(conv.direction, results, sums=1), tile("x", [twin.inputs["x"]]) if twin else None
    places = filter(None, [copy, *(each.place for each in epilogue.stores)])
    has_vectors = all(vector_width(each.offset, CHANNEL, VECTOR, VECTOR) == VECTOR for each in places)
    if not (weights and images and result and has_vectors) or twin and not inputs:
        return None
    return PointwiseKernel(
        conv=replace(conv, weights_gradient=twin),
        schedule=Pointwise(resident=0, loaded=0, prefetch=False),
        weights=weights,
        source=replace(images, copy=copy),
        result=result,
        inputs=inputs,
        epilogue=epilogue,
        blocks=0,
    )


def _names(conv: Convolution, tensor: str) -> tuple[dict[str, int], str]:
    """Those of its rows, and that of its channels."""
    *rows, (channel, _) = conv.sizes(tensor).items()
    return dict(rows), channel


def _renamed(tree: Same, rows: Mapping[str, int], channel: str) -> Same:
    return tree.flattened(ROW, rows).rewrite({channel: Poly.of(CHANNEL)})  # type: ignore[attr-defined]
