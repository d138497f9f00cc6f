"""Groups the stored arrays into units, each of which becomes one linalg module, and puts those in running order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckiree.torch.backend.arrays import Array, Convolved, Indices, Map, Sum, View, composed, own_indices
from ckiree.torch.backend.short_layers import is_bias_gradient, is_forward, is_short_depthwise
from ckiree.torch.backend.storage import Storage

_MOST_STORES, _MOST_SUMS, _MOST_SMALL_STORES = 3, 5, 8
_MOST_INPUTS = 12
_RECENT_UNITS = 12  # That a sum may join. Squeeze-and-excitation lies between the two sums that it needs.


@dataclass(eq=False)
class Unit:
    """A map; or a convolution or some sums, with the maps of their results, and with sums of the convolution's.

    A layer's two gradients make one unit, and so does a 1 x 1 layer with the map that it reads. Those of a short
    depthwise layer also take in their operand, and its sum.
    """

    arrays: list[Array]
    position: int  # It may run just before this node.
    floats: bool = False  # Whether it only maps the graph's inputs, so that it may run at any earlier time.
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    overwrites: dict[Array, Array] = field(default_factory=dict)  # Outputs, with the inputs whose memory they take.

    @property
    def sums(self) -> list[Sum]:
        return [each for each in self.arrays if isinstance(each, Sum)]


def leaves(array: Array, in_memory: set[Array]) -> list[View]:
    """What an element is computed from, through the maps that are not in memory."""
    found: dict[tuple[Array, Indices], None] = {}

    def visit(operand: Array, indices: Indices) -> None:
        if (operand, indices) not in found:
            found[operand, indices] = None
            for read in () if operand in in_memory else operand.reads:
                visit(read.array, composed(read.indices, indices))

    for read in array.reads:
        visit(read.array, read.indices)
    shape = array.reads[0].shape if array.reads else array.shape
    return [View(operand, indices, shape) for operand, indices in found if operand in in_memory]


def units_of(storage: Storage) -> list[Unit]:
    grouping = _Grouping(storage)
    for array in storage.stored:
        grouping.add(array)
    return grouping.finished()


class _Grouping:
    def __init__(self, storage: Storage) -> None:
        self._storage, self._in_memory = storage, storage.in_memory
        self._leaves = {array: leaves(array, self._in_memory) for array in storage.stored}
        self._units: list[Unit] = []
        self._unit_of: dict[Array, Unit] = {}
        self._after_sums: set[Array] = set()  # In their own units.

    def add(self, array: Array) -> None:
        operands = [leaf.array for leaf in self._leaves[array]]
        unit = next((each for each in self._hosts(array) if self._may_join(array, each)), None)
        if unit is None:
            floats = isinstance(array, Map) and all(map(self._is_always_there, operands))
            self._units.append(unit := Unit([], array.position, floats))
        unit.arrays.append(array)
        self._unit_of[array] = unit
        own = [each for each in operands if self._unit_of.get(each) is unit]
        if isinstance(array, Sum) or not self._after_sums.isdisjoint(own):
            self._after_sums.add(array)

    def _is_always_there(self, array: Array) -> bool:
        return array.is_input or array in self._unit_of and self._unit_of[array].floats

    def _hosts(self, array: Array) -> Iterator[Unit]:
        """The units that write what it reads, and those whose sums read that too."""
        operands = {leaf.array for leaf in self._leaves[array] if leaf.array.volume >= math.prod(leaf.shape)}
        for unit in reversed(self._units[-_RECENT_UNITS:] if isinstance(array, Sum) else ()):
            if any(leaf.array in operands for total in unit.sums for leaf in self._leaves[total]):
                yield unit
        if not isinstance(array, Convolved):
            yield from (self._unit_of[leaf.array] for leaf in self._leaves[array] if leaf.array in self._unit_of)

    def _may_join(self, array: Array, unit: Unit) -> bool:
        own = [leaf for leaf in self._leaves[array] if leaf.array in unit.arrays]
        others = [leaf.array for leaf in self._leaves[array] if leaf not in own]
        if isinstance(unit.arrays[0], Map) or not all(leaf.is_whole for leaf in own):
            return False
        if not all(self._precedes(each, unit) for each in others):
            return False
        is_late = {leaf.array in self._after_sums for leaf in own}
        if isinstance(array, Sum):
            return True not in is_late and self._suits(array, unit)
        if len(is_late) > 1 or len({tuple(leaf.axes(leaf.array.order)) for leaf in own} | {array.order}) > 1:
            return False
        stores = [each for each in unit.arrays if isinstance(each, Map) and {each in self._after_sums} == is_late]
        reads = {leaf.array for each in [*stores, array] for leaf in self._leaves[each]}
        return len(stores) < (_MOST_SMALL_STORES if True in is_late else _MOST_STORES) and len(reads) <= _MOST_INPUTS

    def _suits(self, total: Sum, unit: Unit) -> bool:
        """A unit's sums are alike, and those in a convolution's keep only its channels."""
        if not (sums := unit.sums):
            root = unit.arrays[0]
            is_of_image = isinstance(root, Convolved) and root.problem.direction != "bwd_weight"
            return is_of_image and total.reads[0].shape == root.shape and kept_axes(total) == {"d1"}
        first = sums[0]
        is_alike = (first.reads[0].shape, kept_axes(first)) == (total.reads[0].shape, kept_axes(total))
        return is_alike and first.has_short_runs == total.has_short_runs and len(sums) < _MOST_SUMS

    def _precedes(self, array: Array, unit: Unit) -> bool:
        if array not in self._unit_of:
            return array.position < unit.position
        return self._unit_of[array].floats or self._units.index(self._unit_of[array]) < self._units.index(unit)

    def _join_neighbours(self) -> None:
        for unit in list(self._units):
            if not isinstance(root := unit.arrays[0], Convolved):
                continue
            if root.weights_gradient in self._unit_of:
                self._merge(unit, self._unit_of[root.weights_gradient])
                self._join_operand(unit)
            elif (producer := self._unit_of.get(root.reads[0].array)) and self._may_take_over(unit, producer):
                self._take_over(unit, producer)

    def _join_operand(self, unit: Unit) -> None:
        """A short layer's two gradients take in that of its bias, and then what computes their operand."""
        root = unit.arrays[0]
        if not is_short_depthwise(root) or unit.sums:
            return
        operand = root.operands[0]
        bias = [each for each in operand.readers if each in self._unit_of and is_bias_gradient(each, root)][:1]
        for other in (self._unit_of[each] for each in (*bias, operand) if each in self._unit_of):
            first = other.arrays[0]
            is_private = first is operand and bool(bias) and set(operand.readers) <= set(unit.arrays)
            if other is unit or other.sums not in ([], bias) or self._units.index(other) > self._units.index(unit):
                continue
            if (first in bias or is_private or is_forward(first, root)) and self._could_run(unit, other):
                self._take_over(unit, other)

    def _take_over(self, unit: Unit, earlier: Unit) -> None:
        self._units.remove(unit)
        self._units.insert(self._units.index(earlier), unit)
        unit.position = earlier.position
        self._merge(unit, earlier)

    def _may_take_over(self, unit: Unit, producer: Unit) -> bool:
        """Whether a 1 x 1 layer can run where the map that it reads does, and so might compute that on the way in."""
        root = unit.arrays[0]
        assert isinstance(root, Convolved)
        is_pointwise = {*root.problem.filter_size, *root.problem.stride} == {1} and root.problem.direction == "fwd"
        if not is_pointwise or producer.floats or not isinstance(producer.arrays[0], Map):
            return False
        return self._could_run(unit, producer)

    def _could_run(self, unit: Unit, earlier: Unit) -> bool:
        """Whether all that it reads is there when an earlier unit runs, or comes from that."""
        read = {leaf.array for array in unit.arrays for leaf in self._leaves[array]}
        return all(self._precedes(each, earlier) for each in read - {*unit.arrays, *earlier.arrays})

    def _merge(self, unit: Unit, other: Unit) -> None:
        self._units.remove(other)
        unit.arrays += other.arrays
        self._unit_of |= dict.fromkeys(other.arrays, unit)

    def finished(self) -> list[Unit]:
        self._join_neighbours()
        storage, readers = self._storage, dict[Array, list[Array]]()
        for array, found in self._leaves.items():
            for operand in dict.fromkeys(leaf.array for leaf in found):
                readers.setdefault(operand, []).append(array)
        for unit in self._units:
            read = (leaf.array for array in unit.arrays for leaf in self._leaves[array])
            unit.inputs = [each for each in dict.fromkeys(read) if each not in unit.arrays]
            for array in unit.arrays:
                is_read = any(self._unit_of[each] is not unit for each in readers.get(array, ()))
                is_exported = array in storage.exported and array.node is not None
                if is_read or is_exported or array in storage.updates:
                    unit.outputs.append(array)
                if array in storage.updates and not is_read and not is_exported:
                    old = storage.views[storage.updates[array].args[0]].array
                    if readers.get(old) == [array] and self._may_overwrite(array, old):
                        unit.overwrites[array] = old
        return self._in_running_order()

    def _may_overwrite(self, array: Array, old: Array) -> bool:
        """Each element must be read only by the thread that replaces it, and only once."""
        unit, reads = self._unit_of[array], [leaf for leaf in self._leaves[array] if leaf.array is old]
        is_in_epilogue = isinstance(unit.arrays[0], Convolved) and array not in self._after_sums
        is_alone = old not in self._storage.exported and not is_in_epilogue
        return is_alone and len(array.order) <= 1 and all(leaf.indices == own_indices(old.shape) for leaf in reads)

    def _in_running_order(self) -> list[Unit]:
        ordered: dict[Unit, None] = {}

        def place(unit: Unit, position: int) -> None:
            if unit not in ordered:
                for each in unit.inputs:
                    if each in self._unit_of:
                        place(self._unit_of[each], position)
                unit.position, ordered[unit] = position, None

        for unit in self._units:
            place(unit, unit.position)
        return [unit for unit in ordered if unit.outputs]


def kept_axes(total: Sum) -> set[str]:
    return {index.name for index in total.kept} - {""}
