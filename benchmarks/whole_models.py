"""Times whole models beside ONNX Runtime on the CPU, or beside `torch.compile` on a GPU. It needs timm.

    python benchmarks/whole_models.py --target cpu --batch 1 --batch 8
    python benchmarks/whole_models.py --target cuda --batch 1 --batch 64
    python benchmarks/whole_models.py --target cpu --compile-time

The weights are random. Each result is checked against the model in a wider type, and the error of each is printed.
"""

import functools
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import click
import timm
import torch
from turns import in_turns

import ckiree as ck

MODELS = ("resnet50", "resnext50_32x4d", "regnety_032", "mobilenetv2_100", "efficientnet_b0", "convnext_tiny")
SIDE = 224
TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2}  # Of the error's norm, beside that of the result.


def model_and_input(name, batch, device):
    """Norms get the statistics of random images and scales that are not 0, so that every layer counts."""
    torch.manual_seed(0)
    model = timm.create_model(name).requires_grad_(False)
    for path, parameter in model.named_parameters():
        if parameter.dim() == 1:
            is_scale = not path.endswith("bias")
            parameter.uniform_(*(0.5, 1) if is_scale and parameter.min() > 0.5 else (0.1, 0.3))
    for layer in model.modules():
        layer.momentum = 1.0
    model.to(device).train()(torch.randn(4, 3, SIDE, SIDE, device=device))
    x = torch.randn(batch, 3, SIDE, SIDE, device=device)
    if device == "cpu":
        return model.eval(), x
    return model.eval().half().to(memory_format=torch.channels_last), x.half()


def as_onnx(model, x):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file := io.BytesIO(), dynamo=False, input_names=["x"])
    return file.getvalue()


def onnx_runtime(model, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session, feed = onnxruntime.InferenceSession(as_onnx(model, x), options), {"x": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def inductor(model, x):
    """It gets its input channels last, and ours does not. Its graph is replayed without the guards of its own mode."""
    compiled = torch.compile(model, options={"freezing": True}, dynamic=False)
    compiled(x := x.contiguous(memory_format=torch.channels_last))
    return compiled, x


def in_a_graph(kernel, x):
    """As with mode="reduce-overhead", each call copies its input into a CUDA graph's and replays that."""
    kernel(fixed := x.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(fixed)
    return lambda: (fixed.copy_(x), graph.replay(), result)[-1]


def milliseconds(calls, device, seconds):
    """The least wall time of each call, in rounds that take turns. A GPU's calls are queued ten at a time.

    On one core it is the process's CPU time, which other programs on that core disturb less.
    """
    clock = time.process_time if device == "cpu" and len(os.sched_getaffinity(0)) == 1 else time.perf_counter
    best, count = [float("inf")] * len(calls), 1 if device == "cpu" else 10
    for _ in range(5):
        for number, call in enumerate(calls):
            time.sleep(0.1 * (device == "cpu"))  # The other's threads stop spinning.
            deadline = time.perf_counter() + seconds / 5 / len(calls)
            while time.perf_counter() < deadline:
                start = clock()
                for _ in range(count):
                    call()
                getattr(torch, device).synchronize()
                best[number] = min(best[number], (clock() - start) / count * 1e3)
    return best


def compare(case, device, seconds):
    name, batch = case
    torch.set_grad_enabled(False)
    model, x = model_and_input(name, batch, device)
    kernel = ck.compile(torch.export.export(model, (x,)), target=device)
    peer = (onnx_runtime if device == "cpu" else inductor)(model, x)
    yield
    torch.backends.cudnn.benchmark = True
    calls = [lambda: kernel(x), peer] if device == "cpu" else [in_a_graph(kernel, x), in_a_graph(*peer)]
    results = [[call().double().clone() for _ in range(3)][-1] for call in calls]
    times = milliseconds(calls, device, seconds)
    expected = model.double()(x[-2:].double())
    errors = [((each[-2:] - expected).norm() / expected.norm()).item() for each in results]
    click.echo(
        f"{name:18} {batch:5} {times[0]:8.3f} {times[1]:8.3f} {times[1] / times[0]:6.2f} {errors[0]:8.1e} "
        f"{errors[1]:8.1e} {len(kernel.manifest.schedules):7} {len(kernel.manifest.left_to_iree):4}"
    )
    if not errors[0] < TOLERANCES[x.dtype]:
        raise click.ClickException(f"{name} gave a wrong result")
    yield times[1] / times[0]


def compile_seconds(path):
    """The CPU time and the wall time from an ONNX file to a vmfb, for ckiree and for stock IREE."""
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    stock = [
        ["iree-import-onnx", path, "-o", f"{path}.mlir"],
        ["iree-compile", f"{path}.mlir", *flags, "--iree-llvmcpu-target-cpu=host", "-o", f"{path}.vmfb"],
    ]
    ours = [[sys.executable, "-m", "ckiree", "compile", path, "--target", "cpu", "-o", f"{path}.vmfb"]]
    for commands in (ours, stock):
        before = os.times()
        for command in commands:
            subprocess.run(command, check=True, env=os.environ | {"CKIREE_CACHE_DIR": f"{path}.cache"})
        after = os.times()
        yield sum(after[2:4]) - sum(before[2:4]), after.elapsed - before.elapsed


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--target", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--batch", "batches", multiple=True, type=int, default=[1])
@click.option("--seconds", default=4.0, help="For timing each case.")
@click.option("--compile-time", is_flag=True, help="Times compiling for the CPU beside stock IREE instead.")
def main(names, target, batches, seconds, compile_time):
    cases = [(name, batch) for name in names or MODELS for batch in batches]
    if not compile_time:
        click.echo("model              batch  ours ms  peer ms  ratio    error   peer's kernels left")
        jobs = 1 if target == "cpu" else len(cases)
        ratios = list(in_turns(functools.partial(compare, device=target, seconds=seconds), cases, jobs))
        click.echo(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
        return
    click.echo("model              batch  CPU s, wall s: ours       stock IREE  ratio of CPU time")
    for name, batch in cases:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "model.onnx")).write_bytes(as_onnx(*model_and_input(name, batch, "cpu")))
            ours, stock = compile_seconds(path)
        times = f"{ours[0]:12.1f} {ours[1]:6.1f} {stock[0]:9.1f} {stock[1]:6.1f}"
        click.echo(f"{name:18} {batch:5} {times} {ours[0] / stock[0]:6.2f}")


if __name__ == "__main__":
    main()
