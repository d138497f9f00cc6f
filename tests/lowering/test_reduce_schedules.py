import math
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.errors import TileError
from ckiree.lowering.module import driver
from ckiree.lowering.module.backend import assembly
from ckiree.lowering.schedules import reductions
from ckiree.lowering.spec import strides
from ckiree.lowering.targets import TARGETS
from ckiree.ops.problem import ArrayType
from ckiree.ops.reduce.problem import EXTREMES, OPS
from tests.lowering.reducing import CUDA, EMULATED, build, everywhere, on_emulator, on_gpus, verify

CK_EXAMPLE = ck.ReduceTile(block_warps=(4, 1), block_tile=(128, 128), warp_tile=(32, 128), thread_tile=(8, 8))
CK_CROSS_WARP = ck.ReduceTile(block_warps=(2, 2), block_tile=(2, 1024), warp_tile=(1, 512), thread_tile=(1, 8))
SIZES = (1, 2, 3, 5, 7, 8, 16, 24, 33, 49, 64, 100, 257, 1001, 4096)


@contextmanager
def choosing(choose):
    """Lowering takes `choose(plans)` in place of the cheapest."""
    with mock.patch.object(driver, "plan_for", lambda spec, target: choose(list(reductions.candidates(spec, target)))):
        yield


@st.composite
def problems(draw):
    shape = []
    for _ in range(draw(st.integers(1, 4))):
        shape.append(draw(st.sampled_from([size for size in SIZES if size * math.prod(shape) <= 50_000])))
    axes, op = range(len(shape)), draw(st.sampled_from(OPS + EXTREMES))
    dtype = draw(st.sampled_from(["float16", "bfloat16", "float32", "float64", "int8"]))
    return ck.Reduce(
        x=ArrayType(tuple(shape), dtype, draw(st.permutations(axes))),
        axis=list(draw(st.sets(st.sampled_from(axes), min_size=1))),
        op=op,
        return_indices=op in EXTREMES and draw(st.booleans()),
    )


@st.composite
def tiles(draw):
    """A coherent tile for 64 lanes, some of whose fields are left out."""

    def pair(*choices):
        return np.array([draw(st.sampled_from(choices)) for _ in range(2)])

    lanes, thread_tile, warps = 2 ** draw(st.integers(0, 6)), pair(1, 2, 3, 4, 8), pair(1, 2, 3, 4)
    warp_tile = thread_tile * (lanes, 64 // lanes)
    fields = {
        "block_warps": warps.tolist(),
        "block_tile": (warp_tile * warps * pair(1, 2)).tolist(),
        "warp_tile": warp_tile.tolist(),
        "thread_tile": thread_tile.tolist(),
        "blocks_per_cu": draw(st.integers(1, 2)),
    }
    return ck.ReduceTile(**{name: value for name, value in fields.items() if draw(st.booleans())})


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("target", ["cpu", CUDA])
@seeded(10)
@given(problems())
def test_random_problems(target, problem):
    verify(problem, target)


@on_emulator
@seeded(20)
@given(problems(), st.integers(0, 100))
def test_any_candidate_is_right(target, problem, number):
    with choosing(lambda plans: plans[number % len(plans)]):
        verify(problem, target, integers=True)


@on_emulator
@seeded(8)
@given(problems())
def test_64_bit_indices(target, problem):
    with mock.patch.object(strides, "_LARGEST_NARROW", 0):
        verify(problem, target, integers=True, lockstep=True)


@on_gpus
@seeded(10)
@given(problems(), tiles())
def test_random_tiles(target, problem, tile):
    try:
        kernel = verify(problem, target, tile, integers=True, lockstep=True)
    except TileError:
        reject()
    assert set(kernel.manifest.tile_notes.values()) <= {"honoured"}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("op", ["sum", "min"])
@pytest.mark.parametrize(
    "shape, axis, wanted",
    [
        ((3, 30_011), 1, lambda schedule: schedule.peeled),
        ((40, 3, 1001), (0, 2), lambda schedule: schedule.peeled),
        ((300_001, 3), 0, lambda schedule: schedule.fold == 8),
        ((2, 80_004, 6), 1, lambda schedule: schedule.fold == 4),
        ((2000, 8, 7), (0, 2), lambda schedule: schedule.fold == 7),
        ((3000, 72), 0, lambda schedule: schedule.in_cluster),
        ((400_000,), 0, lambda schedule: schedule.splits > 1 and not schedule.in_cluster),
    ],
    ids=["peeled", "peeled runs", "folded", "folded in batches", "folded runs", "cluster", "two dispatches"],
)
def test_each_kind_of_schedule(shape, axis, wanted, op):
    problem = ck.Reduce(x=shape, axis=axis, op=op, return_indices=op == "min", out_dtype="float32")
    x = np.random.default_rng(0).integers(-2000, 2000, shape).astype(np.float16)
    with choosing(lambda plans: next(plan for plan in plans if wanted(plan.schedules[0]))):
        verify(problem, "sm_90a", x=x)


@everywhere
@pytest.mark.parametrize("tile", [CK_EXAMPLE, CK_CROSS_WARP], ids=["example", "cross-warp"])
@pytest.mark.parametrize("shape, axis", [((2, 7, 7, 136), (1, 2)), ((9, 2104), 1)])
def test_ck_tiles(shape, axis, tile, target):
    tile = replace(tile, blocks_per_cu=1)
    notes = verify(ck.Reduce(x=shape, axis=axis), target, tile).manifest.tile_notes
    assert notes.keys() == tile.given().keys()
    assert all(note.startswith("adapted" if target == "cpu" else "honoured") for note in notes.values())


@pytest.mark.parametrize("target, lanes, repeats", [("gfx942", (4, 16), (1, 1)), ("gfx1100", (4, 8), (1, 2))])
def test_a_narrower_wave_repeats_as_in_ck(target, lanes, repeats):
    schedule = verify(ck.Reduce(x=(200, 300), axis=1), target, CK_EXAMPLE).manifest.schedules[0]
    assert (tuple(schedule["lanes"]), tuple(schedule["repeats"])) == (lanes, repeats)


@pytest.mark.parametrize("target", EMULATED)
@pytest.mark.parametrize(
    "fields, rule",
    [
        ({"block_warps": (8, 8)}, "threads"),
        ({"warp_tile": (4, 32), "thread_tile": (2, 8)}, "lanes"),
        ({"thread_tile": (64, 64)}, "registers"),
        ({"block_warps": (4, 4), "blocks_per_cu": 8}, "blocks_per_cu=8"),
    ],
)
def test_impossible_tiles_name_their_rule(fields, rule, target):
    with pytest.raises(TileError, match=rule):
        build(ck.Reduce(x=(64, 512), axis=1), target, ck.ReduceTile(**fields))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(
    "options",
    [
        {"x": (32, 7, 7, 512), "axis": (1, 2)},
        {"x": (64, 224, 224, 3), "axis": (0, 1, 2), "op": "mean"},
        {"x": (16384, 4096), "axis": 0, "op": "max", "return_indices": True},
        {"x": (131072, 1001), "axis": 1, "dtype": "fp8"},
    ],
    ids=str,
)
def test_loads_are_16_bytes_wide_and_nothing_spills(options, tmp_path):
    def compiled(target):
        return assembly(lowered(ck.Reduce(**options), None, TARGETS[target]).text, TARGETS[target])

    kernels = compiled("sm_90a")
    # LLVM drops the read-only hint from a load whose bytes go to the instruction that widens fp8.
    load = "ld.global.v4.b32" if options.get("dtype") == "fp8" else "ld.global.nc.v4.b32"
    assert any(load in ptx for ptx in kernels)
    for ptx in kernels:
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = ["ptxas", "-v", "-arch=sm_90a", "kernel.ptx"]
        assert " 0 bytes spill stores" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert all(".vgpr_spill_count: 0" in text for text in compiled("gfx942"))
