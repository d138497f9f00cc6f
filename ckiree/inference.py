"""Works out the problem that a call's arrays and options describe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckiree.ops.conv.problem import LAYOUTS, Conv
from ckiree.ops.experts.problem import KEPT, Experts
from ckiree.ops.gemm.problem import GroupedGemm
from ckiree.ops.problem import ArrayType, dtype_name
from ckiree.ops.reduce.problem import Reduce
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.spaces import ALIGNMENT, HOST, Array, Layout

_ROW, _COLUMN = (0, 1), (1, 0)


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
    return Reduce(**_array_types(arguments), **_with_dtypes(arguments, options))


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
