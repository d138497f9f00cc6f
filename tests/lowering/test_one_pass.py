"""A short depthwise layer with a bias and an activation, whose whole backward pass is one kernel."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from ckiree.lowering.module.driver import lower
from ckiree.lowering.planning import choice
from ckiree.lowering.planning.families import families_of
from ckiree.lowering.targets import find_target
from tests.lowering.handwritten import compare
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import build, placed, schedule_names
from tests.lowering.test_way_in import PRODUCTS, narrow, wide


class Layer(NamedTuple):
    """Its images have the `axes` n, l and c in some order."""

    axes: str
    sizes: tuple[int, int, int]  # Of x, along n, l and c.
    taps: int = 4
    padding: tuple[int, int] = (3, 0)
    source: str = "x"  # Of the pre-activation: "x", or "z" if that was saved. With "", there is no activation.
    has_bias: bool = True
    keeps: bool = False  # Whether the pre-activation's gradient is a result too.
    wanted: dict | None = None  # Fields that the schedule must have.

    @property
    def outputs(self):
        return self.sizes[1] + sum(self.padding) - self.taps + 1

    def along(self, n, length, c):
        return [{"n": n, "l": length, "c": c}[each] for each in self.axes]

    def image(self, length, element="bf16"):
        return "x".join(map(str, [*self.along(self.sizes[0], length, self.sizes[2]), element]))

    def subscripts(self, *names):
        axes = dict(x=" ".join(self.along("n", "l+r", "c")), y=" ".join(self.along(*"nlc")), w="c r", b="c")
        return f"{', '.join(map(axes.get, names[:-1]))} -> {axes[names[-1]]}"

    @property
    def types(self):
        x, y, c = self.image(self.sizes[1]), self.image(self.outputs), self.sizes[2]
        return x, f"{c}x{self.taps}xbf16", f"{c}xf32", y, y

    def text(self):
        """The activation's slope is 1 where the pre-activation is positive, and else 2."""
        x, w, bias, dy, z = (function := Function(*self.types)).arguments
        (batch, length, c), (before, after) = self.sizes, self.padding
        padded = function.pad(x, self.along(0, before, 0), self.along(0, after, 0))
        if self.source == "x":
            sums = function.generic(self.subscripts(*"xwy"), [padded, w], self.image(self.outputs, "f32"), PRODUCTS)
            z = narrow(function, sums)
        if self.source:
            zero, operands = function.constant("0.0", "f32"), [wide(function, z), bias, wide(function, dy)]
            slope = f"""%z = arith.addf %x0, %x1 : f32; %c = arith.cmpf ogt, %z, {zero} : f32
                %d = arith.addf %x2, %x2 : f32; %r = arith.select %c, %x2, %d : f32"""
            dy = narrow(function, function.generic(self.subscripts(*"ybyy"), operands, function.like(z, "f32"), slope))
        whole = function.generic(self.subscripts(*"ywx"), [dy, w], self.image(length + before + after, "f32"), PRODUCTS)
        dx = function.slice(whole, self.along(0, before, 0), self.along(batch, length, c), self.image(length, "f32"))
        results = [narrow(function, dx)]
        results += [function.generic(self.subscripts(*"xyw"), [padded, dy], f"{c}x{self.taps}xf32", PRODUCTS)]
        if self.has_bias:
            add = "%e = arith.extf %x0 : bf16 to f32; %r = arith.addf %e, %x1 : f32"
            results += [function.generic(self.subscripts(*"yb"), [dy], f"{c}xf32", add)]
        return function.text(results + [dy] * self.keeps)

    def reference(self, x, w, bias, dy, z):
        """With no product of padding."""
        x, dy, z = (np.einsum(f"{self.axes}->nlc", each) for each in (x, dy, z))
        pairs = [(o, r, o + r - self.padding[0]) for o in range(self.outputs) for r in range(self.taps)]
        pairs = [each for each in pairs if 0 <= each[2] < x.shape[1]]
        dx, dw = np.zeros_like(x), np.zeros_like(w)
        if self.source == "x":
            z = np.zeros_like(z)
            for o, r, i in pairs:
                z[:, o] += x[:, i] * w[:, r]
        dy = np.where(z + bias > 0, dy, 2 * dy) if self.source else dy
        for o, r, i in pairs:
            dx[:, i] += dy[:, o] * w[:, r]
            dw[:, r] += (dy[:, o] * x[:, i]).sum(0)
        images = [np.einsum(f"nlc->{self.axes}", each) for each in (dx, dy)]
        return images[0], dw, *[dy.sum((0, 1))] * self.has_bias, *images[1:] * self.keeps

    def plan_for(self, spec, target):
        """With no time, a kernel beats the steps that it replaces."""
        if not getattr(spec, "bias_gradient", None) and not getattr(spec, "recomputed_y", None):
            return choice.plan_for(spec, target)
        plans = (plan for family in families_of(spec, target, 36 * bool(self.wanted)) for plan in family.plans)
        suiting = (plan for plan in plans if (self.wanted or {}).items() <= plan.records[0].items())
        return replace(next(suiting), estimates=())

    def inputs(self):
        return [sample(each, number) for number, each in enumerate(self.types)]


def assert_one_pass(kernel, before=()):
    assert [name for name in schedule_names(kernel) if name != "GpuReduce"] == [*before, "Direct"]


@placed(
    {
        "last": (Layer("nlc", (2, 45, 12), wanted={"walk": 1, "channels": 2}), "sm_90a", "gfx942"),
        "first": (Layer("ncl", (2, 520, 2), wanted={"tile": (1, 8), "groups": 1}), "sm_90a", "gfx942"),
        "odd, with no bias": (Layer("ncl", (2, 13, 3), 2, (1, 0), has_bias=False), "sm_80", "gfx1100"),
        "saved": (Layer("ncl", (2, 24, 3), 3, (1, 1), source="z", wanted={"tile": (1, 8)}), "sm_90a", "gfx942"),
        "longer output": (Layer("nlc", (1, 16, 8), padding=(3, 3), source=""), "sm_90a", "gfx942"),
    }
)
def test_backward_pass(case, target):
    kernel = build(case.text(), target, plan_for=case.plan_for, lockstep=True)
    assert_one_pass(kernel)
    compare(kernel, case.inputs(), case.reference)


@placed({"last": (Layer("nlc", (1, 9, 4)), "sm_90a")})
def test_padding_meets_no_infinite_weight(case, target):
    inputs = case.inputs()
    inputs[1][1], inputs[2][1] = [np.inf, 1, 1, 1], 9  # The first pre-activations are positive, and finite.
    with np.errstate(invalid="ignore"):
        compare(build(case.text(), target, plan_for=case.plan_for, lockstep=True), inputs, case.reference)


@placed({"last": (Layer("nlc", (1, 9, 4), source="z", keeps=True), "sm_90a")})
def test_a_gradient_that_is_returned_is_still_stored(case, target):
    kernel = build(case.text(), target, plan_for=case.plan_for, lockstep=True)
    assert_one_pass(kernel, ["Copy"])
    compare(kernel, case.inputs(), case.reference)


@pytest.mark.parametrize("axes", ["nlc", "ncl"])
def test_the_cost_model_wants_one_pass(axes):
    assert_one_pass(lower(Layer(axes, (8, 2048, 5376)).text(), find_target("sm_90a")))
