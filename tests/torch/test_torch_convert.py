"""Whole models on our kernels."""

import copy
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckiree as ck
from ckiree import compilation

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")
nn, FlopCounterMode = torch.nn, pytest.importorskip("torch.utils.flop_counter").FlopCounterMode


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


def test_the_flop_counter_sees_a_converted_layer():
    with FlopCounterMode(display=False) as counter:
        ckt.convert(nn.Conv2d(4, 4, 1, bias=False))(torch.ones(1, 4, 5, 5))
    assert counter.get_total_flops() == 2 * 4 * 4 * 25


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
