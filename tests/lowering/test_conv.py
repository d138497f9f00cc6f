"""The layouts, types and epilogues of convolution, on the schedules that the cost model picks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given

import ckiree as ck
from ckiree.lowering.planning import choice
from ckiree.lowering.planning.specialization import recognise
from ckiree.lowering.targets import find_target
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem
from tests.lowering.drawing import DIRECTIONS, convs, seeded
from tests.lowering.running import build, everywhere, filled, run, spec_of, spread, twice, verify

LINE = dict(groups=3, batch=2, k=8, c=16, filter=(4,), input=(41,), stride=3, dilation=2, padding=[(3, 1)])
PLANE = dict(groups=2, batch=2, k=24, c=8, filter=(3, 2), input=(9, 7), stride=(2, 1), padding=[(1, 1), (0, 2)])
VOLUME = dict(groups=2, batch=1, k=5, c=3, filter=(2, 3, 3), input=(4, 6, 5), dilation=(2, 1, 1), padding=1)

CASES = {
    "NWC bf16 to f32": LINE | dict(dtype="bf16", out_dtype="f32", alpha=0.5, beta=2),
    "NCW f64": LINE | dict(layout="NCW", dtype="f64", bias=True, activation="gelu"),
    "NHWC tf32": PLANE | dict(dtype="f32", compute_dtype="tf32", bias=True, activation="relu"),
    "NCHW": PLANE | dict(layout="NCHW", bias=True, activation="silu", beta=1),
    "NHWGC int8": PLANE | dict(layout="NHWGC", dtype="int8"),
    "NGCHW rounded to fp8": PLANE | dict(layout="NGCHW", compute_dtype=("bf8", "fp8")),
    "GNHWC fp8": PLANE | dict(layout="GNHWC", dtype="fp8", k=16, c=32),
    "GNDHWC f32": VOLUME | dict(layout="GNDHWC", dtype="f32"),
}


@pytest.mark.sampled(6)
@spread({f"{way} {name}": case | {"direction": way} for name, case in CASES.items() for way in DIRECTIONS})
def test_case(case, target):
    verify(conv_problem(**case), target)


@everywhere
def test_operands_and_result_in_other_memory_orders(target):
    problem = conv_problem(direction="fwd", layout="NCHW", beta=1, **PLANE)
    verify(replace(problem, x=replace(problem.x, order=(0, 2, 3, 1)), out_order=(3, 1, 0, 2)), target)


@everywhere
@pytest.mark.parametrize("direction", ["fwd", "bwd_weight"])
def test_an_empty_batch(direction, target):
    verify(conv_problem(direction=direction, bias=True, **PLANE | dict(batch=0)), target)


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_split_k_gives_the_same_bits_on_every_run(direction, target):
    problem = conv_problem(direction=direction, split_k=3, out_dtype="f32", **PLANE)
    twice(problem, target, sample_inputs(problem))


@pytest.mark.sampled(3)
@everywhere
def test_the_three_directions_have_one_inner_product(target):
    forward, data, weight = (conv_problem(direction=way, out_dtype="f32", **VOLUME, stride=2) for way in DIRECTIONS)
    (x, w), (dy, _) = sample_inputs(forward, integers=True), sample_inputs(data, 1, integers=True)
    triples = [(forward, [x, w], dy), (data, [dy, w], x), (weight, [x, dy], w)]
    products = [np.vdot(run(build(problem, target), problem, inputs), other) for problem, inputs, other in triples]
    assert products[0] == products[1] == products[2] != 0


@everywhere
def test_exact_zeros_where_no_gradient_arrives(target):
    problem = conv_problem(direction="bwd_data", groups=1, batch=1, k=16, c=16, filter=(2, 1), input=(7, 6), stride=3)
    dy, w = filled(problem, np.inf)[0], filled(problem)[1]
    reached = np.isin(range(7), [0, 1, 3, 4])[:, None] & np.isin(range(6), [0, 3])
    dx = run(build(problem, target), problem, [dy, w])
    assert (dx[0, ~reached] == 0).all() and not np.isfinite(dx[0, reached]).any()


@pytest.mark.parametrize(
    "name, window, not_held",
    [
        ("Filter1x1Stride1Pad0", {}, "Filter3x3"),
        ("Filter1x1Pad0", dict(stride=2), "Filter1x1Stride1Pad0"),
        ("Filter3x3", dict(filter=(3, 3), c=1), "Filter1x1Pad0"),
        ("OddC", dict(filter=(3, 3), c=3), "Filter3x3"),
        ("Default", dict(padding=1), "Filter1x1Pad0"),
        ("Default", dict(padding=[(0, 1), (0, 0)]), "Filter1x1Stride1Pad0"),
        ("Default", dict(filter=(2, 2)), "MNKPadding"),
    ],
)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_specializations(direction, name, window, not_held):
    sizes = dict(groups=1, batch=1, k=8, c=8, filter=(1, 1), input=(5, 5))
    problem, sm_80 = conv_problem(direction=direction, **sizes | window), find_target("sm_80")
    plan = choice.plan_for(conv := spec_of(problem, ck.Tile(specialization=name)), sm_80)
    assert recognise(conv) == plan.tile["specialization"] == name
    with pytest.raises(ck.TileError, match=f"{not_held}' does not hold"):
        ck.compile(problem, ck.Tile(specialization=not_held))


@pytest.mark.sampled(3)
@everywhere
@seeded(4)
@given(problem=convs())
def test_random_problem(target, problem):
    verify(problem, target)
