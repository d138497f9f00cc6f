"""Wall time."""

import contextlib
import math
import statistics
import threading
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

Clock = Callable[[Callable[[], Any]], float]  # Gives the microseconds that a call takes.

_TURNS = 4
_LONG_CALL_SECONDS = 0.1  # Beside this, waking threads and filling caches take no time.
_HOPELESS = 2.5  # After half its turns, a route this much slower than two others gets no more.
_LONGEST_SPIN_SECONDS = 0.25  # LLVM's and Intel's OpenMP spin for 0.2 s.


def blocking_us(route: Callable[[], Any], seconds: float = 0.5) -> float:
    """The median wall time of a call that returns when it has finished, over about `seconds`."""
    return statistics.median(_calls_us(route, 3, seconds))


def interleaved_us(routes: dict[str, Callable[[], Any]], turn_seconds: float = 0.01) -> dict[str, float]:
    """Each route's least wall time. They take turns, so that a busy spell of the machine falls on all alike."""
    least = dict.fromkeys(routes, math.inf)
    for turn in range(_TURNS):
        to_beat = _HOPELESS * sorted(least.values())[:2][-1] if turn >= _TURNS // 2 else math.inf
        for name, route in routes.items():
            if least[name] <= to_beat:
                _await_idle_threads()
                # The first call of a turn wakes the route's threads, and fills the caches.
                (first,) = _calls_us(route, 1, 0)
                others = _calls_us(route, 1, turn_seconds) if first < _LONG_CALL_SECONDS * 1e6 else []
                least[name] = min(least[name], first, *others)
    return least


def _await_idle_threads() -> None:
    """OpenMP's and IREE's threads spin after a call, and would take cores from the next route."""
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while any(map(_is_running, Path("/proc/self/task").glob("*"))) and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_running(thread: Path) -> bool:
    with contextlib.suppress(OSError):  # It may have ended.
        state = (thread / "stat").read_text().rpartition(")")[2].split()[0]
        return state == "R" and int(thread.name) != threading.get_native_id()
    return False


def _calls_us(route: Callable[[], Any], least_calls: int, seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < least_calls or time.perf_counter() < deadline and len(times) < 1000:
        start = time.perf_counter()
        route()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def mean_clock(warmups: int, launches: int) -> Clock:
    """Timing as CK and MIOpen do it: the mean of so many calls, after some that do not count."""

    def mean_us(route: Callable[[], Any]) -> float:
        for _ in range(warmups):
            route()
        return timeit.timeit(route, number=launches) / launches * 1e6

    return mean_us
