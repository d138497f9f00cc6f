"""Reads and writes expressions in whole vectors, of which only some lanes may exist."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckiree.dialects import nibbles, simd
from ckiree.dialects.control import branch, when
from ckiree.dialects.dtypes import BF16, F32, I8, I32, I64
from ckiree.dialects.values import Bool, Int, Value, constant, select, value_of
from ckiree.lowering.kernel.epilogue.mending import lane_bits
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.epilogues import TERM, Store
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Node, Operand, Sum
from ckiree.lowering.spec.strides import step
from ckiree.lowering.targets import Target

_UNALIGNED = 1 << 40  # As the lanes of `step`, this lets only what is linear everywhere count as even.
_LONG_EPILOGUE, _TOGETHER = 12, 4  # From so many operations on, so many vectors take turns.


def is_contiguous(load: Load | None, along: str, alignment: int = 0) -> bool:
    """Whether memory runs along a name, at least within runs of `alignment` that start at multiples of it."""
    return load is not None and step(load.offset, along, alignment or _UNALIGNED) == 1


def is_foreseeable(load: Load, names: Collection[str]) -> bool:
    """Whether its address can be found for any steps of the names. Past its end, a table of rows has no entry."""
    return not load.dtype.is_packed and all(each.names.isdisjoint(names) for each in load.offset.find(Load))


def even_stride(load: Load, along: str) -> int | None:
    """In elements, if it is static and the same everywhere."""
    return step(load.offset, along, _UNALIGNED)


@dataclass(frozen=True, kw_only=True)
class Lanes:
    """`count` steps of the name `along`, from its value in the scope. Lanes that do not exist are never accessed."""

    scope: Scope
    along: str
    count: int
    target: Target
    aligned: bool = False  # Whether the first step is a multiple of `count`.
    exist: Bool = True  # What holds for all lanes alike.
    mask: Value | None = None

    def first(self, lanes: Int) -> Lanes:
        """Only so many exist."""
        if isinstance(lanes, int) and lanes >= self.count:
            return self
        return self._masked(simd.lane_numbers(self.count) < lanes)

    def where(self, *conditions: Expr) -> Lanes:
        """Those for which the conditions hold. Each is read only where those before it hold."""
        lanes = self
        for condition in conditions:
            if self._varies(condition):
                lanes = lanes._masked(lanes.evaluate(condition))
                if condition.find(Load):  # What it guards may be the same in all lanes.
                    lanes = replace(lanes, exist=lanes.exist & simd.any_lane(lanes._all_masks()))
            else:
                holds = replace(self.scope, hoisted=lanes._loaded(condition)).holds(condition)
                lanes = replace(lanes, exist=lanes.exist & holds)
        return lanes

    def evaluate(self, expr: Expr, sums: Sequence[Value] = ()) -> Value:
        """The lanes that do not exist hold anything."""
        return replace(self._spread, hoisted=self._loaded(expr)).evaluate(expr, lanes=self.count, sums=sums)

    def read(self, expr: Expr) -> Value:
        """The lanes that do not exist hold zeros."""
        value = self.evaluate(expr)
        if self._are_whole or isinstance(expr, Load) and self._varies(expr):
            return value
        return select(self._all_masks(), value, 0)

    def existing(self) -> Int:
        return lane_bits(self.scope, self._all_masks())

    def read_term(self, factor: Operand, term: Int) -> Value:
        lanes = replace(self, scope=self.scope.bind(**{TERM: term}))
        return (lanes.where(factor.guard) if factor.guard else lanes).read(factor.value)

    def write(self, stores: Sequence[Store], sums: Sequence[Value]) -> None:
        """A store may overwrite what another reads, so all are computed first."""
        with when(self.exist):
            lanes = replace(self, exist=True)
            for each, value in zip(stores, [lanes._result(each.value, sums) for each in stores]):
                lanes._store(each.place, value)

    def _store(self, place: Load, value: Value) -> None:
        if not self._is_contiguous(place):
            offsets = self._offsets(place, self._loaded(place.offset))
            simd.scatter(self.scope.buffer(place.buffer, place.dtype), offsets, value, self._all_masks())
            return
        start = self.scope.pointer(place)
        branch(
            self._is_plain(),
            lambda: start.store(value, aligned=1),
            lambda: simd.masked_store(start, value, self._all_masks()),
        )

    def _result(self, value: Expr, sums: Sequence[Value]) -> Value:
        match value:
            case Apply(op="convert", arguments=(wide,)) if (
                self.target.has_bf16_dot and self.count == 16 and (wide.dtype, value.dtype) == (F32, BF16)
            ):
                return simd.round_to_bf16(self.evaluate(wide, sums))
        return self.evaluate(value, sums)

    @property
    def _are_whole(self) -> bool:
        return self.exist is True and self.mask is None

    @cached_property
    def _spread(self) -> Scope:
        """The scope in which `along` is a vector."""
        steps = simd.lane_numbers(self.count) + value_of(self.scope.names[self.along], I32)
        return replace(self.scope, names={**self.scope.names, self.along: steps})

    def _masked(self, mask: Value) -> Lanes:
        return replace(self, mask=mask if self.mask is None else self.mask & mask)

    def _all_masks(self) -> Value:
        alike = value_of(self.exist).broadcast(self.count)
        return alike if self.mask is None else self.mask if self.exist is True else self.mask & alike

    def _is_plain(self) -> Bool:
        """Whether to access all the lanes without a mask."""
        if self._are_whole or self.target.vector_bytes == 64:  # AVX-512 masks for free.
            return self._are_whole
        return self.exist if self.mask is None else simd.all_lanes(self.mask) & self.exist

    def _varies(self, item: Node) -> bool:
        return step(item, self.along, self.count if self.aligned else _UNALIGNED) != 0

    def _is_contiguous(self, load: Load) -> bool:
        return is_contiguous(load, self.along, self.count * self.aligned)

    def _offsets(self, load: Load, loaded: dict[Node, Value]) -> Value:
        offsets = replace(self._spread, hoisted=loaded).evaluate(load.offset, lanes=self.count)
        return offsets.resize(I64 if load.wide else I32)

    def _loaded(self, expr: Expr) -> dict[Node, Value]:
        """The scope's hoisted values, and those of all the loads in `expr`."""
        loaded = dict(self.scope.hoisted)
        for load in expr.find(Load):
            if load not in loaded:
                loaded[load] = self._load(load, loaded)
        return loaded

    def _operands(self, expr: Expr) -> list[Value]:
        loaded = self._loaded(expr)
        return [loaded[each].broadcast(self.count) for each in expr.find(Load)]

    def _load(self, load: Load, loaded: dict[Node, Value]) -> Value:
        scope = replace(self.scope, hoisted=loaded)
        if load.dtype.is_packed:
            return self._load_nibbles(load, loaded)
        if not self._varies(load):
            return scope.pointer(load, where=self.exist).load()
        if not self._is_contiguous(load):
            return simd.gather(scope.buffer(load.buffer, load.dtype), self._offsets(load, loaded), self._all_masks())
        start = scope.pointer(load)
        return branch(
            self._is_plain(),
            lambda: start.load(self.count, aligned=1),
            lambda: simd.masked_load(start, self._all_masks()),
            like=constant(0, load.dtype, self.count),
        )

    def _load_nibbles(self, load: Load, loaded: dict[Node, Value]) -> Value:
        data = self.scope.buffer(load.buffer, I8)
        is_even = self.aligned and load.offset.multiple({self.along: self.count}) % 2 == 0
        if not (is_even and self._is_contiguous(load) and self.count % 4 == 0):
            offsets = self._offsets(load, loaded)
            return nibbles.at_offsets(simd.gather(data, offsets >> 1, self._all_masks()), offsets)
        start, masks = replace(self.scope, hoisted=loaded).pointer(load), self._all_masks()
        run = branch(
            self._is_plain(),
            lambda: start.load(self.count // 2, aligned=1),
            lambda: simd.masked_load(start, masks[::2] | masks[1::2]),
            like=constant(0, I8, self.count // 2),
        )
        return nibbles.packed(run, load.dtype)


class Write(NamedTuple):
    lanes: Lanes
    stores: Sequence[Store]
    sums: Sequence[Value]


def write_all(writes: Sequence[Write]) -> None:
    """The stores differ only in their indices. A core overlaps few long chains of operations unless they take turns."""
    together = _TOGETHER if len(writes[0].stores) == 1 and _is_long_arithmetic(writes[0].stores[0].value) else 1
    for first in range(0, len(writes), together):
        (lanes, stores, sums), *others = group = writes[first : first + together]
        if not others:
            lanes.write(stores, sums)
            continue
        operands = zip(*(each.lanes._operands(each.stores[0].value) for each in group), strict=True)
        loaded = dict[Node, Value](zip(stores[0].value.find(Load), map(simd.joined, operands)))
        totals = list(map(simd.joined, zip(*(each.sums for each in group))))
        results = replace(lanes.scope, hoisted=loaded).evaluate(stores[0].value, lanes=totals[0].lanes, sums=totals)
        simd.settle([results])
        for each, result in zip(group, simd.parts_of(results, lanes.count)):
            with when(each.lanes.exist):
                replace(each.lanes, exist=True)._store(each.stores[0].place, result)


def _is_long_arithmetic(value: Expr) -> bool:
    """Whether it has many operations, and uses indices only to load."""
    operations = value.find(Apply)
    operands = (each for item in operations for each in item.arguments)
    is_plain = all(isinstance(each, Apply | Load | Const | Sum) and not each.dtype.is_packed for each in operands)
    return is_plain and len(operations) >= _LONG_EPILOGUE
