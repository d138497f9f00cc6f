"""Works out the problem that a call's arrays and options describe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ckiree.limits import LARGEST_SIZE, MOST_ELEMENTS
from ckiree.ops.conv.problem import LAYOUTS, Conv, default_layout, size_axes, spatial_rank
from ckiree.ops.experts.problem import KEPT, Experts
from ckiree.ops.gemm.problem import GroupedGemm
from ckiree.ops.problem import ArrayType, dtype_name
from ckiree.ops.reduce.problem import Reduce
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.spaces import ALIGNMENT, HOST, Array, Layout

Known = TypeVar("Known", Conv, Reduce)

_ROW, _COLUMN = (0, 1), (1, 0)
_FACTORS = {"alpha": 1.0, "beta": 0.0}
_MOST_KNOWN = 1024
# Checking a problem takes longer than a launch, so a later one that differs only in its sizes is a copy of the first.
_known: dict[Any, Any] = {}


def gemm_problem(arguments: Arguments, **options: Any) -> GroupedGemm:
    options = _with_dtypes(arguments, options)
    if not arguments.listed:
        return GroupedGemm(**_array_types(arguments), **options)
    types: dict[str, Any] = {}
    strided = False
    for name, arrays in (arguments.inputs | {"out": arguments.outs}).items():
        layouts = [Layout.of(array) for array in arrays]
        matrices = [layout for layout in layouts if len(layout.shape) == 2]
        order = _ROW if name == "out" else _commonest_order(matrices)
        types[name] = [ArrayType(each.shape, each.dtype, order if len(each.shape) == 2 else None) for each in layouts]
        strided |= any(
            each.space is not HOST and (each.leading_dimension(order) or 0) * each.itemsize % ALIGNMENT
            for each in matrices
        )
    del types["out"]
    aligned = False if arguments.misaligned or strided else None
    return GroupedGemm(**types, aligned=aligned, **options)


def experts_problem(arguments: Arguments, **options: Any) -> Experts:
    given = {name: each for name, each in _array_types(arguments).items() if name not in ("dy", *KEPT)}
    return Experts(**given, **_with_dtypes(arguments, options))


def conv_problem(arguments: Arguments, **options: Any) -> Conv:
    operands = {name: Layout.of(array) for name, array in arguments.inputs.items()}
    out = Layout.of(arguments.outs[0]) if arguments.outs else None
    return conv_of(operands, out, **_with_dtypes(arguments, options))


def channels_last_order(rank: int) -> tuple[int, ...]:
    """Of PyTorch's axes, from the outermost."""
    return (0, *range(2, rank), 1)


def conv_of(operands: Mapping[str, Layout], out: Layout | None = None, **options: Any) -> Conv:
    """The result takes the order of `out`, or else the operands' memory format."""
    size = options.pop("input_size", None)
    first, layout = next(iter(operands.values())).shape, options.get("layout")
    if (layout := layout or default_layout(len(first))) not in list(LAYOUTS) or len(first) != len(layout):
        return _new_conv(operands, out, input_size=size, **options)
    (n, start), rank = size_axes(layout), spatial_rank(layout)
    channels = [axis for axis, letter in enumerate(layout) if letter in "GC"]
    forms = [(name, _form(each, None if name in ("w", "bias") else channels)) for name, each in operands.items()]
    key = _key(options, *forms, out and _form(out, channels))
    if known := _known.get(key):
        sides = operands["x"].shape[start : start + rank] if "x" in operands and size is None else size
        sides = (sides,) * rank if type(sides) is int else sides
        if isinstance(sides, list | tuple) and len(sides) == rank and all(type(n) is int and n > 0 for n in sides):
            problem = _with_factors(known.resized(first[n], tuple(sides)), options)
            fits = min(problem.output_size) > 0 and problem.padded_pixels <= LARGEST_SIZE
            if fits and all(getattr(problem, name).shape == each.shape for name, each in operands.items()):
                return problem
    problem = _new_conv(operands, out, input_size=size, **options)
    # The type of a weight gradient of integers depends on its length.
    is_alike = problem.direction != "bwd_weight" or problem.x.element.is_float
    return _remembered(key, problem) if is_alike else problem


def _form(layout: Layout, exact_axes: Sequence[int] | None) -> Any:
    """All that a problem takes from an array, but for its sizes above 1 on the other axes."""
    if exact_axes is None:
        return layout.dtype, layout.shape, layout.strides, layout.plain
    order, shape = layout.order(), layout.shape
    sizes = [size if size < 2 or axis in exact_axes else 2 for axis, size in enumerate(shape)]
    return layout.dtype, order, layout.is_dense(order), *sizes


def _key(options: Mapping[str, Any], *forms: Any) -> Any:
    """1, 1.0 and True are equal, but not all are taken, so options are told apart by their text."""
    others = {name: value for name, value in options.items() if name not in _FACTORS or type(value) not in (int, float)}
    return repr(others), *forms


def _with_factors(problem: Known, options: Mapping[str, Any]) -> Known:
    factors = {name: options.get(name, neutral) for name, neutral in _FACTORS.items()}
    changed = {name: value for name, value in factors.items() if value != getattr(problem, name)}
    if all(type(value) is float for value in changed.values()):
        return problem.with_checked(**changed) if changed else problem
    return replace(problem, **changed)


def _remembered(key: Any, problem: Known) -> Known:
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[key] = problem
    return problem


def _new_conv(operands: Mapping[str, Layout], out: Layout | None, **options: Any) -> Conv:
    types: dict[str, Any] = {name: ArrayType(each.shape, each.dtype, each.order()) for name, each in operands.items()}
    problem = Conv(**types, **options)
    images = {name: each for name, each in operands.items() if name != "bias"}
    # The other memory format: PyTorch's channels_last for NCHW, or channels first behind an NHWC view.
    plain = tuple(range(problem.rank + 2))
    other = {"NC*": channels_last_order(len(plain)), "N*C": (0, plain[-1], *plain[1:-1])}.get(
        LAYOUTS[str(problem.layout)]
    )
    changes: dict[str, Any] = {}
    if other and any(each.is_dense(other) and not each.is_dense(plain) for each in images.values()):
        in_format = [name for name, each in images.items() if each.is_dense(other)]
        changes = {"out_order": other} | {name: replace(getattr(problem, name), order=other) for name in in_format}
    order = changes.get("out_order", problem.out_order)
    if out and len(out.shape) == len(order) and not out.is_dense(order) and out.is_dense(out.order()):
        changes["out_order"] = out.order()
    return replace(problem, **changes)


def reduce_problem(arguments: Arguments, **options: Any) -> Reduce:
    x, options = _array_type(arguments.inputs["x"]), _with_dtypes(arguments, options)
    if known := _known.get(key := _key(options, x.order, 0 in x.shape)):
        problem = _with_factors(known.with_checked(x=x), options)
        if math.prod(x.shape) <= MOST_ELEMENTS:
            return problem
    problem = Reduce(x=x, **options)
    # The default type of a sum of int8 depends on its length.
    return problem if x.dtype == "int8" or 0 in x.shape else _remembered(key, problem)


def _array_type(array: Array) -> ArrayType:
    layout = Layout.of(array)
    return ArrayType(layout.shape, layout.dtype, layout.order())


def _array_types(arguments: Arguments) -> dict[str, Any]:
    return {name: _array_type(array) for name, array in arguments.inputs.items()}


def _with_dtypes(arguments: Arguments, options: dict[str, Any]) -> dict[str, Any]:
    name, first = next(iter(arguments.inputs.items()))
    dtypes = {"dtype": dtype_name(Layout.of(first[0] if arguments.listed else first).dtype, f"the type of {name}")}
    if arguments.outs and options.get("out_dtype") is None:
        dtypes["out_dtype"] = Layout.of(arguments.outs[0]).dtype
    return options | dtypes


def _commonest_order(matrices: list[Layout]) -> tuple[int, int]:
    """The layout that leaves the fewest elements to be copied."""
    in_place = {
        order: sum(each.size for each in matrices if each.leading_dimension(order) is not None)
        for order in (_ROW, _COLUMN)
    }
    return _COLUMN if in_place[_COLUMN] > in_place[_ROW] else _ROW
