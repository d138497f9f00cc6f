"""Convolutions that have gone wrong in other libraries."""

import numpy as np
import pytest

import ckiree as ck
from ckiree.tools.problems import conv_problem
from tests.lowering.drawing import DIRECTIONS
from tests.lowering.running import CUDA, build, everywhere, filled, run, twice, verify


def gradient(**sizes):
    return conv_problem(**{"direction": "bwd_weight", "dtype": "bf16", "groups": 1} | sizes)


@pytest.mark.parametrize(
    "split_k, target",
    [
        (1, "cpu"),
        (64, "cpu"),
        (64, "sm_90a"),
        (8, "gfx942"),
        *(pytest.param(n, "cuda", marks=CUDA.marks) for n in (1, 8, 64)),
    ],
)
def test_partial_sums_keep_32_bits(split_k, target):
    problem = gradient(batch=64, k=16, c=16, filter=(1, 1), input=(16, 16), split_k=split_k)
    x, dy = filled(problem)
    dy[1::2], dy[::2, 0, 0] = -1, 2
    assert (run(build(problem, target, lockstep=True), problem, [x, dy]) == 32).all()


@everywhere
@pytest.mark.parametrize("width", [4, 32])
def test_groups_together_with_a_stride(width, target):
    problem = gradient(groups=3, batch=2, k=width, c=width, filter=(3, 3), input=(9, 6), stride=2, padding=1)
    (x, dy), group = filled(problem), np.arange(3 * width) // width + 1
    x[...] = group
    expected = np.multiply.outer(group, [[16, 24, 24], [20, 30, 30], [16, 24, 24]])
    assert (twice(problem, target, [x, dy]) == expected[..., None]).all()


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_many_calls_on_slices_of_nan(target):
    def inside_nan(shape, value):
        view = np.full((shape[0] + 2, *shape[1:]), np.nan, "bfloat16")[1:-1]
        view[...] = value
        return view

    for _ in range(50):
        x, dy, out = inside_nan((2, 12, 8, 40), 1), inside_nan((2, 6, 4, 40), 1), inside_nan((40, 3, 3, 40), np.nan)
        ck.conv_bwd_weight(x, dy, 3, stride=2, padding=1, out=out, target=target)
        assert (out == np.array([[30, 40, 40], [36, 48, 48], [36, 48, 48]])[..., None]).all()
        assert np.isnan(out.base[[0, -1]]).all()


@everywhere
@pytest.mark.parametrize("split_k", [1, 7, 64])
def test_a_tiny_result_of_a_long_sum(split_k, target):
    problem = gradient(batch=3, k=3, c=4, filter=(1, 1), input=(40, 50), split_k=split_k, out_dtype="f32")
    assert (run(build(problem, target, lockstep=True), problem, filled(problem)) == 6000).all()


@everywhere
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_window_that_meets_only_padding(direction, target):
    window = dict(filter=(1,), input=(1,), stride=7, padding=[(5, 1)])
    verify(conv_problem(direction=direction, groups=1, batch=2, k=8, c=8, bias=True, **window), target)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize("width, stride", [(1, 1), (3, 2), (56, 2), (65, 1)])
def test_group_widths(width, stride, target):
    problem = gradient(groups=2, batch=1, k=width, c=width, filter=(3, 3), input=(14, 14), stride=stride, padding=1)
    verify(problem, target, integers=True, lockstep=True)


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize("layout, c, size", [("NHWC", 3, 16), ("NHWC", 8, 17), ("NCHW", 3, 16), ("GNHWC", 8, 16)])
def test_the_data_gradient_of_patches(layout, c, size, target):
    sizes = dict(groups=2, batch=3, k=24, c=c, filter=(2, 8), input=(6, size), stride=(2, 8), padding=0)
    verify(conv_problem(direction="bwd_data", layout=layout, dtype="f16", activation="relu", beta=2, **sizes), target)
