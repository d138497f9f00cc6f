"""CK's examples, run and reported as CK does."""

import json
from collections.abc import Sequence
from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.limits import MOST_LISTED
from ckiree.ops import GroupedGemm, Reduce
from ckiree.ops.problem import Problem, integer
from ckiree.ops.reference import mismatch
from ckiree.runtime.files import write_atomically
from ckiree.tools import examples, running
from ckiree.tools.ck import fills, lines, tolerances
from ckiree.tools.ck.profiling import check_strides
from ckiree.tools.clock import mean_clock
from ckiree.tools.problems import conv_problem, gemm_problem
from ckiree.tools.reading import read_tile


def conv_bwd_weight(verify: int, init: int, time: int, sizes: dict[str, Any] | None, **options: Any) -> None:
    sizes = sizes or examples.CONV_SIZES
    problem = conv_problem(direction="bwd_weight", layout="GN*C", **sizes)
    outcome = _trial(
        problem,
        fill=fills.pair_fill(init, (fills.uniform(0, 0.2), fills.uniform(-0.1, 0.1))),
        check=[None, tolerances.by_summed_terms(problem), tolerances.FP16][verify],
        clock=mean_clock(5, 50) if time else None,
        **options,
    )
    click.echo("\n".join([*lines.conv_descriptors(problem), f"do_verification = {verify}"]))
    if verify == 2:
        click.echo(f"GPU verification result is:{'correct' if outcome.record['valid'] else 'fail'}")
    if time or not verify:
        click.echo(f"{lines.perf(outcome.record)}\nDeviceOp: {lines.kernel_name(outcome.kernel)}", err=True)
    outcome.require_right()


def grouped_gemm(verify: int, init: int, nrepeat: int, **options: Any) -> None:
    problem = gemm_problem(mnk=examples.GEMM_SHAPES)
    outcome = _trial(
        problem,
        fill=fills.pair_fill(init) if init <= 2 else fills.fill(fills.index_along(0), fills.index_along(1)),
        check=tolerances.FP16 if verify else None,
        clock=mean_clock(1, nrepeat) if nrepeat else None,
        **options,
    )
    _report_gemm(problem, outcome)
    outcome.require_right()


def tile_grouped_gemm(
    *,
    sizes: Sequence[Sequence[int] | None],
    strides: Sequence[Sequence[int] | None],
    group_count: int | None,
    operands: dict[str, Any],
    validate: int,
    warmup: int,
    repeat: int,
    path: str | None,
    tile: str | None,
    target: str | None,
) -> None:
    """`sizes` has the lists of M, N and K, and `strides` those of A, B and C."""
    given = [each for each in (*sizes, *strides) if each]
    count = integer(len(given[0]) if given and group_count is None else group_count or 8, "group_count", 1, MOST_LISTED)
    if given and (not all(sizes) or any(len(each) != count for each in given)):
        raise ArgumentError(f"give all of -Ms, -Ns and -Ks, and in each list a number for each of the {count} groups")
    usual = [(256 + 256 * group, 256 + 512 * group, 512 + 384 * group) for group in range(count)]
    problem = gemm_problem(mnk=list(zip(*given[:3])) or usual, **operands)
    check_strides(problem, [each or () for each in strides])
    outcome = _trial(
        problem,
        tile or "auto",
        target=target,
        fill=fills.fill(*[fills.uniform(-1, 1) if problem.dtype != "int8" else fills.integers] * 2),
        check=mismatch if validate else None,
        clock=mean_clock(warmup, repeat),
    )
    _report_gemm(problem, outcome)
    if validate:
        click.echo(f"The CPU verification result is:{'correct' if outcome.record['valid'] else 'fail'}")
    _dump(path, outcome, name="grouped_gemm", group_count=count)
    outcome.require_right()


def _report_gemm(problem: GroupedGemm, outcome: running.Outcome) -> None:
    for number, arrays in enumerate(zip(problem.a, problem.b, problem.outputs())):
        a, b, c = (lines.descriptor(array.shape, array.order) for array in arrays)
        click.echo(f"gemm[{number}] a_m_k: {a} b_k_n: {b} c_m_n: {c}")
    click.echo(f"{lines.perf(outcome.record)}, {lines.kernel_name(outcome.kernel)}")


def reduce(
    *, n: int, h: int, w: int, c: int, v: int, prec: str, warmup: int, repeat: int, path: str | None, **options: Any
) -> None:
    if prec != "fp16":
        raise ArgumentError(f"-prec={prec}: CK's example has only fp16; `ckiree run reduce --dtype` has more")
    problem = Reduce(x=(n, h, w, c), axis=examples.REDUCE_AXES)
    fill, check = fills.fill(fills.uniform(-5, 5)), tolerances.FP16 if v else None
    outcome = _trial(problem, fill=fill, check=check, clock=mean_clock(warmup, repeat), **options)
    record, direct = outcome.record, outcome.kernel.manifest.direct
    if direct:
        click.echo(f"grid size {direct.launches[0].blocks}")
    click.echo(lines.perf(record, tflops=False))
    if v:
        click.echo(f"valid:{'y' if record['valid'] else 'n'}")
    _dump(path, outcome, name="reduce", data_type=prec, N=n, C=c, H=h, W=w)
    outcome.require_right()


def _dump(path: str | None, outcome: running.Outcome, **dump: Any) -> None:
    if path:
        record = outcome.record
        dump["verification"] = "fail" if "mismatch" in record else "pass"
        dump["perf"] = [{"time": record["ms"], "tflops": record.get("tflops", 0.0), "gbytes": record["gb_per_s"]}]
        write_atomically(path, f"{json.dumps(dump, separators=(',', ':'))}\n".encode())
        click.echo(f"Results written to {path} successfully")


def _trial(problem: Problem, tile: str | None, **settings: Any) -> running.Outcome:
    return running.trial(problem, read_tile(tile or "ck", problem), **settings)
