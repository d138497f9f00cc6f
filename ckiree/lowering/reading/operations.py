"""What single ops say: their subscripts, their reshapes and their arithmetic."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import linalg

from ckiree.dialects.attributes import from_attribute
from ckiree.dialects.dtypes import ALL, BY_MLIR, I64, DType
from ckiree.lowering.spec.expressions import APPROXIMATE, Apply, Const, Digit, Expr, Load, Poly, converted, digits

Item = TypeVar("Item")

RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.cast", "flow.tensor.reshape")
BITCASTS = ("flow.tensor.bitcast", "iree_tensor_ext.bitcast")
_PURE = (
    "linalg.",
    "tensor.",
    "arith.",
    "math.",
    "affine.apply",
    "flow.tensor.reshape",
    "flow.tensor.empty",
    *BITCASTS,
    "util.assume",
    "scf.",
    "iree_linalg_ext.",
)
_LARGEST_WINDOW = 25
_STORED = {dtype.mlir for dtype in ALL}
_WIDENINGS = ("arith.extf", "arith.sitofp", "arith.uitofp", "arith.extsi", "arith.extui")
_INDEX_ARITHMETIC = {"arith.addi": Poly.__add__, "arith.subi": Poly.__sub__, "arith.muli": Poly.__mul__}


class Unsupported(Exception):
    """The IR is valid, but no schedule fits it."""


def producer(value: ir.Value) -> Any:
    """The op that defines `value`, or None for an argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def walk(op: Any) -> Iterator[Any]:
    yield op.operation
    for region in op.regions:
        for block in region:
            for inner in block:
                yield from walk(inner)


def inputs_of(op: Any) -> list[ir.Value]:
    """Its operands, and all that its regions use."""
    return [operand for inner in walk(op) for operand in inner.operands]


def users_of(value: ir.Value, block: ir.Block) -> list[Any]:
    """The ops of a block that use a value, themselves or in their regions."""
    users = []
    for use in value.uses:
        user = use.owner.operation
        while user.block != block:
            user = user.parent.operation
        users.append(user)
    return users


def in_order_of_need(items: Iterable[Item], needs: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """The items in their order, but that each is moved up before the first that needs it."""
    done: dict[Item, None] = {}
    for item in items:
        path = [item]
        while path:
            if missing := [each for each in needs(path[-1]) if each not in done]:
                path.append(missing[0])
            else:
                done[path.pop()] = None
    return list(done)


def is_pure(op: Any) -> bool:
    """Whether it may be dropped with its results."""
    return all(each.name.startswith(_PURE) for each in walk(op))


def may_be_root(op: Any) -> bool:
    """Whether `op` is a loop or combines elements. Others, such as a reduction over no axis, must be marked."""
    is_marked = "ck.reduction" in op.attributes or "ck.elementwise" in op.attributes
    return op.name == "scf.for" or reduces(op) or is_marked and is_structured(op)


def dtype_of(value: ir.Value) -> DType:
    name = str(value.type.element_type if isinstance(value.type, ir.RankedTensorType) else value.type)
    if name not in BY_MLIR:
        raise Unsupported(f"the type {name}")
    return BY_MLIR[name]


def is_scalar_op(op: Any) -> bool:
    return op.name.startswith(("arith.", "math.")) and len(op.results) == 1


def is_zero(value: ir.Value) -> bool:
    """Whether it is a constant 0, or a tensor that is filled with one."""
    op = producer(value)
    if op is not None and op.name == "linalg.fill":
        return is_zero(op.operands[0])
    constant = op.attributes["value"] if op is not None and op.name == "arith.constant" else None
    if isinstance(constant, ir.DenseElementsAttr):
        constant = constant.get_splat_value() if constant.is_splat else None
    return getattr(constant, "value", None) == 0


def only_moves(op: Any, conversions: Collection[str] = ()) -> bool:
    """Whether a linalg op copies, permutes or broadcasts its first operand, and at most converts it in these ways."""
    body = op.regions[0].blocks[0]
    value = body.arguments[0]
    for each in body:
        if each.name not in (*conversions, "linalg.yield") or list(each.operands) != [value]:
            return False
        value = each.results[0] if each.results else value
    return True


def is_view(op: Any) -> bool:
    """Whether a kernel reads its result as cheaply from its first operand."""
    is_copy = is_structured(op) and len(op.operands) == 2 and not reduces(op) and only_moves(op, ["arith.extf"])
    return is_copy or op.name in (*RESHAPES, "tensor.extract_slice")


def window_of(op: Any) -> dict[str, int]:
    """The loops of a pooling op's window and their sizes, if it is small enough to be unrolled."""
    if not is_structured(op) or len(op.operands) != 3 or any(name.startswith("ck.") for name in op.attributes):
        return {}
    start, reads_window = producer(op.operands[2]), any(True for _ in op.regions[0].blocks[0].arguments[1].uses)
    if len(op.results) != 1 or reads_window or not start or start.name != "linalg.fill" or not reduces(op):
        return {}
    with suppress(Unsupported):
        _, window, result = subscripts(op) or []
        sizes = dict(zip((index.name for index in window), op.operands[1].type.shape if window else ()))
        names = [*sizes, *(index.name for index in result)]
        is_whole = all(names) and len({*names}) == len(names) == linalg.get_indexing_maps(op)[0].value.n_dims
        if is_whole and all(size > 0 for size in sizes.values()) and math.prod(sizes.values()) <= _LARGEST_WINDOW:
            return sizes
    return {}


def is_storable(tensor: ir.Value) -> bool:
    """Whether a kernel can take it as a buffer. How IREE stores indices depends on the target."""
    return isinstance(tensor.type, ir.RankedTensorType) and str(tensor.type.element_type) in _STORED


def is_structured(op: Any) -> bool:
    """Whether `op` is a linalg op on tensors, with indexing maps and a body."""
    return op.name.startswith("linalg.") and bool(op.results) and linalg.get_indexing_maps(op) is not None


def reduces(op: Any) -> bool:
    return is_structured(op) and not list(linalg.get_indexing_maps(op))[-1].value.is_permutation


def destination_number(result: ir.Value) -> int:
    """The operand that a result of a linalg op or a loop starts from."""
    op = producer(result)
    return len(op.operands) - len(op.results) + result.result_number


def polynomials(map_: ir.AffineMap, operands: Sequence[Poly]) -> list[Poly]:
    """An affine map's results. Only sizes are divided, since an index may be negative."""

    def polynomial(expr: Any) -> Poly:
        if isinstance(expr, ir.AffineDimExpr | ir.AffineSymbolExpr):
            return operands[expr.position + map_.n_dims * isinstance(expr, ir.AffineSymbolExpr)]
        if isinstance(expr, ir.AffineConstantExpr):
            return Poly.of(expr.value)
        left, right = polynomial(expr.lhs), polynomial(expr.rhs)
        if isinstance(expr, ir.AffineAddExpr | ir.AffineMulExpr):
            return left + right if isinstance(expr, ir.AffineAddExpr) else left * right
        if not left.is_size or (right.static or 0) < 1:
            raise Unsupported(f"the subscript {expr}")
        if isinstance(expr, ir.AffineModExpr):
            return left % right
        return (left + (right - 1 if isinstance(expr, ir.AffineCeilDivExpr) else 0)) // right

    return list(map(polynomial, map_.results))


def subscripts(op: Any) -> list[list[Poly]] | None:
    """For each operand of a linalg op, its indices in terms of the loops d0, d1..."""
    if not is_structured(op):
        return None
    maps = [each.value for each in linalg.get_indexing_maps(op)]
    if any(each.n_symbols for each in maps):
        raise Unsupported("a subscript with symbols")
    loops = [Poly.of(f"d{number}") for number in range(maps[0].n_dims)]
    return [polynomials(each, loops) for each in maps]


def repeats_a_loop(indices: Sequence[Poly]) -> bool:
    names = [name for index in indices for name in index.names]
    return len(set(names)) < len(names)


def loops_from(op: Any, operand: int, indices: Sequence[Poly]) -> dict[str, Poly] | None:
    """A linalg op's loops, if one operand's `indices` give them all."""
    loops = {index.name: value for index, value in zip((subscripts(op) or [])[operand], indices) if index.name}
    return loops if len(loops) == len(indices) == linalg.get_indexing_maps(op)[0].value.n_dims else None


def flat_index(indices: Sequence[Poly], sizes: Sequence[Poly]) -> Poly:
    flat = Poly()
    for index, size in zip(indices, sizes):
        flat = flat * size + index
    return _rejoined(flat)


def _rejoined(flat: Poly) -> Poly:
    """Adjacent digits of one index as one, so that a reshape and its inverse leave no division behind."""
    alone = [(each[0], scale) for each, scale in flat.terms if len(each) == 1 and isinstance(each[0], Digit)]
    for (high, high_scale), (low, scale) in permutations(alone, 2):
        if high.index == low.index and high.unit == low.unit * low.size and Poly.of(high_scale) == low.size * scale:
            size = high.size * low.size
            whole = low.index if (low.unit.static, size.static) == (1, 0) else Poly.of(Digit(low.index, low.unit, size))
            return _rejoined(flat - Poly.of(high) * high_scale + (whole - Poly.of(low)) * scale)
    return flat


def flattened(indices: Sequence[Poly], sizes: Sequence[Poly], groups: list[list[int]]) -> tuple[Poly, ...]:
    """An index for each group of axes."""
    return tuple(flat_index([indices[axis] for axis in group], [sizes[axis] for axis in group]) for group in groups)


def unflattened(indices: Sequence[Poly], sizes: Sequence[Poly], groups: list[list[int]]) -> tuple[Poly, ...]:
    """The inverse of `flattened`. No groups at all stand for axes of size 1."""
    parts = (digits(index, {str(axis): sizes[axis] for axis in group}) for index, group in zip(indices, groups))
    return tuple(index for part in parts for index in part.values()) or (Poly(),) * len(sizes)


def reassociation(op: Any) -> list[list[int]]:
    return from_attribute(op.attributes["reassociation"])


def kept_axes(op: Any, part: ir.Value) -> list[bool]:
    """Which axes of a slice op's larger tensor its smaller one has. Of axes of size 1, it drops the outer ones."""
    remaining, kept = list(part.type.shape)[::-1], []
    for size in list(op.attributes["static_sizes"])[::-1]:
        kept.append(bool(remaining) and remaining[0] == size)
        remaining = remaining[kept[-1] :]
    return kept[::-1]


def _is_block_number(index: Poly, length: Poly) -> bool:
    """Whether a quotient is that of loops' indices by a number, which is the same for a whole vector of them."""
    is_small = index.indices and all(scale == 1 and len(factors) == 1 for factors, scale in index.terms)
    return bool(is_small and not index.find(Apply) and not index.find(Load) and 0 < (length.static or 0) < 2**30)


def apply(op: Any, arguments: Sequence[Expr]) -> Expr:
    """An arith or math op on expressions. Index arithmetic stays polynomial."""
    dtype, is_index = dtype_of(op.result), isinstance(op.result.type, ir.IndexType)
    if dtype.is_packed or op.name not in _WIDENINGS and any(each.dtype.is_packed for each in arguments):
        raise Unsupported(f"{op.name} on numbers of 4 bits")
    if op.name == "arith.constant":
        value = op.attributes["value"]
        number = (value.get_splat_value() if isinstance(value, ir.DenseElementsAttr) else value).value
        return Poly.of(int(number)) if is_index else Const(number, dtype)
    if is_index and op.name in _INDEX_ARITHMETIC:
        return _INDEX_ARITHMETIC[op.name](*map(Poly.of, arguments))
    if is_index and op.name == "arith.divui" and _is_block_number(*map(Poly.of, arguments)):
        return Poly.of(arguments[0]) // Poly.of(arguments[1])
    if op.name in ("arith.extf", "arith.truncf", "arith.sitofp", "arith.fptosi", "arith.extsi", "arith.index_cast"):
        return Poly.of(converted(arguments[0], I64)) if is_index else converted(arguments[0], dtype)
    attributes = tuple((name, str(op.attributes[name])) for name in ("predicate",) if name in op.attributes)
    if op.name == "arith.divf" and "afn" in str(op.attributes["fastmath"]):
        attributes = APPROXIMATE
    result = Apply(op.name, dtype, tuple(arguments), attributes)
    return Poly.of(result) if is_index else result
