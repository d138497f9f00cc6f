"""Device time from PyTorch's profiler, and wall time."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from ckiree.errors import DeviceError
from ckiree.runtime.torch_internals import spin

_CALLS = 9
_MARKER = "spin_kernel"  # What `spin` launches.
_FLUSH_BYTES = 192 << 20
_MARGIN_SECONDS = 0.01  # The profiler drops events that the GPU's clock puts outside the session.
_WALL_SECONDS = 0.02

Work = list[tuple[str, float]]  # The name and microseconds of each kernel or copy of one call.


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.ones(_FLUSH_BYTES // 4, device="cuda").view(-1, 4096)


def _mark() -> None:
    torch.cuda.synchronize()
    spin(1)
    torch.cuda.synchronize()


def device_work(routes: dict[str, Callable[[], Any]], retries: int = 2) -> dict[str, Work]:
    """For each route, all device work of its median call, with L2 cold. Sessions are slow, so one serves all."""
    flush = functools.partial(_flush_buffer().sum, dim=1)  # Reads leave no dirty lines for the call to write back.
    with profile(activities=[ProfilerActivity.CUDA]) as session:
        flush()
        time.sleep(_MARGIN_SECONDS)
        for route in routes.values():
            for _ in range(_CALLS):
                flush()
                _mark()
                route()
                _mark()
        time.sleep(_MARGIN_SECONDS)
    events = [event for event in session.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    stretches: list[Work] = [[]]
    for event in sorted(events, key=lambda event: event.time_range.start):
        if _MARKER in event.name:
            stretches.append([])
        else:
            stretches[-1].append((event.name, event.time_range.elapsed_us()))
    calls = stretches[1::2]  # The others hold the flushes.
    if len(stretches) != 2 * _CALLS * len(routes) + 1 or not all(calls):
        if retries:
            return device_work(routes, retries - 1)
        raise DeviceError(f"the profiler lost events: it saw {len(stretches) - 1} of {2 * _CALLS * len(routes)} marks")
    return {
        name: sorted(calls[number * _CALLS : (number + 1) * _CALLS], key=total)[_CALLS // 2]
        for number, name in enumerate(routes)
    }


def total(work: Work) -> float:
    return sum(microseconds for _, microseconds in work)


def queued_us(route: Callable[[], Any], device_us: float) -> tuple[float, float]:
    """Per call, back to back on a GPU: the time until the last has finished, and until it has been issued."""
    calls = max(3, min(200, int(_WALL_SECONDS * 1e6 / device_us)))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        route()
    issued = time.perf_counter()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls * 1e6, (issued - start) / calls * 1e6
