"""The forms, types and epilogues of grouped GEMM, on the schedules that the cost model picks."""

import pytest
from hypothesis import given

from ckiree.ops.gemm.classes import representative
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import gemm_problem
from tests.lowering.drawing import gemms, seeded
from tests.lowering.running import CUDA, build, data, everywhere, run, spread, twice, verify

LIST = dict(mnk=[(100, 72, 64), (0, 8, 8), (33, 24, 200), (5, 16, 0), (9, 0, 8)])
ODD_LIST = dict(mnk=[(37, 18, 31), (1, 2, 2), (5, 2, 0), (70, 66, 1)])
ROWS = dict(form="ragged_m", mnk=[(150, 96, 80)], groups=4)
DEPTH = dict(form="ragged_k", mnk=[(72, 48, 150)], groups=3)

CASES = {
    "list row column": LIST,
    "list row row": LIST | dict(b_layout="row", dtype="bf16", bias=True, activation="relu"),
    "list column row": ODD_LIST | dict(a_layout="column", b_layout="row", dtype="f32", alpha=0.5, beta=-1),
    "list column column": ODD_LIST | dict(a_layout="column", scales="row", activation="swiglu", split_k=2, beta=2),
    "list f64": ODD_LIST | dict(dtype="f64", activation="gelu", bias=True),
    "list int8": LIST | dict(dtype="int8"),
    "rows N and K of 2": ROWS | dict(mnk=[(50, 2, 2)], b_layout="row", activation="swiglu"),
    "rows gather swiglu": ROWS | dict(tokens=40, bias=True, activation="swiglu", dtype="bf16", b_layout="row"),
    "rows column-major a": ROWS | dict(a_layout="column", activation="silu", out_dtype="f32", beta=1),
    "rows tf32": ROWS | dict(dtype="f32", compute_dtype="tf32", activation="gelu"),
    "rows e4m3 row scales": ROWS | dict(dtype="fp8", scales="row", tokens=70),
    "rows e5m2 by e4m3": ROWS | dict(dtype="bf8", b_dtype="fp8", scales="tensor", out_dtype="f32"),
    "rows fnuz": ROWS | dict(dtype="float8_e4m3fnuz", out_dtype="float8_e5m2fnuz"),
    "rows f16 by int8": ROWS | dict(b_dtype="int8", scales="row", out_dtype="fp8", alpha=0.01),
    "rows int8 saturates": ROWS | dict(dtype="int8", out_dtype="int8", alpha=0.004, bias=True, activation="relu"),
    "depth": DEPTH | dict(dtype="bf16", out_dtype="f32", beta=1),
    "depth row column": DEPTH | dict(a_layout="row", b_layout="column", bias=True, scales="row"),
    "depth rounded to fp8": DEPTH | dict(compute_dtype=("fp8", "bf8"), split_k=3),
    "depth M and N of 1": DEPTH | dict(mnk=[(1, 1, 40)], bias=True, scales="row"),
    "depth f64": DEPTH | dict(dtype="f64", activation="swiglu", out_dtype="f32"),
}


@pytest.mark.sampled(6)
@spread(CASES)
def test_case(case, target):
    verify(gemm_problem(**case), target)


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize("form", [ODD_LIST, ROWS | dict(mnk=[(40, 24, 700)]), DEPTH], ids=["list", "rows", "depth"])
def test_split_k_gives_the_same_bits_on_every_run(form, target):
    problem = gemm_problem(**form, split_k=5, out_dtype="f32")
    twice(problem, target, sample_inputs(problem))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("target", ["cpu", CUDA])
@pytest.mark.parametrize("split_k", [None, 3])
@pytest.mark.parametrize("mnk", data("gemm_cases"))
def test_ck_problem(mnk, split_k, target):
    problem = gemm_problem(mnk=mnk, split_k=split_k)
    # Problems that share a representative share a kernel, as they do in the public function.
    kernel = build(representative(problem), target)
    inputs = sample_inputs(problem, integers=True)
    check(problem, run(kernel, problem, inputs), *inputs)


@pytest.mark.sampled(3)
@everywhere
@seeded(4)
@given(problem=gemms())
def test_random_problem(target, problem):
    verify(problem, target)
