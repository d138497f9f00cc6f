"""What a schedule gives back: dispatches, their scratch memory, and an account of its choices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from ckiree.lowering.kernel.dispatch import Dispatch
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.spec.expressions import Load, Poly
from ckiree.lowering.spec.sizes import typical


@dataclass(frozen=True, kw_only=True)
class Plan:
    schedules: tuple[Any, ...]  # Frozen dataclasses, which `describe` prints.
    dispatches: tuple[Dispatch, ...]
    estimates: tuple[Callable[[Costs], float], ...] = ()  # In microseconds, for any values of the fitted constants.
    scratch: dict[str, Poly] = field(default_factory=dict)  # Bytes, by buffer name.
    # For fields of the tile: the value that the kernel has, or a sentence on what it does instead.
    tile: dict[str, Any] = field(default_factory=dict)

    def estimate(self, costs: Costs) -> float:
        return sum(each(costs) for each in self.estimates)

    @cached_property
    def microseconds(self) -> float:
        return self.estimate(FITTED)

    @property
    def records(self) -> list[dict[str, Any]]:
        """The schedules as JSON data."""
        return [{"schedule": type(schedule).__name__, **asdict(schedule)} for schedule in self.schedules]

    @property
    def scratch_bytes(self) -> int:
        """At typical sizes."""
        return sum(map(typical, self.scratch.values()))

    def then(self, other: Plan) -> Plan:
        """This plan's dispatches, then the other's. Scratch buffers of one name are the same buffer."""
        reused = [name for name in self.scratch if name in other.scratch]
        return replace(
            self,
            schedules=self.schedules + other.schedules,
            dispatches=self.dispatches + other.dispatches,
            estimates=self.estimates + other.estimates,
            scratch=self.scratch
            | other.scratch
            | {name: self.scratch[name].applied("max", other.scratch[name]) for name in reused},
            tile=self.tile | other.tile,
        )


NOTHING = Plan(schedules=(), dispatches=())


def scratch_for(place: Load, elements: int | Poly) -> Plan:
    return replace(NOTHING, scratch={place.buffer: Poly.of(elements) * place.dtype.bytes})


def fastest(plans: Iterable[Plan]) -> Plan:
    return min(plans, key=lambda plan: plan.microseconds)
