"""`ckiree ck`, and the arguments of CK's three examples."""

from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.tools.ck.grammar import INIT, POSITIONAL, conv_sizes
from ckiree.tools.cli.ck_profiler import profiler
from ckiree.tools.options import LAUNCHES, SWITCH, WARMUPS, target_option, tile_option

_SIZE = click.IntRange(1)


@click.group(commands=[profiler])
def ck() -> None:
    """Takes the arguments of CK's three examples and of ckProfiler.

    An example uses CK's own tile, unless --tile gives another.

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


@ck.command(cls=_KeyValues, context_settings={"help_option_names": ["-?", "--help"], "show_default": True})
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
