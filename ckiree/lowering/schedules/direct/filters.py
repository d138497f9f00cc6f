"""A block's filters in shared memory, on their way to or from its threads' registers.

In global memory each thread's filter is contiguous, so a warp's own accesses would touch 32 lines each.
"""

import itertools
import math
import operator
from collections.abc import Sequence

from ckiree.dialects.control import loop, when
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, pack, select
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.epilogue import finish_vector
from ckiree.lowering.schedules.direct.folding import folded_rows
from ckiree.lowering.schedules.direct.images import Offsets
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.expressions import Poly, all_of, flatten, in_range
from ckiree.lowering.spec.strides import count, row_major, vector_width

Key = tuple[Offsets, int]  # A tap, and a source channel of the group.
Weights = dict[Key, Value]  # With a lane for each held channel.
_LOADS_IN_FLIGHT = 4


def filter_keys(work: Division) -> list[Key]:
    return list(itertools.product(itertools.product(*map(range, work.schedule.taps)), range(work.source_width)))


class Filters:
    """`channel` is the thread's first held channel, counted from the first in the block's `column` of the grid."""

    def __init__(self, work: Division, block: Block, column: Int, channel: Int) -> None:
        self._work, self._block, self._column, self._sizes = work, block, column, work.filter_sizes
        self._shared, self._elements = block.shared.cast(work.conv.sum_type), count(self._sizes)
        self._strides = {name: row_major(self._sizes).stride(name).static or 0 for name in self._sizes}
        self._own = self._shared + self._channel_offset(channel)

    def stage(self) -> None:
        """Copies the block's weights from global memory."""
        conv, block, threads = self._work.conv, self._block, self._work.schedule.threads
        weight = conv.inputs["w"].rewrite(flatten("element", conv.sizes("w"), conv.inputs["w"]))
        lanes = math.gcd(self._elements, conv.elements("w"), VECTOR_BYTES // weight.dtype.bytes)
        unrolled = min(_LOADS_IN_FLIGHT, ceil_div(self._elements, threads * lanes))

        def load(place: Int) -> Value:
            element = minimum(self._column * self._elements + place, conv.elements("w") - lanes)
            return block.scope.bind(element=element).evaluate(weight, along="element", lanes=lanes)

        for start in loop(block.thread * lanes, self._elements, unrolled * threads * lanes):
            # Past the end a thread repeats its first copy, since branches would make each load wait for the last.
            later = [start + each * threads * lanes for each in range(1, unrolled)]
            places = [start, *(select(each < self._elements, each, start) for each in later)]
            for place, value in [(place, load(place)) for place in places]:
                (self._shared + place).store(block.scope.convert(value, conv.sum_type))
        block.sync()

    def read(self, part: Sequence[Int]) -> Weights:
        """The thread's staged weights for one part of the filter. Taps past its end are zero."""
        start, weights = self._own + self._tap_offset(self._first_taps(part)), {}
        for tap, source in filter_keys(self._work):
            exists = self.has_tap(part, tap)
            places = [select(exists, offset, 0) for offset in self._lane_offsets(tap, source)]
            weights[tap, source] = select(exists, pack([(start + place).load() for place in places]), 0)
        return weights

    def has_tap(self, part: Sequence[Int], tap: Offsets) -> Bool:
        exists: Bool = True
        for first, each, window in zip(self._first_taps(part), tap, self._work.windows):
            if (window.parts - 1) * window.taps + each >= window.axis.filter:
                exists &= first + each < window.axis.filter
        return exists

    def add_up(self, sums: Weights, slot: Int, part: Sequence[Int], epilogue: Epilogue, partial: Int) -> None:
        """Adds the threads' `sums` over the block's tiles, in a fixed order, and stores them."""
        work, block, own = self._work, self._block, self._own + slot * self._elements
        for key, value in sums.items():
            for offset, element in zip(self._lane_offsets(*key), value.elements()):
                (own + offset).store(element)
        block.sync()
        rows = folded_rows(work, block, self._shared, self._elements, operator.add)

        # The block has a box of the filter, whose elements it numbers. Along each axis, the last box may stick out.
        boxes = {"g": self._column} | {f"f{axis}": index for axis, index in enumerate(part[1:])}
        limits = {name: size for name, size in work.conv.sizes("w").items() if size != self._sizes[name]}
        in_box = {name: Poly.of(f"{name}_box") * self._sizes[name] + Poly.of(name) for name in limits}
        ragged = [name for name, size in limits.items() if size % self._sizes[name]]
        epilogue = epilogue.rewrite(in_box).flattened("element", self._sizes)
        checks = [in_range(in_box[name], limits[name]).flattened("element", self._sizes) for name in ragged]
        widest = math.gcd(VECTOR_BYTES // work.conv.sum_type.bytes, *(self._strides[name] for name in ragged))
        lanes = vector_width(epilogue.place.offset, "element", self._elements, widest)

        for place in loop(block.thread * lanes, self._elements, work.schedule.threads * lanes):
            terms = [(self._shared + place + each * self._elements).load(lanes) for each in range(rows)]
            scope = block.scope.bind(element=place, split=partial, **{f"{name}_box": boxes[name] for name in limits})
            with when(scope.holds(all_of(checks))):
                finish_vector(scope, epilogue, "element", [sum(terms[1:], terms[0])])

    def _first_taps(self, part: Sequence[Int]) -> list[Int]:
        return [index * taps for index, taps in zip(part, self._work.schedule.taps)]

    def _channel_offset(self, channel: Int) -> Int:
        group, within_group = channel // self._work.held_width, channel % self._work.held_width
        return group * self._strides["g"] + within_group * self._strides["c" if self._work.held == "x" else "k"]

    def _tap_offset(self, tap: Sequence[Int]) -> Int:
        return sum(each * self._strides[f"f{axis}"] for axis, each in enumerate(tap[1:]))

    def _lane_offsets(self, tap: Offsets, source: int) -> list[int]:
        offset = self._tap_offset(tap) + source * self._strides["k" if self._work.held == "x" else "c"]
        return [offset + self._channel_offset(lane) for lane in range(self._work.schedule.channels)]
