"""A group's matrix as TMA sees it. Boxes are cut off at the group's own edges, so neighbours never leak in."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckiree.dialects import tma
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Int, maximum, minimum
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Load, Poly
from ckiree.lowering.spec.specs import Gemm, Operand
from ckiree.lowering.spec.strides import step

_ROW_BYTES = 128
_GROUP_NAMES = {"g", "start", "count"}


@dataclass(frozen=True, kw_only=True)
class Boxes:
    """`height` rows of 128 bytes at a time, from a matrix of `rows` rows of `length` elements."""

    origin: Load
    stride: Poly
    length: Poly
    rows: Poly
    height: int
    groups: Poly
    limit: Poly | None  # Of all ragged groups together.

    @staticmethod
    def of(gemm: Gemm, load: Load, inner: str, outer: str, extents: dict[str, Poly], height: int) -> Boxes | None:
        """None unless `load` is a plain matrix, contiguous along `inner`, with rows aligned to 16 bytes."""
        if not (linear := load.offset.linear_in((inner, outer))):
            return None
        origin, stride, is_matrix = linear[0], linear[1][outer], linear[1][inner].static == 1
        aligned = all(each.multiple() * load.dtype.bytes % VECTOR_BYTES == 0 for each in (origin, stride))
        positive = all(scale > 0 for each in (origin, stride) for _, scale in each.terms) and stride.terms
        if not (is_matrix and aligned and positive) or any(size.static == 0 for size in extents.values()):
            return None
        return Boxes(
            origin=replace(load, offset=origin),
            stride=stride,
            length=extents[inner],
            rows=extents[outer],
            height=height,
            groups=gemm.groups,
            limit=gemm.ragged.limit if gemm.ragged else None,
        )

    @property
    def width(self) -> int:
        return _ROW_BYTES // self.origin.dtype.bytes

    @property
    def _first(self) -> Poly:
        return self.origin.offset.rewrite(dict.fromkeys(_GROUP_NAMES, 0))

    @property
    def is_ragged(self) -> bool:
        return self.rows.name == "count" and self.origin.offset == self._first + self.stride * Poly.of("start")

    @property
    def serves_all_groups(self) -> bool:
        """Whether one descriptor does. Otherwise each group needs its own."""
        group_stride = self.origin.offset.stride("g")
        regular = self.origin.offset == self._first + group_stride * Poly.of("g")
        fixed = [self.stride, self.length, *([] if self.is_ragged else [self.rows, group_stride])]
        return (self.is_ragged or regular) and not any(each.names & _GROUP_NAMES for each in fixed)

    def tensor_map(self, scope: Scope) -> tma.TensorMap:
        stride, length = scope.evaluate(self.stride), maximum(scope.size(self.length), 1)
        box = [self.width, self.height, 1]
        if not self.serves_all_groups:
            sizes = [length, scope.size(self.rows), 1]
            return tma.TensorMap(base=scope.pointer(self.origin), sizes=sizes, strides=[stride, stride], box=box)
        base = scope.pointer(replace(self.origin, offset=self._first))
        if self.is_ragged and self.limit:
            # Two axes with one stride: the second moves the box, so that the first can end where the group does.
            sizes = [length, self.height, scope.size(self.limit) + 1]
            return tma.TensorMap(base=base + stride * -self.height, sizes=sizes, strides=[stride, stride], box=box)
        group_stride = self.origin.offset.stride("g")
        groups = maximum(scope.size(self.groups), 1) if group_stride.terms else 1
        sizes = [length, maximum(scope.size(self.rows), 1), groups]
        strides = [stride, scope.evaluate(group_stride) if group_stride.terms else stride]
        return tma.TensorMap(base=base, sizes=sizes, strides=strides, box=box)

    def coordinates(self, scope: Scope, along: Int, row: Int) -> list[Int]:
        """Of the box that starts at a row of the group, which must exist."""
        if not self.serves_all_groups:
            return [along, row, 0]
        if self.is_ragged:
            height = minimum(scope.names["count"] - row, self.height)
            # A box wholly outside the tensor may read its base, which lies before the array. No result needs one.
            last = (scope.size(self.length) - 1) // self.width * self.width
            return [minimum(along, last), self.height - height, scope.names["start"] + row + height]
        return [along, row, scope.names["g"] if self.origin.offset.stride("g").terms else 0]


@dataclass(frozen=True, kw_only=True)
class TableBoxes:
    """Boxes of an operand that is no one matrix, but whose every box lies in one: weights that are read tap by tap."""

    load: Load
    rows: int
    length: int
    height: int
    serves_all_groups = True

    @staticmethod
    def of(gemm: Gemm, operand: Operand, height: int) -> TableBoxes | None:
        """For b, contiguous along n. No step may be partial, as nothing cuts a box off at the end of k."""
        if not (load := operand.plain) or not operand.table or gemm.k.multiple() % height:
            return None
        rows, length = operand.table
        aligned = load.offset.rewrite({"n": 0}).multiple() * load.dtype.bytes % VECTOR_BYTES == 0
        regular = step(load.offset, "k", height) == length and load.offset.stride("n").static == 1
        return (
            TableBoxes(load=load, rows=rows, length=length, height=height)
            if aligned and regular and not load.wide
            else None
        )

    def tensor_map(self, scope: Scope) -> tma.TensorMap:
        base, box = scope.buffer(self.load.buffer, self.load.dtype), [_ROW_BYTES // self.load.dtype.bytes, self.height]
        return tma.TensorMap(base=base, sizes=[self.length, self.rows], strides=[self.length], box=box)

    def coordinates(self, scope: Scope, along: Int, row: Int) -> list[Int]:
        offset = scope.bind(n=0, k=row).size(self.load.offset)
        return [offset % self.length + along, offset // self.length]
