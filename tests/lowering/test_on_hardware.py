"""Seeded random problems of realistic size through the default choice, for this GPU and for older ones."""

import ctypes
import random

import pytest

import ckiree as ck
from ckiree.dialects import tma
from ckiree.ops.reduce.problem import OPS
from ckiree.runtime.devices import best_target
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import DIRECTIONS, EFFORT

pytestmark = pytest.mark.gpu


def convolution(draw):
    rank, (groups, width) = (
        draw.choice([2, 2, 2, 1, 3]),
        draw.choice([(1, 64), (1, 192), (32, 4), (6, 24), (96, 1), (1, 3)]),
    )
    taps = draw.choice([3, 3, 1, 5 if rank < 3 else 3])
    return conv_problem(
        direction=draw.choice(DIRECTIONS),
        groups=groups,
        batch=draw.randint(1, 48 // rank),
        k=width if groups > 1 else draw.choice([32, 64, 136]),
        c=width,
        filter=[taps] * rank,
        input=[draw.randint(7, (3000, 60, 18)[rank - 1]) for _ in range(rank)],
        stride=draw.choice([1, 1, 2]),
        padding=taps // 2,
        layout=draw.choice(["N*C", "N*C", "NC*"]).replace("*", "DHW"[-rank:]),
        dtype=draw.choice(["f16", "bf16", "f32"]),
    )


def gemm(draw):
    form, dtype = draw.choice(["list", "ragged_m", "ragged_k"]), draw.choice(["f16", "bf16"])
    shapes = [tuple(draw.choice([8, 8, 1]) * draw.randint(8, 300) for _ in range(3)) for _ in range(5)]
    return (
        gemm_problem(mnk=shapes, dtype=dtype)
        if form == "list"
        else gemm_problem(form=form, mnk=shapes[:1], groups=draw.randint(2, 40), dtype=dtype)
    )


def reduction(draw):
    shape = [draw.randint(1, 300) for _ in range(3)]
    op = draw.choice([each for each in OPS if each != "prod"])
    return ck.Reduce(x=shape, axis=draw.sample(range(3), draw.randint(1, 2)), op=op, dtype="bf16", out_dtype="f32")


@pytest.mark.parametrize(
    "target", ["cuda", *(pytest.param(each, marks=pytest.mark.nvidia) for each in ("sm_80", "sm_89"))]
)
@pytest.mark.parametrize("seed", range(16 * (EFFORT or 1)))
def test_a_realistic_problem(seed, target, torch):
    from ckiree.tools.bench import reference
    from ckiree.tools.bench.tensors import filled_outputs, sample_tensors

    if target == "sm_89" and best_target() in ("sm_80", "sm_86"):
        pytest.skip("this GPU is older")
    problem = [convolution, convolution, gemm, convolution, reduction][seed % 5](random.Random(f"{seed} {target}"))
    inputs, outs = sample_tensors(problem, "cuda", "uneven"), filled_outputs(problem, "cuda", float("nan"))
    ck.compile(problem, target=target)(**inputs, out=outs if getattr(problem, "form", "") == "list" else outs[0])
    assert reference.worst_error(problem, outs, reference.expected(problem, inputs)) <= 1


@pytest.mark.nvidia
@pytest.mark.parametrize(
    "walks", [[(-300, 700, 3)], [(-100, 2, 1), (5, -9, 2)], [(-1, -2, 2), (3, -4, 1), (-15, 6, 8)]]
)
def test_a_walking_descriptor_has_the_drivers_words(walks, torch):
    from cuda.bindings import driver

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernels write these")
    image, rank, (lower, upper, steps) = torch.empty(64, device="cuda"), len(walks) + 2, map(list, zip(*walks))
    status, descriptor = driver.cuTensorMapEncodeIm2col(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, image.data_ptr(),
        [driver.cuuint64_t(64)] * rank, [driver.cuuint64_t(128 * 64**axis) for axis in range(rank - 1)], lower, upper,
        64, 40, list(map(driver.cuuint32_t, [1, *steps, 1])), driver.CUtensorMapInterleave(0),
        driver.CUtensorMapSwizzle(3), driver.CUtensorMapL2promotion(0), driver.CUtensorMapFloatOOBfill(0),
    )  # fmt: skip
    assert not status
    words = list((ctypes.c_uint32 * 32).from_address(descriptor.getPtr()))
    print([hex(each) for each in words])
    words[tma.MODE_WORD] &= 1
    ours = tma.words_of_walks([tma.Walk(lower=a, upper=b, step=step) for a, b, step in walks], 40)
    assert ours == {place: words[place] for place in ours}
