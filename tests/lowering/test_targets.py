"""What IREE makes of the kernels for each target, without their hardware."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.lowering.module import backend
from ckiree.lowering.targets import TARGETS, find_target
from ckiree.tools import examples
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import EFFORT
from tests.lowering.running import verify

WHEELS = [Path(folder, "nvidia", "cu13", "bin") for folder in sys.path]
PTXAS = next(filter(None, (shutil.which("ptxas", path=folder) for folder in [*WHEELS, None])), None)
MATRIX_INSTRUCTIONS = {
    "wgmma": "wgmma.mma_async",
    "mma.sync": "mma.sync",
    "mfma": "v_mfma",
    "wmma": "v_wmma",
    "": "fma|fmla|mulps",
}
# These have only instructions that another target has too, so they share the cases out.
IN_TURN = ["sm_100", "sm_103", "sm_121", "gfx908", "gfx1101", "gfx1151", "gfx1200"]
USUAL = [name for name, target in TARGETS.items() if name == "cpu" or not target.is_cpu and name not in IN_TURN]
EXAMPLES = {
    "gemm": gemm_problem(mnk=examples.GEMM_SHAPES),
    "conv": conv_problem(direction="bwd_weight", layout="GNDHWC", **examples.CONV_SIZES),
    "reduce": ck.Reduce(x=examples.REDUCE_SHAPE, axis=examples.REDUCE_AXES),
}


def compiled(problem, target, tile=None):
    """The manifest, and the assembly of each executable."""
    found = find_target(target)
    module = lowered(problem, tile, found)
    return module.manifest, backend.assembly(module.text, found)


def assemble(ptx, target, folder):
    """What ptxas reports."""
    if not PTXAS:
        pytest.skip("needs ptxas")
    (folder / "kernel.ptx").write_text(ptx)
    done = subprocess.run([PTXAS, "-v", f"-arch={target}", "kernel.ptx"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.sampled(6)
@pytest.mark.parametrize("target", ["cpu", "sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("with_tile", [False, True], ids=["chosen", "ck"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, with_tile, target, tmp_path):
    problem = EXAMPLES[name]
    manifest, texts = compiled(problem, target, examples.TILES[problem.kind] if with_tile else None)
    assert texts and (name != "gemm" or len(manifest.direct.launches) == 1)
    assert name == "reduce" or re.search(MATRIX_INSTRUCTIONS[find_target(target).matrix_unit], "".join(texts))
    for text in texts:
        if target.startswith("sm_"):
            report = assemble(text, target, tmp_path)
            assert " 0 bytes spill stores, 0 bytes spill loads" in report and "serialized" not in report, report
        elif target != "cpu":
            assert set(re.findall(r"\.vgpr_spill_count: (\d+)", text)) == {"0"}


@pytest.mark.parametrize("target", USUAL + (IN_TURN if EFFORT else ["sm_100", "gfx908"]))
def test_every_target_gives_right_results(target):
    verify(gemm_problem(mnk=[(70, 40, 72), (9, 24, 8)]), target)


ARITHMETIC = {
    "f64 gelu": dict(dtype="f64", activation="gelu"),
    "f64 silu": dict(dtype="f64", activation="silu", out_dtype="f16"),
    "f32 gelu": dict(dtype="f32", activation="gelu", out_dtype="bf16"),
    "tf32 silu": dict(dtype="f32", compute_dtype="tf32", activation="silu"),
    "bf16 swiglu": dict(dtype="bf16", activation="swiglu", bias=True),
    "f16 relu": dict(dtype="f16", activation="relu", out_dtype="bf8", b_layout="row"),
    "e4m3": dict(dtype="fp8", out_dtype="fp8", scales="row"),
    "e5m2 by e4m3": dict(dtype="bf8", b_dtype="fp8"),
    "fnuz": dict(dtype="float8_e4m3fnuz", out_dtype="float8_e5m2fnuz"),
    "int8": dict(dtype="int8", out_dtype="int8", alpha=0.1),
}
# What each family of instructions does differently; the rest of the pairs are dealt out in turn.
_ALWAYS = {
    "int8": set(USUAL) - {"sm_86", "sm_89", "cpu"},
    "bf16 swiglu": {"gfx908", "gfx90a", "gfx950", "gfx1100", "gfx1201"},
    "fnuz": {"gfx942"},
    "e4m3": {"sm_90a"},
}
PAIRS = [
    (name, target)
    for row, name in enumerate(ARITHMETIC)
    for column, target in enumerate(USUAL + IN_TURN)
    if (row + column) % 5 == 0 and target in USUAL or target in _ALWAYS.get(name, ()) or EFFORT
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name, target", PAIRS)
def test_arithmetic_compiles(name, target, tmp_path):
    _, texts = compiled(gemm_problem(form="ragged_m", mnk=[(64, 64, 128)], groups=2, **ARITHMETIC[name]), target)
    for text in texts if target.startswith("sm_") else ():
        assert "serialized" not in assemble(text, target, tmp_path)
