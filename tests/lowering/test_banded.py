"""Depthwise convolutions with long filters, on the tensor cores."""

import numpy as np
import pytest

from ckiree import tuning
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem
from tests.lowering.running import NVIDIA, build, forcing, run, schedule_names

CASES = {
    "tiles": dict(groups=8, batch=2, filter=(7, 9), input=(18, 70), padding=(3, 4)),
    "one tile": dict(groups=20, batch=3, filter=(13, 13), input=(7, 7), padding=6, dtype="bf16"),
    "channels first": dict(groups=3, batch=2, filter=(3, 11), input=(20, 40), padding=(1, 5), layout="NC*"),
    "causal": dict(groups=5, batch=3, filter=(31,), input=(75,), padding=[(30, 0)], layout="NC*"),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("target", ["sm_80", NVIDIA])
@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weight"])
@pytest.mark.parametrize("case", CASES)
def test_a_class_of_sizes_and_an_infinity_beside_the_band(case, direction, target):
    problem = conv_problem(direction=direction, k=1, c=1, bias=direction == "fwd", **CASES[case])
    kernel = build(tuning.representative(problem), target, plan_for=forcing("Banded"))
    assert schedule_names(kernel)[0] == "Banded"
    inputs = sample_inputs(problem)
    inputs[0][(0,) * inputs[0].ndim] = np.inf
    check(problem, run(tuning.bound(kernel, problem), problem, inputs), *inputs)
