"""Combines a tile's results over its rows or its columns: in each thread, then across lanes, then across warps."""

import math
from collections.abc import Iterable, Sequence

from ckiree.dialects.combiners import identity
from ckiree.dialects.control import loop, when
from ckiree.dialects.values import Int, Value, pack, select, within
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import combined, pairwise_tree
from ckiree.lowering.kernel.epilogue.fragments import Destination, Fragment, Lines, Team
from ckiree.lowering.spec.epilogues import LINE, Total
from ckiree.lowering.spec.expressions import Poly

_WHOLE_WARP = 64  # Lines. With other counts, some lanes may hold none.


def accumulate(block: Block, totals: Sequence[Total], sums: Fragment, destination: Destination, team: Team) -> None:
    parts = (
        across_lanes(block, total, _in_thread(block, total, sums, destination), *_kept_and_folded(total, sums))
        for total in totals
    )
    write_totals(block, totals, parts, sums, destination, team)


def write_totals(
    block: Block,
    totals: Sequence[Total],
    parts: Iterable[list[tuple[Int, Value]]],
    sums: Fragment,
    destination: Destination,
    team: Team,
) -> None:
    """From each warp's `parts` of each. Totals share the team's memory, and its barriers, as far as they fit."""
    team.sync()
    waiting: list[tuple[Total, int]] = []
    used = 0
    for total, lines in zip(totals, parts):
        kept, folded = _kept_and_folded(total, sums)
        size = folded.warps * kept.count * total.value.dtype.bytes
        assert size <= team.memory_bytes
        if used + size > team.memory_bytes:
            _across_warps(block, waiting, sums, destination, team)
            waiting, used = [], 0
        table = (team.memory + used).cast(total.value.dtype) + folded.warp * kept.count
        for line, value in lines:
            (table + line).store(value, where=kept.count % _WHOLE_WARP == 0 or line < kept.count)
        waiting.append((total, used))
        used += size
    _across_warps(block, waiting, sums, destination, team)


def _kept_and_folded(total: Total, sums: Fragment) -> tuple[Lines, Lines]:
    return (sums.columns, sums.rows) if total.over_rows else (sums.rows, sums.columns)


def _in_thread(block: Block, total: Total, sums: Fragment, destination: Destination) -> list[Value]:
    """A value for each of the thread's kept lines."""
    lanes, values = math.gcd(sums.run, Poly.of(destination.multiple).multiple()), []
    for offset, held in zip(sums.rows.offsets, sums.sums):
        row, line = destination.locate(sums.rows.first + offset), []
        for start in range(0, len(held), lanes):
            column = row.first + sums.columns.first + sums.columns.offsets[start]
            inside = within(column, destination.end)
            scope = row.scope.bind(**{destination.along: select(inside, column, 0)})
            run = pack(held[start : start + lanes])
            value = scope.evaluate(total.value, along=destination.along, lanes=lanes, sums=[run])
            # What the other axis lacks is never stored.
            counts = row.exists if total.over_rows else inside
            line += select(counts, value, identity(total.combiner, value.dtype)).elements()
        values.append(line)
    lines = zip(*values) if total.over_rows else values
    return [pairwise_tree(lambda *pair: combined(block.target, total.combiner, *pair), each) for each in lines]


def across_lanes(
    block: Block, total: Total, values: list[Value], kept: Lines, folded: Lines
) -> list[tuple[Int, Value]]:
    """A warp's value for each line. Where it can, a lane hands half of its lines to the other, and keeps the rest."""
    first, offsets = kept.first, list(kept.offsets)
    for mask in folded.masks:
        distances = {high - low for low, high in zip(offsets[::2], offsets[1::2])}
        pairs = [(value, value) for value in values]
        if len(values) % 2 == 0 and len(distances) == 1:
            is_high, halves = (block.lane & mask).ne(0), zip(values[::2], values[1::2])
            pairs = [(select(is_high, high, low), select(is_high, low, high)) for low, high in halves]
            first, offsets = first + select(is_high, distances.pop(), 0), offsets[::2]
        others = [block.from_opposite_lane(sent, mask) for _, sent in pairs]
        values = [combined(block.target, total.combiner, own, other) for (own, _), other in zip(pairs, others)]
    return [(first + offset, value) for offset, value in zip(offsets, values)]


def _across_warps(
    block: Block, tables: Sequence[tuple[Total, int]], sums: Fragment, destination: Destination, team: Team
) -> None:
    team.sync()
    for total, start in tables:
        kept, folded = _kept_and_folded(total, sums)
        table = (team.memory + start).cast(total.value.dtype)
        for line in loop(team.thread, kept.count, team.threads):
            parts = [(table + line + warp * kept.count).load() for warp in range(folded.warps)]
            row = destination.locate(0 if total.over_rows else line)
            column = row.first + (line if total.over_rows else 0)
            scope = row.scope.bind(**{destination.along: column, LINE: destination.lines[not total.over_rows]})
            with when(within(column, destination.end) if total.over_rows else row.exists):
                value = pairwise_tree(lambda *pair: combined(block.target, total.combiner, *pair), parts)
                scope.pointer(total.place).store(value)
    team.sync()
