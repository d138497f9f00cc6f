"""A NaN or an infinity in a convolution's operand reaches just the results that have it in a real product."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import ckiree as ck
from ckiree.ops.reference import reference
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem
from tests.lowering.drawing import DIRECTIONS, convs, seeded
from tests.lowering.running import CUDA, NVIDIA, build, forcing, run, schedule_names

HALVES = ("f16", "bf16")
PLAIN = dict(activation=None, beta=0, alpha=1, out_dtype="f32", compute_dtype=None)
WHOLE_VECTORS = dict(types=HALVES, channels=(8, 16, 24), layouts=["N*C"])
# The problems that each schedule is drawn for, and the places to run it.
SCHEDULES = {
    "TiledGemm": (dict(types=(*HALVES, "f32")), ["sm_80", "gfx942", CUDA]),
    "HopperGemm": (WHOLE_VECTORS, ["sm_90a", NVIDIA]),
    "HaloResident": (
        dict(types=HALVES, channels=(4, 8, 2, 24), layouts=["N*C"], groups=4),
        ["sm_90a", "gfx942", NVIDIA],
    ),
    "HaloStreamed": (WHOLE_VECTORS, ["sm_90a", NVIDIA]),
    "HaloWeights": (WHOLE_VECTORS, ["sm_90a", "gfx942", NVIDIA]),
    "Direct": (dict(types=("bf16", "f32"), channels=(1, 1, 2), groups=4), ["sm_90a", "gfx942", CUDA]),
    "Copy": (dict(types=HALVES, channels=(3, 1, 5), groups=1, dilation=1), ["sm_90a", CUDA]),
    "CpuConv": (dict(types=("f32", "bf16"), channels=(1, 3, 8, 24, 40)), ["cpu"]),
    "CpuGemm": (dict(types=("f32", "bf16")), ["cpu"]),
}
ONLY = {"HaloResident": DIRECTIONS[:2], "HaloStreamed": DIRECTIONS[:2], "HaloWeights": DIRECTIONS[2:]}


def check_with_specials(kernel, problem, places):
    """`places` holds, for each operand, the flat indices of the elements that are not finite."""
    inputs = sample_inputs(problem, integers=True)
    marks = [np.zeros(each.shape, each.dtype) for each in inputs]
    for mark, indices in zip(marks, places):
        mark.flat[list(indices)] = 1
    ones = [np.ones_like(each) for each in inputs[:2]]
    touched = reference(problem, marks[0], ones[1], *marks[2:]) + reference(problem, ones[0], *marks[1:]) > 0
    expected = reference(problem, *inputs)
    for array, indices in zip(inputs, places):
        for number, index in enumerate(indices):
            array[np.unravel_index(index, array.shape)] = (np.inf, np.nan, -np.inf)[number % 3]
    result = run(kernel, problem, inputs)
    np.testing.assert_array_equal(result[~touched], expected[~touched])
    assert not np.isfinite(result[touched].astype(np.float32)).any()


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    "schedule, direction, target",
    [
        pytest.param(name, direction, getattr(target, "values", [target])[0], marks=getattr(target, "marks", ()))
        for name, (_, targets) in SCHEDULES.items()
        for direction in ONLY.get(name, DIRECTIONS)
        for target in targets
    ],
)
@seeded(2)
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_each_schedule(schedule, direction, target, data, random):
    problem = data.draw(convs(**SCHEDULES[schedule][0], direction=direction, **PLAIN))
    random.seed(repr(problem))
    kernel = build(problem, target, plan_for=forcing(schedule, random))
    assume(schedule in schedule_names(kernel))
    sizes = [np.prod(each.shape) for each in problem.inputs().values()][:2]
    ends = [{0, size - 1, *(random.randrange(size) for _ in range(2))} for size in sizes]
    check_with_specials(kernel, problem, [ends[0], []])
    check_with_specials(kernel, problem, [[], ends[1]])


@pytest.mark.parametrize("target", ["cpu", "sm_90a", CUDA])
def test_the_last_pixel_meets_only_the_last_tap(target):
    problem = ck.Conv(
        x=(2, 109, 96), dy=(2, 107, 96), filter_size=3, groups=4, layout="NWC", dtype="bf16", out_dtype="f32"
    )
    check_with_specials(build(problem, target), problem, [[109 * 96 - 1], []])


@pytest.mark.parametrize("target", ["cpu", "sm_90a", CUDA])
def test_a_stems_strides_as_channels(target):
    for direction in DIRECTIONS:
        sizes = dict(groups=1, batch=1, k=16, c=3, filter=(7, 7), input=(17, 20), stride=2, padding=3)
        problem = conv_problem(direction=direction, layout="NHWC", dtype="f16", out_dtype="f32", **sizes)
        kernel = build(problem, target, plan_for=forcing("Copy"))
        check_with_specials(kernel, problem, [[0, 517], []])
        check_with_specials(kernel, problem, [[], [1, 700]])


@pytest.mark.parametrize("target", ["cpu", "sm_90a", CUDA])
def test_an_infinity_is_kept_where_it_is_the_sum(target):
    problem = ck.Conv(direction="fwd", x=(1, 6, 6, 8), w=(8, 3, 3, 8), padding=1, dtype="f16")
    x, w = (np.ones(each.shape, np.float16) for each in problem.inputs().values())
    w[3, 0, 0, 0] = -np.inf
    result = build(problem, target)(x, w)[0, :, :, 3]
    assert (result[1:, 1:] == -np.inf).all() and result[0].tolist() == [32, 48, 48, 48, 48, 32]
