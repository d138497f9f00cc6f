"""One thread's walk along a segment: where each step is, what it reads, and which products it has."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from ckiree.dialects.control import State, fold, loop, when
from ckiree.dialects.values import Bool, Int, Value, look_up, minimum, pack, unravel
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.schedules.direct.filters import Key
from ckiree.lowering.schedules.direct.images import Interval, Loaded, Offsets, Pixels, ThreadImage
from ckiree.lowering.schedules.direct.results import Results, Totals
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.spec.sizes import is_below

Loads = dict[ThreadImage, Loaded]
Reads = dict[ThreadImage, Pixels]


class Walk:
    """The walk of tile number `tile`, for the held channels from `channel`. It takes the steps `start` to `stop`."""

    def __init__(self, work: Division, block: Block, tile: Int, channel: Int) -> None:
        self.work, self.block, self.axis = work, block, work.schedule.walk
        source_channel = channel // work.held_width * work.source_width
        self.source = ThreadImage(work.conv, work.source, block.scope, source_channel, work.source_channels)
        self.held = Results(work, block, channel)
        # What the source is multiplied by for the weights' gradient, if this kernel sums that.
        self.factor: ThreadImage | None = self.held if work.sums_weights else None
        if other := work.conv.weights_gradient:
            self.factor = ThreadImage(other, work.held, block.scope, channel, work.schedule.channels)

        extents = [extent for count, window in zip(work.counts, work.windows) for extent in (count, window.phases)]
        places = [Interval.counting(index, 0, extent) for index, extent in zip(unravel(tile, extents), extents)]
        self._tiles, self._phases = places[::2], places[1::2]
        self.segment = self._tiles[self.axis].value
        self.start = self.segment * (work.segment_steps - work.overlap) + work.walk.steps.start
        self.stop = minimum(self.start + work.segment_steps, work.walk.steps.stop)

    def load_fixed(self) -> None:
        """All that the thread keeps for its channels, but for the weights."""
        self.held.load_channels()
        for image in filter(None, (self.source, self.factor)):
            image.load_fixed(self._tiles[0].value)

    def held_pixels(self, rows: Sequence[int]) -> list[Offsets]:
        return list(itertools.product(*(rows if window.walks else window.owned for window in self.work.windows)))

    def factor_pixels(self, rows: Sequence[int]) -> list[Offsets]:
        work = self.work
        return list(itertools.product(*(rows if each.walks else work.factor_offsets(each) for each in work.windows)))

    def earlier(self, pixel: Offsets, steps: int) -> Offsets:
        """The offsets that a held pixel had `steps` steps before."""
        return (*pixel[: self.axis], pixel[self.axis] + steps * self.work.walk.held_advance, *pixel[self.axis + 1 :])

    def read_source(self, step: Int, part: Sequence[Int]) -> Loads:
        pixels = itertools.product(*(window.sources for window in self.work.windows))
        return {self.source: self.source.read(self._source_origin(step, part), pixels)}

    def read_factor(self, step: Int, rows: Sequence[int]) -> Loads:
        if not self.factor:
            return {}
        return {self.factor: self.factor.read(self._held_origin(self._span(step)), self.factor_pixels(rows))}

    def factor_masks(self, step: Int, pixels: Sequence[Offsets]) -> dict[Offsets, Bool]:
        return self.held.masks(self._held_origin(self._span(step)), pixels)

    def read_operands(self, step: Interval, pixels: Sequence[Offsets]) -> list[Loaded]:
        """Those of the epilogue."""
        return [each.read(self._held_origin(step), pixels) for each in self.held.operands]

    def write_held(self, step: Interval, sums: Pixels, operands: list[Loaded], totals: Totals) -> Totals:
        return self.held.finish(self._held_origin(step), sums, operands, totals)

    def write_from_terms(self, start: Int, stop: Int) -> None:
        """The held pixels of some steps, one at a time."""
        owned = [window.owned for window in self.work.windows]
        for step in loop(start, stop):
            origin = self._held_origin(Interval(step, 0, self.work.walk.tiles))
            for number in loop(0, math.prod(map(len, owned))):
                offsets = map(look_up, unravel(number, list(map(len, owned))), owned)
                self.held.write_from_terms([first.value + offset for first, offset in zip(origin, offsets)])

    def products(self, sources: Pixels) -> Iterator[tuple[Value, Offsets, Key]]:
        """A step's products, as a source value for each held channel, the held pixel, and the weight between them."""
        work = self.work
        groups = [lane // work.held_width * work.source_width for lane in range(work.schedule.channels)]
        for pixel in sorted(sources):
            channels = sources[pixel].elements()
            links = [[link for link in each.links if link.source == at] for each, at in zip(work.windows, pixel)]
            for channel in range(work.source_width):
                value = pack([channels[group + channel] for group in groups])
                for link in itertools.product(*links):
                    _, held, tap = zip(*link)
                    yield value, held, (tap, channel)

    def prefetch_start(self, part: Sequence[Int]) -> None:
        for step in range(self.work.schedule.prefetch + self.work.schedule.read_ahead):
            self._prefetch(self.start + step, part)

    def prefetch_after(self, step: Int, part: Sequence[Int]) -> None:
        if self.work.schedule.prefetch:
            self._prefetch(step + (self.work.schedule.prefetch + self.work.schedule.read_ahead), part)

    def _prefetch(self, step: Int, part: Sequence[Int]) -> None:
        if not self.block.target.is_cuda:
            return
        windows, lane = self.work.windows, self.block.thread
        with when(step < self.stop):
            self.source.prefetch(self._source_origin(step, part), [window.share for window in windows], lane)
            for each in self.held.operands:
                each.prefetch(self._held_origin(self._span(step)), [window.owned for window in windows], lane)
            if self.factor:
                self.factor.prefetch(self._held_origin(self._span(step)), [window.fresh for window in windows], lane)

    def _span(self, step: Int) -> Interval:
        start, stop = self.work.walk.steps
        return Interval.counting(
            step, start, stop if is_below(stop - 1, self.work.walk.tiles) else self.work.walk.tiles
        )

    def _origin(self, step: Interval) -> list[Interval]:
        places = zip(self._tiles, self._phases, self.work.windows)
        return [(step if window.walks else tile) * window.advance + phase for tile, phase, window in places]

    def _held_origin(self, step: Interval) -> list[Interval]:
        return [origin * window.held_scale for origin, window in zip(self._origin(step), self.work.windows)]

    def _source_origin(self, step: Int, part: Sequence[Int]) -> list[Interval]:
        return [
            origin * window.source_scale + Interval.counting(index, 0, window.parts) * window.part_shift
            for origin, index, window in zip(self._origin(self._span(step)), part, self.work.windows)
        ]


def widened(loads: Loads) -> Reads:
    return {image: image.widen(each) for image, each in loads.items()}


def fold_reads(
    start: Int,
    stop: Int,
    initial: State,
    read: Callable[[Int], Loads],
    *,
    ahead: bool,
    widen: Callable[[Value, Loads, State], Reads] | None = None,
) -> Callable[[Callable[[Value, Reads, State], State]], State]:
    """Like `fold`, for a body that also takes what `read` loads. With `ahead`, loads start one iteration early."""

    def build(body: Callable[[Value, Reads, State], State]) -> State:
        @fold(start, stop, (initial, read(start) if ahead else {}))
        def final(index: Value, carried: tuple[State, Loads]) -> tuple[State, Loads]:
            state, loaded = carried
            loaded = loaded if ahead else read(index)
            values = widen(index, loaded, state) if widen else widened(loaded)
            following = read(minimum(index + 1, stop - 1)) if ahead else {}
            return body(index, values, state), following

        return final[0]

    return build
