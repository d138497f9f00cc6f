"""Convolutions whose images are computed on their way into shared memory, as those around a batch norm are."""

import random
import re

import numpy as np
import pytest

from ckiree.compilation import linalg
from ckiree.lowering.module import driver
from ckiree.lowering.schedules.halo import resident_plans, streamed_plans, weights_plans
from ckiree.lowering.targets import TARGETS
from ckiree.ops.reference import check
from ckiree.tools.problems import conv_problem
from tests.lowering.drawing import EFFORT
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import HOPPER, assert_no_conflicts, blank, build

WIDEN = "%a = arith.extf %x0 : bf16 to f32; %z = arith.constant 0.0 : f32"
NARROW = "%r = arith.truncf %v : f32 to bf16"
# For each image: its further tensors, its parameters, its body and its reference. None of them keeps a zero.
FORMULAS = {
    "x": (
        0, 2,
        f"{WIDEN}; %s = arith.mulf %a, %x1 : f32; %t = arith.addf %s, %x2 : f32; %v = arith.maximumf %t, %z : f32",
        lambda x, scale, shift: np.maximum(x * scale + shift, 0),
    ),
    "dy": (
        1, 3,
        f"{WIDEN}; %b = arith.extf %x1 : bf16 to f32; %s = arith.mulf %a, %x2 : f32; %t = math.fma %b, %x3, %s : f32; "
        "%u = arith.mulf %x4, %x2 : f32; %v = arith.subf %t, %u : f32",
        lambda dy, y, first, second, third: dy * first + y * second - third * first,
    ),
}  # fmt: skip


def computed(problem, names=FORMULAS):
    """The problem's module with formulas in place of those images, and the types of each operand's arguments."""
    operands = {}
    for name, array in problem.inputs().items():
        tensors, parameters = FORMULAS[name][:2] if name in names and name in FORMULAS else (0, 0)
        image = "x".join([*map(str, array.shape), "bf16"])
        operands[name] = [image] * (1 + tensors) + [f"{array.shape[-1]}xf32"] * parameters
    function = Function(*(each for types in operands.values() for each in types))
    arguments, values = iter(function.arguments), []
    for name, types in operands.items():
        own = [next(arguments) for _ in types]
        values.append(function.map(f"{FORMULAS[name][2]}; {NARROW}", *own) if own[1:] else own[0])
    maps, body, result, type_ = re.match(
        r"(.*)module .*?\n.*?\n(.*)return (\S+) : (\S+)", linalg(problem), re.S
    ).groups()
    function.lines.append(body.replace("%arg", "%in").replace("%in0", values[0].name).replace("%in1", values[1].name))
    return maps + function.text(values[0]._replace(name=result, type=type_)), operands


def verify(problem, target, plan_for, spoil=lambda arrays: None):
    text, operands = computed(problem)
    numbers = iter(range(99))
    arrays = {name: [sample(each, next(numbers)) for each in types] for name, types in operands.items()}
    spoil(arrays)
    with np.errstate(invalid="ignore"):
        images = [
            FORMULAS[name][3](*(each.astype(np.float64) for each in own)).astype("bfloat16") if own[1:] else own[0]
            for name, own in arrays.items()
        ]
    kernel, out = build(text, target, plan_for=plan_for), blank(problem.outputs()[0])
    kernel(*(each for own in arrays.values() for each in own), out=out)
    check(problem, out, *images)
    assert_no_conflicts(kernel)


def layer(direction, batch, side, width, groups, **options):
    sizes = dict(groups=groups, batch=batch, k=width, c=width, filter=(3, 3), input=(side, side + 2), padding=1)
    return conv_problem(direction=direction, layout="NHWC", dtype="bf16", **sizes | options)


LAYERS = {
    "resident-fwd": (resident_plans, layer("fwd", 5, 19, 12, 6, filter=(2, 3))),
    "resident-bwd_data": (resident_plans, layer("bwd_data", 6, 23, 24, 1, stride=2)),
    "streamed-fwd": (streamed_plans, layer("fwd", 2, 17, 72, 2, k=24, stride=(2, 1))),
    "streamed-bwd_data": (streamed_plans, layer("bwd_data", 3, 15, 72, 1, c=16, filter=(1, 3), stride=2)),
    "weights": (weights_plans, layer("bwd_weight", 4, 17, 72, 1, c=16, stride=(1, 2))),
    "weights-merged": (weights_plans, layer("bwd_weight", 5, 19, 4, 10)),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("target", [*HOPPER, "sm_80", "gfx942", "gfx950", "gfx1100"])
@pytest.mark.parametrize("name", LAYERS)
def test_any_kernel(name, target):
    module, problem = LAYERS[name]
    draw = random.Random(None if EFFORT else name + target)
    verify(problem, target, lambda conv, found: module.plan_of(draw.choice(list(module.kernels(conv, found))), found))


@pytest.mark.parametrize("target", HOPPER)
def test_an_infinite_parameter_reaches_no_padding_and_no_other_group(target):
    def plan_for(conv, found):
        kernels = resident_plans.kernels(conv, found)
        return resident_plans.plan_of(next(each for each in kernels if each.schedule.merged > 1), found)

    def spoil(arrays):
        arrays["x"][2][5], arrays["w"][0][:] = np.inf, 1

    verify(layer("fwd", 3, 13, 4, 4), target, plan_for, spoil)


@pytest.mark.parametrize("direction", ["fwd", "bwd_weight"])
def test_a_large_image_is_not_written_out(direction):
    text, _ = computed(layer(direction, 128, 56, 4, 32), ["x"])
    (spec,) = driver.specs_of(text, TARGETS["sm_90a"])
    assert driver.plan_for(spec, TARGETS["sm_90a"]).records[0]["schedule"].startswith("Halo")
