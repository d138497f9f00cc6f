"""Follows values back through slices, reshapes and elementwise ops, to expressions over buffers."""

import enum
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from ckiree.dialects.dtypes import BOOL, I8, I64, sum_type
from ckiree.dialects.tensors import DYNAMIC
from ckiree.lowering.reading.buffers import Buffers, is_costly, is_traceable
from ckiree.lowering.reading.choices import chosen
from ckiree.lowering.reading.layouts import order_of
from ckiree.lowering.reading.operations import (
    BITCASTS,
    RESHAPES,
    Unsupported,
    apply,
    destination_number,
    dtype_of,
    flat_index,
    flattened,
    is_scalar_op,
    is_storable,
    is_structured,
    is_zero,
    kept_axes,
    loops_from,
    only_moves,
    polynomials,
    producer,
    reassociation,
    subscripts,
    unflattened,
    window_of,
)
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Multiple, Poly, Sum, added, converted
from ckiree.lowering.spec.sizes import extent
from ckiree.lowering.spec.strides import index_type, is_wide

__all__ = ["Buffers", "Reach", "Tracer"]

_ZERO_KEEPING = ("arith.extf", "arith.truncf", "arith.extsi", "arith.sitofp")
_MOST_NESTED = 24  # Producers. Expressions are walked by recursion, and every reader repeats their work.


class Reach(enum.IntEnum):
    """What is seen through, besides elementwise ops, slices and reshapes."""

    PLAIN = 0  # Nothing, since a contraction reads each element many times.
    PADDING = 1
    ALL = 2  # Also what is costly.


class Tracer:
    """Reads for one match. Tensors that it cannot see through, or that earlier matches write, become buffers."""

    def __init__(self, buffers: Buffers, reach: Reach = Reach.PADDING):
        self.buffers, self.reach = buffers, reach
        self.walk: Sequence[str] = ()  # The match's names, outermost first. Results that may are stored in this order.
        self.orders: dict[ir.Value, list[int]] = {}  # As in `Buffers`, for those results.
        self.scalars: dict[ir.Value, Expr] = {}
        self.aliases: dict[ir.Value, ir.Value] = {}
        self.aliased_reads: set[Poly] = set()  # The offsets at which any of the `aliases` is read.
        self._elements: dict[tuple[Any, ...], Expr] = {}
        self._depth = 0

    def scalar(self, value: ir.Value, known: Mapping[Any, Expr] | None = None) -> Expr:
        """`known` holds the arguments and the loops of the linalg body that `value` is in."""
        done: dict[Any, Expr] = dict(known or {})

        def visit(value: ir.Value) -> Expr:
            if value not in done:
                done[value] = self.scalars[value] if value in self.scalars else compute(producer(value))
            return done[value]

        def compute(op: Any) -> Expr:
            match op and op.name:
                case "linalg.index":
                    return done[f"d{op.attributes['dim'].value}"]
                case "tensor.extract":
                    return self.element(op.operands[0], [Poly.of(visit(index)) for index in op.operands[1:]])
                case "tensor.dim" if (axis := Poly.of(visit(op.operands[1])).static) is not None:
                    return self.shape(op.operands[0])[axis]
                case "affine.apply":
                    return polynomials(op.attributes["map"].value, [Poly.of(visit(each)) for each in op.operands])[0]
                case "util.assume.int" if len(op.results) == 1:
                    divisors = [
                        str(each).partition("udiv = ")[2].rstrip(">") or 1 for each in op.attributes["assumptions"][0]
                    ]
                    return Poly.of(Multiple(Poly.of(visit(op.operands[0])), math.gcd(*map(int, divisors))))
                case str() if is_scalar_op(op):
                    return apply(op, [visit(operand) for operand in op.operands])
            raise Unsupported(f"the scalar op {op.name}" if op else "a scalar argument")

        return visit(value)

    def mixed(self, op: Any, name: str) -> list[Poly]:
        """One of an op's lists of static and run-time integers, such as a slice's "offsets"."""
        dynamic = iter(getattr(op.opview, name))
        return [Poly.of(self.scalar(next(dynamic)) if n == DYNAMIC else n) for n in op.attributes[f"static_{name}"]]

    def shape(self, tensor: ir.Value) -> list[Poly]:
        tensor = self.aliases.get(tensor, tensor)
        static, op = tensor.type.shape, producer(tensor)
        if DYNAMIC not in static:
            return [Poly.of(size) for size in static]
        match op and op.name:
            case "tensor.empty":
                dynamic = iter(op.operands)
                return [Poly.of(self.scalar(next(dynamic)) if size == DYNAMIC else size) for size in static]
            case "tensor.extract_slice":
                return [size for size, kept in zip(self.mixed(op, "sizes"), kept_axes(op, tensor)) if kept]
            case "tensor.expand_shape":
                return self.mixed(op, "output_shape")
            case "tensor.collapse_shape":
                source = self.shape(op.operands[0])
                return [math.prod((source[axis] for axis in group), start=Poly.of(1)) for group in reassociation(op)]
            case "tensor.concat":
                parts, along = [self.shape(each) for each in op.operands], op.attributes["dim"].value
                return [sum(sizes, Poly()) if axis == along else sizes[0] for axis, sizes in enumerate(zip(*parts))]
            case "tensor.pad":
                sides = zip(self.mixed(op, "low"), self.shape(op.operands[0]), self.mixed(op, "high"))
                return [low + size + high for low, size, high in sides]
            case str() if op.name in BITCASTS:
                dynamic = iter(list(op.operands)[-static.count(DYNAMIC) :])
                return [Poly.of(self.scalar(next(dynamic)) if size == DYNAMIC else size) for size in static]
            case "tensor.insert_slice":
                return self.shape(op.operands[1])
            case "tensor.cast" if isinstance(op.operands[0].type, ir.RankedTensorType):
                return [old if new == DYNAMIC else Poly.of(new) for old, new in zip(self.shape(op.operands[0]), static)]
            case str() if is_structured(op) or op.name == "scf.for":
                return self.shape(op.operands[destination_number(tensor)])
            case str() if is_scalar_op(op):
                return self.shape(op.operands[-1])
        return [Poly.of(f"{self.buffers.name(tensor)}.{axis}" if n == DYNAMIC else n) for axis, n in enumerate(static)]

    def load(self, buffer: ir.Value, tensor: ir.Value, indices: Sequence[Poly]) -> Load:
        """The element of a buffer that is seen as `tensor`. Booleans take a byte each."""
        if not is_storable(tensor):
            raise Unsupported(f"a buffer of type {tensor.type}")
        sizes = self.shape(tensor)
        if order := self.orders.get(buffer) or self.buffers.orders.get(buffer):
            indices, sizes = ([each[axis] for axis in order] for each in (indices, sizes))
        elements = math.prod(sizes, start=Poly.of(1)).static
        dtype = I8 if dtype_of(tensor) == BOOL else dtype_of(tensor)
        return Load(
            self.buffers.name(buffer),
            dtype,
            flat_index(indices, sizes),
            wide=elements is None or index_type(elements) == I64,
        )

    def place(self, tensor: ir.Value, indices: Sequence[Poly]) -> Load:
        """Where the match stores an element of a result."""
        if self.walk and tensor not in self.buffers.row_major and tensor not in self.orders:
            order, shape = order_of(indices, self.walk), tensor.type.shape
            moving = [axis for axis in order if shape[axis] != 1]
            self.orders[tensor] = order if moving != sorted(moving) else []
        return self.load(tensor, tensor, indices)

    def element(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None = None) -> Expr:
        """If `bounds` is given, zero padding is seen through, and each padded index is entered there with its size."""
        if not isinstance(tensor.type, ir.RankedTensorType):
            return self.scalar(tensor)
        if self.buffers.base(tensor) in self.aliases:
            self.aliased_reads.add(flat_index(indices, self.shape(tensor)))
        tensor = self.aliases.get(tensor, tensor)
        if bounds is not None:
            return self._element(tensor, indices, bounds)
        if (key := (tensor, self.reach, *indices)) not in self._elements:
            self._elements[key] = self._element(tensor, indices, None)
        return self._elements[key]

    def _element(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None) -> Expr:
        """What cannot be computed in a kernel is left to IREE, and read from memory."""
        base = self.buffers.base(tensor)
        base = self.aliases.get(base, base)
        if tensor != base and base in self.buffers.orders:
            return self._element(producer(tensor).operands[0], self._before_reshape(producer(tensor), indices), None)
        is_open = self._depth < _MOST_NESTED and base not in self.buffers.written
        if is_open and self._sees_through(base, has_bounds=bounds is not None):
            self._depth += 1
            found: dict[Poly, Poly] = {}
            try:
                with suppress(Unsupported):
                    value = self._computed(tensor, indices, None if bounds is None else found)
                    if bounds is not None:
                        bounds.update(found)
                    return value
            finally:
                self._depth -= 1
        if (op := producer(base)) and op.name in BITCASTS and dtype_of(base).is_packed:
            return self._packed(op.operands[0], tensor, indices)
        if base not in self.buffers.written:
            self.buffers.row_major.add(base)
        return converted(self.load(base, tensor, indices), dtype_of(tensor))

    def _packed(self, data: ir.Value, tensor: ir.Value, indices: Sequence[Poly]) -> Load:
        """A number of 4 bits. Its offset counts such numbers."""
        if not is_storable(data):
            raise Unsupported(f"a buffer of type {data.type}")
        sizes = self.shape(tensor)
        name, wide = self.buffers.name(self.buffers.base(data)), is_wide(extent(math.prod(sizes, start=Poly.of(1))))
        return Load(name, dtype_of(tensor), flat_index(indices, sizes), wide)

    def _sees_through(self, tensor: ir.Value, *, has_bounds: bool) -> bool:
        if (op := producer(tensor)) is None or op.name in RESHAPES:
            return False
        reach = Reach.ALL if tensor in self.buffers.constant else self.reach
        if op.name == "tensor.pad":
            return reach >= Reach.PADDING or has_bounds and _is_zero_padding(op)
        return is_traceable(op) or reach == Reach.ALL and is_costly(op)

    def _computed(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None) -> Expr:
        op = producer(tensor)
        if op.name in RESHAPES:
            return self.element(op.operands[0], self._before_reshape(op, indices), bounds)
        if op.name == "tensor.extract_slice":
            return self.element(op.operands[0], self.in_whole(op, tensor, indices), bounds)
        if bounds is not None and _is_zero_padding(op):
            inner = [index - low for index, low in zip(indices, self.mixed(op, "low"))]
            sizes = zip(inner, self.shape(op.operands[0]), self.shape(tensor))
            bounds.update({index: size for index, size, padded in sizes if size != padded})
            return self.element(op.operands[0], inner)
        if op.name in ("tensor.pad", "tensor.concat", "tensor.insert_slice"):
            return self._chosen(op, indices)
        if op.name == "tensor.from_elements":
            return self.scalar(op.operands[0])
        if is_scalar_op(op):
            return apply(op, [self.element(operand, indices) for operand in op.operands])
        if window := window_of(op):
            return self._pooled(op, window, indices)
        loops = loops_from(op, destination_number(tensor), indices)
        if loops is None:
            raise Unsupported(f"{op.name} with results of different shapes")
        given = {}
        if bounds is not None and only_moves(op, _ZERO_KEEPING):
            given[0] = self.element(op.operands[0], [each.rewrite(loops) for each in (subscripts(op) or [])[0]], bounds)
        return self.yielded(op, loops, given)[tensor.result_number]

    def _chosen(self, op: Any, indices: Sequence[Poly]) -> Expr:
        whole, ones = self.shape(op.result), [Poly.of(1)] * len(indices)

        def over(part: ir.Value, offsets: Sequence[Poly], outside: Expr, strides: Sequence[Poly] = ones) -> Expr:
            if part.type.rank != len(indices):
                raise Unsupported("a part with fewer axes")
            windows = list(zip(offsets, self.shape(part), strides))
            return chosen(
                indices, whole, windows, lambda at: self.element(part, at), outside, is_padding=op.name == "tensor.pad"
            )

        if op.name == "tensor.pad":
            return over(op.operands[0], self.mixed(op, "low"), self.scalar(_padding_of(op)))
        value: Expr = Const(0, dtype_of(op.result))
        if op.name == "tensor.insert_slice":
            if not (producer(op.operands[1]) and producer(op.operands[1]).name == "tensor.empty"):
                value = self.element(op.operands[1], indices)
            return over(op.operands[0], self.mixed(op, "offsets"), value, self.mixed(op, "strides"))
        along, offsets = op.attributes["dim"].value, [Poly()] * len(indices)
        for part in (each for each in op.operands if each.type.shape[along]):
            value = over(part, offsets, value)
            offsets[along] += self.shape(part)[along]
        return value

    def _pooled(self, op: Any, window: Mapping[str, int], indices: Sequence[Poly]) -> Expr:
        """Narrow sums are taken in 32 bits and rounded once."""
        result = (subscripts(op) or [])[-1]
        loops, dtype = {each.name: index for each, index in zip(result, indices)}, dtype_of(op.result)
        value, so_far = self.element(op.operands[2], indices), Sum(-1, dtype)
        for taps in itertools.product(*map(range, window.values())):
            (step,) = self.yielded(op, loops | dict(zip(window, map(Poly.of, taps))), {2: so_far})
            if isinstance(step, Apply) and step.op == "arith.addf" and so_far in step.arguments:
                value = added(converted(value, sum_type(dtype)), step.arguments[step.arguments[0] == so_far])
            else:
                value = step.rewrite({so_far: value})
        return converted(value, dtype)

    def yielded(self, op: Any, loops: Mapping[str, Poly], given: Mapping[int, Expr] | None = None) -> list[Expr]:
        """What a linalg op's body yields at `loops`. `given` stands in for the elements of some operands."""
        body = op.regions[0].blocks[0]
        known: dict[Any, Expr] = dict(loops)
        for number, (argument, indices) in enumerate(zip(body.arguments, subscripts(op) or [])):
            if given and number in given:
                known[argument] = given[number]
            elif any(True for _ in argument.uses):
                known[argument] = self.element(op.operands[number], [index.rewrite(loops) for index in indices])
        return [self.scalar(value, known) for value in body.operations[len(body.operations) - 1].operands]

    def in_whole(self, op: Any, part: ir.Value, indices: Sequence[Poly]) -> list[Poly]:
        """The indices in a slice op's larger tensor of an element of its smaller one."""
        given = iter(indices)
        axes = zip(self.mixed(op, "offsets"), self.mixed(op, "strides"), kept_axes(op, part))
        return [offset + stride * next(given) if kept else offset for offset, stride, kept in axes]

    def _before_reshape(self, op: Any, indices: Sequence[Poly]) -> Sequence[Poly]:
        before, after = self.shape(op.operands[0]), self.shape(op.result)
        if op.name == "tensor.cast":
            return indices
        if op.name == "tensor.expand_shape":
            return flattened(indices, after, reassociation(op))
        if op.name == "tensor.collapse_shape":
            return unflattened(indices, before, reassociation(op))
        return unflattened([flat_index(indices, after)], before, [list(range(len(before)))])


def _is_zero_padding(op: Any) -> bool:
    return op.name == "tensor.pad" and is_zero(_padding_of(op))


def _padding_of(op: Any) -> ir.Value:
    return list(op.regions[0].blocks[0])[-1].operands[0]
