"""The command line's problem flags."""

from collections.abc import Callable
from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.tools.options import GEMM_FORMS, INTEGERS

OPS = ("grouped-gemm", "conv-bwd-weight", "conv-fwd", "conv-bwd-data", "reduce")
EXAMPLE_OPS = ("grouped-gemm", "conv-bwd-weight", "reduce")

_LAYOUTS = click.Choice(["row", "column"])
_SWITCH: dict[str, Any] = {"is_flag": True}
_ALL, _CONTRACTIONS = "gemm conv reduce", "gemm conv"
# Each flag's families of OPs, its help, and its settings for click.
_FLAGS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "dtype": (_ALL, "The operands' type: f16, bf16, f32, f64, int8, int32, fp8, bf8 or NumPy's name.", {}),
    "out-dtype": (_ALL, "The result's type.", {}),
    "alpha": (_ALL, "Multiplies the result.", {"type": float}),
    "beta": (_ALL, "Adds this times the old values of the output.", {"type": float}),
    "b-dtype": (_CONTRACTIONS, "The second operand's type, if it differs.", {}),
    "compute-dtype": (_CONTRACTIONS, "tf32, tf32_rounded, bf16x3, an fp8 type, or two joined by a comma.", {}),
    "groups": (_CONTRACTIONS, "The number of groups. A list repeats its --mnk to reach it.", {"type": int}),
    "bias": (_CONTRACTIONS, "Adds a bias.", _SWITCH),
    "activation": (_CONTRACTIONS, "relu, gelu, silu or, for GEMM only, swiglu.", {}),
    "split-k": (_CONTRACTIONS, "Sums K in this many parts.", {"type": int}),
    "form": ("gemm", "Separate matrices, or offsets along M or K.", {"type": click.Choice(GEMM_FORMS)}),
    "mnk": ("gemm", "M,N,K, once for each group of a list, or once in all.", {"type": INTEGERS, "multiple": True}),
    "a-layout": ("gemm", "A's major axis.", {"type": _LAYOUTS}),
    "b-layout": ("gemm", "B's major axis.", {"type": _LAYOUTS}),
    "tokens": ("gemm", "Gathers the M rows of ragged_m out of this many.", {"type": int}),
    "scales": ("gemm", "Takes scale_a and scale_b.", {"type": click.Choice(["tensor", "row"])}),
    "unaligned": ("gemm", "Makes a list's kernel take any sizes and addresses.", _SWITCH),
    "batch": ("conv", "N.", {"type": int}),
    "k": ("conv", "Output channels in each group.", {"type": int}),
    "c": ("conv", "Input channels in each group.", {"type": int}),
    "input-size": ("conv", "The image's 1 to 3 spatial sizes.", {"type": INTEGERS}),
    "filter-size": ("conv", "One number, or one for each axis; so are the next four.", {"type": INTEGERS}),
    "stride": ("conv", "The step between outputs.", {"type": INTEGERS}),
    "dilation": ("conv", "The step between taps.", {"type": INTEGERS}),
    "padding": ("conv", "Zeros on both sides.", {"type": INTEGERS}),
    "padding-after": ("conv", "Zeros at the end, if that differs.", {"type": INTEGERS}),
    "layout": ("conv", "NHWC, NCHW, GNHWC, NHWGC or NGCHW, or their 1-D or 3-D forms.", {}),
    "shape": ("reduce", "The input's shape.", {"type": INTEGERS}),
    "order": ("reduce", "The input's axes from the outermost in memory.", {"type": INTEGERS}),
    "axis": ("reduce", "The axes to reduce; with --shape, all by default.", {"type": INTEGERS}),
    "op": ("reduce", "sum, mean, prod, min, max, absmax, norm1, norm2, sum_squares, var or var_mean.", {}),
    "keepdims": ("reduce", "Keeps reduced axes, with size 1.", _SWITCH),
    "indices": ("reduce", "Also returns where each extreme is.", _SWITCH),
    "nan": ("reduce", "What an extreme does with NaN.", {"type": click.Choice(["propagate", "skip"])}),
}


def problem_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, (families, text, settings) in reversed(_FLAGS.items()):
        spellings = [f"--{name}", *[f"-{name}"] * (len(name) == 1)]
        command = click.option(*spellings, help=f"({', '.join(families.split())}) {text}", **settings)(command)
    return command


def given_flags(flags: dict[str, Any], what: str) -> dict[str, Any]:
    """The flags that were given. `what` is an OP or a file, and they must all apply to it."""
    family = "gemm" if what == "grouped-gemm" else what.partition("-")[0] if what in OPS else None
    given = {name: value for name, value in flags.items() if value is not None and value is not False and value != ()}
    for name in given:
        if family not in _FLAGS[spelling := name.replace("_", "-")][0].split():
            raise ArgumentError(f"--{spelling} does not apply to {what}")
    return given
