"""MIOpenDriver's flags, and files of its commands."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import click

from ckiree.errors import ArgumentError
from ckiree.tools.miopen.logs import entries
from ckiree.tools.options import LAUNCHES, LEVEL, SWITCH

DRIVERS = {
    "conv": "f32",
    "convfp32": "f32",
    "convfp16": "f16",
    "convbfp16": "bf16",
    "convint8": "int8",
    "convfp8": "fp8",
    "convbfp8": "bf8",
}
LONGEST_LINE = 10_000
_OPERATION = re.compile(r"[A-Za-z]\w*(?= --?[A-Za-z_!@#$%^&~])")
_SIZE, _PAD = click.IntRange(1), click.IntRange(0)
# Flags that would change the data or its format: each one's letter, and the value at which it changes nothing.
UNSUPPORTED = {
    "pad_val": ("r", "0"),
    "in_data": ("d", ""),
    "weights": ("e", ""),
    "in_bias": ("a", ""),
    "dout_data": ("D", ""),
    "dump_output": ("o", "0"),
    "tensor_vect": ("Z", "0"),
    "vector_length": ("L", "1"),
    "in_cast_type": ("U", "-1"),
    "out_cast_type": ("T", "-1"),
    "wei_cast_type": ("R", "-1"),
}
# Flags that steer only MIOpen's own machinery.
_IGNORED = {
    "wall": "w", "search": "s", "solution": "S", "verification_cache": "C", "printconv": "P", "gpualloc": "G",
    "gpubuffer_check": "~", "init_output_nan": "N", "tuning_policy": "&", "use_hip_graph": "JQ",
}  # fmt: skip


def _per_axis(name: str, letters: str, default: int, kind: Any, text: str) -> dict[str, tuple[str, Any, Any, str]]:
    """A 2-D command may have 0 for all of its depth."""
    axes = zip(("depth", "height", "width"), letters, (_PAD, kind, kind))
    return {f"{name}_{axis[0]}": (letter, default, its_kind, f"{text}, in {axis}.") for axis, letter, its_kind in axes}


# Each flag's letter, default, type and help.
_FLAGS: dict[str, tuple[str, Any, Any, str]] = {
    "batchsize": ("n", 100, _SIZE, "Images."),
    "in_channels": ("c", 3, _SIZE, "Input channels of all groups."),
    "out_channels": ("k", 32, _SIZE, "Output channels of all groups."),
    "group_count": ("g", 1, _PAD, "Groups; 0 is 1."),
    "spatial_dim": ("_", 2, click.IntRange(2, 3), "Spatial axes."),
    **_per_axis("in", "!HW", 32, _SIZE, "The input's size"),
    **_per_axis("fil", "@yx", 3, _SIZE, "The filter's size"),
    **_per_axis("pad", "$pq", 0, _PAD, "Zeros on both sides"),
    **_per_axis("conv_stride", "#uv", 1, _SIZE, "The stride"),
    **_per_axis("dilation", "^lj", 1, _SIZE, "The dilation"),
    **_per_axis("trans_output_pad", "%YX", 0, _PAD, "Extra outputs of -m trans"),
    "forw": ("F", 0, click.IntRange(0, 7), "A sum of 1 forward, 2 backward data and 4 backward weight; 0 is all."),
    "in_layout": ("I", None, str, "Such as NHWC. Channels first by default, as are the next two."),
    "fil_layout": ("f", None, str, "The weights' layout."),
    "out_layout": ("O", None, str, "The output's layout."),
    "mode": ("m", "conv", click.Choice(["conv", "trans"]), "trans is a transposed convolution."),
    "pad_mode": ("z", "default", click.Choice(["default", "same", "valid"]), "Replaces the paddings."),
    "bias": ("b", 0, LEVEL, "Adds a bias in the forward direction."),
    "math_type": ("M", 1, SWITCH, "0 lets f32 be multiplied as tf32."),
    "verify": ("V", 1, LEVEL, "Checks every element."),
    "time": ("t", 0, LEVEL, "Times the kernels."),
    "iter": ("i", 10, LAUNCHES, "Timed launches."),
}


@dataclass
class Command:
    text: str
    driver: str
    flags: dict[str, Any]
    line: int | None = None  # Where a file first has it.
    count: int = 1


def driver_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for name, (letter, default, kind, text) in reversed(_FLAGS.items()):
        settings = {"default": default, "type": kind, "help": text, "show_default": True}
        metavar = "N" if isinstance(default, int) else None
        command = click.option(f"-{letter}", f"--{name}", metavar=metavar, **settings)(command)
    for name, (letter, neutral) in UNSUPPORTED.items():
        command = click.option(f"-{letter}", f"--{name}", default=neutral, hidden=True)(command)
    for name, letters in _IGNORED.items():
        spellings = (f"-{letter}" for letter in letters)
        command = click.option(*spellings, f"--{name}", hidden=True, expose_value=False)(command)
    return command


class Contents(NamedTuple):
    commands: list[Command]  # The distinct convolutions.
    other_operations: list[tuple[int, str]]  # Each one's line and name.
    other_lines: list[int]  # Those that are no command, comment or message of MIOpen's.


@click.command(add_help_option=False)
@click.argument("driver", metavar="DRIVER", type=click.Choice(list(DRIVERS)))
@driver_flags
def _line() -> None:
    """The grammar of one command."""


def parse_file(text: str, source: str, overrides: dict[str, Any]) -> Contents:
    by_text: dict[str, Command] = {}  # A training log repeats a few lines very many times.
    by_meaning: dict[Any, Command] = {}
    found = Contents([], [], [])
    for number, words in entries(text, source):
        operation = _OPERATION.match(words)
        if words in DRIVERS or operation and words.startswith("conv"):
            if words not in by_text:
                flags = _parse(words, f"{source}, line {number}") | overrides
                meaning = tuple(sorted(flags.items()))
                by_text[words] = by_meaning.setdefault(meaning, Command(words, flags.pop("driver"), flags, number, 0))
            by_text[words].count += 1
        elif operation:
            found.other_operations.append((number, operation[0]))
        else:
            found.other_lines.append(number)
    if not by_meaning:
        raise ArgumentError(f"{source} holds no convolution command, such as convfp16 -n 8, in UTF-8")
    return found._replace(commands=list(by_meaning.values()))


def _parse(words: str, place: str) -> dict[str, Any]:
    if len(words) > LONGEST_LINE:
        raise ArgumentError(f"{place}: it has {len(words)} characters; the most is {LONGEST_LINE}")
    try:
        return _line.make_context("MIOpenDriver", shlex.split(words)).params
    except click.ClickException as error:
        raise ArgumentError(f"{place}: {error.format_message()}") from error
    except ValueError as error:  # From shlex.
        raise ArgumentError(f"{place}: {error}") from error
