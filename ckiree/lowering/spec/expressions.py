"""Scalar expressions read from linalg: what each element of an operand or a result is, apart from any schedule."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, reduce
from typing import Any, TypeVar, dataclass_transform

from ckiree.dialects.dtypes import BOOL, I64, DType
from ckiree.dialects.values import HostSize, Value
from ckiree.runtime.formulas import FUNCTIONS

Same = TypeVar("Same")


class Node:
    """An immutable tree whose branches may be shared. Names in it stand for loop indices and run-time sizes."""

    @cached_property
    def parts(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]

    @cached_property
    def children(self) -> tuple[Node, ...]:
        return tuple(nodes_in(self.parts))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(child.names for child in self.children))

    @cached_property
    def is_size(self) -> bool:
        """Whether the host can compute it from the run-time sizes, whose names are "buffer.axis"."""
        return False

    @cached_property
    def indices(self) -> frozenset[str]:
        """The names that are no run-time sizes."""
        return frozenset(name for name in self.names if not Name(name).is_size)

    @cached_property
    def _hash(self) -> int:
        return hash(self.parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        """It remembers its last equal, since comparing shared branches again would take exponential time."""
        if self is not other and self.__dict__.get("_equal", self) is not other:
            if type(self) is not type(other) or hash(self) != hash(other) or self.parts != other.parts:
                return False
            self.__dict__["_equal"] = other
        return True

    @cached_property
    def _distinct(self) -> tuple[Node, ...]:
        """Those below it."""
        return tuple(dict.fromkeys(node for child in self.children for node in (*child._distinct, child)))

    def find(self, kind: type[Same]) -> list[Same]:
        """The distinct nodes of a kind, innermost first."""
        return [node for node in (*self._distinct, self) if isinstance(node, kind)]

    def rewrite(self: Same, changes: Mapping[Any, Any]) -> Same:
        """A copy with names replaced by polynomials or integers, and nodes by other nodes, all at once."""
        done = {(Name(old) if isinstance(old, str) else old): new for old, new in changes.items()}
        names = changes.keys() if all(isinstance(old, str) for old in changes) else None

        def visit(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(visit, item))
            if not isinstance(item, Node) or names is not None and item.names.isdisjoint(names):
                return item
            if item not in done:
                done[item] = item._rebuilt(visit)
            return done[item]

        return visit(self)

    def flattened(self: Same, name: str, sizes: Mapping[str, int | Poly]) -> Same:
        """With one name that counts through those of `sizes`."""
        return self.rewrite(flatten(name, sizes, self))  # type: ignore[attr-defined, arg-type]

    def _rebuilt(self, visit: Callable[[Any], Any]) -> Node:
        return replace(self, **{field.name: visit(part) for field, part in zip(fields(self), self.parts)})  # type: ignore[type-var, arg-type]


def nodes_in(item: Any) -> Iterator[Node]:
    if isinstance(item, Node):
        yield item
    elif isinstance(item, tuple):
        for part in item:
            yield from nodes_in(part)


@dataclass_transform(frozen_default=True, eq_default=False)
def node(cls: type[Same]) -> type[Same]:
    return dataclass(frozen=True, eq=False)(cls)


@node
class Name(Node):
    """A factor of a polynomial that a schedule binds."""

    text: str

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset([self.text])

    @cached_property
    def is_size(self) -> bool:
        return "." in self.text

    def __repr__(self) -> str:
        return self.text


@node
class Derived(Name):
    """A run-time size that follows from others: by one of `FUNCTIONS`, or as "planned" for the second argument."""

    function: str
    arguments: tuple[Poly, ...]
    is_size = True

    @staticmethod
    def of(function: str, *arguments: int | Poly) -> Poly:
        polys = tuple(map(Poly.of, arguments))
        if any(each.static is None for each in polys):
            return Poly.of(Derived("", function, polys))
        return polys[0] if function == "planned" else Poly.of(FUNCTIONS[function](*(each.static for each in polys)))

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(each.names for each in self.arguments))

    def _rebuilt(self, visit: Callable[[Any], Any]) -> Node:
        first, *others = map(visit, self.arguments)
        return first // others[0] if self.function == "quotient" else Derived.of(self.function, first, *others)

    @cached_property
    def _text(self) -> str:
        """Short, since arguments that share their parts would print those again and again."""
        return f"{self.function}_{hashlib.sha256(repr(self.arguments).encode()).hexdigest()[:12]}"

    def __repr__(self) -> str:
        return self._text


@node
class Poly(Node, HostSize):
    """An integer polynomial, such as an offset or a size. Its factors are names, digits or integer expressions.

    One that `is_size` also mixes with a kernel's values.
    """

    terms: tuple[tuple[tuple[Node, ...], int], ...] = ()
    dtype = I64

    @staticmethod
    def of(item: int | str | Node) -> Poly:
        if isinstance(item, Poly):
            return item
        if isinstance(item, Const):
            item = int(item.number)
        if isinstance(item, int):
            return Poly((((), item),) if item else ())
        if isinstance(item, Apply) and item.op in _SIZE_ARITHMETIC and item.dtype == I64:
            arguments = [Poly.of(each) for each in item.arguments]
            if all(each.is_size for each in arguments):
                return _SIZE_ARITHMETIC[item.op](*arguments)
        return Poly((((Name(item) if isinstance(item, str) else item,), 1),))

    @staticmethod
    def _collect(terms: Mapping[tuple[Node, ...], int]) -> Poly:
        present = [(factors, scale) for factors, scale in terms.items() if scale]
        return Poly(tuple(sorted(present, key=repr) if len(present) > 1 else present))

    @staticmethod
    def _sum(polys: Iterable[Poly]) -> Poly:
        total: dict[tuple[Node, ...], int] = {}
        for poly in polys:
            for factors, scale in poly.terms:
                total[factors] = total.get(factors, 0) + scale
        return Poly._collect(total)

    def __add__(self, other: int | Poly) -> Poly:
        return NotImplemented if isinstance(other, Value) else Poly._sum((self, Poly.of(other)))

    def __mul__(self, other: int | Poly) -> Poly:
        if isinstance(other, Value):
            return NotImplemented
        total: dict[tuple[Node, ...], int] = {}
        for (left, scale), (right, other_scale) in itertools.product(self.terms, Poly.of(other).terms):
            factors = tuple(sorted(left + right, key=repr)) if left and right else left + right
            total[factors] = total.get(factors, 0) + scale * other_scale
        return Poly._collect(total)

    def __sub__(self, other: int | Poly) -> Poly:
        return NotImplemented if isinstance(other, Value) else self + Poly.of(other) * -1

    def __rsub__(self, other: int) -> Poly:
        return self * -1 + other

    def __floordiv__(self, divisor: int | Poly) -> Poly:
        """This and `%` are for sizes, and for indices that are not negative."""
        if isinstance(divisor, Value):
            return NotImplemented
        unit = Poly.of(divisor).static
        if not (self.is_size and Poly.of(divisor).is_size):
            return self if unit == 1 else Poly.of(Digit(self, Poly.of(divisor), Poly()))
        if not unit:
            return Derived.of("quotient", self, divisor)
        whole = Poly._collect({each: scale // unit for each, scale in self.terms if scale % unit == 0 or not each})
        return whole + Derived.of("quotient", self - whole * unit, unit)

    def __rfloordiv__(self, dividend: int) -> Poly:
        return Poly.of(dividend) // self

    def __mod__(self, divisor: int | Poly) -> Poly:
        if isinstance(divisor, Value):
            return NotImplemented
        if divisor == 1 or self.is_size and Poly.of(divisor).is_size:
            return self - self // divisor * divisor
        return Poly.of(Digit(self, Poly.of(1), Poly.of(divisor)))

    def __rmod__(self, dividend: int) -> Poly:
        return Poly.of(dividend) % self

    __radd__, __rmul__ = __add__, __mul__

    def applied(self, function: str, *others: Any) -> Poly:
        return Derived.of(function, self, *others)

    @cached_property
    def is_size(self) -> bool:
        return all(each.is_size for each in self.children)

    @cached_property
    def static(self) -> int | None:
        """The value, if nothing in it varies."""
        return None if self.children else dict(self.terms).get((), 0)

    @property
    def factor(self) -> Node | None:
        """The one factor, if that is all there is."""
        return self.children[0] if len(self.children) == 1 and self.terms == ((self.children, 1),) else None

    @property
    def name(self) -> str:
        """The one name, if that is all there is."""
        return self.factor.text if isinstance(self.factor, Name) else ""

    def stride(self, name: str) -> Poly:
        """The change from `name` = 0 to `name` = 1."""
        return self.rewrite({name: 1}) - self.rewrite({name: 0})

    def linear_in(self, names: Collection[str]) -> tuple[Poly, dict[str, Poly]] | None:
        """The value where all `names` are 0, and the stride of each, if these tell all that the names do."""
        origin, strides = self.rewrite(dict.fromkeys(names, 0)), {name: self.stride(name) for name in names}
        is_sum = self == sum((stride * Poly.of(name) for name, stride in strides.items()), origin)
        return (origin, strides) if is_sum and all(each.names.isdisjoint(names) for each in strides.values()) else None

    def multiple(self, known: Mapping[str, int] | None = None) -> int:
        """A number that always divides the value, given `known` divisors of names. It is 0 for the value 0."""

        def divisor(factor: Node) -> int:
            if isinstance(factor, Digit):
                return (
                    math.gcd(factor.index.multiple(known), factor.size.multiple(known))
                    if factor.unit.static == 1
                    else 1
                )
            return factor.of if isinstance(factor, Multiple) else (known or {}).get(getattr(factor, "text", ""), 1)

        return math.gcd(*(scale * math.prod(map(divisor, factors)) for factors, scale in self.terms))

    def _rebuilt(self, visit: Callable[[Any], Any]) -> Poly:
        products = (
            math.prod((Poly.of(visit(each)) for each in factors), start=Poly.of(scale)) for factors, scale in self.terms
        )
        return Poly._sum(products)

    @cached_property
    def _text(self) -> str:
        return " + ".join("*".join([str(scale), *map(repr, factors)]) for factors, scale in self.terms) or "0"

    def __repr__(self) -> str:
        return self._text


Extent = int | Poly  # A size, which is a polynomial only if it is not static.

_SIZE_ARITHMETIC: dict[str, Callable[[Poly, Poly], Poly]] = {
    "arith.addi": Poly.__add__,
    "arith.subi": Poly.__sub__,
    "arith.muli": Poly.__mul__,
    "arith.divsi": lambda size, unit: size.applied("max", 0) // unit - (0 - size).applied("max", 0) // unit,
    "arith.remui": Poly.__mod__,
    **dict.fromkeys(("arith.divui", "arith.floordivsi"), Poly.__floordiv__),
    **dict.fromkeys(("arith.ceildivui", "arith.ceildivsi"), lambda size, unit: (size + unit - 1) // unit),
    **dict.fromkeys(("arith.maxui", "arith.maxsi"), lambda size, other: size.applied("max", other)),
    **dict.fromkeys(("arith.minui", "arith.minsi"), lambda size, other: size.applied("min", other)),
}


@node
class Digit(Node):
    """index // unit % size: one coordinate of a flattened index. A size of 0 leaves it unwrapped."""

    index: Poly
    unit: Poly
    size: Poly
    dtype = I64


def digits(index: str | Poly, sizes: Mapping[str, int | Poly]) -> dict[str, Poly]:
    """The row-major coordinates of `index`, for `rewrite`."""
    result = {name: Poly() for name in sizes}
    moving = [name for name, size in sizes.items() if Poly.of(size).static not in (0, 1)]
    unit = Poly.of(1)
    for name in reversed(moving):
        size = Poly.of(0 if name == moving[0] else sizes[name])
        result[name] = Poly.of(index if len(moving) == 1 else Digit(Poly.of(index), unit, size))
        unit *= sizes[name]
    return result


def flatten(name: str, sizes: Mapping[str, int | Poly], *users: Node) -> dict[str, Poly]:
    """Like `digits`, but neighbours that all `users` index as one axis stay one, so that they need no division."""
    polys = [poly for user in users for poly in user.find(Poly)]

    def adjacent(outer: str, inner: str) -> bool:
        as_one = {outer: Poly(), inner: Poly.of(outer) * merged[inner] + Poly.of(inner)}
        return all(poly.rewrite(as_one) == poly for poly in polys if poly.names & {outer, inner})

    merged: dict[str, Poly] = {}
    for outer, size in reversed(list(sizes.items())):
        inner = next(reversed(merged), None)
        if Poly.of(size).static == 1:
            continue
        if inner and adjacent(outer, inner):
            merged[inner] *= size
        else:
            merged[outer] = Poly.of(size)
    return dict.fromkeys(sizes, Poly()) | digits(name, dict(reversed(merged.items())))


@node
class Multiple(Node):
    """An index that the IR promises to be a multiple of a number."""

    index: Poly
    of: int
    dtype = I64


@node
class Const(Node):
    number: float
    dtype: DType

    def __eq__(self, other: Any) -> bool:
        """Python would take -0.0 for 0.0."""
        return super().__eq__(other) and math.copysign(1, self.number) == math.copysign(1, other.number)

    __hash__ = Node.__hash__


@node
class Load(Node):
    """The element at `offset` in a buffer. A `wide` buffer may need 64-bit offsets."""

    buffer: str
    dtype: DType
    offset: Poly
    wide: bool = False

    def _rebuilt(self, visit: Callable[[Any], Any]) -> Load:
        return replace(self, buffer=visit(Buffer(self.buffer)).name, offset=visit(self.offset))


@node
class Buffer(Node):
    """Lets `rewrite` rename the buffers of loads."""

    name: str


@node
class Sum(Node):
    """A finished reduction, which the schedule supplies: the `slot`-th that an output element needs."""

    slot: int
    dtype: DType
    at: tuple[Poly, ...] = ()  # Which element of the reduction, while the module is being read.


@node
class Apply(Node):
    """An op of the arith or math dialect, with its attributes as text."""

    op: str
    dtype: DType
    arguments: tuple[Expr, ...]
    attributes: tuple[tuple[str, str], ...] = ()


# The attributes of a logistic's quotient that may be a little off.
APPROXIMATE = (("fastmath", "#arith.fastmath<afn>"),)
PIECES = ("first piece", "second piece")  # The ops for two bf16 numbers whose sum is nearly an f32.


@node
class Span(Node):
    """The sum of `value`, in order, as a name runs from `start` up to `end`."""

    name: str
    start: Poly
    end: Poly
    value: Expr
    dtype: DType


Expr = Poly | Const | Load | Sum | Apply | Span


def converted(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Apply("convert", dtype, (value,))


def added(left: Expr, right: Expr) -> Expr:
    return Apply(adder(left.dtype), left.dtype, (left, converted(right, left.dtype)))


def adder(dtype: DType) -> str:
    return "arith.addf" if dtype.is_float else "arith.addi"


def in_range(index: Poly, size: int | Poly) -> Expr:
    """Whether 0 <= index < size."""
    return Apply("within", BOOL, (index, Poly.of(size)))


def both(left: Expr | None, right: Expr | None) -> Expr | None:
    """The conjunction of two conditions, where None is true."""
    return Apply("arith.andi", BOOL, (left, right)) if left and right else left or right


def all_of(conditions: Sequence[Expr]) -> Expr | None:
    return reduce(both, conditions, None)


@node
class Operand(Node):
    """A factor of a contraction: `value` where `guard` holds, else zero. With the guard false, nothing may be read."""

    value: Expr
    guard: Expr | None = None
    # If known: the buffer has so many rows of this length, and no run along the operand's contiguous axis leaves one.
    table: tuple[int, int] | None = None

    @staticmethod
    def of(value: Expr) -> Operand:
        """Splits off a choice between a load and zero, such as a gather's range check."""
        if isinstance(value, Apply) and value.op == "arith.select":
            guard, chosen, otherwise = value.arguments
            if isinstance(chosen, Load) and otherwise == Const(0, value.dtype) and chosen not in guard.find(Load):
                return Operand(chosen, guard)
        return Operand(value)

    @property
    def plain(self) -> Load | None:
        """The load, if the operand is a copy of memory."""
        return self.value if isinstance(self.value, Load) else None
