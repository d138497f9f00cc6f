"""Gives each case of a benchmark a process. They compile together, and then take turns on the device."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

Measure = Callable[[Any], Iterator[Any]]  # It yields when its case has compiled, and then runs alone to yield a result.


def in_turns(measure: Measure, cases: Sequence[Any], jobs: int) -> Iterator[Any]:
    """At most `jobs` cases share the device's memory."""
    context = multiprocessing.get_context("spawn")
    for some in (cases[first : first + jobs] for first in range(0, len(cases), jobs)):
        with context.Manager() as manager, ProcessPoolExecutor(len(some), context) as pool:
            shared = map(itertools.repeat, (measure, manager.Barrier(len(some)), manager.Lock()))
            yield from pool.map(_run, some, *shared)


def _run(case: Any, measure: Measure, all_ready: Any, turn: Any) -> Any:
    phases = measure(case)
    try:
        # This keeps what cuDNN picks on a busy GPU out of the cache that the timed calls use.
        torch.backends.cudnn.deterministic = True
        next(phases)
        torch.cuda.empty_cache()
    finally:
        all_ready.wait()
    with turn:
        torch.backends.cudnn.deterministic = False
        found = next(phases)
        torch.cuda.empty_cache()
    return found
