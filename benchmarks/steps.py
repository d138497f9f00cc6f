"""Time of whole training steps: stock PyTorch, after `enable()`, converted, and with our `torch.compile` backend.

python benchmarks/steps.py resnet50 efficientnet_b0 unet --batch 128 --batch 8 --mode eager --mode inductor
python benchmarks/steps.py resnet50 unet_gn --precision bf16 --mode inductor --mode graphs --way backend

A model is "unet", "unet_gn" or one of timm's. "f32" keeps all of PyTorch's defaults, and "bf16" is autocast in channels
last. "graphs" is Inductor with CUDA graphs. Each cell has the wall time, stock's over it, and the same for the device.
Each case has a process. They compile together, and are then timed in turn.
"""

import contextlib
import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor, nn
from turns import in_turns

import ckiree.torch as ckt
from ckiree.torch.backend import compile_graph

WAYS = ("stock", "enable", "convert", "backend")
MODES = {"eager": None, "inductor": "default", "graphs": "reduce-overhead"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Steps = dict[str, Callable[[], Tensor]]


class Case(NamedTuple):
    model: str
    batch: int
    precision: str
    mode: str
    size: int = 224


class UNet(nn.Module):
    def __init__(self, norm: Callable[[int], nn.Module], widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self._norm = norm
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.merge = nn.ModuleList(self._block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 8, 1)

    def _block(self, inputs: int, width: int) -> nn.Module:
        convolutions = [nn.Conv2d(each, width, 3, padding=1, bias=False) for each in (inputs, width)]
        return nn.Sequential(*(layer for each in convolutions for layer in (each, self._norm(width), nn.ReLU())))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1]):
            x = merge(torch.cat([up(x), skip], 1))
        return self.head(x).mean((2, 3))


def build(name: str) -> nn.Module:
    if name in ("unet", "unet_gn"):
        return UNet(nn.BatchNorm2d if name == "unet" else lambda width: nn.GroupNorm(8, width))
    import timm

    return timm.create_model(name)


@contextlib.contextmanager
def _running(way: str) -> Iterator[None]:
    (ckt.enable if way == "enable" else ckt.disable)()
    yield
    ckt.disable()


def prepare(case: Case, ways: tuple[str, ...]) -> Steps:
    """Compiles each way's step, and checks its loss. The learning rate is 0, so all keep the same weights."""
    torch.manual_seed(0)
    memory_format = torch.channels_last if case.precision == "bf16" else torch.contiguous_format
    images = torch.randn(case.batch, 3, case.size, case.size, device=DEVICE).to(memory_format=memory_format)
    labels, stock = torch.randint(8, (case.batch,), device=DEVICE), build(case.model)
    stock.to(DEVICE, memory_format=memory_format)
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=case.precision == "bf16")

    def stepper(model: nn.Module, backend: Any = "inductor") -> Callable[[], Tensor]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9, fused=True)
        forward = torch.compile(model, backend=backend, mode=MODES[case.mode]) if MODES[case.mode] else model

        def step() -> Tensor:
            torch.compiler.cudagraph_mark_step_begin()
            with autocast:
                loss = nn.functional.cross_entropy(forward(images), labels)
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            return loss.detach()

        return step

    steps = dict.fromkeys(ways, stepper(stock))  # `enable` lies below the compiled graph, so one serves both.
    with autocast:  # In eager mode, this also compiles the kernels of `enable`, all at once.
        converted = ckt.convert(copy.deepcopy(stock), *[images] * (case.mode == "eager"))
    if "convert" in ways:
        steps["convert"] = stepper(converted)
    if "backend" in ways:
        steps["backend"] = stepper(copy.deepcopy(stock), compile_graph)
    losses = {}
    for way in sorted(ways, key="stock".__eq__):  # Stock last, so that the graph is traced after `enable`.
        with _running(way):
            losses[way] = steps[way]().item()
    if not all(abs(loss - losses["stock"]) <= 0.02 * losses["stock"] for loss in losses.values()):
        raise click.ClickException(f"the losses of {case} disagree: {losses}")
    return steps


def wall_ms(steps: Steps, rounds: int = 6, calls: int = 4) -> dict[str, float]:
    """The least of interleaved rounds."""
    wait, times = torch.get_device_module(DEVICE).synchronize, dict.fromkeys(steps, float("inf"))
    for _, (way, step) in itertools.product(range(rounds), steps.items()):
        with _running(way):
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            wait()
            times[way] = min(times[way], (time.perf_counter() - start) / calls * 1e3)
    return times


def device_ms(steps: Steps) -> dict[str, float]:
    """The sum of a step's kernels. The profiler slows all later launches, so this comes last."""
    times = {}
    for way, step in steps.items() if DEVICE == "cuda" else ():
        with _running(way), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step(), torch.cuda.synchronize()
        kernels = (each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA)
        times[way] = sum(each.time_range.elapsed_us() for each in kernels) / 1e3
    return times


def row(case: Case, *timings: dict[str, float]) -> str:
    def cell(way: str) -> str:
        return ", ".join(f"{each[way]:.1f} ({each['stock'] / each[way]:.2f})" for each in timings if way in each)

    cells, stock = map(cell, WAYS[1:]), ", ".join(f"{each['stock']:.1f}" for each in timings if each)
    kinds = ckt.report(clear=True)
    words = [*case[:4], stock, *cells, len(kinds.served), len(kinds.left)]
    return f"| {' | '.join(map(str, words))} |"


def measure(case: Case, ways: tuple[str, ...], searches: bool) -> Iterator[Any]:
    # The backend needs `torch.compile`, and a captured graph cannot be switched to `enable`.
    ways = tuple(way for way in ways if (way, case.mode) not in (("backend", "eager"), ("enable", "graphs")))
    steps = prepare(case, ways)
    yield
    torch.backends.cudnn.benchmark = searches
    print(row(case, times := wall_ms(steps), device_ms(steps)), flush=True)
    yield times


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--batch", multiple=True, default=[128], show_default=True)
@click.option("--precision", multiple=True, type=click.Choice(["f32", "bf16"]), default=["f32", "bf16"])
@click.option("--mode", multiple=True, type=click.Choice(list(MODES)), default=["eager"])
@click.option("--way", multiple=True, type=click.Choice(WAYS[1:]), default=WAYS[1:])
@click.option("--size", default=224, show_default=True)
@click.option("--cudnn-benchmark", is_flag=True, help="Let cuDNN search for its fastest kernels.")
@click.option("--jobs", default=4, show_default=True, help="The cases that share the GPU's memory at one time.")
def main(
    models: Any, batch: Any, precision: Any, mode: Any, way: Any, size: int, cudnn_benchmark: bool, jobs: int
) -> None:
    cases = [Case(*each, size) for each in itertools.product(models, batch, precision, mode)]
    print("| Model | Batch | Precision | Mode | Stock, ms | `enable` | `convert` | Backend | Kinds served | Left |")
    print("|---|--:|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    found = list(in_turns(functools.partial(measure, ways=("stock", *way), searches=cudnn_benchmark), cases, jobs))
    for name in way:
        if ratios := [each["stock"] / each[name] for each in found if name in each]:
            print(f"{name}, wall time: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
