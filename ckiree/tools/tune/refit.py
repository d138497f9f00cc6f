"""Fits the cost models' constants to the times that `ckiree tune --json` recorded."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ckiree import compilation
from ckiree.errors import ArgumentError
from ckiree.lowering.module.driver import specs_of
from ckiree.lowering.planning.alternatives import alternatives
from ckiree.lowering.schedules.costs import FITTED, Costs
from ckiree.lowering.schedules.plan import Plan
from ckiree.lowering.targets import find_target
from ckiree.ops import problem_from_dict

_STEPS = 6
_NUDGE = 0.02  # Of a constant's logarithm, to find a slope.
_INERTIA = 0.3  # A constant that changes by a factor costs as much as a time that is off by this power of it.
_ROUGH = 0.3  # Larger errors count only in proportion, so that a few outliers do not decide.


class Timing(NamedTuple):
    plan: Plan
    microseconds: float


def timings(results: Any, source: str) -> Iterator[Timing]:
    """Those of the candidates that this version still has."""
    try:
        target = find_target(results["target"])
        cases = [
            (
                problem_from_dict(case["problem"]),
                {_name(each["schedules"]): float(each["us"]) for each in case["candidates"] if each["us"]},
            )
            for case in results["cases"]
        ]
    except (LookupError, TypeError, AttributeError):
        raise ArgumentError(f"{source} was not written by this version's ckiree tune --json") from None
    if target.is_cpu:
        raise ArgumentError(f"{source} has a CPU's times, and only the GPUs' models have fitted constants")
    for problem, times in cases:
        for plan in alternatives(specs_of(compilation.linalg(problem), target)[0], target):
            if microseconds := times.pop(_name(plan.records), None):
                yield Timing(plan, microseconds)
            if not times:
                break


def _name(records: Any) -> str:
    return json.dumps(records, sort_keys=True)


def errors(measured: Sequence[Timing], costs: Costs) -> np.ndarray:
    """The logarithm of each estimate over its time."""
    return np.log([each.plan.estimate(costs) / each.microseconds for each in measured])


def refitted(measured: Sequence[Timing]) -> Costs:
    """Gauss-Newton steps on the constants' logarithms. One that no time depends on stays as it is."""
    names = [(record, field) for record, fields in FITTED.values.items() for field in fields]

    def costs(changes: np.ndarray) -> Costs:
        values = {record: dict(fields) for record, fields in FITTED.values.items()}
        for (record, field), change in zip(names, changes):
            values[record][field] = (
                float(f"{values[record][field] * np.exp(change):.4g}") if change else values[record][field]
            )
        return Costs(values)

    def loss(changes: np.ndarray) -> float:
        sizes = abs(errors(measured, costs(changes)))
        return (
            np.where(sizes < _ROUGH, sizes**2, _ROUGH * (2 * sizes - _ROUGH)).sum() + ((_INERTIA * changes) ** 2).sum()
        )

    changes, unit = np.zeros(len(names)), np.eye(len(names))
    for _ in range(_STEPS):
        now = errors(measured, costs(changes))
        slopes = np.stack([(errors(measured, costs(changes + _NUDGE * each)) - now) / _NUDGE for each in unit], axis=1)
        weights = np.sqrt(_ROUGH / np.maximum(abs(now), _ROUGH))
        system = np.vstack([slopes * weights[:, None], _INERTIA * unit])
        step = np.linalg.lstsq(system, -np.concatenate([now * weights, _INERTIA * changes]))[0].round(6)
        changes = min((changes + step * share for share in (0, 0.25, 0.5, 1)), key=loss)
    return costs(changes)
