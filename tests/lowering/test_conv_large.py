"""Full-sized convolutions: CK's test problems, and plans for the benchmark suite."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from ckiree.lowering.planning import choice
from ckiree.lowering.targets import find_target
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS
from ckiree.ops.reference import reference
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem, moved_bytes
from tests.lowering.drawing import DIRECTIONS, EFFORT
from tests.lowering.running import build, data, run, spec_of

CK_PROBLEMS = [conv_problem(**case, out_dtype="f32") for case in data("conv_cases")]
SUITE = json.loads((Path(__file__).parents[2] / "benchmarks" / "workloads.json").read_text())
CONVS = [case for case in SUITE if case["op"] == "conv"]
LARGEST = sorted(CONVS, key=lambda case: case["batch"] * case["groups"] * case["c"] * math.prod(case["input"]))[-6:]


def name_of(problem):
    return "-".join([problem.direction, *("x".join(map(str, each.shape)) for each in problem.inputs().values())])


def suits_the_cpu(problem):
    return problem.flops < 5e9 and moved_bytes(problem) < 2**25


def by_taps(torch, problem, inputs):
    """A channels-last convolution in float64. Only what one tap reads is ever widened, so the images may be huge."""
    result, tensors = RESULTS[problem.direction], dict(zip(ARGUMENTS[problem.direction], inputs))
    tensors[result] = inputs[0].new_zeros(problem.shape(result), dtype=torch.float64)
    x, y, w = (tensors[name].unflatten(axis, (problem.groups, -1)) for name, axis in (("x", -1), ("y", -1), ("w", 0)))
    for tap in np.ndindex(*problem.filter_size):
        ins, outs = [slice(None)], [slice(None)]
        for axis, step in enumerate(problem.stride):
            shift = tap[axis] * problem.dilation[axis] - problem.padding[axis][0]
            first = max(-(shift // step), 0)
            end = max(min(problem.output_size[axis], -((shift - problem.input_size[axis]) // step)), first)
            outs.append(slice(first, end))
            ins.append(slice(first * step + shift, end * step + shift, step))
        parts = {"x": (x[*ins], "...gc"), "y": (y[*outs], "...gk"), "w": (w[:, :, *tap], "gkc")}
        total, axes = parts.pop(result)
        (left, left_axes), (right, right_axes) = parts.values()
        total += torch.einsum(f"{left_axes},{right_axes}->{axes}", left.double(), right.double())
    return tensors[result]


def verify_on_the_gpu(torch, problem):
    torch.manual_seed(0)
    inputs = [
        torch.randint(-2, 3, each.shape, device="cuda", dtype=torch.float16) for each in problem.inputs().values()
    ]
    out = torch.full(problem.outputs()[0].shape, math.nan, device="cuda")
    assert torch.equal(build(problem, "cuda")(*inputs, out=out).double(), by_taps(torch, problem, inputs))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_two_references_agree(direction, torch):
    window = dict(filter=(3, 4), input=(9, 5), stride=(2, 3), dilation=(2, 1), padding=[(3, 0), (1, 2)])
    problem = conv_problem(direction=direction, groups=2, batch=2, k=3, c=4, **window)
    inputs = sample_inputs(problem, integers=True)
    np.testing.assert_array_equal(by_taps(torch, problem, list(map(torch.tensor, inputs))), reference(problem, *inputs))


@pytest.mark.sampled(8)
@pytest.mark.parametrize("problem", list(filter(suits_the_cpu, CK_PROBLEMS)), ids=name_of)
def test_ck_problem_on_the_cpu(problem):
    inputs = sample_inputs(problem, integers=True)
    assert np.array_equal(run(build(problem, "cpu"), problem, inputs), reference(problem, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("problem", CK_PROBLEMS, ids=name_of)
def test_ck_problem_on_the_gpu(problem, big_torch):
    verify_on_the_gpu(big_torch, problem)


@pytest.mark.gpu
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("width", [1, 3, 4, 8, 24, 32, 56, 64, 65])
def test_group_widths(width, stride, torch):
    sizes = dict(groups=32, batch=32, k=width, c=width, filter=(3, 3), input=(14, 14), stride=stride, padding=1)
    verify_on_the_gpu(torch, conv_problem(direction="bwd_weight", out_dtype="f32", **sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_more_than_2_to_the_31_elements(direction, big_torch):
    torch = big_torch
    kernel = build(
        conv_problem(direction=direction, groups=1, batch=130, k=64, c=64, filter=(1, 1), input=(512, 512)), "cuda"
    )
    image = torch.arange(1, 131, device="cuda").half().view(-1, 1, 1, 1).expand(130, 512, 512, 64).contiguous()
    other = torch.zeros_like(image)
    if direction == "bwd_weight":
        other[-1, -1, -1], other[64, 0, 0] = 1, 1
        assert (kernel(image, other) == 130 + 65).all()
    else:
        assert torch.equal(kernel(image, torch.eye(64, device="cuda").half().view(64, 1, 1, 64), out=other), image)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("pattern", ["N{}C", "NC{}"])
@pytest.mark.parametrize("case", LARGEST if not EFFORT else CONVS, ids=lambda case: case["name"])
def test_the_workspace_is_bounded(case, pattern):
    sizes = {name: value for name, value in case.items() if name not in ("name", "op")}
    problem = conv_problem(direction="bwd_weight", layout=pattern.format("DHW"[-len(case["input"]) :]), **sizes)
    plan = choice.plan_for(spec_of(problem), find_target("sm_90a"))
    assert plan.scratch_bytes <= max(64 << 20, moved_bytes(problem))
