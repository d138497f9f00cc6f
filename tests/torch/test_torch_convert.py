"""Whole models on our kernels."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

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


def test_a_script_without_a_main_guard_runs_once_and_shows_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("CKIREE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(ckt.__file__).parents[2]))
    (script := tmp_path / "train.py").write_text(
        "import torch, ckiree.background, ckiree.torch\n"
        "ckiree.background._QUIET_SECONDS = 0\n"
        "model = ckiree.torch.convert(torch.nn.Conv1d(2, 2, 3, bias=False))\n"
        "model(torch.ones(1, 2, 5)).sum().backward()\n"
        "print(model.weight.grad.unique().item())\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert done.stdout == "3.0\n" and "2/2" in done.stderr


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


def test_what_cannot_be_served_is_left_alone():
    class Custom(nn.Conv2d):
        pass

    modules = [
        Custom(2, 2, 1),
        nn.ConvTranspose2d(2, 2, 1),
        nn.LazyConv2d(2, 1),
        nn.Conv2d(2, 2, 1, dtype=torch.complex64),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 1)),
        nn.Linear(2, 2),
    ]
    types = [type(each) for each in modules]
    assert [type(each) for each in ckt.convert(nn.ModuleList(modules))] == types


def test_a_module_of_a_type_that_we_lack_runs_on_pytorch():
    module, x = ckt.Conv1d(2, 2, 3, dtype=torch.complex64), torch.randn(1, 2, 5, dtype=torch.complex64)
    assert module(x).equal(nn.functional.conv1d(x, module.weight, module.bias))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    stock, x = nn.Conv1d(2, 2, 4, padding="same", padding_mode=mode).double(), torch.randn(1, 2, 5).double()
    torch.testing.assert_close(ckt.convert(copy.deepcopy(stock))(x), stock(x))


def test_a_converted_model_compiles_into_one_graph(agree):
    stock = network()
    compiled = torch.compile(ckt.convert(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager")
    agree(compiled, stock.double(), torch.randn(4, 4, 5, 5))
