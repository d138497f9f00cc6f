"""What threads wait at: the numbered barriers of a team, and barriers in shared memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ckiree.tools.emulators.errors import EmulationError


@dataclass(eq=False)
class Team:
    """Warps that can meet at numbered barriers."""

    live_warps: int
    barriers: dict[int, Barrier] = field(default_factory=dict, kw_only=True)


class Barrier:
    """One meeting at a numbered barrier: of `warps` warps or, if that is zero, of all that have not exited."""

    def __init__(self, team: Team, number: int, warps: int) -> None:
        self.team, self.number, self.warps, self.arrived = team, number, warps, 0

    @property
    def expected(self) -> int:
        return self.warps or self.team.live_warps

    def is_complete(self) -> bool:
        return self.arrived >= self.expected

    def describe(self) -> str:
        kind = type(self.team).__name__.lower()
        return f"{kind} barrier {self.number}, which has {self.arrived} of {self.expected} warps"


class MemoryBarrier:
    """An mbarrier. What asynchronous copies owe it is `deferred` until a thread needs the phase to end."""

    def __init__(self, offset: int, arrivals: int) -> None:
        self.offset, self.arrivals, self.missing = offset, arrivals, arrivals
        self.phase = self.missing_bytes = 0
        self.deferred: deque[Callable[[], None]] = deque()

    def arrive(self, count: int, expected_bytes: int = 0) -> None:
        while count:
            if not self.missing and not self.has_passed(self.phase):
                raise EmulationError(f"too many arrivals at {self.describe()}")
            taken = min(count, self.missing)
            count, self.missing = count - taken, self.missing - taken
            self.expect(taken * expected_bytes)

    def expect(self, size: int) -> None:
        self.missing_bytes += size
        if not self.missing and not self.missing_bytes:
            self.phase, self.missing = self.phase + 1, self.arrivals

    def has_passed(self, parity: int) -> bool:
        while self.deferred and (self.phase ^ parity) & 1 == 0:
            self.deferred.popleft()()
        return (self.phase ^ parity) & 1 == 1

    def describe(self) -> str:
        return (
            f"the mbarrier at shared offset {self.offset}, whose phase {self.phase} lacks "
            f"{self.missing} of {self.arrivals} arrivals and {self.missing_bytes} bytes"
        )
