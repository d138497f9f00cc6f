"""Every schedule, with each feature that changes its instructions, down to machine code for every GPU target."""

import re
from dataclasses import replace

import pytest

import ckiree as ck
from ckiree.compilation import linalg
from ckiree.lowering.module import backend, driver
from ckiree.lowering.planning.families import families_of
from ckiree.lowering.targets import TARGETS
from ckiree.tools.problems import conv_problem, experts_problem, gemm_problem
from tests.lowering.drawing import EFFORT
from tests.lowering.linalg_text import Function
from tests.lowering.test_targets import IN_TURN, assemble
from tests.lowering.test_way_in import Layer, forward


def conv(direction, width, **options):
    sizes = dict(groups=16, batch=4, k=width, c=width, filter=(3, 3), input=(14, 14), padding=1, layout="NHWC")
    return conv_problem(direction=direction, **sizes | options)


def with_totals():
    function = Function("?64x8xf32", "300x64xf16", "64x128xf16")
    y = function.matmul(*function.arguments[1:])
    peaks = function.generic("m n -> n", [y], "128xf32", "%r = arith.maximumf %x0, %x1 : f32")
    return function.text([y, peaks, function.relu(function.arguments[0])])


def normalised(c, k):
    return forward(Layer("", c, k, keeps=True))[0]


RAGGED = dict(form="ragged_m", mnk=[(512, 256, 256)], groups=2)
TF32 = dict(groups=1, dtype="f32", compute_dtype="tf32_rounded")
LAYER = dict(hidden=128, inner=128, experts=4, top=2, dtype="bf16", quantised="mxfp4")
# A problem, its schedule, and what that must have.
FEATURES = {
    "gather": (gemm_problem(**RAGGED, tokens=40, activation="swiglu"), "TiledGemm", {}),
    "run-time splits": (gemm_problem(mnk=[(33, 17, 500)], split_k=2, dtype="int8"), "TiledGemm", {"splits": 2}),
    "padding": (conv("bwd_data", 8, stride=2, dtype="bf16"), "TiledGemm", {}),
    "repacking": (conv("fwd", 24, layout="NCHW"), "Copy", {}),
    "totals": (with_totals(), "TiledGemm", {}),
    "direct": (conv("fwd", 1, input=(40, 40), groups=32), "Direct", {"prefetch": bool}),
    "direct weights": (conv("bwd_weight", 1, dtype="f32"), "Direct", {}),
    "extremes": (ck.Reduce(x=(3001, 70), axis=0, op="max", return_indices=True), "GpuReduce", {}),
    "integers": (ck.Reduce(x=(9, 1003), axis=1, dtype="int64", op="mean"), "GpuReduce", {}),
    "direct rows": (conv("bwd_data", 1, input=(16, 16), layout="NCHW"), "Direct", {}),
    "streamed": (conv("bwd_data", 128, groups=1, stride=2), "HaloStreamed", {}),
    "merged groups": (conv("fwd", 4), "HaloResident", {"merged": 4}),
    "halo weights": (conv("bwd_weight", 16, dtype="bf16"), "HaloWeights", {}),
}
CUDA_FEATURES = {
    "bands": (conv("fwd", 1, filter=(13, 13), padding=6, dtype="bf16"), "Banded", {}),
    "wide warps": (gemm_problem(**RAGGED), "TiledGemm", {"columns": 128, "teams_n": 2}),
}
HOPPER_FEATURES = {
    "computed": (normalised(136, 264), "HopperGemm", {"loads": ("computed", "tma")}),
    "pointwise": (normalised(24, 72), "Pointwise", {}),
    "cluster": (gemm_problem(**RAGGED), "HopperGemm", {"cluster": 2}),
    "list": (gemm_problem(mnk=[(128, 128, 128)] * 2, dtype="fp8"), "HopperGemm", {"loads": ("tma", "tma")}),
    "threads": (conv("fwd", 64, groups=1), "HopperGemm", {"producers": 2}),
    "windows": (conv("bwd_data", 64, groups=1, stride=2), "HopperGemm", {"loads": ("tma", "tma")}),
    "transposed": (conv("bwd_weight", 32, **TF32), "HopperGemm", {"loads": ("transposed", "transposed")}),
    "decoding": (experts_problem(tokens=3, **LAYER), "ThinGemm", {"stages": bool}),
    "hopper totals": (with_totals(), "HopperGemm", {}),
    "six products": (conv("fwd", 64, groups=1, dtype="f32"), "TiledGemm", {"instruction": lambda text: "6 p" in text}),
    "pairs": (conv("bwd_weight", 64, split_k=1), "HaloWeights", {"cluster": 2}),
    "reduce in a cluster": (ck.Reduce(x=(4, 1 << 16), axis=1), "GpuReduce", {"in_cluster": True}),
}
FENCE_OR_WAIT = r"(fence.proxy.tensormap|cp.async.bulk.wait_group.read\s+0|cp.async.bulk.tensor)"
ALWAYS = ("sm_90a", "sm_80", "gfx942")
PAIRS = [
    (feature, name)
    for number, feature in enumerate(FEATURES | CUDA_FEATURES)
    for turn, (name, target) in enumerate(TARGETS.items())
    if not target.is_cpu and (EFFORT or name in ALWAYS or (number - turn) % (15 if name in IN_TURN else 5) == 0)
    if feature in FEATURES or target.is_cuda
]


@pytest.mark.parametrize(
    "feature, name", [*PAIRS, *((each, "sm_90a") for each in HOPPER_FEATURES), ("reduce in a cluster", "sm_100")]
)
def test_it_compiles(feature, name, tmp_path):
    (problem, schedule, wanted), target = (FEATURES | CUDA_FEATURES | HOPPER_FEATURES)[feature], TARGETS[name]

    def fits(record):
        checks = (
            want(record[key]) or not target.is_cuda if callable(want) else record[key] == want
            for key, want in wanted.items()
        )
        return record["schedule"] == schedule and all(checks)

    def choose(spec, target):
        plans = [plan for family in families_of(spec, target, 48 if wanted else 1) for plan in family.plans]
        plan = next((plan for plan in plans if any(map(fits, plan.records))), plans[0])
        return (
            replace(plan, estimates=())
            if getattr(spec, "finishes", ()) or getattr(spec, "operand_copy", None)
            else plan
        )

    module = driver.lower(linalg(problem), target, choose=choose)
    assert any(map(fits, module.manifest.schedules))
    for text in backend.assembly(module.text, target):
        assert "serialized" not in assemble(text, name, tmp_path) if target.is_cuda else ".amdhsa_kernel" in text
        steps = "".join(
            "F" if "fence" in each else "W" if "wait" in each else "L" for each in re.findall(FENCE_OR_WAIT, text)
        )
        assert re.fullmatch("((F+W)+L*)*", steps), "a load by TMA could overtake its tensor map's fence"
