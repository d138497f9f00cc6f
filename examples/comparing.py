"""Trains a stock model and ours side by side, and prints how they agree and how long their steps take."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Loss = Callable[[nn.Module], Tensor]


def training_step(model: nn.Module, loss: Loss, optimizer_class: Callable[..., Any]) -> Callable[[], Tensor]:
    optimizer = optimizer_class(model.parameters())

    def step() -> Tensor:
        optimizer.zero_grad()
        (value := loss(model)).backward()
        optimizer.step()
        return value.detach()

    return step


def gradients(model: nn.Module, loss: Loss) -> list[Tensor]:
    """In evaluation mode: through a new model's batch statistics, rounding alone leaves no digit of them right."""
    found = torch.autograd.grad(loss(model.eval()), list(model.parameters()))
    model.train()
    return [each.float() for each in found]


def report_gradients(models: dict[str, nn.Module], exact: nn.Module, loss: Loss) -> None:
    """Rounding moves both models' gradients, so each is measured from those of the same model in float32."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        wanted = gradients(exact, loss)
    worst = {}
    for name, model in models.items():
        pairs = zip(gradients(model, loss), wanted)
        errors = torch.stack([(found - right).norm() / (right.norm() + 1e-30) for found, right in pairs])
        worst[name] = errors.max()
        print(f"{name:>6} gradients' relative errors: median {errors.median():.1e}, worst {errors.max():.1e}")
    if not worst["ckiree"] <= 2 * worst["stock"]:
        raise SystemExit("the gradients disagree")


def report_losses(steps: dict[str, Callable[[], Tensor]], count: int = 10) -> None:
    curves = {}
    for name, step in steps.items():
        torch.manual_seed(0)
        curves[name] = torch.tensor([step().item() for _ in range(count)])
        print(f"{name:>6} losses:", " ".join(f"{loss:.3f}" for loss in curves[name]))
    if not (curves["ckiree"] - curves["stock"]).abs().max() <= 0.02 * curves["stock"][0]:
        raise SystemExit("the loss curves disagree")


def report_times(steps: dict[str, Callable[[], Tensor]], on_gpu: bool) -> None:
    _report("eager", steps, on_gpu)
    if on_gpu and not torch.version.hip:  # On ROCm a graph cannot capture our kernels.
        _report("CUDA graph", {name: _captured(step) for name, step in steps.items()}, on_gpu)


def _captured(step: Callable[[], Tensor]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def _report(mode: str, steps: dict[str, Callable[[], object]], on_gpu: bool, rounds: int = 5, calls: int = 5) -> None:
    """The median of interleaved rounds, in wall time."""
    wait = torch.cuda.synchronize if on_gpu else torch.cpu.synchronize
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            step()
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                step()
            wait()
            times[name].append((time.perf_counter() - start) / calls * 1e3)
    stock, ours = statistics.median(times["stock"]), statistics.median(times["ckiree"])
    print(f"{mode}: stock {stock:.2f} ms, ckiree {ours:.2f} ms, {stock / ours:.2f}x")
