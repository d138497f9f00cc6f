"""The `ckiree` command. Each command imports its work itself, so that help does not wait for NumPy and IREE."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from ckiree.errors import ArgumentError, CkireeError, DTypeError, one_line
from ckiree.tools.cli.cache import cache
from ckiree.tools.cli.ck import ck
from ckiree.tools.cli.flags import EXAMPLE_OPS, given_flags, problem_flags
from ckiree.tools.cli.miopen import miopen
from ckiree.tools.cli.model_options import ModelOptions, function_option, model_options
from ckiree.tools.cli.tune import refit, tune
from ckiree.tools.options import SECONDS, only_option, target_option, tile_option

_USAGE, _FAILURE, _INTERRUPTED = 2, 1, 130
_BENCH_LAYOUTS = click.Choice(["channels-last", "channels-first", "ck"])
_ROUTINGS = click.Choice(["top-k", "uneven", "skewed", "sparse"])


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
def cli() -> None:
    """Grouped GEMM, grouped convolution and reduce with Composable Kernel (CK) tiles, compiled through IREE.

    OP is grouped-gemm, conv-bwd-weight, conv-fwd, conv-bwd-data or reduce. With no problem flags, it is the problem of
    CK's example. MODEL is an .onnx, .pt2, .mlir or .mlirbc file. Start with the first of these:

    \b
      ckiree run
      ckiree run --help
    """


@cli.command()
@click.argument("what", metavar="[OP|MODEL|FILE.vmfb]", required=False)
@tile_option
@target_option
@click.option("--emulate", is_flag=True, help="Runs a GPU target's kernel on the CPU; sm_90a by default.")
@click.option("--json", "as_json", is_flag=True, help="Prints one JSON object for each run.")
@click.option("--input", "inputs", multiple=True, metavar="FILE.npy", help="Once for each input, in place of samples.")
@click.option("--output", "outputs", multiple=True, metavar="FILE.npy", help="Once for each result.")
@function_option
@model_options
@problem_flags
def run(
    what: str | None,
    tile: str | None,
    target: str | None,
    emulate: bool,
    as_json: bool,
    inputs: Sequence[str],
    outputs: Sequence[str],
    model: ModelOptions,
    **flags: Any,
) -> None:
    """Compiles, runs, checks against NumPy and times a problem; by default, CK's three examples.

    \b
      ckiree run grouped-gemm --mnk 300,128,64 --mnk 20,256,96 --activation gelu
      ckiree run k.vmfb --input x.npy --output y.npy
    """
    from ckiree.ops import problem_from_dict
    from ckiree.tools import running
    from ckiree.tools.cli.sources import kernel_of

    if what is None:
        given_flags(flags, "all three examples at once; name an OP")
        if inputs or outputs:
            raise ArgumentError("--input and --output need an OP or a file")
    failures = []
    for name in [what] if what else EXAMPLE_OPS:
        kernel = kernel_of(name, tile, target, flags, model, emulate=emulate)
        if not as_json:
            click.echo(f"{name} on {kernel.manifest.target}{', emulated' if emulate else ''}")
        problem = kernel.manifest.problem
        record = running.run(kernel, problem_from_dict(problem) if problem else None, inputs, outputs)
        for line in [json.dumps({"name": name} | record)] if as_json else running.report(record):
            click.echo(line)
        failures += [f"{name}: {record['mismatch']}"] if "mismatch" in record else []
    if failures:
        raise CkireeError("; ".join(failures))


@cli.command("compile")
@click.argument("what", metavar="OP|MODEL")
@tile_option
@target_option
@click.option(
    "--emit", type=click.Choice(["vmfb", "linalg", "lowered", "asm"]), default="vmfb", help="The stage to write."
)
@click.option("-o", "--output", metavar="FILE", help="Text is printed without it.")
@model_options
@problem_flags
def compile_(
    what: str, tile: str | None, target: str | None, emit: str, output: str | None, model: ModelOptions, **flags: Any
) -> None:
    """Writes a .vmfb artifact, or one of the stages before it.

    \b
      ckiree compile conv-bwd-weight --tile ck --target gfx942 -o k.vmfb
      ckiree compile model.onnx --size batch=8 -o model.vmfb
      ckiree compile matmul.mlir --target h100 --emit asm
    """
    from ckiree import compilation
    from ckiree.lowering.targets import find_target
    from ckiree.runtime.devices import best_target
    from ckiree.runtime.files import write_atomically
    from ckiree.tools.cli.sources import source_of
    from ckiree.tools.reading import read_tile

    source = source_of(what, flags, model)
    chosen, found = read_tile(tile, source), find_target(target or best_target())
    if emit == "vmfb":
        if not output:
            raise ArgumentError("a .vmfb is binary, so give -o FILE")
        compilation.compile(source, chosen, found.name).save(output)
        return
    text = compilation.linalg(source, chosen) if emit == "linalg" else compilation.lowered(source, chosen, found).text
    if emit == "asm":
        from ckiree.lowering.module.backend import assembly

        text = "\n".join(assembly(text, found))
    if output:
        write_atomically(output, text.encode())
    else:
        click.echo(text)


@cli.command()
@click.argument("what", metavar="OP|MODEL|FILE.vmfb")
@tile_option
@target_option
@click.option("--json", "as_json", is_flag=True, help="Prints the manifest.")
@function_option
@model_options
@problem_flags
def describe(what: str, tile: str | None, target: str | None, as_json: bool, model: ModelOptions, **flags: Any) -> None:
    """Shows a kernel in CK's tree format, then its schedule and what became of each field of its tile.

    \b
      ckiree describe grouped-gemm --tile ck --target h100
    """
    from ckiree.tools.cli.describing import descriptions
    from ckiree.tools.cli.sources import kernel_of

    if as_json:
        click.echo(kernel_of(what, tile, target, flags, model).manifest.to_json())
        return
    for text in descriptions(what, tile, target, flags, model):
        click.echo(text)


@cli.command()
@click.argument("workloads", metavar="[WORKLOADS.json]", required=False)
@only_option
@click.option("--json", "json_path", metavar="FILE", help="Also writes the results there.")
@click.option("--chart", metavar="FILE.svg", help="Also draws the ratios there; .png and .pdf work too.")
@click.option("--from", "saved", metavar="RESULTS.json", help="Draws the chart of saved results, and times nothing.")
@target_option
@click.option("--runtime", type=click.Choice(["direct", "iree"]), default="direct", help="What launches our kernels.")
@click.option("--layout", type=_BENCH_LAYOUTS, help="The convolutions' layout.")
@click.option(
    "--dtype", help="f16, bf16, f32, tf32, tf32_rounded, bf16x3 or fp8, for all cases. fp8 keeps only ragged M."
)
@click.option("--routing", type=_ROUTINGS, default="top-k", help="How ragged rows are shared out.")
@click.option("--peers/--no-peers", default=True, help="Whether to time cuDNN, cuBLAS and PyTorch too.")
@click.option("--tuned", is_flag=True, help="Uses the tuning file, which is otherwise ignored here.")
@click.option("--full-size", is_flag=True, help="Does not scale a workloads file down on the CPU; nor does --tuned.")
@click.option("--timeout", type=SECONDS, default=120, help="Seconds for one case.")
@click.option("--verbose", is_flag=True, help="Shows our schedules, and each of our kernels' times.")
def bench(
    workloads: str | None,
    json_path: str | None,
    chart: str | None,
    saved: str | None,
    target: str | None,
    full_size: bool,
    timeout: float,
    verbose: bool,
    **options: Any,
) -> None:
    """Checks and times our kernels beside their fastest peers; by default, on CK's three examples.

    \b
      ckiree bench benchmarks/workloads.json --only reduce/ --only 'conv_fwd/resnext*'
      ckiree bench benchmarks/workloads.json --target cpu --dtype f32
      ckiree bench --from results.json --chart ratios.svg
    """
    from ckiree.tools.bench import cases
    from ckiree.tools.bench.report import benchmark
    from ckiree.tools.reading import read_json
    from ckiree.tools.running import present_target

    if saved and (not chart or workloads or json_path or options["only"]):
        raise ArgumentError("--from takes --chart FILE, and no workloads, --only or --json")
    if chart:
        from ckiree.tools.bench.chart import draw, format_of

        format_of(chart)
        if saved:
            return draw(read_json(saved), chart)
        if not options["peers"]:
            raise ArgumentError("--chart needs the peers' times, so leave out --no-peers")
    target = present_target(target, or_earlier=True)
    scaled = target == "cpu" and bool(workloads) and not full_size and not options["tuned"]
    settings = cases.Settings(target=target, scaled=scaled, **options)
    chosen = cases.cases(read_json(workloads) if workloads else cases.CK_EXAMPLES, settings)
    results = benchmark(chosen, settings, click.echo, json_path=json_path, timeout=timeout, verbose=verbose)
    if chart:
        draw(results, chart)
    if not all(case["valid"] for case in results["cases"]):
        raise CkireeError("some cases failed or gave wrong results")


cli.add_command(cache)
cli.add_command(ck)
cli.add_command(miopen)
cli.add_command(refit)
cli.add_command(tune)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. Any error is one line, unless CKIREE_DEBUG is set."""
    try:
        cli.main(arguments, prog_name="ckiree", standalone_mode=False)
        return
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        sys.exit(_USAGE)
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except click.Abort:
        message, status = "interrupted", _INTERRUPTED
    except Exception as error:
        if os.environ.get("CKIREE_DEBUG"):
            raise
        status = _USAGE if isinstance(error, ArgumentError | DTypeError) else _FAILURE
        message = one_line(error)
    click.echo(f"ckiree: {' '.join(message.split())}", err=True)
    sys.exit(status)
