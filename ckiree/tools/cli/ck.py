"""`ckiree ck`, and the arguments of CK's examples."""

import re
from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.tools.ck.grammar import INIT, POSITIONAL, conv_sizes
from ckiree.tools.cli.ck_profiler import profiler
from ckiree.tools.options import INTEGERS, LAUNCHES, LEVEL, SWITCH, WARMUPS, target_option, tile_option

_SIZE, _MAJOR = click.IntRange(1), {"R": "row", "C": "column"}
# Each of CK Tile's precisions, as the operands' type and the result's.
_PRECISIONS = {"fp16": "f16 f16", "bf16": "bf16 bf16", "fp8": "fp8 f16", "bf8": "bf8 f16", "int8": "int8 int32"}
_KEY_VALUES = {"help_option_names": ["-?", "--help"], "show_default": True}


class _Examples(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        # CK has two grouped GEMM examples, and their arguments tell them apart.
        is_tiles = args[0] == "grouped-gemm" and any(re.match(r"-\w+=", each) for each in args)
        return super().resolve_command(ctx, ["tile-grouped-gemm", *args[1:]] if is_tiles else args)


@click.group(cls=_Examples, commands=[profiler])
def ck() -> None:
    """Takes the arguments of CK's examples and of ckProfiler.

    All examples but tile-grouped-gemm use CK's own tile, unless --tile gives another.

    \b
      ckiree ck grouped-gemm 1 2 10
    """


@ck.command(context_settings=POSITIONAL)
@click.argument("verify", type=click.IntRange(0, 2), required=False)
@click.argument("init", type=INIT, required=False)
@click.argument("time", type=SWITCH, required=False)
@click.argument("conv", type=int, nargs=-1)
@tile_option
@target_option
def conv_bwd_weight(
    verify: int | None, init: int | None, time: int | None, conv: tuple[int, ...], **options: Any
) -> None:
    """CK's grouped convolution backward weight example; by default, 1 1 0 on its 3-D problem.

    \b
    VERIFY  0 none, 1 with CK's CPU tolerance, 2 with its GPU tolerance
    INIT    0 zeros, 1 integers, 2 reals
    CONV    nd G N K C, then nd numbers for each of filter, input, stride, dilation, pad_left and pad_right

    \b
      ckiree ck conv-bwd-weight 1 2 1  2 4 8 32 16  3 3  28 28  1 1  1 1  1 1  1 1
    """
    from ckiree.tools.ck import examples

    if verify is None:
        verify, init, time = 1, 1, 0
    if init is None or time is None:
        raise ArgumentError("give all three of VERIFY, INIT and TIME, or none")
    examples.conv_bwd_weight(verify, init, time, conv_sizes(conv) if conv else None, **options)


@ck.command(context_settings=POSITIONAL)
@click.argument("verify", type=SWITCH)
@click.argument("init", type=INIT)
@click.argument("nrepeat", type=WARMUPS)
@tile_option
@target_option
def grouped_gemm(**options: Any) -> None:
    """CK's grouped GEMM example, of four groups.

    \b
    INIT     0 zeros, 1 integers, 2 reals, 3 each element's row of A or column of B
    NREPEAT  timed launches

    \b
      ckiree ck grouped-gemm 1 2 10
    """
    from ckiree.tools.ck import examples

    examples.grouped_gemm(**options)


class _KeyValues(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # In -n=32, click would take the = for part of the value.
        split = [arg.split("=", 1) if arg.startswith("-") else [arg] for arg in args]
        return super().parse_args(ctx, [word for words in split for word in words])


@ck.command(cls=_KeyValues, context_settings=_KEY_VALUES)
@click.option("-Ms", "ms", type=INTEGERS, help="Each group's M; by default 256 + 256 i.")
@click.option("-Ns", "ns", type=INTEGERS, help="Each group's N; by default 256 + 512 i.")
@click.option("-Ks", "ks", type=INTEGERS, help="Each group's K; by default 512 + 384 i.")
@click.option("-stride_As", "stride_a", type=INTEGERS, help="Checked, as are the next two. The matrices are packed.")
@click.option("-stride_Bs", "stride_b", type=INTEGERS)
@click.option("-stride_Cs", "stride_c", type=INTEGERS)
@click.option("-a_layout", type=click.Choice(list(_MAJOR)), default="R", help="Row-major or column-major.")
@click.option("-b_layout", type=click.Choice(list(_MAJOR)), default="C")
@click.option("-c_layout", type=click.Choice(["R"]), default="R", expose_value=False)
@click.option("-prec", type=click.Choice(list(_PRECISIONS)), default="fp16", help="The operands' type.")
@click.option("-group_count", type=_SIZE, help="By default the length of the lists, or 8.")
@click.option("-kbatch", type=_SIZE, help="The parts of K.")
@click.option("-validate", type=LEVEL, default=1, help="Checks the result.")
@click.option("-warmup", type=WARMUPS, default=10, help="Launches before the timing.")
@click.option("-repeat", type=LAUNCHES, default=100, help="Timed launches.")
@click.option("-json", type=SWITCH, default=0, help="Writes the result as JSON.")
@click.option("-jsonfile", default="grouped_gemm.json", help="Where to write it.")
@tile_option
@target_option
def tile_grouped_gemm(json: int, jsonfile: str, prec: str, kbatch: int | None, **options: Any) -> None:
    """CK Tile's grouped GEMM example.

    \b
      ckiree ck tile-grouped-gemm -Ms=300,20 -Ns=128,256 -Ks=64,96 -prec=bf16
    """
    from ckiree.tools.ck import examples

    operands: dict[str, Any] = {name: _MAJOR[options.pop(name)] for name in ("a_layout", "b_layout")}
    operands |= dict(zip(("dtype", "out_dtype"), _PRECISIONS[prec].split()), split_k=kbatch)
    sizes, strides = [options.pop(f"{axis}s") for axis in "mnk"], [options.pop(f"stride_{each}") for each in "abc"]
    path = jsonfile if json else None
    examples.tile_grouped_gemm(sizes=sizes, strides=strides, operands=operands, path=path, **options)


@ck.command(cls=_KeyValues, context_settings=_KEY_VALUES)
@click.option("-n", type=_SIZE, default=32, help="Images.")
@click.option("-h", type=_SIZE, default=7, help="Height.")
@click.option("-w", type=_SIZE, default=7, help="Width.")
@click.option("-c", type=_SIZE, default=512, help="Channels.")
@click.option("-v", type=SWITCH, default=1, help="Checks the result.")
@click.option("-prec", default="fp16", help="The element type.")
@click.option("-warmup", type=WARMUPS, default=5, help="Launches before the timing.")
@click.option("-repeat", type=LAUNCHES, default=20, help="Timed launches.")
@click.option("-json", type=SWITCH, default=0, help="Writes the result as JSON.")
@click.option("-jsonfile", default="reduce.json", help="Where to write it.")
@tile_option
@target_option
def reduce(json: int, jsonfile: str, **options: Any) -> None:
    """CK's reduce example: the sum of an NHWC tensor over H and W.

    \b
      ckiree ck reduce -n=16 -c=256 -json=1
    """
    from ckiree.tools.ck import examples

    examples.reduce(path=jsonfile if json else None, **options)
