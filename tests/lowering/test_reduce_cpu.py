"""Each way in which the CPU reduces, at each vector width."""

from dataclasses import replace

import numpy as np
import pytest

import ckiree as ck
from ckiree import compilation
from ckiree.lowering.targets import find_target
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.runtime.kernel import Kernel
from tests.lowering.reducing import run

ARGMAX = {"op": "max", "return_indices": True}


def schedules_of(shape, axis):
    target = replace(find_target("cpu"), vector_bytes=64)
    return compilation.lowered(ck.Reduce(x=shape, axis=axis, dtype="f32"), None, target).manifest.schedules


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("shape", "axis", "options", "vector_bytes", "along_kept"),
    [
        pytest.param((37, 7), 1, ARGMAX, 64, [False], id="short rows"),
        pytest.param((21, 3), 1, {"dtype": "bf16", "op": "norm2"}, 16, [False], id="short rows, narrow"),
        pytest.param((19, 85), 1, ARGMAX, 64, [False], id="tiles of rows"),
        pytest.param((70, 333), 1, {"dtype": "int8", "op": "min", "alpha": 3}, 64, [False], id="extremes of bytes"),
        pytest.param((37, 5), 1, {"dtype": "int8"}, 64, [False], id="sums of signed bytes"),
        pytest.param((3, 11, 45), (0, 2), {"op": "mean"}, 32, [False], id="tiles of broken rows"),
        pytest.param((2, 150_001), 1, ARGMAX, 64, [False, True], id="split rows"),
        pytest.param((4_300_001,), 0, {"op": "norm1"}, 64, [False, False], id="uncached row"),
        pytest.param((40, 21, 3, 3), (0, 2, 3), ARGMAX, 64, [True, False], id="small images"),
        pytest.param((101, 99, 3), (0, 1), ARGMAX, 64, [True, True], id="few columns, with rows left over"),
        pytest.param((2101, 133), 0, ARGMAX, 32, [True, True], id="split panels"),
    ],
)
def test_each_kernel(shape, axis, options, vector_bytes, along_kept):
    problem = ck.Reduce(x=shape, axis=axis, **{"dtype": "f32"} | options)
    target = replace(find_target("cpu"), vector_bytes=vector_bytes)
    kernel = Kernel.from_bytes(compilation.build(problem, None, target, None))
    assert [each["along_kept"] for each in kernel.manifest.schedules] == along_kept
    (x,) = sample_inputs(problem, integers=True)
    inputs = [x]
    if problem.return_indices:  # Ties everywhere; an extreme that is last; one anywhere, among NaNs.
        noise = np.random.default_rng(0).random(shape, np.float32)
        inputs += [np.arange(x.size, dtype="f4").reshape(shape), np.where(noise < 0.5 / problem.length, np.nan, noise)]
    for each in inputs:
        check(problem, run(kernel, problem, each), each)


@pytest.mark.parametrize(("shape", "axis"), [((1 << 24,), 0), ((1 << 22, 3), 0), ((4096, 4096), 0), ((1 << 21, 8), 1)])
def test_large_problems_have_work_for_64_cores(shape, axis):
    first = schedules_of(shape, axis)[0]
    assert first["tasks"] * first["splits"] >= 64


def test_a_small_problem_is_one_task():
    assert [(each["tasks"], each["splits"]) for each in schedules_of((512, 512), 0)] == [(1, 1)]


@pytest.mark.parametrize("shape", [(40, 2, 90, 100), (3, 300, 20, 23)])
def test_the_first_of_equal_extremes_wins_among_runs_of_any_length(shape):
    x = np.random.default_rng(0).integers(0, 4000, shape).astype(np.float32)
    _, places = ck.reduce(x, axis=(0, 2, 3), **ARGMAX)
    np.testing.assert_array_equal(places, x.swapaxes(0, 1).reshape(shape[1], -1).argmax(1))
