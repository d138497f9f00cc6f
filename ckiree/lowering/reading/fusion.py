"""Follows a reduction's results forward, through the elementwise ops, slices and reshapes that fuse into its kernel."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from ckiree.lowering.reading.operations import (
    Unsupported,
    apply,
    flattened,
    is_scalar_op,
    is_storable,
    kept_axes,
    loops_from,
    reassociation,
    subscripts,
    unflattened,
)
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.expressions import Expr, Load, Poly, converted
from ckiree.lowering.spec.specs import Output, Spec

_MOST_FUSED = 48  # Ops. Expressions are walked by recursion.
_MOST_BUFFERS = 8  # Of an epilogue. A dispatch also binds its operands, results and scratch.


@dataclass(frozen=True)
class Term:
    """A tensor that holds `value` at `indices`, as each name runs over its extent."""

    indices: tuple[Poly, ...]
    value: Expr
    extents: Mapping[str, Poly]

    def output(self, tracer: Tracer, tensor: ir.Value, number: int = 0) -> Output:
        place = tracer.load(f"out{number}", tensor, self.indices)
        return Output(place, converted(self.value, place.dtype))

    def elements(self) -> Poly:
        return math.prod(self.extents.values(), start=Poly.of(1))


@dataclass(frozen=True)
class Match:
    """A spec that computes `results`, the last of which `last_op` defines."""

    spec: Spec
    results: list[ir.Value]
    last_op: Any
    initial: ir.Value | None = None  # If the spec writes only part of its result, what the rest holds.


def fusions(tracer: Tracer, root: Any, terms: Mapping[ir.Value, Term]) -> Iterator[tuple[Any, dict[ir.Value, Term]]]:
    """Each way to fuse `root` with what follows it, longest first: the last fused op, and the tensors still needed."""
    terms, fused = dict(terms), [root]
    for op in (each.operation for each in root.block):
        if len(fused) < _MOST_FUSED and root.is_before_in_block(op) and any(each in terms for each in op.operands):
            try:
                terms.update(zip(op.results, _consume(tracer, op, terms)))
            except Unsupported:
                continue
            fused.append(op)
    while fused:
        last = fused[-1]
        users = {value: [use.owner.operation for use in value.uses] for op in fused for value in op.results}
        outside = {value: [user for user in all_ if user not in fused] for value, all_ in users.items()}
        needed = [value for value in outside if outside[value]]
        storable = all(value in terms and is_storable(value) for value in needed)
        if storable and all(_follows(last, user) for value in needed for user in outside[value]):
            buffers = {load.buffer for value in needed for load in terms[value].value.find(Load)}
            if len(buffers) <= _MOST_BUFFERS or last == root:
                yield last, {value: terms[value] for value in needed}
        fused.pop()


def _follows(op: Any, user: Any) -> bool:
    while user.block != op.block:
        user = user.parent.operation
    return op.is_before_in_block(user)


def _consume(tracer: Tracer, op: Any, terms: Mapping[ir.Value, Term]) -> list[Term]:
    used = {number: terms[operand] for number, operand in enumerate(op.operands) if operand in terms}
    first, term = next(iter(used.items()))
    if any(other.extents != term.extents for other in used.values()):
        raise Unsupported("tensors of different shapes")
    if op.name == "tensor.collapse_shape":
        return [replace(term, indices=flattened(term.indices, tracer.shape(op.operands[0]), reassociation(op)))]
    if op.name == "tensor.expand_shape" and op.result.type.has_static_shape:
        return [replace(term, indices=unflattened(term.indices, tracer.shape(op.result), reassociation(op)))]
    if op.name == "tensor.cast" and isinstance(op.result.type, ir.RankedTensorType):
        return [term]
    if op.name == "tensor.extract_slice":
        return [_slice(tracer, op, term)]
    if is_scalar_op(op) and all(other.indices == term.indices for other in used.values()):
        operands = [
            used[n].value if n in used else tracer.element(each, term.indices) for n, each in enumerate(op.operands)
        ]
        return [replace(term, value=apply(op, operands))]
    if (maps := subscripts(op)) and (loops := loops_from(op, first, term.indices)) is not None:
        indices = [tuple(index.rewrite(loops) for index in each) for each in maps]
        outputs = range(len(maps) - len(op.results), len(maps))
        aligned = all(other.indices == indices[number] for number, other in used.items())
        if aligned and all(loops_from(op, number, indices[number]) is not None for number in outputs):
            values = tracer.yielded(op, loops, {number: other.value for number, other in used.items()})
            return [replace(term, indices=indices[number], value=value) for number, value in zip(outputs, values)]
    raise Unsupported(op.name)


def _slice(tracer: Tracer, op: Any, term: Term) -> Term:
    """A slice shifts names and shortens their extents."""
    shifts, extents = {}, dict(term.extents)
    windows = zip(
        term.indices,
        tracer.shape(op.operands[0]),
        *(tracer.mixed(op, name) for name in ("offsets", "sizes", "strides")),
    )
    for (index, whole, offset, size, stride), kept in zip(windows, kept_axes(op, op.result)):
        if not kept or stride.static != 1 or size != whole and not index.name:
            raise Unsupported("this slice")
        if size != whole:
            shifts[index.name], extents[index.name] = index + offset, size
    return Term(term.indices, term.value.rewrite(shifts), extents)
