import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded(torch):
    torch.manual_seed(0)


@pytest.fixture
def agree(torch):
    """Checks a function's result and gradients against a reference's, which runs in float64 on the CPU."""

    def check(function, reference, *inputs, tolerance=1e-4):
        ours = [each.detach().requires_grad_() for each in inputs]
        exact = [each.detach().cpu().double().requires_grad_() for each in inputs]
        result, expected = function(*ours), reference(*exact)
        seed = torch.randn(result.shape).to(result.dtype)
        found = [result, *torch.autograd.grad(result, ours, seed.to(result.device))]
        wanted = [expected, *torch.autograd.grad(expected, exact, seed.double())]
        for mine, theirs in zip(found, wanted):
            scale = theirs.abs().max().item() if theirs.numel() else 0
            torch.testing.assert_close(mine.cpu().double(), theirs, rtol=0, atol=tolerance * scale)
        return found

    return check


@pytest.fixture(autouse=True)
def as_imported(torch):
    """No test meets another's `enable()` or report."""
    ckt = pytest.importorskip("ckiree.torch")
    ckt.report(clear=True)
    yield
    ckt.disable()


@pytest.fixture(params=["enable", "convert"])
def on_ours(request):
    """Takes a model onto our kernels, in each of the two ways."""
    ckt = pytest.importorskip("ckiree.torch")
    return ckt.convert if request.param == "convert" else lambda model: ckt.enable() or model
