"""A step's executables, with the function's own names for their buffers. Steps with one plan share them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ckiree.lowering.module.executables import SCRATCH_ALIGNMENTS, Executable, build_executable
from ckiree.lowering.module.signature import scalars_of
from ckiree.lowering.planning.steps import Step
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.targets import Target


@dataclass(frozen=True, kw_only=True)
class Calls:
    match: Match
    launches: list[Executable]
    scratch: dict[str, Poly]  # Bytes, by buffer name.
    writes: list[str]  # The results.

    def renamed(self, names: dict[str, str]) -> "Calls":
        def each_of(old: Iterable[str]) -> list[str]:
            return [names.get(name, name) for name in old]

        sizes = {old: Poly.of(new) for old, new in names.items() if "." in old}
        return Calls(
            match=self.match,
            launches=[
                replace(
                    each,
                    reads=each_of(each.reads),
                    writes=each_of(each.writes),
                    blocks=each.blocks.rewrite(sizes),
                    sizes=[size.rewrite(sizes) for size in each.sizes],
                    scalars=[(names.get(name, name), word) for name, word in each.scalars],
                )
                for each in self.launches
            ],
            scratch={names.get(name, name): size.rewrite(sizes) for name, size in self.scratch.items()},
            writes=each_of(self.writes),
        )


class Executables:
    """Emits each plan's executables once, at the current insertion point."""

    def __init__(self, target: Target) -> None:
        self._target, self._steps = target, 0
        self._built: dict[Any, list[Executable]] = {}

    def calls(self, step: Step) -> Calls:
        plan, number = step.plan, len(self._built)
        by_value = {} if self._target.is_cpu else scalars_of(step.match.root.parent.opview)
        scalars = {new: by_value[old] for new, old in step.names.items() if old in by_value}
        if (key := (id(plan), *scalars)) not in self._built:
            inputs = [new for new, old in step.names.items() if old in step.match.reads]
            self._built[key] = [
                build_executable(f"{each.name}_{number}_{position}", each, inputs, scalars, self._target)
                for position, each in enumerate(plan.dispatches)
            ]
        self._steps += 1
        launches = self._built[key]
        scratch = {name: size for name, size in plan.scratch.items() if any(name in each.writes for each in launches)}
        scratch = {name: size + SCRATCH_ALIGNMENTS.get(name, 0) for name, size in scratch.items()}
        own = step.names | {name: f"{name}_{self._steps}" for name in scratch}
        return replace(
            Calls(match=step.match, launches=launches, scratch=scratch, writes=[]).renamed(own),
            writes=step.match.writes,
        )
