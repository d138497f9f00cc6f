"""Wall time of every operation through each interface, on a small and a large problem that nothing was tuned on."""

import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import torch

import ckiree as ck
import ckiree.torch as ckt
from ckiree.ops.problem import Problem
from ckiree.tools import cli, clock
from ckiree.tools.bench import timing
from ckiree.tools.bench.peers import peers
from ckiree.tools.bench.tensors import sample_tensors
from ckiree.tools.cli.flag_problems import problem_of
from ckiree.tools.problems import function_call
from ckiree.tuning import subject

_CONVS = {
    "small": "--batch 1 --groups 4 -k 8 -c 8 --input-size 9,11 --layout NHWC",
    "large": "--batch 24 --groups 12 -k 20 -c 20 --input-size 45,60 --layout NHWC",
}
CASES = {
    ("GEMM list", "small"): "grouped-gemm --mnk 24,32,40 --mnk 9,48,16",
    ("GEMM list", "large"): "grouped-gemm --mnk 1500,1120,960 --mnk 700,2240,1200 --mnk 2100,400,1760",
    ("ragged GEMM", "small"): "grouped-gemm --form ragged_m --groups 3 --mnk 40,32,48",
    ("ragged GEMM", "large"): "grouped-gemm --form ragged_m --groups 20 --mnk 6000,1152,896",
    **{
        (name, size): f"conv-{direction} {flags}"
        for name, direction in {"forward": "fwd", "backward-data": "bwd-data", "backward-weight": "bwd-weight"}.items()
        for size, flags in _CONVS.items()
    },
    ("reduce", "small"): "reduce --shape 12,30,20 --axis 1",
    ("reduce", "large"): "reduce --shape 90,700,520 --axis 1",
}


def _problem(words: list[str]) -> Problem:
    given = cli.run.make_context("run", list(words)).params
    for name in ("what", "tile", "target", "emulate", "as_json", "inputs", "outputs"):
        del given[name]
    return problem_of(words[0], given)


def _through_pytorch(problem: Problem, inputs: dict[str, Any], conv2d: Any = ckt.conv2d) -> Callable[[], Any] | None:
    """`ckiree.torch`. A gradient comes from autograd, as it does in training."""
    if isinstance(problem, ck.Reduce):
        return functools.partial(ckt.reduce, inputs["x"], problem.axis)
    if isinstance(problem, ck.GroupedGemm):
        return None if problem.form == "list" else functools.partial(ckt.grouped_mm, *inputs.values())
    model = next(iter(inputs.values()))
    x, w, dy = (model.new_ones(problem.shape(name)).permute(0, 3, 1, 2) for name in "xwy")
    forward = functools.partial(conv2d, x, w, padding=1, groups=problem.groups)
    if problem.direction == "fwd":
        return forward
    source = (x if problem.direction == "bwd_data" else w).requires_grad_()
    return functools.partial(torch.autograd.grad, forward(), source, dy, retain_graph=True)


def _command(words: list[str]) -> tuple[float, float]:
    """The microseconds of a call, as `ckiree run` prints them, and the seconds of the whole command with its check."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "ckiree", "run", *words, "--json"], capture_output=True, check=True)
    return json.loads(done.stdout)["ms"] * 1e3, time.perf_counter() - start


def _times(routes: dict[str, Callable[[], Any]], on_gpu: bool) -> dict[str, float]:
    for route in routes.values():
        route()
    if not on_gpu:
        return clock.interleaved_us(routes)
    rounds = [{name: timing.queued_us(route, 100)[0] for name, route in routes.items()} for _ in range(7)]
    return {name: statistics.median(each[name] for each in rounds) for name in routes}


@click.command(help=__doc__)
@click.option("--dtype", default="bf16", show_default=True)
def main(dtype: str) -> None:
    on_gpu = torch.cuda.is_available()
    device, torch.backends.cudnn.benchmark = "cuda" if on_gpu else "cpu", True
    commands = {case: [*text.split(), "--dtype", dtype, "--target", device] for case, text in CASES.items()}
    with ThreadPoolExecutor() as pool:  # Fills the cache.
        list(pool.map(_command, commands.values()))
    print("| Operation | Size | Function | Artifact | `ckiree.torch` | `ckiree run` | (whole) | Fastest PyTorch |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for (name, size), words in commands.items():
        problem = _problem(words)
        inputs = sample_tensors(problem, device, "uneven")
        with tempfile.NamedTemporaryFile() as file:
            ck.compile(subject(problem), target=device).save(file.name)
            artifact = functools.partial(ck.load(file.name), *inputs.values())
        ours = {"function": function_call(problem, list(inputs.values())), "artifact": artifact}
        if route := _through_pytorch(problem, inputs):
            ours["torch"] = route
        if name.startswith("backward"):
            ours["autograd"] = _through_pytorch(problem, inputs, torch.nn.functional.conv2d)
        theirs = {key: each for key, each in peers(problem, inputs, on_gpu=on_gpu).items() if key != "compiled"}
        times, (call_us, seconds) = _times(ours | theirs, on_gpu), _command(words)
        cells = [f"{times[key]:.1f}" if key in times else "" for key in ("function", "artifact", "torch")]
        cells[-1] += f" ({times['autograd']:.1f})" if "autograd" in times else ""
        cells += [f"{call_us:.1f}", f"{seconds:.1f} s", f"{min(times[key] for key in theirs):.1f}"]
        print(f"| {name} | {size} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
