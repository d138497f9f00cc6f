"""Estimates the cycles of a CPU convolution's blocks: their copies, their room in the cache, and idle cores."""

import math
from collections.abc import Iterable, Mapping

from ckiree.dialects.simd import LINE_BYTES
from ckiree.dialects.values import ceil_div
from ckiree.lowering.schedules.cpu.conv import CpuConvKernel
from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.schedules.cpu.views import View
from ckiree.lowering.spec.strides import distance

_FETCH, _COPY, _TRANSPOSE, _GATHER = 3, 6, 8, 30  # For a vector.
_MISS = 8  # For a line of a large tensor that was not fetched ahead.
_FETCHING_ROOM = 0.5  # The share of the cache beyond which fetched lines begin to be lost.
_ADD = 4  # For a vector of sums in scratch.
_NEW_RUN = 30  # For the prefetchers to find a run of memory.
_BLOCK, _TASK, _DISPATCH = 100, 1000, 20_000
_ROOMY, _CROWDING = 0.35, 0.25  # The share of the cache that scratch may take at no cost, and the price of more.
_STRAGGLING = 0.25  # The share of a task's time by which cores finish apart.


class Cost:
    """`multiplying` is what the register tiles take, whatever the blocks."""

    def __init__(self, view: View, multiplying: float) -> None:
        self.view, self.multiplying, self.lanes = view, multiplying, view.multiplier.lanes
        self.layouts: dict[str, tuple[dict[str, float], str]] = {}
        self.large = {name: load.dtype.bytes for name in "xwy" if (load := view.large_load(name))}

    def best_of(self, kernel: CpuConvKernel, choices: Iterable[int]) -> tuple[float, int]:
        """The least time of a call, and the number of shares that gives it."""
        view, target, (work, per_task) = self.view, self.view.multiplier.target, self._work(kernel)
        names = [*kernel.pixel_names, *kernel.slab_names]
        largest = math.prod(min(kernel.sizes[name] / view.sizes[name], 1) for name in names)
        crowding = 1 + _CROWDING * max(0.0, kernel.scratch_bytes / target.cache_bytes - _ROOMY)
        weights = view.taps * math.prod(view.sizes[name] for name in "gkc") / self.lanes

        def cycles(shares: int) -> float:
            tasks, longest = kernel.slabs * shares, largest * ceil_div(kernel.boxes, shares)
            spread = max(ceil_div(tasks, target.cores) / tasks, longest) + _STRAGGLING * longest
            summing = _DISPATCH + shares * weights * _COPY / target.cores if view.result == "w" and shares > 1 else 0
            return (work + tasks * per_task) * spread * crowding + summing

        return min((cycles(shares), shares) for shares in choices)

    def _work(self, kernel: CpuConvKernel) -> tuple[float, float]:
        """The cycles of all blocks, and those that each task adds."""
        view, counts = self.view, kernel.counts
        mean = {name: total / counts[name] for name, total in view.sizes.items()}
        parts = {tensor: view.touched(tensor, mean) for tensor in "xwy"}
        copies = {tensor: self._copying(tensor, extents) for tensor, extents in parts.items()}
        if kernel.borrows:
            copies["x"] *= _FETCH / _COPY
        if view.result == "w" and not (view.in_place or kernel.keeps_results):
            copies["y"] *= _FETCH / _COPY

        per_block, per_task = _BLOCK + copies["x"], _TASK + kernel.panels[0].bytes / LINE_BYTES
        if view.result == "w":
            per_block += copies["y"] + math.prod(parts["w"].values()) / self.lanes * _ADD
            per_task += copies["w"]
        elif counts["c"] == 1:
            per_block += copies["y"]
            per_task += copies["w"]
        else:
            per_block += copies["y"] / counts["c"] + copies["w"] + math.prod(parts["y"].values()) / self.lanes * _ADD
        fetched = sum(math.prod(parts[name].values()) * self.large.get(name, 0) for name in kernel.moving)
        if view.streams:  # A tile fetches the next only if it takes whole pixels.
            per_block += (counts["g"] > 1) * fetched / LINE_BYTES * _MISS
        else:  # The cache holds this block's lines beside the next one's. No arithmetic hides a task's first.
            lost = (kernel.scratch_bytes + 2 * fetched) / view.multiplier.target.cache_bytes - _FETCHING_ROOM
            per_block += min(max(lost, 0), 1) * fetched / LINE_BYTES * _MISS
            per_task += fetched / LINE_BYTES * _MISS
        # Short rows of backward-weight spend their time starting loops.
        starting = 0.5 / mean[kernel.pixel_names[-1]] * (view.result == "w")
        return self.multiplying * (1 + starting) + per_block * math.prod(counts.values()), per_task

    def _copying(self, tensor: str, extents: Mapping[str, float]) -> float:
        """To bring a block from memory, or to take it there."""
        if tensor == "w" and self.view.has_packed_weights:
            return math.prod(extents.values()) / self.lanes * _FETCH
        (strides, along), view = self._layout(tensor, list(extents)), self.view
        run = 1.0
        for name, stride in strides.items():
            run *= extents[name] if stride <= run + 0.5 else 1
        channel = "c" if tensor == "x" else "k"
        words = {
            name: size / view.multiplier.per_word if name in view.summed else size for name, size in extents.items()
        }
        whole = (
            math.ceil(size / self.lanes) * self.lanes if name in (along, channel) else size
            for name, size in words.items()
        )
        each = _COPY if along == channel else _TRANSPOSE if along else _GATHER
        return math.prod(whole) / self.lanes * each + math.prod(extents.values()) / run * _NEW_RUN * bool(along)

    def _layout(self, tensor: str, names: list[str]) -> tuple[dict[str, float], str]:
        """The strides from the least, and the name along which memory runs, if any."""
        if tensor not in self.layouts:
            load = self.view.tensors[tensor].main_load
            strides = dict(sorted(((name, distance(load, name)) for name in names), key=lambda pair: pair[1]))
            along = next((name for name in reversed(names) if is_contiguous(load, name)), "")
            self.layouts[tensor] = strides, along
        return self.layouts[tensor]
