"""How a warpgroup, which is four warps, multiplies a strip of 64 rows from matrices in shared memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ckiree.dialects import amdgpu, nvvm, wgmma
from ckiree.dialects.dtypes import F32, I32, DType
from ckiree.dialects.memory import SHARED, VECTOR_BYTES, Pointer
from ckiree.dialects.values import Int, Value, pack, unravel
from ckiree.dialects.wgmma import Matrix
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.engines import AmdMatrix, Engine, Source, warp_engine
from ckiree.lowering.kernel.epilogue.fragments import Fragment
from ckiree.lowering.kernel.panel import ALIGNMENT, Panel
from ckiree.lowering.kernel.ring import SHARED_BYTES_PER_CLOCK
from ckiree.lowering.kernel.swizzles import Swizzle
from ckiree.lowering.targets import Target

WARPS = 4
SIDE = wgmma.ROWS // WARPS  # Of a warp's own instruction, which is as deep too.
STEP = wgmma.DEPTH_BYTES // 2  # The depth of one instruction.
_EXPOSED = 0.3  # Of the shorter of reading operands and multiplying them, as on an H100.

Sums = Any  # A thread's share of a strip.


class Part(NamedTuple):
    """Some of a thread's sums, as a strip of their own."""

    sums: Fragment
    row: Callable[[Int], Int]  # Of the product, for each of the warp's own rows in that strip.
    column: Int  # The first.


@dataclass(frozen=True)
class Strips:
    """With one wgmma, which runs by itself until `wait`."""

    target: Target
    column_unit = 8  # Of an instruction.
    operand_registers = 0

    @staticmethod
    def of(dtype: DType, target: Target) -> "Strips":
        return Strips(target) if target.has_wgmma else WarpStrips(target, warp_engine(dtype, target, SIDE))

    def in_runs(self, columns: int) -> "Strips":
        """For transposed factors whose columns come in runs of so many, which the warps may share among them."""
        return self

    @property
    def threads(self) -> int:
        return WARPS * self.target.lanes

    @property
    def kept_unit(self) -> int:
        """A list of registers can be cut, or joined to another, at a multiple of so many columns."""
        return 8 if self.target.is_cuda else SIDE

    @property
    def alignment(self) -> int:
        """In bytes, of what holds matrices."""
        return max(ALIGNMENT, *(self.swizzle(128, transposed=each).period_bytes for each in (False, True)))

    def swizzle(self, row_bytes: int, *, transposed: bool) -> Swizzle:
        """That of a matrix which is read in this way."""
        return Swizzle.spreading(row_bytes)

    def row_at(self, depth: Int) -> Int:
        """Of a transposed matrix. If both factors are such, any order of the rows gives their product."""
        return depth

    def opaque(self, value: Value) -> Value:
        """The same words. LLVM moves no arithmetic past this, either out of a loop or into a branch."""
        words = value.bitcast(I32)
        return pack(list(map(nvvm.opaque, words.elements()))) if self.target.is_cuda else amdgpu.pinned(words)

    def register_count(self, columns: int) -> int:
        return columns * wgmma.ROWS // self.threads

    def instructions(self, columns: int) -> int:
        return 1

    def clocks(self, columns: int, *, transposed: tuple[bool, bool], height: int = 1) -> float:
        """Of one `multiply`, with a and b as in `Matrix`, in a stack of so many."""
        return wgmma.clocks(columns)

    def zeros(self, columns: int) -> Sums:
        return wgmma.zeros(F32, columns)

    def unset(self, columns: int) -> Sums:
        """For a first `multiply` that does not add."""
        return wgmma.unset(F32, columns)

    def publish(self) -> None:
        """Follows ordinary stores to matrices, before the barrier."""
        nvvm.fence_async_proxy()

    def anew(self, matrix: Matrix) -> Matrix:
        """The same, for a caller whose many descriptors would not fit in the registers."""
        return matrix.opaque()

    def batch(self) -> AbstractContextManager[None]:
        return wgmma.batch()

    def multiply(self, block: Block, sums: Sums, a: Matrix, b: Matrix, *, add: bool = True) -> Sums:
        return wgmma.multiply(sums, a, b, add=add)

    def multiply_stack(self, block: Block, sums: list[Sums], a: Matrix, b: Matrix, *, add: bool = True) -> list[Sums]:
        """Several strips of a, one below the other."""
        return [self.multiply(block, each, _below(a, number), b, add=add) for number, each in enumerate(sums)]

    def wait(self) -> None:
        wgmma.wait(0)

    def registers(self, sums: Sums) -> list[Value]:
        """After `wait`."""
        return wgmma.registers(sums)

    def fragment(self, block: Block, registers: Sequence[Value]) -> Fragment:
        return Fragment.of_wgmma(block.thread, registers)

    def parts(self, block: Block, registers: Sequence[Value]) -> Iterator[Part]:
        """Of one run of columns."""
        yield Part(self.fragment(block, registers), lambda row: row, 0)


def _below(matrix: Matrix, strips: int) -> Matrix:
    return matrix.moved(strips * wgmma.ROWS * matrix.row_bytes)


@dataclass(frozen=True)
class WarpStrips(Strips):
    """Each warp takes 16 rows, with an engine's instruction for every 16 columns.

    Shared memory is slower than the instructions, unless what is read from it serves several. So if some warps lie
    `abreast`, each takes so many times the rows, and 16 columns of every run.
    """

    engine: Engine
    abreast: int = 1
    column_unit = SIDE
    operand_registers = 16

    def in_runs(self, columns: int) -> Strips:
        return replace(self, abreast=columns // SIDE)

    def swizzle(self, row_bytes: int, *, transposed: bool) -> Swizzle:
        """On CDNA a lane reads 8 bytes of a row, or 16 lanes read 32. CDNA4 has twice the banks."""
        if self.engine.name != "mfma":
            return Swizzle.spreading(row_bytes)
        times = 2 if self.target.matrix_generation == "cdna4" else 1
        return Swizzle.spreading(row_bytes, 32 if transposed else 8 * times, 128 * times)

    def row_at(self, depth: Int) -> Int:
        """Where lanes read four depths one by one, those that they read together lie in neighbouring rows."""
        if self.engine.name != "mfma" or self.target.matrix_generation == "cdna4":
            return depth
        return depth // SIDE * SIDE + depth % 4 * 4 + depth % SIDE // 4

    def instructions(self, columns: int) -> int:
        return columns // SIDE

    def clocks(self, columns: int, *, transposed: tuple[bool, bool], height: int = 1) -> float:
        """Most of AMD's read a transposed matrix element by element, and RDNA3 reads every element twice."""
        family = self.engine.family if isinstance(self.engine, AmdMatrix) else None
        a, b = (
            family.copies * (family.elements // 2 if each and not family.reads_transposed else 1) if family else 1
            for each in transposed
        )
        read_bytes = (
            WARPS * (a * SIDE * self.abreast + b * columns / height / self.abreast) * SIDE * self.engine.dtype.bytes
        )
        times = 2 * wgmma.ROWS * columns * SIDE / self.engine.flops_per_clock, read_bytes / SHARED_BYTES_PER_CLOCK
        return max(times) + _EXPOSED * min(times)

    def zeros(self, columns: int) -> Sums:
        return [self.engine.zeros()] * (columns // SIDE)

    unset = zeros

    def publish(self) -> None:
        pass

    def anew(self, matrix: Matrix) -> Matrix:
        """On AMD, LLVM would move all reads of the weights out of the loop, and spill them."""
        return matrix if self.target.is_cuda else replace(matrix, start=self.opaque(matrix.start))

    def batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def multiply(self, block: Block, sums: Sums, a: Matrix, b: Matrix, *, add: bool = True) -> Sums:
        first_row, first_column = self._corner(block)
        lefts = [self._load(block, a, first_row + row, first=True) for row in range(0, self.abreast * SIDE, SIDE)]
        by_row = [sums[row :: self.abreast] for row in range(self.abreast)]
        by_row = self._products(block, by_row, lefts, b.moved(first_column * b.dtype.bytes))
        return [each for column in zip(*by_row) for each in column]

    def multiply_stack(self, block: Block, sums: list[Sums], a: Matrix, b: Matrix, *, add: bool = True) -> list[Sums]:
        lefts = [self._load(block, _below(a, n), block.warp % WARPS * SIDE, first=True) for n in range(len(sums))]
        return self._products(block, sums, lefts, b)

    def _corner(self, block: Block) -> list[Int]:
        """The warp's first row and column."""
        row, column = unravel(block.warp % WARPS, (0, self.abreast))
        return [row * (self.abreast * SIDE) if self.abreast < WARPS else 0, column * SIDE]

    def _products(self, block: Block, sums: list[Sums], lefts: list[Any], b: Matrix) -> list[Sums]:
        rights = (self._load(block, b, number * self.abreast * SIDE, first=False) for number in range(len(sums[0])))
        columns = [
            [self.engine.apply(left, right, total) for left, total in zip(lefts, totals)]
            for right, totals in zip(rights, zip(*sums))
        ]
        return list(map(list, zip(*columns)))

    def _load(self, block: Block, matrix: Matrix, index: Int, *, first: bool) -> Any:
        """One instruction's operand, from a row of a or a column of b."""
        along, row_bytes = index * matrix.dtype.bytes, matrix.row_bytes
        distance = (
            along // row_bytes * matrix.next_run_bytes + along % row_bytes if matrix.transposed else index * row_bytes
        )
        square = _Square(
            dtype=matrix.dtype,
            count=SIDE,
            depth=SIDE,
            k_major=not matrix.transposed,
            whole=matrix.moved(distance),
            strips=self,
        )
        return self.engine.load(block.lane, Source(square, block.shared, ()), 0, 0, first=first)

    def wait(self) -> None:
        pass

    def registers(self, sums: Sums) -> list[Value]:
        return [register for each in sums for register in each.elements()]

    def fragment(self, block: Block, registers: Sequence[Value]) -> Fragment:
        if not isinstance(self.engine, AmdMatrix):
            return super().fragment(block, registers)
        rows, columns, run = self.engine.layout(block.lane)
        return Fragment(
            rows=rows.repeated(block.warp % WARPS, WARPS, wgmma.ROWS),
            columns=columns.repeated(0, 1, len(registers) // self.register_count(SIDE) * SIDE),
            run=run,
            sums=[registers],
        )

    def parts(self, block: Block, registers: Sequence[Value]) -> Iterator[Part]:
        (first_row, column), count = self._corner(block), self.register_count(SIDE)
        for number in range(self.abreast):
            sums = self.fragment(block, registers[number * count :][:count])
            yield Part(sums, partial(lambda first, row: first + row % SIDE, first_row + number * SIDE), column)


@dataclass(frozen=True, kw_only=True)
class _Square(Panel):
    """The corner of a matrix, as engines read it."""

    whole: Matrix
    strips: Strips

    def place(self, base: Pointer, index: Int, k: Int) -> Pointer:
        """Whole periods of the swizzle are added last, so that they become an immediate offset."""
        matrix, (row, along) = self.whole, (index, k) if self.k_major else (self.strips.row_at(k), index)
        swizzle = self.strips.swizzle(matrix.row_bytes, transposed=matrix.transposed)
        periods = matrix.ahead_bytes - matrix.ahead_bytes % swizzle.period_bytes
        inside = row * matrix.row_bytes + along * self.dtype.bytes + (matrix.ahead_bytes - periods)
        address = swizzle(matrix.start * VECTOR_BYTES + inside)
        return (Pointer.at(address, SHARED) + periods).cast(self.dtype)
