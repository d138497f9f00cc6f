"""ckProfiler's commands, run and reported as it does."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import click
import numpy as np

from ckiree import compilation
from ckiree.dialects.dtypes import BY_NAME
from ckiree.errors import ArgumentError
from ckiree.ops import GroupedGemm, Reduce
from ckiree.ops.problem import Contraction, Problem
from ckiree.ops.reduce.problem import EXTREMES
from ckiree.ops.reference import mismatch
from ckiree.ops.samples import sample_out
from ckiree.tools import running
from ckiree.tools.ck import fills, lines
from ckiree.tools.clock import mean_clock
from ckiree.tools.problems import conv_problem, gemm_problem
from ckiree.tools.reading import read_tile, write_array

_LOGGED_AT_ONCE = 1 << 16


class _Instance(NamedTuple):
    name: str
    record: dict[str, Any]


def grouped_gemm(operands: dict[str, Any], lists: Sequence[Sequence[int]], **settings: Any) -> None:
    if len(set(map(len, lists))) > 1:
        counts = ", ".join(str(len(each)) for each in lists)
        raise ArgumentError(f"the six lists have {counts} entries; each needs one for every group")
    problem = gemm_problem(mnk=list(zip(*lists[:3])), **operands)
    check_strides(problem, lists[3:])
    if best := _fastest(problem, "KBatch", **settings):
        click.echo(f"Best {lines.perf(best.record)}, {best.name}")


def conv(
    direction: str, sizes: dict[str, Any], dtype: dict[str, Any], layout: str, beta: int = 0, **settings: Any
) -> None:
    """CK's bias is as large as the output, so it is that of `beta`: the output's old values."""
    problem = conv_problem(direction=direction, layout=layout, beta=beta, **sizes, **dtype)
    if best := _fastest(problem, "SplitK", **settings):
        figures = zip(("avg_time", "tflops", "GB/s"), lines.figures(best.record))
        click.echo(f"Best configuration parameters:\nname: {best.name}")
        click.echo("\n".join(f"{label}: {value:g}" for label, value in figures))


def reduce(
    *,
    x: Sequence[int],
    axis: Sequence[int],
    op: str,
    dtype: str,
    sum_dtype: str | None,
    nan: int,
    indices: int,
    alpha: float,
    beta: float,
    init: int,
    dump: int,
    **settings: Any,
) -> None:
    problem = Reduce(
        x=x,
        axis=axis,
        op=op,
        dtype=dtype,
        out_dtype=dtype,
        alpha=alpha,
        beta=beta,
        return_indices=bool(indices),
        nan="skip" if op in EXTREMES and not nan else "propagate",
    )
    if sum_dtype and BY_NAME[sum_dtype].bits > BY_NAME[problem.sum_dtype].bits:
        raise ArgumentError(f"-C asks for sums in {sum_dtype}, and ckiree sums {problem.dtype} in {problem.sum_dtype}")
    outcome = _trial(problem, fills.reduce_fill(init), **settings)
    name = lines.kernel_name(outcome.kernel)
    click.echo(f"{lines.perf(outcome.record, tflops=False, width=10)}, {name}")
    if dump:
        for label, array in zip(("in", "out", "indices"), [*outcome.inputs, *outcome.results]):
            write_array(f"dump_{label}.npy", array)
    outcome.require_right()
    click.echo(f"Best {lines.perf(outcome.record, tflops=False)}, {name}")


def check_strides(problem: GroupedGemm, strides: Sequence[Sequence[int]]) -> None:
    """The runner packs a list's matrices, so a stride has only to be possible. 0 or less means packed."""
    for name, arrays, given in zip("ABC", (problem.a, problem.b, problem.outputs()), strides):
        for group, (array, stride) in enumerate(zip(arrays, given)):
            if 0 < stride < (least := array.shape[array.order[-1]]):
                raise ArgumentError(f"group {group}'s Stride{name} is {stride}; this layout needs at least {least}")


def _fastest(
    problem: Contraction,
    label: str,
    splits: Sequence[int | None],
    init: int,
    log: int,
    lists_only: bool,
    **settings: Any,
) -> _Instance | None:
    """Prints a line for each number of parts of K."""
    if lists_only:
        tile, target = read_tile(settings["tile"], problem), running.chosen_target(settings["target"])
        click.echo(f"[0] {lines.kernel_name(compilation.compile(problem, tile, target))}")
        return None
    instances = []
    for split in splits:
        outcome = _trial(replace(problem, split_k=split), fills.pair_fill(init), **settings)
        name = lines.kernel_name(outcome.kernel) + (f", {label} {split}" if split else "")
        click.echo(f"{lines.perf(outcome.record, width=10)}, {name}")
        if log:
            for text in _tensors(problem, outcome):
                click.echo(text, nl=False)
        outcome.require_right()
        instances.append(_Instance(name, outcome.record))
    return min(instances, key=lambda instance: lines.figures(instance.record)[0])


def _trial(
    problem: Problem,
    fill: fills.Fill,
    *,
    verify: int,
    time: int,
    tile: str | None,
    target: str | None,
    warmup: int = 5,
    iters: int = 50,
    clamps: bool = False,
) -> running.Outcome:
    chosen, clock = read_tile(tile, problem), mean_clock(warmup, iters) if time else None
    if not clamps:
        return running.trial(problem, chosen, target, fill=fill, check=mismatch if verify else None, clock=clock)
    from ckiree.tools.ck.clamping import clamped_mismatch, clamped_module

    running.require_memory(problem, checked=bool(verify))
    kernel = compilation.compile(clamped_module(problem), chosen, running.chosen_target(target))
    check = clamped_mismatch if verify else None
    return running._execute(kernel, problem, fill(problem), sample_out(problem), check, clock)


def _tensors(problem: Problem, outcome: running.Outcome) -> Iterator[str]:
    """A line for each tensor, with its elements as they lie in memory. It comes in pieces, as it can be very long."""
    for name, given in [*zip(problem.inputs(), outcome.inputs), ("result", outcome.results)]:
        for array in [given] if isinstance(given, np.ndarray) else given:
            yield f"{name}: "
            values = array.ravel(order="K")
            for start in range(0, values.size, _LOGGED_AT_ONCE):
                piece = values[start : start + _LOGGED_AT_ONCE].astype(np.float64)
                yield "," * bool(start) + ",".join(f"{value:g}" for value in piece)
            yield "\n"
