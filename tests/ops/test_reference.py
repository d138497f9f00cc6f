"""The references against PyTorch and worked answers, and the check against planted faults."""

import numpy as np
import pytest

import ckiree as ck
from ckiree.ops.reference import mismatch, reference, rounded
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem, gemm_problem

WINDOW = dict(groups=3, batch=2, k=2, c=4, filter=(3, 2), input=(9, 6), stride=(2, 1), dilation=(1, 2), padding=1)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "GNHWC", "NHWGC", "NGCHW"])
def test_the_three_directions_are_adjoint(layout):
    fwd, data, weight = (
        conv_problem(direction=each, layout=layout, **WINDOW | {"padding": ((2, 0), (0, 1))})
        for each in ("fwd", "bwd_data", "bwd_weight")
    )
    (x, w), (dy, _) = sample_inputs(fwd, integers=True), sample_inputs(data, 1, integers=True)
    product = (reference(fwd, x, w) * dy).sum()
    assert product == (reference(data, dy, w) * x).sum() == (reference(weight, x, dy) * w).sum() != 0


def test_convolution_agrees_with_pytorch(torch):
    problem = conv_problem(direction="fwd", layout="NCHW", dtype="float64", bias=True, activation="gelu", **WINDOW)
    inputs = sample_inputs(problem)
    expected = torch.nn.functional.conv2d(*map(torch.from_numpy, inputs), (2, 1), 1, (1, 2), 3)
    np.testing.assert_allclose(reference(problem, *inputs), torch.nn.functional.gelu(expected), atol=1e-13)


def test_offsets_are_clamped_and_wild_gathers_read_zeros():
    problem = ck.GroupedGemm(a=(2, 1), b=(3, 1, 1), offsets=(3,), gather=(5,), bias=(3, 1), scale_a=(2,))
    a, b, bias = np.array([[1.0], [2.0]]), np.reshape([10.0, 20, 30], (3, 1, 1)), np.array([[0.5], [0.25], [0.125]])
    result = reference(problem, a, b, np.array([2, -7, 4]), np.array([1, -1, 0, 2, 0]), bias, np.array([1.0, 3.0]))
    assert result.ravel().tolist() == [60.5, 0.5, 30.125, 0.125, 0]


def test_skipping_nan():
    x = np.array([[np.nan, np.nan], [np.nan, -np.inf], [2, 2]])
    values, indices = reference(ck.Reduce(x=x.shape, axis=1, op="max", nan="skip", return_indices=True), x)
    np.testing.assert_array_equal(values, [np.nan, -np.inf, 2])
    assert indices.tolist() == [0, 1, 0]


def test_integers_round_to_even_and_saturate():
    assert rounded([0.5, 1.5, -2.5, 300, -300], "int8").tolist() == [0, 2, -2, 127, -128]
    assert rounded(np.array([2**62 + 1]), "int64").tolist() == [2**62 + 1]


@pytest.mark.parametrize(
    "problem",
    [
        gemm_problem(form="ragged_m", mnk=[(40, 16, 64)], groups=3, activation="swiglu", bias=True),
        conv_problem(direction="bwd_weight", dtype="bfloat16", **WINDOW),
        ck.Reduce(x=(4, 100), axis=1),
        ck.Reduce(x=(4, 100), axis=1, dtype="int8"),
    ],
)
def test_the_check_finds_one_wrong_last_bit(problem):
    inputs = sample_inputs(problem)
    result = rounded(reference(problem, *inputs), problem.out_dtype)
    assert mismatch(problem, result, *inputs) is None
    largest = np.unravel_index(abs(result).argmax(), result.shape)
    result.view(f"u{result.itemsize}")[largest] += 2 if result.dtype.kind != "i" else 1
    assert mismatch(problem, result, *inputs).startswith("1 of")


def test_the_check_finds_a_nan_and_a_lost_term_in_a_long_sum():
    problem = gemm_problem(mnk=[(4, 4, 20000)], dtype="float32")
    (a,), (b,) = sample_inputs(problem)
    assert mismatch(problem, [a @ b], [a], [b]) is None
    assert mismatch(problem, [a[:, 1:] @ b[1:]], [a], [b])
    assert mismatch(problem, [a @ b * np.float32("nan")], [a], [b])
