"""Operands that start or end at a page with no memory behind it. compute-sanitizer does not see what TMA touches."""

import types

import numpy as np
import pytest

from ckiree.lowering.planning import choice
from ckiree.lowering.rewrites.implicit import image_by_image, implicit_gemm
from ckiree.lowering.schedules.hopper_gemm import plans as hopper_plans
from ckiree.lowering.spec.specs import Convolution
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import DIRECTIONS
from tests.lowering.running import build

pytestmark = [pytest.mark.gpu, pytest.mark.nvidia]
_PAGE = 2 << 20

PROBLEMS = {
    f"{form} {m}x{n}x{k}": gemm_problem(form=form, mnk=[(m, n, k)], groups=groups)
    for form, groups in (("ragged_k", 12), ("ragged_m", 5))
    for m, n, k in ((1024, 1344, 3000), (1000, 328, 2120), (520, 2112, 264), (136, 8, 4104))
}
PROBLEMS["list"] = gemm_problem(mnk=[(300, 328, 264), (8, 1096, 2056), (1000, 8, 8)])
for direction in DIRECTIONS:
    for name, (groups, k, c, taps) in {
        "wide": (1, 328, 136, 3),
        "1x1": (1, 264, 328, 1),
        "narrow": (6, 24, 8, 3),
        "windows": (2, 64, 96, 3),
    }.items():
        PROBLEMS[f"{direction} {name}"] = conv_problem(
            direction=direction,
            groups=groups,
            batch=8,
            k=k,
            c=c,
            filter=(taps, taps),
            input=(27, 29),
            padding=taps // 2,
        )
    for layout, taps, stride in (("NHWC", 3, 2), ("NCHW", 1, 1)):
        PROBLEMS[f"{direction} tf32 {layout}"] = conv_problem(
            direction=direction, groups=1, batch=5, k=96, c=160, filter=(taps, taps), input=(26, 30), stride=stride,
            padding=taps // 2, layout=layout, dtype="f32", compute_dtype="tf32_rounded",
        )  # fmt: skip


def fenced(torch, array, at_end):
    """A copy on the GPU, in pages of its own that are never freed."""
    from cuda.bindings import driver

    from ckiree.runtime.cuda import checked

    size, memory, access = -(-array.nbytes // _PAGE) * _PAGE, driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    memory.location.type = access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    source = torch.from_numpy(array).cuda()
    start = int(checked(driver.cuMemAddressReserve(size + 2 * _PAGE, 0, 0, 0), "reserve")) + _PAGE
    checked(driver.cuMemMap(start, size, 0, checked(driver.cuMemCreate(size, memory, 0), "allocate"), 0), "map")
    checked(driver.cuMemSetAccess(start, size, [access], 1), "open")
    address = start + (size - array.nbytes) // 16 * 16 * at_end
    interface = dict(
        shape=array.shape, strides=array.strides, typestr=array.dtype.str, data=(address, False), version=2
    )
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda").copy_(source)


def widest_by_tma(spec, target):
    gemm = image_by_image(spec) or implicit_gemm(spec) if isinstance(spec, Convolution) else spec
    kernels = hopper_plans.kernels(gemm, target) if target.has_tma else ()
    widest = max(kernels, key=lambda each: (len(each.boxes), each.schedule.columns), default=None)
    return hopper_plans.plan_of(widest, target) if widest else choice.plan_for(spec, target)


@pytest.mark.parametrize("plan_for", [None, widest_by_tma], ids=["chosen", "tma"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_nothing_beside_an_operand_is_touched(name, plan_for, torch):
    problem = PROBLEMS[name]
    kernel, inputs = build(problem, "cuda", plan_for=plan_for), sample_inputs(problem)
    for at_end in (False, True):
        result = kernel(*torch.utils._pytree.tree_map_only(np.ndarray, lambda x: fenced(torch, x, at_end), inputs))
        check(problem, torch.utils._pytree.tree_map(lambda each: each.cpu().numpy(), result), *inputs)
