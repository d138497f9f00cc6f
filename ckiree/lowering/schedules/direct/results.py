"""A thread's results, where the epilogue reads other tensors or has totals."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ckiree.dialects.combiners import identity
from ckiree.dialects.control import branch, loop, when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, constant
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.combining import combined, pairwise_tree
from ckiree.lowering.kernel.epilogue.stores import store_sums
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.rewrites.totals import in_short_runs
from ckiree.lowering.schedules.direct.folding import folded_rows
from ckiree.lowering.schedules.direct.images import Interval, Loaded, Offsets, Pixels, Run, ThreadImage
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.spec.epilogues import LINE, Epilogue, Total
from ckiree.lowering.spec.expressions import Sum

Totals = list[Value]  # With a lane for each of the thread's channels.


def tables(work: Division, block: Block) -> list[Pointer]:
    """For each total, the threads' parts in shared memory."""
    start, found = block.shared + work.weight_bytes, []
    for total in work.conv.totals:
        found.append(start.cast(total.value.dtype))
        start += work.schedule.threads * work.schedule.channels * total.value.dtype.bytes
    return found


def neutral_totals(work: Division) -> Totals:
    return [_neutral(each, work.schedule.channels) for each in work.conv.epilogue.totals]


def _neutral(total: Total, lanes: int) -> Value:
    return constant(identity(total.combiner, total.value.dtype), total.value.dtype, lanes)


def put_totals(work: Division, block: Block, totals: Totals, first: int = 0) -> None:
    for table, values in zip(tables(work, block)[first:], totals):
        (table + block.thread * work.schedule.channels).store(values)


def write_totals(work: Division, block: Block, row: Int, column: Int) -> None:
    """Combines the parts of the block's tiles, in a fixed order. All its threads call this."""
    channels, width = dict(list(work.conv.sizes(work.held).items())[-2:]), work.lanes * work.schedule.channels
    block.sync()
    combiners = [partial(combined, block.target, total.combiner) for total in work.conv.totals]
    rows = [folded_rows(work, block, table, width, each) for table, each in zip(tables(work, block), combiners)]
    for own in loop(block.thread, width, work.schedule.threads):
        scope = block.scope.bind(channel=column * width + own, **{LINE: row})
        with when(scope.names["channel"] < work.conv.groups * work.held_width):
            for total, table, combine, count in zip(work.conv.totals, tables(work, block), combiners, rows):
                value = pairwise_tree(combine, [(table + own + each * width).load() for each in range(count)])
                scope.pointer(total.place.flattened("channel", channels)).store(value)


class Results(ThreadImage):
    """What the epilogue reads for each channel stays in registers, and what it reads for each pixel is loaded early."""

    def __init__(self, work: Division, block: Block, channel: Int) -> None:
        conv, lanes = work.conv, work.schedule.channels
        super().__init__(conv, work.held, block.scope, channel, lanes)
        self._work, self._block = work, block
        for_pixels, for_channels = work.epilogue_loads
        self.operands = [
            ThreadImage(replace(conv, inputs={work.held: load}), work.held, block.scope, channel, lanes, in_runs=False)
            for load in for_pixels
        ]
        slots = {load: Sum(slot, load.dtype) for slot, load in enumerate([*for_pixels, *for_channels], 1)}
        channels = dict(list(conv.sizes(work.held).items())[-2:])
        self._on_vectors = (
            replace(in_short_runs(conv).epilogue, terms=None).rewrite(slots).flattened("channel", channels)
        )
        self._for_channels = [load.flattened("channel", channels) for load in for_channels]
        self._held: list[Value] = []

    def load_channels(self) -> None:
        self._held = [self._scope.evaluate(load, along="channel", lanes=self._lanes) for load in self._for_channels]

    def finish(self, origin: Sequence[Interval], sums: Pixels, operands: Sequence[Loaded], totals: Totals) -> Totals:
        """Writes the pixels, given what has been read of the `operands`, and adds them to the totals."""
        if not (self.operands or self._held or totals):
            self.write(origin, sums)
            return totals
        scope = self._scope_at(origin)

        def finish_all(pixels: Sequence[Offsets], totals: Totals) -> Totals:
            for pixel in pixels:
                read = [image.numbers(each[Run(pixel)]) for image, each in zip(self.operands, operands)]
                totals = self._finish(
                    scope, self._at(self._on_vectors, pixel), [sums[pixel], *read, *self._held], totals
                )
            return totals

        # A step's few pixels are a short run, whose totals may be narrower than the walk's.
        own = self._on_vectors.totals
        is_short = [total.value.dtype != so_far.dtype for total, so_far in zip(own, totals)]
        run = [_neutral(total, self._lanes) if short else each for total, each, short in zip(own, totals, is_short)]
        for inside, alike in self._by_mask(origin, sums):
            run = branch(inside, partial(finish_all, alike, run), lambda: run, run)
        pairs = zip(totals, run, is_short)
        return [so_far + scope.convert(each, so_far.dtype) if short else each for so_far, each, short in pairs]

    def _write_lane(self, scope: Scope, lane: Value, total: Value) -> None:
        """Its totals go straight to shared memory."""
        own = [table + (self._block.thread * self._lanes + lane) for table in tables(self._work, self._block)]
        for place, value in zip(own, self._finish(scope, self._epilogue, [total], [at.load() for at in own])):
            place.store(value)

    @staticmethod
    def _finish(scope: Scope, epilogue: Epilogue, vectors: list[Value], totals: Totals) -> Totals:
        values = [
            scope.evaluate(each.value, along="channel", lanes=vectors[0].lanes, sums=vectors)
            for each in epilogue.totals
        ]
        store_sums(scope, epilogue.stores, "channel", vectors)
        return [combined(scope.target, each.combiner, *pair) for each, *pair in zip(epilogue.totals, totals, values)]
