"""One thread's walk along a segment: where each step is, what it reads, and which products it has."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from ckiree.dialects.control import when
from ckiree.dialects.values import Int, Value, minimum, pack, unravel
from ckiree.lowering.block import Block
from ckiree.lowering.direct.filters import Key
from ckiree.lowering.direct.images import Image, Offsets, Span
from ckiree.lowering.direct.schedule import Division


class Walk:
    """The walk of tile number `tile`, for the held channels from `channel`. It takes the steps `start` to `stop`."""

    def __init__(self, work: Division, block: Block, tile: Int, channel: Int) -> None:
        self.work, self.block, self.axis, conv = work, block, work.schedule.walk, work.conv
        source_channel = channel // work.held_width * work.source_width
        self.source = Image(conv, work.source, block.scope, source_channel, work.source_channels)
        self.held = Image(conv, work.held, block.scope, channel, work.schedule.channels)

        extents = [extent for count, window in zip(work.counts, work.windows) for extent in (count, window.phases)]
        places = [Span.counting(index, 0, extent) for index, extent in zip(unravel(tile, extents), extents)]
        self.tiles, self.phases = places[::2], places[1::2]
        self.segment, steps = self.tiles[self.axis].value, work.walk.steps
        self.start = self.segment * (work.segment_steps - work.overlap) + steps.start
        self.stop = minimum(self.start + work.segment_steps, steps.stop)

    def at(self, step: Int) -> Span:
        return Span.counting(step, self.work.walk.steps.start, self.work.walk.steps.stop)

    def held_origin(self, step: Span) -> list[Span]:
        return [origin * window.held_scale for origin, window in zip(self._origin(step), self.work.windows)]

    def source_origin(self, step: Span, part: Sequence[Int]) -> list[Span]:
        return [
            origin * window.source_scale + Span.counting(index, 0, window.parts) * window.part_shift
            for origin, index, window in zip(self._origin(step), part, self.work.windows)
        ]

    def held_pixels(self, rows: Sequence[int]) -> list[Offsets]:
        return list(itertools.product(*(rows if window.walks else window.owned for window in self.work.windows)))

    def moved(self, pixel: Offsets, steps: int) -> Offsets:
        """The offsets that a held pixel had `steps` steps earlier."""
        return (*pixel[: self.axis], pixel[self.axis] + steps * self.work.walk.held_advance, *pixel[self.axis + 1 :])

    def read_source(self, step: Int, part: Sequence[Int]) -> dict[Offsets, Value]:
        pixels = itertools.product(*(window.sources for window in self.work.windows))
        return self.source.read(self.source_origin(self.at(step), part), pixels)

    def products(self, sources: Mapping[Offsets, Value]) -> Iterator[tuple[Value, Offsets, Key]]:
        """A step's products, as a source value for each held channel, the held pixel, and the weight between them."""
        work = self.work
        for pixel in sorted(sources):
            channels = self.source.widen(sources[pixel]).elements()
            groups = [lane // work.held_width * work.source_width for lane in range(work.schedule.channels)]
            links = [[link for link in each.links if link.source == at] for each, at in zip(work.windows, pixel)]
            for channel in range(work.source_width):
                value = pack([channels[group + channel] for group in groups])
                for link in itertools.product(*links):
                    _, held, tap = zip(*link)
                    yield value, held, (tap, channel)

    def prefetch(self, step: Int, part: Sequence[Int]) -> None:
        """Asks L2 for the thread's share of a step. Its halo is the share of its neighbours."""
        work = self.work
        if not work.schedule.prefetch or not self.block.target.is_cuda:
            return
        inner = max(axis for axis in range(len(work.windows)) if axis != self.axis)
        with when(step < self.stop):
            shares = [
                window.sources if window.walks else range(0, window.source_advance, window.phases)
                for window in work.windows
            ]
            self._prefetch(self.source, self.source_origin(self.at(step), part), shares, inner)
            if work.sums_weights:
                shares = [self.fresh if window.walks else window.owned for window in work.windows]
                self._prefetch(self.held, self.held_origin(self.at(step)), shares, inner)

    @property
    def fresh(self) -> list[int]:
        """The held rows that a step is the first to meet."""
        return sorted({link.held for link in self.work.walk.links} - set(self.work.walk.carried))

    def _prefetch(self, image: Image, origin: list[Span], shares: list[Sequence[int]], inner: int) -> None:
        inner = max(range(len(shares)), key=lambda axis: (len(shares[axis]), axis))
        count = len(shares[inner])
        if shares[inner][-1] - shares[inner][0] >= count:
            count = 1
        else:
            shares[inner] = shares[inner][:1]
        image.prefetch(origin, list(itertools.product(*shares)), inner, count, self.block.thread)

    def _origin(self, step: Span) -> list[Span]:
        places = zip(self.tiles, self.phases, self.work.windows)
        return [(step if window.walks else tile) * window.advance + phase for tile, phase, window in places]
