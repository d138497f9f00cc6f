"""Wall time."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def blocking_us(route: Callable[[], Any], seconds: float = 0.5) -> float:
    """The median wall time of a call that returns when it has finished, over about `seconds`."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds and len(times) < 1000:
        start = time.perf_counter()
        route()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6
