"""CK's three examples, run and reported as CK does."""

import json
from typing import Any

import click

from ckiree.errors import ArgumentError
from ckiree.ops import Reduce
from ckiree.ops.problem import Problem
from ckiree.runtime.files import write_atomically
from ckiree.tools import examples, running
from ckiree.tools.ck import fills, lines, tolerances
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
    for number, arrays in enumerate(zip(problem.a, problem.b, problem.outputs())):
        a, b, c = (lines.descriptor(array.shape, array.order) for array in arrays)
        click.echo(f"gemm[{number}] a_m_k: {a} b_k_n: {b} c_m_n: {c}")
    click.echo(f"{lines.perf(outcome.record)}, {lines.kernel_name(outcome.kernel)}")
    outcome.require_right()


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
    if path:
        dump: dict[str, Any] = {"name": "reduce", "data_type": prec, "N": n, "C": c, "H": h, "W": w}
        dump["verification"] = "fail" if "mismatch" in record else "pass"
        dump["perf"] = [{"time": record["ms"], "tflops": 0.0, "gbytes": record["gb_per_s"]}]
        write_atomically(path, f"{json.dumps(dump, separators=(',', ':'))}\n".encode())
        click.echo(f"Results written to {path} successfully")
    outcome.require_right()


def _trial(problem: Problem, tile: str | None, **settings: Any) -> running.Outcome:
    return running.trial(problem, read_tile(tile or "ck", problem), **settings)
