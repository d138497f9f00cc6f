"""Parts an element's arithmetic by what a thread must read again for each pixel, and what it can keep."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Node, Sum


@dataclass(frozen=True)
class Parts:
    """In the `values`, further sums stand for the `streams` and then for what is `fixed`."""

    values: tuple[Expr, ...]
    streams: tuple[Load, ...]
    fixed: tuple[Expr, ...]

    @staticmethod
    def of(values: Sequence[Expr], varying: Collection[str], sums: int = 0) -> Parts | None:
        """None if the `varying` names do more than address the loads. The values may have so many `sums` already."""
        streams: dict[Load, None] = {}
        fixed: dict[Expr, None] = {}
        pending, seen = list(reversed(values)), set[Node]()
        while pending:
            if (item := pending.pop()) in seen or isinstance(item, Const | Sum):
                continue
            seen.add(item)
            if item.names.isdisjoint(varying) and not item.find(Sum) and not item.dtype.is_packed:
                fixed[item] = None
            elif isinstance(item, Apply):
                pending += reversed(item.arguments)
            elif isinstance(item, Load) and not item.offset.find(Load) and not item.dtype.is_packed:
                streams[item] = None
            else:
                return None
        slots = {item: Sum(slot, item.dtype) for slot, item in enumerate([*streams, *fixed], sums)}
        return Parts(tuple(each.rewrite(slots) for each in values), tuple(streams), tuple(fixed))

    @property
    def stream_bytes(self) -> int:
        """For each element, as is the next."""
        return sum(each.dtype.bytes for each in self.streams)

    @property
    def fixed_bytes(self) -> int:
        return sum(each.dtype.bytes for each in self.fixed)
