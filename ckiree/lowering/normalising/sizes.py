"""Writes an imported function's run-time sizes as polynomials in its arguments' sizes, so that equal ones look equal.

Importers work each out anew, in 64-bit integers and shape tensors, and assert what those polynomials show.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, cf, tensor

from ckiree.dialects import attributes
from ckiree.dialects.tensors import DYNAMIC, as_index, index
from ckiree.lowering.normalising.building import made_by, replace_op
from ckiree.lowering.reading.operations import Unsupported, is_structured, producer, subscripts
from ckiree.lowering.reading.tracer import Buffers, Tracer
from ckiree.lowering.spec.expressions import Name, Poly

_RING = {"arith.addi": Poly.__add__, "arith.subi": Poly.__sub__, "arith.muli": Poly.__mul__}
_CASTS = ("arith.index_cast", "arith.index_castui")
_QUOTIENTS = ("arith.divsi", "arith.divui", "arith.floordivsi", "arith.ceildivsi")
_EXTREMES = ("arith.maxsi", "arith.minsi")
_Compare = arith.CmpIPredicate


def simplify_sizes(function: Any) -> None:
    if len(function.body.blocks) == 1:
        _Sizes(function).run()


def name_sizes_from_data(function: Any) -> None:
    """A size that is read from a tensor becomes that of an empty one, since the reader knows sizes by tensors' axes."""
    pending = [size for op in function.entry_block if op.operation.name == "tensor.empty" for size in op.operands]
    seen, type_ = set[ir.Value](), ir.Type.parse("tensor<?xi8>")
    while pending:
        if (value := pending.pop()) in seen or not (op := producer(value)):
            continue
        seen.add(value)
        if op.name in (*_RING, *_CASTS, *_QUOTIENTS, *_EXTREMES) and all(map(_is_size, op.operands)):
            pending += op.operands
        elif op.name not in ("arith.constant", "tensor.dim"):
            uses = [(use.owner, use.operand_number) for use in value.uses]
            with ir.InsertionPoint.after(op), op.location:
                size = value if isinstance(value.type, ir.IndexType) else as_index(value)
                named = tensor.dim(ir.Operation.create("flow.tensor.empty", [type_], [size]).result, index(0))
                named = named if named.type == value.type else arith.index_cast(value.type, named)
            for user, number in uses:
                user.operands[number] = named


class _Sizes:
    """One pass over a function. What is no polynomial in what came before gets a name of its own."""

    def __init__(self, function: Any) -> None:
        self.function, self.tracer = function, Tracer(Buffers(function))
        self.values: dict[tuple[Poly, str], ir.Value] = {}  # By polynomial and type.
        self.opaque: dict[Any, Poly] = {}
        self.equal: dict[str, Poly] = {}  # What a name is declared or checked to be.
        self.names = _declared_names(function)
        firsts = {name: size for size, name in reversed(self.names.items())}
        self.equal = {size: Poly.of(firsts[name]) for size, name in self.names.items() if firsts[name] != size}

    def run(self) -> None:
        for op in [each.operation for each in self.function.entry_block]:
            with ir.InsertionPoint(op), op.location, suppress(Unsupported):
                if op.name == "tensor.reshape":
                    self._reshape(op)
                elif op.name == "arith.cmpi" and _is_size(op.operands[0]):
                    self._compare(op)
                elif op.name == "tensor.concat":
                    self._check_parts(op)
                elif is_structured(op):
                    self._check_loops(op)
                elif len(op.results) == 1 and _is_size(op.result):
                    self._simplify(op)

    def size(self, value: ir.Value) -> Poly:
        if value not in self.tracer.scalars:
            self.tracer.scalars[value] = name = Poly.of(f"s{len(self.tracer.scalars)}")
            self.values[name, str(value.type)] = value
        return Poly.of(self.tracer.scalars[value]).rewrite(self.equal)

    def shape(self, value: ir.Value) -> list[Poly]:
        return [size.rewrite(self.equal) for size in self.tracer.shape(value)]

    def _simplify(self, op: Any) -> None:
        size = None
        with suppress(Unsupported):
            size = self._polynomial(op)
        if size is None or not all(isinstance(each, Name) for each in size.children):
            operands = (self.size(each) if _is_size(each) else each for each in op.operands)
            key = (op.name, str(op.result.type), *(str(op.attributes[name]) for name in op.attributes), *operands)
            is_pure = op.name.startswith(("arith.", "affine.", "tensor.extract")) and not op.regions
            if (size := self.opaque.setdefault(key if is_pure else op, self.size(op.result))) == self.size(op.result):
                return
        op.result.replace_all_uses_with(self.value(size, op.result.type))
        op.erase()

    def _polynomial(self, op: Any) -> Poly | None:
        if op.name == "arith.constant":
            return Poly.of(op.attributes["value"].value)
        if op.name == "tensor.dim":
            axis = self.size(op.operands[1]).static
            return (
                None if axis is None or not hasattr(op.operands[0].type, "rank") else self.shape(op.operands[0])[axis]
            )
        if not all(map(_is_size, op.operands)):
            return None
        sizes = list(map(self.size, op.operands))
        if op.name == "affine.apply":
            map_ = op.attributes["map"].value
            return _affine(map_.results[0], sizes[: map_.n_dims], sizes[map_.n_dims :])
        if op.name in (*_CASTS, "util.assume.int"):
            return sizes[0]
        if op.name in _RING:
            return _RING[op.name](*sizes)
        if op.name in _QUOTIENTS:
            return _quotient(*sizes)
        if op.name in ("arith.maxsi", "arith.minsi") or op.name == "arith.maxui" and all(map(_is_natural, sizes)):
            for large, small in (sizes, sizes[::-1]):
                if _is_natural(large - small) or (large.static or 0) >= 2**62 and _is_natural(small):
                    return small if op.name == "arith.minsi" else large
        return None

    def _compare(self, op: Any) -> None:
        """An argument's size is taken to be above 0. One that is not leaves results that the sizes make empty."""
        left, right = map(self.size, op.operands)
        predicate, uses = _Compare(op.attributes["predicate"].value), [use.owner.name for use in op.result.uses]
        if predicate == _Compare.eq and "cf.assert" in uses and self._declare_equal(left, right):
            right = left
        if predicate.name.startswith("u") and not (_is_natural(left) and _is_natural(right)):
            return
        above = _is_natural(left - right - 1) or right.static == 0 and _is_positive(left)
        below = _is_natural(right - left - 1) or left.static == 0 and _is_positive(right)
        signs = {1} if above else {-1} if below else {0}
        if not above and not below:
            signs |= {sign for sign, gap in ((1, right - left), (-1, left - right)) if not _is_natural(gap)}
        true = {"eq": {0}, "ne": {-1, 1}, "lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}}[predicate.name[-2:]]
        if signs <= true or signs.isdisjoint(true):
            replace_op(op, [arith.constant(op.result.type, signs <= true)])

    def _declare_equal(self, left: Poly, right: Poly) -> bool:
        """Sizes of arguments get one name, which a caller is held to."""
        if left.name not in self.names or right.name not in self.names:
            return False
        first, second = sorted((left.name, right.name), key=list(self.names).index)
        self._substitute(second, Poly.of(first))
        self.names = {
            size: self.names[first] if name == self.names[second] else name for size, name in self.names.items()
        }
        _declare_names(self.function, self.names)
        return True

    def _substitute(self, name: str, size: Poly) -> None:
        if name != size.name:
            self.equal = {old: new.rewrite({name: size}) for old, new in self.equal.items()} | {name: size}

    def _check_loops(self, op: Any) -> None:
        """Linalg takes an op's operands to agree, and would read past the shorter. That is checked here."""
        extents: dict[str, Poly] = {}
        for operand, indices in zip(op.operands, subscripts(op) or []):
            for loop, size in zip(indices, self.shape(operand) if indices else []):
                if loop.name:
                    self._require_equal(extents.setdefault(loop.name, size), size, op)

    def _check_parts(self, op: Any) -> None:
        for axis, (first, *others) in enumerate(zip(*map(self.shape, op.operands))):
            for size in others if axis != op.attributes["dim"].value else ():
                self._require_equal(first, size, op)

    def _require_equal(self, left: Poly, right: Poly, op: Any) -> None:
        pair = [each.rewrite(self.equal) for each in (left, right)]
        if pair[0] != pair[1] and not self._declare_equal(*pair):
            are_equal = arith.cmpi(_Compare.eq, *(self.value(each, ir.IndexType.get()) for each in pair))
            cf.assert_(are_equal, f"the sizes of a {op.name}'s operands differ; an input has a wrong shape")
            for one, other in (pair, pair[::-1]):
                if one.name and one.name not in self.names and one.name not in other.names:
                    self._substitute(one.name, other)
                    break

    def _reshape(self, op: Any) -> None:
        """To a shape in a tensor. It becomes a collapse and an expansion, of as few axes at a time as can be."""
        if not (listed := made_by(op.operands[1], "tensor.from_elements")) or not op.operands[0].type.rank:
            return
        fixed, element = op.result.type.shape, op.result.type.element_type
        old = self.shape(op.operands[0])
        new = [self.size(each) if size == DYNAMIC else Poly.of(size) for each, size in zip(listed.operands, fixed)]
        if not (groups := _common_groups(old, new)):
            return

        def typed(sizes: Sequence[int]) -> ir.Type:
            return ir.RankedTensorType.get(sizes, element)

        def merged(shape: Sequence[int], side: int) -> list[int]:
            runs = ([shape[axis] for axis in group[side]] for group in groups)
            return [DYNAMIC if DYNAMIC in run else math.prod(run) for run in runs]

        value = op.operands[0]
        if len(groups) < len(old):
            value = tensor.collapse_shape(typed(merged(value.type.shape, 0)), value, [each[0] for each in groups])
        static = [DYNAMIC if size.static is None else size.static for size in new]
        value = tensor.cast(typed(merged(static, 1)), value)
        if len(groups) < len(new):
            run_time = [self.value(size, ir.IndexType.get()) for size in new if size.static is None]
            value = tensor.expand_shape(typed(static), value, [each[1] for each in groups], run_time, static)
        replace_op(op, [tensor.cast(op.result.type, value)])

    def value(self, size: Poly, type_: ir.Type) -> ir.Value:
        """Each is computed once, where it is first needed."""
        if (key := (size, str(type_))) not in self.values:
            self.values[key] = self._computed(size, type_)
            self.tracer.scalars[self.values[key]] = size
        return self.values[key]

    def _computed(self, size: Poly, type_: ir.Type) -> ir.Value:
        if size.static is not None:
            return arith.constant(type_, (size.static + 2**63) % 2**64 - 2**63)
        if not isinstance(type_, ir.IndexType):
            return arith.index_cast(type_, self.value(size, ir.IndexType.get()))
        if (size, "i64") in self.values:
            return arith.index_cast(type_, self.values[size, "i64"])
        if size.name:
            buffer, axis = size.name.split(".")
            return tensor.dim(self.tracer.buffers.tensors()[buffer], index(int(axis)))
        (factors, scale), *others = size.terms
        if others:
            return arith.addi(self.value(Poly(size.terms[:1]), type_), self.value(Poly(tuple(others)), type_))
        first, rest = (Poly.of(scale), factors) if scale != 1 else (Poly.of(factors[0]), factors[1:])
        return arith.muli(self.value(Poly(((rest, 1),)), type_), self.value(first, type_))


def _is_size(value: ir.Value) -> bool:
    return str(value.type) in ("index", "i64")


def _is_natural(size: Poly) -> bool:
    """Whether it is never negative. A name with a dot is the size of a tensor."""
    return all(scale > 0 for _, scale in size.terms) and all("." in name for name in size.names)


def _is_positive(size: Poly) -> bool:
    return _is_natural(size) and bool(size.terms)


def _quotient(size: Poly, divisor: Poly) -> Poly | None:
    """If the divisor is one product, and divides every term."""
    if len(divisor.terms) != 1:
        return None
    (shared, unit), quotient = divisor.terms[0], Poly()
    for factors, scale in size.terms:
        rest = list(factors)
        for each in shared:
            if each not in rest:
                return None
            rest.remove(each)
        if scale % unit:
            return None
        quotient += math.prod(map(Poly.of, rest), start=Poly.of(scale // unit))
    return quotient


def _affine(expr: Any, dimensions: Sequence[Poly], symbols: Sequence[Poly]) -> Poly | None:
    if isinstance(expr, ir.AffineConstantExpr):
        return Poly.of(expr.value)
    if isinstance(expr, ir.AffineDimExpr | ir.AffineSymbolExpr):
        return (dimensions if isinstance(expr, ir.AffineDimExpr) else symbols)[expr.position]
    left, right = (_affine(each, dimensions, symbols) for each in (expr.lhs, expr.rhs))
    if left is None or right is None or isinstance(expr, ir.AffineModExpr):
        return None
    if isinstance(expr, ir.AffineAddExpr | ir.AffineMulExpr):
        return left + right if isinstance(expr, ir.AffineAddExpr) else left * right
    return _quotient(left, right)


def _common_groups(old: Sequence[Poly], new: Sequence[Poly]) -> list[tuple[list[int], list[int]]]:
    """Runs of axes of each shape that hold as many elements. There are none if the shapes are not seen to agree."""

    def volumes(shape: Sequence[Poly]) -> list[Poly]:
        return [math.prod(shape[: axis + 1], start=Poly.of(1)) for axis in range(len(shape))]

    # The last axis with each volume takes the axes of size 1 along.
    ends = [{volume: axis + 1 for axis, volume in enumerate(volumes(shape))} for shape in (old, new)]
    cuts = [(0, 0), *((end, ends[1][volume]) for volume, end in ends[0].items() if volume in ends[1])]
    if cuts[-1] != (len(old), len(new)) or not all(size.terms for size in old):
        return []
    return [(list(range(a, c)), list(range(b, d))) for (a, b), (c, d) in zip(cuts, cuts[1:])]


def _declared_names(function: Any) -> dict[str, str]:
    """For each run-time size of the arguments, the name that a caller sees."""
    names = {}
    for number, (argument, entry) in enumerate(zip(function.arguments, _entries(function))):
        shape, declared = getattr(argument.type, "shape", []), attributes.read(entry, "ck.shape")
        is_plain = isinstance(declared, list) and len(declared) == len(shape)
        for axis in (axis for axis, size in enumerate(shape) if size == DYNAMIC and "ck.order" not in entry):
            names[f"in{number}.{axis}"] = (
                declared[axis] if is_plain and declared[axis] != "?" else f"arg{number}.{axis}"
            )
    return names


def _declare_names(function: Any, names: dict[str, str]) -> None:
    entries = []
    for number, (argument, entry) in enumerate(zip(function.arguments, _entries(function))):
        sizes = getattr(argument.type, "shape", [])
        entries.append({each.name: each.attr for each in entry})
        if DYNAMIC in sizes and "ck.order" not in entry:
            shape = [names.get(f"in{number}.{axis}", size) for axis, size in enumerate(sizes)]
            entries[-1]["ck.shape"] = attributes.to_attribute(shape)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, entries)))


def _entries(function: Any) -> list[Any]:
    if "arg_attrs" in function.attributes:
        return list(function.attributes["arg_attrs"])
    return [ir.DictAttr.get({})] * len(function.arguments)
