"""Which schedule the cost model gives typical problems. A change here must be measured with `ckiree bench`."""

import pytest

from ckiree.lowering.planning.choice import plan_for
from ckiree.lowering.targets import find_target
from ckiree.tuning import representative
from tests.lowering.running import spec_of
from tests.lowering.test_amd_defaults import PROBLEMS

CHOICES = """
    conv_fwd/resnext_56             h100    HaloResident
    conv_fwd/resnet_3x3_7           h100    HaloStreamed
    conv_fwd/resnet_1x1_14          h100    HopperGemm
    conv_fwd/resnet_stem            h100    Copy HaloResident
    conv_fwd/mobilenet_56           h100    Direct
    conv_bwd_data/regnet_width24    h100    HaloResident
    conv_bwd_data/vae_128           h100    HaloStreamed
    conv_bwd_data/resnet_stem       h100    HaloResident Copy
    conv_bwd_weight/resnext_28      h100    HaloWeights GpuReduce
    conv_bwd_weight/ck_default_3d   h100    HopperGemm
    conv_bwd_weight/resnet_1x1_14   h100    HopperGemm GpuReduce
    conv_bwd_weight/mobilenet_56    h100    Direct GpuReduce
    gemm_ragged/qwen3_up            h100    HopperGemm
    gemm_fused/qwen3_fused          h100    HopperGemm
    gemm_list/unaligned_32          h100    TiledGemm
    reduce/rows                     h100    GpuReduce
    reduce/everything               h100    GpuReduce GpuReduce
    conv_fwd/resnet_3x3_14          a100    HaloStreamed
    conv_fwd/mobilenet_56           a100    Direct
    conv_fwd/resnext_28             a100    HaloResident
    conv_bwd_weight/resnext_28      a100    HaloWeights GpuReduce
    conv_fwd/regnet_width24         mi300x  HaloResident
    gemm_ragged/qwen3_up            mi300x  TiledGemm
    conv_fwd/resnext_56             cpu     CpuConv
    conv_fwd/resnet_3x3_14          cpu     CpuConv
    gemm_ragged/qwen3_up            cpu     CpuGemm
"""


@pytest.mark.parametrize(
    "row", [each.split() for each in CHOICES.strip().splitlines()], ids=lambda row: "-".join(row[:2])
)
def test_the_default_choice(row):
    name, target, *schedules = row
    plan = plan_for(spec_of(representative(PROBLEMS[name])), find_target(target))
    assert [record["schedule"] for record in plan.records] == schedules
