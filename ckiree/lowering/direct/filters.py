"""A block's filters in shared memory, on their way to or from its threads' registers.

In global memory each thread's filter is contiguous, so that a warp's own accesses would touch 32 lines each.
"""

import itertools
import math
from collections.abc import Mapping, Sequence

from ckiree.dialects.control import loop, when
from ckiree.dialects.convert import convert
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Int, Value, ceil_div, constant, minimum, pack, select, unravel
from ckiree.lowering.block import Block
from ckiree.lowering.direct.images import Offsets
from ckiree.lowering.direct.schedule import Division
from ckiree.lowering.expressions import flatten
from ckiree.lowering.specs import Output

Key = tuple[Offsets, int]  # A tap, and a source channel of the group. Its value has a lane for each held channel.
_LOADS_IN_FLIGHT = 4


def filter_keys(work: Division) -> list[Key]:
    return list(itertools.product(itertools.product(*map(range, work.schedule.taps)), range(work.source_width)))


class Filters:
    """`channel` is the thread's first held channel, counted from the block's `first_group`."""

    def __init__(self, work: Division, block: Block, first_group: Int, channel: Int) -> None:
        self.work, self.block, self.first_group, self.sizes = work, block, first_group, work.filter_sizes
        self.shared, self.elements = block.shared.cast(work.conv.sum_type), math.prod(self.sizes.values())
        self.strides = {name: math.prod(list(self.sizes.values())[at + 1 :]) for at, name in enumerate(self.sizes)}
        self.own = self.shared + self._channel_offset(channel)

    def stage(self) -> None:
        """Copies the block's weights from global memory."""
        conv, threads = self.work.conv, self.work.schedule.threads
        weight = conv.inputs["w"].rewrite(flatten("element", conv.sizes("w"), conv.inputs["w"]))
        lanes = math.gcd(self.elements, conv.elements("w"), VECTOR_BYTES // weight.dtype.bytes)
        unrolled = min(_LOADS_IN_FLIGHT, ceil_div(self.elements, threads * lanes))
        for start in loop(self.block.thread * lanes, self.elements, unrolled * threads * lanes):
            # Past the end a thread repeats its first copy, since a branch would make each load wait for the last.
            wanted = [start + each * threads * lanes for each in range(unrolled)]
            places = [start, *(select(each < self.elements, each, start) for each in wanted[1:])]
            values = []
            for place in places:
                element = minimum(self.first_group * self.strides["g"] + place, conv.elements("w") - lanes)
                values.append(self.block.scope.bind(element=element).evaluate(weight, along="element", lanes=lanes))
            for place, value in zip(places, values):
                (self.shared + place).store(convert(value, conv.sum_type))
        self.block.sync()

    def read(self, first_taps: Sequence[Int]) -> dict[Key, Value]:
        """The thread's staged weights for one part of the filter. Taps past its end are zero."""
        conv, weights = self.work.conv, {}
        start = self.own + self._tap_offset(first_taps)
        for tap, source in filter_keys(self.work):
            exists = True
            for first, each, window in zip(first_taps, tap, self.work.windows):
                if (window.parts - 1) * window.taps + each >= window.axis.filter:
                    exists = (first + each < window.axis.filter) & exists
            places = [select(exists, offset, 0) for offset in self._lane_offsets(tap, source)]
            weights[tap, source] = select(exists, pack([(start + place).load() for place in places]), 0)
        return weights

    def add_up(
        self, sums: Mapping[Key, Value], copy: Int, first_taps: Sequence[Int], output: Output, **names: Int
    ) -> None:
        """Adds the threads' `sums` over the block's tiles, in a fixed order, and stores them."""
        conv, own = self.work.conv, self.own + copy * self.elements
        for key, value in sums.items():
            for offset, element in zip(self._lane_offsets(*key), value.elements()):
                (own + offset).store(element)
        self.block.sync()

        firsts = {"g": self.first_group} | {f"f{axis}": first for axis, first in enumerate(first_taps[1:])}
        for place in loop(self.block.thread, self.elements, self.work.schedule.threads):
            copies = [(self.shared + place + each * self.elements).load() for each in range(self.work.tiles_per_block)]
            total = sum(copies[1:], copies[0])
            local = dict(zip(self.sizes, unravel(place, list(self.sizes.values()))))
            indices = {name: index + firsts.get(name, 0) for name, index in local.items()}
            exists = True
            for name in firsts:
                if conv.sizes("w")[name] % self.sizes[name]:
                    exists = (indices[name] < conv.sizes("w")[name]) & exists
            with when(exists):
                scope = self.block.scope.bind(**indices, **names)
                scope.pointer(output.place).store(scope.evaluate(output.value, sums=[total]))

    def _channel_offset(self, channel: Int) -> Int:
        group, within_group = unravel(channel, (0, self.work.held_width))
        return group * self.strides["g"] + within_group * self.strides["c" if self.work.held == "x" else "k"]

    def _tap_offset(self, tap: Sequence[Int]) -> Int:
        return sum(each * self.strides[f"f{axis}"] for axis, each in enumerate(tap[1:]))

    def _lane_offsets(self, tap: Offsets, source: int) -> list[int]:
        offset = self._tap_offset(tap) + source * self.strides["k" if self.work.held == "x" else "c"]
        return [offset + self._channel_offset(lane) for lane in range(self.work.schedule.channels)]
