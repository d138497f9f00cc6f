"""`ckiree ck profiler`: the arguments of ckProfiler's operations for grouped GEMM, convolution and reduce."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.tools.ck.grammar import INIT, POSITIONAL, Codes, conv_count, conv_sizes
from ckiree.tools.options import INTEGERS, LAUNCHES, LEVEL, SWITCH, WARMUPS, target_option, tile_option

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _types(first: str, second: str | None = None, out: str | None = None, compute: Any = None) -> dict[str, Any]:
    return {"dtype": first, "b_dtype": second, "out_dtype": out or first, "compute_dtype": compute}


_F32, _F16, _BF16, _INT8, _TF32 = *map(_types, ("f32", "f16", "bf16", "int8")), _types("f32", compute="tf32")
_BY_FP8, _BY_INT8 = {"f16 x fp8": _types("f16", "fp8")}, {"bf16 x int8": _types("bf16", "int8")}
# Each of these lists its types in the order of their codes.
_PLAIN_TYPES = {"f32": _F32, "f16": _F16, "bf16": _BF16}
_GEMM_TYPES = _PLAIN_TYPES | {"int8": _INT8, "fp8 x f16": _types("fp8", "f16", "f16")} | _BY_FP8
_FIXED_NK_TYPES = _BY_INT8 | {"f16": _F16} | _BY_FP8 | {"f16 x int8": _types("f16", "int8")}
_TWO_STAGE_TYPES = {"f16": _F16} | _BY_INT8 | {"bf16": _BF16}
_DATA_TYPES = _PLAIN_TYPES | {"tf32": _TF32}
# CK's bf8 x fp8 is the output's gradient times the input, and ours are in the other order.
_WEIGHT_TYPES = {
    "f32": _F32,
    "f16": _F16,
    "bf16 with f32 weights": _types("bf16", out="f32"),
    "f16 computed as bf8 x fp8": _types("f16", compute=("fp8", "bf8")),
    "int8": _INT8,
    "bf16": _BF16,
    "tf32": _TF32,
}
_FP8_PAIRS = [("fp8", "fp8"), ("bf8", "bf8"), ("fp8", "bf8"), ("bf8", "fp8")]
_FORWARD_TYPES = [_F32, _F16, _BF16, _INT8, *(_types(*pair, "fp8") for pair in _FP8_PAIRS), _TF32]
_GEMM_LAYOUTS = [{"a_layout": a, "b_layout": b} for a in ("row", "column") for b in ("row", "column")]
_CONV_LAYOUTS = ["GN*C", "N*GC", "NGC*", "NC*"]  # In memory, NGCHW with GKCYX weights is plain NCHW.
_REDUCE_OPS = ["sum", "prod", "min", "max", "absmax", "mean", "norm1", "norm2"]
_REDUCE_TYPES = Codes({0: "float16", 1: "float32", 2: "int32", 3: "int8", 5: "bfloat16", 6: "float64"})
_EXAMPLE_CONV = "2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1"
_KBATCH_SWEEP, _SPLIT_K_SWEEP = (1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64), (1, 2, 4, 8, 16, 32, 64, 128)


def _codes(meanings: Sequence[Any], first: int = 0) -> Codes:
    return Codes(dict(enumerate(meanings, first)))


def _contraction(name: str, **leading: Any) -> Decorator:
    """A command whose arguments start with `leading` and the four that all but reduce share."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in (target_option, tile_option, _list_option, _instance_option):
            function = option(function)
        for argument, kind in reversed((leading | dict(verify=LEVEL, init=INIT, log=LEVEL, time=LEVEL)).items()):
            function = click.argument(argument, type=kind)(function)
        return profiler.command(name, context_settings=POSITIONAL)(function)

    return decorate


def _note_instance(context: click.Context, option: click.Parameter, number: int | None) -> None:
    if number is not None and number > 0:
        click.echo(f"ckiree: CK's instance {number} is not known here; to run it, give its name as --tile", err=True)


_instance_option = click.option(
    "--instance", type=int, callback=_note_instance, expose_value=False, help="Has no effect: there is only one."
)
_list_option = click.option("--list-instances", "lists_only", is_flag=True, help="Names the kernel, and runs nothing.")


class _Operations(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-"):
            raise ArgumentError(f"ckiree lacks ckProfiler's operation {args[0]!r}; it has {', '.join(self.commands)}")
        return super().resolve_command(ctx, args)


@click.group(cls=_Operations)
def profiler() -> None:
    """Takes ckProfiler's commands. It runs the compiler's choice of kernel, or that of --tile.

    VERIFY, LOG (which prints the tensors) and TIME are 0 for no. Except in reduce, INIT is 0 for zeros, 1 for integers
    or 2 for reals. CONV is nd G N K C, then nd numbers for each of filter, input, stride, dilation, pad_left and
    pad_right.

    \b
      ckiree ck profiler grouped_conv_fwd 1 1 0 1 2 0 1  2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1
    """


def _help(summary: str, example: str, *table: str) -> str:
    return "\n".join([summary, "", "\b", *table, "", "\b", f"  ckiree ck profiler {example}"])


def _gemm_command(name: str, summary: str, types: dict[str, Any], *, has_kbatch: bool, **fused: Any) -> None:
    def command(dtype: Any, layout: Any, kbatch: Sequence[int] | None = None, **settings: Any) -> None:
        from ckiree.tools.ck import profiling

        splits: Sequence[int | None] = _KBATCH_SWEEP if kbatch and min(kbatch) < 1 else kbatch or [None]
        profiling.grouped_gemm(dtype | layout | fused, splits=splits, **settings)

    command.__doc__ = _help(
        f"{summary} Each size is a list joined by commas.",
        f"{name} {list(types).index('f16')} 1 1 2 0 1 256,512 128,128 64,64 64,64 64,64 128,128",
        f"DTYPE   {', '.join(f'{code} {meaning}' for code, meaning in enumerate(types))}",
        "LAYOUT  0 A[m,k] B[k,n], 1 A[m,k] B[n,k], 2 A[k,m] B[k,n], 3 A[k,m] B[n,k]",
        *["KBATCH  the parts of K, or a list of those to try; 0 or less tries 1 to 64"] * has_kbatch,
    )
    for decorate in (
        click.argument("iters", type=LAUNCHES, default=10),
        click.argument("warmup", type=WARMUPS, default=1),
        *[click.argument("kbatch", type=INTEGERS, required=False)] * has_kbatch,
        click.argument("lists", metavar="MS NS KS STRIDE_AS STRIDE_BS STRIDE_CS", type=INTEGERS, nargs=6),
    ):
        decorate(command)
    _contraction(name, dtype=_codes(list(types.values())), layout=_codes(_GEMM_LAYOUTS))(command)


def _forward_command(name: str, summary: str, **fused: Any) -> None:
    def command(index: int, conv: Sequence[int], dtype: dict[str, Any], **settings: Any) -> None:
        from ckiree.tools.ck import profiling

        profiling.conv("fwd", conv_sizes(conv), dtype, splits=[None], **fused, **settings)

    command.__doc__ = _help(
        summary,
        f"{name} 1 1 0 1 2 0 1  {_EXAMPLE_CONV}",
        "DTYPE   0 f32, 1 f16, 2 bf16, 3 int8, 4 fp8, 5 bf8, 6 fp8 x bf8, 7 bf8 x fp8, 8 tf32",
        "LAYOUT  0 GNHWC, 1 NHWGC, 2 NGCHW with GKYXC weights, 3 NGCHW with GKCYX weights",
        "INDEX   0 or 1, and has no effect",
    )
    click.argument("conv", type=int, nargs=-1, required=True)(command)
    _contraction(name, dtype=_codes(_FORWARD_TYPES), layout=_codes(_CONV_LAYOUTS), index=SWITCH)(command)


def _backward_command(name: str, summary: str, types: dict[str, Any], first_layout: int) -> None:
    def command(words: Sequence[str], **settings: Any) -> None:
        _backward(name.removeprefix("grouped_conv_").removesuffix("_tile"), words, settings)

    layouts = ("GNHWC", "NHWGC", "NGCHW with GKYXC weights", "NGCHW with GKCYX weights")
    command.__doc__ = _help(
        summary,
        f"{name} 1 {first_layout + 1} 1 2 0 1  {_EXAMPLE_CONV}  -1",
        f"DTYPE    {', '.join(f'{code} {meaning}' for code, meaning in enumerate(types))}",
        f"LAYOUT   {', '.join(f'{code} {meaning}' for code, meaning in enumerate(layouts, first_layout))}",
        "SPLIT_K  the parts of K; -1 leaves it to the compiler; 0 or all tries 1 to 128",
    )
    click.argument("words", metavar="CONV... [SPLIT_K]", nargs=-1, required=True)(command)
    _contraction(name, dtype=_codes(list(types.values())), layout=_codes(_CONV_LAYOUTS, first_layout))(command)


_gemm_command("grouped_gemm", "A list of GEMMs.", _GEMM_TYPES, has_kbatch=True)
_gemm_command("grouped_gemm_fixed_nk", "A list of GEMMs.", _FIXED_NK_TYPES, has_kbatch=True)
_gemm_command("grouped_gemm_two_stage", "A list of GEMMs.", _TWO_STAGE_TYPES, has_kbatch=True)
_gemm_command("grouped_gemm_tile_loop", "A list of GEMMs.", {"f16": _F16}, has_kbatch=False)
_gemm_command("grouped_gemm_fastgelu", "A list of GEMMs, and GELU.", _GEMM_TYPES, has_kbatch=False, activation="gelu")
_forward_command("grouped_conv_fwd_clamp", "A forward convolution, clamped to 0 to 256.", clamps=True)
_forward_command("grouped_conv_fwd_bias_clamp", "A forward convolution plus a tensor, clamped.", clamps=True, beta=1)
for _end in ("", "_tile"):
    _forward_command(f"grouped_conv_fwd{_end}", "A forward convolution.")
    _backward_command(f"grouped_conv_bwd_data{_end}", "The gradient of a convolution's input.", _DATA_TYPES, 0)
    _backward_command(f"grouped_conv_bwd_weight{_end}", "The gradient of a convolution's weights.", _WEIGHT_TYPES, 1)


def _backward(direction: str, words: Sequence[str], settings: dict[str, Any]) -> None:
    from ckiree.tools.ck import profiling

    numbers = [click.INT(word) for word in (*words[:-1], words[-1].replace("all", "0"))]
    split = numbers.pop() if len(numbers) == conv_count(numbers[0]) + 1 else -1
    splits = [None] if split == -1 else [split] if split > 0 else _SPLIT_K_SWEEP
    profiling.conv(direction, conv_sizes(numbers), splits=splits, **settings)


@profiler.command()
@click.argument("init", type=INIT)
@click.argument("time", type=LEVEL)
@click.option("-D", "--inLengths", "x", type=INTEGERS, required=True, help="The input's shape.")
@click.option("-R", "--reduceDims", "axis", type=INTEGERS, required=True, help="The axes to reduce.")
@click.option("-O", "--reduceOp", "op", type=_codes(_REDUCE_OPS), default=0, help="What to compute.")
@click.option("-C", "--compType", "sum_dtype", type=_REDUCE_TYPES, help="The narrowest type to sum in.")
@click.option("-W", "--outType", type=_REDUCE_TYPES, expose_value=False, help="Has no effect, as in CK.")
@click.option("-N", "--nanOpt", "nan", type=SWITCH, default=0, help="Makes an extreme propagate NaN.")
@click.option("-I", "--indicesOpt", "indices", type=SWITCH, default=0, help="Also finds where each extreme is.")
@click.option("-S", "--scales", metavar="ALPHA,BETA", default="1,0", help="alpha * result + beta * old output.")
@click.option("-v", "--verify", type=LEVEL, default=0, help="Checks the result.")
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
