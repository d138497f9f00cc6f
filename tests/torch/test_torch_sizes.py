"""Models whose inputs change size."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import ckiree.torch as ckt  # noqa: E402
from ckiree.background import queue  # noqa: E402
from ckiree.torch import conv_plans, guessing  # noqa: E402
from ckiree.torch.conv_problems import Layer  # noqa: E402


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_new_lengths_take_the_first_one_s_kernels(name, device, monkeypatch):
    asked, kernel = [], queue.kernel
    monkeypatch.setattr(queue, "kernel", lambda *arguments: asked.append(arguments) or kernel(*arguments))

    def convolve(x, w, bias):
        return getattr(torch.nn.functional, name)(x.mT, w, bias, stride=2, padding=1)

    w, bias = torch.randn(2, 2, 4, device=device), torch.randn(2, device=device)
    for batch, length in ((2, 43), (2, 45), (2, 47)):
        tensors = [each.requires_grad_() for each in (torch.randn(batch, length, 2, device=device), w, bias)]
        ckt.disable()
        seed = torch.randn_like(expected := convolve(*tensors))
        expected = [expected, *torch.autograd.grad(expected, tensors, seed)]
        ckt.enable()
        found = convolve(*tensors)
        torch.testing.assert_close([found, *torch.autograd.grad(found, tensors, seed)], expected, rtol=0, atol=0.02)
    assert len(asked) == 4 and not ckt.report().left


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(width, 3, 1), nn.Conv2d(3, 2 * width, 3, 2, 1, padding_mode="reflect"))
        self.beside = nn.Conv2d(width, 2 * width, 1, 2, bias=False)

    def forward(self, x):
        return self.main(x) + self.beside(x)


def test_later_layers_are_guessed_from_the_modules(monkeypatch):
    calls = []

    def look(x, w, bias, window):
        layer = Layer.of_aten(x.shape, w.shape, x.dtype, x.device, bias is not None, False, *window)
        calls.append((layer, list(guessing.later_layers(layer))))
        return conv_plans.ForwardPlan()

    monkeypatch.setattr(conv_plans, "forward_plan", look)
    ckt.enable()
    ends = nn.ConvTranspose2d(16, 5, 2, 2), nn.Conv2d(5, 5, 3, padding="same")
    nn.Sequential(nn.Conv2d(1, 4, 7, 2, 3), nn.MaxPool2d(3, 2, 1), Block(4), Block(8), *ends)(torch.ones(2, 1, 70, 45))
    assert len(calls) == 9 and calls[0][1] == [layer for layer, _ in calls[1:]]
