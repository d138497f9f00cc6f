"""`ckiree miopen`."""

from typing import Any

import click
from click.core import ParameterSource

from ckiree.errors import ArgumentError
from ckiree.tools.miopen.grammar import DRIVERS, Command, driver_flags, parse_file
from ckiree.tools.options import target_option, tile_option


@click.command()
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
    from ckiree.tools.miopen.driver import drive
    from ckiree.tools.reading import read_text

    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in flags.items() if source(name) is ParameterSource.COMMANDLINE}
    if driver and not commands_file:
        text = " ".join([driver, *(f"--{name} {value}" for name, value in given.items())])
        commands = [Command(text, driver, flags)]
    elif commands_file and not driver:
        commands, others = parse_file(read_text(commands_file), commands_file, given)
        if others:
            click.echo(f"ckiree: skipping {len(others)} other operations, the first on line {others[0]}", err=True)
    else:
        raise ArgumentError("give either a DRIVER, such as convfp16, or --commands-file")
    drive(commands, tile, target, json_path, csv_path)
