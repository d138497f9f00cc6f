"""Training steps under `torch.compile`: our backend beside Inductor alone, in bf16 autocast and channels last.

python benchmarks/compiled.py resnet50 mobilenetv2_100 unet_gn --curve 200

A model is one of `steps.py`'s. Each side of each has a process. They compile together, and are then timed in turn, so
give one model and one `--side` for the time of a first step, and empty caches for a cold one.
The gradients' errors are against eager float32, in training mode. The losses are those of fitting four fixed batches.
"""

import collections
import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from steps import DEVICE, build
from torch import Tensor, nn
from turns import in_turns

import ckiree.torch as ckt

SIDES = ("inductor", "ckiree")
TIMES = ("wall_ms", "graph_ms", "device_ms")
Figures = dict[str, Any]


class Case(NamedTuple):
    model: str
    side: str
    batch: int
    size: int
    curve: int
    kernels: Path | None


class Training:
    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.model = build(case.model).to(DEVICE, memory_format=torch.channels_last)
        self.images = torch.randn(case.batch, case.size, case.size, 3, device=DEVICE).permute(0, 3, 1, 2)
        self.labels = torch.randint(8, (case.batch,), device=DEVICE)
        self.compiled = torch.compile(self.model, backend=case.side)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0, momentum=0.9, fused=True)

    def loss(self, model: Any, *, is_mixed: bool = True) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_mixed, cache_enabled=False):
            loss = nn.functional.cross_entropy(model(self.images), self.labels)
        loss.backward()
        return loss.detach()

    def step(self) -> Tensor:
        loss = self.loss(self.compiled)
        self.optimizer.step(), self.optimizer.zero_grad()
        return loss

    def gradient(self, model: Any, *, is_mixed: bool = True) -> Tensor:
        self.loss(model, is_mixed=is_mixed)
        found = torch.cat([each.grad.flatten() for each in self.model.parameters()])
        self.optimizer.zero_grad()
        return found

    def accuracy(self) -> Figures:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            exact = self.gradient(self.model, is_mixed=False)
            eager = self.gradient(self.model)
        first, second = self.gradient(self.compiled), self.gradient(self.compiled)
        error, eager_error = ((each.dist(exact) / exact.norm()).item() for each in (first, eager))
        return {"error": error, "eager_error": eager_error, "same_bits": torch.equal(first, second)}

    def curve(self, steps: int, rate: float = 0.01, parts: int = 5) -> list[float]:
        """The mean loss in each part. The weights are put back."""
        state, batches = copy.deepcopy(self.model.state_dict()), []
        for _ in range(4):
            batches.append((torch.randn_like(self.images), torch.randint_like(self.labels, 8)))
        self.optimizer.param_groups[0]["lr"], losses = rate, []
        for self.images, self.labels in itertools.islice(itertools.cycle(batches), steps):
            losses.append(self.step())
        self.optimizer.param_groups[0]["lr"] = 0
        self.model.load_state_dict(state)
        return [round(each.mean().item(), 3) for each in torch.stack(losses).chunk(parts)]


def wall_ms(step: Callable[[], Any], rounds: int = 3, calls: int = 8) -> float:
    """The least of the rounds."""
    wait, times = torch.get_device_module(DEVICE).synchronize, []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        times.append((time.perf_counter() - start) / calls * 1e3)
    return min(times)


def on_the_gpu(step: Callable[[], Any], kernels: Path | None) -> Figures:
    """The profiler slows all later launches, so it comes last."""
    torch.cuda.reset_peak_memory_stats()
    step()
    figures = {"peak_mb": torch.cuda.max_memory_allocated() / 1e6}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    figures["graph_ms"] = wall_ms(graph.replay, rounds=2, calls=4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step(), torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda each: each.time_range.start)
    if kernels:
        kernels.write_text("".join(f"{each.time_range.elapsed_us():.1f} {each.name[:120]}\n" for each in events))
    return figures | {"device_ms": sum(each.time_range.elapsed_us() for each in events) / 1e3, "launches": len(events)}


def measure(case: Case) -> Iterator[Any]:
    training, start = Training(case), time.perf_counter()
    training.step().item()
    figures: Figures = {"first_step_s": time.perf_counter() - start}
    yield
    figures |= training.accuracy()
    torch.backends.cudnn.benchmark = True
    figures |= {"losses": training.curve(case.curve)} if case.curve else {}
    figures["wall_ms"] = wall_ms(training.step)
    if DEVICE == "cuda":
        figures |= on_the_gpu(training.step, case.kernels and case.kernels / f"{case.model}.{case.side}.txt")
    figures["left"] = [each.reason for each in ckt.report().left]
    shown = {name: float(f"{each:.4g}") if isinstance(each, float) else each for name, each in figures.items()}
    print(case.model, case.side, shown, flush=True)
    yield figures


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--side", "sides", multiple=True, type=click.Choice(SIDES), default=SIDES)
@click.option("--batch", default=128, show_default=True)
@click.option("--size", default=224, show_default=True)
@click.option("--curve", default=0, help="Train for so many steps, and print the losses.")
@click.option("--kernels", type=click.Path(exists=True, path_type=Path), help="A folder for each kernel's time.")
def main(models: tuple[str, ...], sides: tuple[str, ...], **options: Any) -> None:
    compare([Case(*each, **options) for each in itertools.product(models, sides)])


def compare(cases: list[Case]) -> None:
    found = collections.defaultdict(dict)
    for case, figures in zip(cases, in_turns(measure, cases, len(cases))):
        found[case.model][case.side] = figures
    pairs = [(each["inductor"], each["ckiree"]) for each in found.values() if len(each) == len(SIDES)]
    for name in TIMES:
        if ratios := [stock[name] / ours[name] for stock, ours in pairs if name in ours]:
            print(f"{name}: geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
