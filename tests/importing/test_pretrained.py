"""A pretrained ResNet-50, by way of ONNX and of `torch.export`."""

import pytest

import ckiree as ck

torch = pytest.importorskip("torch")


@pytest.mark.sampled(2)
@pytest.mark.filterwarnings("ignore")  # PyTorch's ONNX exporter has many.
@pytest.mark.parametrize("way", ["onnx", "export"])
def test_resnet_50_gives_pytorchs_logits(way, module, agree, tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError:
        pytest.skip("microsoft/resnet-50 cannot be downloaded")
    model, images = module(lambda network, x: network(x).logits), torch.randn(1, 3, 224, 224)
    model.layers.append(network)
    if way == "onnx":
        torch.onnx.export(model, (images,), source := tmp_path / "model.onnx", dynamo=False)
    else:
        source = torch.export.export(model, (images,))
    kernel = ck.compile(source)
    with torch.no_grad():
        agree(kernel(images), model.double()(images.double()))
    assert kernel.manifest.direct and not kernel.manifest.left_to_iree
