"""Depthwise convolution on the CPU, with vectors across the groups. As a GEMM it would use one lane of each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ckiree.dialects.control import branch, fold, loop, when
from ckiree.dialects.convert import convert
from ckiree.dialects.values import Bool, Int, Value, ceil_div, constant, fma, unravel, within
from ckiree.lowering.block import Block
from ckiree.lowering.expressions import Expr, step
from ckiree.lowering.gemm.walk import share
from ckiree.lowering.plan import Dispatch, Plan
from ckiree.lowering.scope import Scope
from ckiree.lowering.specs import Conv, Output
from ckiree.lowering.targets import Target

_MOST_VECTORS, _MOST_RUN = 2, 7  # Their product is the registers that hold sums.
_LINE_BYTES = 64


@dataclass(frozen=True, kw_only=True)
class CpuDepthwise:
    lanes: int  # Groups.
    run: int  # Results along the last axis that are summed together.
    shares: int  # Tasks that divide the rows of the same groups.


def candidates(conv: Conv, target: Target) -> Iterator[Plan]:
    lanes = math.gcd(conv.groups, _MOST_VECTORS * target.vector_bytes // conv.sum_type.bytes)
    weight_bytes = conv.taps * lanes * conv.sum_type.bytes
    if (conv.k, conv.c) != (1, 1) or conv.options.tile or (conv.options.split_k or 1) > 1:
        return
    if not conv.batch or weight_bytes + _LINE_BYTES > target.shared_bytes:
        return
    *_, length = _extents(conv, conv.direction).values()
    schedule = CpuDepthwise(
        lanes=lanes,
        run=ceil_div(length, ceil_div(length, _MOST_RUN)),
        shares=ceil_div(target.processors, conv.groups // lanes),
    )
    dispatch = Dispatch(
        name="conv",
        body=partial(_kernel, conv, schedule),
        blocks=conv.groups // lanes * schedule.shares,
        shared_bytes=weight_bytes,
        shared_alignment=_LINE_BYTES,
    )
    yield Plan(schedules=(schedule,), dispatches=(dispatch,))


def _extents(conv: Conv, tensor: str) -> dict[str, int]:
    """The batch, if the tensor has one, and the spatial axes."""
    return {name: size for name, size in conv.sizes(tensor).items() if name not in ("g", "k", "c")}


def _meeting(conv: Conv, number: int, at: dict[str, Int]) -> tuple[dict[str, Int], Bool]:
    """The third index of an axis, given the result's and the summed one, and whether it exists."""
    axis, tap = conv.axes[number], at[f"f{number}"]
    if conv.direction != "x":
        position = at[f"o{number}"] * axis.stride + tap * axis.dilation - axis.padding
        return {f"i{number}": position}, within(position, axis.input)
    reach = at[f"i{number}"] + axis.padding - tap * axis.dilation
    exists = within(reach, axis.output * axis.stride) & within(reach % axis.stride, 1)
    return {f"o{number}": reach // axis.stride}, exists


def _kernel(conv: Conv, schedule: CpuDepthwise, block: Block) -> None:
    dtype, lanes, rank = conv.sum_type, schedule.lanes, len(conv.axes)
    chunk, part = unravel(block.index, (0, schedule.shares))
    scope, weights = block.scope.bind(g=chunk * lanes, k=0, c=0), block.shared.cast(dtype)
    *row_names, last = results = _extents(conv, conv.direction)
    summed = _extents(conv, "y" if conv.direction == "w" else "w")
    image = conv.inputs["y" if conv.direction == "x" else "x"]

    def read(value: Expr, at: dict[str, Int]) -> Value:
        return convert(scope.bind(**at).evaluate(value, along="g", lanes=lanes), dtype)

    def factor(at: dict[str, Int]) -> Value:
        """What all the results of a run are multiplied by."""
        if conv.direction == "w":
            return read(conv.inputs["y"], at)
        tap: Int = 0
        for name, size in summed.items():
            tap = tap * size + at[name]
        return (weights + tap * lanes).load(lanes)

    def add_products(at: dict[str, Int], sums: list[Value]) -> list[Value]:
        common, updated = factor(at), []
        for offset, total in enumerate(sums):
            met, exists = _meeting(conv, rank - 1, at | {last: at[last] + offset})
            updated.append(branch(exists, lambda: fma(read(image, at | met), common, total), lambda: total, total))
        return updated

    def add_up(names: list[str], at: dict[str, Int], sums: list[Value]) -> list[Value]:
        @fold(0, summed[names[0]], sums)
        def totals(index: Value, sums: list[Value]) -> list[Value]:
            here = at | {names[0]: index}
            if len(names) == 1:
                return add_products(here, sums)
            met, exists = ({}, True) if names[0] == "n" else _meeting(conv, rank - len(names), here)
            return branch(exists, lambda: add_up(names[1:], here | met, sums), lambda: sums, sums)

        return totals

    if conv.direction != "w":  # The groups of one tap are seldom adjacent in memory.
        for tap in loop(0, conv.taps):
            (weights + tap * lanes).store(read(conv.inputs["w"], dict(zip(summed, unravel(tap, [*summed.values()])))))
    row_sizes = [results[name] for name in row_names]
    first_row, rows = share(math.prod(row_sizes), schedule.shares, part)
    for row in loop(first_row, first_row + rows):
        at = dict(zip(row_names, unravel(row, row_sizes)))
        for first in loop(0, results[last], schedule.run):
            sums = add_up(list(summed), at | {last: first}, [constant(0, dtype, lanes)] * schedule.run)
            for offset, total in enumerate(sums):
                with when(first + offset < results[last]):
                    _store(conv.output, scope.bind(**at, **{last: first + offset}), total)


def _store(output: Output, scope: Scope, total: Value) -> None:
    value = scope.evaluate(output.value, along="g", lanes=total.lanes, sums=[total])
    if step(output.place.offset, "g", total.lanes) == 1:
        scope.pointer(output.place).store(value, aligned=1)
        return
    for lane, element in enumerate(value.elements()):
        scope.bind(g=scope.names["g"] + lane).pointer(output.place).store(element)
