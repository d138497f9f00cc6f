"""One table of special values through every operation, epilogue and kind of final code."""

import ml_dtypes
import numpy as np
import pytest

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.dialects.dtypes import BY_NAME
from ckiree.lowering.module.backend import assembly
from ckiree.lowering.schedules.tiled import plans as tiled
from ckiree.lowering.targets import find_target
from ckiree.ops.reduce.problem import EXTREMES, OPS
from ckiree.ops.reference import check
from ckiree.tools.problems import conv_problem
from tests.lowering.drawing import DIRECTIONS
from tests.lowering.linalg_text import Function
from tests.lowering.running import CUDA, NVIDIA, build, forcing, run, schedule_names

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
FINAL_CODE = ["cpu", "gfx942", CUDA]


def specials(dtype):
    if not BY_NAME[dtype].is_float:
        least, most = BY_NAME[dtype].limits
        return np.array([least, most, 0, 1, most - 1, least + 1], dtype)
    info = ml_dtypes.finfo(dtype)
    tiny, large = float(info.smallest_subnormal), float(info.max) ** 0.25
    return np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -3 * tiny, float(info.smallest_normal), large], dtype)


def rows_of(dtype, length):
    """For each special value, a row of nothing else, and rows that have it once among zeros or ones."""
    rows = []
    for number, value in enumerate(specials(dtype)):
        for filler in (value, 0, 1):
            rows.append(np.full(length, filler, dtype))
            rows[-1][(17 * number + 5) % length] = value
    return np.stack(rows)


def in_turn(*lists):
    return [pytest.param(*(each[n % len(each)] for each in lists)) for n in range(max(map(len, lists)))]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("target", FINAL_CODE)
@pytest.mark.parametrize(
    "op, dtype, axis",
    in_turn([*OPS, *EXTREMES], FLOATS, (1, 1, 0)) + in_turn(OPS * 2, (*INTEGERS, "int64"), (1, 0)),
)
def test_reductions(op, dtype, axis, target):
    x = rows_of(dtype, 7 if op == "prod" else 70)
    x = np.ascontiguousarray(x if axis else x.T)
    if op in ("prod", "norm2", "sum_squares") and dtype in FLOATS[1:]:
        x[abs(x.astype(np.float64)) < 1e-30] = 0  # Their products lie below the sums' own type.
    problem = ck.Reduce(x=x.shape, dtype=dtype, axis=axis, op=op)
    check(problem, run(build(problem, target), problem, [x]), x)


@pytest.mark.parametrize("target", FINAL_CODE)
@pytest.mark.parametrize("op, nan", [("max", "propagate"), ("min", "skip"), ("absmax", "propagate")])
def test_the_places_of_extremes(op, nan, target):
    x = rows_of("float32", 70)
    problem = ck.Reduce(x=x.shape, dtype="float32", axis=1, op=op, nan=nan, return_indices=True)
    check(problem, build(problem, target)(x), x)


@pytest.mark.parametrize("target", FINAL_CODE)
def test_signed_zeros_and_subnormals_come_out_as_they_went_in(target):
    x = np.repeat(specials("float32")[3:, None], 70, axis=1)
    for op in ("min", "max"):
        result = build(ck.Reduce(x=x.shape, dtype="float32", axis=1, op=op), target)(x)
        assert result.tobytes() == x[:, 0].tobytes()


@pytest.mark.parametrize("target", [*FINAL_CODE, "gfx90a"])
@pytest.mark.parametrize(
    "dtype, activation",
    in_turn(("float16", "float32", "float64", "float16", "int8"), (None, "relu", "gelu", "silu", None)),
)
def test_gemm_and_its_epilogues(dtype, activation, target):
    a, b = rows_of(dtype, 40), np.ones((1, 40, 24), dtype)
    offsets, wide = np.array([len(a)], np.int32), "float64" if dtype == "float64" else "float32"
    problem = ck.GroupedGemm(a=a.shape, b=b.shape, offsets=(1,), dtype=dtype, activation=activation, out_dtype=wide)
    if activation in ("gelu", "silu"):  # These are approximated, and -inf gives NaN in PyTorch too.
        a[abs(a.astype(np.float64)) < 1e-3] = 0
    check(problem, run(build(problem, target), problem, [a, b, offsets]), a, b, offsets)


SCHEDULES = [
    ("CpuConv", "float32", 8, "cpu"),
    ("CpuGemm", "float32", 8, "cpu"),
    *(("TiledGemm", "float16", 8, target) for target in ("gfx90a", "gfx950")),
    ("Direct", "float32", 1, "gfx942"),
    ("Halo", "float16", 8, "gfx90a"),
    *(pytest.param(name, "float16", 8, "cuda", marks=NVIDIA.marks) for name in ("TiledGemm", "HopperGemm", "Halo")),
    pytest.param("Direct", "float32", 1, "cuda", marks=CUDA.marks),
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("schedule, dtype, width, target", SCHEDULES)
def test_convolutions_keep_subnormal_operands(schedule, dtype, width, target, direction):
    schedule += ("Weights" if direction == "bwd_weight" else "Resident") * (schedule == "Halo")
    sizes = dict(groups=4, batch=2, k=width, c=width, filter=(3,), input=(21,), padding=1)
    problem = conv_problem(direction=direction, layout="NWC", dtype=dtype, out_dtype="f32", **sizes)
    first, second = problem.inputs().values()
    inputs = [np.full(first.shape, specials(dtype)[5], dtype), np.ones(second.shape, dtype)]
    kernel = build(problem, target, plan_for=forcing(schedule))
    check(problem, result := run(kernel, problem, inputs), *inputs)
    assert schedule in schedule_names(kernel) and result.all()


@pytest.mark.parametrize("target", FINAL_CODE)
def test_nan_reaches_the_extremes_of_a_users_epilogue(target):
    function = Function("27x40xf32", "40x16xf32", "27x16xf32")
    a, b, floor = function.arguments
    text = function.text(function.binary("minimumf", function.binary("maximumf", function.matmul(a, b), floor), floor))
    inputs = [rows_of("float32", 40), np.ones((40, 16), np.float32), rows_of("float32", 16)[::-1].copy()]
    with np.errstate(all="ignore"):
        expected = np.minimum(np.maximum(inputs[0].astype(np.float64).sum(1, keepdims=True), inputs[2]), inputs[2])
    np.testing.assert_array_equal(build(text, target)(*inputs), expected.astype(np.float32))


LEFT_TO_IREE = """
func.func @main(%x: tensor<3x3x2x3xf32>, %y: tensor<5xf32>) -> (tensor<3x2xf32>, tensor<5xf32>) {
  %start = arith.constant dense<0xFF800000> : tensor<3x2xf32>
  %pooled = linalg.reduce ins(%x : tensor<3x3x2x3xf32>) outs(%start : tensor<3x2xf32>) dimensions = [1, 3]
    (%element: f32, %so_far: f32) {
      %once = arith.maximumf %so_far, %element : f32
      %twice = arith.maximumf %once, %element : f32
      linalg.yield %twice : f32
    }
  %doubled = arith.addf %y, %y : tensor<5xf32>
  return %pooled, %doubled : tensor<3x2xf32>, tensor<5xf32>
}
"""


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_ops_that_are_left_to_iree(target):
    x, y = rows_of("float32", 6)[::3].reshape(1, 9, 6, 1), specials("float32")[3:8]
    x[0, 0, 3:] = 1
    kernel, windows = build(LEFT_TO_IREE, target), x.reshape(3, 3, 2, 3)
    pooled, doubled = kernel(windows, y)
    assert not kernel.manifest.direct
    np.testing.assert_array_equal(pooled, windows.max((1, 3)))
    assert doubled.tobytes() == (y + y).tobytes()


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_irees_own_gpu_code_tests_for_nan(target):
    found = find_target(target)
    code = "\n".join(assembly(lowered(LEFT_TO_IREE, None, found).text, found))
    assert any(each in code for each in ("setp.nan.f32", "setp.num.f32", "v_cmp_u_f32", "v_cmp_o_f32"))


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942", CUDA])
def test_long_integer_sums_do_not_wrap(target):
    x = np.full((2, 70_000, 1), -128, np.int8)
    problem = ck.Conv(x=x.shape, dy=x.shape, filter_size=1, layout="NWC", dtype="int8")
    result = build(problem, target)(x, x)
    assert (result.dtype, result.item()) == (np.int64, x.size * 128**2)


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_integer_gemms_widen_with_their_depth(target):
    a = np.full((1, 140_000), -128, np.int8)
    for depth, dtype in ((131_071, np.int32), (140_000, np.int64)):
        (listed,) = ck.grouped_gemm([a[:, :depth]], [a[:, :depth].T], target=target)
        ragged = ck.grouped_gemm(a[:, :depth], a[:, :depth].T, offsets=[depth], target=target)
        assert listed.dtype == ragged.dtype == dtype and listed.item() == ragged.item() == depth * 128**2
    short = ck.compile(ck.GroupedGemm(a=(1, 64), b=(64, 1), offsets=(1,), dtype="int8"), target=target)
    with pytest.raises(ck.ArgumentError, match="K=140000 could overflow"):
        short(a, a.T.copy(), np.array([140_000], np.int32))


def test_integer_reductions_widen_with_their_length():
    x = np.full((128, 3, 224, 224), 120, np.int8)
    assert (ck.reduce(x, op="mean"), ck.reduce(x), ck.reduce(x[0]).dtype) == (120, 120 * x.size, np.int32)
    assert ck.reduce(np.array([2**62, 2**62, -(2**62), 7])) == 2**62 + 7
    assert ck.reduce(np.full(3, -(2**62))) == -(2**63) and ck.reduce(np.full(4, 2**62), op="mean") == 2.0**62


def test_the_callers_thread_keeps_its_own_mode():
    assert ck.reduce(np.full(4, 1e-310)) == 4e-310 and np.float64(1e-310) * 2 == 2e-310


@pytest.mark.parametrize("compute_dtype", [None, "bf16x3"])
@pytest.mark.parametrize("target", ["sm_90a", NVIDIA])
def test_f32_in_pieces_gives_the_products_of_infinities_and_of_the_largest_numbers(target, compute_dtype):
    def in_pieces(spec, found):
        return next(each for each in tiled.candidates(spec, found, 99) if "products" in each.schedules[0].instruction)

    largest = 3.402e38  # Rounded to bf16, it would be infinite.
    factors = np.array([np.inf, -np.inf, np.nan, 0, 1, -1 + 2**-20, 0.3, -1e-20, largest, -largest], np.float32)
    a, b = np.zeros((64, 8), np.float32), np.zeros((1, 8, 64), np.float32)
    a[:10, 3], b[0, 3, :8] = factors, factors[:8]
    problem = ck.GroupedGemm(a=a.shape, b=b.shape, offsets=(1,), dtype="float32", compute_dtype=compute_dtype)
    kernel = build(problem, target, plan_for=in_pieces)
    result = run(kernel, problem, [a, b, np.array([64], np.int32)])
    with np.errstate(all="ignore"):
        expected = np.outer(a[:, 3].astype(np.float64), b[0, 3])
    np.testing.assert_allclose(result, expected, rtol=2**-13 if compute_dtype else 2**-21, atol=1e-38)
    if compute_dtype is None:  # Subnormal factors keep every bit, beside those that would overflow if scaled up.
        a[:6, 3] = b[0, 3, :6] = [1e-45, -1.234567e-38, 7.654321e-36, 1e15, 1.7e19, -3e35]
        with np.errstate(all="ignore"):
            expected = np.outer(a[:, 3].astype(np.float64), b[0, 3]).astype(np.float32)
        result = run(kernel, problem, [a, b, np.array([64], np.int32)])
        np.testing.assert_allclose(result, expected, rtol=2**-21, atol=2e-45)
