"""Emits the code of expressions inside a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iree.compiler import ir

from ckiree.dialects import nibbles, nvvm
from ckiree.dialects.combiners import apply_op
from ckiree.dialects.control import fold
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import BF16, E4M3, F16, F32, F64, I8, I32, I64, DType
from ckiree.dialects.erf import erf
from ckiree.dialects.memory import Pointer
from ckiree.dialects.pieces import split
from ckiree.dialects.values import Bool, Int, Value, constant, ir_type, on_device, pack, select, value_of, within
from ckiree.lowering.spec.expressions import (
    APPROXIMATE,
    PIECES,
    Apply,
    Const,
    Digit,
    Expr,
    Extent,
    Load,
    Multiple,
    Name,
    Node,
    Poly,
    Span,
    Sum,
)
from ckiree.lowering.spec.sizes import extent
from ckiree.lowering.spec.strides import step
from ckiree.lowering.targets import Target


@dataclass(frozen=True)
class Scope:
    """The values of names, and of expressions that were computed further out."""

    target: Target
    buffer: Callable[[str, DType], Pointer]
    names: Mapping[str, Int]
    hoisted: Mapping[Any, Any] = field(default_factory=dict)
    located: tuple[Mapping[str, Int], Mapping[Load, Pointer]] = ({}, {})  # Addresses, and the names that they are for.

    def bind(self, **names: Int) -> Scope:
        assert not any(names.keys() & node.names for node in self.hoisted), "a hoisted value would go stale"
        return replace(self, names={**self.names, **{name: on_device(each) for name, each in names.items()}})

    def hoist(self, *roots: Node) -> Scope:
        """Reads now, once, the table entries and other indices under `roots` that need no further names."""
        factors = {factor: None for root in roots for poly in root.find(Poly) for factor in poly.children}
        ready = [each for each in factors if not isinstance(each, Name) and each.indices <= self.names.keys()]
        evaluation = _Evaluation(self)
        return replace(self, hoisted={**self.hoisted, **{factor: evaluation.run(factor) for factor in ready}})

    def locate(self, roots: Iterable[Node]) -> Scope:
        """Works out now the addresses under `roots`, which branches further in would each work out again."""
        loads = (load for root in roots for load in root.find(Load))
        rows = dict.fromkeys(_without_shift(load)[0] for load in loads if not load.offset.find(Load))
        return replace(self, located=(self.names, {row: self.pointer(row) for row in rows}))

    def size(self, poly: Poly) -> Int:
        """A 32-bit size or index. It stays an `Extent` if the host knows it."""
        if poly.is_size:
            return extent(poly)
        result = _Evaluation(self).polynomial(poly, wide=False)
        return result.resize(I32) if isinstance(result, Value) else result

    def pointer(self, place: Load, *, where: Bool = True) -> Pointer:
        """The element's address. Unless `where` holds, it is the start of the buffer, which is safe to read."""
        return _Evaluation(self).pointer(place, where)

    def evaluate(
        self, expr: Expr, *, along: str = "", lanes: int = 1, sums: Sequence[Value] = (), where: Bool = True
    ) -> Value:
        """The values at `lanes` steps of the name `along`, which is a multiple of `lanes`.

        Unless `where` holds, the indices may be out of range, and the result means nothing.
        """
        evaluation = _Evaluation(self, along, lanes, sums, where)
        evaluation.approximates = self.target.is_cuda and expr.dtype.is_float and expr.dtype.bits <= 16
        return value_of(evaluation.run(expr), expr.dtype).broadcast(lanes)

    def convert(self, value: Value, dtype: DType) -> Value:
        if self.target.widens_fp8 and value.dtype == E4M3 != dtype and value.lanes % 2 == 0:
            value = nvvm.widened_e4m3(value)
        if self.target.is_cpu and value.dtype == I8 and dtype.bits > I8.bits:  # `convert` would go lane by lane.
            value = value.resize(I32)
        return convert(value, dtype, cuda=self.target.is_cuda)

    def holds(self, condition: Expr | None) -> Bool:
        return True if condition is None else _Evaluation(self).run(condition)


class _Evaluation:
    """One pass over an expression. What is the same in all lanes stays scalar."""

    approximates = False  # CUDA's approximate functions serve results of up to 16 bits.

    def __init__(self, scope: Scope, along: str = "", lanes: int = 1, sums: Sequence[Value] = (), where: Bool = True):
        self.scope, self.along, self.lanes, self.sums, self.where = scope, along, lanes, sums, where
        self.done = dict(scope.hoisted)

    def run(self, item: Node) -> Any:
        if item not in self.done:
            self.done[item] = self._compute(item)
        return self.done[item]

    def _compute(self, item: Node) -> Any:
        match item:
            case Name():
                return self.scope.names[item.text]
            case Const():
                return constant(item.number, item.dtype)
            case Sum():
                return self.sums[item.slot]
            case Multiple():
                return self.polynomial(item.index, wide=True)
            case Digit():
                index, unit, size = (
                    extent(part) if part.is_size else self.polynomial(part, wide=False)
                    for part in (item.index, item.unit, item.size)
                )
                return on_device(index // unit if item.size.static == 0 else index // unit % size)
            case Poly():
                return self.polynomial(item, wide=True) if self._step(item) == 0 else self._lane_by_lane(item)
            case Load() if item.dtype.is_packed:
                return self._load_nibbles(item)
            case Load():
                return self._load(item)
            case Span() if self._step(item.start) != 0 or self._step(item.end) != 0:
                return self._lane_by_lane(item)
            case Span():
                return self._span(item)
            case Apply(op="within", arguments=(Poly() as index, Poly() as size)):
                if self._step(item) != 0:
                    return self._lane_by_lane(item)
                return within(self.polynomial(index, wide=False), self.polynomial(size, wide=False))
            case Apply(op="arith.divf") if self._may_approximate(item) and (exponent := _logistic_exponent(item)):
                return self.run(item.arguments[0]) * nvvm.logistic_of_negated(self.run(exponent))
            case Apply():
                return _apply(self.scope, item, [self.run(argument) for argument in item.arguments])
        raise AssertionError(item)

    def _may_approximate(self, item: Apply) -> bool:
        return self.approximates or self.scope.target.is_cuda and item.attributes == APPROXIMATE

    def polynomial(self, poly: Poly, *, wide: bool) -> Int:
        """The value in the first lane."""
        if self.lanes > 1:
            return _Evaluation(self.scope, where=self.where).polynomial(poly, wide=wide)
        total: Int = 0
        for factors, scale in _by_indices(poly):
            values = [self.run(factor) for factor in factors]
            product = math.prod(v.resize(I64) if wide and isinstance(v, Value) else v for v in values)
            total += product * on_device(scale, I64 if wide else I32)
        return total

    def pointer(self, place: Load, where: Bool) -> Pointer:
        if place.dtype.is_packed:  # The byte that holds it.
            offset = select(where, self.polynomial(place.offset, wide=place.wide), 0)
            return self.scope.buffer(place.buffer, I8) + (offset >> 1)
        start = self.scope.buffer(place.buffer, place.dtype)
        if where is not True:
            return start + select(where, self.polynomial(place.offset, wide=place.wide), 0)
        (row, shift), (names, rows) = _without_shift(place), self.scope.located
        if names is self.scope.names and row in rows:
            return rows[row] + shift
        return start + self.polynomial(row.offset, wide=place.wide) + shift

    def _step(self, item: Node) -> int | None:
        return step(item, self.along, self.lanes) if self.lanes > 1 else 0

    def _load(self, load: Load) -> Value:
        stride = self._step(load.offset)
        if stride == 0:
            return self.pointer(load, self.where).load()
        if stride == 1:
            aligned = math.gcd(load.offset.multiple({self.along: self.lanes}), self.lanes)
            return self.pointer(load, self.where).load(self.lanes, aligned=aligned)
        return self._lane_by_lane(load)

    def _load_nibbles(self, load: Load) -> Value:
        aligned = math.gcd(load.offset.multiple({self.along: self.lanes}), self.lanes)
        if self._step(load.offset) == 1 and aligned % 2 == 0:
            data = self.pointer(load, self.where).load(self.lanes // 2, aligned=aligned // 2)
            return nibbles.packed(data, load.dtype)
        offsets, start = select(self.where, value_of(self.run(load.offset)), 0), self.scope.buffer(load.buffer, I8)
        return nibbles.at_offsets(pack([(start + (each >> 1)).load() for each in offsets.elements()]), offsets)

    def _span(self, span: Span) -> Value:
        @fold(self.scope.size(span.start), self.scope.size(span.end), constant(0, span.dtype, self.lanes))
        def total(index: Value, so_far: Value) -> Value:
            scope = self.scope.bind(**{span.name: index})
            return so_far + scope.evaluate(span.value, along=self.along, lanes=self.lanes)

        return total

    def _lane_by_lane(self, expr: Expr) -> Value:
        first = self.scope.names[self.along]
        scopes = (replace(self.scope, names={**self.scope.names, self.along: first + i}) for i in range(self.lanes))
        return pack([scope.evaluate(expr, where=self.where) for scope in scopes])


def _without_shift(place: Load) -> tuple[Load, int]:
    """Added apart, the constant becomes an immediate, and neighbouring elements share one address register."""
    shift = dict(place.offset.terms).get((), 0)
    shift *= place.wide or abs(shift) < 2**30  # The rest must not overflow.
    return replace(place, offset=place.offset - shift) if shift else place, shift


@functools.lru_cache(maxsize=1024)
def _by_indices(poly: Poly) -> list[tuple[tuple[Node, ...], Extent]]:
    """The terms, with all their run-time sizes as one scale for the host to compute. A constant comes last, to fold."""
    scales: dict[tuple[Node, ...], Extent] = {}
    for factors, scale in poly.terms:
        if factors:
            indices = tuple(each for each in factors if not each.is_size)
            sizes = (Poly.of(each) for each in factors if each.is_size)
            scales[indices] = scales.get(indices, 0) + math.prod(sizes, start=scale)
    return [*scales.items(), ((), dict(poly.terms).get((), 0))]


def _logistic_exponent(quotient: Apply) -> Expr | None:
    """y, if this is x / (1 + exp(y)) in f32, where IEEE division would cost more than the GEMM before it."""
    divisor = quotient.arguments[1]
    if isinstance(divisor, Apply) and divisor.op == "arith.addf" and Const(1, F32) in divisor.arguments:
        power = divisor.arguments[divisor.arguments[0] == Const(1, F32)]
        if isinstance(power, Apply) and power.op == "math.exp":
            return power.arguments[0]
    return None


def _apply(scope: Scope, item: Apply, arguments: list[Any]) -> Any:
    if (packed := item.arguments[0].dtype).is_packed:
        return nibbles.widened(arguments[0], packed, item.dtype, signed=item.op == "convert", cuda=scope.target.is_cuda)
    values = [value_of(value, source.dtype) for value, source in zip(arguments, item.arguments)]
    if item.op == "convert":
        return scope.convert(values[0], item.dtype)
    if item.op in PIECES:
        return split(values[0], len(PIECES), cuda=scope.target.is_cuda)[PIECES.index(item.op)]
    if item.op == "arith.select":
        return select(*values)
    if item.op == "arith.bitcast":
        return values[0].bitcast(item.dtype)
    if item.op == "math.erf" and item.dtype == F64:
        return erf(values[0])
    is_paired = scope.target.is_cuda and item.dtype in (F16, BF16) and max(each.lanes for each in values) % 2 == 0
    if is_paired and item.op in ("arith.mulf", "arith.subf"):
        return nvvm.paired(item.op.removeprefix("arith."), *values)

    def working_type(dtype: DType) -> DType:
        return F32 if dtype == F16 or dtype.storage != dtype.mlir else dtype

    lanes, dtype = max(value.lanes for value in values), working_type(item.dtype)
    operands = [scope.convert(value, working_type(value.dtype)).broadcast(lanes).ir for value in values]
    attributes = {name: ir.Attribute.parse(text) for name, text in item.attributes if name != "fastmath"}
    op = "arith.extui" if item.op == "arith.index_castui" else item.op
    if op == "arith.extui" and values[0].dtype.bits >= dtype.bits:
        return values[0].resize(dtype)
    result = apply_op(op, ir_type(dtype, lanes), operands, on_gpu=not scope.target.is_cpu, **attributes)
    return scope.convert(Value(result, dtype, lanes), item.dtype)
