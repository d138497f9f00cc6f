"""A pretrained ResNet-50, with and without us."""

import copy

import pytest

from tests.lowering.drawing import EFFORT

torch = pytest.importorskip("torch")
ckt = pytest.importorskip("ckiree.torch")


def test_logits_and_gradients_are_as_close_to_float64_as_pytorchs(device):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError:
        pytest.skip("microsoft/resnet-50 cannot be downloaded")
    if not EFFORT:  # The other gradients take 40 more kernels.
        model.requires_grad_(False).resnet.encoder.stages[-1].layers[-1].requires_grad_()
    images, labels = torch.randn(2, 3, 64, 64), torch.tensor([281, 207])

    def results(model, device, dtype):
        output = model.to(device, dtype)(images.to(device, dtype), labels=labels.to(device))
        gradients = torch.autograd.grad(output.loss, [each for each in model.parameters() if each.requires_grad])
        return [each.detach().cpu().double() for each in (output.logits, *gradients)]

    exact, stock = results(copy.deepcopy(model), "cpu", torch.float64), results(model, device, torch.float32)
    converted = results(ckt.convert(copy.deepcopy(model)), device, torch.float32)
    ckt.enable()
    for found in (converted, results(model, device, torch.float32)):
        for ours, theirs, right in zip(found, stock, exact, strict=True):
            limit = 4 * (theirs - right).abs().max() + 1e-5 * right.abs().max()
            torch.testing.assert_close(ours, right, rtol=0, atol=limit.item())
    report = ckt.report()
    assert device == "cuda" or len(report.served) == 23 and not report.left
