"""The multiply-adds of a register tile, which GEMM and convolution share."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ckiree.dialects import simd
from ckiree.dialects.dtypes import BF16, F32, I8, I16, I32, DType
from ckiree.dialects.values import Int, Value, ceil_div, constant, fma
from ckiree.lowering.spec.expressions import Apply, Const, Expr
from ckiree.lowering.targets import Target

Term = tuple[Any, Any, Any]  # Names a sum, and the left and right factor to add to it.
Sums = dict[Any, Value]

BROADCAST = 1.5  # What loading a word into all lanes costs, in plain loads.
_PORTS = 2  # The vector multiply-adds, and the loads, that a core starts in a cycle.
_BF16_LATENCY = 6
_MULTIPLY_ADDS = {BF16: simd.dot_bf16, I16: simd.dot_i16}


@dataclass(frozen=True, kw_only=True)
class Core:
    latency: float  # Of a multiply-add, with the slack that keeps the ports busy.
    streamed: float  # The cycles for a vector to come from the second cache.
    unhidden: float  # The share of the loads' time that does not hide behind the arithmetic.
    loop: float  # The cycles to start one.


# With 32 vector registers and with 16, as measured with AVX-512 and with AVX2.
_WIDE = Core(latency=4, streamed=2.5, unhidden=0.2, loop=3)
_NARROW = Core(latency=4.5, streamed=1.5, unhidden=0.08, loop=1)


@dataclass(frozen=True, kw_only=True)
class Multiplier:
    """Factors are words as wide as a sum: one number of the sums' type, or if `paired`, two of the summed axis."""

    sum_type: DType
    paired: bool
    target: Target

    @staticmethod
    def of(factors: Iterable[Expr], sum_type: DType, target: Target) -> "Multiplier":
        if sum_type == I32:
            paired = target.machine == "x86_64" and all(map(_is_small_integer, factors))
        else:
            paired = target.has_bf16_dot and sum_type == F32 and all(each.dtype == BF16 for each in factors)
        return Multiplier(sum_type=sum_type, paired=paired, target=target)

    @property
    def word(self) -> DType:
        return I32 if self.paired else self.sum_type

    @property
    def element(self) -> DType:
        """Of a word."""
        return self.sum_type if not self.paired else BF16 if self.sum_type.is_float else I16

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.sum_type.bytes

    @property
    def per_word(self) -> int:
        return 1 + self.paired

    def words(self, elements: Int) -> Int:
        return ceil_div(elements, self.per_word)

    def zeros(self) -> Value:
        return constant(0, self.sum_type, self.lanes)

    def add_products(
        self, sums: Sums, terms: Iterable[Term], left: Callable[[Any], Value], right: Callable[[Any], Value]
    ) -> Sums:
        """Each factor is loaded once, where it is first needed, so the order of the terms sets the registers."""
        sums, multiply_add = dict(sums), _MULTIPLY_ADDS[self.element] if self.paired else fma
        left_vector, right_vector = functools.cache(lambda key: left(key).broadcast(self.lanes)), functools.cache(right)
        for left_key, group in itertools.groupby(terms, key=lambda term: term[1]):
            for place, _, right_key in group:
                sums[place] = multiply_add(left_vector(left_key), right_vector(right_key), sums[place])
            if self.element == BF16:  # LLVM cannot see into that instruction, and would load all words first.
                simd.settle([sums[place]])
        return sums

    @property
    def core(self) -> Core:
        return _WIDE if self.target.vector_registers > 16 else _NARROW

    @property
    def free_registers(self) -> int:
        """Beside one for a broadcast word. Without a fused multiply-add, a product needs another."""
        is_tight = self.sum_type.is_float and self.target.vector_bytes == 32
        return self.target.vector_registers - (1 if is_tight else 2)

    def step_cycles(self, *, products: int, sums: int, loads: float, streamed: float) -> float:
        """Roughly what one `add_products` in a loop takes, if `streamed` of its loads miss the first cache."""
        latency = _BF16_LATENCY if self.element == BF16 else self.core.latency
        loading, streaming = loads / _PORTS, streamed * self.core.streamed
        least = max(products / _PORTS, latency * products / sums, loading, streaming)
        return least + self.core.unhidden * (loading + streaming / 4 + 2.5)

    def tile_cycles(self, rows: int, vectors: int) -> float:
        """Of one step of a matrix product's register tile."""
        sums = rows * vectors
        return self.step_cycles(products=sums, sums=sums, loads=BROADCAST * rows + vectors, streamed=vectors)

    def register_tile(self, m: int, n: int, parts: int = 1) -> tuple[int, int]:
        """The rows and vectors for an m x n product. Rows that are read in place each take an address register."""

        def cycles(tile: tuple[int, int]) -> float:
            return self.tile_cycles(*tile) * ceil_div(m, tile[0]) * ceil_div(n, tile[1] // parts * self.lanes)

        tiles = [(rows, vectors) for vectors in range(parts, 6, parts) for rows in (4, 5, 6, 7, 8, *[2] * (parts > 2))]
        return min((each for each in tiles if (each[0] + 1) * each[1] <= self.free_registers), key=cycles)


def _is_small_integer(value: Expr, terms: int = 2) -> bool:
    """Whether it is a byte, or the sum or difference of two, as of a quantised number and its zero point."""
    match value:
        case Apply(op="convert" | "arith.extui" | "arith.extsi", arguments=(narrow,)) if narrow.dtype == I8:
            return True
        case Apply(op="arith.addi" | "arith.subi") if terms > 1 and value.dtype != I8:
            return all(_is_small_integer(each, 1) for each in value.arguments)
        case Const():
            return abs(value.number) < 1 << I8.bits
    return value.dtype == I8
