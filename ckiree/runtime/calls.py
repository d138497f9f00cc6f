"""Checks a call's arrays against a manifest once, and then gets each like call to an executor with little work."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ckiree.errors import ArgumentError, DTypeError
from ckiree.limits import LARGEST_SIZE, MOST_INT32_PRODUCTS, require_at_most
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.launcher import Executor, Launcher, Run, Start
from ckiree.runtime.manifest import Argument, Manifest
from ckiree.runtime.scalars import with_scalars
from ckiree.runtime.spaces import ALIGNMENT, Array, Layout, Space, dense_strides, overlap

# Takes the addresses of a call's arrays, and its values as `Caller.run` does. It returns what the caller gets, or None
# if these addresses do not serve. They are a list, or for a list of GEMMs the bytes of one.
Shortcut = Callable[[Any, Sequence[Any]], Any]
Shape = tuple[int, ...]


class Call(Protocol):
    def __call__(self, arguments: Arguments) -> list[Array]: ...

    def shortcut(self, arguments: Arguments, results: Space) -> Shortcut | None:
        """A quicker way, if there is one, for like arguments that are aligned alike. It allocates in `results`."""


def check_dtype(name: str, layout: Layout, dtype: str) -> None:
    if layout.dtype != dtype:
        raise DTypeError(f"{name} is {layout.dtype}; it must be {dtype}")


def check_writable(name: str, layout: Layout) -> None:
    if layout.size and any(size > 1 and not stride for size, stride in zip(layout.shape, layout.strides)):
        raise ArgumentError(f"{name} is broadcast, so its elements share memory; it must have a place for each")


def check_depth(manifest: Manifest, depth: int) -> None:
    """An int8 GEMM that was compiled for short sums takes them in 32 bits."""
    problem = manifest.problem or {}
    if depth > MOST_INT32_PRODUCTS and [each.dtype for each in manifest.inputs[:2]] == ["int8"] * 2:
        planned = problem["a"] if isinstance(problem["a"], list | tuple) else [problem["a"]]
        if max(each["shape"][1] for each in planned) <= MOST_INT32_PRODUCTS:
            raise ArgumentError(f"K={depth} could overflow this kernel's int32 sums; compile one for a K so long")


def _match(name: str, layout: Layout, argument: Argument, sizes: dict[str, int]) -> None:
    """Checks an array against its declaration, and adds the run-time sizes that it settles to `sizes`."""
    check_dtype(name, layout, argument.dtype)
    for size, declared in zip(layout.shape, argument.shape):
        if isinstance(declared, str) and declared != "?" and len(layout.shape) == len(argument.shape):
            sizes.setdefault(declared, size)
    expected = _resolved(argument, sizes)
    if len(expected) != len(layout.shape) or any(want not in ("?", size) for want, size in zip(expected, layout.shape)):
        raise ArgumentError(f"{name} has shape {list(layout.shape)}; it must be [{', '.join(map(str, expected))}]")


def _settle_by_result(old_values: Argument, arguments: Arguments, sizes: dict[str, int]) -> None:
    """Adds the run-time sizes that only the input "out" has."""
    shape = arguments.result_shape or (tuple(arguments.outs[0].shape) if arguments.outs else None)
    if shape is None:
        raise ArgumentError("under a stride, dy does not settle the input's size, so this kernel needs out to tell it")
    if len(shape) != len(old_values.shape):
        raise ArgumentError(f"out has shape {list(shape)}; it must have {len(old_values.shape)} axes")
    for size, declared in zip(shape, old_values.shape):
        if isinstance(declared, str):
            sizes.setdefault(declared, size)


def _fits(argument: Argument, shape: Shape, sizes: dict[str, int]) -> bool:
    """As `_match` does, in a tenth of its time."""
    for size, declared in zip(shape, argument.shape):
        if size != (sizes.setdefault(declared, size) if type(declared) is str else declared) or not size:
            return False
    return True


def is_dense(shape: Shape, strides: Shape, order: Sequence[int]) -> bool:
    dense = dense_strides(shape, order)
    return strides == dense or all(size == 1 or stride == each for size, stride, each in zip(shape, strides, dense))


def _resolved(argument: Argument, sizes: dict[str, int]) -> list[int | str]:
    return [sizes.get(size, size) if isinstance(size, str) else size for size in argument.shape]


def _ragged_size(inputs: Mapping[str, Array]) -> int:
    return inputs["a"].shape[1] if inputs["b"].ndim == 2 else len(inputs.get("gather", inputs["a"]))


def _check_offsets(offsets: Any, rows: int) -> None:
    last = 0
    for group, end in enumerate(offsets.tolist()):
        if not last <= end <= rows:
            raise ArgumentError(
                f"offsets[{group}] is {end}; offsets are the groups' cumulative ends, "
                f"so they must not decrease, and must be from 0 to {rows}"
            )
        last = end


def _with_old_values(start: Start, place: int, first_output: int) -> Start:
    def start_in_place(addresses: list[int]) -> None:
        addresses.insert(place, addresses[first_output])
        start(addresses)

    return start_in_place


class DenseCall:
    """A call with one array for each of the manifest's inputs."""

    def __init__(self, manifest: Manifest, executor: Executor, space: Space, arguments: Arguments) -> None:
        self._space, self._outputs, self._direct = space, manifest.outputs, manifest.direct
        self._has_host_offsets = bool(manifest.problem) and isinstance(arguments.inputs.get("offsets"), np.ndarray)
        arrays, executor = with_scalars(manifest, executor, arguments.scalars)
        names = [argument.name for argument in arrays]
        self._old_values_at = names.index("out") if "out" in names else None
        self._old_values = None if self._old_values_at is None else arrays[self._old_values_at]
        if len(arguments.outs) > len(manifest.outputs):
            raise ArgumentError(f"out holds {len(arguments.outs)} arrays, for {len(manifest.outputs)} results")

        sizes: dict[str, int] = {}
        declared = [argument for argument in arrays if argument.name != "out"]
        self._inputs = self._matched(declared, list(arguments.inputs.values()), sizes)
        if self._old_values:
            _settle_by_result(self._old_values, arguments, sizes)
        for name, size in sizes.items():
            require_at_most(LARGEST_SIZE, size, f"the run-time size {name}")
        if manifest.direct:
            manifest.direct.derive(sizes)
        self._outs = self._matched(manifest.outputs, arguments.outs, sizes, written=True)
        if (manifest.problem or {}).get("kind") == "grouped_gemm":
            check_depth(manifest, arguments.inputs["a"].shape[1])

        shapes = [_resolved(output, sizes) for output in manifest.outputs]
        self._allocators: list[Callable[[], Array]] = [
            space.allocator(shape, output.dtype, output.order)  # type: ignore[arg-type]
            for shape, output in zip(shapes, manifest.outputs)
            if all(isinstance(size, int) for size in shape)
        ]
        is_empty = all(0 in shape for shape in shapes) and len(self._allocators) == len(shapes)
        if not manifest.direct and not is_empty:
            self._allocators = []
        self._launcher = executor if isinstance(executor, Launcher) and not is_empty else None
        self._sizes, self._shapes, self._executor = sizes, shapes, None if is_empty else executor
        if not self._launcher:
            _ = self._run  # It says so now if there is no such device.

    @functools.cached_property
    def _run(self) -> Run:
        """A call that has a shortcut never needs it."""
        return self._executor.bind(self._space, self._sizes) if self._executor else lambda inputs, outputs: outputs

    def _matched(
        self, declared: Sequence[Argument], arrays: list[Array], sizes: dict[str, int], *, written: bool = False
    ) -> list[tuple[Argument, bool, int]]:
        """For each array: its declaration, whether its layout serves as it is, and its bytes."""
        matched = []
        for argument, array in zip(declared, arrays):
            layout = Layout.of(array)
            _match("out" if written else argument.name, layout, argument, sizes)
            if written:
                check_writable("out", layout)
            serves = layout.space is self._space and layout.is_dense(argument.order)
            matched.append((argument, serves, layout.size * layout.itemsize))
        return matched

    def __call__(self, arguments: Arguments) -> list[Array]:
        if self._has_host_offsets:
            _check_offsets(arguments.inputs["offsets"], _ragged_size(arguments.inputs))
        space, address = self._space, self._space.address
        inputs = [
            array if serves and not address(array) % ALIGNMENT else space.staged(array, argument.dtype, argument.order)
            for array, (argument, serves, _) in zip(arguments.inputs.values(), self._inputs)
        ]
        if arguments.outs:
            return self._run_into(inputs, arguments.outs)
        outputs = [allocate() for allocate in self._allocators]
        if self._old_values_at is not None:  # Only its shape is read.
            inputs.insert(self._old_values_at, outputs[0])
        return self._run(inputs, outputs)

    def _run_into(self, inputs: list[Array], outs: list[Array]) -> list[Array]:
        space = self._space
        read = [(space.address(array), size) for array, (_, _, size) in zip(inputs, self._inputs)]
        outputs = []
        for out, (argument, serves, size) in zip(outs, self._outs):
            if serves and not (start := space.address(out)) % ALIGNMENT and not overlap(read, [(start, size)]):
                outputs.append(out)
            elif self._old_values_at is not None:
                outputs.append(space.staged(out, argument.dtype, argument.order))
            else:
                outputs.append(space.allocator(out.shape, argument.dtype, argument.order)())
        if self._old_values_at is not None:
            inputs.insert(self._old_values_at, outputs[0])
        results = self._run(inputs, outputs + [allocate() for allocate in self._allocators[len(outs) :]])
        for out, result in zip(outs, results):
            if result.shape != out.shape:
                raise ArgumentError(f"out has shape {list(out.shape)}; it must be {list(result.shape)}")
            if result is not out:
                space.copy(out, result)
        return results

    def shortcut(self, arguments: Arguments, results: Space) -> Shortcut | None:
        all_serve = all(serves for _, serves, _ in self._inputs + self._outs)
        if not self._launcher or not all_serve or math.gcd(*arguments.addresses()) % ALIGNMENT:
            return None
        run = self._shortcut(self._sizes, self._shapes, [size for _, _, size in self._inputs + self._outs], results)
        if not run or not self._has_host_offsets:
            return run
        place, rows = list(arguments.inputs).index("offsets"), _ragged_size(arguments.inputs)

        def checked(addresses: list[int], values: Sequence[Any]) -> Any:
            _check_offsets(values[place], rows)
            return run(addresses, values)

        return checked

    def resized(
        self, shapes: Sequence[Shape], strides: Sequence[Shape] | None, result_shape: Shape | None, results: Space
    ) -> Shortcut | None:
        """The shortcut for arrays that differ from this call's only in size. Without `strides`, they are dense.

        None if they do not serve as they are, or are wrong: a call that is made anew then says why.
        """
        sizes, inputs, declared = dict[str, int](), len(self._inputs), [each[0] for each in self._inputs + self._outs]
        if not self._launcher or not self._direct or not all(map(_fits, declared[:inputs], shapes, [sizes] * inputs)):
            return None
        if strides and not all(map(is_dense, shapes, strides, [each.order for each in declared])):
            return None
        given = [*shapes[inputs:], result_shape] if result_shape else shapes[inputs:]
        if self._old_values and not (given and _fits(self._old_values, given[0], sizes)):
            return None
        try:
            self._direct.derive(sizes)
        except ArgumentError:
            return None
        outputs = [_resolved(each, sizes) for each in self._outputs]
        if any(list(each) != outputs[0] for each in given):
            return None
        extents = zip(shapes, declared) if self._outs else ()
        return self._shortcut(
            sizes, outputs, [math.prod(shape) * np.dtype(each.dtype).itemsize for shape, each in extents], results
        )

    def _shortcut(
        self, sizes: dict[str, int], shapes: list[Any], extents: list[int], results: Space
    ) -> Shortcut | None:
        """`shapes` are the outputs', and `extents` the bytes of the arrays that are given."""
        assert self._launcher
        start = self._launcher.bind_addresses(self._space, sizes)
        if (place := self._old_values_at) is not None:
            start = _with_old_values(start, place, len(self._inputs))
        if not self._outs:
            return self._allocating(start, shapes, results)
        return self._writing(start, extents) if len(self._outputs) == 1 else None

    def _allocating(self, start: Start, shapes: list[Any], results: Space) -> Shortcut:
        allocators = [results.allocator(shape, each.dtype, each.order) for shape, each in zip(shapes, self._outputs)]
        allocate, address = allocators[0], results.address

        def one(addresses: list[int], values: Sequence[Any]) -> Array:
            result = allocate()
            addresses.append(address(result))
            start(addresses)
            return result

        def several(addresses: list[int], values: Sequence[Any]) -> tuple[Array, ...]:
            outputs = tuple([allocate() for allocate in allocators])
            start([*addresses, *map(address, outputs)])
            return outputs

        return one if len(allocators) == 1 else several

    def _writing(self, start: Start, extents: list[int]) -> Shortcut:
        *input_bytes, out_bytes = extents

        def run(addresses: list[int], values: Sequence[Any]) -> Array | None:
            out = addresses[-1]
            for address, size in zip(addresses, input_bytes):
                if address - out_bytes < out < address + size:
                    return None
            start(addresses)
            return values[-1]

        return run
