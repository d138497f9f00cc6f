"""Problems from their sizes, as CK's command lines and workload files state them, and as calls of the functions."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ckiree import functions
from ckiree.errors import ArgumentError
from ckiree.limits import MOST_LISTED
from ckiree.ops import Conv, Experts, GroupedGemm, Reduce
from ckiree.ops.conv.problem import ARGUMENTS, LAYOUTS, spatial_rank
from ckiree.ops.experts.problem import FP8_BLOCK
from ckiree.ops.gemm.blocks import PACKINGS
from ckiree.ops.problem import ArrayType, Problem, choice, integer
from ckiree.tools.options import GEMM_FORMS

# The types of the numbers and of their scales, and a block's depth and width.
_QUANTISED: dict[str, tuple[str, str | None, int, int]] = {
    "fp8": ("fp8", "float32", 128, 128),
    "mxfp4": ("uint8", "uint8", 32, 1),
    **dict.fromkeys(("int4", "uint4"), ("uint8", None, 128, 1)),
}


def gemm_problem(
    *,
    form: str = "list",
    mnk: Sequence[Sequence[int]],
    groups: int | None = None,
    tokens: int | None = None,
    a_layout: str | None = None,
    b_layout: str | None = None,
    b_dtype: str | None = None,
    bias: bool = False,
    scales: str | None = None,
    **options: Any,
) -> GroupedGemm:
    """`mnk` has each group of a list, or the one whole of a ragged problem. `tokens` is the rows to gather from.

    By default the ragged axis of "ragged_k" is outermost in memory, and otherwise K is innermost.
    """
    choice(form, "form", GEMM_FORMS)
    if not mnk or any(len(sizes) != 3 for sizes in mnk) or form != "list" and len(mnk) != 1:
        raise ArgumentError(f"mnk is {mnk}; it must hold M, N and K, for each group of a list or once if ragged")
    if tokens is not None and form != "ragged_m":
        raise ArgumentError(f"only the form ragged_m gathers rows, not {form}")
    usual = ("column", "row") if form == "ragged_k" else ("row", "column")

    def operands(m: int, n: int, k: int, *outer: int) -> dict[str, Any]:
        arrays: dict[str, Any] = {
            "a": ArrayType((m if tokens is None else tokens, k), order=a_layout or usual[0]),
            "b": ArrayType((*outer, k, n) if form == "ragged_m" else (k, n), b_dtype, b_layout or usual[1]),
        }
        if bias:
            arrays["bias"] = (*outer, n)
        if scales == "block":
            rows, depths, widths = arrays["a"].shape[0], -(-k // FP8_BLOCK), -(-n // FP8_BLOCK)
            arrays |= {"scale_a": (rows, depths), "scale_b": ArrayType((*outer, depths, widths), order="column")}
        elif scales:
            arrays["scale_a"], arrays["scale_b"] = (arrays["a"].shape[:1], (*outer, n)) if scales == "row" else ((), ())
        return arrays

    if form == "list":
        repeats = integer(len(mnk) if groups is None else groups, "groups", 1, MOST_LISTED)
        each = [operands(*mnk[group % len(mnk)]) for group in range(repeats)]
        options |= {name: [group[name] for group in each] for name in each[0]}
        return GroupedGemm(**options)
    groups = integer(groups, "groups")
    gather = None if tokens is None else (mnk[0][0],)
    return GroupedGemm(**operands(*mnk[0], groups), offsets=(groups,), gather=gather, **options)


def experts_problem(
    *, tokens: int, hidden: int, inner: int, experts: int, top: int, dtype: str, quantised: str | None = None
) -> Experts:
    """With SwiGLU, and matrices as checkpoints store them. They may be `quantised` by a packing, or as "fp8"."""
    choice(quantised, "quantised", (None, *_QUANTISED))
    arrays: dict[str, Any] = {}
    for name, k, n in (("up", hidden, 2 * inner), ("down", inner, hidden)):
        k, n = integer(k, "a size"), integer(n, "a size")
        arrays[name] = ArrayType((experts, k, n), None, "column")
        if quantised:
            stored, scale, depth, width = _QUANTISED[quantised]
            arrays[name] = ArrayType((experts, k // 2 if stored == "uint8" else k, n), stored, "column")
            arrays[f"{name}_scale"] = ArrayType((experts, -(-k // depth), -(-n // width)), scale or dtype, "column")
    packing = quantised if quantised in PACKINGS else None
    return Experts(
        x=(tokens, hidden), index=(tokens, top), weights=(tokens, top), dtype=dtype, packing=packing, **arrays
    )


def conv_problem(
    *,
    direction: str,
    groups: int,
    batch: int,
    k: int,
    c: int,
    filter: Sequence[int],
    input: Sequence[int],
    layout: str | None = None,
    stride: Any = 1,
    dilation: Any = 1,
    padding: Any = 0,
    b_dtype: str | None = None,
    bias: bool = False,
    **options: Any,
) -> Conv:
    """`k` and `c` count one group's channels. `b_dtype` is the second operand's.

    The default layout is channels last. In a layout, * stands for the spatial axes.
    """
    for name, size in {"groups": groups, "k": k, "c": c}.items():
        integer(size, name)
    if not 1 <= len(input) <= 3 or len(filter) != len(input):
        raise ArgumentError(f"input {list(input)} and filter {list(filter)} must have the same 1 to 3 axes")
    layout = (layout or "N*C").replace("*", "DHW"[-len(input) :])
    suitable = [each for each in LAYOUTS if spatial_rank(each) == len(input)]
    choice(layout, f"for {len(input)} spatial axes, layout", suitable)
    window = dict(
        stride=stride, dilation=dilation, padding=padding, groups=groups, filter_size=filter, input_size=input
    )
    # A channels-last forward problem gives the output's size; relabelled, it gives every shape in any layout.
    forward = Conv(direction="fwd", x=(batch, *input, groups * c), w=(groups * k, *filter, c), **window)
    sizes = forward.sizes()
    choice(direction, "direction", list(ARGUMENTS))
    operands = zip(ARGUMENTS[direction].items(), (None, b_dtype))
    shapes: dict[str, Any] = {
        name: ArrayType(forward.shape(tensor, layout), dtype) for (tensor, name), dtype in operands
    }
    problem = Conv(direction=direction, layout=layout, **shapes, **window, **options)
    return replace(problem, bias=(groups * sizes[problem.bias_axes[1]],)) if bias else problem


def function_call(problem: Problem, inputs: Sequence[Any], **keywords: Any) -> Callable[[], Any]:
    """The call of a public function that computes `problem` on `inputs`."""
    names = ["alpha", "beta", "out_dtype"]
    function: Callable[..., Any]
    if isinstance(problem, Experts):
        function, names = functions.experts, ["activation", "packing", "limit", "slope", "out_dtype", "compute_dtype"]
    elif isinstance(problem, Reduce):
        function = functions.reduce
        names += ["axis", "op", "keepdims", "return_indices", "nan"]
    else:
        function = functions.grouped_gemm
        names += ["activation", "split_k", "compute_dtype"]
    if isinstance(problem, GroupedGemm):
        names += ["packing"]
    if isinstance(problem, Conv):
        function = getattr(functions, f"conv_{problem.direction}")
        names += ["stride", "padding", "dilation", "groups", "layout"]
        names += {"bwd_weight": ["filter_size"], "bwd_data": ["input_size"]}.get(problem.direction, [])
    options = {name: getattr(problem, name) for name in names}
    return functools.partial(function, **dict(zip(problem.inputs(), inputs)), **options, **keywords)


def _moved_arrays(problem: Problem) -> list[ArrayType]:
    """The inputs and the outputs."""
    inputs = [
        array for given in problem.inputs().values() for array in (given if isinstance(given, tuple) else [given])
    ]
    return inputs + problem.outputs()


def moved_bytes(problem: Problem) -> int:
    return sum(array.bytes for array in _moved_arrays(problem))


def moved_elements(problem: Problem) -> int:
    return sum(math.prod(array.shape) for array in _moved_arrays(problem))
