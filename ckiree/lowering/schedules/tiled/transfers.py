"""CK's own data movement on AMD GPUs: its LDS layout, and the clusters of threads that fill it and store the sums."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ckiree.dialects.control import when
from ckiree.dialects.memory import Pointer
from ckiree.dialects.tile import Tile
from ckiree.dialects.values import Int, Value, pack, unravel
from ckiree.lowering.kernel.copier import Copier, CopySlot, Fetched
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.kernel.tile_walk import Work

K0, INDEX, K1 = range(3)  # The axes of an operand's tile. INDEX is M or N.


@dataclass(frozen=True, kw_only=True)
class PaddedPanel(Panel):
    """[K0, count + extra, K1], with no swizzle."""

    k1: int
    extra: int
    k_major: bool = True

    @property
    def bytes(self) -> int:
        return (self.count + self.extra) * self.depth * self.dtype.bytes

    @property
    def widest(self) -> int:
        return math.gcd(super().widest, self.k1)

    def place(self, base: Pointer, index: Int, k: Int) -> Pointer:
        return base.cast(self.dtype) + ((k // self.k1 * (self.count + self.extra) + index) * self.k1 + k % self.k1)


@dataclass(frozen=True, kw_only=True)
class ThreadCluster:
    """Threads in a grid of `lengths`, each with one box of a tile. An order lists the axes, fastest last."""

    lengths: tuple[int, ...]
    box: tuple[int, ...]
    thread_order: tuple[int, ...]
    access_order: tuple[int, ...]

    @property
    def threads(self) -> int:
        return math.prod(self.lengths)

    def corner(self, thread: Value) -> list[Int]:
        """Where a thread's box starts. A spare thread gets another's, so that its addresses are valid."""
        digits = unravel(thread % self.threads, [self.lengths[axis] for axis in self.thread_order])
        return [digits[self.thread_order.index(axis)] * size for axis, size in enumerate(self.box)]

    def place_of_vector(self, lanes: int, thread: Value, number: Int) -> tuple[Int, Int]:
        """In a tile of rows and columns, whose vectors are numbered thread by thread."""
        row, column = unravel(number // self.threads * lanes, (0, self.box[1]))
        first_row, first_column = self.corner(thread)
        return first_row + row, first_column + column

    def vectors(self, along: int, width: int) -> list[tuple[int, ...]]:
        """Where each vector starts within a box, in the order of access."""
        starts = [range(0, size, width if axis == along else 1) for axis, size in enumerate(self.box)]
        return sorted(itertools.product(*starts), key=lambda at: [at[axis] for axis in self.access_order])


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """How one operand reaches LDS. Without a cluster, consecutive threads copy consecutive vectors."""

    panel: PaddedPanel
    cluster: ThreadCluster | None
    load_width: int
    store_width: int


def transfer_for(tile: Tile, name: str, side: Side, shape: Panel, threads: int) -> Transfer | None:
    """What the tile asks of operand "a" or "b", if it says anything about the layout."""
    k1, extra = getattr(tile, f"{name}k1") or tile.k1, getattr(tile, f"{name}_lds_extra")
    lengths, store_width = (getattr(tile, f"{name}_{field}") for field in ("cluster_lengths", "dst_scalar_per_vector"))
    if not (k1 or extra or lengths):
        return None
    k1 = math.gcd(k1 or shape.widest, shape.depth)
    panel = PaddedPanel(dtype=shape.dtype, count=shape.count, depth=shape.depth, k1=k1, extra=extra or 0)
    extents, store_width = (panel.depth // k1, panel.count, k1), math.gcd(store_width or k1, panel.widest)
    if not lengths or not _covers(lengths[-3:], extents, threads):
        store_width = math.gcd(store_width, side.lanes) if side.k_major else 1
        return Transfer(panel=panel, cluster=None, load_width=side.lanes, store_width=store_width)
    box = tuple(extent // length for extent, length in zip(extents, lengths[-3:]))
    cluster = ThreadCluster(
        lengths=lengths[-3:],
        box=box,
        thread_order=last_three(getattr(tile, f"{name}_cluster_order")),
        access_order=last_three(getattr(tile, f"{name}_src_access_order")),
    )
    load_width = math.gcd(side.lanes, box[K1 if side.k_major else INDEX])
    return Transfer(panel=panel, cluster=cluster, load_width=load_width, store_width=math.gcd(store_width, box[K1]))


def last_three(order: Sequence[int] | None) -> tuple[int, ...]:
    """An order of the tile's axes, without the batch axis that CK's split-K kernels put first."""
    if not order or len(order) < 3:
        return (K0, INDEX, K1)
    spare = len(order) - 3
    return tuple(axis - spare for axis in order if axis >= spare)


def store_cluster(tile: Tile, rows: int, columns: int, lanes: int, threads: int) -> ThreadCluster | None:
    """The tile's cluster for one pass of sums, if it gives each thread whole vectors."""
    lengths = tile.c_cluster_lengths and tile.c_cluster_lengths[1::2]
    if not lengths or not _covers(lengths, (rows, columns // lanes), threads):
        return None
    box = (rows // lengths[0], columns // lengths[1])
    return ThreadCluster(lengths=lengths, box=box, thread_order=(0, 1), access_order=(0, 1))


def _covers(lengths: Sequence[int], extents: Sequence[int], threads: int) -> bool:
    return math.prod(lengths) <= threads and not any(extent % length for extent, length in zip(extents, lengths))


class PaddedCopier(Copier):
    """Fills a padded panel. A thread regroups the elements that it loaded into vectors along K1."""

    def __init__(self, work: Work, side: Side, transfer: Transfer, thread: Value, threads: int, *, run: int):
        self.transfer = transfer
        super().__init__(work, side, transfer.panel, thread, threads, run=run, is_async=False)

    def _slots(self, thread: Value, threads: int) -> list[CopySlot]:
        cluster, k1 = self.transfer.cluster, self.transfer.panel.k1
        if not cluster:
            return super()._slots(thread, threads)
        self.corner, active = cluster.corner(thread), cluster.threads == threads or thread < cluster.threads
        self.loads = cluster.vectors(K1 if self.side.k_major else INDEX, self.side.lanes)
        places = [self._in_tile(at, k1) for at in self.loads]
        return [
            CopySlot(index, 0, k, active) if self.side.k_major else CopySlot(k, 0, index, active) for index, k in places
        ]

    def _in_tile(self, at: Sequence[int], k1: int) -> tuple[Int, Int]:
        return self.corner[INDEX] + at[INDEX], self.corner[K0] * k1 + self.corner[K1] + (at[K0] * k1 + at[K1])

    def _place(self, base: Pointer, slot: CopySlot, lane: int) -> Pointer:
        return self.panel.place(base, *self._index_and_depth(slot._replace(along=slot.along + lane)))

    @property
    def _store_width(self) -> int:
        return self.transfer.store_width

    def stores(self, base: Pointer, fetched: list[Fetched]) -> list[Callable[[], None]]:
        if cluster := self.transfer.cluster:
            return [partial(self._store_box, cluster, base, fetched)]
        return super().stores(base, fetched)

    def _store_box(self, cluster: ThreadCluster, base: Pointer, fetched: list[Fetched]) -> None:
        panel, width = self.transfer.panel, self.transfer.store_width
        with when(self.slots[0].active):
            elements = {}
            for (k0, index, k1), each in zip(self.loads, fetched):
                for lane, element in enumerate(self.masked(each).elements()):
                    elements[(k0, index, k1 + lane) if self.side.k_major else (k0, index + lane, k1)] = element
            for k0, index, k1 in cluster.vectors(K1, width):
                vector = pack([elements[k0, index, k1 + lane] for lane in range(width)])
                panel.place(base, *self._in_tile((k0, index, k1), panel.k1)).store(vector)
