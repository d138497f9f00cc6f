"""The convolutions that an MIOpenDriver command asks for."""

from dataclasses import replace
from typing import Any

from ckiree.errors import ArgumentError
from ckiree.ops import Conv
from ckiree.ops.conv.problem import ARGUMENTS, LAYOUTS, RESULTS
from ckiree.tools.miopen.grammar import DRIVERS, UNSUPPORTED, Command
from ckiree.tools.problems import conv_problem

_BITS = {"fwd": 1, "bwd_data": 2, "bwd_weight": 4}
# A transposed convolution is the data gradient of the plain one from its output to its input.
_TRANSPOSED = {"fwd": "bwd_data", "bwd_data": "fwd", "bwd_weight": "bwd_weight"}


def directions(command: Command) -> list[str]:
    return [direction for direction, bit in _BITS.items() if (command.flags["forw"] or 7) & bit]


def problem_of(command: Command, direction: str) -> Conv:
    flags, dtype = command.flags, DRIVERS[command.driver]
    for name, (letter, neutral) in UNSUPPORTED.items():
        if flags[name] != neutral:
            raise ArgumentError(f"-{letter} (--{name}) is not supported")
    groups, c, k = flags["group_count"] or 1, flags["in_channels"], flags["out_channels"]
    if c % groups or k % groups:
        raise ArgumentError(f"-g {groups} must divide both -c {c} and -k {k}")
    layouts, window = _layouts(flags), _window(flags)
    bias = bool(flags["bias"]) and direction == "fwd"
    if flags["mode"] == "trans":
        direction, c, k = _TRANSPOSED[direction], k, c
        layouts["x"], layouts["y"] = layouts["y"], layouts["x"]
    layout = layouts["x"] if layouts["x"] in LAYOUTS else "NCHW"
    problem = conv_problem(
        direction=direction,
        groups=groups,
        batch=flags["batchsize"],
        k=k // groups,
        c=c // groups,
        layout=layout,
        dtype=dtype,
        out_dtype="int32" if dtype == "int8" else dtype,
        compute_dtype="tf32" if dtype == "f32" and not flags["math_type"] else None,
        bias=bias,
        **window,
    )
    # Each tensor has a layout of its own, which is an order in memory of the problem's axes.
    orders = {tensor: tuple(map(layout.index, letters)) for tensor, letters in layouts.items()}
    operands = {
        name: replace(getattr(problem, name), order=orders[tensor]) for tensor, name in ARGUMENTS[direction].items()
    }
    return replace(problem, out_order=orders[RESULTS[direction]], **operands)


def _layouts(flags: dict[str, Any]) -> dict[str, str]:
    rank, layouts = flags["spatial_dim"], {}
    axes = f"NC{'DHW'[-rank:]}"
    for tensor, name in {"x": "in_layout", "w": "fil_layout", "y": "out_layout"}.items():
        layouts[tensor] = flags[name] or axes
        if sorted(layouts[tensor]) != sorted(axes):
            raise ArgumentError(f"--{name} {layouts[tensor]} must be an order of {axes}, with --spatial_dim {rank}")
    return layouts


def _window(flags: dict[str, Any]) -> dict[str, Any]:
    """The spatial sizes of the plain convolution."""
    sizes, taps, pads, strides, gaps, extras = (
        [flags[f"{name}_{axis}"] for axis in "dhw"[-flags["spatial_dim"] :]]
        for name in ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    )
    if 0 in (sizes[0], taps[0], strides[0], gaps[0]):
        raise ArgumentError(
            "with --spatial_dim 3, --in_d, --fil_d, --conv_stride_d and --dilation_d must be at least 1"
        )
    if flags["mode"] == "trans":
        if any(extra >= stride for extra, stride in zip(extras, strides)):
            raise ArgumentError(f"the output padding {extras} must be less than the stride {strides}")
        axes = zip(sizes, taps, pads, strides, gaps, extras)
        sizes = [(size - 1) * step - 2 * pad + gap * (tap - 1) + 1 + extra for size, tap, pad, step, gap, extra in axes]
        if min(sizes) < 1:
            raise ArgumentError(f"the padding {pads} leaves the transposed convolution no output")
    elif flags["pad_mode"] != "default" and 1 in (max(gaps), max(taps)):
        same = [max(tap - (size % stride or stride), 0) // 2 for size, tap, stride in zip(sizes, taps, strides)]
        pads = same if flags["pad_mode"] == "same" else [0] * len(sizes)
    return {"input": sizes, "filter": taps, "padding": pads, "stride": strides, "dilation": gaps}
