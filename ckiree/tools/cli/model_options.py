"""The options of the commands that take a model's file."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from ckiree.errors import ArgumentError

function_option = click.option(
    "--function", metavar="NAME", help="One of a module's public functions; by default main."
)


class ModelOptions(NamedTuple):
    weights: Sequence[str]
    sizes: dict[str, int]
    function: str | None


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them together, as `model`."""

    @click.option("--weights", multiple=True, metavar="[SCOPE=]FILE", help="An archive of an MLIR module's parameters.")
    @click.option("--size", "sizes", multiple=True, metavar="NAME=N", help="Fixes a named size of an ONNX model.")
    @functools.wraps(command)
    def run(weights: Sequence[str], sizes: Sequence[str], function: str | None = None, **others: Any) -> None:
        command(model=ModelOptions(weights, dict(map(_size, sizes)), function), **others)

    return run


def _size(given: str) -> tuple[str, int]:
    name, _, size = given.rpartition("=")
    if not name or not size.isdecimal():
        raise ArgumentError(f"--size is {given!r}; it must be a name and a number, such as batch=8")
    return name, int(size)
