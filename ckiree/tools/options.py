"""Options that several commands share."""

import re
from typing import Any

import click

MOST_LAUNCHES = 100_000
GEMM_FORMS = ("list", "ragged_m", "ragged_k")


class _Integers(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "N,N,..."

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[int, ...]:
        try:
            return tuple(int(part) for part in re.split("[,x]", value))
        except ValueError:
            self.fail(f"{value!r} must be integers joined by commas or by x", param, ctx)


INTEGERS, SWITCH = _Integers(), click.IntRange(0, 1)
LEVEL = click.IntRange(0)  # A switch of CK's or MIOpen's, which take any other number for 1.
WARMUPS, LAUNCHES = click.IntRange(0, MOST_LAUNCHES), click.IntRange(1, MOST_LAUNCHES)
SECONDS = click.FloatRange(0, 1e6, min_open=True)
only_option = click.option(
    "--only", multiple=True, metavar="PATTERN", help="Cases whose FAMILY/NAME holds this glob; repeatable."
)
tile_option = click.option(
    "--tile",
    help="'ck' (that of CK's example), 'auto', a JSON file, or CK's or MIOpen's text for an instance.",
)
target_option = click.option(
    "--target", help="Such as cpu, h100 or gfx942. By default the GPU that is present, else cpu."
)
