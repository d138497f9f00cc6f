"""The CPU's GEMM and convolution, planned for this host and for others. LLVM compiles any of them for this one."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import ckiree as ck
from ckiree.dialects.dtypes import F32
from ckiree.lowering.planning import alternatives, choice
from ckiree.lowering.schedules.cpu.fetching import Runs
from ckiree.lowering.schedules.cpu.row_ends import shortened, spared
from ckiree.lowering.schedules.cpu.tasks import BLOCKS_PER_CLAIM
from ckiree.lowering.spec.expressions import Load
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import cpu_with, find_target
from ckiree.ops.reference import reference
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem, function_call, gemm_problem
from tests.lowering.drawing import DIRECTIONS
from tests.lowering.running import blank, build, run, schedule_names, spec_of, verify

HOSTS = {
    "here": find_target("cpu"),
    # A small cache makes small problems take several blocks of every kind.
    "avx2": cpu_with(["AVX2"], cores=2, cache_bytes=24 << 10),
    "neon": cpu_with(["ASIMD"], cores=64, cache_bytes=32 << 10),
}
SQUARE = dict(groups=1, batch=2, filter=(3, 3), input=(9, 11), padding=1)
CONVS = {
    "deep": SQUARE | dict(k=70, c=101, dtype="f32", bias=True, activation="relu"),
    "deep channels first": SQUARE | dict(k=37, c=75, batch=3, dtype="bf16", layout="NCHW", beta=1),
    "narrow groups": SQUARE | dict(groups=7, k=4, c=2, stride=2, dtype="bf16"),
    "depthwise": SQUARE | dict(groups=21, k=1, c=1, filter=(3, 5), input=(6, 33), stride=(1, 2), dtype="bf16"),
    "depthwise channels first": SQUARE | dict(groups=19, k=2, c=1, dilation=2, layout="NCHW", dtype="f32"),
    "long filter": dict(groups=18, batch=1, k=1, c=1, filter=(31,), input=(50,), padding=15, dtype="bf16"),
    "few outputs": SQUARE | dict(k=1, c=64, stride=3, dtype="bf16"),
    "few inputs": SQUARE | dict(k=32, c=1, filter=(5, 4), stride=2, dtype="f16"),
    "stem": SQUARE | dict(k=20, c=3, input=(41, 67), stride=2, dtype="bf16"),
    "pointwise": dict(
        groups=2,
        batch=1,
        k=20,
        c=9,
        filter=(1, 1, 1),
        input=(3, 4, 7),
        stride=(2, 1, 1),
        padding=(1, 0, 0),
        dtype="f64",
    ),
}
ROWS = dict(form="ragged_m", groups=3)
GEMMS = {
    "in place": (ROWS | dict(mnk=[(200, 150, 300)], tokens=50, dtype="bf16", activation="swiglu"), "CpuGemm"),
    "packed": (dict(mnk=[(130, 70, 301), (3, 200, 17)], dtype="bf16", b_layout="row", beta=1), "CpuGemm"),
    "long sums": (dict(form="ragged_k", groups=2, mnk=[(20, 9, 6000)], dtype="f32"), "CpuGemm"),
    "few rows": (ROWS | dict(mnk=[(14, 70, 301)], tokens=9, dtype="bf16", activation="swiglu"), "CpuThinGemm"),
    "few columns": (ROWS | dict(mnk=[(200, 3, 130)], dtype="fp8", scales="row"), "CpuThinGemm"),
}


def planned_for(host):
    return lambda spec, _: choice.plan_for(spec, HOSTS[host])


def two_hosts_each(cases):
    """This host, and the others in turn."""
    others = itertools.cycle(list(HOSTS)[1:])
    return [(*case, host) for case in cases for host in ("here", next(others))]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name, direction, host", two_hosts_each(itertools.product(CONVS, DIRECTIONS)))
def test_convolution(name, direction, host):
    kernel = verify(conv_problem(direction=direction, **CONVS[name]), "cpu", plan_for=planned_for(host))
    assert "CpuConv" in schedule_names(kernel)


@pytest.mark.parametrize(
    "direction, c, dtype, host",
    [("fwd", 3, "bf16", "here"), ("fwd", 1, "f32", "avx2"), ("bwd_weight", 3, "bf16", "here")],
)
def test_narrow_pixels_are_copied_several_at_once_up_to_the_padding(direction, c, dtype, host):
    problem = conv_problem(direction=direction, **SQUARE | dict(batch=3, k=16, c=c, input=(5, 301), dtype=dtype))
    verify(problem, "cpu", plan_for=planned_for(host))


@pytest.mark.parametrize("length", [6, 7, 11, 14])
def test_shortened_tiles_cover_a_row_once(length):
    for row in range(1, 100):
        end = 0
        for start in range(0, row, length):
            earlier, is_shortened = shortened(row, length, start)
            assert start - earlier == end < row
            end += length - spared(length) * is_shortened
        assert end >= row


@pytest.mark.parametrize(
    "direction, layer",
    [
        ("fwd", dict(groups=1, k=32, c=66, dtype="bf16")),
        ("bwd_data", dict(groups=1, k=40, c=16, stride=2, dtype="f32")),
        ("fwd", dict(groups=8, k=4, c=4, stride=2, dtype="f32")),
        ("bwd_weight", dict(groups=4, k=8, c=8, stride=2, dtype="f32")),
        ("bwd_data", dict(groups=32, k=1, c=1, stride=2, dtype="f32")),
    ],
)
def test_an_image_is_read_in_place_at_any_width(direction, layer):
    for width in (1, 5, 17, 22, 29, 33, 47, 64):
        problem = conv_problem(direction=direction, **SQUARE | layer | dict(input=(3, width), out_dtype="f32"))
        inputs = sample_inputs(problem, integers=True)
        result = function_call(problem, inputs, out=blank(problem.outputs()[0]))()
        np.testing.assert_array_equal(result, reference(problem, *inputs))


@pytest.mark.parametrize("channels, outer, lines", [(64, ("row",), 3 * 40), (16, ("row", "pixel"), 3 * 10)])
def test_a_block_is_fetched_in_its_longest_runs(channels, outer, lines):
    image = Load("x", F32, row_major({"row": 50, "pixel": 50, "c": 64}))
    runs = Runs.of(image, {"c": channels, "row": 3, "pixel": 10}, steps=100)
    assert (runs.outer, runs.lines) == (outer, lines)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name, host", two_hosts_each(zip(GEMMS)))
def test_gemm(name, host):
    case, schedule = GEMMS[name]
    assert schedule in schedule_names(verify(gemm_problem(**case), "cpu", plan_for=planned_for(host)))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_nan_stays_in_its_group_when_groups_share_a_vector(direction):
    problem = conv_problem(direction=direction, **SQUARE | dict(groups=5, k=2, c=2, dtype="bf16", out_dtype="f32"))
    inputs = sample_inputs(problem, integers=True)
    inputs[0][1, 4, 5, 2:4] = np.nan
    expected = reference(problem, *inputs)
    assert 0 < np.isnan(expected).mean() <= 1 / 5
    np.testing.assert_array_equal(run(build(problem, "cpu"), problem, inputs), expected)


def test_an_infinite_input_reaches_only_its_own_taps_when_one_image_is_paired_with_itself():
    sizes = dict(groups=1, batch=1, k=16, c=8, filter=(3, 3), input=(9, 7), dtype="bf16", out_dtype="f32")
    problem = conv_problem(direction="bwd_weight", **sizes)
    x, dy = sample_inputs(problem, integers=True)
    x[0, -1, -1], dy[0, -1, -1] = np.inf, 1
    result = run(build(problem, "cpu"), problem, [x, dy])
    assert np.isfinite(result).sum() == 16 * 8 * 8
    np.testing.assert_array_equal(result, reference(problem, x, dy))


@pytest.mark.parametrize("batch, height", [(1, 17), (1, 18), (3, 19)])
def test_an_image_of_any_size_is_paired_with_itself(batch, height):
    sizes = dict(groups=1, batch=batch, k=16, c=32, filter=(3, 3), input=(height, 23), dtype="bf16", out_dtype="f32")
    x, dy = sample_inputs(problem := conv_problem(direction="bwd_weight", **sizes), integers=True)
    x[0, -1, -1], dy[0, -1, -1] = np.inf, 1
    result = np.full(problem.outputs()[0].shape, np.nan, np.float32)
    ck.conv_bwd_weight(x, dy, filter_size=3, out=result)
    np.testing.assert_array_equal(result, reference(problem, x, dy))


@pytest.mark.parametrize("cores", [2, 16, 64])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_core_gets_work_that_fits_its_cache(direction, cores):
    problem = conv_problem(direction=direction, **SQUARE | dict(batch=16, k=64, c=64, input=(56, 56)))
    first = choice.plan_for(spec_of(problem), cpu_with(["AVX2"], cores, 256 << 10)).dispatches[0]
    assert first.blocks >= cores * BLOCKS_PER_CLAIM and first.shared_bytes < 256 << 10


def test_a_window_too_large_for_scratch_becomes_a_gemm():
    problem = conv_problem(direction="fwd", groups=1, batch=1, k=5, c=9, filter=(2,), input=(3000,), dilation=2990)
    assert "CpuGemm" in schedule_names(verify(problem, "cpu", plan_for=planned_for("avx2")))


def test_the_tuner_is_offered_other_register_tiles():
    def fifth(spec, target):
        plans = itertools.islice(alternatives.alternatives(spec, target), 12)
        return [plan for plan in plans if plan.records[0]["schedule"] == "CpuConv"][4]

    verify(conv_problem(direction="fwd", **CONVS["deep"]), "cpu", plan_for=fifth)


def test_a_kernel_may_take_more_scratch_than_this_cache_holds():
    def plan_for(spec, target):
        plan = choice.plan_for(spec, target)
        return replace(plan, dispatches=tuple(replace(each, shared_bytes=3 << 19) for each in plan.dispatches))

    verify(ck.Reduce(x=(1000, 1000), axis=1, dtype="f32"), "cpu", plan_for=plan_for)


@pytest.mark.parametrize("host, columns", [("avx2", 72), ("neon", 44)])
def test_a_last_register_tile_writes_only_the_vectors_that_exist(host, columns):
    problem = ck.Conv(direction="fwd", x=(1, 7, 12), w=(columns, 1, 12), dtype="float32")
    tile = ck.Tile(m_per_block=48, n_per_block=128)
    kernel = build(problem, "cpu", tile, plan_for=lambda spec, _: choice.plan_for(spec, HOSTS[host]))
    memory = np.full(8 * columns + 16, np.nan, np.float32)
    out = memory[-memory.ctypes.data % 64 // 4 :][: 7 * columns].reshape(1, 7, columns)
    kernel(np.ones((1, 7, 12), np.float32), np.ones((columns, 1, 12), np.float32), out=out)
    assert (out == 12).all() and np.count_nonzero(~np.isnan(memory)) == out.size
