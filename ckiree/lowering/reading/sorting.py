"""Finds a stable sort among reductions that count. Taken as they are written, those cost the square of their length."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from iree.compiler.dialects import arith

from ckiree.limits import MOST_BUFFERS, MOST_EXPERTS
from ckiree.lowering.reading.buffers import Buffers
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Node, Poly, Sum
from ckiree.lowering.spec.sizes import unplanned
from ckiree.lowering.spec.specs import Reduction, Sort

_OWN, _OTHER = Poly.of("i"), Poly.of("j")
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne} | {
    sign + name: getattr(operator, name) for sign in "su" for name in ("lt", "le", "gt", "ge")
}
_LOGIC = {"arith.andi": operator.and_, "arith.ori": operator.or_, "arith.xori": operator.xor}
_RESIZINGS = ("convert", "arith.trunci", "arith.extui", "arith.index_castui")


def with_sorts(matches: list[Match], buffers: Buffers) -> list[Match]:
    """Ranks become a sort, which later counts of the same keys join, and so does what is put in their order."""
    result: list[Match] = []
    arguments = {buffers.name(each) for each in buffers.body.arguments}
    for match in matches:
        if not (counting := _counting(match)):
            result.append(match)
            continue
        for number, earlier in enumerate(result):
            if isinstance(earlier.spec, Sort) and (joined := _joined(earlier, match, *counting, arguments)):
                result[number] = joined
                break
        else:
            result.append(_ranking(match, *counting) or match)
    return result


def _counting(match: Match) -> tuple[Expr, Epilogue] | None:
    """The term and the stores of a sum over j, for each i."""
    spec = match.spec
    if not isinstance(spec, Reduction) or spec.tile or spec.combiners not in (("arith.addi",), ("arith.addf",)):
        return None
    if len(spec.kept) != 1 or len(spec.reduced) != 1:
        return None
    names = dict(zip([*spec.kept, *spec.reduced], (_OWN, _OTHER)))
    return spec.elements.values[0].rewrite(names), spec.epilogue.rewrite(names)


def _lengths(match: Match) -> list[Poly]:
    assert isinstance(match.spec, Reduction)
    return [Poly.of(size) for size in (match.spec.kept | match.spec.reduced).values()]


def _ranking(match: Match, term: Expr, stores: Epilogue) -> Match | None:
    """Keys must be few, which a minimum without sign shows."""
    assert isinstance(match.spec, Reduction)
    kept, count = _lengths(match)
    for key in (each for each in term.find(Apply) if each.op == "arith.minui" and each.indices == {"i"}):
        largest = next((each.number for each in key.arguments if isinstance(each, Const)), -1)
        pairs = {"keys": (key.rewrite({"i": _OTHER}), key), "places": (_OTHER, _OWN)}
        is_rank = _always(term, pairs, lambda keys, places: int((keys, places) < (0, 0)))
        if is_rank and 0 <= largest <= MOST_EXPERTS and unplanned(kept) == unplanned(count):
            sort = Sort(count=count, key=key, bins=int(largest) + 1, ranks=stores, limits=match.spec.limits)
            return replace(match, spec=sort)
    return None


def _joined(first: Match, match: Match, term: Expr, stores: Epilogue, arguments: set[str]) -> Match | None:
    sort, (kept, count) = first.spec, _lengths(match)
    assert isinstance(sort, Sort)
    if unplanned(count) != unplanned(sort.count):
        return None
    ranks = [each.place.rewrite({"i": _OTHER}) for each in sort.ranks.stores if isinstance(each.value, Sum)]
    is_end = _always(term, {"keys": (sort.key.rewrite({"i": _OTHER}), _OWN)}, lambda keys: int(keys <= 0))
    moved = next(filter(None, (_moved(term, rank) for rank in ranks)), None)
    if is_end and not sort.ends.stores and 0 < (kept.static or 0) <= sort.bins:
        sort = replace(sort, ends=stores, counted=kept.static or 0)
    elif moved and unplanned(kept) == unplanned(count):
        stores = stores.rewrite({Sum(0, moved.dtype): moved})
        sort = replace(sort, order=Epilogue(sort.order.stores + stores.stores))
    else:
        return None
    read = [load.buffer for each in stores.stores for load in each.value.find(Load)]
    reads, writes = list(dict.fromkeys(first.reads + read)), first.writes + match.writes
    if not set(read) <= arguments.union(first.reads) or len(reads + writes) >= MOST_BUFFERS:
        return None
    return replace(first, spec=sort, reads=reads, writes=writes)


def _moved(term: Expr, rank: Load) -> Expr | None:
    """The value, if the term is that where position j has the rank i, and else 0."""
    match term:
        case Apply(op="arith.select", arguments=(test, value, Const(number=0))) if "i" not in value.names:
            return value if _always(test, {"ranks": (rank, _OWN)}, lambda ranks: not ranks) else None
    return None


def _always(term: Expr, pairs: Mapping[str, tuple[Node, Node]], expected: Callable[..., Any]) -> bool:
    """Whether a term only compares these pairs, and is as expected for each sign of their differences."""
    for signs in itertools.product((-1, 0, 1), repeat=len(pairs)):
        known = dict(zip(pairs.values(), signs))
        known |= {(right, left): -sign for (left, right), sign in known.items()}
        if _value(term, known) != expected(**dict(zip(pairs, signs))):
            return False
    return True


def _bare(value: Any) -> Any:
    """Without conversions that keep any size or index as it is."""
    while True:
        if isinstance(value, Poly) and isinstance(value.factor, Apply | Load):
            value = value.factor
        elif (
            isinstance(value, Apply) and value.op in _RESIZINGS and not value.dtype.is_float and value.dtype.bits >= 32
        ):
            if value.arguments[0].dtype.bits < 32:
                return value
            value = value.arguments[0]
        else:
            return value


def _value(term: Any, signs: Mapping[tuple[Node, Node], int]) -> Any:
    """A number, or else what the term comes down to."""
    match term := _bare(term):
        case Const() if not term.dtype.is_float:
            return int(term.number)
        case Apply(op="arith.cmpi") if (pair := tuple(map(_bare, term.arguments))) in signs:
            predicate = arith.CmpIPredicate(int(dict(term.attributes)["predicate"].split()[0]))
            return _COMPARISONS[predicate.name](signs[pair], 0)
        case Apply():
            first, *rest = values = [_value(each, signs) for each in term.arguments]
            if term.op == "arith.select" and isinstance(first, bool):
                return rest[not first]
            if term.op == "arith.extui" and isinstance(first, bool):
                return int(first)
            if term.op in _LOGIC and all(isinstance(each, bool) for each in values):
                return _LOGIC[term.op](*values)
    return term
