"""Wall time."""

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

Clock = Callable[[Callable[[], Any]], float]  # Gives the microseconds that a call takes.


def blocking_us(route: Callable[[], Any], seconds: float = 0.5) -> float:
    """The median wall time of a call that returns when it has finished, over about `seconds`."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds and len(times) < 1000:
        start = time.perf_counter()
        route()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def mean_clock(warmups: int, launches: int) -> Clock:
    """Timing as CK and MIOpen do it: the mean of so many calls, after some that do not count."""

    def mean_us(route: Callable[[], Any]) -> float:
        for _ in range(warmups):
            route()
        return timeit.timeit(route, number=launches) / launches * 1e6

    return mean_us
