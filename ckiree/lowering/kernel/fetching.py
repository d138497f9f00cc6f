"""Splits the reading of a vector in two, so that its loads are in flight long before it is computed from them."""

from dataclasses import dataclass, replace
from functools import cached_property

from ckiree.dialects import nibbles
from ckiree.dialects.dtypes import I8, I32
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Value
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.spec.expressions import Expr, Load, Node, Poly, step, vector_width
from ckiree.lowering.spec.strides import sharers

Raw = list[Value]


@dataclass(frozen=True)
class Fetch:
    """`lanes` steps of `along` in some `values`."""

    values: tuple[Expr, ...]
    along: str
    lanes: int
    given: Load | None = None  # What the caller reads by itself, and adds to the end of what `start` returns.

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
        return replace(scope, hoisted={**scope.hoisted, **loaded})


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
