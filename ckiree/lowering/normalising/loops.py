"""Brings the ops inside loops and branches to where the reader looks: the top of a function."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func

from ckiree.lowering.normalising.building import body_of, clone, made_by, replace_op, yields_of
from ckiree.lowering.reading.groups import is_grouped_gemm
from ckiree.lowering.reading.operations import inputs_of, producer, reduces, walk

_MOST_UNROLLED = 64  # Contractions and reductions, in all trips.
_CHEAP = ("arith.constant", "tensor.empty", "linalg.fill")  # A function gets its own copy of these.


def open_regions(function: Any) -> None:
    """A short loop is unrolled. The body of another, or of a branch, becomes a function, which IREE inlines again."""
    pending = [each.operation for each in function.entry_block]
    while pending:
        op = pending.pop()
        if op.name not in ("scf.for", "scf.if", "scf.while") or not (roots := sum(map(reduces, walk(op)))):
            continue
        if op.name == "scf.for" and is_grouped_gemm(function, op):
            continue
        if (trips := _trips(op)) is not None and len(trips) * roots <= _MOST_UNROLLED:
            pending += _unroll(op, trips)
            continue
        for block in (block for region in op.regions for block in region):
            if any(reduces(each) for inner in block for each in walk(inner)):
                open_regions(_outlined(block, function))


def _trips(op: Any) -> range | None:
    bounds: list[Any] = (
        [made_by(each, "arith.constant") for each in op.operands[:3]] if op.name == "scf.for" else [None]
    )
    if not all(bounds) or "unsignedCmp" in op.attributes:
        return None
    start, end, step = (each.attributes["value"].value for each in bounds)
    return range(start, end, step) if step > 0 else None


def _unroll(loop: Any, trips: range) -> list[Any]:
    """Gives the new ops that have results."""
    (counter, *carried), values, made = body_of(loop).arguments, list(loop.operands)[3:], []
    with ir.InsertionPoint(loop):
        for trip in trips:
            copies = {counter: arith.constant(counter.type, trip), **dict(zip(carried, values))}
            for op in (each.operation for each in list(body_of(loop))[:-1]):
                clone(op, copies)
                made += [producer(copies[each]) for each in op.results[:1]]
            values = [copies.get(each, each) for each in yields_of(loop)]
    replace_op(loop, values)
    return made


def _outlined(block: ir.Block, caller: Any) -> Any:
    *ops, end = (each.operation for each in block)
    inside = {value for op in ops for each in walk(op) for value in _defined_by(each)}
    copied: dict[Any, None] = {}
    arguments: dict[ir.Value, None] = {}

    def capture(value: ir.Value) -> None:
        if op := made_by(value, *_CHEAP):
            for operand in op.operands:
                capture(operand)
            copied[op] = None
        else:
            arguments[value] = None

    for value in (value for op in ops for value in inputs_of(op) if value not in inside):
        capture(value)
    results = list(dict.fromkeys(value for value in end.operands if value in inside))
    symbols = ir.SymbolTable(caller.operation.parent)
    with ir.InsertionPoint(caller):
        signature = ([each.type for each in arguments], [each.type for each in results])
        function = func.FuncOp(f"{caller.name.value}_body", signature, visibility="private")
    symbols.insert(function)  # It makes the name unique.
    with ir.InsertionPoint(function.add_entry_block()):
        copies = dict(zip(arguments, function.arguments))
        for op in (*copied, *ops):
            clone(op, copies)
        func.ReturnOp([copies[each] for each in results])
    with ir.InsertionPoint(end):
        returned = dict(zip(results, func.CallOp(function, list(arguments)).results))
    for number, value in enumerate(end.operands):
        end.operands[number] = returned.get(value, value)
    for op in reversed(ops):
        op.erase()
    return function


def _defined_by(op: Any) -> list[ir.Value]:
    return [*op.results, *(each for region in op.regions for block in region for each in block.arguments)]
