"""Compiles a problem's candidates, in processes that a crash or a hang may take down."""

import functools
import itertools
import json
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ckiree import compilation
from ckiree.errors import CompileError, DeviceError
from ckiree.lowering.targets import Target, find_target
from ckiree.ops.problem import Problem
from ckiree.processes import Pool
from ckiree.runtime.kernel import Kernel
from ckiree.tools.bench.cases import Settings
from ckiree.tools.bench.workers import worker_for
from ckiree.tuning import Schedules

if TYPE_CHECKING:
    from ckiree.lowering.schedules.plan import Plan


@dataclass(eq=False)
class Candidate:
    schedules: Schedules
    estimate_us: float
    binary: bytes = field(default=b"", repr=False)
    us: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class SearchSpace:
    """Names a list of candidates: the cost model's choice, any earlier winner, and then the most promising others."""

    problem: Problem
    target: Target
    earlier: str  # The winner's schedules as JSON, or "null".


class Compilers:
    """Jobs start in the order given. Each finds its plan by number, so none waits for a list of them to be made."""

    def __init__(self, settings: Settings) -> None:
        self._pool = Pool(functools.partial(worker_for, __name__, settings))
        self.size = self._pool.size

    def close(self) -> None:
        self._pool.close()

    def submit(self, space: SearchSpace, number: int, seconds: float) -> Future[Candidate | None]:
        """The candidate with its binary or its failure, or None if there are not so many."""
        return self._pool.submit(self._job, space, number, seconds)

    def _job(self, space: SearchSpace, number: int, seconds: float) -> Candidate | None:
        candidate = None
        try:
            with self._pool.worker() as worker:
                if candidate := worker.call("listed", space, number, timeout=seconds):
                    candidate.binary = worker.call("compiled", space, number, timeout=seconds)
        except DeviceError as error:
            candidate = candidate or Candidate([], 0.0)
            candidate.failure = f"not compiled: {error}"
        return candidate


# The rest runs in the workers.


def start(settings: Settings) -> None:
    """Loads the compiler and opens the GPU, before any job's time runs."""
    import ckiree.lowering.module.driver  # noqa: F401

    if find_target(settings.target).is_cuda:
        from ckiree.runtime import cuda

        with cuda.current(0):
            pass


def listed(space: SearchSpace, number: int) -> Candidate | None:
    plan = _plans(space).get(number)
    return Candidate(plan.records, plan.microseconds) if plan else None


def compiled(space: SearchSpace, number: int) -> bytes:
    """Bypasses the cache, which the losers would fill."""
    from ckiree.lowering.module.backend import compile_vmfb
    from ckiree.lowering.module.driver import lower

    plan = _plans(space).get(number)
    assert plan
    lowered = lower(compilation.linalg(space.problem), space.target, choose=lambda spec, target: plan)
    binary = compile_vmfb(lowered.text, space.target)
    Kernel.from_bytes(binary).preload()
    return binary


class _Plans:
    """A space's plans, each made once and only when it is asked for."""

    def __init__(self, space: SearchSpace) -> None:
        from ckiree.lowering.module.driver import specs_of
        from ckiree.lowering.planning.alternatives import alternatives

        if not (specs := specs_of(compilation.linalg(space.problem), space.target)):
            raise CompileError("it is left to IREE, so it has no schedule to tune")
        self._made: list[Plan] = []
        self._rest = alternatives(specs[0], space.target, json.loads(space.earlier))

    def get(self, number: int) -> "Plan | None":
        self._made += itertools.islice(self._rest, max(0, number + 1 - len(self._made)))
        return self._made[number] if number < len(self._made) else None


_plans = functools.lru_cache(maxsize=4)(_Plans)
