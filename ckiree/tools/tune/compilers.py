"""The processes that list a problem's schedules and compile them."""

import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckiree import compilation
from ckiree.errors import CompileError, one_line
from ckiree.lowering.targets import Target
from ckiree.ops.problem import Problem
from ckiree.runtime.kernel import Kernel
from ckiree.tools.bench.workers import ignore_interrupts
from ckiree.tuning import Schedules

_MOST_PROCESSES = 16  # On a GPU, each holds a context.


@dataclass(eq=False)
class Candidate:
    schedules: Schedules
    estimate_us: float
    binary: bytes = field(default=b"", repr=False)
    us: float | None = None
    failure: str | None = None


def _list(problem: Problem, target: Target, most: int) -> list[Candidate]:
    from ckiree.lowering.alternatives import alternatives
    from ckiree.lowering.pipeline import lower

    found: list[Candidate] = []

    def choose(spec: Any, target: Target) -> Any:
        plans = list(itertools.islice(alternatives(spec, target), most))
        found.extend(Candidate(plan.records, plan.microseconds) for plan in plans)
        return plans[0]

    lower(compilation.linalg(problem), target, choose=choose)
    return found


def _compile(problem: Problem, target: Target, schedules: Schedules) -> bytes:
    """Bypasses the cache, which the losers would fill."""
    binary = compilation.build(problem, None, target, schedules)
    Kernel.from_bytes(binary).preload()
    return binary


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # Not every error survives pickling.
        raise CompileError(one_line(error)) from None


class Compilers:
    """A pool that is replaced when a job is late, which is also how a crashed process shows."""

    def __init__(self, target: Target) -> None:
        self._target, self.size = target, min(os.cpu_count() or 1, _MOST_PROCESSES)
        self._start()

    def _start(self) -> None:
        self._pool = multiprocessing.get_context("spawn").Pool(self.size, ignore_interrupts)

    def candidates(self, problem: Problem, most: int, seconds: float) -> list[Candidate]:
        """The cost model's choice comes first."""
        (found,) = self._results(_list, [(problem, self._target, most)], seconds)
        if isinstance(found, str):
            raise CompileError(found)
        return found

    def compile(self, problem: Problem, candidates: list[Candidate], seconds: float) -> None:
        """Gives each candidate a binary or a failure."""
        jobs = [(problem, self._target, each.schedules) for each in candidates]
        for candidate, result in zip(candidates, list(self._results(_compile, jobs, seconds))):
            candidate.binary, candidate.failure = (b"", result) if isinstance(result, str) else (result, None)

    def _results(self, function: Callable[..., Any], jobs: list[tuple[Any, ...]], seconds: float) -> Iterator[Any]:
        """Each job's result, or the text of its failure."""
        deadline = time.monotonic() + seconds
        pending = [self._pool.apply_async(_attempt, (function, *job)) for job in jobs]
        for each in pending:
            try:
                yield each.get(max(0, deadline - time.monotonic()))
            except multiprocessing.TimeoutError:
                yield f"not compiled in {seconds:.3g} s"
            except CompileError as error:
                yield str(error)
        if not all(each.ready() for each in pending):
            self.close()
            self._start()

    def close(self) -> None:
        self._pool.terminate()
