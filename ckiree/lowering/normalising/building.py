"""Builds linalg ops out of the parts of others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg, tensor

from ckiree.dialects.tensors import DYNAMIC, index
from ckiree.lowering.reading.operations import inputs_of, producer, walk
from ckiree.lowering.spec.expressions import Poly

Subscripts = Sequence[Poly]
Indexed = tuple[ir.Value, Subscripts]  # An operand.
Body = Callable[[list[ir.Value], Callable[[str], ir.Value]], Sequence[ir.Value]]  # Takes elements, and loops by name.


def generic(inputs: Sequence[Indexed], outputs: Sequence[Indexed], body: Body, like: Any = None) -> list[ir.Value]:
    """Its loops are those that the subscripts name. It gets the `ck.*` attributes of the op that it is `like`."""
    operands = [*inputs, *outputs]
    loops = sorted(loops_in(each for _, each in operands), key=lambda name: int(name[1:]))

    def affine(subscript: Poly) -> ir.AffineExpr:
        terms = (
            ir.AffineDimExpr.get(loops.index(repr(factors[0]))) * scale if factors else ir.AffineConstantExpr.get(scale)
            for factors, scale in subscript.terms
        )
        return sum(terms, ir.AffineConstantExpr.get(0))

    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(len(loops), 0, list(map(affine, each)))) for _, each in operands]
    kinds = ("parallel" if Poly.of(loop) in outputs[0][1] else "reduction" for loop in loops)
    op = linalg.GenericOp(
        [value.type for value, _ in outputs],
        [value for value, _ in inputs],
        [value for value, _ in outputs],
        ir.ArrayAttr.get(maps),
        ir.ArrayAttr.get([ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in kinds]),
    )
    block = op.regions[0].blocks.append(*(getattr(value.type, "element_type", value.type) for value, _ in operands))
    with ir.InsertionPoint(block):
        linalg.YieldOp(list(body(list(block.arguments), lambda loop: linalg.IndexOp(loops.index(loop)).result)))
    for name in (name for name in (like.attributes if like else ()) if name.startswith("ck.")):
        op.attributes[name] = like.attributes[name]
    return list(op.results)


def loops_in(maps: Iterable[Subscripts]) -> set[str]:
    return {name for subscripts in maps for subscript in subscripts for name in subscript.names}


def body_of(op: Any) -> ir.Block:
    return op.regions[0].blocks[0]


def yields_of(op: Any) -> list[ir.Value]:
    operations = body_of(op).operations
    return list(operations[len(operations) - 1].operands)


def cone(block: ir.Block, values: Iterable[ir.Value]) -> tuple[list[Any], set[ir.Value]]:
    """The block's ops that the values need, in order, and all the values that those need."""
    needed, ops = set(values), []
    for op in reversed([each.operation for each in block]):
        if not needed.isdisjoint(op.results):
            ops.append(op)
            needed.update(inputs_of(op))
    return ops[::-1], needed


def loops_read(ops: Iterable[Any]) -> set[str]:
    return {f"d{op.attributes['dim'].value}" for op in ops if op.name == "linalg.index"}


def replayed(
    op: Any, values: Sequence[ir.Value], known: Mapping[ir.Value, ir.Value], loop: Callable[[str], ir.Value]
) -> list[ir.Value]:
    """Copies of some values of a linalg op's body, at the current insertion point."""
    copies = dict(known)
    for each in cone(body_of(op), [value for value in values if value not in copies])[0]:
        if each.name == "linalg.index":
            copies[each.result] = loop(f"d{each.attributes['dim'].value}")
        else:
            clone(each, copies)
    return [copies.get(value, value) for value in values]


def clone(op: Any, copies: dict[ir.Value, ir.Value]) -> None:
    """At the current insertion point, on the `copies` of its operands. Its results' copies are added to those."""
    new = op.clone().operation
    for inner in walk(new):
        for number, operand in enumerate(inner.operands):
            inner.operands[number] = copies.get(operand, operand)
    copies.update(zip(op.results, new.results))


def sizes_of(value: ir.Value) -> list[Any]:
    return [tensor.dim(value, index(axis)) if size == DYNAMIC else size for axis, size in enumerate(value.type.shape)]


def is_used(value: ir.Value) -> bool:
    return any(True for _ in value.uses)


def made_by(value: ir.Value, *names: str) -> Any:
    """Its producer, if that has one of these names."""
    op = producer(value)
    return op if op is not None and op.name in names else None


def replace_op(op: Any, values: Iterable[ir.Value]) -> None:
    for old, new in zip(op.results, values):
        old.replace_all_uses_with(new)
    op.erase()
