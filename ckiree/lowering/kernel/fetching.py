"""Splits the reading of a vector in two, so that its loads are in flight long before it is computed from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects import nibbles
from ckiree.dialects.dtypes import BF16, F16, I8, I32
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Value
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Node, Poly
from ckiree.lowering.spec.strides import sharers, step, vector_width

Raw = list[Value]


@dataclass(frozen=True)
class Fetch:
    """`lanes` steps of `along` in some `values`."""

    values: tuple[Expr, ...]
    along: str
    lanes: int
    given: Load | None = None  # What the caller reads by itself, and adds to the end of what `start` returns.
    shuffled: bool = False  # Whether the values come as by `nibbles.shuffle`. That takes `can_shuffle`.

    @cached_property
    def loads(self) -> list[Load]:
        """Without those that only give an address."""
        indices = {load for value in self.values for poly in value.find(Poly) for load in poly.find(Load)}
        return list(dict.fromkeys(load for value in self.values for load in value.find(Load) if load not in indices))

    @cached_property
    def _own(self) -> list[Load]:
        return [load for load in self.loads if load != self.given]

    def lanes_of(self, load: Load) -> int:
        return 1 if step(load.offset, self.along, self.lanes) == 0 else self.lanes

    @property
    def registers(self) -> int:
        return sum(-(-self.lanes_of(load) * load.dtype.bits // 32) for load in self._own)

    def start(self, scope: Scope, where: Bool = True) -> Raw:
        """As whole words where it can be, since a loop would carry narrower lanes in a register each."""
        raw = []
        for load in self._own:
            value = scope.evaluate(load, along=self.along, lanes=self.lanes_of(load), where=where)
            value = Value(value.ir, I8, value.lanes // 2) if load.dtype.is_packed else value
            raw.append(value.bitcast(I32) if value.lanes * value.dtype.bits % 32 == 0 else value)
        return raw

    def finish(self, scope: Scope, raw: Raw) -> Scope:
        """A scope in which the values can be evaluated with no load."""
        loaded: dict[Node, Value] = {
            load: nibbles.packed(each, load.dtype) if load.dtype.is_packed else each.bitcast(load.dtype)
            for load, each in zip([*self._own, *filter(None, [self.given])], raw)
        }
        scope = replace(scope, hoisted={**scope.hoisted, **loaded})
        decoded = {each: self._decoded(scope, each) for each in self._widenings} if scope.target.is_cuda else {}
        return replace(scope, hoisted={**scope.hoisted, **decoded})

    @cached_property
    def _widenings(self) -> list[Apply]:
        """Of 4-bit numbers to floats, each with the subtraction of a zero point if that follows it."""
        applies = [each for value in self.values for each in value.find(Apply)]
        widenings = [
            each
            for each in applies
            if isinstance(load := each.arguments[0], Load) and load.dtype.is_packed and each.dtype.is_float
            if self.lanes_of(load) % nibbles.PER_WORD == 0
        ]
        return widenings + [each for each in applies if each.arguments[0] in widenings and self._takes_zero(each)]

    def _takes_zero(self, item: Apply) -> bool:
        widened, zero = item.arguments[0], item.arguments[-1]
        if item.op != "arith.subf" or not isinstance(widened, Apply) or widened.op != "arith.uitofp":
            return False
        if isinstance(zero, Const):
            return zero.number in range(-128, 128)
        is_byte = isinstance(zero, Apply) and zero.op == "convert" and zero.arguments[0].dtype == I8
        return is_byte and step(zero, self.along, self.lanes) == 0

    @property
    def can_shuffle(self) -> bool:
        """Whether all that differs between the lanes is widened from 4 bits."""
        running = {load for load in self.loads if self.lanes_of(load) > 1}
        users = [each for value in self.values for each in value.find(Apply) if not running.isdisjoint(each.arguments)]
        indices = (each for each in _outside_loads(self.values) if isinstance(each, Poly))
        reads_lane = any(step(each, self.along, self.lanes) != 0 for each in indices)
        return bool(users) and set(users) <= set(self._widenings) and not reads_lane

    def _decoded(self, scope: Scope, item: Apply) -> Value:
        widening, *zero = item.arguments if item.op == "arith.subf" else [item]
        assert isinstance(widening, Apply)
        source, dtype = widening.arguments[0], F16 if item.dtype == F16 else BF16
        pairs = nibbles.in_pairs(
            Value(scope.hoisted[source].ir, I8, self.lanes // 2).bitcast(I32),
            source.dtype,
            dtype,
            signed=widening.op == "convert",
            zero=scope.convert(scope.evaluate(zero[0]), dtype) if zero else None,
            shuffled=self.shuffled,
        )
        return scope.convert(pairs, item.dtype)


def _outside_loads(items: Sequence[Node]) -> Iterator[Node]:
    for item in items:
        yield item
        if isinstance(item, Apply):
            yield from _outside_loads(item.arguments)


def stream_of(value: Expr, along: str, extent: Poly) -> tuple[Load, int] | None:
    """The one load that runs along a name, and its widest vector, if all others are the same for that whole vector."""
    loads = Fetch((value,), along, 1).loads
    running = [load for load in loads if along in load.names and step(load.offset, along, 2) != 0]
    if len(running) != 1 or sharers(running[0]) > 1:
        return None
    lanes = vector_width(running[0].offset, along, extent, VECTOR_BYTES * 8 // running[0].dtype.bits)
    while lanes > 1 and any(step(load.offset, along, lanes) != 0 for load in loads if load not in running):
        lanes //= 2
    return running[0], lanes
