"""One kernel at several sizes: convolutions and reductions with None in their shapes, on every schedule."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import ckiree as ck
from ckiree import tuning
from ckiree.ops.reduce.problem import EXTREMES, OPS
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs, sample_out
from ckiree.tools.problems import conv_problem
from tests.lowering import reducing
from tests.lowering.drawing import DIRECTIONS, convs, one_of, seeded
from tests.lowering.running import CUDA, NVIDIA, blank, build, everywhere, forcing, run, schedule_names
from tests.lowering.test_infinities import check_with_specials

HALVES = ("f16", "bf16")
WIDE = dict(types=HALVES, channels=(8, 16, 24), layouts=["N*C"], split_k=None)
NARROW = dict(channels=(1, 1, 2), layouts=["N*C"], split_k=None, groups=8)
IMAGES = one_of(DIRECTIONS[:2])
randoms = st.randoms(use_true_random=False)


def resized(problem, batch, sides):
    return replace(problem.resized(batch, tuple(sides)))


def other_sizes(problem, random):
    """Sides from the least that the filter fits in to several tiles."""
    least = [max(1, loss + step) for loss, step in zip(problem.losses, problem.stride)]
    for most in ((90, 20, 6)[problem.rank - 1], 2):
        yield resized(problem, random.randint(1, 3), [size + random.randint(0, most) for size in least])


def verify_at(kernel, problem):
    inputs, old = sample_inputs(problem), sample_out(problem)
    check(problem, run(tuning.bound(kernel, problem), problem, inputs, old), *inputs, out=old)


def any_size(problem):
    scalars = {name: None for name, neutral in (("alpha", 1), ("beta", 0)) if getattr(problem, name) != neutral}
    return replace(problem.resized(None, (None,) * problem.rank), **scalars)


SCHEDULES = [
    ("HaloResident", IMAGES, WIDE, ["sm_90a"]),
    ("HaloStreamed", IMAGES, WIDE, ["sm_90a"]),
    ("HaloWeights", st.just("bwd_weight"), WIDE, ["sm_90a"]),
    ("HopperGemm", one_of(DIRECTIONS), WIDE, ["sm_90a"]),
    ("Direct", IMAGES, NARROW, ["sm_90a", "gfx942"]),
    ("Direct", st.just("bwd_weight"), NARROW, ["sm_90a"]),
    ("TiledGemm", one_of(DIRECTIONS), {}, ["gfx942"]),
    ("Copy", one_of(DIRECTIONS), dict(types=HALVES, layouts=["NC*"]), ["sm_90a"]),
    ("CpuConv", one_of(DIRECTIONS), dict(split_k=None), ["cpu"]),
    ("CpuConv", IMAGES, NARROW | dict(channels=[1], groups=24, types=["f32"]), ["cpu"]),
    ("CpuGemm", one_of(DIRECTIONS), {}, ["cpu"]),
    ("HopperGemm", one_of(DIRECTIONS), WIDE | dict(channels=[64]), ["sm_90a"]),
    ("HopperGemm", one_of(DIRECTIONS), WIDE | dict(channels=[32], types=["f32"], compute_dtype="tf32"), ["sm_90a"]),
]


@pytest.mark.sampled(3)
@pytest.mark.forced
@pytest.mark.parametrize(
    "schedule, directions, options, target",
    [
        pytest.param(*row, target, id=f"{row[0]}-{number}-{target}", marks=NVIDIA.marks if target == "cuda" else ())
        for number, (*row, targets) in enumerate(SCHEDULES)
        for target in targets + ["cuda"] * (targets != ["cpu"])
    ],
)
@seeded(2)
@given(data=st.data(), random=randoms)
def test_a_schedule_takes_any_size(schedule, directions, options, target, data, random):
    problem = data.draw(convs(direction=data.draw(directions), **options))
    kernel = build(any_size(problem), target, plan_for=forcing(schedule, random), lockstep=target == "sm_90a")
    if schedule not in schedule_names(kernel):
        reject()
    for each in other_sizes(problem, random):
        verify_at(kernel, each)


@pytest.mark.parametrize("target", ["cpu", "sm_90a", CUDA])
@seeded(2)
@given(problem=convs(), random=randoms)
def test_a_class_takes_all_its_sizes(target, problem, random):
    standing = tuning.representative(problem)
    kernel = build(standing, target)
    for each in (problem, *other_sizes(problem, random)):
        if tuning.representative(each) == standing:
            verify_at(kernel, each)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("target", ["sm_90a", CUDA])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_tiles_that_a_side_cuts_and_those_that_it_does_not(direction, target):
    problem = conv_problem(direction=direction, groups=8, batch=1, k=1, c=1, filter=(5, 5), input=(9, 9), padding=2)
    kernel = build(any_size(problem), target, plan_for=forcing("Direct"), lockstep=True)
    tile = max(kernel.manifest.schedules[0]["tile"])
    assert tile > 1
    for side in (2 * tile, 2 * tile + 1):
        verify_at(kernel, resized(problem, 1, (side, side)))


@pytest.mark.parametrize("direction, stride", [("fwd", 1), ("bwd_data", 2)])
def test_a_row_may_end_anywhere_in_a_register_tile(direction, stride, monkeypatch):
    monkeypatch.setattr("ckiree.lowering.schedules.cpu.conv_images.LEAST_HALVED", 2)
    sizes = dict(groups=1, batch=1, k=16, c=16, filter=(3, 3), input=(5, 9), padding=1, stride=stride)
    problem = conv_problem(direction=direction, **sizes)
    kernel = build(any_size(problem), "cpu")
    length = kernel.manifest.schedules[0]["pixels"][-1]
    assert length > 1
    for side in range(length * stride, 2 * length * stride):
        verify_at(kernel, resized(problem, 1, (5, side)))


@pytest.mark.parametrize("target", ["cpu", "sm_90a", CUDA])
def test_an_infinity_beside_padding_and_an_empty_batch(target):
    sizes = dict(groups=2, batch=2, k=8, c=8, filter=(3, 3), input=(5, 7), padding=1, out_dtype="f32")
    problem = conv_problem(direction="bwd_weight", **sizes)
    kernel = build(any_size(problem), target, lockstep=target == "sm_90a")
    check_with_specials(kernel, problem, [[], [3]])
    verify_at(kernel, resized(problem, 0, (5, 7)))


def test_a_patch_embedding_stays_a_plain_gemm():
    sizes = dict(groups=1, batch=4, k=64, c=3, filter=(16, 16), input=(64, 96), stride=16)
    problem = conv_problem(direction="bwd_data", **sizes)
    kernel = build(tuning.representative(problem), "sm_90a", lockstep=True)
    assert schedule_names(kernel) == ["HopperGemm"]
    verify_at(kernel, resized(problem, 1, (32, 48)))


@st.composite
def reductions(draw):
    rank, op = draw(one_of([2, 3, 1, 4])), draw(one_of(OPS))
    axis = draw(st.lists(st.integers(0, rank - 1), min_size=1, unique=True))
    options = dict(dtype=draw(one_of(["f16", "f32", "int8"])), keepdims=draw(st.booleans()))
    options["return_indices"] = op in EXTREMES and draw(st.booleans())
    return ck.Reduce(x=[None] * rank, axis=axis, op=op, **options)


def reduce_at(kernel, problem, shape):
    problem = replace(problem, x=replace(problem.x, shape=tuple(shape)), size_class=None)
    (x,) = sample_inputs(problem)
    check(problem, reducing.run(kernel, problem, x), x)


@everywhere
@seeded(3)
@given(problem=reductions(), random=randoms)
def test_a_reduction_takes_any_size(target, problem, random):
    kernel, rank = reducing.build(problem, target, lockstep=True), len(problem.x.shape)
    for most in ((3000, 90, 20, 9)[rank - 1], 2):
        reduce_at(kernel, problem, [random.randint(1, most) for _ in range(rank)])


@pytest.mark.parametrize("target", ["sm_90a", CUDA])
@pytest.mark.parametrize(
    "shapes, options",
    [
        ([(2, 9001), (2, 5003)], dict(axis=1, op="max", return_indices=True)),
        ([(3, 41, 37, 3), (2, 53, 45, 3)], dict(axis=(0, 1, 2), op="mean")),
    ],
    ids=["long rows", "pixels"],
)
def test_a_class_of_reductions(shapes, options, target):
    (standing,) = {tuning.representative(ck.Reduce(x=shape, **options)) for shape in shapes}
    kernel = reducing.build(standing, target, lockstep=True)
    for shape in shapes:
        reduce_at(kernel, standing, shape)


@everywhere
def test_empty_axes_of_a_sum(target):
    problem = ck.Reduce(x=(None, None), axis=1, dtype="f32")
    kernel = reducing.build(problem, target)
    for shape in ((0, 5), (0, 0), (3, 0)):
        out = blank(ck.ArrayType(shape[:1], "float32", (0,)))
        assert kernel(np.ones(shape, np.float32), out=out).tolist() == [0] * shape[0]
