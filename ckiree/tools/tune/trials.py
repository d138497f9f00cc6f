"""Checks and times candidates. This runs in the measuring process, which a faulting or hanging kernel may take down."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ckiree.ops.problem import Problem
from ckiree.runtime.kernel import Kernel
from ckiree.tools.bench import timing
from ckiree.tools.bench.cases import Settings
from ckiree.tools.bench.peers import error_between
from ckiree.tools.bench.tensors import filled_outputs, sample_tensors
from ckiree.tools.clock import blocking_us

_UNWRITTEN = 77
_CPU_SECONDS = 0.1
_kernel = functools.lru_cache(maxsize=64)(Kernel.from_bytes)


@functools.lru_cache(maxsize=1)
def _inputs(problem: Problem, settings: Settings) -> dict[str, Any]:
    return sample_tensors(problem, _device(settings), settings.routing)


def _device(settings: Settings) -> str:
    return "cpu" if settings.target == "cpu" else "cuda"


def _result(problem: Problem, settings: Settings, binary: bytes) -> list[torch.Tensor]:
    # New memory may still hold the last kernel's right result, which would hide elements that this one skips.
    outs = filled_outputs(problem, _device(settings), 1 if problem.beta else _UNWRITTEN)
    _kernel(binary)(**_inputs(problem, settings), out=outs)
    return outs


_expected = functools.lru_cache(maxsize=1)(_result)


def error(problem: Problem, settings: Settings, untuned: bytes, binary: bytes) -> float:
    """The worst difference from the untuned kernel's result, as a share of what the rounding of both explains."""
    expected = _expected(problem, settings, untuned)
    return error_between(problem, _result(problem, settings, binary), expected) / 2


def times(problem: Problem, settings: Settings, binaries: list[bytes]) -> list[float]:
    """In microseconds, as the benchmark takes them."""
    out = filled_outputs(problem, _device(settings), 1) if problem.beta else None
    routes: dict[str, Callable[[], Any]] = {
        str(number): functools.partial(_kernel(binary), **_inputs(problem, settings), out=out)
        for number, binary in enumerate(binaries)
    }
    for route in routes.values():
        route()
    if settings.target == "cpu":
        return [blocking_us(route, _CPU_SECONDS) for route in routes.values()]
    return [timing.total(work) for work in timing.device_work(routes).values()]
