"""Pieces are scaled up, so that they hold subnormal factors too. A sum that overflows only by that is taken again."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from ckiree.dialects import nvvm
from ckiree.dialects.control import branch, fold, repeat
from ckiree.dialects.dtypes import F32, F64
from ckiree.dialects.values import Int, Value, constant, fma, look_up, minimum, pick, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue.fragments import Fragment
from ckiree.lowering.kernel.epilogue.shuffle import PART_RUN
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.kernel.tile_walk import Work

_HARMLESS = 2.0**37  # A step's scaled products of smaller factors add up to a finite number.


def largest_finite(so_far: Value, factors: Value) -> Value:
    without_infinities = fma(factors, constant(0, F32), factors)  # They become NaN, which the maximum skips.
    for each in Value(math_ops.absf(without_infinities.ir), F32, factors.lanes).elements():
        so_far = Value(arith.maxnumf(so_far.ir, each.ir), F32)
    return so_far


def without_false_overflows(
    block: Block, threads: int, work: Work, sides: tuple[Side, Side], depth: int, sums: Fragment, largest: Value
) -> Fragment:
    """All threads call this, each with the `largest` finite factor that it has copied."""
    marks = block.shared.cast(F32)
    block.sync()
    (marks + block.thread).store(largest)
    block.sync()
    held, width = [each for row in sums.sums for each in row], len(sums.columns.offsets)

    def retake(number: Value, held: list[Value]) -> list[Value]:
        row = sums.rows.first + look_up(number // width, sums.rows.offsets)
        column = sums.columns.first + look_up(number % width, sums.columns.offsets)
        old = pick(number, held)
        new = branch(_is_finite(old), lambda: old, lambda: _exact_sum(work, sides, depth, row, column), old)
        return [select(number.eq(place), new, each) for place, each in enumerate(held)]

    def look_for_cause() -> list[Value]:
        most = fold(0, threads, largest)(lambda thread, so_far: largest_finite(so_far, (marks + thread).load()))
        return fold(0, select(most < _HARMLESS, 0, len(held)), held)(retake)

    mended = branch(_is_finite(functools.reduce(operator.add, held)), lambda: held, look_for_cause, held)
    nvvm.sync_warp()
    return replace(sums, sums=[mended[first : first + width] for first in range(0, len(held), width)])


def _is_finite(value: Value) -> Value:
    return Value(math_ops.absf(value.ir), F32) < math.inf


def _exact_sum(work: Work, sides: tuple[Side, Side], depth: int, row: Int, column: Int) -> Value:
    """It stops as soon as it is NaN."""
    lines = [side.at(work, index, PART_RUN) for side, index in zip(sides, (row, column))]
    end = minimum(work.k, work.k_start + work.steps * depth)

    @repeat(lambda state: state[0].eq(state[0]) & (state[1] < end), (constant(0, F64), work.k_start))
    def summed(state: Any) -> Any:
        factors = []
        for side, (line, exists) in zip(sides, lines):
            scope = line.bind(k=state[1])
            valid = exists & scope.holds(side.operand.guard)
            factors.append(select(valid, scope.convert(scope.evaluate(side.operand.value, where=valid), F64), 0))
        return state[0] + factors[0] * factors[1], state[1] + 1

    return work.scope.convert(summed[0], F32)
