"""What becomes of finished sums: each result is a store or an accumulation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ckiree.lowering.spec.expressions import Apply, Expr, Extent, Load, Node, Operand, Poly, Sum, both, node

TERM, LINE = "term", "line"


@node
class Store(Node):
    """`value`, a function of the finished sums, goes to `place`."""

    place: Load
    value: Expr


@node
class Total(Node):
    """`value`, a function of the finished sums, is combined over all rows, or else over all columns.

    Each tile leaves its part at `place`, numbered LINE. A reduction then combines those in a fixed order.
    """

    place: Load
    value: Expr
    combiner: str
    over_rows: bool
    has_short_runs: bool = False  # As in a reduction.


@node
class Terms(Node):
    """The real products behind a convolution's sum, numbered TERM.

    Kernels also multiply by zeros: of padding, or between groups. Those turn a NaN or an infinity elsewhere into a NaN
    here, so such a sum is taken again from its terms.
    """

    count: Extent
    first: Extent  # Most results have this one.
    product: Operand
    image: Expr | None  # The factor that the results of one pixel and `group` share.
    group: Poly
    has_gaps: bool  # Whether the guard can fail, so that any kernel multiplies by zeros.
    exists: Expr | None = None  # Unless it holds, the sum is no result.

    def given(self, condition: Expr | None) -> Terms:
        return replace(self, exists=both(self.exists, condition))


@node
class Epilogue(Node):
    stores: tuple[Store, ...]
    totals: tuple[Total, ...] = ()
    terms: Terms | None = None

    @staticmethod
    def storing(*places: Load) -> Epilogue:
        """Each sum as it is."""
        return Epilogue(tuple(Store(place, Sum(slot, place.dtype)) for slot, place in enumerate(places)))

    @property
    def place(self) -> Load:
        """That of the first store, whose order in memory kernels follow."""
        return self.stores[0].place

    @property
    def stored_bytes(self) -> int:
        """For each element."""
        return sum(each.place.dtype.bytes for each in self.stores)

    @cached_property
    def loads(self) -> list[Load]:
        """What its values read, apart from indices."""
        values = [each.value for each in (*self.stores, *self.totals)]  # type: ignore[attr-defined]
        indices = {load for value in values for poly in value.find(Poly) for load in poly.find(Load)}
        return list(dict.fromkeys(load for value in values for load in value.find(Load) if load not in indices))

    @property
    def images(self) -> list[Load]:
        """The loads that have an element for each result."""
        return [load for load in self.loads if load.indices >= self.place.indices]

    @property
    def moved_bytes(self) -> int:
        """For each element."""
        return self.stored_bytes + sum(each.dtype.bytes for each in self.images)

    @cached_property
    def rounded(self) -> Epilogue | None:
        """The same, without terms, for sums that come rounded to 16 bits, if it has no other use for them."""
        bare = replace(self, terms=None)
        uses = [each for each in bare.find(Apply) if any(isinstance(operand, Sum) for operand in each.arguments)]
        if len(uses) != 1 or uses[0].op != "convert" or uses[0].dtype.bits != 16 or len(bare.find(Sum)) > 1:
            return None
        rounded = bare.rewrite({uses[0]: Sum(0, uses[0].dtype)})
        return rounded if len(rounded.find(Sum)) == 1 else None

    def mapped(self, change: Callable[[Any], Any]) -> Epilogue:
        return Epilogue(
            tuple(map(change, self.stores)), tuple(map(change, self.totals)), self.terms and change(self.terms)
        )

    def flattened(self, name: str, sizes: Mapping[str, int | Poly]) -> Epilogue:
        """Part by part, so that none is made to divide for the sake of another."""
        return self.mapped(lambda each: each.flattened(name, sizes))
