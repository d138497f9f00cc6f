"""Checks and times candidates on the CPU, with NumPy alone, in a process that a bad kernel may take down."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from ckiree.ops.problem import Problem
from ckiree.ops.reference import checker
from ckiree.ops.samples import sample_inputs
from ckiree.runtime.kernel import Kernel
from ckiree.tools.bench.cases import Settings
from ckiree.tools.clock import interleaved_us
from ckiree.tools.running import require_memory

_OLD, _UNWRITTEN = 1, 77
_TURN_SECONDS = 0.025
_kernel = functools.lru_cache(maxsize=64)(Kernel.from_bytes)


def start(settings: Settings) -> str:
    return f"the CPU ({os.cpu_count()} cores)"


def _outputs(problem: Problem) -> list[np.ndarray]:
    """Filled, since new memory may still hold the last kernel's right result."""
    value = _OLD if problem.beta else _UNWRITTEN
    return [
        np.full([each.shape[axis] for axis in each.order], value, each.dtype).transpose(np.argsort(each.order))
        for each in problem.outputs()
    ]


@functools.lru_cache(maxsize=1)
def _sample(problem: Problem) -> tuple[list[Any], Callable[[Any], str | None]]:
    """Inputs, and the check of their results."""
    require_memory(problem, checked=True)
    inputs = sample_inputs(problem)
    return inputs, checker(problem, *inputs, out=_outputs(problem))


def prepare(problem: Problem) -> None:
    _sample(problem)


def check(problem: Problem, binary: bytes) -> str | None:
    """How the kernel's result is wrong, if it is."""
    (inputs, mismatch), outs = _sample(problem), _outputs(problem)
    _kernel(binary)(*inputs, out=outs)
    return mismatch(outs)


def times(problem: Problem, binaries: list[bytes]) -> list[float]:
    """In microseconds, as the benchmark takes them."""
    (inputs, _), outs = _sample(problem), _outputs(problem)
    routes: dict[str, Callable[[], Any]] = {
        str(number): functools.partial(_kernel(binary), *inputs, out=outs) for number, binary in enumerate(binaries)
    }
    return list(interleaved_us(routes, _TURN_SECONDS).values())
