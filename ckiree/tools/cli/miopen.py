"""`ckiree miopen`."""

from collections import Counter
from typing import Any

import click
from click.core import ParameterSource

from ckiree.errors import ArgumentError
from ckiree.tools.miopen.grammar import DRIVERS, Command, Contents, driver_flags, parse_file
from ckiree.tools.miopen.logs import PROGRAM
from ckiree.tools.options import target_option, tile_option

_MOST_NAMED = 8


class _Pasted(click.Command):
    """Another operation has other flags, so it is named before they are read."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = args[1:] if args and not args[0].startswith("-") and PROGRAM.search(args[0]) else args
        if args and args[0].isidentifier() and args[0] not in DRIVERS:
            raise ArgumentError(f"ckiree lacks MIOpenDriver's operation {args[0]!r}; it has {', '.join(DRIVERS)}")
        return super().parse_args(ctx, args)


@click.command(cls=_Pasted)
@click.argument("driver", metavar="[DRIVER]", type=click.Choice(list(DRIVERS)), required=False)
@click.option("--commands-file", metavar="FILE", help="Commands or MIOpen's log. Flags given here override its own.")
@click.option("--json", "json_path", metavar="FILE", help="Also writes the results there; - prints them instead.")
@click.option("--csv", "csv_path", metavar="FILE", help="Likewise, as CSV.")
@tile_option
@target_option
@driver_flags
def miopen(
    driver: str | None,
    commands_file: str | None,
    json_path: str | None,
    csv_path: str | None,
    tile: str | None,
    target: str | None,
    **flags: Any,
) -> None:
    """Runs MIOpenDriver's convolution commands.

    DRIVER is conv (f32), convfp16, convbfp16, convint8, convfp8 or convbfp8.

    \b
      ckiree miopen convfp16 -n 8 -c 64 -H 14 -W 14 -k 64 -y 3 -x 3 -p 1 -q 1 -g 8 -F 4 -t 1
      ckiree miopen --commands-file miopen.log --csv results.csv
    """
    from ckiree.runtime.files import read_bytes
    from ckiree.tools.miopen.driver import drive

    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in flags.items() if source(name) is ParameterSource.COMMANDLINE}
    if driver and not commands_file:
        text = " ".join([driver, *(f"--{name} {value}" for name, value in given.items())])
        commands = [Command(text, driver, flags)]
    elif commands_file and not driver:
        # A program's own output may be in any encoding.
        contents = parse_file(read_bytes(commands_file).decode("utf-8-sig", "replace"), commands_file, given)
        commands = contents.commands
        _note_skipped(contents)
    else:
        raise ArgumentError("give either a DRIVER, such as convfp16, or --commands-file")
    drive(commands, tile, target, json_path, csv_path)


def _note_skipped(contents: Contents) -> None:
    if operations := contents.other_operations:
        counts = Counter(name for _, name in operations).most_common(_MOST_NAMED)
        names = ", ".join(f"{count} {name[:40]}" for name, count in counts)
        place = f"the first on line {operations[0][0]}"
        click.echo(f"ckiree: other operations skipped: {len(operations)} ({names}), {place}", err=True)
    if lines := contents.other_lines:
        click.echo(f"ckiree: lines with no command skipped: {len(lines)}, the first on line {lines[0]}", err=True)
