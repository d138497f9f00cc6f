"""PyTorch's precision settings, old and new, and what is left to PyTorch at each."""

from types import SimpleNamespace

import pytest

from ckiree.ops.problem import ArrayType

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
conv_problems = pytest.importorskip("ckiree.torch.conv_problems")
conv_problem, Layer, Window = conv_problems.conv_problem, conv_problems.Layer, conv_problems.Window
matmul_compute_dtype = pytest.importorskip("ckiree.torch.precision").matmul_compute_dtype
why_slower = pytest.importorskip("ckiree.torch.routing").why_slower
F, cudnn, matmul = torch.nn.functional, torch.backends.cudnn, torch.backends.cuda.matmul

pytestmark = pytest.mark.filterwarnings("ignore:Please use the new API")


@pytest.fixture(autouse=True)
def default_settings():
    yield
    torch.set_float32_matmul_precision("highest")
    cudnn.enabled = cudnn.allow_tf32 = True


def problem(channels=64, dtype="float32", driver="cuda", taps=3, channels_last=False, batch=64):
    operands = [ArrayType((batch, max(channels, 64), 8000), dtype), ArrayType((64, channels, taps), dtype)]
    window = (1,), (0,), (0,), (1,), max(64 // channels, 1), channels_last
    return conv_problem("fwd", operands, None, window, SimpleNamespace(driver=driver))


def compute_dtype(*arguments, **keywords):
    return problem(*arguments, **keywords).compute_dtype


def test_which_kinds_of_layer_a_gpu_leaves_to_pytorch():
    def reason(*arguments, target="sm_90a", **keywords):
        return why_slower(problem(*arguments, **keywords), SimpleNamespace(target=lambda: target))

    assert "TF32" in reason(80, channels_last=True) and "TF32" in reason(target="sm_80")
    assert reason(80) is reason(16) is reason(80, taps=1) is reason(channels_last=True) is None
    assert reason(4) is reason(dtype="bfloat16") is reason(dtype="bfloat16", taps=1) is None
    assert reason(2, batch=1) is reason(taps=1, batch=1) is None
    assert "Hopper" in reason(dtype="bfloat16", target="sm_80") and not reason(16, "bfloat16", target="sm_80")
    cudnn.allow_tf32 = False
    assert "float64" in reason(dtype="float64") and reason() is reason(32) is None


def test_a_brief_call_is_served_since_handing_it_on_would_cost_more():
    window = Window((1, 1), (0, 0), (0, 0), (1, 1), 1, False)
    brief, long = (
        Layer((n, 256, 56, 56), (64, 256, 1, 1), torch.float32, torch.device("cpu"), False, window) for n in (8, 64)
    )
    assert brief.is_brief and not long.is_brief and brief.kind != long.kind
    assert why_slower(problem(80, channels_last=True), SimpleNamespace(target=lambda: "sm_90a"), is_brief=True) is None


def test_by_default_only_wide_float32_layers_on_nvidia_gpus_take_tf32():
    assert compute_dtype() == "tf32_rounded"
    assert compute_dtype(1) is compute_dtype(dtype="float64") is compute_dtype(driver="local-task") is None


@pytest.mark.parametrize(
    "owner, name, value",
    [(cudnn, "allow_tf32", False), (cudnn.conv, "fp32_precision", "ieee"), (cudnn, "enabled", False)],
)
def test_each_way_to_refuse_tf32_for_convolutions(owner, name, value):
    setattr(owner, name, value)
    assert compute_dtype() is None


@pytest.mark.parametrize(
    "allow",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(matmul, "allow_tf32", True),
        lambda: setattr(matmul, "fp32_precision", "tf32"),
    ],
)
def test_each_way_to_allow_tf32_for_matrix_products(allow):
    on_gpu = SimpleNamespace(dtype=torch.float32, is_cuda=True)
    assert matmul_compute_dtype(on_gpu) is None
    allow()
    assert matmul_compute_dtype(on_gpu) == "tf32_rounded" and matmul_compute_dtype(torch.ones(1)) is None


def errors(convolve, x, w, dy):
    def results(convolve, x, w):
        y = convolve(x := x.clone().requires_grad_(), w := w.clone().requires_grad_(), padding=1, groups=groups)
        return y, *torch.autograd.grad(y, (x, w), dy.to(y.dtype))

    groups = x.shape[1] // w.shape[1]
    pairs = zip(results(convolve, x, w), results(F.conv2d, x.double(), w.double()))
    return [((found - exact).norm() / exact.norm()).item() for found, exact in pairs]


def operands(groups):
    return [
        torch.randn(shape, device="cuda")
        for shape in [(16, 128, 28, 28), (128, 128 // groups, 3, 3), (16, 128, 28, 28)]
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 8, 128])
def test_a_models_errors_are_no_greater_than_pytorchs(groups, on_ours):
    class Calls(torch.nn.Module):
        def forward(self, *arguments, **keywords):
            return F.conv2d(*arguments, **keywords)

    tensors = operands(groups)
    for cudnn.allow_tf32 in (True, False):
        ckt.disable()
        stock = errors(F.conv2d, *tensors)
        for ours, theirs in zip(errors(on_ours(Calls()), *tensors), stock):
            assert ours <= max(1.01 * theirs, 2e-6)  # Below that, the order of a float32 sum decides.


@pytest.mark.gpu
@pytest.mark.nvidia
def test_the_functions_follow_a_change_of_setting():
    tensors = operands(1)
    for cudnn.allow_tf32 in (True, False, True):
        assert all((2e-6 < each < 3.5e-4) if cudnn.allow_tf32 else each < 2e-6 for each in errors(ckt.conv2d, *tensors))
    a, b = torch.randn(2, 1024, 1024, device="cuda"), torch.randn(2, 1024, 1024, device="cuda")
    for setting, least, most in [("high", 2e-6, 3.5e-4), ("highest", 0, 1e-6)]:
        torch.set_float32_matmul_precision(setting)
        exact = a.double() @ b.double()
        assert least < (ckt.grouped_mm(a, b) - exact).norm() / exact.norm() < most
