"""Plans all the matches of a function. Equal specs get one plan, and a match may join the kernel that feeds it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ckiree.lowering.planning.choice import NoPlan
from ckiree.lowering.reading import Reading
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.rewrites import operands
from ckiree.lowering.rewrites.totals import with_bias_gradient, with_totals
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.spec.expressions import Buffer, Load, Poly
from ckiree.lowering.spec.specs import (
    Convolution,
    Elementwise,
    Gemm,
    Reduction,
    Spec,
    buffers_of,
    frozen,
    sizes_of,
    with_trees,
)
from ckiree.lowering.targets import Target

Chooser = Callable[[Spec, Target], Plan]


@dataclass(frozen=True)
class Step:
    """A plan, and the function's name for each buffer and size that its spec has."""

    match: Match
    plan: Plan
    names: dict[str, str]


def anonymous(match: Match) -> tuple[Spec, dict[str, str]]:
    """The spec with its buffers and sizes numbered by use, so that equal work is equal. Also their old names."""
    buffers = {f"in{n}": name for n, name in enumerate(match.reads)} | {
        f"out{n}": name for n, name in enumerate(match.writes)
    }
    sizes = {f"size.{n}": name for n, name in enumerate(sizes_of(match.spec))}
    changes = {Buffer(old): Buffer(new) for new, old in buffers.items()} | {
        old: Poly.of(new) for new, old in sizes.items()
    }
    return with_trees(match.spec, lambda tree: tree.rewrite(changes)), buffers | sizes


class Planner:
    def __init__(self, target: Target, choose: Chooser) -> None:
        self._target, self._choose = target, choose
        self._plans: dict[Any, Plan] = {}

    def steps(self, reading: Reading, progress: Callable[[int, int], None]) -> list[Step]:
        steps: list[Step] = []
        for done, match in enumerate(matches := _with_pairs(reading)):
            progress(done, len(matches))
            step = self._step(match)
            join = {Reduction: self._with_totals, Convolution: self._with_producer}.get(type(match.spec))
            for number, earlier in enumerate(steps if join else ()):
                joined = join and join(earlier.match, match, reading)
                if joined and joined.plan.microseconds < earlier.plan.microseconds + step.plan.microseconds:
                    steps[number] = joined
                    break
            else:
                steps.append(step)
        for step in list(steps):
            steps = self._in_one_pass(step, steps, matches, reading) or steps
        return steps

    def _step(self, match: Match) -> Step:
        spec, names = anonymous(match)
        if (key := frozen(spec)) not in self._plans:
            self._plans[key] = self._choose(spec, self._target)
        return Step(match, self._plans[key], names)

    def _with_producer(self, first: Match, conv: Match, reading: Reading) -> Step | None:
        assert isinstance(conv.spec, Convolution)
        if (
            not isinstance(first.spec, Elementwise)
            or first.writes[0] not in conv.reads
            or first.initial
            or conv.initial
        ):
            return None
        others = [name for name in conv.reads if name not in first.writes]
        spec = operands.computing(conv.spec, first.spec)
        with suppress(NoPlan):
            if spec and all(reading.precedes(name, first) for name in others):
                reads = list(dict.fromkeys(first.reads + others))
                return self._step(replace(first, spec=spec, reads=reads, writes=first.writes + conv.writes))
        return None

    def _in_one_pass(self, both: Step, steps: list[Step], matches: list[Match], reading: Reading) -> list[Step] | None:
        """The steps, if a layer's two gradients gain by taking over their y's sum, and the work that stores their y."""
        for whole in _taking_over(both.match, matches, reading):
            gone = {*whole.writes, *both.match.reads} - set(whole.reads)
            replaced = [each for each in steps if not gone.isdisjoint(each.match.writes)]
            first = replaced[0].match
            if not all(gone.issuperset(each.match.writes) for each in replaced):
                continue
            with suppress(NoPlan):
                if all(reading.precedes(name, first) for name in whole.reads):
                    joined = self._step(replace(whole, root=first.root))
                    if joined.plan.microseconds < sum(each.plan.microseconds for each in replaced):
                        others = [each for each in steps if gone.isdisjoint(each.match.writes)]
                        place = steps.index(replaced[0])
                        return [*others[:place], joined, *others[place:]]
        return None

    def _with_totals(self, first: Match, reduction: Match, reading: Reading) -> Step | None:
        assert isinstance(reduction.spec, Reduction)
        # A variance reads its mean, which is not there until the kernel's totals are finished.
        late = {name for finish in getattr(first.spec, "finishes", ()) for name in buffers_of(finish)}
        if not late.intersection(first.writes).isdisjoint(reduction.reads):
            return None
        if (
            first.initial
            or set(reduction.reads).isdisjoint(first.writes)
            or not (spec := with_totals(first.spec, reduction.spec))
        ):
            return None
        if set(reduction.reads) & set(first.writes) - {each.place.buffer for each in spec.epilogue.stores}:
            return None
        # All else that the reduction reads must be there before the kernel starts.
        others = [name for name in reduction.reads if name not in first.writes]
        finished = buffers_of(spec.finishes[-1])
        if any(name in finished for name in first.writes) or not all(reading.precedes(name, first) for name in others):
            return None
        joined = replace(
            first, spec=spec, reads=list(dict.fromkeys(first.reads + others)), writes=first.writes + reduction.writes
        )
        # A convolution may need fewer buffers once its operands are written out, so its families count them.
        kernels = [spec.finishes[-1], *[replace(spec, finishes=())] * isinstance(spec, Gemm)]
        with suppress(NoPlan):
            if all(len(buffers_of(each)) <= self._target.most_buffers for each in kernels):
                return self._step(joined)
        return None


def _taking_over(both: Match, matches: list[Match], reading: Reading) -> Iterator[Match]:
    """A layer's two gradients with that of its bias, if it has one: first with their y never stored, then as it is."""
    if not isinstance(spec := both.spec, Convolution) or not spec.weights_gradient:
        return
    if not isinstance(y := spec.inputs["y"], Load):
        return
    readers = [each for each in matches if y.buffer in each.reads and each.root != both.root]
    sums = next((each for each in readers if isinstance(each.spec, Reduction)), None)
    if sums and isinstance(sums.spec, Reduction) and (summing := with_bias_gradient(spec, sums.spec)):
        reads = list(dict.fromkeys(both.reads + sums.reads))
        spec, both = summing, replace(both, spec=summing, reads=reads, writes=both.writes + sums.writes)
        readers.remove(sums)
    producer = next((each for each in matches if each.writes == [y.buffer] and not each.initial), None)
    is_private = producer and not readers and not reading.is_needed_outside(y.buffer)
    if producer and is_private and (computing := operands.without_stored_y(spec, producer.spec)):
        reads = [name for name in dict.fromkeys(producer.reads + both.reads) if name != y.buffer]
        yield replace(both, spec=computing, reads=reads)
    if spec.bias_gradient:
        yield both


def _with_pairs(reading: Reading) -> list[Match]:
    """The matches, with a layer's two gradients as one, in the place of the first."""
    matches: list[Match] = []
    for match in reading.matches:
        for number, first in enumerate(matches if isinstance(match.spec, Convolution) else ()):
            if set(match.reads).isdisjoint(first.reads) or first.initial or match.initial:
                continue
            spec = operands.together(first.spec, match.spec)
            if spec and all(reading.precedes(name, first) for name in match.reads):
                reads = list(dict.fromkeys(first.reads + match.reads))
                matches[number] = replace(first, spec=spec, reads=reads, writes=first.writes + match.writes)
                break
        else:
            matches.append(match)
    return matches
