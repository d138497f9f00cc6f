"""Grouped matrix products as PyTorch operators."""

from functools import partial

import pytest

import ckiree as ck

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
F = torch.nn.functional

ENDS = [3, 3, 9]  # An empty group, and two spare rows out of eleven.
GATHER = [4, 0, 4, -1, 2, 2, 5, 4, 1, 0, 2]  # Row 3 is never read, and two indices are out of range.
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: z.clamp(min=0),
    "gelu": lambda z: z * torch.special.ndtr(z),
    "silu": lambda z: z * z.sigmoid(),
    "swiglu": lambda z: z[:, :3] * z[:, :3].sigmoid() * z[:, 3:],
}


def random(*shapes, device="cpu", dtype=torch.float64):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def integers(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def spans(ends=ENDS):
    return [slice(start, end) for start, end in zip([0, *ends], ends)]


def ragged_m(a, b, bias=None, activation=None):
    parts = [a[rows] @ b[group] + (0 if bias is None else bias[group]) for group, rows in enumerate(spans())]
    return F.pad(ACTIVATIONS[activation](torch.cat(parts)), (0, 0, 0, len(a) - ENDS[-1]))


def fused(a, b, bias, activation="swiglu"):
    offs, gather = integers(ENDS, a.device), integers(GATHER, a.device)
    return ckt.grouped_mm(a, b, offs=offs, bias=bias, activation=activation, gather=gather)


def fused_reference(a, b, bias, activation="swiglu"):
    rows = torch.stack([a[row] if 0 <= row < len(a) else torch.zeros_like(a[0]) for row in GATHER])
    return ragged_m(rows, b, bias, activation)


fused_operands = partial(random, (5, 4), (3, 4, 6), (3, 6))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "shapes, reference",
    [
        ([(11, 4), (3, 4, 6)], ragged_m),
        ([(4, 11), (11, 6)], lambda a, b: torch.stack([a[:, part] @ b[part] for part in spans()])),
        (
            [(3, 6, 4), (4, 11)],
            lambda a, b: F.pad(torch.cat([a[g] @ b[:, n] for g, n in enumerate(spans())], 1), (0, 2)),
        ),
    ],
    ids=["m", "k", "n"],
)
def test_the_offsets_divide_any_axis(agree, shapes, reference):
    assert agree(partial(ckt.grouped_mm, offs=integers(ENDS)), reference, *random(*shapes))[0].is_contiguous()


def test_a_batch_with_one_bias_for_all_groups(agree):
    operands = random((3, 2, 4), (3, 4, 6), (6,))
    agree(lambda a, b, bias: ckt.grouped_mm(a, b, bias=bias), lambda a, b, bias: a @ b + bias, *operands)


def test_transposed_weights_get_a_gradient_in_their_layout(agree):
    a, weights = random((11, 4), (3, 6, 4))
    assert agree(partial(ckt.grouped_mm, offs=integers(ENDS)), ragged_m, a, weights.mT)[2].mT.is_contiguous()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_of_the_fused_forms(agree, activation):
    agree(partial(fused, activation=activation), partial(fused_reference, activation=activation), *fused_operands())


def test_without_gradients_the_activation_is_fused():
    a, b, bias = fused_operands()
    with torch.no_grad():
        torch.testing.assert_close(fused(a, b, bias), fused_reference(a, b, bias))
    result = torch.ops.ckiree.grouped_gemm(a, b, integers(ENDS), bias, integers(GATHER), "swiglu", None)
    with pytest.raises(ck.ArgumentError, match="was fused"):
        result.sum().backward()


def test_first_and_second_derivatives():
    assert torch.autograd.gradcheck(fused, fused_operands(), fast_mode=True)
    assert torch.autograd.gradgradcheck(fused, fused_operands(), fast_mode=True)


def test_nan_in_spare_rows_reaches_no_gradient():
    a, b, bias = random((11, 4), (3, 4, 6), (3, 6))
    spare = torch.zeros(11, 1).index_fill(0, torch.tensor([9, 10]), torch.nan)
    result = ckt.grouped_mm(a + spare, b, integers(ENDS), bias)
    found = torch.autograd.grad(result, (a, b, bias), torch.ones_like(result) + spare)
    torch.testing.assert_close(found, torch.autograd.grad(ragged_m(a, b, bias).sum(), (a, b, bias)))


def test_no_rows_give_zero_gradients():
    operands = a, b, bias = fused_operands()
    result = ckt.grouped_mm(a, b, integers([0, 0, 0]), bias, gather=integers([]))
    assert result.shape == (0, 6)
    assert not any(each.any() for each in torch.autograd.grad(result.sum(), operands))


def test_the_scatter_add_is_repeatable_and_sums_in_float32(device):
    rows, index = torch.randn(4096, 32).bfloat16(), torch.randint(8, (4096,))
    first, second = (torch.ops.ckiree.scatter_add_rows(rows.to(device), index.to(device), 8) for _ in range(2))
    assert first.equal(second)
    exact = torch.zeros(8, 32).double().index_add(0, index, rows.double())
    torch.testing.assert_close(first.cpu().double(), exact, rtol=2**-8, atol=1e-3)


def test_opcheck():
    a, b, bias = fused_operands()
    operators, gather = torch.ops.ckiree, integers(GATHER)
    torch.library.opcheck(operators.grouped_gemm, (a, b, integers(ENDS), bias, gather, None, None))
    torch.library.opcheck(operators.grouped_gemm, (*random((4, 11), (11, 6)), integers(ENDS), None, None, None, None))
    torch.library.opcheck(operators.gather_rows, (a, gather))
    torch.library.opcheck(operators.scatter_add_rows, (*random((11, 4)), gather, 5))


def test_compiles_into_one_graph(agree):
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager", dynamic=True)
    agree(compiled, fused_reference, *fused_operands())


def test_autocast(agree, device):
    operands = fused_operands(device=device, dtype=torch.float32)
    found = agree(torch.autocast(device, torch.bfloat16)(fused), fused_reference, *operands, tolerance=3e-2)
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * 3


def test_a_wider_result(agree):
    function = partial(ckt.grouped_mm, offs=integers(ENDS), out_dtype=torch.float32)
    found = agree(function, ragged_m, *random((11, 4), (3, 4, 6), dtype=torch.bfloat16), tolerance=2e-2)
    assert [each.dtype for each in found] == [torch.float32] + [torch.bfloat16] * 2


@pytest.mark.parametrize(
    "shapes, options, message",
    [
        ([(11, 5), (3, 4, 6)], {}, r"\[M, K\]"),
        ([(11, 4), (3, 4, 6)], {"offs": None}, "offs must be given"),
        ([(3, 2, 4), (3, 4, 6)], {}, "only then"),
        ([(2, 2, 4), (3, 4, 6)], {"offs": None}, "2 groups"),
        ([(11, 4), (3, 4, 6)], {"offs": integers([3, 2, 9])}, "must not decrease"),
        ([(11, 4), (3, 4, 6)], {"activation": "tanh"}, "one of relu"),
        ([(11, 4), (3, 4, 6)], {"bias": torch.ones(11, 6)}, "bias has shape"),
        ([(4, 11), (11, 6)], {"activation": "relu"}, "need mat_b"),
        ([(4, 11), (11, 6)], {"gather": integers([0])}, "gather needs"),
        ([(3, 6, 4), (4, 11)], {"bias": torch.ones(11)}, "need mat_b"),
    ],
)
def test_mistakes_are_named(shapes, options, message):
    with pytest.raises(ck.ArgumentError, match=message):
        ckt.grouped_mm(*random(*shapes), **{"offs": integers(ENDS)} | options)


def test_scatter_add_rows(device, agree):
    index = torch.tensor([2, 0, -1, 2, 4, 2**40, 2, 3])
    chosen = (index == torch.arange(4)[:, None]).double()
    matrix = torch.randn(8, 5, device=device)
    agree(lambda each: ckt.scatter_add_rows(each, index, rows=4), lambda each: chosen @ each, matrix)
    with pytest.raises(ck.ArgumentError, match=r"matrix is \(8, 5\), index \(7,\)"):
        ckt.scatter_add_rows(matrix, index[1:], 4)
