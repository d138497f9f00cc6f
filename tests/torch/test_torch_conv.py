"""Convolutions as PyTorch operators. The tests share few problems, since each one compiles three kernels."""

from functools import partial

import pytest

import ckiree as ck

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
F = torch.nn.functional

WINDOW = {"stride": (2, 1), "padding": (1, 0), "groups": 2}
ours, stock = partial(ckt.conv2d, **WINDOW), partial(F.conv2d, **WINDOW)


def operands(device="cpu", dtype=torch.float64, memory_format=torch.channels_last, batch=2):
    x, w = (torch.randn(shape).to(memory_format=memory_format) for shape in [(batch, 4, 5, 4), (6, 2, 3, 2)])
    return [each.to(device, dtype).requires_grad_() for each in (x, w, torch.randn(6))]


def test_importing_ckiree_does_not_import_torch(python):
    assert python("import sys, ckiree; print('torch' in sys.modules)") == "False"


def test_results_and_gradients_are_channels_last(agree, device):
    for each in agree(ours, stock, *operands(device, torch.float32))[:3]:
        assert each.is_contiguous(memory_format=torch.channels_last)


def test_either_operand_makes_the_result_channels_last(agree):
    x, w, bias = operands()
    for pair in [(x.contiguous(), w), (x, w.contiguous()), (torch.cat([x, x], 1)[:, :4], w.contiguous())]:
        assert agree(ours, stock, *pair, bias)[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv1d_without_a_batch_and_with_uneven_same_padding(agree, device):
    x, w = torch.randn(9, 3, device=device).T, torch.randn(2, 3, 4, device=device)
    window = {"padding": "same", "dilation": [3]}
    assert agree(partial(ckt.conv1d, **window), partial(F.conv1d, **window), x, w)[0].is_contiguous()


def test_conv3d_with_valid_padding(agree, device):
    x, w = torch.randn(1, 2, 3, 4, 5, device=device), torch.randn(3, 2, 2, 1, 2, device=device)
    window = {"padding": "valid", "stride": 2}
    assert agree(partial(ckt.conv3d, **window), partial(F.conv3d, **window), x, w)[0].is_contiguous()


def test_conv_transpose2d(agree, device):
    x, w, _ = operands(device)
    dy, bias = stock(x, w).detach(), torch.randn(4).to(x)
    found = agree(partial(ckt.conv_transpose2d, **WINDOW), partial(F.conv_transpose2d, **WINDOW), dy, w, bias)
    assert found[0].stride() == F.conv_transpose2d(dy, w, bias, **WINDOW).stride()


@pytest.mark.parametrize(
    "rank, window",
    [(1, {"dilation": 4, "padding": 1, "output_padding": 3}), (3, {"stride": 2, "output_padding": (1, 0, 1)})],
)
def test_transposed_without_a_batch(rank, window, device):
    x, w, bias = (torch.randn(shape).double() for shape in [(2, *[3] * rank), (2, 3, *[2] * rank), (3,)])
    found = getattr(ckt, f"conv_transpose{rank}d")(*(each.to(device) for each in (x, w, bias)), **window)
    torch.testing.assert_close(found.cpu(), getattr(F, f"conv_transpose{rank}d")(x, w, bias, **window))


@pytest.mark.parametrize("window", [{"output_padding": 1}, {"output_padding": -1}, {"padding": 3}])
def test_mistakes_in_a_transposed_convolution_are_named(window):
    with pytest.raises(ck.ArgumentError, match=f"^{next(iter(window))}="):
        ckt.conv_transpose1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2), **window)


def test_an_empty_batch_gives_zero_gradients(agree):
    agree(ours, stock, *operands(batch=0))


def test_first_and_second_derivatives():
    assert torch.autograd.gradcheck(ours, operands(), fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, operands(), fast_mode=True)


@pytest.mark.parametrize("name", ["conv_fwd", "conv_transpose", "conv_bwd_data", "conv_bwd_weight"])
def test_opcheck(name):
    x, w, bias = operands()
    dy = stock(x, w).detach().requires_grad_()
    leading = {
        "conv_fwd": (x, w, bias),
        "conv_transpose": (dy, w, bias.detach()[:4].clone().requires_grad_(), (5, 4)),
        "conv_bwd_data": (dy, w, (5, 4)),
        "conv_bwd_weight": (x, dy, (3, 2)),
    }[name]
    torch.library.opcheck(getattr(torch.ops.ckiree, name), (*leading, (2, 1), (1, 0), (1, 0), (1, 1), 2, True))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_meta_tensors_get_pytorchs_shape_and_strides(memory_format):
    result = ours(*operands("meta", memory_format=memory_format))
    expected = stock(*operands(memory_format=memory_format))
    assert (result.shape, result.stride()) == (expected.shape, expected.stride())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_into_one_graph(agree, dynamic):
    compiled = torch.compile(lambda *tensors: ours(*tensors), fullgraph=True, backend="aot_eager", dynamic=dynamic)
    agree(compiled, stock, *operands())


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(agree, device, compiled):
    def lowered(*tensors):
        with torch.autocast(device, torch.bfloat16):
            return ours(*tensors)

    function = torch.compile(lowered, fullgraph=True, backend="aot_eager") if compiled else lowered
    found = agree(function, stock, *operands(device, torch.float32), tolerance=2e-2)
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * 3
    assert lowered(*operands(device)).dtype == torch.float64


def test_autocast_around_backward_alone_loses_no_precision():
    x, w = torch.randn(1, 2, 3, 4, 5, requires_grad=True), torch.randn(3, 2, 2, 1, 2)
    loss = ckt.conv3d(x, w, stride=2).sum()
    (expected,) = torch.autograd.grad(loss, x, retain_graph=True)
    with torch.autocast("cpu"):
        assert torch.autograd.grad(loss, x)[0].equal(expected)


def test_the_result_may_be_changed_in_place(agree):
    agree(lambda *tensors: ours(*tensors).relu_(), lambda *tensors: stock(*tensors).relu(), *operands())


def test_gradients_that_have_no_memory(agree):
    agree(lambda *tensors: ours(*tensors).sgn(), lambda *tensors: stock(*tensors).sgn(), *operands())
    x, w = torch.randn(1, 2, 3, 4, 5, requires_grad=True), torch.randn(3, 2, 2, 1, 2)
    seeds = torch.randn(2, 1, 3, 1, 2, 2)
    found = torch.autograd.grad(ckt.conv3d(x, w, stride=2), x, seeds, is_grads_batched=True)
    expected = torch.autograd.grad(F.conv3d(x.double(), w.double(), stride=2), x, seeds.double(), is_grads_batched=True)
    torch.testing.assert_close(found, expected)


def test_forward_mode_is_refused():
    x, w, _ = (each.detach() for each in operands())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ck.ArgumentError, match="forward-mode"):
        ours(x, w)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"padding": "same", "stride": 2}, "stride of 1"),
        ({"padding": "full"}, "'same', 'valid'"),
        ({"padding": -1}, "padding"),
        ({"stride": (1, 1, 1)}, "each of 2 spatial axes"),
        ({"stride": 0}, "stride holds 0"),
        ({"dilation": 4}, "does not fit"),
        ({"groups": 1}, "groups"),
        ({"input": torch.ones(4, 5)}, "3 or 4 axes"),
        ({"input": torch.ones(2, 4, 5, 4)}, "one type"),
        ({"input": torch.ones(2, 4, 5, 4, dtype=torch.int8)}, "torch.int8"),
        ({"bias": torch.ones(2, 3)}, "one axis"),
        ({"bias": torch.ones(5)}, "bias has shape"),
    ],
)
def test_mistakes_are_named(change, message):
    x, w, _ = operands()
    with pytest.raises(ck.CkireeError, match=message):
        ckt.conv2d(**{"input": x, "weight": w, "groups": 2} | change)
