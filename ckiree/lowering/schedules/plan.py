"""What a schedule gives back: dispatches, their scratch memory, and an account of its choices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ckiree.lowering.spec.expressions import Poly

if TYPE_CHECKING:
    from ckiree.lowering.kernel.block import Block


@dataclass(frozen=True, kw_only=True)
class Dispatch:
    """One launch. `body` emits the code of one block."""

    name: str
    body: Callable[[Block], None]
    blocks: int
    threads: int = 1
    shared_bytes: int = 0
    shared_alignment: int = 16
    cluster: int = 1
    blocks_per_processor: int = 0  # If given, registers are limited so that this many blocks fit.


@dataclass(frozen=True, kw_only=True)
class Plan:
    schedules: tuple[Any, ...]  # Frozen dataclasses, which `describe` prints.
    dispatches: tuple[Dispatch, ...]
    microseconds: float = 0.0  # The cost model's estimate.
    scratch: dict[str, Poly] = field(default_factory=dict)  # Bytes, by buffer name.
    # For fields of the tile: the value that the kernel has, or a sentence on what it does instead.
    tile: dict[str, Any] = field(default_factory=dict)

    @property
    def records(self) -> list[dict[str, Any]]:
        """The schedules as JSON data."""
        return [{"schedule": type(schedule).__name__, **asdict(schedule)} for schedule in self.schedules]

    @property
    def scratch_bytes(self) -> int:
        """Of the buffers whose sizes are static."""
        return sum(size.static or 0 for size in self.scratch.values())

    def then(self, other: Plan) -> Plan:
        """This plan's dispatches, then the other's. Scratch buffers of one name are the same buffer."""
        reused = [name for name in self.scratch if name in other.scratch]
        return replace(
            self,
            schedules=self.schedules + other.schedules,
            dispatches=self.dispatches + other.dispatches,
            microseconds=self.microseconds + other.microseconds,
            scratch=self.scratch
            | other.scratch
            | {
                name: max(self.scratch[name], other.scratch[name], key=lambda size: size.static or 0) for name in reused
            },
            tile=self.tile | other.tile,
        )


NOTHING = Plan(schedules=(), dispatches=())
