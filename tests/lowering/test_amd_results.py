"""Every operation, schedule and matrix instruction of the AMD targets, at small sizes that fill no tile."""

import re
from dataclasses import replace

import pytest

import ckiree as ck
from ckiree.lowering.planning import choice
from ckiree.lowering.planning.families import copies_of
from ckiree.lowering.rewrites import repack
from ckiree.lowering.rewrites.implicit import implicit_gemm
from ckiree.lowering.schedules import reductions
from ckiree.lowering.schedules.direct import plans as direct
from ckiree.lowering.schedules.tiled import plans as tiled_plans
from ckiree.lowering.targets import find_target
from ckiree.tools.emulators import cdna
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering import test_rows
from tests.lowering.drawing import DIRECTIONS, EFFORT
from tests.lowering.running import spec_of, verify, verify_assembly
from tests.lowering.test_targets import compiled


def as_gemm(conv, target):
    return next(tiled_plans.candidates(implicit_gemm(conv), target))


def as_direct(conv, target):
    return min(direct.candidates(conv, target), key=lambda plan: plan.schedules[0].tile)  # Quick to compile.


def repacked(conv, target):
    chosen = next(iter(repack.repackings(conv)))
    before, after = copies_of(chosen, target)
    return before.then(as_gemm(chosen.main, target)).then(after)


def in_two_stages(spec, target):
    return next(plan for plan in reductions.candidates(spec, target) if len(plan.dispatches) == 2)


def conv(direction, k, c, **options):
    sizes = dict(groups=3, batch=2, k=k, c=c, filter=(3, 2), input=(7, 5), stride=(2, 1), padding=1)
    return conv_problem(direction=direction, **sizes, **options)


# Each has a problem, a way to plan it, and the schedules that this must give.
CASES = {
    "list": (gemm_problem(mnk=[(37, 18, 45), (0, 3, 3), (5, 33, 0)], split_k=2), None, "TiledGemm"),
    "ragged_m": (
        gemm_problem(form="ragged_m", mnk=[(45, 22, 37)], groups=3, tokens=9, dtype="bf16"),
        None,
        "TiledGemm",
    ),
    "ragged_k": (gemm_problem(form="ragged_k", mnk=[(19, 21, 75)], groups=3, dtype="f32"), None, "TiledGemm"),
    **{f"{way} as a GEMM": (conv(way, 5, 9), as_gemm, "TiledGemm") for way in DIRECTIONS},
    **{f"{way} direct": (conv(way, 2, 1, dtype="bf16"), as_direct, "Direct") for way in DIRECTIONS},
    "repacked": (conv("fwd", 16, 16, layout="NCHW"), repacked, "Copy TiledGemm"),
    "rows": (ck.Reduce(x=(5, 1003), axis=1, op="norm2", dtype="bfloat16"), None, "GpuReduce"),
    "columns": (ck.Reduce(x=(3001, 7), axis=0, op="max", return_indices=True), in_two_stages, "GpuReduce"),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("target", cdna.TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_each_schedule_runs_from_its_assembly(name, target):
    problem, plan_for, schedules = CASES[name]
    manifest, text = verify_assembly(problem, target, plan_for=plan_for)
    assert {each["schedule"] for each in manifest.schedules} >= set(schedules.split())
    assert name != "rows" or "quad_perm" in text and "row_ror" in text


def test_the_kernels_on_rows_run_on_gfx950():
    """Their own tests reach the other two CDNA targets."""
    test_rows.test_gather(test_rows.SIZES["bf16"], "gfx950")
    test_rows.test_sum(test_rows.SIZES["odd"], "gfx950")
    test_rows.test_swiglu("swiglu_gradient", test_rows.SIZES["bf16"], "gfx950")


TYPES = {
    "f16": dict(dtype="f16"),
    "bf16": dict(dtype="bf16"),
    "f32": dict(dtype="f32"),
    "tf32": dict(dtype="f32", compute_dtype="tf32"),
    "f64": dict(dtype="f64"),
    "int8": dict(dtype="int8"),
    "ocp": dict(dtype="fp8", b_dtype="bf8"),
    "fnuz": dict(dtype="float8_e5m2fnuz", b_dtype="float8_e4m3fnuz"),
}
# How the 16 x 16 instruction for each of those types ends. B comes first in it, and "-" is plain arithmetic.
ENDINGS = {
    "gfx908": "16f16 4f32 4f32 4f32 - 16i8 4f32 4f32",
    "gfx90a": "4f32 16bf16_1k 4f32 4f32 4f64 16i8 16bf16_1k 16bf16_1k",
    "gfx942": "16_f16 16_bf16 4_f32 8_xf32 4_f64 32_i8 16_f16 32_fp8_bf8",
    "gfx950": "32_f16 32_bf16 4_f32 4_f32 4_f64 64_i8 32_bf8_fp8 32_f16",
    "gfx1100": "16_f16 16_bf16 - - - 16_iu8 16_f16 16_f16",
    "gfx1201": "16_f16 16_bf16 - - - 16_iu8 16_bf8_fp8 16_f16",
}
INSTRUCTIONS = {(name, target): ending for target, row in ENDINGS.items() for name, ending in zip(TYPES, row.split())}
_RAREST = [("f64", "gfx90a"), ("tf32", "gfx942"), ("fnuz", "gfx942"), ("int8", "gfx950"), ("ocp", "gfx950")]
DEEP = ck.Tile(m_per_block=32, n_per_block=32, k_per_block=64, m_per_xdl=16, n_per_xdl=16)


def typed(name):
    return gemm_problem(form="ragged_m", mnk=[(40, 24, 80)], groups=2, **TYPES[name])


@pytest.mark.parametrize("name", TYPES)
def test_a_matrix_instruction_is_chosen_wherever_there_is_one(name):
    spec = spec_of(typed(name), DEEP)
    for target in ENDINGS:
        found, ending = find_target(target), INSTRUCTIONS[name, target]
        if ending == "4f32" and "32" not in name:
            ending = "16"  # Four f32 instructions stand for one.
        wanted = "fma" if ending == "-" else f"{found.matrix_unit} 16x16x{re.match('[0-9]+', ending)[0]} "
        assert choice.plan_for(spec, found).schedules[0].instruction.startswith(wanted), target


@pytest.mark.parametrize("name, target", INSTRUCTIONS if EFFORT else [*_RAREST, ("ocp", "gfx1201")])
def test_each_matrix_instruction_reaches_the_isa_and_runs(name, target):
    if target in cdna.TARGETS:
        text = verify_assembly(typed(name), target, DEEP)[1]
    else:
        verify(typed(name), target, DEEP)
        text = "".join(compiled(typed(name), target, DEEP)[1])
    assert set(re.findall(r"v_(?:mfma|wmma)_\w+_16x16x(\w+)", text)) == {INSTRUCTIONS[name, target]} - {"-"}


def test_a_short_k_step_takes_a_shallower_instruction():
    _, text = verify_assembly(typed("f16"), "gfx950", replace(DEEP, k_per_block=16))
    assert set(re.findall(r"v_mfma_\w+", text)) == {"v_mfma_f32_16x16x16_f16"}


@pytest.mark.parametrize("target, store", [("gfx90a", "buffer_store"), ("gfx942", "scratch_store")])
def test_a_tile_that_spills_gives_right_results(target, store):
    tile = ck.ReduceTile(block_warps=(4, 1), block_tile=(128, 128), thread_tile=(8, 8), blocks_per_cu=8)
    assert store in verify_assembly(ck.Reduce(x=(70, 150), axis=0, dtype="f64"), target, tile)[1]
