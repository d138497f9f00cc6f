"""The search for one problem: rounds of compiling, checking and timing."""

import contextlib
import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ckiree import tuning
from ckiree.errors import CkireeError, DeviceError
from ckiree.lowering.targets import Target
from ckiree.ops.problem import Problem
from ckiree.processes import Worker
from ckiree.tools.tune.compilers import Candidate, Compilers, SearchSpace

_LEAST_GAIN = 1.02  # Less may be noise.
_LEAST_ROUND = 4
_STEP_SHARE = 1 / 3  # Of the time limit, for any one step, so that a hang leaves time for the others.
_TIMING_SHARE = 0.1  # Kept for timing the last round.

_Round = list[Future[Candidate | None]]


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float
    candidates: int


class Search:
    """Each round's winner is stored at once, so an interruption loses only the round that is under way."""

    def __init__(self, problem: Problem, target: Target, limits: Limits, compilers: Compilers, judge: Worker) -> None:
        self._problem, self._target, self._limits = problem, target, limits
        self._compilers, self._judge = compilers, judge
        self._space: SearchSpace | None = None
        self._numbers = range(limits.candidates)  # Of the candidates not yet submitted.
        self._rounds: deque[_Round] = deque()
        self._candidates: list[Candidate] = []
        self._best: Candidate | None = None
        self._start = time.monotonic()
        self._steps: dict[str, float] = defaultdict(float)

    def compile_ahead(self) -> None:
        """Starts on the next round, unless that has been done."""
        if not self._space:
            # An earlier winner is in the first round, so that a shorter search does not lose it.
            earlier = tuning.schedules_for(self._problem, self._target)
            self._space = SearchSpace(tuning.subject(self._problem), self._target, json.dumps(earlier))
            self._numbers = range(max(self._limits.candidates, 1 + bool(earlier)))
        if self._numbers and not self._rounds:
            size, seconds = max(_LEAST_ROUND, self._compilers.size), self._limits.seconds * _STEP_SHARE
            self._rounds.append([self._compilers.submit(self._space, each, seconds) for each in self._numbers[:size]])
            self._numbers = self._numbers[size:]

    def run(self, advance: Callable[[], Any]) -> None:
        """`advance` is called for each candidate that has been tried."""
        self._start, longest = time.monotonic(), 0.0
        self.compile_ahead()
        try:
            self._ask("prepare", self._left())
            while self._rounds and (not self._best or self._allowed() >= longest):
                start, compiling = time.monotonic(), self._rounds.popleft()
                if not self._target.is_cpu:  # Compilers would take cores from a CPU's kernels.
                    self.compile_ahead()
                self._time(self._checked(compiling, advance))
                longest = min(time.monotonic() - start, self._limits.seconds * _STEP_SHARE / 2)
                if self._allowed() >= longest:
                    self.compile_ahead()
        finally:
            for unwanted in self._rounds:
                for job in unwanted:
                    job.cancel()

    def _left(self) -> float:
        return max(0, self._start + self._limits.seconds * (1 - _TIMING_SHARE) - time.monotonic())

    def _allowed(self) -> float:
        """Seconds for the next step."""
        return min(self._left(), self._limits.seconds * _STEP_SHARE)

    def _checked(self, compiling: _Round, advance: Callable[[], Any]) -> list[Candidate]:
        """Each candidate is checked as soon as it has been compiled."""
        batch = []
        for job in compiling:
            try:
                with self._step("compile"):
                    candidate = job.result(self._left())
            except TimeoutError:
                job.cancel()
                candidate = Candidate([], 0.0, failure="no time was left to compile it")
            if not candidate:
                self._numbers = range(0)
                break
            candidate.failure = candidate.failure or self._fault(candidate)
            if candidate.failure and not self._candidates:
                raise CkireeError(f"the untuned kernel failed: {candidate.failure}")
            self._candidates.append(candidate)
            batch.append(candidate)
            advance()
        return batch

    def _fault(self, candidate: Candidate) -> str | None:
        if not (seconds := self._allowed()):
            return "no time was left to check it"
        try:
            return self._ask("check", seconds, candidate.binary)
        except DeviceError as failure:
            return str(failure)

    def _time(self, batch: list[Candidate]) -> None:
        untuned, batch = self._candidates[0], [each for each in batch if not each.failure]
        if not batch:
            return
        # The two to beat are timed again, since a device's clock drifts.
        rivals = list(dict.fromkeys([untuned, self._best or untuned, *batch]))
        try:
            seconds = self._allowed() + self._limits.seconds * _TIMING_SHARE
            times = self._ask("times", seconds, [each.binary for each in rivals])
        except DeviceError as error:
            if not self._best:
                raise
            for candidate in batch:
                candidate.failure = f"its round was not timed: {error}"
            return
        for candidate, microseconds in zip(rivals, times):
            candidate.us = microseconds
        self._best = rivals[times.index(min(times))] if min(times) * _LEAST_GAIN <= times[0] else untuned
        entry = {"schedules": self._best.schedules, "us": self._best.us, "untuned_us": untuned.us}
        tuning.store(self._problem, self._target, None if self._best is untuned else entry)

    def _ask(self, function: str, seconds: float, *arguments: Any) -> Any:
        with self._step(function):
            return self._judge.call(function, self._problem, *arguments, timeout=seconds)

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._steps[name] += time.monotonic() - start

    def record(self) -> dict[str, Any]:
        """What is known so far."""
        tried = [
            {name: getattr(each, name) for name in ("us", "estimate_us", "failure", "schedules")}
            for each in self._candidates
            if each.us or each.failure
        ]
        best = self._best
        found = {"untuned_us": self._candidates[0].us, "us": best.us, "schedules": best.schedules} if best else {}
        return found | {"seconds": time.monotonic() - self._start, "waits": dict(self._steps), "candidates": tried}
