"""Reads what sums nothing over its loops: an op marked `ck.elementwise`, or any tensor that can be traced."""

from typing import Any

from iree.compiler import ir

from ckiree.lowering.reading.fusion import Match, Term
from ckiree.lowering.reading.layouts import following
from ckiree.lowering.reading.operations import Unsupported, dtype_of, producer, subscripts
from ckiree.lowering.reading.product import loop_sizes
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Poly, Span, Sum, all_of, in_range
from ckiree.lowering.spec.specs import Elementwise


def read_elementwise(tracer: Tracer, op: Any) -> Match:
    """The op's body may hold loops that sum."""
    sizes, indices = loop_sizes(tracer, op), (subscripts(op) or [])[-1]
    loops = {name: Poly.of(name) for name in sizes}
    rows, *row_shape = sizes.values() or [Poly()]
    if len(op.results) > 1 or indices != list(loops.values()) or not row_shape or not all(s.static for s in row_shape):
        raise Unsupported("an elementwise op that does not fill one array of rows of a static shape")
    for inner in op.regions[0].blocks[0]:
        if inner.operation.name == "scf.for":
            tracer.scalars[inner.results[0]] = _span(tracer, inner.operation, loops)
    term = Term(tuple(indices), tracer.yielded(op, loops)[0], sizes)
    return Match.of(tracer, op, Elementwise(sizes=sizes, store=term.store(tracer, op.result)), [op.result])


def read_tensor(tracer: Tracer, tensor: ir.Value) -> Match:
    sizes = {f"d{axis}": size for axis, size in enumerate(tracer.shape(tensor))}
    indices, bounds = tuple(map(Poly.of, sizes)), dict[Poly, Poly]()
    value = tracer.element(tensor, indices, bounds)
    tracer.walk = following(value, sizes)
    store = Term(indices, value, sizes).store(tracer, tensor)
    sizes = {f"d{axis}": sizes[f"d{axis}"] for axis in tracer.orders.get(tensor) or range(len(sizes))}
    if any(load.buffer == store.place.buffer for load in store.value.find(Load)):
        raise Unsupported("an op of this kind")
    guard = all_of([in_range(index, size) for index, size in bounds.items()])
    return Match.of(
        tracer, producer(tensor), Elementwise(sizes=sizes or {"d0": Poly.of(1)}, store=store, guard=guard), [tensor]
    )


def _span(tracer: Tracer, loop: Any, known: dict[Any, Any]) -> Expr:
    if len(loop.results) != 1:
        raise Unsupported("a loop with several results")
    body, so_far = loop.regions[0].blocks[0], Sum(-1, dtype_of(loop.result))
    start, end, stride, initial = (tracer.scalar(each, known) for each in loop.operands)
    inside: dict[Any, Any] = known | {body.arguments[0]: Poly.of("j"), body.arguments[1]: so_far}
    match tracer.scalar(list(body)[-1].operands[0], inside):
        case Apply(op="arith.addf", arguments=(first, term)) if first == so_far and not term.find(Sum):
            if Poly.of(stride).static == 1 and initial == Const(0, so_far.dtype) and not term.find(Span):
                return Span("j", Poly.of(start), Poly.of(end), term, so_far.dtype)
    raise Unsupported("a loop that is no plain sum")
