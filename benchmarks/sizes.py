"""Wall time of training loops that meet a new size at every step, beside stock PyTorch, and the time to compile them.

Each figure comes from a process of its own. Ours runs twice: from empty caches, and then from those that it filled.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import click
import torch
from torch import Tensor, nn

import ckiree.torch as ckt

STEPS = {"detection": 100, "conformer": 200, "fixed": 3, "compiled": 3}
_WIDTH = 512


class ConformerConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.layers = nn.Sequential(
            nn.Conv1d(_WIDTH, 2 * _WIDTH, 1), nn.GLU(1), nn.Conv1d(_WIDTH, _WIDTH, 31, padding=15, groups=_WIDTH),
            nn.BatchNorm1d(_WIDTH), nn.SiLU(), nn.Conv1d(_WIDTH, _WIDTH, 1),
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.norm(x).mT).mT


def model_of(loop: str) -> nn.Module:
    if loop == "conformer":
        return ConformerConvolution()
    import torchvision

    backbone = nn.Sequential(*list(torchvision.models.resnet50().children())[:-2])
    return backbone.to(memory_format=torch.channels_last)


def inputs_of(loop: str, steps: int, device: str) -> Iterator[Tensor]:
    """Detectors pad their images to multiples of 32, and keep them within 800 x 1344 either way round."""
    draw = random.Random(0)
    if loop == "conformer":
        yield from (torch.randn(16, length, _WIDTH, device=device) for length in draw.sample(range(200, 1600), steps))
        return
    sides = range(480, 1345, 32)
    sizes = draw.sample([(2, h, w) for h in sides for w in sides if min(h, w) <= 800], steps)
    for size in sizes if loop == "detection" else [(64, 224, 224)] * steps:
        yield torch.randn(*size, 3, device=device).permute(0, 3, 1, 2)


def train(loop: str, steps: int, device: str, *, ours: bool) -> dict[str, float]:
    torch.manual_seed(0)
    model = model_of(loop).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    if ours:
        ckt.enable()
    forward = torch.compile(model, backend="aot_eager") if loop == "compiled" else model
    ends = [time.perf_counter()]
    for x in inputs_of(loop, steps, device):
        with torch.autocast(device, torch.bfloat16):
            loss = forward(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        ends.append(time.perf_counter())
    times = sorted(end - start for start, end in zip(ends, ends[1:]))
    return {
        "all_s": ends[-1] - ends[0],
        "first_s": ends[1] - ends[0],
        "median_ms": times[steps // 2] * 1e3,
        "loss": value,
    }


@click.command(help=__doc__)
@click.argument("loops", nargs=-1, type=click.Choice(list(STEPS)))
@click.option("--steps", type=int, help="In place of each loop's own number.")
@click.option("--device", default="cuda")
@click.option("--one", type=click.Choice(["stock", "ours"]), help="Run only that, here, and print JSON.")
def main(loops: tuple[str, ...], steps: int | None, device: str, one: str | None) -> None:
    for loop in loops or STEPS:
        if one:
            click.echo(json.dumps(train(loop, steps or STEPS[loop], device, ours=one == "ours")))
            continue
        command = [sys.executable, __file__, loop, f"--steps={steps or STEPS[loop]}", f"--device={device}", "--one"]
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"CKIREE_CACHE_DIR": f"{folder}/ours", "CUDA_CACHE_PATH": f"{folder}/driver"}
            for name, side in {"stock": "stock", "ours, empty cache": "ours", "ours, filled cache": "ours"}.items():
                figures = json.loads(subprocess.check_output([*command, side], env=environment))
                click.echo(f"{loop:10} {name:19}" + "".join(f" {key} {each:<8.3f}" for key, each in figures.items()))


if __name__ == "__main__":
    main()
