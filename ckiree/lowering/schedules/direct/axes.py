"""What one thread covers along one axis, in any direction.

One image is *held* in registers and divided among threads without overlap: x in backward-data, else y. The other is
the *source*, which is read with a halo. Offsets count from a thread's origin, an index of y.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ckiree.dialects.values import ceil_div, maximum, minimum
from ckiree.lowering.spec.axes import Axis
from ckiree.lowering.spec.expressions import Extent
from ckiree.lowering.spec.sizes import extent, is_below


class Link(NamedTuple):
    """Two offsets that meet at a filter tap."""

    source: int
    held: int
    tap: int


class Steps(NamedTuple):
    start: int
    stop: Any

    @property
    def length(self) -> Any:
        return self.stop - self.start


@dataclass(frozen=True)
class ThreadAxis:
    """A tile of `periods` indices of y, and the `taps` that are unrolled; a longer filter comes in parts.

    A walking thread moves on by a tile at each step. It reads each source row once, so it carries the held rows that
    later steps also meet.
    """

    axis: Axis
    periods: int
    taps: int
    holds_x: bool
    walks: bool

    @cached_property
    def phases(self) -> int:
        """A dilated axis is this many undilated ones, interleaved. A tile keeps to one, to reuse its loads."""
        return self.axis.dilation // math.gcd(self.axis.stride, self.axis.dilation)

    @cached_property
    def advance(self) -> int:
        """From one tile's origin to the next."""
        return self.periods * self.phases

    @property
    def held_scale(self) -> int:
        return self.axis.stride if self.holds_x else 1

    @property
    def source_scale(self) -> int:
        return 1 if self.holds_x else self.axis.stride

    @property
    def held_size(self) -> Extent:
        return self.axis.input if self.holds_x else self.axis.output

    @property
    def source_size(self) -> Extent:
        return self.axis.output if self.holds_x else self.axis.input

    @property
    def held_advance(self) -> int:
        return self.advance * self.held_scale

    @property
    def source_advance(self) -> int:
        return self.advance * self.source_scale

    @property
    def parts(self) -> int:
        return ceil_div(self.axis.filter, self.taps)

    @property
    def part_shift(self) -> int:
        """How far the source moves from one part to the next."""
        reach = self.taps * self.axis.dilation
        return -(reach // self.axis.stride) if self.holds_x else reach

    @cached_property
    def owned(self) -> tuple[int, ...]:
        """The held offsets of a tile. For x, these include those that no tap reaches."""
        if not self.holds_x:
            return tuple(range(0, self.advance, self.phases))
        stride, dilation, padding = self.axis.stride, self.axis.dilation, self.axis.padding
        common = math.gcd(stride, dilation)
        # The last phase, too, must begin at or before index 0.
        first = (padding - stride * (self.phases - 1) - common) // dilation * dilation + dilation - padding
        return tuple(
            start + each for start in range(first, first + self.held_advance, dilation) for each in range(common)
        )

    @cached_property
    def tiles(self) -> Any:
        """In each phase."""
        return ceil_div(self.held_size - self.owned[0], self.held_advance)

    @cached_property
    def _tile_links(self) -> list[Link]:
        axis, pairs = self.axis, [(held, tap) for held in self.owned for tap in range(self.taps)]
        if not self.holds_x:
            return [Link(axis.input_at(held, tap), held, tap) for held, tap in pairs]
        meeting = (pair for pair in pairs if axis.distance(*pair) % (axis.stride * self.phases) == 0)
        return [Link(axis.distance(held, tap) // axis.stride, held, tap) for held, tap in meeting]

    @cached_property
    def links(self) -> tuple[Link, ...]:
        """The products of one step, in the order of their sources."""
        last = max(self._tile_links).source

        def timely(link: Link) -> Link:
            early = (last - link.source) // self.source_advance if self.walks else 0
            return Link(link.source + early * self.source_advance, link.held + early * self.held_advance, link.tap)

        return tuple(sorted(map(timely, self._tile_links)))

    @cached_property
    def sources(self) -> tuple[int, ...]:
        return tuple(sorted({link.source for link in self.links}))

    @cached_property
    def carried(self) -> tuple[int, ...]:
        """The held offsets that a step inherits from the one before."""
        step = self.held_advance
        return tuple(
            sorted({each for link in self.links for each in range(link.held - step, self.owned[0] - 1, -step)})
        )

    @cached_property
    def fresh(self) -> tuple[int, ...]:
        """The held offsets that a step is the first to meet."""
        return tuple(sorted({link.held for link in self.links} - set(self.carried)))

    @cached_property
    def share(self) -> tuple[int, ...]:
        """The sources without the halo, which is the share of the neighbouring tiles."""
        first = max(self.sources[0], min(0, self.sources[-1] + 1 - self.source_advance))
        return tuple(each for each in self.sources if first <= each < first + self.source_advance)

    @cached_property
    def reached(self) -> tuple[int, ...]:
        """The offsets of x that the sources, which are of y, have any tap on."""
        return tuple(sorted({self.axis.input_at(source, tap) for source in self.sources for tap in range(self.taps)}))

    @property
    def shares_cover_source(self) -> bool:
        """Whether each index of the source is in one tile's or step's share, as it is unless padding is wide."""
        start, stop = self.steps if self.walks else (0, self.tiles)
        first, end = (self.share[0] + each * self.source_advance for each in (start, stop))
        return len(self.share) == self.source_advance and first <= 0 and end >= self.source_size

    @cached_property
    def lead(self) -> int:
        """The steps before a tile's own that add to it."""
        return (max(link.held for link in self.links) - self.owned[0]) // self.held_advance

    @cached_property
    def steps(self) -> Steps:
        """The steps of a whole walk, less those at either end that would read only padding and may be left out."""
        shift = (self.parts - 1) * self.part_shift
        highest = self.sources[-1] + (self.phases - 1) * self.source_scale + max(shift, 0)
        lowest = self.sources[0] + min(shift, 0)
        start = min(0, max(-self.lead, ceil_div(-highest, self.source_advance)))
        reached = ceil_div(self.source_size - lowest, self.source_advance)
        late = minimum(maximum(extent(self.tiles - reached), 0), self.lead)
        # No walk is taken without a tile, so only one that loses more steps than it gains might have none.
        return Steps(start, self.tiles - late if is_below(late + start, 1) else maximum(self.tiles - late, start + 1))

    @property
    def late_steps(self) -> int:
        """The most that are left out at the end."""
        return late if isinstance(late := extent(self.tiles - self.steps.stop), int) else self.lead


window = lru_cache(maxsize=1024)(ThreadAxis)
