"""Runs MIOpenDriver commands, and reports each direction as it ends."""

import click

from ckiree.errors import ArgumentError, CkireeError, one_line
from ckiree.ops.reference import mismatch
from ckiree.runtime.files import write_atomically
from ckiree.tools import running
from ckiree.tools.clock import mean_clock
from ckiree.tools.miopen import results
from ckiree.tools.miopen.grammar import Command
from ckiree.tools.miopen.problems import directions, problem_of
from ckiree.tools.reading import read_tile

STDOUT = "-"


def drive(
    commands: list[Command], tile: str | None, target: str | None, json_path: str | None, csv_path: str | None
) -> None:
    """Files are rewritten after each row, so an interrupted run keeps them. Raises at the end if any row failed."""
    if json_path and json_path == csv_path:
        raise ArgumentError(f"--json and --csv cannot both write to {json_path}")
    writers = {path: writer for path, writer in [(json_path, results.as_json), (csv_path, results.as_csv)] if path}
    instead_of_table = writers.pop(STDOUT, None)
    target = running.chosen_target(target)
    rows: list[results.Row] = []

    def save() -> None:
        for path, writer in writers.items():
            write_atomically(path, writer(rows).encode())

    save()
    for command in commands:
        for direction in directions(command):
            rows.append(_row(command, direction, tile, target))
            if not instead_of_table:
                click.echo("\n".join([results.HEADER] * (len(rows) == 1) + [results.table_line(rows[-1])]))
            save()
    if instead_of_table:
        click.echo(instead_of_table(rows), nl=False)
    if failed := [row for row in rows if row["error"]]:
        place = f"line {failed[0]['line']}, " if failed[0]["line"] else ""
        raise CkireeError(f"{len(failed)} of {len(rows)} failed; {place}{failed[0]['direction']}: {failed[0]['error']}")


def _row(command: Command, direction: str, tile: str | None, target: str) -> results.Row:
    flags, row = command.flags, dict.fromkeys(results.COLUMNS)
    row |= {"line": command.line, "count": command.count, "command": command.text}
    row |= {"direction": direction, "target": target}
    try:
        problem = problem_of(command, direction)
        check, clock = mismatch if flags["verify"] else None, mean_clock(1, flags["iter"]) if flags["time"] else None
        record = running.trial(problem, read_tile(tile, problem), target, check=check, clock=clock).record
    except (CkireeError, MemoryError) as error:
        if command.line is None:  # Only a file has other commands to go on with.
            raise
        return row | {"status": "failed", "error": one_line(error)}
    status = {True: "correct", False: "wrong", None: "unchecked"}[record.get("valid")]
    figures = {key: value for key, value in record.items() if key in row}
    return row | figures | {"status": status, "error": record.get("mismatch")}
