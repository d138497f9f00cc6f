"""The kernels of `ops.rows`, against NumPy in float64."""

import numpy as np
import pytest

from ckiree.compilation import linalg
from ckiree.ops.rows.problem import Rows
from tests.lowering.running import build, spread

TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-12}
SIZES = {"bf16": ("bfloat16", 48), "odd": ("float16", 7), "f32": ("float32", 6), "f64": ("float64", 1)}


def check(op, case, target, inputs, expected):
    dtype, columns = case
    kernel = build(linalg(Rows(op=op, columns=columns, dtype=dtype)), target)
    assert [each["schedule"] for each in kernel.manifest.schedules] == ["Vectors"]
    result = kernel(*inputs, out=np.full(expected.shape, np.nan, dtype))
    np.testing.assert_allclose(result.astype(float), expected, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype] / 8)


def matrix(case, rows, width=1, seed=0):
    return (3 * np.random.default_rng(seed).standard_normal((rows, width * case[1]))).astype(case[0])


@spread(SIZES)
def test_gather(case, target):
    x, index = matrix(case, 5), np.array([4, 0, -1, 5, 2**40, 2, 2] * 40)
    x[0] = np.nan
    check("gather", case, target, [x, index], np.array([x[i] if 0 <= i < 5 else x[1] * 0 for i in index], float))


@spread(SIZES)
def test_sum(case, target):
    x, index, ends = matrix(case, 90), np.random.default_rng(1).permutation(90), np.array([0, 1, 1, 70, 83])
    expected = np.array([x[part].astype(float).sum(0) for part in np.split(index, ends)[:-1]])
    check("sum", case, target, [x, index, ends], expected)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("op", ["swiglu", "swiglu_gradient"])
@spread(SIZES)
def test_swiglu(op, case, target):
    x, dy = matrix(case, 70, 2), matrix(case, 70, seed=1)
    x[:2, 0] = -200, 200
    gate, up = np.split(x.astype(float), 2, axis=1)
    logistic = 1 / (1 + np.exp(-gate))
    if op == "swiglu":
        check(op, case, target, [x], gate * logistic * up)
    else:
        slopes = np.stack([up * logistic * (1 + gate * (1 - logistic)), gate * logistic], 1)
        check(op, case, target, [x, dy], slopes * dy.astype(float)[:, None])
