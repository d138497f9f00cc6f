"""The instructions that multiply two panels. An engine says how its threads read them, and which sums each holds."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ckiree.dialects import amdgpu, nvvm, wgmma
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import BF16, F16, F32, DType, common_type, sum_type
from ckiree.dialects.memory import VECTOR_BYTES, Pointer
from ckiree.dialects.pieces import PRODUCTS
from ckiree.dialects.values import Int, Value, constant, fma, pack
from ckiree.dialects.warp_matrix import MMA_SYNC_TYPES, amd_matrix, mma_sync
from ckiree.lowering.kernel.amd_instructions import FAMILIES, Family
from ckiree.lowering.kernel.epilogue.fragments import Fragment, Lines
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.targets import Target


class Source(NamedTuple):
    """A panel in place, and the first row or column of each instruction that this team runs on it."""

    panel: Panel
    base: Pointer
    starts: Sequence[Int]

    def piece(self, number: int) -> "Source":
        return self._replace(base=self.panel.piece(self.base, number))


@dataclass(frozen=True, kw_only=True)
class Engine:
    """A team of `threads` threads adds a product of `rows` x `depth` and `depth` x `columns` to its sums."""

    name: str
    dtype: DType
    threads: int
    rows: int
    columns: int
    depth: int
    flops_per_clock: float
    pieces: int = 1  # Of bf16, that stand for each f32 factor.

    @property
    def operand_types(self) -> tuple[DType, DType]:
        return self.dtype, self.dtype

    @property
    def type_name(self) -> str:
        name = " x ".join(map(str, dict.fromkeys(self.operand_types)))
        return name if self.pieces == 1 else f"{name}, {len(PRODUCTS[self.pieces])} products"

    @property
    def transposes(self) -> bool:
        """Whether it can read panels that are not K-major."""
        return self.dtype.bits == 16

    def zeros(self) -> Value:
        return constant(0, sum_type(self.dtype), self.rows * self.columns // self.threads)

    def multiply(self, lane: Value, a: Source, b: Source, sums: list[list[Value]]) -> list[list[Value]]:
        for (of_a, of_b), k in itertools.product(PRODUCTS[self.pieces], range(0, a.panel.depth, self.depth)):
            sums = self.accumulate(self.factors(lane, a.piece(of_a), b.piece(of_b), k), sums)
        return sums

    def factors(self, lane: Value, a: Source, b: Source, k: int) -> list[list[Any]]:
        """Each instruction's left one, and each one's right one, at a depth."""
        return [[self.load(lane, each, start, k, first=each is a) for start in each.starts] for each in (a, b)]

    def accumulate(self, factors: list[list[Any]], sums: list[list[Value]]) -> list[list[Value]]:
        left, right = factors
        return [[self.apply(x, y, total) for y, total in zip(right, row)] for x, row in zip(left, sums)]

    def finish(self) -> None:
        """Waits until `multiply` has read its panels."""

    def load(self, lane: Value, source: Source, start: Int, k: int, *, first: bool) -> Any:
        raise NotImplementedError

    def apply(self, a: Any, b: Any, sums: Value) -> Value:
        raise NotImplementedError

    def fragment(self, lane: Value, sums: Value, a: Panel, b: Panel) -> Fragment:
        raise NotImplementedError


class Wgmma(Engine):
    def zeros(self) -> Value:
        return wgmma.zeros(sum_type(self.dtype), self.columns)

    def multiply(self, lane: Value, a: Source, b: Source, sums: list[list[Any]]) -> list[list[Value]]:
        with wgmma.batch():
            return super().multiply(lane, a, b, sums)

    def finish(self) -> None:
        wgmma.wait(0)

    def load(self, lane: Value, source: Source, start: Int, k: int, *, first: bool) -> wgmma.Matrix:
        return source.panel.matrix(source.base, start).moved(source.panel.unswizzled(0, k))

    def apply(self, a: wgmma.Matrix, b: wgmma.Matrix, sums: Value | None) -> Value:
        """Without `sums`, it starts new ones."""
        registers = wgmma.unset(sum_type(self.dtype), self.columns) if sums is None else sums
        return wgmma.multiply(registers, a, b, add=sums is not None)

    def fragment(self, lane: Value, sums: Value, a: Panel, b: Panel) -> Fragment:
        return Fragment.of_wgmma(lane, wgmma.registers(sums))


class MmaSync(Engine):
    """Two m16n8 instructions side by side, so that one ldmatrix serves each operand."""

    def load(self, lane: Value, source: Source, start: Int, k: int, *, first: bool) -> list[Value]:
        index, half = (lane // 8 % 2, lane // 16) if first else (lane // 16, lane // 8 % 2)
        index, depth = start + index * 8, half * (self.depth // 2) + k
        at = (index + lane % 8, depth) if source.panel.k_major else (index, depth + lane % 8)
        return nvvm.load_matrices(source.panel.place(source.base, *at), 4, transposed=not source.panel.k_major)

    def apply(self, a: list[Value], b: list[Value], sums: Value) -> Value:
        return pack([mma_sync(self.dtype, a, b[2 * i : 2 * i + 2], sums[4 * i : 4 * i + 4]) for i in range(2)])

    def fragment(self, lane: Value, sums: Value, a: Panel, b: Panel) -> Fragment:
        return Fragment.of_wgmma(lane, sums.elements(), warps=1)


@dataclass(frozen=True, kw_only=True)
class AmdMatrix(Engine):
    """MFMA or WMMA with the operands swapped, so that a lane's sums lie in adjacent columns."""

    family: Family
    b_dtype: DType  # The two fp8 types can be mixed.

    @property
    def operand_types(self) -> tuple[DType, DType]:
        return self.dtype, self.b_dtype

    @property
    def type_name(self) -> str:
        return "tf32" if self.family.is_tf32 else super().type_name

    @property
    def transposes(self) -> bool:
        return True

    def load(self, lane: Value, source: Source, start: Int, k: int, *, first: bool) -> Value:
        panel, elements = source.panel, self.family.elements
        index, depth = start + lane % self.rows, lane // self.rows * elements % self.depth + k
        if not panel.k_major and self.family.reads_transposed:
            index, depth = start + (lane % self.rows & 16) + lane % 4 * 4, depth + lane % 16 // 4
            return pack(
                [amdgpu.load_transposed(panel.place(source.base, index, depth + i)) for i in range(0, elements, 4)]
            )
        width = min(elements, panel.widest) if panel.k_major else 1
        return pack([panel.place(source.base, index, depth + i).load(width) for i in range(0, elements, width)])

    def apply(self, a: Value, b: Value, sums: Value) -> Value:
        if not self.family.as_f32:
            return amd_matrix(self.name, self.rows, self.depth, b, a, sums, tf32=self.family.is_tf32)
        for left, right in zip(*(convert(each, F32, cuda=False).elements() for each in (a, b))):
            sums = amd_matrix(self.name, self.rows, self.depth // self.family.elements, right, left, sums)
        return sums

    def fragment(self, lane: Value, sums: Value, a: Panel, b: Panel) -> Fragment:
        rows, columns, run = self.layout(lane)
        return Fragment(rows=rows, columns=columns, run=run, sums=[sums.elements()])

    def layout(self, lane: Int) -> tuple[Lines, Lines, int]:
        """A fragment's rows, columns and run."""
        parts, run = self.threads // self.rows, self.family.run
        rows = Lines(first=lane % self.rows, offsets=[0], count=self.rows, masks=_masks(1, self.rows))
        offsets = [i // run * parts * run + i % run for i in range(self.columns // parts)]
        masks = _masks(self.rows, self.threads)
        columns = Lines(first=lane // self.rows * run, offsets=offsets, count=self.columns, masks=masks)
        return rows, columns, min(run, 4)


class Fma(Engine):
    """No matrix unit: the lanes form 8 rows, and each holds a small block of sums."""

    @property
    def transposes(self) -> bool:
        return True

    def _lines(self, lane: Value, panel: Panel, *, first: bool) -> Lines:
        """A lane's rows or columns: adjacent if one vector can read them, else spread across the banks."""
        position, lanes = (lane % 8, 8) if first else (lane // 8, self.threads // 8)
        count, masks = (self.rows, _masks(1, 8)) if first else (self.columns, _masks(8, self.threads))
        if panel.k_major:
            return Lines(first=position, offsets=range(0, count, lanes), count=count, masks=masks)
        return Lines(first=position * (count // lanes), offsets=range(count // lanes), count=count, masks=masks)

    def load(self, lane: Value, source: Source, start: Int, k: int, *, first: bool) -> list[list[Value]]:
        """The lane's elements, by depth."""
        panel, lines = source.panel, self._lines(lane, source.panel, first=first)
        indices = [start + (lines.first + offset) for offset in lines.offsets]
        if panel.k_major:
            rows = [panel.place(source.base, index, k).load(self.depth).elements() for index in indices]
            return [list(at_depth) for at_depth in zip(*rows)]
        width = min(len(indices), self.depth)
        vectors = (
            [panel.place(source.base, index, k + d).load(width) for index in indices[::width]]
            for d in range(self.depth)
        )
        return [pack(at_depth).elements() for at_depth in vectors]

    def apply(self, a: list[list[Value]], b: list[list[Value]], sums: Value) -> Value:
        for left, right in zip(a, b):
            sums = fma(pack([x for x in left for _ in right]), pack(right * len(left)), sums)
        return sums

    def fragment(self, lane: Value, sums: Value, a: Panel, b: Panel) -> Fragment:
        rows, columns, held = self._lines(lane, a, first=True), self._lines(lane, b, first=False), sums.elements()
        width = len(columns.offsets)
        by_row = [held[first : first + width] for first in range(0, len(held), width)]
        return Fragment(rows=rows, columns=columns, run=1, sums=by_row)


def _masks(first: int, end: int) -> list[int]:
    """The powers of two in a range."""
    return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]


def operand_type(gemm: Gemm, target: Target) -> DType:
    """The type in which factors are multiplied. bf16 holds 8-bit types too, for a target whose f16 is slow."""
    a, b = gemm.a.value.dtype, gemm.b.value.dtype
    common, is_slow = (
        common_type(a, b, gemm.sum_type),
        any(each.as_f32 for each in FAMILIES.get(target.matrix_generation, ())),
    )
    return BF16 if common == F16 and is_slow and F16 not in (a, b) else common


def piece_counts(gemm: Gemm, target: Target) -> list[int]:
    """Into how many pieces the factors may be split. Only wgmma is so much faster than FMA that it repays three."""
    if operand_type(gemm, target) != F32 or gemm.options.tile:
        return [1]
    return [1, 2] if gemm.options.precision else [1, 3] if target.has_wgmma else [1]


def engines(gemm: Gemm, target: Target, columns: int, pieces: int = 1) -> Iterator[Engine]:
    """The engines for a GEMM, best first. A warpgroup's would span `columns`."""
    if pieces == 1:
        own = gemm.a.value.dtype, gemm.b.value.dtype
        yield from _engines_of(operand_type(gemm, target), target, columns, own, tf32=gemm.options.tf32)
    for each in _engines_of(BF16, target, columns) if pieces > 1 else ():
        if isinstance(each, Wgmma) or pieces == 2 and not isinstance(each, Fma):
            yield replace(each, pieces=pieces, flops_per_clock=each.flops_per_clock / len(PRODUCTS[pieces]))


def warp_engine(dtype: DType, target: Target, side: int) -> Engine:
    """The one of a 16-bit type whose instruction is a cube."""
    return next(each for each in _engines_of(dtype, target) if (each.rows, each.depth) == (side, side))


def _engines_of(
    dtype: DType, target: Target, columns: int = 0, own: tuple[DType, DType] | None = None, *, tf32: bool = False
) -> Iterator[Engine]:
    """`own` are the operands' types before they become `dtype`."""
    peak = target.matrix_flops_per_clock
    if target.is_cuda and dtype in MMA_SYNC_TYPES and (dtype != F32 or tf32):
        shape: dict[str, Any] = {"dtype": dtype, "depth": wgmma.DEPTH_BYTES // dtype.bytes}
        if target.has_wgmma and columns % 16 == 0 and 0 < columns <= 256:
            yield Wgmma(
                name="wgmma",
                threads=wgmma.THREADS,
                rows=wgmma.ROWS,
                columns=columns,
                flops_per_clock=peak * 2 / dtype.bytes,
                **shape,
            )
        yield MmaSync(
            name="mma.sync",
            threads=32,
            rows=16,
            columns=16,
            flops_per_clock=min(peak, 2048) * 1.6 / dtype.bytes,
            **shape,
        )
        return
    if amd := _amd_engines(target, own or (dtype, dtype), dtype, tf32=tf32):
        yield from amd
    else:
        for rows, width in ((32, target.lanes // 2), (16, 16)):
            depth, speed = VECTOR_BYTES // dtype.bytes, 800 / dtype.bytes
            yield Fma(
                name="fma",
                dtype=dtype,
                threads=target.lanes,
                rows=rows,
                columns=width,
                depth=depth,
                flops_per_clock=speed,
            )


def _amd_engines(target: Target, own: tuple[DType, DType], common: DType, *, tf32: bool) -> list[Engine]:
    """Those for the operands' own fp8 types, if the target has any, and then those for their `common` type."""
    pairs = [own] * (common == F16 and all(each.is_fp8 for each in own)) + [(common, common)]
    return [
        AmdMatrix(
            name=target.matrix_unit,
            dtype=a,
            b_dtype=b,
            family=family,
            threads=target.lanes,
            rows=side,
            columns=side,
            depth=family.depth(side, target.lanes),
            flops_per_clock=target.matrix_flops_per_clock * family.rate,
        )
        for a, b in pairs
        for family in FAMILIES.get(target.matrix_generation, ())
        if {a, b} <= set(family.dtypes) and (tf32 or not family.is_tf32)
        for side in family.sides
    ]
