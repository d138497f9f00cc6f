"""What docs/limits.md states: the limits, and costs that grow in proportion below them."""

import cProfile
import pstats
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import ckiree as ck
from ckiree import compilation
from ckiree.limits import LARGEST_SIZE, MOST_LISTED
from ckiree.lowering.targets import find_target
from ckiree.ops.reference import check, mismatch, reference
from ckiree.ops.samples import sample_inputs
from ckiree.tools import running
from ckiree.tools.miopen.grammar import parse_file
from ckiree.tools.problems import conv_problem, gemm_problem
from ckiree.tools.reading import read_array, read_json, read_text
from ckiree.tuning import representative

TOO_LONG = LARGEST_SIZE + 8
TOO_MANY = [(8, 8)] * (MOST_LISTED + 1)
TOO_MANY_ARRAYS = [np.ones((8, 8), np.float16)] * len(TOO_MANY)


def huge(*shape):
    """An array that takes no memory until it is copied."""
    return np.broadcast_to(np.float16(1), shape)


@contextmanager
def peak_bytes():
    peak = []
    tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ck.reduce(huge(*[4] * 13)), "13 axes; the most is 12"),
        (lambda: ck.reduce(huge(2**25, 2**25)), "at most 281474976710656 elements"),
        (lambda: ck.Reduce(x=(0, 2**30, 2**30, 2**30)), "at most 281474976710656 elements"),
        (lambda: ck.Reduce(x=(2**70,)), "the shape of x"),
        (lambda: ck.reduce(huge(3), alpha=10**400), "alpha is too large"),
        (lambda: ck.grouped_gemm([huge(TOO_LONG, 8)], [huge(8, 8)]), "from 0 to 2147482624"),
        (lambda: ck.grouped_gemm(huge(8, TOO_LONG), huge(TOO_LONG, 8), offsets=[1]), "from 0 to 2147482624"),
        (lambda: ck.grouped_gemm(huge(TOO_LONG, 8), huge(1, 8, 8), offsets=[1], gather=[0]), "the shape of a"),
        (lambda: ck.grouped_gemm(huge(2**30, 8), huge(8, 2**30), offsets=[1]), "the result has shape"),
        (lambda: ck.grouped_gemm([huge(8, 8)], [huge(8, 8)], split_k=1025), "from 1 to 1024"),
        (lambda: ck.GroupedGemm(a=(8, 8), b=(TOO_LONG, 8, 8), offsets=(TOO_LONG,)), "the shape of offsets"),
        (lambda: ck.GroupedGemm(a=TOO_MANY, b=TOO_MANY), "the length of a is 1048577; the most is 1048576"),
        (lambda: ck.grouped_gemm(TOO_MANY_ARRAYS, TOO_MANY_ARRAYS), "the length of a is 1048577"),
        (lambda: ck.conv_fwd(huge(2**11, 2**10, 2**10, 1), huge(1, 1, 1, 1)), "pixels .* at most 2147482624"),
        (lambda: ck.conv_fwd(huge(1, 4, 4, 1), huge(1, 1, 1, 1), padding=2**15), "pixels .* at most 2147482624"),
        (lambda: ck.conv_fwd(huge(1, 4, 2**30), huge(1, 3, 2**30)), "taps x channels"),
        (lambda: ck.Tile(m_per_block=65537), "from 1 to 65536"),
    ],
)
def test_a_limit_is_refused_before_anything_is_allocated(call, words):
    with pytest.raises(ck.ArgumentError, match=words):
        call()  # This does the imports.
    with peak_bytes() as peak:
        pytest.raises(ck.ArgumentError, call)
    assert peak[0] < 1 << 20


@pytest.mark.parametrize("form", ["list", "ragged_m"])
def test_a_kernel_refuses_run_time_sizes_past_the_limit(form):
    kernel = ck.compile(gemm_problem(form=form, mnk=[(8, 8, 8)], groups=1))
    a, b = huge(TOO_LONG, 8), huge(1, 8, 8)
    with pytest.raises(ck.ArgumentError, match="2147482624"):
        kernel([a.T[:0]], [a[:, :0]]) if form == "list" else kernel(a, b, [1])


@pytest.mark.parametrize(
    ("read", "size"),
    [(ck.load, 2**30), (read_text, 2**30), (read_json, 2**26), (lambda path: read_array(path, "int8"), 2**42)],
    ids=["artifact", "text", "json", "array"],
)
def test_a_large_file_is_refused_unread(tmp_path, read, size):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(size + 1)
    with peak_bytes() as peak, pytest.raises(ck.ArgumentError, match="sparse is larger than"):
        read(tmp_path / "sparse")
    assert peak[0] < 1 << 20


def test_a_log_may_have_a_million_lines():
    assert parse_file("conv" + "\n" * 1_000_000, "log", {})[0][0].count == 1
    with pytest.raises(ck.ArgumentError, match="1000001 lines; the most is 1000000"):
        parse_file("\n" * 1_000_000 + "conv", "log", {})


@pytest.mark.parametrize(
    "problem",
    [
        lambda: representative(gemm_problem(form="ragged_m", mnk=[(LARGEST_SIZE, 8, 8)], groups=500_000)),
        lambda: ck.Conv(direction="bwd_data", dy=(1, 1, 1, 8), w=(8, 3, 3, 8), input_size=5, stride=2**30),
        lambda: ck.Reduce(x=(2**33,)),
    ],
    ids=["rows", "stride", "reduction"],
)
def test_sizes_within_the_limits_are_scheduled(problem):
    assert compilation.lowered(problem(), None, find_target("h100")).manifest.direct


@pytest.mark.parametrize(
    "make",
    [
        lambda: ck.Reduce(x={"a": 1}),
        lambda: ck.Reduce(x=(2,), op=np.ones(3)),
        lambda: ck.Reduce(x=(2,), keepdims="false"),
        lambda: ck.Reduce(x=ck.ArrayType((2, 3), order={})),
        lambda: ck.Reduce(x=ck.ArrayType((2, 3), order=(0.0, 1.0))),
        lambda: ck.Tile(pipeline=np.ones(3)),
        lambda: ck.Tile.parse(3),
        lambda: conv_problem(direction="fwd", groups="2", batch=1, k=2**30, c=1, filter=[1], input=[1]),
    ],
)
def test_a_value_of_the_wrong_kind_is_one_of_our_errors(make):
    with peak_bytes() as peak:
        pytest.raises(ck.CkireeError, make)
    assert peak[0] < 1 << 20


def conv(direction, **sizes):
    usual = dict(groups=2, batch=2, k=4, c=4, filter=(3, 3), input=(24, 24), padding=1)
    return conv_problem(direction=direction, **usual | sizes)


GROWING = {
    "listed groups": lambda n: gemm_problem(mnk=[(8, 8, 8)], groups=20 * n),
    "ragged groups": lambda n: gemm_problem(form="ragged_k", mnk=[(8, 8, 800 * n)], groups=100 * n),
    "gathered rows": lambda n: gemm_problem(form="ragged_m", mnk=[(900 * n, 16, 8)], groups=4, tokens=300 * n),
    "images": lambda n: conv("bwd_weight", batch=4 * n),
    "convolution groups": lambda n: conv("bwd_data", groups=4 * n),
    "reduced elements": lambda n: ck.Reduce(x=(8, 9000 * n), axis=1, op="max", return_indices=True),
}


@pytest.mark.parametrize("name", GROWING)
def test_ten_times_the_size_costs_at_most_ten_times_as_much(name):
    """From lowering to the check against NumPy. Python's calls stand for its time, as they are the same on each run."""

    def cost(problem):
        ck.compile(problem)
        with cProfile.Profile() as profile:
            compilation.lowered(problem, None, find_target("cpu"))
            assert running.trial(problem, None, "cpu", check=mismatch, clock=None).record["valid"]
        with peak_bytes() as peak:
            running.trial(problem, None, "cpu", check=mismatch, clock=None)
        return np.array([pstats.Stats(profile).total_calls, peak[0]])

    assert max(cost(GROWING[name](10)) / cost(GROWING[name](1))) < 11


@pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weight"])
def test_the_reference_takes_no_memory_for_padding(direction):
    problem = conv(direction, input=(5, 5), stride=1000, padding=1000)
    inputs = sample_inputs(problem)
    with peak_bytes() as peak:
        assert reference(problem, *inputs).any()
    assert peak[0] < 1 << 20
    check(problem, ck.compile(problem)(*inputs), *inputs)


def test_a_wrong_element_is_found_in_any_piece_of_a_large_result():
    problem = ck.Reduce(x=(300, 700, 1), axis=2)
    x, result = np.ones((300, 700, 1), np.float16), np.ones((300, 700), np.float16, order="F")
    result[299, 699] = result[100, 5] = 2
    assert mismatch(problem, result, x).startswith("2 of 210000 elements of result 0 are wrong; [100, 5] is 2.0, not 1")
