"""How a tile reads the two operands: along which axis, how wide, and which elements count as zero."""

from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects.dtypes import DType
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Int, select
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.kernel.tile_walk import Work
from ckiree.lowering.spec.expressions import Load, Poly
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.spec.strides import contiguous_axis, sharers, step


@dataclass(frozen=True, kw_only=True)
class Side:
    """An operand, whose `outer` axis is "m" or "n". Vectors of `lanes` elements run `along` that or "k"."""

    operand: Operand
    outer: str
    along: str
    lanes: int
    parts: int = 1  # The tile's columns go to these in turn, in runs.
    is_decoded: bool = False  # From one array of narrower numbers, and from scales that a whole vector shares.

    @property
    def dtype(self) -> DType:
        return self.operand.value.dtype

    @property
    def k_major(self) -> bool:
        return self.along == "k"

    @cached_property
    def line_stride(self) -> Poly | None:
        """From one run along the contiguous axis to the next, if the operand is a matrix in memory."""
        load, across = self.operand.plain, self.outer if self.k_major else "k"
        if not load or self.operand.guard or not (linear := load.offset.linear_in([across])):
            return None
        stride = linear[1][across]
        return None if stride.names & {"k", self.outer} else stride

    @cached_property
    def stored_bytes(self) -> float:
        """Of an element in memory, which for quantised weights is less than that of their type."""
        own = [load for load in self.operand.value.find(Load) if {self.outer, "k"} <= load.names and sharers(load) == 1]
        return min((load.dtype.bits / 8 for load in own), default=self.dtype.bytes)

    @cached_property
    def is_read_once(self) -> bool:
        """Whether each element is another in memory, as in a matrix or in weights that are looked up."""
        is_looked_up = self.outer == "n" and any(load.offset.find(Load) for load in self.operand.find(Load))
        return bool(self.line_stride) or self.stored_bytes < self.dtype.bytes and self.outer == "n" or is_looked_up

    @cached_property
    def is_indirect_in_depth(self) -> bool:
        """Whether the guard, or an address, comes from memory that is indexed by k."""
        roots = [*filter(None, [self.operand.guard]), *(load.offset for load in self.operand.find(Load))]
        return any("k" in load.names for root in roots for load in root.find(Load))

    def at(self, work: Work, index: Int, run: int = 1) -> tuple[Scope, Bool]:
        """The scope of a tile's row or column, and whether that exists. What needs no depth is read here."""
        position, end = (work.row + index, work.row_end) if self.outer == "m" else (work.column + index, work.n)
        scope = work.scope
        if self.parts > 1:
            position = work.column + index // (self.parts * run) * run + index % run
            scope = scope.bind(part=index // run % self.parts)
        exists = position < end
        safe = position if self.line_stride else select(exists, position, 0)
        return scope.bind(**{self.outer: safe}).hoist(self.operand), exists


def sides_of(gemm: Gemm, most_bytes: int = VECTOR_BYTES) -> tuple[Side, Side]:
    a = _side(gemm.a, "m", gemm.m, gemm.k, most_bytes)
    return a, replace(_side(gemm.b_of_part, "n", gemm.n, gemm.k, most_bytes), parts=gemm.parts)


def _side(operand: Operand, outer: str, extent: Poly, depth: Poly, most_bytes: int) -> Side:
    loads = [load for load in operand.value.find(Load) if {outer, "k"} & load.names]
    along, lanes = "k", 1
    if loads:
        own = [load for load in loads if sharers(load) == 1] or loads
        main = max(reversed(own), key=lambda load: len({outer, "k"} & load.names))
        along, lanes = contiguous_axis(main.offset, {"k": depth, outer: extent}, most_bytes // main.dtype.bytes)
    while operand.guard and lanes > 1 and step(operand.guard, along, lanes) != 0:
        lanes //= 2
    return Side(operand=operand, outer=outer, along=along, lanes=lanes)
