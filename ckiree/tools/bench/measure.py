"""Checks and times one case. This runs in a process of its own, which a faulting or hanging kernel may take down."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ckiree.errors import ArgumentError, DeviceError, first_line
from ckiree.ops import Conv, Experts, GroupedGemm
from ckiree.ops.problem import FP8, PRECISIONS
from ckiree.runtime.devices import best_target
from ckiree.tools.bench import layers, reference, timing
from ckiree.tools.bench.cases import Case, Settings
from ckiree.tools.bench.peers import Routes, peers
from ckiree.tools.bench.tensors import routed_index, routed_sizes, sample_tensors
from ckiree.tools.clock import interleaved_us
from ckiree.tools.problems import function_call, moved_bytes

# An H100's measured peaks, in operations and in bytes per microsecond.
_H100_FLOPS = {"float16": 798e6, "bfloat16": 798e6, "float32": 798e6 / 6} | dict.fromkeys(FP8, 2 * 798e6)
_H100_TF32_FLOPS = 798e6 / 2
_H100_BYTES = 3.0e6
_LAUNCH_US = 2.0


def start(settings: Settings) -> str:
    """Sets PyTorch up, and names the device. It raises once a kernel has faulted."""
    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = settings.dtype in PRECISIONS
    if settings.target == "cpu":
        return f"the CPU ({torch.get_num_threads()} threads), PyTorch {torch.__version__}"
    if not torch.cuda.is_available():
        raise DeviceError(f"PyTorch {torch.__version__} sees no GPU; install a GPU build, or give --target cpu")
    torch.cuda.synchronize()
    return f"{torch.cuda.get_device_name()} ({settings.target}), PyTorch {torch.__version__}"


def warm_peers(case: Case, settings: Settings) -> None:
    """Fills torch.compile's disk cache."""
    start(settings)
    _working_peers(case, settings, sample_tensors(case.problem, "cuda", settings.routing), {})
    torch.cuda.empty_cache()


def measure(case: Case, settings: Settings) -> dict[str, Any]:
    on_gpu = settings.target != "cpu"
    inputs = sample_tensors(case.problem, "cuda" if on_gpu else "cpu", settings.routing)
    is_earlier = on_gpu and settings.target != best_target()
    ours = function_call(case.problem, list(inputs.values()), **{"target": settings.target} if is_earlier else {})
    kernel = case.kernel(settings.target)
    if isinstance(case.problem, Experts) and case.problem.keeps:
        if settings.runtime == "iree":
            raise ArgumentError("training runs under PyTorch's autograd, and not through IREE's runtime")
        ours = layers.ours(case.problem, inputs)
    elif settings.runtime == "iree":
        ours = functools.partial(kernel.through_iree(), *inputs.values())
    with contextlib.nullcontext() if on_gpu else _on_all_cores():
        result = ours()
    error = reference.worst_error(case.problem, result, reference.expected(case.problem, inputs))
    record: dict[str, Any] = {"valid": error <= 1, "error": error if np.isfinite(error) else None, "peer_failures": {}}
    routes = {"ours": ours} | (
        _working_peers(case, settings, inputs, record["peer_failures"]) if settings.peers else {}
    )

    if on_gpu:
        work = timing.device_work(routes)
        times = {name: timing.total(each) for name, each in work.items()}
        record["kernels_us"] = work["ours"]
        record["wall_us"], record["host_us"] = timing.queued_us(ours, times["ours"])
    else:
        times = interleaved_us(routes)
        record["wall_us"] = times["ours"]
    schedules = [each for stage in case.stages for each in stage.kernel(settings.target).manifest.schedules]
    record |= {"us": times.pop("ours"), "peers_us": times, "schedules": schedules}
    if times:
        record["ratio"] = min(times.values()) / record["us"]
    if settings.target == "sm_90a":
        record["floor_us"] = floor_us(case, settings)
        record["share_of_floor"] = record["floor_us"] / record["us"]
    return record


@contextlib.contextmanager
def _on_all_cores() -> Iterator[None]:
    """OpenMP has bound this thread to one core, and our runtime would then start only one worker."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    bound = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    try:
        yield
    finally:
        os.sched_setaffinity(0, bound)


def _working_peers(case: Case, settings: Settings, inputs: dict[str, Any], failures: dict[str, str]) -> Routes:
    """The peers that can do this case, warmed up."""
    is_channels_first = isinstance(case.problem, Conv) and str(case.problem.layout).startswith("NC")
    routes = peers(case.problem, inputs, on_gpu=settings.target != "cpu", only_channels_first=is_channels_first)
    torch.backends.cudnn.benchmark = True
    for name, route in routes.items():
        try:
            for _ in range(1 if settings.target == "cpu" else 2):
                route()
        except Exception as error:
            failures[name] = first_line(error)
    return {name: route for name, route in routes.items() if name not in failures}


def floor_us(case: Case, settings: Settings) -> float:
    """The least time that an H100 could take."""
    problem, size = case.problem, moved_bytes(case.problem)
    if isinstance(problem, GroupedGemm) and problem.form == "ragged_m":  # An empty group's weights are not read.
        size -= problem.b.bytes * int((routed_sizes(problem, settings.routing) == 0).sum()) // problem.groups
    if isinstance(problem, Experts):
        of_experts = sum(each.bytes for name, each in problem.inputs().items() if name.startswith(("up", "down")))
        used = len(np.unique(routed_index(problem, settings.routing))) / problem.experts
        size = int(of_experts * used + 2 * problem.x.bytes) * (3 if problem.keeps else 1)
    flops = sum(stage.problem.flops for stage in case.stages)
    rate = _H100_TF32_FLOPS if settings.dtype in PRECISIONS else _H100_FLOPS[problem.dtype]
    return _LAUNCH_US + max(flops / rate, size / _H100_BYTES)
