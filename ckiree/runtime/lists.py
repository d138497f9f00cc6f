"""Calls a list of GEMMs: one buffer for each operand, and a table that finds each group's part of it.

A row of the table holds M, N and K, then an element offset and a leading dimension for each buffer.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckiree.errors import ArgumentError, DeviceError
from ckiree.limits import LARGEST_SIZE, require_at_most
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.calls import Shortcut, check_depth, check_dtype, check_writable
from ckiree.runtime.launcher import Executor, Launcher
from ckiree.runtime.manifest import Argument, Manifest
from ckiree.runtime.scalars import with_scalars
from ckiree.runtime.spaces import ALIGNMENT, HOST, Array, Gpu, Layout, Parts, Space, overlap

Column = np.ndarray  # An int64 for each group.


class _Operand:
    """The arrays that share one buffer."""

    def __init__(
        self, space: Space, argument: Argument, shapes: list[Any], order: list[int], multiples: list[int]
    ) -> None:
        self._space, self._name, self._dtype = space, argument.name, argument.dtype
        self._shapes, self._order = shapes, order
        self._itemsize = np.dtype(argument.dtype).itemsize
        self._offset_multiple, self._leading_multiple = multiples
        self.parts = Parts(shapes, order, math.lcm(ALIGNMENT // self._itemsize, self._offset_multiple))
        self.size = self.parts.size
        self._dense_leading = [shape[order[1]] if len(order) == 2 else 0 for shape in shapes]
        self.packed_columns = (_column(self.parts.offsets), _column(self._dense_leading))
        self.allocate = space.allocator([self.size], argument.dtype)
        self._leading: list[int | None] = []  # None for an array that cannot be used where it is.
        self._in_place: tuple[Column, Column] | None = None  # If all can: 1 where they have elements, and `_leading`.
        self.extents = _column([])  # In bytes, and 0 for an array that is copied.

    def match(self, arrays: list[Array]) -> None:
        if len(arrays) != len(self._shapes):
            raise ArgumentError(f"a has {len(self._shapes)} groups and {self._name} has {len(arrays)}")
        extents = []
        for group, (array, shape) in enumerate(zip(arrays, self._shapes)):
            name, layout = f"{self._name}[{group}]", Layout.of(array)
            check_dtype(name, layout, self._dtype)
            if layout.shape != shape:
                raise ArgumentError(f"{name} has shape {list(layout.shape)}; it must be {list(shape)}")
            if self._name == "out":
                check_writable(name, layout)
            if len(shape) == 2:
                leading = layout.leading_dimension(self._order)
            else:
                leading = 0 if layout.is_dense(self._order) else None
            serves = layout.space is self._space and leading is not None and not leading % self._leading_multiple
            self._leading.append(leading if serves else None)
            extents.append(layout.extent if serves else 0)
        self.extents = _column(extents)
        if None not in self._leading:
            self._in_place = np.sign(self.extents), _column(self._leading)

    def views(self, buffer: Array) -> list[Array]:
        return self._space.views(buffer, self.parts)

    def packed(self, arrays: list[Array]) -> Array:
        buffer = self.allocate()
        for view, array in zip(self.views(buffer), arrays):
            self._space.copy(view, array)
        return buffer

    def scattered(self, addresses: Column, base: int) -> tuple[Column, Column] | None:
        """The columns that reach the arrays from the address `base`, if a kernel can use them all where they are."""
        if not self._in_place:
            return None
        has_elements, leading = self._in_place
        distances = (addresses - base) * has_elements
        if np.count_nonzero(distances % (self._itemsize * self._offset_multiple)):
            return None
        return distances // self._itemsize, leading

    def mended(self, arrays: list[Array], base: int, copies: list[Array]) -> tuple[Column, Column]:
        """Like `scattered`, with a copy of each array that needs one. `copies` keeps those alive."""
        offsets, leadings, address = [], [], self._space.address
        for array, leading, dense in zip(arrays, self._leading, self._dense_leading):
            if leading is None or (address(array) - base) % (self._itemsize * self._offset_multiple):
                array, leading = self._space.staged(array, self._dtype, self._order), dense
                copies.append(array)
            offsets.append((address(array) - base) // self._itemsize if math.prod(array.shape) else 0)
            leadings.append(leading)
        return _column(offsets), _column(leadings)


class ListCall:
    """On the CPU and on CUDA, the table reaches the arrays where they are. Elsewhere they are packed."""

    def __init__(self, manifest: Manifest, executor: Executor, space: Space, arguments: Arguments) -> None:
        assert manifest.problem
        arrays, executor = with_scalars(manifest, executor, arguments.scalars)
        problem, declared = manifest.problem, arrays[:-1]
        sizes = _matrix_sizes(arguments.inputs["a"], arguments.inputs["b"])
        multiples = manifest.table_multiples or [1] * (3 + 2 * len(declared))
        halves = 2 if problem.get("activation") == "swiglu" else 1
        _check_multiples(sizes, [multiples[0], math.lcm(multiples[1], halves), multiples[2]])

        check_depth(manifest, max(k for _, _, k in sizes))
        operands = []
        for number, argument in enumerate(declared):
            name = argument.name
            order = [0, 1] if name == "out" else problem[name][0]["order"]
            shapes = [_shape(name, m, n // halves if name == "out" else n, k)[: len(order)] for m, n, k in sizes]
            operands.append(_Operand(space, argument, shapes, order, multiples[3 + 2 * number : 5 + 2 * number]))
            if name != "out" or arguments.outs:
                operands[-1].match(arguments.inputs.get(name, arguments.outs))
        *self._operands, self._out = operands

        self._space, self._size_columns = space, tuple(map(_column, zip(*sizes)))
        self._row_order = np.arange(len(sizes))
        self._extents = np.concatenate([operand.extents for operand in operands])
        self._reads_out, self._out_dtype = bool(problem["beta"]), declared[-1].dtype
        self._launcher = executor if isinstance(executor, Launcher) else None
        self._anchors: list[Array] = []
        self._device_table: Any = None
        if isinstance(space, Gpu) and space.driver == "cuda" and manifest.direct:
            from ckiree.runtime.tables import device_table

            self._anchors = [space.anchor.view(getattr(space.torch, argument.dtype)) for argument in declared]
            self._device_table = device_table
            # Blocks take tiles in turn, so they finish together if the groups with the largest K come first.
            self._row_order = np.argsort(-self._size_columns[2], kind="stable")
        elif self._launcher:
            self._anchors = [space.anchor] * len(declared)
        extents = [*(operand.size for operand in operands), len(sizes)]
        self._sizes = {str(argument.shape[0]): extent for argument, extent in zip(manifest.inputs, extents)}
        if manifest.direct:
            manifest.direct.derive(self._sizes)
        self._run = executor.bind(space, self._sizes) if self._out.size else None

    def __call__(self, arguments: Arguments) -> list[Array]:
        if self._run is None:
            return self._out.views(self._out.allocate())
        inputs, outs, copies = list(arguments.inputs.values()), arguments.outs, []  # type: ignore[var-annotated]
        columns, out_columns = self._size_columns, None
        if self._anchors:
            address = self._space.address
            buffers, base = self._anchors[:-1], address(self._anchors[0])
            addresses = _column(list(map(address, itertools.chain(*inputs, outs))))
            by_operand = addresses.reshape(-1, len(inputs[0]))
            for operand, arrays, own in zip(self._operands, inputs, by_operand):
                columns += operand.scattered(own, base) or operand.mended(arrays, base, copies)
            if outs and self._launcher and not self._overlaps(addresses):
                out_columns = self._out.scattered(by_operand[-1], base)
        else:
            buffers = [operand.packed(arrays) for operand, arrays in zip(self._operands, inputs)]
            columns += tuple(column for operand in self._operands for column in operand.packed_columns)

        table = self._table(self._rows(columns + (out_columns or self._out.packed_columns)))
        if out_columns:
            self._run([*buffers, self._anchors[-1], table], [self._anchors[-1]])
            return list(outs)
        packed = self._out.packed(outs) if self._reads_out else self._out.allocate()
        (packed,) = self._run([*buffers, packed, table], [packed])
        results = self._out.views(packed)
        for out, result in zip(outs, results):
            self._space.copy(out, result)
        return results

    def shortcut(self, arguments: Arguments, results: Space) -> Shortcut | None:
        if not self._launcher or self._run is None:
            return None
        start, address = self._launcher.bind_addresses(self._space, self._sizes), self._space.address
        allocate, base = results.allocator([self._out.size], self._out_dtype), address(self._anchors[0])
        operands, groups = self._operands + [self._out] * bool(arguments.outs), len(self._size_columns[0])

        @functools.lru_cache(maxsize=8)  # Allocators soon give the same addresses again.
        def rows_for(as_bytes: bytes) -> bytes | None:
            columns, addresses = self._size_columns, np.frombuffer(as_bytes, np.int64)
            for operand, own in zip(operands, addresses.reshape(-1, groups)):
                if not (found := operand.scattered(own, base)):
                    return None
                columns += found
            if self._out not in operands:
                return self._rows(columns + self._out.packed_columns)
            return None if self._overlaps(addresses) else self._rows(columns)

        def run(addresses: bytes, values: Sequence[Any]) -> list[Array] | None:
            if not (rows := rows_for(addresses)):
                return None
            table, packed = self._table(rows), allocate() if values[-1] is None else None
            out = base if packed is None else results.address(packed)
            start([base] * len(self._operands) + [out, address(table), out])
            return list(values[-1]) if packed is None else results.views(packed, self._out.parts)

        return run

    def _overlaps(self, addresses: np.ndarray) -> bool:
        """Whether `out` shares memory with an input that is used in place. Its addresses are the last."""
        starts, ends = addresses.copy(), addresses + self._extents
        starts.sort()
        ends.sort()
        if not np.count_nonzero(starts[1:] < ends[:-1]):  # No two arrays share any, which is quicker to tell.
            return False
        spans, groups = list(zip(addresses.tolist(), self._extents.tolist())), len(self._row_order)
        return overlap(spans[:-groups], spans[-groups:])

    def _rows(self, columns: tuple[Column, ...]) -> bytes:
        """A table as bytes, which remember their hash."""
        return np.array(columns).T.take(self._row_order, 0).tobytes()

    def _table(self, rows: bytes) -> Array:
        groups = len(self._size_columns[0])
        if self._device_table:
            return self._device_table(self._space, rows, groups)
        if isinstance(self._space, Gpu) and self._space.torch.cuda.is_current_stream_capturing():
            raise DeviceError(
                "a graph cannot capture a list of GEMMs on ROCm; use offsets, or call it outside the capture"
            )
        table = np.frombuffer(rows, np.int64).reshape(groups, -1).copy()
        return table if self._space is HOST else self._space.staged(table, "int64", (0, 1))


def _column(numbers: Sequence[Any]) -> Column:
    return np.array(numbers, np.int64)


def _shape(name: str, m: int, n: int, k: int) -> tuple[int, ...]:
    return {"a": (m, k), "b": (k, n), "bias": (n,), "scale_a": (m,), "scale_b": (n,), "out": (m, n)}[name]


def _matrix_sizes(a: list[Array], b: list[Array]) -> list[tuple[int, int, int]]:
    if len(a) != len(b):
        raise ArgumentError(f"a has {len(a)} groups and b has {len(b)}")
    for group, (left, right) in enumerate(zip(a, b)):
        if left.ndim != 2 or right.ndim != 2:
            raise ArgumentError(
                f"a[{group}] and b[{group}] have {left.ndim} and {right.ndim} axes; they must be [M, K] and [K, N]"
            )
        require_at_most(LARGEST_SIZE, max(*left.shape, *right.shape), f"the longest axis of group {group}")
    return [(left.shape[0], right.shape[1], left.shape[1]) for left, right in zip(a, b)]


def _check_multiples(sizes: list[tuple[int, int, int]], multiples: list[int]) -> None:
    for group, row in enumerate(sizes):
        for name, size, multiple in zip("MNK", row, multiples):
            if size % multiple:
                raise ArgumentError(
                    f"group {group} has {name}={size}, and this kernel needs a multiple of {multiple}; "
                    "one compiled with aligned=False takes any size"
                )
