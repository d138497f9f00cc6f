"""Checks and times candidates on a GPU, through PyTorch, in a process that a bad kernel may take down."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ckiree.ops.problem import Problem
from ckiree.runtime.kernel import Kernel
from ckiree.tools.bench import reference, timing
from ckiree.tools.bench.measure import start  # noqa: F401  (a worker calls it)
from ckiree.tools.bench.tensors import filled_outputs, sample_tensors

_OLD, _UNWRITTEN = 1, 77
_kernel = functools.lru_cache(maxsize=64)(Kernel.from_bytes)


@functools.lru_cache(maxsize=1)
def _sample(problem: Problem) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Inputs, and their results."""
    inputs = sample_tensors(problem, "cuda", "top-k")
    return inputs, reference.expected(problem, inputs, _OLD)


def prepare(problem: Problem) -> None:
    _sample(problem)


def check(problem: Problem, binary: bytes) -> str | None:
    """How the kernel's result is wrong, if it is."""
    inputs, expected = _sample(problem)
    # New memory may still hold the last kernel's right result, which would hide elements that this one skips.
    outs = filled_outputs(problem, "cuda", _OLD if problem.beta else _UNWRITTEN)
    _kernel(binary)(**inputs, out=outs)
    error = reference.worst_error(problem, outs, expected)
    return None if error <= 1 else f"wrong by {error:.3g} times the tolerance"


def times(problem: Problem, binaries: list[bytes]) -> list[float]:
    """In microseconds, as the benchmark takes them."""
    inputs, _ = _sample(problem)
    out = filled_outputs(problem, "cuda", _OLD) if problem.beta else None
    routes: dict[str, Callable[[], Any]] = {
        str(number): functools.partial(_kernel(binary), **inputs, out=out) for number, binary in enumerate(binaries)
    }
    for route in routes.values():
        route()
    return [timing.total(work) for work in timing.device_work(routes).values()]
