"""What the assembly of each AMD target's default schedules must have: no spills, wide accesses, a pipelined K loop."""

import json
import re
from pathlib import Path

import pytest

from ckiree.lowering.targets import TARGETS
from ckiree.tools.bench.cases import Settings, cases
from ckiree.tools.problems import conv_problem, gemm_problem
from ckiree.tuning import representative
from tests.lowering.drawing import DIRECTIONS, EFFORT
from tests.lowering.test_amd_isa import AMD, assert_pipelined, facts, k_step
from tests.lowering.test_amd_results import TYPES
from tests.lowering.test_targets import compiled

WORKLOADS = json.loads((Path(__file__).parents[2] / "benchmarks" / "workloads.json").read_text())
PROBLEMS = {case.label: case.problem for case in cases(WORKLOADS, Settings(target="gfx942"))}
for name, options in TYPES.items():
    for form in ("ragged_m", "ragged_k"):
        PROBLEMS[f"{form}/{name}"] = gemm_problem(form=form, mnk=[(4096, 1024, 1024)], groups=8, **options)
    for direction in DIRECTIONS:
        sizes = dict(groups=2, batch=64, k=128, c=128, filter=(3, 3), input=(28, 28), padding=1)
        PROBLEMS[f"{direction}/{name}"] = conv_problem(direction=direction, **sizes, **options)

ON_EVERY_TARGET = [
    "gemm_list/ck_default_4",
    "gemm_ragged/qwen3_up",
    "conv_bwd_weight/ck_default_3d",
    "reduce/ck_default",
]
IN_TURN = [
    "gemm_ragged/qwen3_weight_grad", "gemm_fused/qwen3_fused", "conv_fwd/resnet_3x3_14", "conv_bwd_data/resnext_7",
    "conv_fwd/mobilenet_56", "conv_bwd_data/mobilenet_stride2", "conv_bwd_weight/mobilenet_stride2",
    "ragged_m/f64", "ragged_k/ocp", "conv_fwd/convnext_14",
]  # fmt: skip
SAMPLE = [(name, target) for name in ON_EVERY_TARGET for target in AMD] + list(zip(IN_TURN, AMD * 2))
UNALIGNED = ("resnet_stem", "unaligned_32", "odd_columns", "rgb_mean")
EVERY = [(name, target.name) for name in PROBLEMS for target in TARGETS.values() if target.driver == "hip"]
# These do not spill either, but their accesses are narrower, or their K loop is not pipelined.
OTHERWISE = {
    ("conv_bwd_data/resnet_1x1_56", "gfx908"),
    ("conv_bwd_weight/resnext_56", "gfx1151"),
    *(("conv_bwd_data/mobilenet_stride2", each) for each in ("gfx1151", "gfx1200", "gfx1201")),
    *(("conv_bwd_weight/mobilenet_stride2", name) for name, each in TARGETS.items() if each.matrix_unit == "wmma"),
}
WIDE = {"dwordx4", "b128"}


def widths(verb, code):
    return set(re.findall(rf"global_{verb}_(\w+)", code))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name, target", EVERY if EFFORT else [*SAMPLE, ("gemm_ragged/qwen3_up", "gfx908")])
def test_default_schedule(name, target):
    manifest, (text,) = compiled(representative(PROBLEMS[name]), target)
    if (name, target) == ("conv_fwd/unet3d_128", "gfx950"):  # Two addresses wait in scratch during the main loop.
        assert "scratch_" not in text[text.index("v_mfma") : text.rindex("v_mfma")]
    else:
        assert not any(facts(text, "private_segment_fixed_size"))
    if (name, target) in OTHERWISE:
        return
    kernel = next(each.name for each in manifest.direct.launches if not each.name.startswith("copy"))
    code = text.partition(f"\n{kernel}:")[2].partition(".amdhsa_kernel")[0]
    is_aligned = not name.endswith(UNALIGNED)
    if kernel.startswith("gemm"):
        step = k_step(code)
        assert not is_aligned or widths("load", "\n".join(step)) | widths("store", code) <= WIDE
        assert_pipelined(step)
    elif kernel.startswith("reduce") and is_aligned:
        assert widths("load", code) <= WIDE
    elif "mobilenet" in name:  # Larger filters leave no registers for 16 bytes of channels.
        narrow = [each for each in re.findall(r"global_(?:load|store)_(\w+)", code) if each not in WIDE]
        assert len(narrow) <= 3  # A result that is taken again from its terms has two factors.
