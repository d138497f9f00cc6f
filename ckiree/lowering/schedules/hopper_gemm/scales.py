"""Block scales of fp8 operands. A step's sums are added up outside the instruction anyway, and are scaled there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ckiree.dialects import wgmma
from ckiree.dialects.control import State, fold
from ckiree.dialects.dtypes import F32
from ckiree.dialects.values import Int, Value, fma, minimum, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.tile_walk import Work
from ckiree.lowering.spec.expressions import Apply, Const, Expr
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.spec.strides import step

_STEPS = 4
_DEPTH = 128
_BLOCK = 8  # Of a thread's columns, a pair lies in each.

Factors = tuple[list[list[Value]], list[Value]]  # For each strip's two rows, and for the places in b.


@dataclass(frozen=True)
class Scales:
    """What multiplies a(m, k) and b(k, n), where n counts within a part. Neither changes within a step."""

    a: Expr
    b: Expr

    @staticmethod
    def split_off(gemm: Gemm) -> tuple[Gemm, Scales | None]:
        """The GEMM of the fp8 numbers alone, if it has such scales."""
        a, b = (_factors(each) for each in (gemm.a, gemm.b))
        if not a or not b or isinstance(a[1], Const) and isinstance(b[1], Const) or gemm.epilogue.terms:
            return gemm, None
        return replace(gemm, a=a[0], b=b[0]), Scales(a[1], b[1].rewrite({"n": gemm.column}))

    def run(self, width: int) -> int:
        """How many adjacent columns of a part of this width share a scale. 1 stands for less than a block."""
        lengths = (each for each in (128, 64, 32, 16, _BLOCK) if width % each == 0)
        return next((each for each in lengths if step(self.b, "n", each) == 0), 1)

    def count(self, columns: int, parts: int) -> int:
        """Those of b that a thread needs in a step."""
        return len(self._places(0, columns, parts))

    def _places(self, thread: Int, columns: int, parts: int) -> list[tuple[int, Int]]:
        width = columns // parts
        own = [wgmma.column(thread, register) for register in range(width // 2) if register % 4 < 2]
        return [
            (part, n)
            for part in range(parts)
            for n in (own if self.run(width) == 1 else range(0, width, self.run(width)))
        ]

    def reader(self, block: Block, work: Work, first_rows: Sequence[Value], columns: int, parts: int) -> _Reader:
        """Rows and columns past the end take the first one's scales."""

        def at(name: str, index: Int, end: Int, expr: Expr, **names: int) -> Scope:
            return work.scope.bind(**{name: select(index < end, index, 0)}, **names).hoist(expr)

        rows = [
            [at("m", work.row + first + wgmma.row(block.thread, register), work.row_end, self.a) for register in (0, 2)]
            for first in first_rows
        ]
        places = [
            at("n", work.column + n, work.n, self.b, part=part)
            for part, n in self._places(block.thread, columns, parts)
        ]
        return _Reader(self, block, work, rows, places, columns // 2)


@dataclass(frozen=True)
class _Reader:
    """Lanes that need the same scale each read that of another of `_STEPS` steps, and pass them round."""

    scales: Scales
    block: Block
    work: Work
    rows: list[list[Scope]]
    places: list[Scope]
    registers: int

    def over_steps(self, start: State, added: Callable[..., State]) -> State:
        """A loop of `state = added(step, state, add)`, where `add(total, sums, strip, register)` scales the sums."""

        @fold(0, self.work.steps, (start, self._read(0)), _STEPS)
        def result(first: Value, state: tuple[State, Factors]) -> tuple[State, Factors]:
            following = self._read(first + _STEPS)

            @fold(0, minimum(self.work.steps - first, _STEPS), state[0])
            def after(number: Value, so_far: State) -> State:
                return added(first + number, so_far, functools.partial(self._add, self._of_step(state[1], number)))

            return after, following

        return result[0]

    def _read(self, first_step: Int) -> Factors:
        """A step past the end repeats the last."""
        work, lane = self.work, self.block.lane

        def at(scope: Scope, scale: Expr, step: Value) -> Value:
            k = work.k_start + minimum(first_step + step % _STEPS, work.steps - 1) * _DEPTH
            return scope.bind(k=k).evaluate(scale, where=work.steps > 0)

        of_a = [[at(each, self.scales.a, lane) for each in row] for row in self.rows]
        return of_a, [at(each, self.scales.b, lane // _STEPS) for each in self.places]

    def _of_step(self, held: Factors, number: Value) -> Factors:
        """For a step out of those that were read."""
        lane, from_lane = self.block.lane, self.block.from_lane
        of_a = [[from_lane(each, lane - lane % _STEPS + number) for each in row] for row in held[0]]
        return of_a, [from_lane(each, number * _STEPS + lane % _STEPS) for each in held[1]]

    def _add(self, factors: Factors, total: Value, sums: Value, strip: int, register: int) -> Value:
        by_pair = 2 * len(self.places) == self.registers
        place = register // 4 * 2 + register % 2 if by_pair else register * len(self.places) // self.registers
        return fma(sums, factors[0][strip][register // 2 % 2] * factors[1][place], total)


def _factors(operand: Operand) -> tuple[Operand, Expr] | None:
    """The fp8 numbers, and the product of all else."""

    def flat(value: Expr) -> list[Expr]:
        is_product = isinstance(value, Apply) and (value.op, value.dtype) == ("arith.mulf", F32)
        return [each for part in value.arguments for each in flat(part)] if is_product else [value]  # type: ignore[union-attr]

    numbers, others = [], []
    for each in flat(operand.value):
        narrow = each.arguments[0] if isinstance(each, Apply) and each.op == "convert" else each
        if narrow.dtype.is_fp8 and step(narrow, "k", _DEPTH) != 0:
            numbers.append(Operand.of(narrow))
        else:
            others.append(each)
    if (
        len(numbers) != 1
        or operand.guard
        and (others or numbers[0].guard)
        or any(step(each, "k", _DEPTH) != 0 for each in others)
    ):
        return None
    scale = functools.reduce(lambda *pair: Apply("arith.mulf", F32, pair), others) if others else Const(1, F32)
    return replace(numbers[0], guard=numbers[0].guard or operand.guard), scale
