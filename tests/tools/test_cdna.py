"""The emulator of CDNA's assembly, on faults and on short programs. The lowering tests run the schedules in it."""

import functools
import re
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import ckiree as ck
from ckiree.lowering.module import backend
from ckiree.runtime.manifest import Launch
from ckiree.tools.emulators import cdna, kernels
from ckiree.tools.emulators.cdna import program
from ckiree.tools.emulators.cdna.banks import LdsUse
from ckiree.tools.emulators.cdna.memory import POISON, GlobalMemory, Region, base_address
from ckiree.tools.emulators.mlir import EmulationError
from tests.lowering.running import verify_assembly

GEMM = ck.GroupedGemm(a=[(70, 96)], b=[(96, 40)])
TILE = ck.Tile(m_per_block=64, n_per_block=64, k_per_block=32, block_size=256, direct_load=1)
compiled_once = functools.cache(backend.assembly)


def verify_with(pattern, replacement):
    def plant(text):
        assert re.search(pattern, text)
        return re.sub(pattern, replacement, text)

    with mock.patch.object(backend, "assembly", compiled_once):
        return verify_assembly(GEMM, "gfx942", TILE, plant)


def test_the_code_as_compiled_is_right():
    assert "global_load_lds_dword" in verify_with("s_barrier", "s_barrier")[1]


@pytest.mark.parametrize(
    "pattern, replacement",
    [
        ("s_barrier", ""),
        (r"(?s)v_mfma[^\n]*(?!.*v_mfma)", ""),
        (r"vmcnt\(0\)(?= lgkmcnt\(0\)\s+s_barrier)", ""),
        (r"s_mov_b32 m0, \w+", "s_mov_b32 m0, 0"),
    ],
    ids=["barriers", "one MFMA", "the wait for direct loads", "their place in LDS"],
)
def test_a_planted_fault_gives_a_wrong_result(pattern, replacement):
    with pytest.raises(AssertionError, match="wrong"):
        verify_with(pattern, replacement)


@pytest.mark.parametrize(
    "pattern, replacement, cause",
    [
        ("s_barrier", "v_unheard_of v0, v1", "v_unheard_of.*unknown instruction"),
        ("s_barrier", "v_mov_b32 v0, v1 row_shr:1", "unknown modifier row_shr"),
        ("s_endpgm", "v_mov_b32 v0, 0x100000\nds_write_b32 v0, v0\ns_endpgm", "out of bounds of LDS"),
        (r"global_store_dwordx4 .*off\b", r"\g<0> offset:16", "out of bounds of binding"),
        (r"s_waitcnt lgkmcnt\(\d+\)(?=\s+v_mfma)", "", "v_mfma.*not waited for with lgkmcnt"),
    ],
    ids=["instruction", "modifier", "LDS", "global memory", "waits"],
)
def test_a_planted_fault_is_an_error(pattern, replacement, cause):
    with pytest.raises(EmulationError, match=cause):
        verify_with(pattern, replacement)


def test_only_a_scalar_load_may_run_to_the_end_of_its_vector():
    data, start = np.arange(12, dtype=np.uint8), np.array([base_address(0)])
    memory = GlobalMemory([Region("the input", data[None], writable=False)])
    assert memory.in_whole_vectors.load(start, 16)[0].tolist() == [*data, *[POISON] * 4]
    for view, size in ((memory, 16), (memory.in_whole_vectors, 32)):
        with pytest.raises(EmulationError, match="out of bounds"):
            view.load(start, size)


def test_a_large_problem_is_refused():
    with pytest.raises(ck.ArgumentError, match="too large to emulate"):
        kernels.emulated_assembly(ck.GroupedGemm(a=[(8192, 8192)], b=[(8192, 8192)]))


def run(code, registers=None, target="gfx942"):
    """Runs one wave. `registers` is [lanes, 32] words for v[8:39], which are returned; v0 is the lane."""
    registers = np.zeros((64, 32), np.uint32) if registers is None else registers.copy()
    settings = program._MODES | dict(next_free_vgpr=40, next_free_sgpr=16, accum_offset=40, kernarg_size=8)
    settings |= dict(group_segment_fixed_size=1024, private_segment_fixed_size=0, user_sgpr_count=2)
    moves = [(f"v[{8 + first}:{11 + first}]", f"s[4:5] offset:{4 * first}") for first in range(0, 32, 4)]
    lines = [
        "\nwave:",
        *("s_load_dwordx2 s[4:5], s[0:1], 0", "v_lshlrev_b32 v1, 7, v0", "s_waitcnt lgkmcnt(0)"),
        *(f"global_load_dwordx4 {data}, v1, {place}" for data, place in moves),
        *("s_waitcnt vmcnt(0)", *code.split("; "), "s_waitcnt vmcnt(0) lgkmcnt(0)"),
        *(f"global_store_dwordx4 v1, {data}, {place}" for data, place in moves),
        *("s_endpgm", ".amdhsa_kernel wave", *(f".amdhsa_{key} {value}" for key, value in settings.items())),
        ".end_amdhsa_kernel",
    ]
    launch = Launch(name="wave", blocks=1, threads=64, shared_bytes=0, buffers=[0], sizes=[])
    cdna.Program("\n".join(lines), target).run(launch, [registers])
    return registers


LOAD = "global_load_dword v{}, v1, s[4:5]".format


@pytest.mark.parametrize(
    "code, wait, too_weak",
    [
        (f"{LOAD(2)}; {LOAD(3)}; WAIT; v_mov_b32 v4, v2", "vmcnt(1)", "vmcnt(2)"),
        (f"{LOAD(2)}; {LOAD(2)}; WAIT; v_mov_b32 v2, 0", "vmcnt(0)", "lgkmcnt(0)"),
        (f"{LOAD(2)}; WAIT; ds_read_b32 v2, v0", "vmcnt(0)", "vmcnt(1)"),
        (f"{LOAD(2)}; s_cbranch_execz .L1; {LOAD(3)}; .L1:; WAIT; v_mov_b32 v4, v2", "vmcnt(0)", "vmcnt(1)"),
        (f".L1:; WAIT; v_mov_b32 v4, v2; {LOAD(2)}; s_cbranch_execz .L1", "vmcnt(0)", "vmcnt(1)"),
        ("s_load_dword s6, s[0:1]; s_load_dword s7, s[0:1]; WAIT; s_mov_b32 s8, s6", "lgkmcnt(0)", "lgkmcnt(1)"),
        ("ds_write_b8 v0, v0; WAIT; s_barrier", "lgkmcnt(0)", "vmcnt(63) expcnt(7) lgkmcnt(15)"),
    ],
    ids=["in order", "overwritten", "another queue", "branch", "loop", "scalar", "barrier"],
)
def test_a_result_must_be_waited_for(code, wait, too_weak):
    run(code.replace("WAIT", f"s_waitcnt {wait}"))
    with pytest.raises(EmulationError, match="not waited for"):
        run(code.replace("WAIT", f"s_waitcnt {too_weak}"))


@pytest.mark.parametrize(
    "target, size, is_read, address, cycles, conflicts",
    [
        ("gfx942", 4, True, lambda lane: 4 * lane, 2, 0),
        ("gfx942", 2, True, lambda lane: lane // 32 * 64 + lane % 2 * 2, 2, 0),
        ("gfx942", 4, True, lambda lane: 128 * lane, 64, 62),
        ("gfx950", 4, True, lambda lane: 128 * lane, 32, 31),
        ("gfx942", 8, True, lambda lane: 16 * lane, 8, 4),
        ("gfx942", 16, False, lambda lane: 16 * lane, 8, 0),
        ("gfx942", 16, True, lambda lane: lane % 16 * 128 + lane // 16 * 16, 32, 24),
        ("gfx942", 16, False, lambda lane: lane % 16 * 128 + lane // 16 * 16, 64, 56),
        ("gfx950", 16, True, lambda lane: 16 * lane, 4, 0),
    ],
)
def test_bank_conflicts_are_counted(target, size, is_read, address, cycles, conflicts):
    use = LdsUse(target)
    use.add(address(np.arange(64)), np.ones(64, bool), size, is_read=is_read)
    assert (use.cycles, use.conflicts) == (cycles, conflicts)


def test_an_endless_loop_is_refused(monkeypatch):
    monkeypatch.setattr(program, "_MOST_WORK", 10_000)
    with pytest.raises(EmulationError, match="too many instructions"):
        run(".L1:; s_branch .L1")


@pytest.mark.parametrize(
    "code, source",
    [
        ("v_mov_b32_dpp v8, v0 quad_perm:[1,1,3,0] row_mask:0xf bank_mask:0xf bound_ctrl:1", [1, 1, 3, 0]),
        ("v_mov_b32_dpp v8, v0 row_ror:3 row_mask:0xf bank_mask:0xf bound_ctrl:1", [13, 14, 15, *range(13)]),
        ("ds_swizzle_b32 v8, v0 offset:swizzle(SWAP,4)", [4, 5, 6, 7, 0, 1, 2, 3]),
    ],
    ids=["quad_perm", "row_ror", "swizzle"],
)
def test_lanes_read_their_neighbours(code, source):
    assert run(code)[:, 0].tolist() == [first + lane for first in range(0, 64, len(source)) for lane in source]


def test_a_median_with_nan_is_the_least():
    registers = np.zeros((64, 32), np.float32)
    registers[:5, :3] = [[3, 1, 2], [1, 2, 3], [np.nan, 2, 1], [1, np.nan, 2], [1, 2, np.nan]]
    assert run("v_med3_f32 v8, v8, v9, v10", registers)[:5, 0].tolist() == [2, 2, 1, 1, 1]


@pytest.mark.parametrize(
    "target, name, a_type, b_type",
    [
        ("gfx90a", "f32_32x32x8bf16_1k", ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        ("gfx90a", "i32_16x16x16i8", np.int8, np.int8),
        ("gfx90a", "f64_16x16x4f64", np.float64, np.float64),
        ("gfx942", "f32_32x32x8_f16", np.float16, np.float16),
        ("gfx942", "f32_16x16x4_f32", np.float32, np.float32),
        ("gfx942", "f32_32x32x4_xf32", np.float32, np.float32),
        ("gfx942", "f32_16x16x32_fp8_bf8", ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
        ("gfx950", "f32_32x32x16_bf8_fp8", ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn),
        ("gfx950", "f32_16x16x32_f16", np.float16, np.float16),
        ("gfx950", "i32_32x32x32_i8", np.int8, np.int8),
    ],
)
def test_mfma_places_its_matrices_as_the_manual_does(target, name, a_type, b_type):
    """The formulas are those of section 7.1.4 of the CDNA3 manual, for one block."""
    side, _, depth = map(int, re.search(r"(\d+)x(\d+)x(\d+)", name).groups())
    sum_type, height = np.dtype(f"{name[0]}{int(name[1:3]) // 8}"), 1 if name.startswith("f64") else 4
    random, groups = np.random.default_rng(0), 64 // side
    a, b, c = (random.integers(-4, 5, (side, columns)) for columns in (depth, depth, side))

    def operand(matrix, dtype):
        items, run_length = np.zeros((64, 32 // np.dtype(dtype).itemsize), dtype), depth // groups
        index, k = np.indices(matrix.shape)
        items[index + side * (k // run_length), k % run_length] = matrix
        return items.view(np.uint32)

    i, j = np.indices(c.shape)
    place = j + side * (i // height % groups), i % height + height * (i // (height * groups))
    sums = np.zeros((64, 64 // sum_type.itemsize), sum_type)
    sums[place] = c
    words, held = depth // groups * np.dtype(a_type).itemsize // 4, f"v[24:{23 + side**2 * sum_type.itemsize // 256}]"
    registers = np.hstack([operand(a, a_type), operand(b, b_type), sums.view(np.uint32)])
    result = run(f"v_mfma_{name} {held}, v[8:{7 + words}], v[16:{15 + words}], {held}", registers, target)
    np.testing.assert_array_equal(result[:, 16:].copy().view(sum_type)[place], a @ b.T + c)


@pytest.mark.parametrize("target, total", [("gfx90a", 0), ("gfx942", 16 * 2.0**-24)])
def test_only_gfx90a_flushes_subnormal_factors(target, total):
    opcode = "v_mfma_f32_16x16x16" + ("f16" if target == "gfx90a" else "_f16")
    factors = "v_mov_b32 v4, 0x10001; v_mov_b32 v5, v4; v_mov_b32 v6, 0x3c003c00; v_mov_b32 v7, v6"
    assert (run(f"{factors}; {opcode} v[8:11], v[4:5], v[6:7], 0", target=target)[:, :4].view("f4") == total).all()
