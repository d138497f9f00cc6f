"""Finds commands in a file: a list of them, a shell script, or the whole log of a program."""

import re
from collections.abc import Iterator

import click

from ckiree.errors import ArgumentError

MOST_LINES = 1_000_000
PROGRAM = re.compile(r"MIOpenDriver(?:\.exe)?[\"']?(?:\s|$)")
_MESSAGE = re.compile(r"MIOpen(?:\(\w+\))?: ")  # Starts each of the library's own.
# A comment, or what a shell or a document puts after a command. Each starts a word, unlike the flags -# and -&.
_TRAILER = re.compile(r"(?:^|\s)(?:#|\d?>|\||&(?!\w))|[;`]")


def entries(text: str, source: str) -> Iterator[tuple[int, str]]:
    """The line and the words of each command, less the program's name, and of all other text that is no comment."""
    for number, line in _lines(text, source):
        if line.lstrip().startswith("#"):
            continue
        # A message may follow a progress bar, or another thread's unfinished line.
        for place, piece in enumerate(_MESSAGE.split(line)):
            *before, arguments = PROGRAM.split(piece, maxsplit=1)
            if before and arguments.count('"') % 2:  # The command is a string in JSON or CSV.
                arguments = arguments.partition('"')[0]
            if (before or not place) and (words := _TRAILER.split(arguments, maxsplit=1)[0].split()):
                yield number, " ".join(words)


def _lines(text: str, source: str) -> Iterator[tuple[int, str]]:
    """A command that ends in a backslash goes on in the next line."""
    text = click.unstyle(text).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
    if (count := text.count("\n") + 1) > MOST_LINES:
        raise ArgumentError(f"{source} has {count} lines; the most is {MOST_LINES}")
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        goes_on = line.rstrip().endswith("\\") and not line.lstrip().startswith("#")
        parts.append(line.rstrip().removesuffix("\\"))
        if not goes_on:
            if any(parts):
                yield number - len(parts) + 1, " ".join(parts)
            parts = []
