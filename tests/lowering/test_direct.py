import math
import shutil
import subprocess
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from ckiree.compilation import lowered
from ckiree.dialects.tile import Tile
from ckiree.lowering.module import backend, driver
from ckiree.lowering.schedules.direct import plans as direct
from ckiree.lowering.schedules.direct.schedule import Direct, Division, axes_of, group_width, images_of
from ckiree.lowering.targets import find_target
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs, sample_out
from ckiree.runtime.kernel import Kernel
from ckiree.tools.emulators.kernels import emulated
from ckiree.tools.problems import conv_problem
from tests.lowering.running import spec_of

DIRECTIONS = ("fwd", "bwd_data", "bwd_weight")
TARGETS = ["sm_90a", "gfx942", pytest.param("cuda", marks=pytest.mark.gpu)]
QUICK = settings(
    max_examples=50, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def cheapest(conv, target):
    return min(direct.candidates(conv, target), key=lambda plan: plan.microseconds)


def build(problem, target, plan_for=cheapest):
    with mock.patch.object(driver, "plan_for", plan_for):
        if target != "cuda":
            return emulated(problem, target=target, lockstep=False)
        found = find_target(target)
        return Kernel.from_bytes(backend.compile_vmfb(lowered(problem, None, found).text, found))


def run(problem, target, plan_for=cheapest):
    inputs, old = sample_inputs(problem, integers=True), sample_out(problem, integers=True)
    (output,) = problem.outputs()
    out = np.full(output.shape, np.nan if output.element.is_float else -99, output.dtype) if old is None else old.copy()
    kernel = build(problem, target, plan_for)
    check(problem, kernel(*inputs, out=out), *inputs, out=old)
    return kernel


def depthwise(direction, filter, input, **options):
    defaults = dict(groups=8, batch=2, k=1, c=1, padding=filter[0] // 2, dtype="bfloat16")
    return conv_problem(direction=direction, filter=filter, input=input, **defaults | options)


def assembly(problem, target):
    with mock.patch.object(driver, "plan_for", cheapest):
        return backend.assembly(lowered(problem, None, find_target(target)).text, find_target(target))


@st.composite
def problems(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(values):
        return [draw(values) for _ in range(rank)]

    taps, dilation = each_axis(st.integers(1, (9, 5, 3)[rank - 1])), each_axis(st.sampled_from([1, 1, 1, 2, 3, 4]))
    padding = each_axis(st.tuples(st.integers(0, 4), st.integers(0, 4)))
    least = [max(1, (size - 1) * gap + 1 - sum(pad)) for size, gap, pad in zip(taps, dilation, padding)]
    dtype = draw(st.sampled_from(["float16", "bfloat16", "float32", "float64", "int8"]))
    spatial = "DHW"[-rank:]
    return conv_problem(
        direction=draw(st.sampled_from(DIRECTIONS)),
        groups=draw(st.sampled_from([1, 2, 3, 4, 6, 8, 12])),
        batch=draw(st.integers(1, 3)),
        k=draw(st.sampled_from([1, 1, 2, 3, 4])),
        c=draw(st.sampled_from([1, 1, 2, 3])),
        filter=taps,
        input=[size + extra for size, extra in zip(least, each_axis(st.integers(0, (24, 9, 4)[rank - 1])))],
        stride=each_axis(st.sampled_from([1, 1, 2, 3, 4])),
        dilation=dilation,
        padding=padding,
        layout=draw(st.sampled_from([f"N{spatial}C", f"N{spatial}C", f"NC{spatial}", f"GN{spatial}C"])),
        dtype=dtype,
        **({} if dtype == "int8" else draw(st.sampled_from([{}, {"alpha": 0.5, "beta": 2}]))),
    )


def draw_schedule(draw, conv):
    """Any schedule that keeps the rules, however slow."""
    axes, width = axes_of(conv), group_width(conv, images_of(conv)[1])
    channels = draw(
        st.sampled_from([n for n in range(1, 9) if width % n == 0 or n % width == 0 == conv.groups * width % n])
    )
    units = [axis.stride // math.gcd(axis.stride, axis.dilation) if conv.direction == "x" else 1 for axis in axes]
    schedule = Direct(
        walk=draw(st.integers(0, len(axes) - 1)),
        tile=tuple(draw(st.integers(1, 3)) for _ in axes),
        taps=tuple(min(axis.filter, unit * draw(st.sampled_from([9, 9, 1, 2]))) for axis, unit in zip(axes, units)),
        channels=channels,
        groups=-(-channels // width) * draw(st.integers(1, 5)),
        partials=draw(st.integers(1, 3)) if conv.direction == "w" else 1,
        read_ahead=draw(st.booleans()),
        prefetch=draw(st.integers(0, 2)),
    )
    work = Division(conv, schedule)
    assume(math.prod(len(each.links) + len(each.owned) for each in work.windows) < 1500)
    assume(work.shared_bytes <= 65536)
    return replace(schedule, segments=work.segments_near(draw(st.integers(1, 4))))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("target", TARGETS)
@QUICK
@given(problem=problems(), data=st.data())
def test_any_schedule(target, problem, data):
    run(problem, target, lambda conv, found: direct.plan(conv, draw_schedule(data.draw, conv), found))


@pytest.mark.parametrize("target", TARGETS)
@settings(QUICK, max_examples=15)
@given(problem=problems())
def test_chosen_schedule(target, problem):
    run(problem, target)


CASES = {
    "7x7 with an epilogue": dict(filter=(7, 7), input=(14, 14), bias=True, activation="silu"),
    "31 taps": dict(filter=(31,), input=(100,), groups=33),
    "a filter in parts": dict(filter=(17, 17), input=(9, 12), stride=2, groups=2),
    "fp8 operands": dict(filter=(3, 3), input=(6, 7), compute_dtype="fp8", out_dtype="float32"),
    "groups of 8": dict(filter=(3, 3), input=(6, 7), groups=3, k=8, c=8, dtype="float32"),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_case(case, direction, target):
    run(depthwise(direction, **CASES[case]), target)


@pytest.mark.parametrize("split_k", [1, 7])
def test_split_k_is_the_number_of_partial_sums(split_k):
    kernel = run(depthwise("bwd_weight", (3, 3), (20, 20), split_k=split_k), "sm_90a")
    assert kernel.manifest.schedules[0]["partials"] == split_k


def test_no_arithmetic_where_no_gradient_arrives():
    problem = depthwise("bwd_data", (1, 1), (6, 6), stride=2, dtype="float32")
    dy, w = (np.full(each.shape, np.inf, np.float32) for each in problem.inputs().values())
    expected = np.zeros((2, 6, 6, 8), np.float32)
    expected[:, ::2, ::2] = np.inf
    np.testing.assert_array_equal(build(problem, "sm_90a")(dy, w), expected)


@pytest.mark.parametrize("options, tile", [({"c": 64}, None), ({"split_k": 2}, None), ({}, Tile(block_size=256))])
def test_leaves_to_other_schedules(options, tile):
    conv = spec_of(depthwise("fwd", (3, 3), (8, 8), **options), tile)
    assert not list(direct.candidates(conv, find_target("h100")))


def test_a_group_with_more_channels_than_a_block_has_threads():
    conv = spec_of(depthwise("fwd", (1, 1), (4, 4), groups=1, c=10, k=240))
    assert list(direct.candidates(conv, find_target("h100")))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_no_spills(direction, tmp_path):
    for ptx in assembly(depthwise(direction, (7, 7), (56, 56), groups=96, batch=64), "sm_90a"):
        (tmp_path / "kernel.ptx").write_text(ptx)
        done = subprocess.run(
            ["ptxas", "-v", "-arch=sm_90a", "kernel.ptx"], cwd=tmp_path, capture_output=True, text=True
        )
        assert " 0 bytes spill stores" in done.stderr


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_compiles_for_rocm(direction):
    for text in assembly(depthwise(direction, (3, 3), (56, 56), groups=144, batch=64, stride=2), "gfx942"):
        assert ".vgpr_spill_count: 0" in text


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_more_than_2_to_the_31_elements(direction, torch):
    problem = depthwise(direction, (1, 1), (512, 512), groups=64, batch=130, dtype="float16")
    numbers = torch.arange(130, device="cuda", dtype=torch.float16)
    image = numbers.view(-1, 1, 1, 1).expand(130, 512, 512, 64).contiguous()
    if direction == "bwd_weight":
        dy = torch.zeros_like(image)
        dy[-1, -1, -1] = 1
        assert (build(problem, "cuda")(image, dy) == 129).all()
    else:
        assert torch.equal(build(problem, "cuda")(image, image.new_ones(64, 1, 1, 1)), image)
