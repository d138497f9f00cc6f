"""Builds a problem for a place to run it, and checks what it writes there."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ckiree.compilation import compile, linalg, lowered
from ckiree.lowering.module import backend, driver
from ckiree.lowering.planning import choice
from ckiree.lowering.planning.families import families_of
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.targets import find_target
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs, sample_out
from ckiree.runtime.kernel import Kernel
from ckiree.tools.emulators import kernels
from ckiree.tools.emulators.kernels import emulated, most_faithful

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
NVIDIA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.nvidia])
HOPPER = ["sm_90a", NVIDIA]
everywhere = pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942", CUDA])
_PROCESSORS = 4  # With so few, the blocks of a small problem each take several tiles, as those of a large one do.
_OTHER_GPUS = ("sm_80", "gfx942", "gfx1100", "gfx90a", "sm_120", "gfx950", "gfx1201")


def spread(cases):
    """Parametrises `case` over a dict's values, each on the CPU, on Hopper and on one of the other GPUs in turn."""
    rows = [
        pytest.param(case, target, id=f"{name}-{target}", marks=[pytest.mark.gpu] * (target == "cuda"))
        for number, (name, case) in enumerate(cases.items())
        for target in ("cpu", "sm_90a", _OTHER_GPUS[number % len(_OTHER_GPUS)], "cuda")
    ]
    return pytest.mark.parametrize("case, target", rows)


def data(name):
    return json.loads((Path(__file__).parents[1] / "data" / f"{name}.json").read_text())


def build(problem, target, tile=None, *, plan_for=None, lockstep=False):
    """GPU targets other than "cuda" are emulated, CDNA from its assembly. `plan_for` replaces the cost model."""
    if plan_for is None and target in ("cpu", "cuda"):
        return compile(problem, tile, target)

    def on_a_small_gpu(spec, found):
        return (plan_for or choice.plan_for)(spec, replace(found, processors=_PROCESSORS))

    with mock.patch.object(driver, "plan_for", on_a_small_gpu):
        if target not in ("cpu", "cuda"):
            return emulated(problem, tile, target, lockstep=True) if lockstep else most_faithful(problem, tile, target)
        found = find_target(target)
        return Kernel.from_bytes(lowered(problem, tile, found).compiled(found))


def forcing(schedule, random=None, *, also=None):
    """A `plan_for` that takes a plan with this schedule, and one that is `also` there, wherever a family has any."""

    def plan_for(spec, target):
        plans = (plan for family in families_of(spec, target, 8) for plan in family.plans)
        fitting = [
            plan for plan in plans if {schedule, also or schedule} <= {type(each).__name__ for each in plan.schedules}
        ]
        small = [plan for plan in fitting if max(typical(each.blocks) for each in plan.dispatches) < 300] or fitting
        if not small:
            return choice.plan_for(spec, target)
        # With no time, a plan that has totals beats the two that it replaces.
        has_totals = getattr(spec, "finishes", ())
        return replace(
            plan := random.choice(small) if random else small[0], estimates=() if has_totals else plan.estimates
        )

    return plan_for


def spec_of(problem, tile=None):
    """What lowering reads from the problem's module."""
    (spec,) = driver.specs_of(linalg(problem, tile), find_target("cpu"))
    return spec


def bare(problem):
    """The module without its description, so that the runtime neither checks offsets nor builds a list's table."""
    return re.sub(r"module attributes \{ck.problem = .*\} \{", "module {", linalg(problem), count=1)


def blank(array_type):
    """NaN, or an unlikely integer, in the type's memory order."""
    shape = [array_type.shape[axis] for axis in array_type.order]
    values = np.full(shape, np.nan if array_type.element.is_float else -99, array_type.dtype)
    return values.transpose(np.argsort(array_type.order))


def run(kernel, problem, inputs, old=None):
    """The result, written over `old` or over blanks."""
    listed = getattr(problem, "form", "") == "list"
    olds = old if listed or old is None else [old]
    outs = [each.copy("K") for each in olds] if olds else [blank(each) for each in problem.outputs()]
    return kernel(*inputs, out=outs if listed else outs[0])


def verify(problem, target, tile=None, *, inputs=None, integers=False, **options):
    kernel = build(problem, target, tile, **options)
    inputs, old = inputs or sample_inputs(problem, integers=integers), sample_out(problem, integers=integers)
    check(problem, run(kernel, problem, inputs, old), *inputs, out=old)
    return kernel


def verify_assembly(problem, target, tile=None, edit=str, **options):
    """Verifies a CDNA kernel whose assembly has been through `edit`. Returns the manifest and that assembly."""
    texts = []

    def edited(*arguments):
        texts.extend(map(edit, backend.assembly(*arguments)))
        return texts

    with mock.patch.object(kernels, "assembly", edited):
        return verify(problem, target, tile, **options).manifest, "\n".join(texts)


def twice(problem, target, inputs, tile=None):
    """The result, which a second call must repeat bit for bit. Random integers must then give their exact sums."""
    kernel = verify(problem, target, tile, integers=True, lockstep=True)
    first, second = (run(kernel, problem, inputs) for _ in range(2))
    for one, other in zip(first, second) if isinstance(first, list) else [(first, second)]:
        assert one.tobytes() == other.tobytes()
    return first


def filled(problem, value=1):
    return [np.full(each.shape, value, each.dtype) for each in problem.inputs().values()]


def schedule_names(kernel):
    return [each["schedule"] for each in kernel.manifest.schedules]


def placed(cases):
    """Parametrises `case` over a dict of (case, target, *others). The others need CKIREE_TEST_EFFORT."""
    rows = [
        pytest.param(case, target, id=f"{name}-{target}", marks=[pytest.mark.gpu] * (target == "cuda"))
        for name, (case, first, *others) in cases.items()
        for target in (first, *others * ("CKIREE_TEST_EFFORT" in os.environ), "cuda")
    ]
    return pytest.mark.parametrize("case, target", rows)
