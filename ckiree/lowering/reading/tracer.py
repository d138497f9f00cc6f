"""Follows values back through slices, reshapes and elementwise ops, to expressions over buffers."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from ckiree.dialects.dtypes import BOOL, I8, I64
from ckiree.dialects.tensors import DYNAMIC
from ckiree.lowering.reading.operations import (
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
    kept_axes,
    loops_from,
    producer,
    reassociation,
    reduces,
    subscripts,
    unflattened,
)
from ckiree.lowering.spec.expressions import Expr, Load, Multiple, Poly, converted
from ckiree.lowering.spec.strides import index_type

_BODY_OPS = ("linalg.index", "linalg.yield", "tensor.extract", "tensor.dim")
_ZERO_KEEPING = ("arith.extf", "arith.truncf", "arith.extsi", "arith.sitofp", "linalg.yield")
_MOST_NESTED = 24  # Producers. Expressions are walked by recursion, and every reader repeats their work.


class Buffers:
    """The tensors of a function that are in memory, by name. Their run-time sizes are named "buffer.axis"."""

    def __init__(self, function: Any) -> None:
        self.body = function.regions[0].blocks[0]
        self.names: dict[ir.Value, str] = {value: f"in{number}" for number, value in enumerate(self.body.arguments)}
        self.written: set[ir.Value] = set()  # By the matches so far.

    def name(self, tensor: ir.Value) -> str:
        if tensor not in self.names and (producer(tensor) is None or producer(tensor).block != self.body):
            raise Unsupported("a tensor that is computed inside the loop over the groups")
        return self.names.setdefault(tensor, f"in{len(self.names)}")

    def tensors(self) -> dict[str, ir.Value]:
        return {name: tensor for tensor, name in self.names.items()}

    def base(self, tensor: ir.Value) -> ir.Value:
        """The tensor whose memory a reshaped one shares."""
        while tensor not in self.written and (op := producer(tensor)) and op.name in RESHAPES:
            tensor = op.operands[0]
        return tensor


class Tracer:
    """Reads for one match. Tensors that it cannot see through, or that earlier matches write, become buffers."""

    def __init__(self, buffers: Buffers):
        self.buffers = buffers
        self.scalars: dict[ir.Value, Expr] = {}
        self.aliases: dict[ir.Value, ir.Value] = {}
        self.aliased_reads: set[Poly] = set()  # The offsets at which any of the `aliases` is read.
        self._elements: dict[tuple[Any, ...], Expr] = {}
        self._depth = 0

    def scalar(self, value: ir.Value, known: Mapping[Any, Expr] | None = None) -> Expr:
        """`known` holds the arguments and the loops of the linalg body that `value` is in."""
        done: dict[Any, Expr] = {**self.scalars, **(known or {})}

        def visit(value: ir.Value) -> Expr:
            if value not in done:
                done[value] = compute(producer(value))
            return done[value]

        def compute(op: Any) -> Expr:
            match op and op.name:
                case "linalg.index":
                    return done[f"d{op.attributes['dim'].value}"]
                case "tensor.extract":
                    return self.element(op.operands[0], [Poly.of(visit(index)) for index in op.operands[1:]])
                case "tensor.dim" if (axis := Poly.of(visit(op.operands[1])).static) is not None:
                    return self.shape(op.operands[0])[axis]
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
        """The element of a row-major buffer with the type of `tensor`. Booleans take a byte each."""
        if not is_storable(tensor):
            raise Unsupported(f"a buffer of type {tensor.type}")
        sizes = self.shape(tensor)
        elements = math.prod(sizes, start=Poly.of(1)).static
        dtype = I8 if dtype_of(tensor) == BOOL else dtype_of(tensor)
        return Load(
            self.buffers.name(buffer),
            dtype,
            flat_index(indices, sizes),
            wide=elements is None or index_type(elements) == I64,
        )

    def element(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None = None) -> Expr:
        """If `bounds` is given, zero padding is seen through, and each padded index is entered there with its size."""
        if not isinstance(tensor.type, ir.RankedTensorType):
            return self.scalar(tensor)
        if self.buffers.base(tensor) in self.aliases:
            self.aliased_reads.add(flat_index(indices, self.shape(tensor)))
        tensor = self.aliases.get(tensor, tensor)
        if bounds is not None:
            return self._element(tensor, indices, bounds)
        if (key := (tensor, *indices)) not in self._elements:
            self._elements[key] = self._element(tensor, indices, None)
        return self._elements[key]

    def _element(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None) -> Expr:
        """What cannot be computed in a kernel is left to IREE, and read from memory."""
        base = self.buffers.base(tensor)
        base = self.aliases.get(base, base)
        is_open = self._depth < _MOST_NESTED and base not in self.buffers.written
        if is_open and _transparent(producer(base), sees_padding=bounds is not None):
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
        return converted(self.load(base, tensor, indices), dtype_of(tensor))

    def _computed(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None) -> Expr:
        op = producer(tensor)
        if op.name in RESHAPES:
            return self.element(op.operands[0], self._before_reshape(op, indices), bounds)
        if op.name == "tensor.extract_slice":
            return self.element(op.operands[0], self.in_whole(op, tensor, indices), bounds)
        if op.name == "tensor.pad" and bounds is not None:
            inner = [index - low for index, low in zip(indices, self.mixed(op, "low"))]
            sizes = zip(inner, self.shape(op.operands[0]), self.shape(tensor))
            bounds.update({index: size for index, size, padded in sizes if size != padded})
            return self.element(op.operands[0], inner)
        if op.name == "tensor.from_elements":
            return self.scalar(op.operands[0])
        if is_scalar_op(op):
            return apply(op, [self.element(operand, indices) for operand in op.operands])
        loops = loops_from(op, destination_number(tensor), indices)
        if loops is None:
            raise Unsupported(f"{op.name} with results of different shapes")
        given = {}
        if bounds is not None and _only_moves(op):
            given[0] = self.element(op.operands[0], [each.rewrite(loops) for each in (subscripts(op) or [])[0]], bounds)
        return self.yielded(op, loops, given)[tensor.result_number]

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


def _transparent(op: Any, *, sees_padding: bool) -> bool:
    if op is None or op.name == "arith.constant":
        return op is not None and getattr(op.attributes["value"], "is_splat", False)
    if op.name == "tensor.pad":
        fill = producer(list(op.regions[0].blocks[0])[-1].operands[0])
        return (
            sees_padding and fill is not None and fill.name == "arith.constant" and fill.attributes["value"].value == 0
        )
    if is_structured(op):
        return not reduces(op) and all(is_scalar_op(each) or each.name in _BODY_OPS for each in op.regions[0].blocks[0])
    is_boxed_scalar = op.name == "tensor.from_elements" and len(op.operands) == 1
    return is_boxed_scalar or op.name == "tensor.extract_slice" or is_scalar_op(op)


def _only_moves(op: Any) -> bool:
    """Whether a linalg op copies, permutes or converts its first operand, so that padding stays zero."""
    body = op.regions[0].blocks[0]
    value = body.arguments[0]
    for each in body:
        if each.name not in _ZERO_KEEPING or list(each.operands) != [value]:
            return False
        value = each.results[0] if each.results else value
    return True
