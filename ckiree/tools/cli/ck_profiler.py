"""`ckiree ck profiler`: the arguments of ckProfiler's five commands."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.tools.ck.grammar import INIT, POSITIONAL, Codes, conv_count, conv_sizes
from ckiree.tools.options import INTEGERS, LAUNCHES, SWITCH, WARMUPS, target_option, tile_option

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _types(first: str, second: str | None = None, out: str | None = None, compute: Any = None) -> dict[str, Any]:
    return {"dtype": first, "b_dtype": second, "out_dtype": out or first, "compute_dtype": compute}


_F32, _F16, _BF16, _INT8, _TF32 = *map(_types, ("f32", "f16", "bf16", "int8")), _types("f32", compute="tf32")
_GEMM_TYPES = [_F32, _F16, _BF16, _INT8, _types("fp8", "f16", "f16"), _types("f16", "fp8")]
# CK's bf8 x fp8 is the output's gradient times the input, and ours are in the other order.
_WEIGHT_TYPES = [_F32, _F16, _types("bf16", out="f32"), _types("f16", compute=("fp8", "bf8")), _INT8, _BF16, _TF32]
_FP8_PAIRS = [("fp8", "fp8"), ("bf8", "bf8"), ("fp8", "bf8"), ("bf8", "fp8")]
_FORWARD_TYPES = [_F32, _F16, _BF16, _INT8, *(_types(*pair, "fp8") for pair in _FP8_PAIRS), _TF32]
_GEMM_LAYOUTS = [{"a_layout": a, "b_layout": b} for a in ("row", "column") for b in ("row", "column")]
_CONV_LAYOUTS = ["GN*C", "N*GC", "NGC*", "NC*"]  # In memory, NGCHW with GKCYX weights is plain NCHW.
_REDUCE_OPS = ["sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2"]
_REDUCE_TYPES = Codes({0: "float16", 1: "float32", 2: "int32", 3: "int8", 5: "bfloat16", 6: "float64"})
_KBATCH_SWEEP, _SPLIT_K_SWEEP = (1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64), (1, 2, 4, 8, 16, 32, 64, 128)


def _codes(meanings: Sequence[Any], first: int = 0) -> Codes:
    return Codes(dict(enumerate(meanings, first)))


def _contraction(name: str, **leading: Any) -> Decorator:
    """A command whose arguments start with `leading` and the four that all but reduce share."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        function = tile_option(target_option(function))
        for argument, kind in reversed((leading | dict(verify=SWITCH, init=INIT, log=SWITCH, time=SWITCH)).items()):
            function = click.argument(argument, type=kind)(function)
        return profiler.command(name, context_settings=POSITIONAL)(function)

    return decorate


@click.group()
def profiler() -> None:
    """Takes ckProfiler's commands. It runs the compiler's choice of kernel, or that of --tile.

    VERIFY, LOG (which prints the tensors) and TIME are 0 or 1. Except in reduce, INIT is 0 for zeros, 1 for integers
    or 2 for reals. CONV is nd G N K C, then nd numbers for each of filter, input, stride, dilation, pad_left and
    pad_right.

    \b
      ckiree ck profiler grouped_conv_fwd 1 1 0 1 2 0 1  2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1
    """


@_contraction("grouped_gemm", dtype=_codes(_GEMM_TYPES), layout=_codes(_GEMM_LAYOUTS))
@click.argument("lists", metavar="MS NS KS STRIDE_AS STRIDE_BS STRIDE_CS", type=INTEGERS, nargs=6)
@click.argument("kbatch", type=int, default=1)
@click.argument("warmup", type=WARMUPS, default=1)
@click.argument("iters", type=LAUNCHES, default=10)
def grouped_gemm(dtype: dict[str, Any], layout: dict[str, str], kbatch: int, **settings: Any) -> None:
    """A list of GEMMs. Each size is a list joined by commas.

    \b
    DTYPE   0 f32, 1 f16, 2 bf16, 3 int8, 4 fp8 x f16, 5 f16 x fp8
    LAYOUT  0 A[m,k] B[k,n], 1 A[m,k] B[n,k], 2 A[k,m] B[k,n], 3 A[k,m] B[n,k]
    KBATCH  the parts of K; 0 or less tries 1 to 64

    \b
      ckiree ck profiler grouped_gemm 1 1 1 2 0 1 256,512 128,128 64,96 64,96 64,96 128,128
    """
    from ckiree.tools.ck import profiling

    profiling.grouped_gemm(dtype | layout, splits=[kbatch] if kbatch > 0 else _KBATCH_SWEEP, **settings)


@_contraction("grouped_conv_fwd", dtype=_codes(_FORWARD_TYPES), layout=_codes(_CONV_LAYOUTS), index=SWITCH)
@click.argument("conv", type=int, nargs=-1, required=True)
def grouped_conv_fwd(index: int, conv: Sequence[int], **settings: Any) -> None:
    """A forward convolution.

    \b
    DTYPE   0 f32, 1 f16, 2 bf16, 3 int8, 4 fp8, 5 bf8, 6 fp8 x bf8, 7 bf8 x fp8, 8 tf32
    LAYOUT  0 GNHWC, 1 NHWGC, 2 NGCHW with GKYXC weights, 3 NGCHW with GKCYX weights
    INDEX   0 or 1, and has no effect

    \b
      ckiree ck profiler grouped_conv_fwd 1 1 0 1 2 0 1  2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1
    """
    from ckiree.tools.ck import profiling

    profiling.conv("fwd", conv_sizes(conv), splits=[None], **settings)


@_contraction("grouped_conv_bwd_data", dtype=_codes([_F32, _F16, _BF16, _TF32]), layout=_codes(_CONV_LAYOUTS))
@click.argument("words", metavar="CONV... [SPLIT_K]", nargs=-1, required=True)
def grouped_conv_bwd_data(words: Sequence[str], **settings: Any) -> None:
    """The gradient of a convolution's input.

    \b
    DTYPE    0 f32, 1 f16, 2 bf16, 3 tf32
    LAYOUT   0 GNHWC, 1 NHWGC, 2 NGCHW with GKYXC weights, 3 NGCHW with GKCYX weights
    SPLIT_K  the parts of K; -1 leaves it to the compiler; 0 or all tries 1 to 128

    \b
      ckiree ck profiler grouped_conv_bwd_data 1 1 1 2 0 1  2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1
    """
    _backward("bwd_data", words, settings)


@_contraction("grouped_conv_bwd_weight", dtype=_codes(_WEIGHT_TYPES), layout=_codes(_CONV_LAYOUTS, first=1))
@click.argument("words", metavar="CONV... [SPLIT_K]", nargs=-1, required=True)
def grouped_conv_bwd_weight(words: Sequence[str], **settings: Any) -> None:
    """The gradient of a convolution's weights.

    \b
    DTYPE    0 f32, 1 f16, 2 bf16 with f32 weights, 3 f16 computed as bf8 x fp8, 4 int8, 5 bf16, 6 tf32
    LAYOUT   1 GNHWC, 2 NHWGC, 3 NGCHW with GKYXC weights, 4 NGCHW with GKCYX weights
    SPLIT_K  the parts of K; -1 leaves it to the compiler; 0 or all tries 1 to 128

    \b
      ckiree ck profiler grouped_conv_bwd_weight 1 2 1 2 0 1  2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1  -1
    """
    _backward("bwd_weight", words, settings)


def _backward(direction: str, words: Sequence[str], settings: dict[str, Any]) -> None:
    from ckiree.tools.ck import profiling

    numbers = [click.INT(word) for word in (*words[:-1], words[-1].replace("all", "0"))]
    split = numbers.pop() if len(numbers) == conv_count(numbers[0]) + 1 else -1
    splits = [None] if split == -1 else [split] if split > 0 else _SPLIT_K_SWEEP
    profiling.conv(direction, conv_sizes(numbers), splits=splits, **settings)


@profiler.command()
@click.argument("init", type=INIT)
@click.argument("time", type=SWITCH)
@click.option("-D", "--inLengths", "x", type=INTEGERS, required=True, help="The input's shape.")
@click.option("-R", "--reduceDims", "axis", type=INTEGERS, required=True, help="The axes to reduce.")
@click.option("-O", "--reduceOp", "op", type=_codes(_REDUCE_OPS), default=0, help="What to compute.")
@click.option("-C", "--compType", "sum_dtype", type=_REDUCE_TYPES, help="The narrowest type to sum in.")
@click.option("-W", "--outType", type=_REDUCE_TYPES, expose_value=False, help="Has no effect, as in CK.")
@click.option("-N", "--nanOpt", "nan", type=SWITCH, default=0, help="Makes an extreme propagate NaN.")
@click.option("-I", "--indicesOpt", "indices", type=SWITCH, default=0, help="Also finds where each extreme is.")
@click.option("-S", "--scales", metavar="ALPHA,BETA", default="1,0", help="alpha * result + beta * old output.")
@click.option("-v", "--verify", type=SWITCH, default=0, help="Checks the result.")
@click.option("-o", "--dumpout", "dump", type=SWITCH, default=0, help="Writes the tensors to dump_*.npy.")
@click.option("--half", "dtype", flag_value="f16", help="The input's type, in place of f32; so are the next three.")
@click.option("--double", "dtype", flag_value="f64")
@click.option("--int8", "dtype", flag_value="int8")
@click.option("--bf16", "dtype", flag_value="bf16")
@tile_option
@target_option
def reduce(scales: str, dtype: str | None, **settings: Any) -> None:
    """A reduction.

    \b
    INIT    0 zeros, 1 ones, 2 integers, 3 reals
    -O      0 sum, 1 product, 2 min, 3 max, 4 absolute max, 5 mean, 6 norm1, 7 norm2
    -C, -W  0 f16, 1 f32, 2 int32, 3 int8, 5 bf16, 6 f64

    \b
      ckiree ck profiler reduce -D 64,4,280,82 -R 0,1,2 -O 3 -I 1 --half -v 1 2 1
    """
    from ckiree.tools.ck import profiling

    if scales.count(",") != 1:
        raise ArgumentError(f"--scales is {scales!r}; it must be ALPHA,BETA")
    alpha, beta = map(click.FLOAT, scales.split(","))
    profiling.reduce(dtype=dtype or "f32", alpha=alpha, beta=beta, **settings)
