"""What CK's command lines have in common: bare numbers in a fixed order."""

from collections.abc import Sequence
from typing import Any

import click

from ckiree.errors import ArgumentError

# Without this, click takes a negative number for an option.
POSITIONAL = {"ignore_unknown_options": True}
INIT = click.IntRange(0)
_LISTS = ("filter", "input", "stride", "dilation", "pad_left", "pad_right")


def conv_sizes(numbers: Sequence[int]) -> dict[str, Any]:
    """The keywords of `conv_problem`, from `nd G N K C` and six lists of nd numbers."""
    if not numbers or not 1 <= numbers[0] <= 3:
        raise ArgumentError("the convolution's parameters must start with nd, its 1 to 3 spatial axes")
    rank = numbers[0]
    if len(numbers) != conv_count(rank):
        raise ArgumentError(
            f"nd = {rank} takes {conv_count(rank)} numbers, not {len(numbers)}: "
            f"nd G N K C, then {rank} for each of {', '.join(_LISTS)}"
        )
    if min(numbers[1:5]) < 1:
        raise ArgumentError(f"G N K C are {' '.join(map(str, numbers[1:5]))}; each must be at least 1")
    lists = {name: numbers[5 + rank * at : 5 + rank * (at + 1)] for at, name in enumerate(_LISTS)}
    padding = list(zip(lists.pop("pad_left"), lists.pop("pad_right")))
    return dict(zip(("groups", "batch", "k", "c"), numbers[1:])) | lists | {"padding": padding}


def conv_count(rank: int) -> int:
    return 5 + len(_LISTS) * rank


class Codes(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A number that stands for one of `meanings`."""

    name = "code"

    def __init__(self, meanings: dict[int, Any]) -> None:
        self._meanings = meanings

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        return self._meanings[int(click.Choice(list(map(str, self._meanings))).convert(str(value), param, ctx))]
