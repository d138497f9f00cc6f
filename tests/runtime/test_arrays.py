"""Every kind of host array, on the CPU and copied to a GPU."""

import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import ckiree as ck
from ckiree.runtime.spaces import overlap

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=TARGETS)
def row_sums(request):
    return ck.compile(ck.Reduce(x=(4, 6), axis=1, dtype="float32"), target=request.param)


def table():
    return np.arange(24, dtype=np.float32).reshape(4, 6)


def at_byte_offset(array, offset):
    moved = np.zeros(array.nbytes + offset, np.uint8)[offset:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    array.flags.writeable = False
    return array


WRITABLE = {
    "misaligned": lambda array: at_byte_offset(array, 4),
    "odd address": lambda array: at_byte_offset(array, 1),
    "byte-swapped": lambda array: array.astype(">f4"),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
}


class Foreign:
    """An array of a library that offers only DLPack."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(source):
        return Foreign(source)


@pytest.mark.parametrize("form", [*WRITABLE, "read-only"])
def test_any_input(row_sums, form):
    assert row_sums(WRITABLE.get(form, read_only)(table())).tolist() == [15, 51, 87, 123]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", WRITABLE)
def test_any_out_keeps_its_old_values_for_beta(form, target):
    out = WRITABLE[form](np.arange(4, dtype=np.float32))
    assert ck.reduce(table(), axis=1, out=out, beta=100, target=target) is out
    assert out.tolist() == [15, 151, 287, 423]


def test_out_may_overlap_the_input(row_sums):
    x = table()
    assert row_sums(x, out=x.reshape(-1)[20:]).tolist() == [15, 51, 87, 123]


def test_a_warm_call_is_checked_like_the_first(row_sums):
    x, out = table(), np.empty(4, np.float32)
    assert row_sums(x, out=out).tolist() == [15, 51, 87, 123]
    assert row_sums(at_byte_offset(x, 4), out=out).tolist() == [15, 51, 87, 123]
    assert row_sums(x, out=x.reshape(-1)[20:]).tolist() == [15, 51, 87, 123]
    with pytest.raises(ck.ArgumentError, match="read-only"):
        row_sums(x, out=read_only(out))
    a, b = np.ones((4, 8), np.float32), np.ones((2, 8, 8), np.float32)
    assert ck.grouped_gemm(a, b, offsets=np.array([1, 3]))[:, 0].tolist() == [8, 8, 8, 0]
    with pytest.raises(ck.ArgumentError, match=r"offsets\[1\] is 5"):
        ck.grouped_gemm(a, b, offsets=np.array([1, 5]))


def test_aligned_arrays_are_not_copied():
    a, b, ends = np.ones((64, 4096), np.float32), np.ones((4096, 16), np.float32), np.array([64])
    calls = [
        lambda: ck.grouped_gemm([a, a[:8]], [b, b])[1],
        lambda: ck.grouped_gemm([a], [b], out=[np.empty((64, 16), np.float32)])[0],
        lambda: ck.grouped_gemm(a, b[None], offsets=ends),
        lambda: ck.reduce(a.T, axis=0),
        lambda: ck.conv_fwd(a[None], a[:2, None]),
    ]
    for call in calls:
        call()
        tracemalloc.start()
        result, (_, peak) = call(), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert (result == 4096).all() and peak < a.nbytes / 16


def test_out_must_be_writable(row_sums):
    with pytest.raises(ck.ArgumentError, match="read-only"):
        row_sums(table(), out=read_only(np.zeros(4, np.float32)))
    with pytest.raises(ck.ArgumentError, match="broadcast"):
        row_sums(table(), out=np.lib.stride_tricks.as_strided(np.zeros(4, np.float32), strides=(0,)))


def test_overlap_counts_only_shared_bytes_between_the_two_sides():
    assert overlap([(0, 100), (10, 5)], [(99, 1)])
    assert not overlap([(0, 10), (5, 5), (22, 0)], [(10, 20), (15, 1)])


def test_no_result_is_stale(row_sums):
    x, out = np.ones((4, 6), np.float32), np.empty(4, np.float32)
    first = row_sums(x)
    assert row_sums(x, out=out).tolist() == [6] * 4
    x += 1
    assert row_sums(x, out=out).tolist() == [12] * 4
    assert first.tolist() == [6] * 4


@pytest.mark.parametrize("target", TARGETS)
def test_bfloat16_keeps_its_bits(target):
    x = np.array([[1], [-2.5], [3.140625], [2.0**100]], ml_dtypes.bfloat16)
    result = ck.reduce(x, axis=1, op="max", target=target)
    assert result.dtype == x.dtype
    assert result.view(np.uint16).tolist() == [0x3F80, 0xC020, 0x4049, 0x7180]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float32"])
def test_pytorch_tensors_give_pytorch_tensors(torch, dtype):
    x = torch.tensor([[1, 3], [-2, -4.0]], requires_grad=True).to(getattr(torch, dtype))
    values, indices = ck.reduce(x, axis=1, op="max", return_indices=True)
    assert (values.dtype, values.float().tolist(), indices.tolist()) == (x.dtype, [3, -2], [1, 0])
    out = torch.empty(2, dtype=x.dtype)
    assert ck.reduce(x, axis=1, op="max", return_indices=True, out=out)[0] is out
    assert out.float().tolist() == [3, -2]


def test_dlpack_offsets_and_strides():
    x = table()
    for view in (x[1:], x[:, ::2], x.T):
        result = ck.reduce(Foreign(view), axis=1)
        assert isinstance(result, Foreign)
        assert np.from_dlpack(result).tolist() == view.sum(axis=1).tolist()
    values, indices = ck.reduce(Foreign(x), axis=1, op="max", return_indices=True)
    assert (np.from_dlpack(values).tolist(), np.from_dlpack(indices).tolist()) == ([5, 11, 17, 23], [5] * 4)


def test_threads_share_a_kernel(row_sums):
    right = []

    def work(value):
        right.append(all(row_sums(np.full((4, 6), value, np.float32))[3] == 6 * value for _ in range(100)))

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [True] * 4


def test_a_kernel_checks_its_arguments(row_sums):
    assert row_sums(x=table())[0] == 15
    with pytest.raises(ck.ArgumentError, match=r"x has shape \[6, 4\]; it must be \[4, 6\]"):
        row_sums(table().T)
    with pytest.raises(ck.DTypeError, match="x is float64; it must be float32"):
        row_sums(np.ones((4, 6)))
    with pytest.raises(ck.ArgumentError, match="takes x, but was given 2 arrays"):
        row_sums(table(), table())


def test_an_aligned_list_kernel_refuses_other_sizes():
    kernel = ck.compile(ck.GroupedGemm(a=[(8, 8)], b=[(8, 8)]))
    ones = [np.ones((3, 16), np.float16)] * 2
    assert [each.tolist() for each in kernel(ones, [np.ones((16, 8), np.float16)] * 2)] == [[[16] * 8] * 3] * 2
    with pytest.raises(ck.ArgumentError, match="group 0 has N=3, .* aligned=False"):
        kernel(ones, [each.T for each in ones])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_whose_values_are_not_in_their_memory(torch, device):
    ones = torch.ones(4, 8, device=device)
    negated, zeros = torch._neg_view(ones), torch._efficientzerotensor((4, 8), device=device)
    assert [ck.reduce(x, axis=1).tolist() for x in (ones, negated, zeros)] == [[8] * 4, [-8] * 4, [0] * 4]
    with pytest.raises(ck.ArgumentError, match="negated view"):
        ck.reduce(ones, axis=0, out=negated[0])
