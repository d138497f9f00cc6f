"""Reads an `scf.for` around a matrix product on slices as a grouped GEMM."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from ckiree.dialects.tensors import DYNAMIC
from ckiree.lowering.reading.fusion import Match, Pieces, Term, fusions
from ckiree.lowering.reading.gemm import GemmReader
from ckiree.lowering.reading.operations import (
    Unsupported,
    flat_index,
    flattened,
    producer,
    reassociation,
    reduces,
    walk,
)
from ckiree.lowering.reading.product import Product
from ckiree.lowering.reading.tracer import Buffers, Tracer
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Apply, Expr, Load, Poly
from ckiree.lowering.spec.specs import Ragged

_START, _COUNT = Poly.of("start"), Poly.of("count")
_OR_SPARE = "or_spare"  # Carries, beside a value, what stands for it in the rows after the last group.


def is_grouped_gemm(function: Any, loop: Any) -> bool:
    if any("ck.tile" in each.attributes for each in walk(loop)):
        return True  # Or it is an error, which names the reason.
    with suppress(Unsupported):
        return bool(read_groups(Tracer(Buffers(function)), loop))
    return False


def read_groups(tracer: Tracer, loop: Any) -> Match:
    """The loop carries the result, and, if the groups are ragged, the index where the last one ended."""
    body = loop.regions[0].blocks[0]
    ops = [op.operation for op in body]
    first, groups, step = (Poly.of(tracer.scalar(bound)) for bound in loop.operands[:3])
    carried = list(zip(body.arguments[1:], loop.operands[3:], ops[-1].operands, loop.results))
    tensors = [each for each in carried if isinstance(each[0].type, ir.RankedTensorType)]
    starts = [each for each in carried if isinstance(each[0].type, ir.IndexType)]
    counts = isinstance(body.arguments[0].type, ir.IndexType) and (first.static, step.static) == (0, 1)
    if not counts or len(tensors) != 1 or len(starts) > 1 or len(carried) != 1 + len(starts):
        raise Unsupported("a loop that does not build one tensor, a group at a time")
    so_far, initial, updated, result = tensors[0]
    tracer.aliases[so_far] = initial
    tracer.scalars[body.arguments[0]] = Poly.of("g")
    ragged = _read_ragged(tracer, ops, *starts[0][:3]) if starts else None

    roots = list(filter(reduces, ops))
    if len(roots) != 1:
        raise Unsupported("a loop that does not hold exactly one matrix product")
    reader = GemmReader(Product.read(tracer, roots[0]))
    tracer.walk = ()
    needed = next(fusions(tracer, roots[0], reader.result), {})
    if list(map(len, needed.values())) != [1]:
        raise Unsupported("a loop in which the product has several uses")
    term = _inserted(tracer, updated, so_far, {tensor: terms[0] for tensor, terms in needed.items()})
    shape = tracer.shape(result)
    elements = math.prod(shape, start=Poly.of(1))

    by_rows = ragged is not None and list(term.extents.values())[:1] == [_COUNT]
    whole = _covers(term, shape, groups, ragged)
    if not whole:
        _require_disjoint(term, by_rows)
    if has_spare_rows := bool(whole and by_rows):
        term = replace(
            term, value=Apply(_OR_SPARE, term.value.dtype, (term.value, tracer.element(initial, term.indices)))
        )
    if any(True for each in starts for _ in each[3].uses):
        raise Unsupported("a loop whose last index is used")

    def match(needed: Pieces) -> Match:
        gemm = reader.spec(needed, elements, groups)
        if tracer.aliased_reads - {flat_index(term.indices, shape)}:
            raise Unsupported("groups that read one another's results")
        spare = _chosen(gemm.epilogue, 1).stores if has_spare_rows else ()
        gemm = replace(gemm, epilogue=_chosen(gemm.epilogue, 0), ragged=ragged and replace(ragged, spare=spare))
        return Match.of(tracer, loop, gemm, needed, None if whole else initial)

    for needed in fusions(tracer, loop, {result: term}) if whole else ():
        with suppress(Unsupported):
            return match(needed)
    return match({result: [term]})


def _chosen(epilogue: Epilogue, argument: int) -> Epilogue:
    return epilogue.rewrite({each: each.arguments[argument] for each in epilogue.find(Apply) if each.op == _OR_SPARE})


def _read_ragged(tracer: Tracer, ops: list[Any], start: ir.Value, initial: ir.Value, end: ir.Value) -> Ragged:
    """Every kernel clamps the ends, so the clamps that the IR may have are taken off."""
    tracer.scalars[start] = _START
    raw: Expr = tracer.scalar(end)
    limits = [
        tracer.shape(op.operands[0])[axis]
        for op in ops
        if op.name == "tensor.extract_slice"
        for axis, offset in zip(_run_time_axes(op), op.opview.offsets)
        if offset == start
    ]
    while isinstance(clamp := Poly.of(raw).factor, Apply) and clamp.op in ("arith.maxsi", "arith.minsi"):
        raw, bound = sorted(clamp.arguments, key=lambda argument: "g" not in argument.names)
        if clamp.op == "arith.minsi" and not bound.names & {"g", "start"}:
            limits.insert(0, Poly.of(bound))
        elif clamp.op != "arith.maxsi" or bound != _START:
            raise Unsupported("group ends with other clamps than the last end and the size")
    if "start" in raw.names or not limits or Poly.of(tracer.scalar(initial)).static != 0:
        raise Unsupported("groups that do not run from 0 to ends read from a tensor")
    tracer.scalars[end] = _START + _COUNT
    return Ragged(raw, limits[0])


def _run_time_axes(slice_op: Any) -> list[int]:
    return [axis for axis, offset in enumerate(slice_op.attributes["static_offsets"]) if offset == DYNAMIC]


def _inserted(tracer: Tracer, tensor: ir.Value, so_far: ir.Value, product: dict[ir.Value, Term]) -> Term:
    """The product's place in `tensor`, which must be `so_far` with only that part replaced."""
    destinations: list[tuple[ir.Value, list[Poly]]] = []

    def visit(value: ir.Value) -> Term:
        if value in product:
            return product[value]
        op = producer(value)
        if op is None or op.name not in ("tensor.insert_slice", "tensor.collapse_shape"):
            raise Unsupported("a loop that does not insert the product into its result")
        term, sizes = visit(op.operands[0]), tracer.shape(op.operands[0])
        if op.name == "tensor.insert_slice":
            indices = tracer.in_whole(op, op.operands[0], term.indices)
            destinations.append((op.operands[1], indices))
        else:
            indices = list(flattened(term.indices, sizes, reassociation(op)))
        return replace(term, indices=tuple(indices))

    term = visit(tensor)
    if not destinations or destinations[-1][0] != so_far or len({tracer.element(*each) for each in destinations}) > 1:
        raise Unsupported("a loop that moves other parts of its result")
    return term


def _covers(term: Term, shape: list[Poly], groups: Poly, ragged: Ragged | None) -> bool:
    """Whether the groups, and the spare rows after ragged ones, write every element."""
    ranges = {Poly.of(name): extent for name, extent in term.extents.items()} | {Poly.of("g"): groups}
    if ragged:
        rows = next(iter(term.extents))
        ranges[_START + Poly.of(rows)] = ragged.limit if term.extents[rows] == _COUNT else Poly()
    split = sum(bool(index.names & {"g", "start"}) for index in term.indices) == 1
    return split and all(ranges.get(index) == size for index, size in zip(term.indices, shape))


def _require_disjoint(term: Term, by_rows: bool) -> None:
    """Groups run at once, so each must have a place of its own. A table of offsets is taken at its word."""
    from_table = any("g" in load.names for index in term.indices for load in index.find(Load))
    if not (from_table or Poly.of("g") in term.indices or by_rows and any("start" in i.names for i in term.indices)):
        raise Unsupported("groups that may write to the same elements")
