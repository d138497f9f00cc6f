"""`ckiree tune` and `ckiree refit`."""

import json
from typing import TYPE_CHECKING, Any

import click

from ckiree.errors import ArgumentError, CkireeError
from ckiree.tools.cli.flags import OPS, given_flags, problem_flags
from ckiree.tools.options import SECONDS, only_option, target_option

if TYPE_CHECKING:
    from ckiree.tools.bench.cases import Case, Settings


@click.command()
@click.argument("what", metavar="[OP|WORKLOADS.json]", required=False)
@click.option("--commands-file", metavar="FILE", help="MIOpenDriver commands, or MIOpen's log.")
@only_option
@click.option("--seconds", type=SECONDS, default=60, show_default=True, help="The limit for one problem.")
@click.option(
    "--candidates", type=click.IntRange(1, 10_000), default=96, show_default=True, help="The most for one problem."
)
@click.option("--json", "json_path", metavar="FILE", help="Writes each candidate's time and estimate there.")
@target_option
@problem_flags
def tune(
    what: str | None,
    commands_file: str | None,
    only: tuple[str, ...],
    seconds: float,
    candidates: int,
    json_path: str | None,
    target: str | None,
    **flags: Any,
) -> None:
    """Times many schedules of each problem, and keeps the fastest for later calls on this kind of device.

    \b
      ckiree tune conv-fwd --batch 64 --groups 32 -k 8 -c 8 --input-size 28x28 --layout NHWC
      ckiree tune benchmarks/workloads.json --only gemm_ragged/
      ckiree tune --commands-file miopen.log
    """
    from ckiree.tools.bench.cases import Settings
    from ckiree.tools.running import present_target
    from ckiree.tools.tune.report import tune_cases
    from ckiree.tools.tune.search import Limits

    if bool(what) == bool(commands_file):
        raise ArgumentError("give one of an OP, a workloads file and --commands-file")
    settings = Settings(target=present_target(target), only=only)
    chosen = _cases(what, commands_file, flags, settings)
    if not tune_cases(chosen, settings, Limits(seconds=seconds, candidates=candidates), click.echo, json_path):
        raise CkireeError("some problems could not be tuned")


@click.command()
@click.argument("paths", metavar="RESULTS.json...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="FILE", help="Writes the constants there. Without it, nothing changes.")
def refit(paths: tuple[str, ...], output: str | None) -> None:
    """Fits the GPU cost models' constants to the times that `ckiree tune --json` recorded.

    \b
      ckiree tune benchmarks/workloads.json --json times.json
      ckiree refit times.json -o ckiree/lowering/schedules/fitted.json
    """
    from ckiree.lowering.schedules.costs import FITTED
    from ckiree.runtime.files import write_atomically
    from ckiree.tools.reading import read_json
    from ckiree.tools.tune.refit import errors, refitted, timings

    if not (measured := [each for path in paths for each in timings(read_json(path), path)]):
        raise ArgumentError("no candidate in these files has a time")
    fitted = refitted(measured)
    for record, fields in fitted.values.items():
        for field, value in fields.items():
            if value != (old := FITTED.values[record][field]):
                click.echo(f"{record}.{field}: {old:g} -> {value:g}")
    before, after = (abs(errors(measured, each)).mean() for each in (FITTED, fitted))
    click.echo(f"Mean error over {len(measured)} times: {before:.1%} before, {after:.1%} after")
    if output:
        write_atomically(output, (json.dumps(fitted.values, indent=2) + "\n").encode())


def _cases(what: str | None, commands_file: str | None, flags: dict[str, Any], settings: "Settings") -> "list[Case]":
    from ckiree.tools.bench.cases import Case, cases, matching
    from ckiree.tools.cli.flag_problems import problem_of
    from ckiree.tools.miopen import problems
    from ckiree.tools.miopen.grammar import parse_file
    from ckiree.tools.reading import read_json, read_text

    if what in OPS:
        return matching([Case("problem", problem_of(what, flags))], settings)
    if what and "." not in what and "/" not in what:
        raise ArgumentError(f"{what!r} is neither a workloads file nor an OP: {', '.join(OPS)}")
    path = what or str(commands_file)
    given_flags(flags, path)
    if what:
        chosen = cases(read_json(path), settings)
        if layer := next((case for case in chosen if case.family.startswith("experts")), None):
            raise ArgumentError(f"{layer.label} is a whole layer, and tune takes single operations; use --only")
        return chosen
    found = []
    for command in parse_file(read_text(path), path, {})[0]:
        try:
            name = f"line_{command.line}"
            found += [Case(name, problems.problem_of(command, each)) for each in problems.directions(command)]
        except CkireeError as error:
            raise ArgumentError(f"{path}, line {command.line}: {error}") from error
    return matching(found, settings)
