"""Block scales and numbers of 4 bits: in the GEMM, in the expert layer and in users' modules."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.lowering.targets import find_target
from ckiree.ops.reference import check, reference
from ckiree.ops.samples import sample_inputs
from tests.lowering.running import HOPPER, build, forcing, placed, schedule_names, verify

FP8 = "float8_e4m3fn"


def column(shape, dtype=None):
    return ck.ArrayType(shape, dtype, "column")


def weights(kind, groups, k, n, dtype="bfloat16"):
    """A matrix for each group and its scales, as checkpoints have them."""
    if kind == "fp8":
        return column((groups, k, n), FP8), column((groups, -(-k // 128), -(-n // 128)), "float32")
    scale = column((groups, k // 32, n), "uint8") if kind == "mxfp4" else column((groups, -(-k // 64), n), dtype)
    return column((groups, k // 2, n), "uint8"), scale


def gemm(kind, m, n, k, groups=3, dtype="bfloat16", **options):
    b, scale_b = weights(kind, groups, k, n, dtype)
    options = {"scale_a": (m, -(-k // 128)) if dtype == FP8 else None, "scale_b": scale_b} | options
    return ck.GroupedGemm(
        a=(m, k), b=b, offsets=(groups,), packing=None if kind == "fp8" else kind, dtype=dtype, **options
    )


def layer(kind, tokens, hidden=128, inner=64, **options):
    (up, up_scale), (down, down_scale) = weights(kind, 4, hidden, 2 * inner), weights(kind, 4, inner, hidden)
    return ck.Experts(
        x=(tokens, hidden), up=up, down=down, index=(tokens, 2), weights=(tokens, 2), up_scale=up_scale,
        down_scale=down_scale, packing=None if kind == "fp8" else kind, dtype="bfloat16", **options,
    )  # fmt: skip


MXFP4 = gemm("mxfp4", 170, 40, 160)
PROBLEMS = {
    "fp8_blocks": (gemm("fp8", 200, 192, 656, dtype=FP8), "sm_90a", "cpu"),
    "fp8_gathered": (gemm("fp8", 40, 256, 256, dtype=FP8, gather=(50,), activation="swiglu"), "sm_90a", "gfx1201"),
    "fp8_weights": (gemm("fp8", 9, 136, 256, bias=(3, 136)), "sm_90a"),
    "mxfp4": (MXFP4, "sm_80"),
    "int4_short_run": (gemm("int4", 5, 7, 70, dtype="float16"), "cpu", "sm_90a"),
    "uint4_layer": (layer("uint4", 5, up_zero=column((4, 2, 128)), down_zero=(4, 1, 128)), "sm_120", "cpu"),
    "zero_points": (gemm("uint4", 300, 40, 192, dtype="float16", zero_b=(3, 3, 40)), "sm_90a", "gfx942"),
    "wide_scales": (
        gemm("uint4", 7, 40, 192, scale_b=ck.ArrayType((3, 3, 40), "float16"), zero_b=(3, 3, 40)),
        "sm_90a",
    ),
    "gpt_oss_layer": (layer("mxfp4", 1, activation="gpt_oss", up_bias=(4, 128), down_bias=(4, 128)), "sm_90a"),
}


@pytest.mark.sampled(3)
@placed(PROBLEMS)
def test_quantised_operands_are_read_as_they_are_stored(case, target):
    kernel = verify(case, target)
    assert kernel.manifest.direct and "Copy" not in schedule_names(kernel)
    assert schedule_names(kernel).count("Vectors") <= isinstance(case, ck.Experts)


@pytest.mark.parametrize("target", HOPPER)
@pytest.mark.parametrize("schedule, rows", [("HopperGemm", 170), ("ThinGemm", 5), ("ThinGemm", 40)])
def test_each_schedule_decodes_a_sum_that_ends_within_a_step(target, schedule, rows):
    assert schedule_names(verify(gemm("mxfp4", rows, 40, 416), target, plan_for=forcing(schedule))) == [schedule]


@placed(
    {
        "mxfp4": (("mxfp4", "bfloat16"), "sm_90a", "cpu", "gfx942"),
        "mxfp4_f16": (("mxfp4", "float16"), "sm_90a"),
        "int4": (("int4", "bfloat16"), "sm_90a"),
        "uint4": (("uint4", "float16"), "sm_90a"),
    }
)
def test_every_code_is_decoded_exactly(case, target):
    """The rows of a are those of the identity. Each column has all the codes, and a scale of its own."""
    kind, dtype = case
    problem = gemm(kind, 32, 256, 32, 1, dtype, out_dtype="float32")
    _, b, offsets, scale = sample_inputs(problem)
    a, codes = np.eye(32, dtype=dtype), np.arange(32) % 16
    b[...] = (codes[::2] | codes[1::2] << 4)[:, None]
    if kind == "mxfp4":
        # Larger scales overflow, and an infinity would spread down its column.
        least, most = (2, 252) if dtype == "bfloat16" else (100, 140)
        scale[...] = np.append(np.arange(255).clip(least, most), 255)
    numbers = {"mxfp4": codes.astype(np.uint8).view("float4_e2m1fn"), "int4": (codes ^ 8) - 8, "uint4": codes - 8}[kind]
    factors = scale.view("float8_e8m0fnu") if kind == "mxfp4" else scale
    expected = (numbers.astype(float)[:, None] * factors[0].astype(float)).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(build(problem, target)(a, b, offsets, scale), expected)


@placed({"bf16": ("bfloat16", "sm_90a", "cpu")})
def test_every_zero_point_is_taken_off_exactly(case, target):
    problem = gemm("uint4", 32, 256, 32, 1, case, zero_b=(1, 1, 256), out_dtype="float32")
    _, b, offsets, scale, zero = sample_inputs(problem)
    codes = np.arange(32) % 16
    b[...], zero[...] = (codes[::2] | codes[1::2] << 4)[:, None], np.arange(-128, 128)
    expected = ((codes[:, None] - zero[0]) * scale[0].astype(float)).astype(case).astype(np.float32)
    np.testing.assert_array_equal(build(problem, target)(np.eye(32, dtype=case), b, offsets, scale, zero), expected)


def module(name):
    return (Path(__file__).parents[1] / "data" / "linalg" / f"{name}.mlir").read_text()


def on_tensor_cores(text):
    (schedule, *_) = lowered(text, None, find_target("h100")).manifest.schedules
    return schedule["schedule"] in ("HopperGemm", "ThinGemm") or "mma" in schedule["instruction"]


@pytest.mark.parametrize("target", HOPPER)
def test_a_module_takes_4_bit_integers_as_bytes(target):
    random, text = np.random.default_rng(0), module("int4_weights")
    a, b = random.integers(-4, 5, (64, 256)).astype(np.float16), random.integers(-8, 8, (64, 256))
    packed = (b[:, ::2] & 15 | b[:, 1::2] << 4).astype(np.uint8)
    np.testing.assert_array_equal(build(text, target)(a, packed), a.astype(float) @ b.T)
    assert on_tensor_cores(text)


@pytest.mark.parametrize("target", HOPPER)
def test_a_module_scales_blocks_of_fp8(target):
    random, text = np.random.default_rng(0), module("block_scaled_fp8").replace("256", "80")
    a, b = random.integers(-4, 5, (2, 80, 4, 128)).astype(FP8)
    of_a, of_b = random.integers(1, 9, (2, 80, 4)).astype(np.float32) / 4
    expected = np.einsum("mbk,nbk,mb,nb->mn", a.astype(float), b.astype(float), of_a, of_b, optimize=True)
    np.testing.assert_array_equal(build(text, target)(a, b, of_a, of_b), expected)
    assert on_tensor_cores(module("block_scaled_fp8"))


def test_the_function_takes_a_checkpoints_arrays():
    problem = MXFP4
    a, b, offsets, scale = inputs = sample_inputs(problem)
    assert b.mT.flags.c_contiguous
    check(problem, ck.grouped_gemm(a, b, offsets=offsets, scale_b=scale, packing="mxfp4"), *inputs)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"packing": "nf4"}, "packing='nf4' must be one of"),
        ({"packing": None}, "the type of b is uint8"),
        ({"scale_b": None}, r"scale_b is None; for packing='mxfp4' it must be uint8 \(3, 5, 40\)"),
        ({"packing": "int4", "scale_b": (3, 7, 40)}, r"scale_b has shape \(3, 7, 40\); it must be \[3, 160 / block"),
        ({"a": ck.ArrayType((170, 160), "float32")}, "beside 4-bit weights it must be float16 or bfloat16"),
        ({"zero_b": (3, 5, 40)}, "zero points need packing='uint4'"),
        ({"packing": "uint4", "scale_b": (3, 5, 40), "zero_b": (3, 1, 40)}, r"zero_b has shape \(3, 1, 40\)"),
        ({"zero_b": ck.ArrayType((3, 5, 40), "uint8")}, "the type of zero_b is uint8"),
        ({"a": (170, 80)}, r"a is \(170, 80\) and b is \(3, 160, 40\)"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ck.CkireeError, match=message):
        replace(MXFP4, **changes)


@pytest.mark.parametrize(
    "size, count, length", [(7168, 56, 128), (960, 8, 128), (1536, 2, 768), (300, 1, 300), (96, 96, 1)]
)
def test_a_blocks_length_follows_from_the_scales_shape(size, count, length):
    problem = ck.GroupedGemm(a=(4, size), b=column((1, size, 8), FP8), offsets=(1,), scale_b=(1, count, 8))
    assert problem.blocks("b") == {"g": 1, "k": length, "n": 1}


@pytest.mark.parametrize("target", HOPPER)
def test_a_layer_may_round_its_rows_to_fp8(target):
    problem = layer("fp8", 100, inner=128, compute_dtype="fp8")
    inputs = sample_inputs(problem)
    kernel = verify(problem, target, inputs=inputs)
    exact = reference(problem, *inputs)
    assert 0.01 < np.linalg.norm(kernel(*inputs) - exact) / np.linalg.norm(exact) < 0.07
    assert schedule_names(kernel).count("HopperGemm") == 2
