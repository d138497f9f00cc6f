"""Follows values back through slices, reshapes and elementwise ops, to expressions over buffers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from ckiree.dialects.attributes import from_attribute
from ckiree.dialects.dtypes import BY_MLIR, I64, DType
from ckiree.dialects.tensors import DYNAMIC
from ckiree.lowering.expressions import Apply, Const, Expr, Load, Multiple, Poly, converted, digits

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast", "flow.tensor.reshape")
_INDEX_ARITHMETIC = {"arith.addi": Poly.__add__, "arith.subi": Poly.__sub__, "arith.muli": Poly.__mul__}


class Unsupported(Exception):
    """The IR is valid, but no schedule fits it."""


def producer(value: ir.Value) -> Any:
    """The op that defines `value`, or None for an argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def without_reshapes(value: ir.Value) -> ir.Value:
    while (op := producer(value)) and op.name in _RESHAPES:
        value = op.operands[0]
    return value


def dtype_of(value: ir.Value) -> DType:
    name = str(value.type.element_type if isinstance(value.type, ir.RankedTensorType) else value.type)
    if name not in BY_MLIR:
        raise Unsupported(f"the type {name}")
    return BY_MLIR[name]


def is_scalar_op(op: Any) -> bool:
    return op.name.startswith(("arith.", "math.")) and len(op.results) == 1


def subscripts(op: Any) -> list[list[Poly]] | None:
    """For each operand of a linalg op, its indices in terms of the loops d0, d1..."""

    def polynomial(expr: Any) -> Poly:
        if isinstance(expr, ir.AffineDimExpr):
            return Poly.of(f"d{expr.position}")
        if isinstance(expr, ir.AffineConstantExpr):
            return Poly.of(expr.value)
        if isinstance(expr, ir.AffineAddExpr):
            return polynomial(expr.lhs) + polynomial(expr.rhs)
        if isinstance(expr, ir.AffineMulExpr):
            return polynomial(expr.lhs) * polynomial(expr.rhs)
        raise Unsupported(f"the subscript {expr}")

    maps = linalg.get_indexing_maps(op) if op.name.startswith("linalg.") and op.results else None
    return None if maps is None else [[polynomial(expr) for expr in each.value.results] for each in maps]


def loops_from(op: Any, operand: int, indices: Sequence[Poly]) -> dict[str, Poly] | None:
    """A linalg op's loops, if one operand's `indices` give them all."""
    loops = {index.name: value for index, value in zip((subscripts(op) or [])[operand], indices) if index.name}
    return loops if len(loops) == len(indices) == linalg.get_indexing_maps(op)[0].value.n_dims else None


def flat_index(indices: Sequence[Poly], sizes: Sequence[Poly]) -> Poly:
    flat = Poly()
    for index, size in zip(indices, sizes):
        flat = flat * size + index
    return flat


class Tracer:
    """Tensors that it cannot see through become named `buffers`; their run-time sizes are named "buffer.axis"."""

    def __init__(self, function: Any):
        self.body = function.regions[0].blocks[0]
        self.buffers: dict[str, ir.Value] = {f"in{number}": value for number, value in enumerate(self.body.arguments)}
        self.scalars: dict[ir.Value, Expr] = {}
        self.aliases: dict[ir.Value, ir.Value] = {}

    def buffer(self, tensor: ir.Value) -> str:
        for name, known in self.buffers.items():
            if known == tensor:
                return name
        if producer(tensor) is None or producer(tensor).block != self.body:
            raise Unsupported("a tensor that is computed inside the loop over the groups")
        self.buffers[name := f"in{len(self.buffers)}"] = tensor
        return name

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
            case "tensor.insert_slice":
                return self.shape(op.operands[1])
            case str() if op.name.startswith(("linalg.", "scf.for")):
                return self.shape(op.operands[len(op.operands) - len(op.results) + tensor.result_number])
            case str() if is_scalar_op(op):
                return self.shape(op.operands[-1])
        return [Poly.of(f"{self.buffer(tensor)}.{axis}" if n == DYNAMIC else n) for axis, n in enumerate(static)]

    def load(self, buffer: str, tensor: ir.Value, indices: Sequence[Poly]) -> Load:
        """The element of a row-major buffer with the type of `tensor`."""
        sizes = self.shape(tensor)
        elements = math.prod(sizes, start=Poly.of(1)).static
        return Load(buffer, dtype_of(tensor), flat_index(indices, sizes), wide=elements is None or elements >= 2**30)

    def element(self, tensor: ir.Value, indices: Sequence[Poly], bounds: dict[Poly, Poly] | None = None) -> Expr:
        """If `bounds` is given, zero padding is seen through, and each padded index is entered there with its size."""
        if not isinstance(tensor.type, ir.RankedTensorType):
            return self.scalar(tensor)
        tensor = self.aliases.get(tensor, tensor)
        base = without_reshapes(tensor)
        if not self._transparent(producer(self.aliases.get(base, base)), bounds):
            return self.load(self.buffer(self.aliases.get(base, base)), tensor, indices)
        op = producer(tensor)
        if op.name in _RESHAPES:
            return self.element(op.operands[0], self._before_reshape(op, indices), bounds)
        if op.name == "tensor.extract_slice":
            return self.element(op.operands[0], self.in_whole(op, tensor, indices), bounds)
        if op.name == "tensor.pad" and bounds is not None:
            inner = [index - low for index, low in zip(indices, self.mixed(op, "low"))]
            sizes = zip(inner, self.shape(op.operands[0]), self.shape(tensor))
            bounds.update({index: size for index, size, padded in sizes if size != padded})
            return self.element(op.operands[0], inner)
        if is_scalar_op(op):
            return apply(op, [self.element(operand, indices) for operand in op.operands])
        loops = loops_from(op, len(op.operands) - len(op.results) + tensor.result_number, indices)
        if loops is None:
            raise Unsupported(f"{op.name} with results of different shapes")
        return self.yielded(op, loops)[tensor.result_number]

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

    def _before_reshape(self, op: Any, indices: Sequence[Poly]) -> list[Poly]:
        before, after = self.shape(op.operands[0]), self.shape(op.result)
        if op.name == "tensor.cast":
            return list(indices)
        if op.name == "tensor.expand_shape":
            return [flat_index([indices[i] for i in group], [after[i] for i in group]) for group in reassociation(op)]
        pairs = [(flat_index(indices, after), list(range(len(before))))]
        if op.name == "tensor.collapse_shape" and indices:
            pairs = list(zip(indices, reassociation(op)))
        return [each for index, group in pairs for each in digits(index, {str(i): before[i] for i in group}).values()]

    def _transparent(self, op: Any, bounds: dict[Poly, Poly] | None) -> bool:
        if op is None or op.name == "arith.constant":
            return op is not None and getattr(op.attributes["value"], "is_splat", False)
        if op.name == "tensor.pad":
            body = op.regions[0].blocks[0]
            fill = producer(body.operations[len(body.operations) - 1].operands[0])
            return (
                bounds is not None
                and bool(fill)
                and fill.name == "arith.constant"
                and fill.attributes["value"].value == 0
            )
        if op.name.startswith("linalg.") and (maps := linalg.get_indexing_maps(op)):
            plain = all(is_scalar_op(each) or each.name in _BODY_OPS for each in op.regions[0].blocks[0])
            return plain and maps[len(maps) - 1].value.is_permutation
        return op.name == "tensor.extract_slice" or is_scalar_op(op)


_BODY_OPS = ("linalg.index", "linalg.yield", "tensor.extract", "tensor.dim")


def reassociation(op: Any) -> list[list[int]]:
    return from_attribute(op.attributes["reassociation"])


def kept_axes(op: Any, part: ir.Value) -> list[bool]:
    """Which axes of a slice op's larger tensor its smaller one has."""
    remaining, kept = list(part.type.shape), []
    for size in op.attributes["static_sizes"]:
        kept.append(bool(remaining) and remaining[0] == size)
        remaining = remaining[kept[-1] :]
    return kept


def apply(op: Any, arguments: Sequence[Expr]) -> Expr:
    """An arith or math op on expressions. Index arithmetic stays polynomial."""
    dtype, is_index = dtype_of(op.result), isinstance(op.result.type, ir.IndexType)
    if op.name == "arith.constant":
        value = op.attributes["value"]
        number = (value.get_splat_value() if isinstance(value, ir.DenseElementsAttr) else value).value
        return Poly.of(int(number)) if is_index else Const(number, dtype)
    if is_index and op.name in _INDEX_ARITHMETIC:
        return _INDEX_ARITHMETIC[op.name](*map(Poly.of, arguments))
    if op.name in ("arith.extf", "arith.truncf", "arith.sitofp", "arith.fptosi", "arith.extsi", "arith.index_cast"):
        return Poly.of(converted(arguments[0], I64)) if is_index else converted(arguments[0], dtype)
    attributes = tuple((name, str(op.attributes[name])) for name in ("predicate",) if name in op.attributes)
    result = Apply(op.name, dtype, tuple(arguments), attributes)
    return Poly.of(result) if is_index else result
