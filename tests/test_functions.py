"""The public functions on host arrays: how arrays and options become problems. tests/ops checks the arithmetic."""

import numpy as np
import pytest

import ckiree as ck
from ckiree import inference
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs, sample_out
from ckiree.runtime.arguments import Arguments
from ckiree.tools.problems import conv_problem, function_call, gemm_problem
from ckiree.tuning import representative

WINDOW = dict(groups=2, batch=2, k=4, c=3, filter=(3, 3), input=(6, 5), padding=1)
RANDOM = np.random.default_rng(0)


def whole(*shape):
    return RANDOM.integers(-2, 3, shape).astype(np.float32)


def inferred(infer, listed=False, **inputs):
    return infer(Arguments(inputs, None, listed), out_dtype=None)


@pytest.mark.parametrize(
    "problem",
    [
        gemm_problem(mnk=[(5, 6, 7), (0, 4, 3), (3, 2, 0)], bias=True, scales="row", beta=0.5),
        gemm_problem(form="ragged_m", mnk=[(20, 16, 8)], groups=3, tokens=7, activation="swiglu", dtype="bfloat16"),
        gemm_problem(form="ragged_k", mnk=[(6, 8, 21)], groups=3, scales="tensor", dtype="fp8"),
        conv_problem(direction="fwd", bias=True, activation="relu", **WINDOW),
        conv_problem(direction="bwd_data", layout="NCHW", stride=2, **WINDOW),
        conv_problem(direction="bwd_weight", layout="GNHWC", out_dtype="float32", alpha=2, beta=1, **WINDOW),
        ck.Reduce(x=(3, 4, 5), axis=(0, 2), op="absmax", return_indices=True, keepdims=True, beta=2),
    ],
    ids=lambda problem: problem.kind,
)
def test_each_function_passes_its_options_on(problem):
    inputs = sample_inputs(problem)
    check(problem, function_call(problem, inputs, out=sample_out(problem))(), *inputs, out=sample_out(problem))


def test_importing_loads_neither_pytorch_nor_the_compiler(python):
    assert python("import sys, ckiree; print({'torch', 'iree.compiler'} & set(sys.modules))") == "set()"


def test_new_sizes_keep_the_problem():
    def ragged(rows):
        return inferred(inference.gemm_problem, a=whole(rows, 8), b=whole(2, 8, 8), offsets=[0, rows])

    def listed(*sizes):
        return inferred(inference.gemm_problem, True, a=[whole(m, 8) for m in sizes], b=[whole(8, 8) for _ in sizes])

    assert len(set(map(representative, [ragged(0), ragged(1), ragged(50)]))) == 1
    assert representative(listed(3)) == representative(listed(5, 1, 9))


def test_permuted_arrays_become_orders():
    problem = inferred(inference.gemm_problem, a=whole(4, 8), b=whole(2, 6, 8).mT, offsets=[1, 4])
    assert (problem.a.order, problem.b.order) == ((0, 1), (0, 2, 1))
    assert inferred(inference.reduce_problem, x=whole(1, 5, 1).T).x.order == (0, 1, 2)


def test_a_list_takes_any_strides_and_mixed_layouts():
    a, b = [whole(9, 9)[1:6, 2:5], whole(4, 7).T, whole(6, 4)[::-2]], [whole(3, 5), whole(8, 4).T, whole(4, 6)[:, ::2]]
    surroundings = [np.full((12, 12), np.nan, np.float32) for _ in a]
    out = [each[1 : 1 + len(left), 1 : 1 + right.shape[1]] for each, left, right in zip(surroundings, a, b)]
    assert all(result is given for result, given in zip(ck.grouped_gemm(a, b, out=out), out))
    for left, right, result, around in zip(a, b, out, surroundings):
        np.testing.assert_array_equal(result, left @ right)
        assert np.count_nonzero(~np.isnan(around)) == result.size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_list_that_comes_again_is_checked_again(torch, device):
    def verify(a, b, **out):
        expected = [left @ right for left, right in zip(a, b)]
        for _ in range(1 if out.get("out") is a else 3):
            torch.testing.assert_close(ck.grouped_gemm(a, b, **out), expected, rtol=0, atol=0)

    def matrices(*shapes):
        return [torch.randint(-2, 3, shape, device=device).float() for shape in shapes]

    a, b, out = (matrices((8, 8), (8, 8)) for _ in range(3))
    verify(a, b)
    verify(a, b, out=out)
    verify([a[0], a[1].T], b)
    verify([a[0], torch._neg_view(a[1])], b)
    verify([a[0], matrices((65,))[0][1:].view(8, 8)], b)
    verify([a[0], a[1][:5]], b)
    verify(a, b, out=a)
    b[1].untyped_storage().resize_(0)
    with pytest.raises(ck.ArgumentError, match="storage"):
        ck.grouped_gemm(a, b)


def test_offsets_and_scales_may_be_numbers():
    a, b = whole(5, 4), whole(2, 4, 4)
    result = ck.grouped_gemm(a, b, offsets=[2, 4], scale_a=0.5)
    np.testing.assert_array_equal(result, np.vstack([a[:2] @ b[0], a[2:4] @ b[1], np.zeros((1, 4))]) / 2)


def test_empty_problems():
    assert ck.grouped_gemm(whole(0, 4), whole(2, 4, 4), offsets=[0, 0]).shape == (0, 4)
    assert ck.grouped_gemm(whole(0, 3).T, whole(0, 2), offsets=[0, 0]).tolist() == [[[0] * 2] * 3] * 2
    assert ck.grouped_gemm([whole(0, 4)], [whole(4, 4)])[0].shape == (0, 4)
    assert ck.grouped_gemm([whole(1, 0)], [whole(0, 4)])[0].tolist() == [[0] * 4]
    assert ck.reduce(whole(2, 0), axis=1).tolist() == [0, 0]


def test_a_convolution_follows_its_operands_memory_format(torch):
    x, w = torch.from_numpy(whole(2, 4, 5, 5)), torch.from_numpy(whole(4, 1, 3, 3))
    for memory_format in (torch.contiguous_format, torch.channels_last):
        y = ck.conv_fwd(x.contiguous(memory_format=memory_format), w, groups=4, padding=[1, 1], layout="NCHW")
        assert y.is_contiguous(memory_format=memory_format)
        assert torch.equal(y, torch.nn.functional.conv2d(x, w, padding=1, groups=4))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ck.reduce([1.0]), TypeError, "x is a list"),
        (lambda: ck.reduce(np.ones(3, np.complex64)), TypeError, "complex64"),
        (lambda: ck.reduce(whole(3), axis=1), ValueError, "axis"),
        (lambda: ck.reduce(whole(3), target="sm_7"), ValueError, "sm_90a"),
        (lambda: ck.reduce(whole(3), tile=ck.Tile()), ValueError, "ReduceTile"),
        (lambda: ck.reduce(whole(3), tile={"block_size": 64}), ValueError, "dict"),
        (lambda: ck.reduce(whole(3), beta=1), ValueError, "out must be given"),
        (lambda: ck.reduce(whole(3), out=whole(2)), ValueError, "out has shape"),
        (lambda: ck.reduce(whole(3), out=whole(), out_dtype="f16"), TypeError, "out is float32"),
        (lambda: ck.grouped_gemm(whole(4, 4), whole(4, 4)), ValueError, "without offsets"),
        (lambda: ck.grouped_gemm([], []), ValueError, "an array for each group"),
        (lambda: ck.grouped_gemm([whole(4, 4)], [whole(5, 4)]), ValueError, r"a\[0\]"),
        (lambda: ck.grouped_gemm([whole(4, 4)], [whole(4, 4)], out=[whole(4, 3)]), ValueError, r"out\[0\]"),
        (lambda: ck.grouped_gemm(whole(4, 4), whole(2, 4, 4), offsets=[3, 2]), ValueError, r"offsets\[1\] is 2"),
        (lambda: ck.grouped_gemm(whole(4, 4), whole(2, 4, 4), offsets=[3, 5]), ValueError, "from 0 to 4"),
        (lambda: ck.grouped_gemm(whole(4, 4), whole(2, 4, 4), offsets=[1.5, 2]), TypeError, "offsets"),
        (lambda: ck.conv_fwd(whole(1, 4, 4, 3), whole(2, 3, 3, 2)), ValueError, "w has shape"),
        (lambda: ck.conv_fwd(whole(1, 4, 4, 3), whole(2, 3, 3, 3), strides=2), TypeError, "strides"),
        (lambda: ck.compile((3, 4)), TypeError, "problem is a tuple"),
        (lambda: ck.compile("func.func @main("), ValueError, "not valid MLIR"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert "\n" not in str(caught.value)


def test_the_scales_of_a_float64_problem_stay_float64():
    a = np.ones((1, 1))
    assert ck.grouped_gemm(a, a[None], offsets=[1], scale_a=0.1).item() == 0.1
    assert ck.grouped_gemm([a], [a], scale_b=[0.1])[0].item() == 0.1


@pytest.mark.parametrize("dtype, value", [("bool", 1), ("uint8", 200), ("int16", -30000), ("int64", 2**40)])
def test_masks_and_counts_are_summed(dtype, value):
    x = np.full(700, value, dtype)
    assert (ck.reduce(x), ck.reduce(x).dtype, ck.reduce(x, op="max").dtype) == (700 * value, np.int64, dtype)


def test_describe_prints_the_operands_type():
    assert "dtype: float32" in ck.compile(ck.Reduce(x=ck.ArrayType((4,), "f32"))).describe()
