import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ckiree as ck
from ckiree.ops.problem import FLOATS, FP8, ArrayType
from ckiree.ops.reduce.problem import EXTREMES, OPS
from ckiree.ops.reference import check
from tests.lowering.reducing import build, everywhere, result, run, verify

CK_CASES = json.loads((Path(__file__).parents[1] / "data/reduce_cases.json").read_text())
DTYPES = (*FLOATS, "int8", "int32")
LAYOUTS = [((5, 48), 1), ((19, 48), 0), ((3, 37, 5), (0, 2))]


@pytest.mark.sampled(6)
@everywhere
@pytest.mark.parametrize("case", CK_CASES, ids=lambda case: f"{case['shape']}{case['axes']}")
def test_ck_cases(case, target):
    shape = case["shape"]
    if target not in ("cpu", "cuda") and np.prod(shape) > 10**6:  # The emulator takes a second for each million.
        shape = [shape[0] // 16, *shape[1:]]
    verify(ck.Reduce(x=shape, axis=case["axes"], out_dtype="float32"), target, integers=True, lockstep=True)


@pytest.mark.sampled(6)
@everywhere
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPS)
def test_every_op_and_type(op, dtype, target):
    if target == "cpu" and dtype in FP8[1:] and op != "max":
        pytest.skip("a compile is slow, and these types differ from the first fp8 only in their conversion")
    turn = OPS.index(op) + DTYPES.index(dtype)
    shape, axis = LAYOUTS[turn % len(LAYOUTS)]
    indices = op in EXTREMES and turn % 2 == 0
    verify(ck.Reduce(x=shape, axis=axis, op=op, dtype=dtype, return_indices=indices), target)


@everywhere
@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_number(dtype, target):
    x = np.arange(257).astype(np.uint8).view(dtype)
    for each in (x[:-1], x) if target != "cpu" else (x,):
        np.testing.assert_array_equal(result(each, target, axis=()), each.astype(np.float32))


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize("op, nan", [("max", "propagate"), ("min", "skip")])
@pytest.mark.parametrize("order, axis", [((0, 1, 2), (1, 2)), ((1, 2, 0), (1, 2)), ((0, 2, 1), (1, 2))])
def test_ties_and_nans(order, axis, op, nan, target):
    problem = ck.Reduce(x=ArrayType((8, 30, 67), "float32", order), axis=axis, op=op, nan=nan, return_indices=True)
    x = np.empty([problem.x.shape[each] for each in order], np.float32).transpose(np.argsort(order))
    x[...] = np.random.default_rng(0).integers(-40, 40, x.shape)
    x[0], x[1], x[2], x[3] = np.nan, -np.inf, np.inf, 0.0
    x[3, 0, 0], x[4, 0, 0], x[5, 20, 5], x[5, 7, 60], x[6, -1, -1] = -0.0, np.nan, np.nan, np.nan, np.nan
    x[7, :-1], x[7, -1] = np.nan, np.inf
    verify(problem, target, x=x)


@pytest.mark.sampled(3)
@everywhere
@pytest.mark.parametrize(
    "options",
    [
        {"x": (), "op": "norm1"},
        {"x": (0, 3), "axis": 1},
        {"x": (4, 0, 3), "axis": 1, "op": "prod"},
        {"x": (2, 1, 3, 2, 2, 1, 3, 2, 2, 3, 1, 4), "axis": (0, 3, 4, 7, -1), "keepdims": True},
        {"x": (40, 24), "axis": 0, "alpha": 0.5, "beta": -2, "out_dtype": "bfloat16"},
        {"x": (3, 90_001), "axis": 1, "op": "absmax", "return_indices": True, "beta": 1},
        {"x": (60_001, 3), "axis": 0, "op": "mean", "dtype": "int8"},
    ],
    ids=str,
)
def test_unusual_problems(options, target):
    verify(ck.Reduce(**options), target, lockstep=True)


@everywhere
def test_partial_results_are_wide(target):
    assert result(np.repeat(np.float16([1, -1]), 2**19), target) == 0
    assert result(np.ones(70000, np.float16), target, op="mean") == 1
    assert result(np.ones(4096, ml_dtypes.bfloat16), target) == 4096


@everywhere
def test_whole_arrays(target):
    assert result(np.full((2048, 1024), 2.0**-10, np.float16), target, keepdims=True) == [[2048]]
    assert result(np.ones(1000003, np.float32), target) == 1000003


@everywhere
def test_bfloat16_keeps_its_range(target):
    x = np.array([[1], [-2.5], [3.140625], [2.0**100]], ml_dtypes.bfloat16)
    assert result(x, target, axis=1, op="max").view(np.uint16).tolist() == [0x3F80, 0xC020, 0x4049, 0x7180]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape, axis", [((2**24,), 0), ((2**20, 16), 0), ((64, 2**18), 1), ((2**12, 2**12), 0)])
def test_long_sums_are_as_accurate_as_pairwise_ones(shape, axis, target):
    """Equal terms round the same way every time, so one running sum of these is off by up to a tenth."""
    total = result(np.full(shape, 0.1, np.float32), target, axis=axis)
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], rtol=1e-6)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_run_gives_the_same_bits(target):
    x = np.random.default_rng(0).standard_normal((200_000, 5), np.float32)
    problem = ck.Reduce(x=x.shape, axis=0, dtype="float32")
    first, *others = (run(build(problem, target), problem, x) for _ in range(4))
    check(problem, first, x)
    assert all(each.tobytes() == first.tobytes() for each in others)


@pytest.mark.gpu
def test_more_than_32_bits_of_elements(torch):
    rows, columns = 65537, 32771
    x = torch.zeros((rows, columns), dtype=torch.int8, device="cuda")
    x[-1, -2], x[1, 0] = 7, 3
    value, index = ck.reduce(x, op="max", return_indices=True)
    assert (value.item(), index.item()) == (7, rows * columns - 2)
    assert ck.reduce(x, axis=0)[[0, 1, -2]].tolist() == [3, 0, 7]
    assert ck.reduce(x, axis=1)[[0, 1, -1]].tolist() == [0, 3, 7]
    assert ck.reduce(x, axis=(), op="max")[-1, -3:].tolist() == [0, 7, 0]


@everywhere
@pytest.mark.parametrize("dtype, mean, axis", [("float32", 1e3, 0), ("float64", 1e9, 1)])
def test_variance_beside_a_large_mean(dtype, mean, axis, target):
    x = (np.random.default_rng(0).standard_normal((300, 24)) + mean).astype(dtype)
    x[0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = (x.astype(np.float64) - mean).var(axis), x.astype(np.float64).mean(axis)
    kernel = build(ck.Reduce(x=x.shape, axis=axis, op="var_mean", dtype=dtype), target)
    for found, wanted in zip(kernel(x, out=tuple(np.full(each.shape, -1, dtype) for each in expected)), expected):
        np.testing.assert_allclose(found, wanted, 2e-7 if dtype == "float32" else 1e-13)


def test_variance_of_integers():
    verify(ck.Reduce(x=(3, 37, 5), axis=(0, 2), op="var", dtype="uint8", alpha=1.5, keepdims=True), "cpu")
    with pytest.raises(ck.ArgumentError, match="no value over the empty axes"):
        ck.Reduce(x=(3, 0), axis=1, op="var")
