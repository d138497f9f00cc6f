"""Reads a whole function, without changing it: the ops that have a schedule as specs, and why the others have none."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir

from ckiree.dialects import attributes
from ckiree.dialects.tile import Tile
from ckiree.errors import TileError
from ckiree.lowering.reading.buffers import Buffers
from ckiree.lowering.reading.conv import read_conv
from ckiree.lowering.reading.elementwise import read_elementwise, read_tensor
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.reading.gemm import read_gemm
from ckiree.lowering.reading.groups import read_groups
from ckiree.lowering.reading.layouts import following
from ckiree.lowering.reading.operations import (
    RESHAPES,
    Unsupported,
    in_order_of_need,
    inputs_of,
    is_pure,
    may_be_root,
    producer,
    repeats_a_loop,
    subscripts,
    walk,
    window_of,
)
from ckiree.lowering.reading.product import Product, loop_sizes
from ckiree.lowering.reading.reduction import read_reduction
from ckiree.lowering.reading.sharing import Sharing
from ckiree.lowering.reading.sorting import with_sorts
from ckiree.lowering.reading.tracer import Reach, Tracer
from ckiree.lowering.reading.weights import is_data
from ckiree.lowering.spec.expressions import Name, Poly
from ckiree.lowering.spec.specs import sizes_of

__all__ = ["Reading", "is_data", "line_of", "read_function"]

_WORKLESS = (*RESHAPES, "tensor.empty", "arith.constant")


@dataclass
class Reading:
    """The `matches` are in an order in which they can run."""

    buffers: Buffers
    matches: list[Match] = field(default_factory=list)
    shapes: dict[str, list[Poly]] = field(default_factory=dict)  # Of what the matches write.
    reasons: dict[Any, str] = field(default_factory=dict)  # For ops that were tried.

    @property
    def returned(self) -> list[ir.Value]:
        return list(self.ops()[-1].operands)

    def precedes(self, name: str, match: Match) -> bool:
        """Whether a buffer is sure to be ready before a match runs."""
        op = producer(self.buffers.tensors()[name])
        if name in self.shapes:
            places = {written: number for number, each in enumerate(self.matches) for written in each.writes}
            return places[name] < places[match.writes[0]]
        return op is None or op.name == "arith.constant" or op.is_before_in_block(match.root)

    def is_needed_outside(self, name: str) -> bool:
        """Whether anything but the matches might read a buffer."""
        return self.buffers.tensors()[name] in map(self.buffers.base, self.returned) or bool(self.left_to_iree())

    def left_to_iree(self) -> dict[Any, str]:
        """The ops that must still run, in order, each with the reason."""
        pending, seen = [value for op in self.ops() if not is_pure(op) for value in inputs_of(op)], set()
        left = {op for op in self.ops()[:-1] if not is_pure(op)}
        by_result = {name: match for match in self.matches for name in match.writes}
        tensors = self.buffers.tensors()
        while pending:
            if (value := pending.pop()) in seen or not (op := producer(value)) or op.block != self.buffers.body:
                continue
            seen.add(value)
            if value in self.buffers.written:
                pending += [tensors[name] for name in _needs(by_result[self.buffers.name(value)])]
                continue
            pending += [op.operands[0]] if op.name in RESHAPES else inputs_of(op)
            if op.name not in _WORKLESS and isinstance(value.type, ir.ShapedType):
                left.add(op)
        return {op: self.reasons.get(op) or _reason(op) for op in self.ops() if op in left}

    def add(self, tracer: Tracer, match: Match) -> None:
        tensors = self.buffers.tensors()
        shapes = {name: tracer.shape(tensors[name]) for name in match.writes}
        if not all(isinstance(each, Name) for shape in shapes.values() for size in shape for each in size.children):
            raise Unsupported("a result whose shape is no polynomial in other tensors' shapes")
        self.matches.append(match)
        self.shapes |= shapes
        self.buffers.written.update(tensors[name] for name in match.writes)
        orders = {tensors[name]: tracer.orders.get(tensors[name]) for name in match.writes}
        self.buffers.orders |= {tensor: order for tensor, order in orders.items() if order}

    def ops(self) -> list[Any]:
        return [each.operation for each in self.buffers.body]


def read_function(function: Any, most_buffers: int, *, takes_leftovers: bool) -> Reading:
    """With `takes_leftovers`, ops that join no kernel get their own, if that leaves nothing to IREE."""
    reading = Reading(Buffers(function, most_buffers))
    if len(function.body.blocks) > 1:
        ops = (each.operation for each in reading.buffers.body)
        reading.reasons = dict.fromkeys(ops, "its function has branches")
        return reading
    reading.buffers.survey()
    sharing, absorbed = Sharing(reading.buffers), set[Any]()
    for op in reading.ops():
        is_root, tracer = may_be_root(op) and not window_of(op), Tracer(reading.buffers)
        try:
            if is_root:
                reading.add(tracer, _read_root(tracer, op))
                absorbed.update(_absorbed(reading, op))
            elif op not in absorbed and sharing.is_worth_storing(op):
                _store(reading, op.result)
        except Unsupported as reason:
            if any("ck.tile" in inner.attributes for inner in walk(op)):
                raise TileError(f"{op.name} has a ck.tile, but no schedule can take {reason}") from None
            reading.reasons[op] = f"no schedule takes {reason}"
    if takes_leftovers and reading.reasons.keys().isdisjoint(reading.left_to_iree() if reading.reasons else ()):
        _take_leftovers(reading)
    reading.matches = _in_running_order(with_sorts(reading.matches, reading.buffers))
    return reading


def _absorbed(reading: Reading, root: Any) -> set[Any]:
    """The ops after the root that the last match's results come from."""
    tensors, found = reading.buffers.tensors(), set()
    pending = [tensors[name] for name in reading.matches[-1].writes]
    while pending:
        op = producer(pending.pop())
        if op is not None and op not in found and root.is_before_in_block(op):
            found.add(op)
            pending += op.operands
    return found


def _store(reading: Reading, tensor: ir.Value) -> None:
    tracer = Tracer(reading.buffers, Reach.ALL)
    reading.add(tracer, read_tensor(tracer, tensor))


def line_of(op: Any) -> int | None:
    found = re.search(r":(\d+):\d+", str(op.location))
    return int(found[1]) if found else None


def _read_root(tracer: Tracer, op: Any) -> Match:
    if op.name == "scf.for":
        return read_groups(tracer, op)
    if "ck.elementwise" in op.attributes and "ck.tile" not in op.attributes:
        return read_elementwise(tracer, op)
    maps = subscripts(op) or []
    if repeats_a_loop(maps[-1]):
        raise Unsupported("an op that writes only a diagonal")
    try:
        if "ck.reduction" not in op.attributes or "ck.tile" in op.attributes:
            product = Product.read(tracer, op)
            return (read_gemm if all(index.name for each in maps for index in each) else read_conv)(product)
    except Unsupported:
        # A contraction's tile cannot steer a reduction, so the reason that matters is this one.
        if isinstance(tile := attributes.read(op.attributes, "ck.tile"), dict) and tile.keys() & vars(Tile()):
            raise
    sizes = loop_sizes(tracer, op)
    with suppress(Unsupported):
        tracer.walk = following(tracer.element(op.operands[0], maps[0]), sizes)
    return read_reduction(tracer, op)


def _take_leftovers(reading: Reading) -> None:
    """Each tensor that a match reads or the function returns, and that is not in memory yet, gets a match."""
    buffers, before = reading.buffers, (list(reading.matches), set(reading.buffers.written))
    tensors = buffers.tensors()
    pending = [*reading.returned, *(tensors[name] for match in reading.matches for name in _needs(match))]
    while pending:
        tensor = buffers.base(pending.pop())
        if (op := producer(tensor)) is None or tensor in buffers.written or is_data(op):
            continue
        try:
            _store(reading, tensor)
        except Unsupported as reason:
            reading.reasons[op] = f"no schedule takes {reason}"
            break
        pending += [buffers.tensors()[name] for name in _needs(reading.matches[-1])]
    if reading.left_to_iree():
        reading.matches, buffers.written = before


def _needs(match: Match) -> list[str]:
    """The buffers whose contents or sizes it takes."""
    sizes = (name.partition(".")[0] for name in sizes_of(match.spec))
    return [*match.reads, *sizes, *filter(None, [match.initial])]


def _in_running_order(matches: list[Match]) -> list[Match]:
    """By their roots' places, unless a match needs what a later root's writes."""
    place = {each.operation: number for number, each in enumerate(matches[0].root.block)} if matches else {}
    writer = {name: number for number, match in enumerate(matches) for name in match.writes}
    needs = {number: [writer[name] for name in _needs(match) if name in writer] for number, match in enumerate(matches)}
    by_place = sorted(needs, key=lambda number: place[matches[number].root])
    return [matches[number] for number in in_order_of_need(by_place, needs.__getitem__)]


def _reason(op: Any) -> str:
    if not is_pure(op):
        return "it may have side effects"
    return "it joins no contraction or reduction"
