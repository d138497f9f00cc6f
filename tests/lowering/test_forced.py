"""Each GEMM and convolution schedule in random legal shapes, which the cost model might never pick."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

import ckiree as ck
from ckiree import tuning
from ckiree.lowering.planning import choice
from ckiree.lowering.planning.families import copies_of, families_of
from ckiree.lowering.rewrites import repack
from ckiree.lowering.rewrites.implicit import image_by_image, implicit_gemm
from ckiree.lowering.schedules.halo import resident_plans, streamed_plans, weights_plans
from ckiree.lowering.schedules.hopper_gemm import plans as hopper_plans
from ckiree.lowering.schedules.hopper_gemm.boxes import WindowBoxes
from ckiree.lowering.schedules.plan import NOTHING
from ckiree.lowering.schedules.tiled import plans as tiled_plans
from ckiree.lowering.spec.specs import Convolution
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import DIRECTIONS, TYPES, convs, gemms, seeded, tiles
from tests.lowering.running import (
    HOPPER,
    NVIDIA,
    assert_no_conflicts,
    build,
    filled,
    forcing,
    run,
    schedule_names,
    verify,
)
from tests.lowering.test_run_time_sizes import verify_at

pytestmark = pytest.mark.forced
on_hopper = pytest.mark.parametrize("target", HOPPER)
with_each_engine = pytest.mark.parametrize("target", [*HOPPER, "sm_80", "gfx942", "gfx950", "gfx1100", "gfx1201"])
HALVES = ("f16", "bf16")
WHOLE_VECTORS = dict(types=HALVES, channels=(8, 16, 24, 72), layouts=("N*C", "GN*C"))
WHOLE_LINES = dict(types=HALVES, channels=(64, 96, 48, 128), layouts=("N*C", "GN*C"))
TF32_LINES = dict(types=["f32"], channels=(32, 24, 96), layouts=["N*C"], compute_dtype="tf32_rounded")
_MOST_EMULATED_BLOCKS = 300


def pick(random, choices):
    return random.choice(list(choices) or reject())


def any_gemm_plan(module, random, wanted):
    """A `plan_for` that takes any of a module's candidates whose schedule is `wanted`."""

    def plan_for(spec, target):
        plans = module.candidates(implicit_gemm(spec) if isinstance(spec, Convolution) else spec, target, 10**6)
        return pick(random, (plan for plan in plans if wanted(plan.schedules[0])))

    return plan_for


ENGINES = [
    *((engine, types, target) for target in ("sm_90a", "cuda") for engine, types in [
        ("wgmma", (*HALVES, "int8", "fp8")), ("mma.sync", (*HALVES, "int8")), ("fma", ("f64", "f32")),
    ]),
    *(("mma.sync", (*HALVES, "int8", "f32"), target) for target in ("sm_80", "sm_120")),
    *(("mfma", (*TYPES[2:], "float8_e4m3fnuz"), target) for target in ("gfx90a", "gfx942", "gfx950")),
    *(("wmma", (*HALVES, "int8", "fp8"), target) for target in ("gfx1100", "gfx1201")),
    ("fma", ("f32", "f64"), "gfx1100"),
]  # fmt: skip


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    "engine, types, target",
    [pytest.param(*row, id=f"{row[0]}-{row[2]}", marks=NVIDIA.marks if row[2] == "cuda" else ()) for row in ENGINES],
)
@seeded(4)
@given(data=st.data(), random=st.randoms(use_true_random=False))
def test_tiled_gemm(engine, types, target, data, random):
    plan_for = any_gemm_plan(tiled_plans, random, lambda schedule: schedule.instruction.startswith(engine))
    verify(data.draw(gemms(types) | convs(types)), target, plan_for=plan_for)


WIDE = {
    "ragged k": gemm_problem(form="ragged_k", mnk=[(136, 264, 200)], groups=3),
    "gated": gemm_problem(form="ragged_m", mnk=[(300, 272, 72)], groups=2, tokens=40, activation="swiglu"),
    "windows": conv_problem(direction="fwd", groups=1, batch=2, k=136, c=16, filter=(3, 3), input=(9, 9), padding=1),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("target", ["sm_80", NVIDIA])
@pytest.mark.parametrize("name", WIDE)
@seeded(2)
@given(random=st.randoms(use_true_random=False))
def test_warps_of_64_by_64(name, target, random):
    def is_wide(schedule):
        return schedule.rows // schedule.teams_m == schedule.columns // schedule.teams_n == 64

    def plan_for(spec, found):
        return any_gemm_plan(tiled_plans, random, is_wide)(spec, replace(found, matrix_unit="mma.sync"))

    verify(WIDE[name], target, plan_for=plan_for)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "compute_dtype, target",
    [(None, "sm_90a"), *(("bf16x3", each) for each in ("sm_90a", "sm_80", "gfx942", "gfx1100"))]
    + [pytest.param(each, "cuda", marks=NVIDIA.marks) for each in (None, "bf16x3")],
)
@seeded(3)
@given(data=st.data(), random=st.randoms(use_true_random=False))
def test_f32_in_pieces(compute_dtype, target, data, random):
    plan_for = any_gemm_plan(tiled_plans, random, lambda schedule: "products" in schedule.instruction)
    problem = replace(data.draw(gemms(["f32"]) | convs(["f32"])), compute_dtype=compute_dtype)
    verify(problem, target, plan_for=plan_for)


FEATURES = {
    "tma": (gemms(HALVES, [8]), lambda schedule: "threads" not in schedule.loads),
    "cluster": (gemms(HALVES, [8]), lambda schedule: schedule.cluster == 2),
    "gather": (gemms(HALVES, [8], form="ragged_m", tokens=40, a_layout="row"), lambda each: "threads" in each.loads),
    "8 bits": (gemms(("fp8", "bf8", "int8"), [16], a_layout="row", b_layout="column"), lambda schedule: True),
    "tf32": (gemms(["f32"], [4], a_layout="row", b_layout="column", compute_dtype="tf32"), lambda schedule: True),
    "split": (gemms(HALVES, [8], split_k=3), lambda schedule: schedule.splits == 3),
    "convolution": (convs(**WHOLE_VECTORS), lambda schedule: True),
    "transposed": (gemms(["f32"], [4], compute_dtype="tf32_rounded"), lambda each: "transposed" in each.loads),
    **{
        f"{name} windows, {direction}": (
            convs(**options, direction=direction),
            lambda each: "threads" not in each.loads,
        )
        for name, options in (("half", WHOLE_LINES), ("tf32", TF32_LINES))
        for direction in DIRECTIONS
    },
}


@pytest.mark.sampled(4)
@on_hopper
@pytest.mark.parametrize("feature", FEATURES)
@seeded(4)
@given(data=st.data(), random=st.randoms(use_true_random=False))
def test_hopper_gemm(feature, target, data, random):
    problems, wanted = FEATURES[feature]
    verify(data.draw(problems), target, plan_for=any_gemm_plan(hopper_plans, random, wanted))


@on_hopper
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("dilation, after, walks", [(2, 6, True), (5, 19, False)])
def test_windows_are_walked_only_as_far_as_a_descriptor_can_say(dilation, after, walks, direction, target):
    def plan_for(conv, found):
        kernel = max(hopper_plans.kernels(implicit_gemm(conv), found), key=lambda each: len(each.boxes))
        assert any(isinstance(each, WindowBoxes) for each in kernel.boxes.values()) == walks
        return hopper_plans.plan_of(kernel, found)

    window = dict(filter=(1, 1, 3), dilation=(1, 1, dilation), padding=((0, 0), (0, 0), (0, after)))
    problem = conv_problem(direction=direction, groups=1, batch=1, k=16, c=16, input=(2, 2, 5), **window)
    verify(problem, target, plan_for=plan_for)


@on_hopper
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 1, 2, 0)])
def test_a_strided_gradients_phases_are_loaded_by_tma(order, target):
    def plan_for(conv, found):
        return next(
            each
            for each in hopper_plans.candidates(implicit_gemm(conv), found, 99)
            if "threads" not in each.schedules[0].loads
        )

    weights = ck.ArrayType((64, 3, 4, 72), "float16", order)
    problem = ck.Conv(
        direction="bwd_data", dy=(2, 5, 3, 64), w=weights, input_size=(9, 8), stride=(2, 3), padding=(1, 2)
    )
    verify(problem, target, plan_for=plan_for)


@on_hopper
@pytest.mark.parametrize("dtype, compute_dtype", [("f16", None), ("f32", "tf32_rounded")])
@pytest.mark.parametrize("direction", DIRECTIONS)
@seeded(1)
@given(random=st.randoms(use_true_random=False))
def test_pointwise_layers_image_by_image(direction, dtype, compute_dtype, target, random):
    def plan_for(conv, found):
        kernels = hopper_plans.kernels(image_by_image(conv), found)
        return hopper_plans.plan_of(pick(random, (each for each in kernels if len(each.boxes) == 2)), found)

    sizes = dict(groups=1, batch=3, k=72, c=136, filter=(1, 1), input=(12, 12), layout="NCHW", bias=True)
    problem = conv_problem(direction=direction, dtype=dtype, compute_dtype=compute_dtype, **sizes)
    kernel = build(tuning.representative(problem.resized(3, (20, 12))), target, plan_for=plan_for)
    verify_at(kernel, problem)


@on_hopper
@pytest.mark.parametrize("channels, processors", [(24, 5), (40, 8)])
def test_idle_processors_take_a_short_last_split(channels, processors, target):
    def plan_for(conv, found):
        found = replace(found, processors=processors)
        kernels = hopper_plans.kernels(implicit_gemm(conv), found)
        return hopper_plans.plan_of(next(each for each in kernels if each.schedule.tail), found)

    verify(ck.Conv(x=(3, 1001, channels), dy=(3, 999, 40), filter_size=3), target, plan_for=plan_for)


@pytest.mark.sampled(6)
@with_each_engine
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "shape", [WHOLE_VECTORS, dict(types=HALVES, channels=(4, 2, 1), layouts=["N*C"], groups=16)], ids=["wide", "merged"]
)
@seeded(3)
@given(data=st.data(), random=st.randoms(use_true_random=False))
def test_halo_tiles(shape, direction, target, data, random):
    module = weights_plans if direction == "bwd_weight" else resident_plans

    def plan_for(conv, found):
        small = (kernel for kernel in module.kernels(conv, found) if kernel.blocks < _MOST_EMULATED_BLOCKS)
        return module.plan_of(pick(random, small), found)

    assert_no_conflicts(verify(data.draw(convs(**shape, direction=direction)), target, plan_for=plan_for))


@pytest.mark.sampled(4)
@on_hopper
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("k, c, stride", [(4, 4, 1), (8, 4, 2), (2, 16, 1)])
@seeded(2)
@given(random=st.randoms(use_true_random=False))
def test_infinity_stays_in_its_group(k, c, stride, direction, target, random):
    module = weights_plans if direction == "bwd_weight" else resident_plans

    def plan_for(conv, found):
        merged = (kernel for kernel in module.kernels(conv, found) if kernel.schedule.merged > 1)
        return module.plan_of(pick(random, merged), found)

    sizes = dict(groups=12, batch=1, k=k, c=c, filter=(3, 2), input=(7, 6), stride=stride, padding=1)
    problem = conv_problem(direction=direction, layout="NHWGC", dtype="f16", **sizes)
    kernel, inputs = build(problem, target, plan_for=plan_for), sample_inputs(problem, integers=True)
    check(problem, clean := run(kernel, problem, inputs), *inputs)
    inputs[0][0, 2, 2, 5, 1], inputs[0][0, 1, 3, 10, 0] = np.inf, np.nan
    by_group = [
        np.moveaxis(each, 0 if direction == "bwd_weight" else 3, 0) for each in (run(kernel, problem, inputs), clean)
    ]
    assert [g for g, (got, want) in enumerate(zip(*by_group)) if not np.array_equal(got, want)] == [5, 10]


@pytest.mark.sampled(4)
@with_each_engine
@pytest.mark.parametrize("direction", ["fwd", "bwd_data"])
@seeded(3)
@given(data=st.data(), random=st.randoms(use_true_random=False))
def test_streamed_weights(direction, target, data, random):
    def plan_for(conv, found):
        return streamed_plans.plan_of(pick(random, streamed_plans.kernels(conv, found)), found)

    problems = convs(types=HALVES, channels=(72, 8, 136), layouts=["N*C", "GN*C"], direction=direction)
    assert_no_conflicts(verify(data.draw(problems), target, plan_for=plan_for))


STEM = dict(filter=(7, 5), input=(13, 10), padding=[(3, 1), (0, 2)], layout="NHWC")
REPACKINGS = {
    "layout": (convs(channels=(16, 32), layouts=("NC*", "NGC*")), 0),
    "padded channels": (convs(channels=(3, 5, 9)), -1),
    "folded strides": (convs(HALVES, (3, 1, 4), groups=1, stride=2, dilation=1), 0),
    "folded gradient": (convs(HALVES, (3, 1, 4), groups=1, stride=2, dilation=1, direction="bwd_data", **STEM), 0),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("target", ["gfx942", *HOPPER])
@pytest.mark.parametrize("kind", REPACKINGS)
@seeded(4)
@given(data=st.data())
def test_repacking(kind, target, data):
    problems, position = REPACKINGS[kind]

    def plan_for(conv, found):
        chosen = (list(repack.repackings(conv)) or reject())[position]
        # The inner plan must not repack again, into the same scratch.
        with mock.patch.object(repack, "repackings", lambda *_: []):
            before, after = copies_of(chosen, found)
            return before.then(choice.plan_for(chosen.main, found)).then(after)

    verify(data.draw(problems), target, plan_for=plan_for)


@pytest.mark.sampled(4)
@on_hopper
@pytest.mark.parametrize("direction", DIRECTIONS)
@seeded(2)
@given(data=st.data())
def test_a_batch_in_halves(direction, target, data):
    def plan_for(conv, found):
        if conv.batch <= 2:
            return choice.plan_for(conv, found)
        first, second, carry = repack.halves(conv)
        return replace(NOTHING, scratch=carry).then(plan_for(first, found)).then(plan_for(second, found))

    verify(data.draw(convs(direction=direction, batch=5)), target, plan_for=plan_for)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("target", ["cpu", "sm_80", "gfx942", *HOPPER])
@seeded(6)
@given(problem=gemms() | convs(), tile=tiles())
def test_any_tile(target, problem, tile):
    try:
        kernel = verify(problem, target, tile)
    except ck.TileError:
        reject()
    assert kernel.manifest.tile_notes.keys() == tile.given().keys()


@seeded(6)
@given(problem=gemms() | convs(), sides=st.tuples(*[st.integers(1, 40)] * 3))
def test_cpu_gemm_with_any_sides(problem, sides):
    verify(problem, "cpu", ck.Tile(m_per_block=sides[0], n_per_block=2 * sides[1], k_per_block=sides[2]))


@on_hopper
@pytest.mark.parametrize("batch", [1, 4])
def test_blocks_share_the_phases_of_the_last_wave(target, batch):
    problem = conv_problem(
        direction="bwd_data", groups=1, batch=batch, k=64, c=16, filter=(3, 3), input=(23, 22), stride=2, padding=1
    )
    assert schedule_names(verify(problem, target, plan_for=forcing("HaloStreamed"))) == ["HaloStreamed"]


@on_hopper
@pytest.mark.parametrize(
    "schedule, direction, layout, taps",
    [
        ("HopperGemm", "fwd", "NHWC", 1),
        ("HopperGemm", "bwd_data", "NHWC", 3),
        ("HopperGemm", "fwd", "NCHW", 3),
        ("HopperGemm", "bwd_data", "NCHW", 1),
        ("HaloStreamed", "fwd", "NHWC", 3),
        ("HaloResident", "bwd_data", "NHWC", 3),
    ],
)
def test_rounded_tf32_has_no_bias(target, schedule, direction, layout, taps):
    sizes = dict(groups=1, batch=2, k=32, c=32, filter=(taps, taps), input=(4, 4), padding=taps // 2)
    problem = conv_problem(direction=direction, layout=layout, dtype="f32", compute_dtype="tf32_rounded", **sizes)
    kernel = verify(problem, target, plan_for=forcing(schedule))
    assert schedule in schedule_names(kernel)
    # Cut off, these would be 1.
    almost, whole = (run(kernel, problem, filled(problem, 1 + each * 2.0**-10)) for each in (0.75, 1))
    np.testing.assert_array_equal(almost, whole)


@pytest.mark.sampled(4)
@on_hopper
@pytest.mark.parametrize("direction", ["fwd", "bwd_data"])
@pytest.mark.parametrize("schedule", ["HaloResident", "HaloStreamed"])
@seeded(2)
@given(data=st.data(), random=st.randoms(use_true_random=False), precision=st.sampled_from(["tf32_rounded", "tf32"]))
def test_halo_tiles_of_tf32(schedule, direction, target, data, random, precision):
    def plan_for(conv, found):
        plans = (plan for family in families_of(conv, found, 8) for plan in family.plans)
        return pick(random, (plan for plan in plans if any(each["schedule"] == schedule for each in plan.records)))

    problems = convs(types=["f32"], channels=(36, 4, 12), layouts=["N*C"], direction=direction, compute_dtype=precision)
    verify(data.draw(problems), target, plan_for=plan_for)


@on_hopper
def test_rounding_on_the_way_in_keeps_special_values(target):
    sizes = dict(groups=4, batch=1, k=4, c=4, filter=(3, 3), input=(9, 9), padding=1)
    problem = conv_problem(direction="fwd", layout="NHWGC", dtype="f32", compute_dtype="tf32_rounded", **sizes)
    kernel, (x, w) = build(problem, target, plan_for=forcing("HaloResident")), sample_inputs(problem, integers=True)
    low_nan = np.uint32(0x7F800001).view(np.float32)  # Cut off, it would be an infinity.
    x[0, 1, 1, 0, 0], x[0, 4, 4, 1, 2], x[0, 7, 7, 3, 1] = np.inf, -np.inf, low_nan
    with np.errstate(invalid="ignore"):
        check(problem, run(kernel, problem, [x, w]), x, w)
