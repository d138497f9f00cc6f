"""Lists of tensors that come again take a shortcut, which must keep every check."""

import pytest

import ckiree as ck
from ckiree.runtime import caller

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
ROWS = [8, 0, 3, 8, 5, 0, 1, 8, 2]


@pytest.fixture
def matrices(torch, device):
    def make(rows, columns=None):
        return [torch.randint(-2, 3, shape, device=device).float() for shape in zip(rows, columns or [8] * len(rows))]

    return make


@pytest.fixture
def verify(torch):
    def run(a, b, out=None, times=3):
        expected = [left @ right for left, right in zip(a, b)]
        for _ in range(times):
            results = ck.grouped_gemm(a, b, out=out)
            assert len(results) == len(a) and all(map(torch.equal, results, expected))
        return results

    return run


@pytest.mark.parametrize("has_out", [False, True])
def test_empty_groups_and_shared_matrices_take_the_shortcut(has_out, matrices, verify, monkeypatch):
    def operands():
        return matrices(ROWS), matrices([8] * 3) * 3, matrices(ROWS) if has_out else None

    verify(*(first := operands()))
    with monkeypatch.context() as patch:
        patch.setattr(caller, "has_memory", None)  # Only the long way asks.
        verify(*operands())
    a, b, out = first
    verify(a, [b[0].T, *b[1:]], out)


@pytest.mark.parametrize("widths", [[8] * 9, [8, 4, 12] * 3])
def test_results_are_tensors_of_their_own(widths, matrices, verify):
    depths = [4, 8, 12] * 3
    first, *others = verify(matrices(ROWS, depths), matrices(depths, widths))
    first.zero_()
    assert all(each.is_contiguous() and each._base is None and not each._version for each in others)


def test_out_is_marked_and_may_overlap_at_new_addresses(matrices, verify):
    a, b, out = (matrices([8, 8]) for _ in range(3))
    verify(a, b, out)
    assert [each._version for each in out] == [3, 3]
    verify(a, b, [out[0], a[0][:]], times=1)
    verify(a, b, [b[1][:], out[1]], times=1)


def test_a_missing_address_is_refused_unless_the_group_is_empty(torch, matrices, verify):
    a, b = matrices([8, 0]), matrices([8, 8])
    verify(a, b)
    with pytest.raises(ck.CkireeError, match="without dense memory"):
        ck.grouped_gemm([a[0], torch._to_functional_tensor(a[1])], b)
    b[1].untyped_storage().resize_(0)
    with pytest.raises(ck.ArgumentError, match="storage"):
        ck.grouped_gemm(a, b)


def test_an_empty_out_is_refused(matrices):
    with pytest.raises(ck.ArgumentError, match="out is empty"):
        ck.grouped_gemm(matrices([8]), matrices([8]), out=[])


def test_compiled_code_may_call_it(torch, matrices):
    first = torch.compile(lambda a, b: ck.grouped_gemm(a, b)[0] + 1, backend="eager")
    for _ in range(2):
        a, b = matrices([8]), matrices([8])
        assert first(a, b).equal(a[0] @ b[0] + 1)
