"""A block's filters in shared memory, on their way to or from its threads' registers.

In global memory each thread's filter is contiguous, so a warp's own accesses would touch 32 lines each.
"""

import itertools
import math
from collections.abc import Sequence

from ckiree.dialects.control import loop, when
from ckiree.dialects.convert import convert
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, pack, select, unravel
from ckiree.lowering.block import Block
from ckiree.lowering.direct.images import Offsets
from ckiree.lowering.direct.schedule import Division
from ckiree.lowering.expressions import flatten
from ckiree.lowering.specs import Output
from ckiree.lowering.strides import count, row_major

Key = tuple[Offsets, int]  # A tap, and a source channel of the group.
Weights = dict[Key, Value]  # With a lane for each held channel.
_LOADS_IN_FLIGHT = 4


def filter_keys(work: Division) -> list[Key]:
    return list(itertools.product(itertools.product(*map(range, work.schedule.taps)), range(work.source_width)))


class Filters:
    """`channel` is the thread's first held channel, counted from the block's `first_group`."""

    def __init__(self, work: Division, block: Block, first_group: Int, channel: Int) -> None:
        self._work, self._block, self._first_group, self._sizes = work, block, first_group, work.filter_sizes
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
            element = minimum(self._first_group * self._strides["g"] + place, conv.elements("w") - lanes)
            return block.scope.bind(element=element).evaluate(weight, along="element", lanes=lanes)

        for start in loop(block.thread * lanes, self._elements, unrolled * threads * lanes):
            # Past the end a thread repeats its first copy, since branches would make each load wait for the last.
            later = [start + each * threads * lanes for each in range(1, unrolled)]
            places = [start, *(select(each < self._elements, each, start) for each in later)]
            for place, value in [(place, load(place)) for place in places]:
                (self._shared + place).store(convert(value, conv.sum_type))
        block.sync()

    def read(self, part: Sequence[Int]) -> Weights:
        """The thread's staged weights for one part of the filter. Taps past its end are zero."""
        first_taps, weights = self._first_taps(part), {}
        start = self._own + self._tap_offset(first_taps)
        for tap, source in filter_keys(self._work):
            exists: Bool = True
            for first, each, window in zip(first_taps, tap, self._work.windows):
                if (window.parts - 1) * window.taps + each >= window.axis.filter:
                    exists &= first + each < window.axis.filter
            places = [select(exists, offset, 0) for offset in self._lane_offsets(tap, source)]
            weights[tap, source] = select(exists, pack([(start + place).load() for place in places]), 0)
        return weights

    def add_up(self, sums: Weights, slot: Int, part: Sequence[Int], output: Output, partial: Int) -> None:
        """Adds the threads' `sums` over the block's tiles, in a fixed order, and stores them."""
        work, block, own = self._work, self._block, self._own + slot * self._elements
        for key, value in sums.items():
            for offset, element in zip(self._lane_offsets(*key), value.elements()):
                (own + offset).store(element)
        block.sync()

        limits = work.conv.sizes("w")
        firsts = {"g": self._first_group} | {f"f{axis}": tap for axis, tap in enumerate(self._first_taps(part)[1:])}
        for place in loop(block.thread, self._elements, work.schedule.threads):
            terms = [(self._shared + place + each * self._elements).load() for each in range(work.tiles_per_block)]
            local = zip(self._sizes, unravel(place, list(self._sizes.values())))
            indices = {name: index + firsts.get(name, 0) for name, index in local}
            exists: Bool = True
            for name in firsts:
                if limits[name] % self._sizes[name]:
                    exists &= indices[name] < limits[name]
            with when(exists):
                scope = block.scope.bind(**indices, partial=partial)
                scope.pointer(output.place).store(scope.evaluate(output.value, sums=[sum(terms[1:], terms[0])]))

    def _first_taps(self, part: Sequence[Int]) -> list[Int]:
        return [index * window.taps for index, window in zip(part, self._work.windows)]

    def _channel_offset(self, channel: Int) -> Int:
        group, within_group = channel // self._work.held_width, channel % self._work.held_width
        return group * self._strides["g"] + within_group * self._strides["c" if self._work.held == "x" else "k"]

    def _tap_offset(self, tap: Sequence[Int]) -> Int:
        return sum(each * self._strides[f"f{axis}"] for axis, each in enumerate(tap[1:]))

    def _lane_offsets(self, tap: Offsets, source: int) -> list[int]:
        offset = self._tap_offset(tap) + source * self._strides["k" if self._work.held == "x" else "c"]
        return [offset + self._channel_offset(lane) for lane in range(self._work.schedule.channels)]
