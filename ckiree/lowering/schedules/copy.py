"""Copies between layouts on a GPU.

Each thread moves small patches: it loads vectors along the source's contiguous axis, and stores vectors along the
destination's. A transposition thus happens in registers, and a warp covers whole sectors on both sides.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ckiree.dialects.control import when
from ckiree.dialects.dtypes import DType
from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import Bool, Int, Value, ceil_div, minimum, on_device, pack, select, unravel, value_of
from ckiree.lowering.kernel.block import Block
from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.schedules.costs import Costs
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Apply, Expr, Extent, Load, Operand, Poly, Sum, converted, flatten
from ckiree.lowering.spec.sizes import divides, extent, typical
from ckiree.lowering.spec.specs import Elementwise
from ckiree.lowering.spec.strides import count, distance, index_type, main_load, row_major, sharers, step, vector_width
from ckiree.lowering.targets import Target

_THREADS = 256
_SECTOR_BYTES = 32
_WIDEST_BAND = 64
_LARGEST_PATCH = 128  # In elements.
_BYTES_IN_FLIGHT = 64  # For each thread.
_THREAD_REGISTERS, _OTHER_REGISTERS = 65536 // _THREADS, 24
_ROW, _SHARING_ROWS = "shared_row", 4
_BRIEF_US = 20
_SHARING_SPAN, _FEWEST_SHARING = 1 << 13, 1 << 21  # In elements.


@dataclass(frozen=True, kw_only=True)
class Copy:
    """Neighbouring threads take `lanes` patches that are adjacent in the destination, then move along `across`."""

    patch: tuple[tuple[str, int], ...]
    load_vector: int
    store_vector: int
    across: str  # The source's contiguous name.
    lanes: int
    repeats: int


@dataclass(frozen=True)
class _Task:
    sizes: dict[str, Extent]
    source: Operand
    destination: Load
    load: Load | None

    @property
    def loads(self) -> list[Load]:
        return self.source.value.find(Load)

    @property
    def streams(self) -> list[Load]:
        """The main load, and those of other buffers that move as it does."""
        alike = [each for each in self.loads if self.load and each.indices == self.load.indices]
        return list({each.buffer: each for each in alike}.values())


def candidates(spec: Elementwise, target: Target, breadth: int = 0) -> Iterator[Plan]:
    """For sizes that are static and not 0, or bounded."""
    sizes, destination = {name: extent(size) for name, size in spec.sizes.items()}, spec.store.place
    dtype = index_type(spec.elements.static or spec.most_elements or 0)
    task = _with_shared_loads(_merged(sizes, Operand(spec.store.value, spec.guard), destination))
    schedule = _schedule(task, target)
    blocks = ceil_div(math.prod(_grid(task, schedule)), _THREADS * schedule.repeats)
    dispatch = Dispatch(
        name="copy",
        body=lambda block: _emit(task, schedule, dtype, block),
        blocks=blocks,
        threads=_THREADS,
        blocks_per_processor=_resident_blocks(task, schedule),
    )
    moved_bytes = typical(count(sizes)) * sum(each.dtype.bytes / sharers(each) for each in (destination, *task.streams))
    yield Plan(schedules=(schedule,), dispatches=(dispatch,), estimates=(partial(microseconds, moved_bytes, target),))


@dataclass(frozen=True, kw_only=True)
class CopyCosts:
    """A copy runs at the speed of memory."""

    launch_us: float


def microseconds(moved_bytes: float, target: Target, costs: Costs) -> float:
    return costs[CopyCosts].launch_us + moved_bytes / (target.memory_gb_per_s * 1e3)


def side_by_side(first: Plan, second: Plan) -> Plan | None:
    """Two copies that do not read each other's results as one launch, unless one would crowd a long other."""
    both = first.then(second)
    if [each.name for each in both.dispatches] != ["copy"] * 2:
        return None
    (one, other), longer = both.dispatches, max(first, second, key=lambda each: each.microseconds)
    resident = min(one.blocks_per_processor, other.blocks_per_processor)
    if longer.dispatches[0].blocks_per_processor > resident and longer.microseconds > _BRIEF_US:
        return None

    def body(block: Block) -> None:
        start = on_device(one.blocks)
        with when(block.index < start):
            one.body(block)
        with when(block.index >= start):
            other.body(replace(block, index=block.index - start))

    dispatch = replace(one, body=body, blocks=one.blocks + other.blocks, blocks_per_processor=resident)
    return replace(both, dispatches=(dispatch,), estimates=(*both.estimates, lambda costs: -costs[CopyCosts].launch_us))


def _merged(sizes: Mapping[str, Extent], source: Operand, destination: Load) -> _Task:
    """Neighbouring names that every index treats as one axis become the innermost of them."""
    coordinates = flatten("flat", sizes, source, destination)
    merged: dict[str, Extent] = {}
    size: Extent = 1
    for name in sizes:
        size *= sizes[name]
        if coordinates[name].children:
            merged[name], size = size, 1
    unused = {name: 0 for name in sizes if name not in merged}
    source = Operand(converted(source.value, destination.dtype), source.guard).rewrite(unused)
    return _Task(merged or {"flat": 1}, source, destination.rewrite(unused), main_load(source.value, merged))


def _with_shared_loads(task: _Task) -> _Task:
    """If some loads are the same in all rows, as a scale for each channel is, a thread takes several rows."""
    (outer, size), *inner = task.sizes.items()
    shared = [each for each in task.loads if inner and inner[-1][0] in each.names and outer not in each.names]
    if not shared or not isinstance(total := count(task.sizes), int) or distance(task.load, inner[-1][0]) != 1:
        return task
    assert isinstance(size, int)
    rows = math.gcd(size, _SHARING_ROWS if total >= _FEWEST_SHARING else 1)
    # Between a thread's rows lie those of its neighbours.
    most = max(1, _SHARING_SPAN // (total // size))
    between = next(each for each in range(most, 0, -1) if size // rows % each == 0)
    sizes: dict[str, Extent] = {f"{outer}_block": size // rows // between, _ROW: rows, outer: between}
    split = {outer: row_major(sizes)}
    load = task.load and task.load.rewrite(split)
    return _Task(sizes | dict(inner), task.source.rewrite(split), task.destination.rewrite(split), load)


def _resident_blocks(task: _Task, schedule: Copy) -> int:
    """It leaves registers for a patch and its transpose, or for all the loads of a thread."""
    patch = dict(schedule.patch)
    if count(patch) * (task.load or task.destination).dtype.bytes > 128:
        return 2
    loaded = sum(each.dtype.bytes * math.prod(patch.get(name, 1) for name in each.names) for each in task.loads)
    return max(2, min(4, _THREAD_REGISTERS // (_OTHER_REGISTERS + loaded * schedule.repeats // 4)))


def _schedule(task: _Task, target: Target) -> Copy:
    sizes, load, element_bytes = task.sizes, task.load, task.destination.dtype.bytes
    patch, room = dict.fromkeys(sizes, 1), VECTOR_BYTES // element_bytes
    for name in reversed(sizes):
        patch[name] = math.gcd(Poly.of(sizes[name]).multiple(), room // count(patch))
        if patch[name] != sizes[name]:
            break
    store_vector = count(patch)

    across = min(reversed(sizes), key=lambda name: distance(load, name))
    load_vector, load_bytes = 1, load.dtype.bytes if load else element_bytes
    if load:
        most = patch[across] if patch[across] > 1 else _LARGEST_PATCH // store_vector
        most = _guarded_width(task.source.guard, across, min(most, VECTOR_BYTES // load_bytes))
        load_vector = vector_width(load.offset, across, sizes[across], most)
    patch[across] = max(patch[across], load_vector)
    patch |= {_ROW: typical(sizes[_ROW])} if _ROW in sizes else {}

    # Bands are narrow, so that loads stay long, unless their stores would then split sectors.
    patches = math.prod(sizes[name] // patch[name] for name in _after(sizes, across))
    inside = typical(patches)
    store_bytes = store_vector * element_bytes
    lanes = 2 * _SECTOR_BYTES // store_bytes
    if not divides(_SECTOR_BYTES, patches * store_bytes) or inside < lanes:
        lanes = ceil_div(inside, ceil_div(inside, _WIDEST_BAND))
    spare = typical(count(sizes)) // count(patch) // (target.processors * _THREADS * 2)
    return Copy(
        patch=tuple(patch.items()),
        load_vector=load_vector,
        store_vector=store_vector,
        across=across,
        lanes=lanes,
        repeats=max(1, min(_BYTES_IN_FLIGHT // (count(patch) * load_bytes * len(task.streams or [0])), spare, 2)),
    )


def _guarded_width(guard: Expr | None, name: str, most: int) -> int:
    """The most steps of `name`, from a multiple of their number, over which the guard does not change."""

    def is_even(item: Expr, lanes: int) -> bool:
        match item:
            case Apply(op="arith.andi"):
                return all(is_even(part, lanes) for part in item.arguments)
            case Apply(op="within", arguments=(Poly() as index, Poly() as size)) if step(index, name, lanes) == 1:
                return vector_width(index, name, size, lanes) == lanes
        return step(item, name, lanes) == 0

    while guard is not None and most > 1 and not is_even(guard, most):
        most //= 2
    return most


def _after(sizes: Mapping[str, Extent], name: str) -> list[str]:
    return list(sizes)[list(sizes).index(name) + 1 :]


def _grid(task: _Task, schedule: Copy) -> list[Extent]:
    """The patches, in the order of the threads: outer names, bands of the inner names, `across`, and a band's lanes."""
    patches = [task.sizes[name] // size for name, size in schedule.patch]
    axis = list(task.sizes).index(schedule.across)
    return [*patches[:axis], ceil_div(math.prod(patches[axis + 1 :]), schedule.lanes), patches[axis], schedule.lanes]


def _emit(task: _Task, schedule: Copy, dtype: DType, block: Block) -> None:
    grid, patch = _grid(task, schedule), dict(schedule.patch)
    inner = [task.sizes[name] // patch[name] for name in _after(task.sizes, schedule.across)]
    total = math.prod(grid)
    # From the end: L2 still holds what the kernel before wrote last, and will hold what the next one reads first.
    blocks = ceil_div(total, _THREADS * schedule.repeats)
    first = (on_device(blocks - 1) - value_of(block.index, dtype)) * (_THREADS * schedule.repeats) + block.thread

    # Spare threads load another thread's patch, so that no branch separates the loads.
    pending = []
    for repeat in range(schedule.repeats):
        index, is_needed = _clamped(first + repeat * _THREADS, total, _THREADS * schedule.repeats)
        *outer, band, across, lane = unravel(index, grid)
        place, is_inside = _clamped(band * schedule.lanes + lane, math.prod(inner), schedule.lanes)
        starts = [*outer, across, *unravel(place, inner)]
        corner = {name: start * patch[name] for name, start in zip(task.sizes, starts)}
        pending.append((is_needed & is_inside, corner, _read_patch(task, schedule, block.scope, corner)))

    for where, corner, values in pending:
        with when(where):
            for start, (_, scope) in enumerate(_elements(patch, block.scope, corner)):
                if start % schedule.store_vector == 0:
                    scope.pointer(task.destination).store(pack(values[start : start + schedule.store_vector]))


def _clamped(index: Int, size: Extent, multiple: int) -> tuple[Int, Bool]:
    return (index, True) if divides(multiple, size) else (minimum(index, size - 1), index < size)


def _elements(
    patch: Mapping[str, int], scope: Scope, corner: Mapping[str, Int], along: str = "", lanes: int = 1
) -> Iterator[tuple[list[tuple[int, ...]], Scope]]:
    """Each vector of a patch, in row-major order: the places of its elements in the patch, and its first's scope."""
    for offsets in product(*(range(0, size, lanes if name == along else 1) for name, size in patch.items())):
        places = [tuple(at + lane * (name == along) for name, at in zip(patch, offsets)) for lane in range(lanes)]
        yield places, scope.bind(**{name: corner[name] + at for name, at in zip(patch, offsets)})


def _read_patch(task: _Task, schedule: Copy, scope: Scope, corner: Mapping[str, Int]) -> list[Value]:
    """The main load is read along its own axis. The rest of the source is computed along the destination's."""
    patch, guard, load = dict(schedule.patch), task.source.guard, task.load
    loaded: dict[tuple[int, ...], Value] = {}
    if load:
        for places, at in _elements(patch, scope, corner, schedule.across, schedule.load_vector):
            vector = at.evaluate(load, along=schedule.across, lanes=len(places), where=at.holds(guard))
            loaded.update(zip(places, vector.elements()))

    value = task.source.value.rewrite({load: Sum(0, load.dtype)} if load else {})
    along, values = next(reversed(patch)), []
    for places, at in _elements(patch, scope, corner, along, _guarded_width(guard, along, patch[along])):
        holds, sums = at.holds(guard), [pack([loaded[place] for place in places])] if load else []
        vector = at.evaluate(value, along=along, lanes=len(places), sums=sums, where=holds)
        values += value_of(select(holds, vector, 0), value.dtype).broadcast(len(places)).elements()
    return values
