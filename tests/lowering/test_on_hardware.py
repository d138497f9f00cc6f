"""Seeded random problems of realistic size through the default choice, for this GPU and for older ones."""

import random

import pytest

import ckiree as ck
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
