"""The search for one problem: rounds of compiling, checking and timing."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckiree import tuning
from ckiree.errors import CkireeError, DeviceError
from ckiree.lowering.targets import find_target
from ckiree.ops.problem import Problem
from ckiree.tools.bench.cases import Settings
from ckiree.tools.bench.workers import Measurer
from ckiree.tools.tune.compilers import Candidate, Compilers

_LEAST_GAIN = 1.02  # Less may be noise.
_LEAST_ROUND = 4
_STEP_SHARE = 1 / 3  # Of the time limit, for any one step, so that a hang leaves time for the others.
_TIMING_SHARE = 0.1  # Kept for timing the last round.


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float
    candidates: int


class Search:
    """Each round's winner is stored at once, so an interruption loses only the round that is under way."""

    def __init__(
        self, problem: Problem, settings: Settings, limits: Limits, compilers: Compilers, measurer: Measurer
    ) -> None:
        self._problem, self._settings, self._limits = problem, settings, limits
        self._compilers, self._measurer, self._target = compilers, measurer, find_target(settings.target)
        self._kernel_problem = tuning.representative(problem)
        self._start = time.monotonic()
        self._candidates: list[Candidate] = []
        self._best: Candidate | None = None

    def run(self, advance: Callable[[], Any]) -> None:
        """`advance` is called for each candidate that has been tried."""
        self._candidates = self._compilers.candidates(self._kernel_problem, self._limits.candidates, self._allowed())
        if not self._candidates:
            raise CkireeError("it is left to IREE, so it has no schedule to tune")
        self._put_stored_first()
        size, longest = max(_LEAST_ROUND, self._compilers.size), 0.0
        for first in range(0, len(self._candidates), size):
            if first and self._allowed() < longest:
                return
            start = time.monotonic()
            self._round(self._candidates[first : first + size], advance)
            longest = min(time.monotonic() - start, self._limits.seconds * _STEP_SHARE / 2)

    def _allowed(self) -> float:
        """Seconds for the next step."""
        left = self._start + self._limits.seconds * (1 - _TIMING_SHARE) - time.monotonic()
        return max(0, min(left, self._limits.seconds * _STEP_SHARE))

    def _put_stored_first(self) -> None:
        """An earlier winner is in the first round, so that a shorter search does not lose it."""
        if stored := tuning.schedules_for(self._problem, self._target):
            listed = [each for each in self._candidates if json.loads(json.dumps(each.schedules)) == stored]
            earlier = listed[0] if listed else Candidate(stored, 0.0)
            self._candidates = list(dict.fromkeys([self._candidates[0], earlier, *self._candidates]))

    def _round(self, batch: list[Candidate], advance: Callable[[], Any]) -> None:
        untuned = self._candidates[0]
        self._compilers.compile(self._kernel_problem, batch, self._allowed())
        for candidate in batch:
            candidate.failure = candidate.failure or self._fault(candidate)
            if untuned.failure:
                raise CkireeError(f"the untuned kernel failed: {untuned.failure}")
            advance()
        # The two to beat are timed again, since a device's clock drifts.
        rivals = [each for each in dict.fromkeys([untuned, self._best or untuned, *batch]) if not each.failure]
        try:
            seconds = self._allowed() + self._limits.seconds * _TIMING_SHARE
            times = self._call("times", seconds, [each.binary for each in rivals])
        except DeviceError as error:
            if not self._best:
                raise
            for candidate in batch:
                candidate.failure = candidate.failure or f"its round was not timed: {error}"
            return
        for candidate, microseconds in zip(rivals, times):
            candidate.us = microseconds
        self._best = rivals[times.index(min(times))] if min(times) * _LEAST_GAIN <= times[0] else untuned
        entry = {"schedules": self._best.schedules, "us": self._best.us, "untuned_us": untuned.us}
        tuning.store(self._problem, self._target, None if self._best is untuned else entry)

    def _fault(self, candidate: Candidate) -> str | None:
        if not (seconds := self._allowed()):
            return "no time was left to check it"
        try:
            error = self._call("error", seconds, self._candidates[0].binary, candidate.binary)
        except DeviceError as failure:
            return str(failure)
        return None if error <= 1 else f"wrong by {error:.3g} times the tolerance"

    def _call(self, function: str, seconds: float, *arguments: Any) -> Any:
        name = f"ckiree.tools.tune.trials:{function}"
        return self._measurer.call(name, self._problem, self._settings, *arguments, timeout=seconds)

    def record(self) -> dict[str, Any]:
        """What is known so far."""
        tried = [
            {name: getattr(each, name) for name in ("us", "estimate_us", "failure", "schedules")}
            for each in self._candidates
            if each.us or each.failure
        ]
        best = self._best
        found = {"untuned_us": self._candidates[0].us, "us": best.us, "schedules": best.schedules} if best else {}
        return found | {"seconds": time.monotonic() - self._start, "candidates": tried}
