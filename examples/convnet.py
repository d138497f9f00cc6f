"""A training step of an image model, before and after `ckiree.torch.convert`, in bf16 and channels last.

python examples/convnet.py regnet_y_3_2gf    # or any other model of torchvision's
python examples/convnet.py tiny --batch 4 --size 16
"""

import copy
import functools

import click
import comparing
import torch
from torch import Tensor, nn

import ckiree.torch as ckt


def build(name: str) -> nn.Module:
    if name == "tiny":
        features = [nn.Conv2d(3, 16, 3, stride=2, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
        grouped = nn.Conv2d(16, 16, 3, padding=1, groups=4, bias=False)
        return nn.Sequential(*features, grouped, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 1000))
    import torchvision

    return torchvision.models.get_model(name)


@click.command(help=__doc__)
@click.argument("name")
@click.option("--batch", default=128, show_default=True)
@click.option("--size", default=224, show_default=True)
def main(name: str, batch: int, size: int) -> None:
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images = torch.randn(batch, 3, size, size, device=device).to(torch.bfloat16, memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device=device)
    stock = build(name).to(device, torch.bfloat16, memory_format=torch.channels_last)
    models = {"stock": stock, "ckiree": ckt.convert(copy.deepcopy(stock), images)}

    def loss(model: nn.Module) -> Tensor:
        return nn.functional.cross_entropy(model(images.to(next(model.parameters()).dtype)).float(), labels)

    comparing.report_gradients(models, copy.deepcopy(stock).float(), loss)
    sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    steps = {label: comparing.training_step(model, loss, sgd) for label, model in models.items()}
    comparing.report_losses(steps)
    comparing.report_times(steps, device == "cuda")


if __name__ == "__main__":
    main()
