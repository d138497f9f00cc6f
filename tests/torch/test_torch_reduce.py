"""Reductions as PyTorch operators."""

from functools import partial

import pytest

import ckiree as ck

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")

AXES = (0, 2)
REFERENCES = {
    "sum": lambda x: x.sum(AXES),
    "mean": lambda x: x.mean(AXES),
    "prod": lambda x: x.prod(2).prod(0),
    "min": lambda x: x.amin(AXES),
    "max": lambda x: x.amax(AXES),
    "absmax": lambda x: x.abs().amax(AXES),
    "norm1": lambda x: x.abs().sum(AXES),
    "norm2": lambda x: torch.linalg.vector_norm(x, dim=AXES),
    "sum_squares": lambda x: x.square().sum(AXES),
}


def values(device="cpu"):
    return torch.randn(2, 3, 4, dtype=torch.float64, device=device)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("op", REFERENCES)
def test_gradients(agree, op):
    function = partial(ckt.reduce, axis=(-1, 0), op=op)
    agree(function, REFERENCES[op], values())
    assert torch.autograd.gradcheck(function, values().requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, values().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("op", ["prod", "norm2"])
def test_gradients_at_zeros(agree, op):
    x = values()
    x[:, 0], x[1, 1, 2] = 0, 0
    agree(partial(ckt.reduce, axis=AXES, op=op), REFERENCES[op], x)


def test_the_first_of_equal_extremes_takes_the_gradient(device):
    x = torch.zeros_like(values(device))
    x[0, :, 3] = x[1, :, 0] = 1
    largest, indices = ckt.reduce(x.requires_grad_(), AXES, "max", keepdims=True, return_indices=True)
    assert largest.tolist() == [[[1]] * 3] and indices.tolist() == [[[3]] * 3]
    largest.sum().backward()
    assert x.grad.nonzero().tolist() == [[0, row, 3] for row in range(3)] and x.grad.sum() == 3


def test_all_axes_into_a_wider_type(agree):
    found = agree(partial(ckt.reduce, out_dtype=torch.float32), torch.sum, values().half(), tolerance=1e-3)
    assert [each.dtype for each in found] == [torch.float32, torch.float16]


def test_opcheck():
    x = values().requires_grad_()
    torch.library.opcheck(torch.ops.ckiree.reduce, (x, AXES, "norm2", "propagate", None))
    torch.library.opcheck(torch.ops.ckiree.reduce_with_indices, (x, AXES, "max", "propagate", None))


def test_compiles_into_one_graph(agree):
    ops = ("mean", "prod", "absmax")

    def function(x):
        return torch.stack([ckt.reduce(x, AXES, op) for op in ops])

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    agree(compiled, lambda x: torch.stack([REFERENCES[op](x) for op in ops]), values())


@pytest.mark.parametrize(
    "options, message",
    [({"axis": 3}, "must name axes"), ({"axis": (0, -3)}, "twice"), ({"op": "median"}, "must be one of")],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ck.ArgumentError, match=message):
        ckt.reduce(values(), **options)


def test_variance_and_mean(agree, device):
    x = torch.randn(5, 7, 6, device=device)
    agree(lambda x: torch.stack(ckt.reduce(x, 1, "var_mean")), lambda x: torch.stack(torch.var_mean(x, 1, False)), x)
