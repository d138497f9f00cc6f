"""Decides which arrays are in memory, in which order, and whether our kernels or Inductor's write them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ckiree.limits import MOST_LAUNCHED_BUFFERS
from ckiree.torch.backend.arrays import SMALL, Array, Convolved, Map, Sum, View, is_outside, is_widening
from ckiree.torch.backend.short_layers import beside_recomputed, is_a_bias_gradient
from ckiree.torch.backend.translation import Translation

_MOST_READS = 2  # Of whole arrays, behind an element that several kernels compute.
_MOST_STREAMED_SOURCES = 9  # A kernel binds few buffers.
_MOST_SOURCES = MOST_LAUNCHED_BUFFERS - 4  # The others are for results and sums.
_MOST_DEPTH = 64  # Of maps in one kernel. They are walked by recursion.


class Storage:
    """Our kernels write the `stored` arrays, and compute other maps where they read them, but for the `borrowed`."""

    def __init__(self, translation: Translation, output: Any) -> None:
        self._arrays, self.views = translation.arrays, (views := translation.views)
        self.updates: dict[Array, Any] = {}  # The `copy_` nodes that write arrays over inputs.
        self.exported: set[Array] = set()  # What Inductor's nodes read.
        for node in translation.foreign:
            operands = node.all_input_nodes
            if _is_update(node, views):
                self.updates[views[node.args[1]].array], operands = node, []
            self.exported.update(views[each].array for each in operands if each in views)
        returned = {views[each].array for each in output.all_input_nodes if each in views}
        self._wanted = returned | self.updates.keys()
        read_often = {each for array in self._arrays if _reads_often(array) for each in array.operands}
        self._streamed = {each for each in read_often - self._wanted - self.exported if _feeds_one_layer(each)}
        self._wanted |= read_often - self._streamed
        self._kept = self._worth_keeping()
        self._handed_over = {each for array in self._arrays for each in beside_recomputed(array)}
        self._choose_orders(_promised_orders(output, views))
        self.stored: list[Array] = []
        self.borrowed: set[Array] = set()
        self._share_out()
        self.in_memory = self.borrowed.union(self.stored)

    def _worth_keeping(self) -> set[Array]:
        """What is in memory, whoever writes it."""
        kept = self._wanted | {each for each in self._arrays if not isinstance(each, Map)}
        ends: dict[Array, frozenset[Any]] = {}  # The kernels that would compute a map.
        for array in reversed(self._arrays):
            later = (frozenset([each]) if each in kept else ends[each] for each in array.readers)
            ends[array] = frozenset([None] * (array in self.exported)).union(*later)
        reads: dict[Array, set[Array]] = {}
        depths: dict[Array, int] = {}
        dear: set[Array] = set()
        for array in (each for each in self._arrays if isinstance(each, Map)):
            inlined = [each for each in array.operands if each not in kept]
            whole = (read.array for read in array.reads if read.is_image)
            reads[array] = set().union(*({each} if each in kept else reads[each] for each in whole))
            depths[array] = 1 + max(map(depths.__getitem__, inlined), default=0)
            if array.is_costly or not dear.isdisjoint(inlined) or any(isinstance(each, Sum) for each in array.operands):
                dear.add(array)
            readers = list(_past_widenings(array))
            sweeping = (each for each in readers if not isinstance(each, Convolved))
            is_repeated = any(math.prod(each.reads[0].shape) > array.volume for each in sweeping)
            is_shared = all(each in kept or ends[each] != ends[array] for each in readers) and len(ends[array]) > 1
            # A convolution's epilogue can store it in place of the convolution's own result, if that is as wide.
            results = (each for each in reads[array] if isinstance(each, Convolved) and each.bytes >= array.bytes)
            is_free = any(each not in self._wanted and ends[each] == ends[array] for each in results)
            if array in self._streamed and (is_free or not _can_stream(array, kept)):
                self._wanted.add(array)
            is_whole_node = array.node is not None and any(each.node is None for each in array.operands)
            if (
                array in self._wanted
                or is_repeated and array in dear
                or is_shared and not is_widening(array) and len(reads[array]) > _MOST_READS - is_free
                or is_whole_node and array in self.exported
                or array.node is not None and depths[array] > _MOST_DEPTH
            ):  # fmt: skip
                kept.add(array)
        return kept

    def _choose_orders(self, promised: dict[Array, tuple[int, ...]]) -> None:
        """Most convolutions take and give their channels last, and other arrays follow what they read."""
        weights: dict[Array, int] = {}  # An order counts most if a convolution chose it, and least if nothing did.
        for array in self._arrays:
            operands = [read for each in array.readers if _wants_channels_last(each) for read in each.reads]
            as_operand = next((read for read in operands if read.array is array), None)
            whole = [read for read in array.reads if read.is_image]
            leading = max(whole, key=lambda read: weights[read.array], default=None)
            order: tuple[int, ...] | None
            if array.is_input:
                order = _order_of(array.node.meta["val"])
            elif isinstance(array, Convolved):
                is_weight = array.problem.direction == "bwd_weight"
                order = _promised_to(array, promised) if is_weight else None
                if not is_weight and not _wants_channels_last(array) and array.reads[0].array.order:
                    order = tuple(array.reads[0].axes(array.reads[0].array.order))
                order = order or _channels_last(array.view)
            elif as_operand:
                order = _channels_last(as_operand)
            elif array in promised or not leading:
                order = promised.get(array) or (_order_of(array.node.meta["val"]) if array.node else None)
            else:
                axes = leading.axes(leading.array.order)
                if isinstance(array, Sum):
                    places = {index.name: number for number, index in enumerate(array.kept)}
                    axes = [places[f"d{each}"] for each in axes if f"d{each}" in places]
                order = tuple(axes)
            array.order = tuple(each for each in order or range(len(array.shape)) if array.shape[each] > 1)
            is_chosen = as_operand or isinstance(array, Convolved)
            weights[array] = 2 if is_chosen else weights[leading.array] if leading else is_outside(array)

    def _judge(self) -> tuple[set[Array], set[Array], set[Array]]:
        """The arrays that Inductor would fuse with work of its own; those after a convolution; and those beside it."""
        theirs: set[Array] = set()
        by_rows: set[Array] = set()  # Inductor does a sum along rows in one kernel with the maps that follow it.
        anchored: set[Array] = set()
        beside: set[Array] = set()
        sources: dict[Array, set[Array]] = {}  # What a kernel that computes it must bind.
        for array in self._arrays:
            if is_outside(array):
                theirs.update([array] * (not array.is_input))
                continue
            if isinstance(array, Convolved):
                anchored.add(array)
                continue
            sources[array] = set().union(*({each} if each in self._kept else sources[each] for each in array.operands))
            whole = [read.array for read in array.reads if read.is_image or read.array.volume >= math.prod(read.shape)]
            if isinstance(array, Sum) and _sums_rows(array) or not by_rows.isdisjoint(array.operands):
                by_rows.add(array)
            follows_theirs = any(each in theirs and not self._is_in_memory_anyway(each) for each in whole)
            if array in by_rows or follows_theirs or len(sources[array]) > _MOST_SOURCES:
                theirs.add(array)
            elif is_a_bias_gradient(array) or not anchored.isdisjoint(array.operands):
                anchored.add(array)
            elif any(each in theirs or each in beside for each in whole):
                beside.add(array)
        return theirs, anchored, beside

    def _is_in_memory_anyway(self, array: Array) -> bool:
        return array in self._wanted or array in self._handed_over or isinstance(array, Map) and array in self._kept

    def _share_out(self) -> None:
        """From the last array back: we compute what follows our convolutions, and what our kernels need."""
        theirs, anchored, beside = self._judge()
        needed: set[Array] = set()  # By our kernels.
        for array in reversed(self._arrays):
            is_exported = array in self.exported or array in self.updates
            if not (is_exported or array in needed):
                continue
            if array in needed and array.node is None:
                is_ours = True
            elif is_outside(array) or array in theirs:
                is_ours = False
            elif array in self._kept:
                is_counter = array in self.updates and array.volume == 1
                is_needed = array in needed and (array not in beside or array not in self._wanted)
                is_ours = array in anchored or is_needed or is_counter
            else:
                is_ours = array in needed
            if is_ours:
                needed.update(array.operands)
                self.stored += [array] * (array in self._kept)
            else:
                self.borrowed.update([array] * (array in needed))
            is_taken = is_ours and array in self._kept and array.node is not None
            if not is_taken and (is_exported or not is_ours):
                self.exported.update(array.operands)
        self.stored.reverse()


def _is_update(node: Any, views: dict[Any, View]) -> bool:
    if node.target is not torch.ops.aten.copy_.default or node.users or not all(each in views for each in node.args):
        return False
    old, new = (views[each] for each in node.args[:2])
    is_alike = new == new.array.view and (old.shape, old.array.dtype) == (new.shape, new.array.dtype)
    others = [each for each in node.args[1].users if each.target is node.target and each is not node]
    return is_alike and node.args[0].op == "placeholder" and isinstance(new.array, Map) and not others


def _reads_often(array: Array) -> bool:
    return isinstance(array, Convolved) or isinstance(array, Map) and array.gathers


def _feeds_one_layer(array: Array) -> bool:
    """Whether it is an image that only one convolution reads, or only the two gradients of one."""
    *others, last = array.readers
    if not isinstance(array, Map) or not isinstance(last, Convolved) or others not in ([], [last.weights_gradient]):
        return False
    return last.problem.direction == "bwd_weight" or last.reads[1].array is not array


def _can_stream(operand: Map, kept: set[Array]) -> bool:
    """Whether a convolution could compute it on the way in: element by element, from a few whole tensors."""
    maps, sources = [operand], set[Array]()
    for each in maps:
        if each.places or not all(read.is_plain for read in each.reads):
            return False
        sources.update(kept.intersection(each.operands))
        maps += [inner for inner in each.operands if inner not in kept and inner not in maps]  # type: ignore[misc]
    images = [each for each in sources if each.volume == operand.volume]
    return 0 < len(images) <= _MOST_READS and len(sources) <= _MOST_STREAMED_SOURCES


def _past_widenings(array: Array) -> Iterable[Array]:
    for reader in array.readers:
        yield from _past_widenings(reader) if is_widening(reader) and reader.readers else [reader]


def _sums_rows(total: Sum) -> bool:
    (read,) = total.reads
    innermost = read.axes(read.array.order)[-1:] if read.is_whole else []
    is_kept = any(index.name == f"d{each}" for index in total.kept for each in innermost)
    return not is_kept and not is_a_bias_gradient(total) and math.prod(read.shape) > SMALL


def _wants_channels_last(array: Array) -> bool:
    """A depthwise layer with one axis is as fast in either order, so it keeps that of its image."""
    if not isinstance(array, Convolved):
        return False
    sizes = array.problem.sizes()
    return array.problem.rank > 1 or sizes["c"] * sizes["k"] > 1 or array.problem.stride != (1,)


def _channels_last(view: View) -> tuple[int, ...]:
    """The order of a whole view's array in which the view has its channels last."""
    places = {index.name: number for number, index in enumerate(view.indices)}
    return tuple(places[f"d{each}"] for each in (0, *range(2, len(view.shape)), 1) if f"d{each}" in places)


def _order_of(tensor: torch.Tensor, strides: Sequence[int] = ()) -> tuple[int, ...]:
    strides = strides or tensor.stride()
    if not all(stride for size, stride in zip(tensor.shape, strides) if size > 1):
        return tuple(range(tensor.dim()))
    return tuple(sorted(range(tensor.dim()), key=lambda each: -strides[each]))


def _promised_orders(output: Any, views: dict[Any, View]) -> dict[Array, tuple[int, ...]]:
    """Of the results that the caller sees. Inductor would copy one that has other strides."""
    visible, strides = (output.meta.get(key, ()) for key in ("user_visible_output_idxs", "original_output_strides"))
    nodes = [(output.args[0][number], strides[number]) for number in visible if number < len(strides)]
    return {
        views[node].array: _order_of(node.meta["val"], each)
        for node, each in nodes
        if isinstance(node, torch.fx.Node) and node in views and views[node] == views[node].array.view
    }


def _promised_to(array: Array, promised: dict[Array, tuple[int, ...]]) -> tuple[int, ...] | None:
    """Its own order, or that of its conversion."""
    return next((promised[each] for each in (array, *array.readers) if each in promised), None)
