"""Follows a reduction's results forward, through the elementwise ops, slices and reshapes that fuse into its kernel."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from ckiree.lowering.reading.operations import (
    RESHAPES,
    Unsupported,
    apply,
    flattened,
    inputs_of,
    is_pure,
    is_scalar_op,
    is_storable,
    is_view,
    kept_axes,
    loops_from,
    may_be_root,
    producer,
    reassociation,
    reduces,
    subscripts,
    unflattened,
    users_of,
)
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.epilogues import Store
from ckiree.lowering.spec.expressions import Expr, Load, Poly, Sum, converted
from ckiree.lowering.spec.specs import Spec, buffers_of

_MOST_FUSED = 48  # Ops. Expressions are walked by recursion.
_MOST_BUFFERS = 8  # That an epilogue reads. A dispatch also binds its operands, results and scratch.


@dataclass(frozen=True)
class Term:
    """A tensor, or a piece of one, that holds `value` at `indices`, as each name runs over its extent."""

    indices: tuple[Poly, ...]
    value: Expr
    extents: Mapping[str, Poly]

    def store(self, tracer: Tracer, tensor: ir.Value) -> Store:
        place = tracer.place(tensor, self.indices)
        return Store(place, converted(self.value, place.dtype))

    def elements(self) -> Poly:
        return math.prod(self.extents.values(), start=Poly.of(1))


Pieces = dict[ir.Value, list[Term]]  # A tensor has several if it was concatenated.


@dataclass(frozen=True, kw_only=True)
class Match:
    """A spec that does the work of `root` and of the ops around it. It names buffers as `Buffers` does."""

    spec: Spec
    root: Any
    reads: list[str]
    writes: list[str]
    initial: str | None = None  # If the spec writes only part of its result, the buffer that holds the rest.

    @staticmethod
    def of(
        tracer: Tracer, root: Any, spec: Spec, results: Iterable[ir.Value], initial: ir.Value | None = None
    ) -> "Match":
        writes, buffers = [tracer.buffers.name(each) for each in results], buffers_of(spec)
        if len(buffers) > tracer.buffers.most:
            raise Unsupported(f"a kernel that needs more than {tracer.buffers.most} buffers")
        reads = [name for name in buffers if name not in writes]
        return Match(spec=spec, root=root, reads=reads, writes=writes, initial=initial and tracer.buffers.name(initial))


def fusions(tracer: Tracer, root: Any, results: Mapping[ir.Value, Term], most_results: int = 4) -> Iterator[Pieces]:
    """Each way to fuse `root` with what follows it, longest first, as the tensors that it must then store."""
    terms = {value: [term] for value, term in results.items()}
    fused = _consumers(tracer, root, terms)
    while fused:
        needed = _to_store(_without_last_views(fused, tracer))
        if needed and all(value in terms and is_storable(value) for value in needed):
            buffers = {load.buffer for value in needed for term in terms[value] for load in term.value.find(Load)}
            if len(needed) <= most_results and len(buffers) <= _MOST_BUFFERS or len(fused) == 1:
                tracer.orders.clear()
                yield {value: terms[value] for value in needed}
        fused.pop()


def _consumers(tracer: Tracer, root: Any, terms: Pieces) -> list[Any]:
    """The root and the ops that can run in its kernel, whose results are added to `terms`."""
    fused, waiting = [root], {user for value in terms for user in users_of(value, root.block)}
    later = set(root.results) - terms.keys()  # What is not there yet when the kernel runs.
    for op in (each.operation for each in root.block if root.is_before_in_block(each)):
        if not waiting or len(fused) == _MOST_FUSED:
            break
        is_late = may_be_root(op) or not is_pure(op) or not later.isdisjoint(inputs_of(op))
        if op in waiting and not is_late and terms.keys().isdisjoint(inputs_of(op)[len(op.operands) :]):
            with suppress(Unsupported):
                terms.update(zip(op.results, _consume_pieces(tracer, op, terms)))
                waiting.update(user for value in op.results for user in users_of(value, root.block))
                fused.append(op)
        if (is_late or op in waiting) and op != fused[-1]:
            later.update(op.results)
        waiting.discard(op)
    return fused


def _without_last_views(fused: list[Any], tracer: Tracer) -> list[Any]:
    """Whoever reads a wider or a permuted copy gets it as cheaply from the original, which may be stored anyway."""
    kept = fused[:1]
    for op in reversed(fused[1:]):
        is_last = not any(user in kept for value in op.results for user in users_of(value, op.block))
        is_free = bool(tracer.walk) and tracer.buffers.row_major.isdisjoint(op.results)
        if not (is_last and is_free and is_view(op) and op.name != "tensor.extract_slice"):
            kept.insert(1, op)
    return kept


def _to_store(fused: list[Any]) -> list[ir.Value]:
    """The results that other ops use, but for those that they get as cheaply from another such result."""
    users = {value: set(users_of(value, op.block)).difference(fused) for op in fused for value in op.results}
    needed = [value for value in users if users[value]]

    @functools.cache
    def follows(value: ir.Value, views_only: bool) -> bool:
        op = producer(value)
        if (
            op == fused[0]
            or views_only
            and op.name not in (*RESHAPES, "tensor.extract_slice")
            or op.name == "tensor.concat"
        ):
            return False
        return all(each in needed or follows(each, views_only) for each in op.operands if each in users)

    def only_reduced(value: ir.Value) -> bool:
        return all(reduces(user) and len(user.operands) - len(user.results) == 1 for user in users[value])

    return [value for value in needed if not follows(value, not only_reduced(value))]


def _consume_pieces(tracer: Tracer, op: Any, terms: Pieces) -> list[list[Term]]:
    """The pieces of each result."""
    used = {number: terms[operand] for number, operand in enumerate(op.operands) if operand in terms}
    if op.name == "tensor.concat" and len(used) == len(op.operands):
        axis, start, pieces = op.attributes["dim"].value, Poly(), []
        for operand in op.operands:
            for term in terms[operand]:
                moved = (index + start * (number == axis) for number, index in enumerate(term.indices))
                pieces.append(replace(term, indices=tuple(moved)))
            start += tracer.shape(operand)[axis]
        return [pieces]
    counts = set(map(len, used.values()))
    if len(counts) > 1 or counts != {1} and op.name == "tensor.extract_slice":
        raise Unsupported("tensors in different pieces")
    results = (_consume(tracer, op, dict(zip(used, pieces))) for pieces in zip(*used.values()))
    return list(map(list, zip(*results)))


def _consume(tracer: Tracer, op: Any, used: Mapping[int, Term]) -> list[Term]:
    first, term = next(iter(used.items()))
    if any(other.extents != term.extents for other in used.values()):
        raise Unsupported("tensors of different shapes")
    if op.name == "tensor.collapse_shape":
        return [replace(term, indices=flattened(term.indices, tracer.shape(op.operands[0]), reassociation(op)))]
    if op.name == "tensor.expand_shape":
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
            if any(load.offset.find(Sum) for value in values for load in value.find(Load)):
                raise Unsupported("a result that is used as an index")
            return [replace(term, indices=indices[number], value=value) for number, value in zip(outputs, values)]
    raise Unsupported(op.name)


def _slice(tracer: Tracer, op: Any, term: Term) -> Term:
    """A slice moves names and shortens their extents."""
    shifts, extents = {}, dict(term.extents)
    windows = zip(
        term.indices,
        tracer.shape(op.operands[0]),
        *(tracer.mixed(op, name) for name in ("offsets", "sizes", "strides")),
    )
    for (index, whole, offset, size, stride), kept in zip(windows, kept_axes(op, op.result)):
        if not kept or (stride.static or 0) < 1 or size != whole and not index.name:
            raise Unsupported("this slice")
        if size != whole:
            shifts[index.name], extents[index.name] = index * stride + offset, size
    return Term(term.indices, term.value.rewrite(shifts), extents)
