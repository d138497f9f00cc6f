"""Whole models on our kernels."""

import copy
import itertools
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ckiree as ck
from ckiree import compilation

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
nn = torch.nn


def network():
    # Both convolutions are one problem, so they share their kernels.
    first, second = (nn.Conv2d(4, 4, 3, padding=1, groups=2) for _ in range(2))
    return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.Flatten(), nn.Linear(100, 3))


def losses(model, x, labels):
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(8):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def test_the_loss_curve_agrees_with_pytorch(device):
    stock, x, labels = network(), torch.randn(4, 4, 5, 5), torch.randint(3, (4,))
    converted = ckt.convert(copy.deepcopy(stock)).to(device)
    expected = losses(stock.double(), x.double(), labels)
    assert losses(converted, x.to(device), labels.to(device)) == pytest.approx(expected, rel=1e-4)
    assert "ckiree" in converted[0](x.to(device)).grad_fn.name()


def test_an_example_compiles_every_kernel_elsewhere_and_changes_nothing(device, monkeypatch):
    layers = [
        nn.Conv2d(3, 6, 3, stride=2),
        nn.BatchNorm2d(6),
        nn.Dropout(),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(6, 5, 1),
    ]
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    x = torch.randn(3, 3, 9, 7, device=device)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    monkeypatch.setattr(compilation, "_lowered", None)  # This process can no longer compile.
    with torch.autocast(device, torch.bfloat16):
        ckt.convert(model, x)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert torch.get_rng_state().equal(random)
        model(x).sum().backward()
    assert model[-1].bias.grad.tolist() == [3] * 5


def test_a_script_without_a_main_guard_runs_once_and_shows_one_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("CKIREE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(ckt.__file__).parents[2]))
    (script := tmp_path / "train.py").write_text(
        "import torch, ckiree.progress, ckiree.torch\n"
        "ckiree.progress._QUIET_SECONDS = 0\n"
        "ckiree.torch.enable()\n"
        "weight = torch.ones(2, 2, 3)\n"
        "print(torch.conv1d(torch.conv1d(torch.ones(1, 2, 7), weight, stride=2), weight).unique().item())\n"
    )
    done = subprocess.run([sys.executable, "-W", "error", script], capture_output=True, timeout=120)
    assert done.stdout == b"36.0\n" and b"2/2" in done.stderr and b"\n" not in done.stderr


def test_parameters_state_and_hooks_are_kept():
    model, calls = network(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    parameters, names = list(model.parameters()), list(model.state_dict())
    assert ckt.convert(ckt.convert(model)) is model
    assert type(model[0]) is type(model[2]) is ckt.Conv2d
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == names
    model.load_state_dict(network().state_dict())
    model(torch.randn(4, 4, 5, 5))
    assert calls == [1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_and_has_its_own_weights(duplicate):
    model, x = ckt.convert(network()), torch.randn(4, 4, 5, 5)
    twin = duplicate(model)
    assert type(twin[0]) is ckt.Conv2d and twin(x).equal(model(x))
    nn.init.zeros_(twin[0].weight)
    assert not twin(x).equal(model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_served_is_named(caplog):
    layers = {"complex": nn.Conv2d(2, 2, 1, dtype=torch.complex64), "scripted": torch.jit.script(nn.Conv1d(2, 2, 1))}
    ckt.convert(nn.ModuleDict(layers | {"plain": nn.Conv1d(2, 2, 1)}))
    first, second = caplog.messages
    assert "torch.complex64" in first and "'complex'" in first and "TorchScript" in second and "'scripted'" in second


def test_other_models_are_not_touched():
    ckt.convert(network())
    assert network()[0](torch.randn(4, 4, 5, 5)).grad_fn.name() == "ConvolutionBackward0"


def test_a_parametrization_can_be_taken_off_again():
    stock = nn.utils.parametrizations.weight_norm(network()[0])
    ours = ckt.convert(copy.deepcopy(stock))
    assert isinstance(ours, ckt.Conv2d) and not isinstance(stock, ckt.Conv2d)
    assert type(nn.utils.parametrize.remove_parametrizations(ours, "weight")) is ckt.Conv2d


TABLE = {2: nn.functional.conv2d}


class Helper:
    def __call__(self, x):
        return self.blur(x)

    def blur(self, x):
        return torch.conv_transpose1d(x, x)


@pytest.mark.parametrize(
    "forward, expected",
    [
        (lambda self, x: TABLE[2](x, x), True),
        (lambda self, x: getattr(nn.functional, f"conv{x.dim() - 2}d")(x, x), True),
        (lambda self, x: self.function(x, x), True),
        (lambda self, x: self.helper(x), True),
        (lambda self, x: Helper.blur(None, x), True),
        (torch.no_grad()(lambda self, x: [nn.functional.conv1d(each, x) for each in x]), True),
        (lambda self, x: self.conv1d(x).relu(), False),
        (lambda self, x: torch.nn.functional.conv1d(self.conv1d(x), x), True),
    ],
)
def test_only_modules_that_may_call_a_convolution_function_pay_for_redirection(forward, expected):
    module = (kind := type("Block", (nn.Module,), {"forward": forward}))()
    module.function, module.helper, module.conv1d = partial(torch.conv3d, stride=2), Helper(), nn.Conv1d(1, 1, 1)
    assert (type(ckt.convert(module)) is not kind) == expected
    assert type(module).__name__ == "Block" and type(module) is type(ckt.convert(copy.deepcopy(module)))


def test_a_module_of_a_type_that_we_lack_runs_on_pytorch():
    module, x = ckt.Conv1d(2, 2, 3, dtype=torch.complex64), torch.randn(1, 2, 5, dtype=torch.complex64)
    assert module(x).equal(nn.functional.conv1d(x, module.weight, module.bias))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    stock, x = nn.Conv1d(2, 2, 4, padding="same", padding_mode=mode).double(), torch.randn(1, 2, 5).double()
    torch.testing.assert_close(ckt.convert(copy.deepcopy(stock))(x), stock(x))


@pytest.mark.parametrize("last_weights", [False, True])
@pytest.mark.parametrize("rank, taps, groups", [(1, 3, 1), (2, 1, 1), (2, 3, 4), (3, 1, 1)])
def test_results_have_pytorchs_memory_format_for_every_input_layout(rank, taps, groups, last_weights, device):
    stock = getattr(nn, f"Conv{rank}d")(4, 4, taps, groups=groups, device=device)
    if last_weights:
        stock.weight.data = stock.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
    ours, shape = ckt.convert(copy.deepcopy(stock)), (2, 4, 5, 6, 3)[: rank + 2]
    for order in itertools.permutations(range(rank + 2)):
        x = torch.empty_permuted(shape, order, device=device).fill_(1)
        with torch.no_grad():
            layouts = [[n for n, size in zip(y.stride(), y.shape) if size > 1] for y in (ours(x), stock(x))]
        assert layouts[0] == layouts[1], order


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_example_inputs_serve_any_model_that_runs(device):
    class Checked(nn.Sequential):
        def forward(self, x, *, scale):
            assert x.isfinite().all() and x.sum().item() > 0
            return super().forward(x) * scale

    model, x = Checked(nn.utils.weight_norm(nn.Conv1d(4, 4, 3, device=device))), torch.ones(2, 4, 9, device=device)
    expected = model(x, scale=2)
    torch.testing.assert_close(ckt.convert(model, x, scale=2)(x, scale=2), expected, rtol=0, atol=1e-2)


def test_the_advice_on_wrong_channels_works():
    x = torch.ones(2, 3, 8, 8)
    with pytest.raises(ck.ArgumentError) as error:
        ckt.conv2d(x, torch.ones(8, 4, 3, 3), groups=2)
    assert "(2, 2, 8, 8)" not in str(error.value)
    assert ckt.reduce(x, np.int64(1)).shape == (2, 8, 8)


@pytest.mark.gpu
def test_cuda_graphs_as_a_first_call(tmp_path):
    script = """if True:
        import torch, ckiree.torch as ckt
        model = torch.compile(ckt.convert(torch.nn.Conv2d(32, 32, 3, groups=4).cuda()), mode="reduce-overhead")
        for _ in range(3):
            model.zero_grad(), model(torch.ones(8, 32, 14, 14, device="cuda")).sum().backward()
        print(model.weight.grad.unique().item())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=280)
    assert done.stdout == f"{8 * 12 * 12}.0\n", done.stderr
